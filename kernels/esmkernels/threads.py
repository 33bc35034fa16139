"""Spreads independent pieces of work over the cores.

A piece runs on one thread, so its bits never depend on the number of cores. Calls may nest: an inner call recruits
only the cores that the outer one leaves idle, which is how a lone micro-batch comes to use the whole machine.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context

import torch

from esmkernels import machine

CORES = machine.cores()

_idle, _limit = threading.Semaphore(CORES - 1), CORES
_pool = ThreadPoolExecutor(2 * CORES, "esmkernels")


def limit_cores(count: int) -> None:
    """For a process that shares its machine with others of its kind. Call it while no work is running."""
    global _idle, _limit
    if count != _limit:
        _idle, _limit = threading.Semaphore(count - 1), count


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keeps each torch operation on one thread, where its result is independent of the machine's size."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def parallel(work: Callable[[int], object], count: int) -> None:
    """Calls `work(0)` to `work(count - 1)`, in any order, on this thread and on any idle cores."""
    tickets, idle = itertools.count(), _idle
    threads, grad = torch.get_num_threads(), torch.is_grad_enabled()

    def drain() -> None:
        while (ticket := next(tickets)) < count:
            work(ticket)

    def assist() -> None:
        try:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            with torch.set_grad_enabled(grad):
                drain()
        finally:
            idle.release()

    helpers: list[Future[None]] = []
    while len(helpers) < count - 1 and idle.acquire(blocking=False):
        helpers.append(_pool.submit(copy_context().run, assist))
    try:
        drain()
    finally:
        # A helper that has yet to begin is not waited for. Every thread of the pool may be waiting in a call like this.
        for helper in [helper for helper in helpers if helper.cancel()]:
            helpers.remove(helper)
            idle.release()
        if not all(helper.done() for helper in helpers):
            idle.release()  # This core is free while it waits.
            wait(helpers)
            idle.acquire()
    for helper in helpers:
        helper.result()


def parallel_ranges(work: Callable[[int, int], object], count: int, grain: int) -> None:
    """Calls `work(first, last)` on ranges that cover `count` items. Each starts at a multiple of `grain`."""
    size = grain * max(1, count // (grain * 4 * CORES))
    if size >= count or not _idle.acquire(blocking=False):
        work(0, count)
    else:
        _idle.release()
        parallel(lambda k: work(k * size, min(count, (k + 1) * size)), -(-count // size))


def rowwise(work: Callable[..., object], *tensors: torch.Tensor) -> None:
    """Calls `work` on matching slices of the tensors' first axis: on every core for a CPU, and at once for a GPU."""
    lead = tensors[0]
    rows = len(lead) if lead.is_cuda else max(1, (1 << 18) // max(1, lead[0].numel()))
    parallel(lambda k: work(*(tensor[k * rows : (k + 1) * rows] for tensor in tensors)), -(-len(lead) // rows))
