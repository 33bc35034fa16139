"""Recycles large CPU buffers. The C allocator returns them to the system, and faulting their pages in again for each
layer of a network costs as much as the layer's arithmetic."""

import math
import threading
import weakref
from collections import deque

import numpy as np
import torch

_SMALL = 1 << 16  # Bytes below which malloc recycles well by itself.
_SPARE = 1 << 31  # Bytes that may lie unused.

_free: deque[np.ndarray] = deque()
_lock = threading.Lock()


def empty(*shape: int, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """An uninitialised tensor, aligned to a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL or (device is not None and device.type != "cpu"):
        return torch.empty(shape, device=device, dtype=dtype)
    block = _take(size + 64)
    first = -block.ctypes.data % 64
    view = block[first : first + size]
    weakref.finalize(view, _free.append, block)  # The view lives as long as any tensor over it.
    return torch.from_numpy(view).view(dtype).view(shape)


def _take(size: int) -> np.ndarray:
    with _lock:
        spare = 0
        for k in reversed(range(len(_free))):  # The latest is the likeliest to be in cache.
            block = _free[k]
            if len(block) == size:
                del _free[k]
                return block
            spare += len(block)
        while spare > _SPARE:
            spare -= len(_free.popleft())
    return np.empty(size, np.uint8)
