"""How work is spread over threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

# Waking a thread takes about 50 µs. Work is counted in units of roughly a nanosecond.
_WORK_PER_THREAD = 100_000


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="pgtorch")


def spread(task: Callable[[int, int], None], count: int, work: float) -> None:
    """Call task(first, stop) on ranges that cover range(count), each item of which costs `work`.

    It uses at most `torch.get_num_threads()` threads, and only the caller's for small jobs. Idle threads
    sleep rather than spin, so a busy neighbour costs no more than its share of the cores.
    """
    if count < 2 or count * work < 2 * _WORK_PER_THREAD:
        return task(0, count)
    threads = min(count, torch.get_num_threads(), int(count * work // _WORK_PER_THREAD))
    cuts = [count * thread // threads for thread in range(threads + 1)]
    others = [_pool(os.getpid()).submit(task, *cuts[i : i + 2]) for i in range(1, threads)]
    task(0, cuts[1])
    for other in others:
        other.result()
