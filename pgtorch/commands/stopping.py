"""Ctrl-C and SIGTERM: finish the update, save, and end."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL, _PATIENCE = 0.1, 1.0  # seconds


class StopRequest:
    """`number` is the signal that asked for a stop, if any has. A second one interrupts at once."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.heeded = False

    def __call__(self) -> bool:
        """Whether to stop. Once that is so, saving is given all the time that it needs."""
        self.heeded = self.number is not None
        return self.heeded

    def receive(self, number: int, _: object = None) -> None:
        if self.number is not None:
            raise KeyboardInterrupt
        self.number = number


@contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextmanager
def stop_requests(halted: Callable[[], bool] = bool) -> Iterator[StopRequest]:
    """A request that a signal or `halted()` makes. Work that has not heeded it after a second is interrupted."""
    request = StopRequest()
    over = threading.Event()
    main = threading.current_thread() is threading.main_thread()

    def watch() -> None:
        while request.number is None and not over.wait(_POLL):
            if halted():
                request.number = request.number or signal.SIGTERM
        if not over.wait(_PATIENCE) and not request.heeded and main:
            _thread.interrupt_main()

    watcher = threading.Thread(target=watch, daemon=True)
    with handling_signals(request.receive):
        watcher.start()
        try:
            yield request
        finally:
            over.set()
            watcher.join()
