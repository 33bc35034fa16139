"""Recycles large CPU buffers.

The C allocator returns them to the system, and faulting their pages in again for each layer of a network costs as much
as the layer's arithmetic.
"""

import math
import threading
import weakref
from collections import deque

import numpy as np
import torch

_MIN_BYTES = 1 << 16  # Below this, malloc recycles well by itself.
_MAX_UNUSED_BYTES = 1 << 31
_CACHE_LINE = 64

_free: deque[np.ndarray] = deque()
_lock = threading.Lock()


def empty(*shape: int, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Returns an uninitialised tensor, aligned to a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_BYTES or (device is not None and device.type != "cpu"):
        return torch.empty(shape, device=device, dtype=dtype)
    block = _take(size + _CACHE_LINE)
    first = -block.ctypes.data % _CACHE_LINE
    view = block[first : first + size]
    weakref.finalize(view, _free.append, block)  # The view lives as long as any tensor over it.
    return torch.from_numpy(view).view(dtype).view(shape)


def release() -> None:
    """Returns all unused buffers to the system."""
    with _lock:
        _free.clear()


def _take(size: int) -> np.ndarray:
    """Returns a free block of exactly this size, or else drops the oldest surplus blocks and makes a new one."""
    with _lock:
        unused = 0
        for k in reversed(range(len(_free))):  # The latest is the likeliest to be in cache.
            block = _free[k]
            if len(block) == size:
                del _free[k]
                return block
            unused += len(block)
        while unused > _MAX_UNUSED_BYTES:
            unused -= len(_free.popleft())
    return np.empty(size, np.uint8)
