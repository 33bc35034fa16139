"""Reads batches ahead of the device, on a thread of its own."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from esmdriver.training.data import Batch, TrainingSet

AHEAD = 3  # Groups of micro-batches that may wait.


class Loader:
    """Streams batches of a training set to a device, and reads the next few while those are in use."""

    def __init__(self, data: TrainingSet, device: torch.device) -> None:
        self._data = data
        self._device = device
        self._thread = ThreadPoolExecutor(1, "esmdriver-load", initializer=torch.set_num_threads, initargs=(1,))

    def stream(self, groups: Iterable[list[np.ndarray]], length: int) -> Iterator[list[Batch]]:
        """Yields each group's micro-batches on the device. A group lists the windows of each, of `length` records."""
        queue: deque[Future[list[Batch]]] = deque()
        for group in groups:
            queue.append(self._thread.submit(self._read, group, length))
            if len(queue) > AHEAD:
                yield self._on_device(queue.popleft())
        while queue:
            yield self._on_device(queue.popleft())

    def _read(self, group: list[np.ndarray], length: int) -> list[Batch]:
        batches = [self._data.batch(windows, length) for windows in group]
        if self._device.type != "cuda":
            return batches
        torch.cuda.set_device(self._device)
        return [batch.map(Tensor.pin_memory) for batch in batches]

    def _on_device(self, read: Future[list[Batch]]) -> list[Batch]:
        return [batch.map(lambda x: x.to(self._device, non_blocking=True)) for batch in read.result()]

    def close(self) -> None:
        """Stops the thread, and drops the reads that have not begun."""
        self._thread.shutdown(cancel_futures=True)
