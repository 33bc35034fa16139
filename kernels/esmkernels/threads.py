"""Spreads independent pieces of work over the cores.

A piece runs on one thread, so its result never depends on the number of cores. Calls may nest: an inner call uses only
the cores that the outer one leaves idle, which is how a lone micro-batch comes to use the whole machine.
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

# The least work that is worth waking another core for: in values of a simple pass, and in terms of a matrix product.
GRAIN = 1 << 18
PRODUCT_GRAIN = 1 << 24

_limit = CORES
_idle = threading.Semaphore(CORES - 1)  # It counts the idle cores. The calling thread has one of its own.
_pool = ThreadPoolExecutor(2 * CORES, "esmkernels")


def limit_cores(count: int) -> None:
    """Limits this process to so many cores, if it shares the machine. Call it while no work is running."""
    global _idle, _limit
    if count != _limit:
        _idle = threading.Semaphore(count - 1)
        _limit = count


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
    indices = itertools.count()  # Shared by the threads, each of which takes the next.
    idle = _idle
    torch_threads = torch.get_num_threads()
    grad_enabled = torch.is_grad_enabled()

    def work_until_done() -> None:
        for index in indices:
            if index >= count:
                return
            work(index)

    def run_worker() -> None:
        try:
            if torch.get_num_threads() != torch_threads:
                torch.set_num_threads(torch_threads)
            with torch.set_grad_enabled(grad_enabled):
                work_until_done()
        finally:
            idle.release()

    workers: list[Future[None]] = []
    while len(workers) < count - 1 and idle.acquire(blocking=False):
        workers.append(_pool.submit(copy_context().run, run_worker))
    try:
        work_until_done()
    finally:
        started = _cancel_or_wait(workers, idle)
    for worker in started:
        worker.result()


def _cancel_or_wait(workers: list[Future[None]], idle: threading.Semaphore) -> list[Future[None]]:
    """Waits for the workers that have started, and returns them.

    The others are cancelled. They might never start, since every thread of the pool may be waiting here.
    """
    started = []
    for worker in workers:
        if worker.cancel():
            idle.release()
        else:
            started.append(worker)
    if not all(worker.done() for worker in started):
        idle.release()  # This core is free while it waits.
        wait(started)
        idle.acquire()
    return started


def parallel_ranges(work: Callable[[int, int], object], count: int, grain: int) -> None:
    """Calls `work(first, last)` on ranges that cover `count` items. Each starts at a multiple of `grain`."""
    size = grain * max(1, count // (grain * 4 * CORES))
    if size >= count or not _any_core_is_idle():
        work(0, count)
        return

    def work_on_range(k: int) -> None:
        work(k * size, min(count, (k + 1) * size))

    parallel(work_on_range, -(-count // size))


def _any_core_is_idle() -> bool:
    if not _idle.acquire(blocking=False):
        return False
    _idle.release()
    return True


def rowwise(work: Callable[..., object], *tensors: torch.Tensor) -> None:
    """Calls `work` on matching slices of the tensors' first axis: on every core for a CPU, and at once for a GPU."""
    first = tensors[0]
    if first.is_cuda:
        rows = len(first)
    else:
        row_size = max(1, first[0].numel())
        rows = max(1, GRAIN // row_size)

    def work_on_slice(k: int) -> None:
        work(*(tensor[k * rows : (k + 1) * rows] for tensor in tensors))

    parallel(work_on_slice, -(-len(first) // rows))
