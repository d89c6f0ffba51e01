"""Threads that change no result, and that Ctrl-C need not wait for.

BLAS and PyTorch cut a sum into as many parts as they have threads, which changes its rounding. So pgtorch cuts
its own work, at places that depend on the job alone, and keeps their pools out of it.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeAlias

import torch

#: task(first, stop) does a range of items. A generator may be abandoned wherever it yields.
Task: TypeAlias = Callable[[int, int], Iterator[None] | None]

# Work is counted in units of roughly a nanosecond. Waking a thread takes about 50 µs.
_WORK_PER_THREAD = 100_000
#: Work that would keep Ctrl-C waiting.
LONG_WORK = 200_000_000

_kernel_threads: ContextVar[int | None] = ContextVar("kernel_threads", default=None)
_errors: ContextVar[list[Exception]] = ContextVar("errors")


def thread_count() -> int:
    return _kernel_threads.get() or torch.get_num_threads()


@contextmanager
def serial_torch() -> Iterator[None]:
    """Give PyTorch's threads to the kernels, so that a run's bits do not depend on their number."""
    before = torch.get_num_threads()
    token = _kernel_threads.set(thread_count())
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _kernel_threads.reset(token)


class _SerialBlas:
    """A context in which BLAS has one thread. That setting is the whole process's, so the last to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @functools.cached_property
    def _libraries(self) -> Any:
        import scipy.linalg  # noqa: F401  (loads the library that is looked for)
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = [library.get_num_threads() for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for library, threads in zip(self._libraries, self._before, strict=True):
                    library.set_num_threads(threads)


serial_blas = _SerialBlas()


@functools.cache
def _pool(process: int, for_main: bool) -> ThreadPoolExecutor:
    """Threads do not survive a fork. Those that work for the main one may wait for others, so they are kept apart."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="pgtorch")


def _in_background(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Call it on a thread that does not keep the process alive."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def from_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """For a function that a kernel calls. An error cannot pass through the kernel, so `spread` raises it after."""

    def call(*arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:
            _errors.get().append(error)

    return call


def spread(task: Task, count: int, work: float, calls_back: bool = False) -> None:
    """Call task(first, stop) on ranges that cover range(count), each item of which costs `work`.

    It uses at most `thread_count()` threads, and only the caller's for small jobs. Idle threads sleep rather
    than spin, so a busy neighbour costs no more than its share of the cores. If a kernel `calls_back` into
    Python, it runs off the main thread, where no signal can interrupt that call.
    """
    if count * work < 2 * _WORK_PER_THREAD:
        for _ in task(0, count) or ():
            pass
        return
    threads = min(count, thread_count(), int(count * work // _WORK_PER_THREAD))
    ranges = [(count * thread // threads, count * (thread + 1) // threads) for thread in range(threads)]
    share = thread_count() if threads == 1 else 1  # for any work that a task spreads in its turn
    abandoned = threading.Event()
    errors = list[Exception]()

    def run(first: int, stop: int) -> None:
        _kernel_threads.set(share)
        _errors.set(errors)
        for _ in task(first, stop) or ():
            if abandoned.is_set():
                return

    with serial_blas:
        try:
            on_main = threading.current_thread() is threading.main_thread()
            if on_main and count * work > LONG_WORK:  # a thread that is inside a kernel cannot take a signal
                others = [_in_background(run, *span) for span in ranges]
                while wait(others, 0.1).not_done:
                    pass
            else:
                own = [] if on_main and calls_back else [ranges.pop(0)]
                others = [_pool(os.getpid(), on_main).submit(run, *span) for span in ranges]
                for span in own:
                    copy_context().run(run, *span)
            for other in others:
                other.result()
        finally:
            abandoned.set()
    if errors:
        raise errors[0]
