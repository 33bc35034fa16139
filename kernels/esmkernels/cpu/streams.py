"""Single passes over long arrays, where torch or numpy would take several."""

import numpy as np
import torch

from esmkernels.cpu.simd import kernel
from esmkernels.memory import empty


@kernel
def add_scaled(total: np.ndarray, x: np.ndarray, weight: float) -> None:
    for k in range(len(total)):
        total[k] += weight * x[k]


@kernel
def speed(u: np.ndarray, v: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(out)):
        out[k] = np.sqrt(u[k] * u[k] + v[k] * v[k])


@kernel
def _interleave(low: np.ndarray, high: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(out)):
        out[k] = np.uint64(low[k]) | np.uint64(high[k]) << np.uint64(8 * low.itemsize)


@kernel
def _interleave_four(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(out)):
        out[k] = np.uint32(a[k]) | np.uint32(b[k]) << 8 | np.uint32(c[k]) << 16 | np.uint32(d[k]) << 24


def unshuffle(raw: np.ndarray, size: int) -> np.ndarray:
    """Undoes HDF5's shuffle, which stores every little-endian value's first byte, then every second byte, and so on."""
    planes = list(raw.reshape(size, -1))
    while len(planes) > 1:
        joined, join = (4, _interleave_four) if len(planes) >= 4 else (2, _interleave)
        width = joined * planes[0].itemsize
        wider = [empty(len(planes[0]) * width, dtype=torch.uint8).numpy().view(f"u{width}") for _ in planes[::joined]]
        for k, out in enumerate(wider):
            join(*planes[k * joined : (k + 1) * joined], out)
        planes = wider
    return planes[0]
