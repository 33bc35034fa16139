"""Single passes over long arrays, where torch or numpy would take several."""

import numpy as np

from esmkernels.cpu.simd import kernel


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


def unshuffle(raw: np.ndarray, size: int) -> np.ndarray:
    """Undoes HDF5's shuffle, which stores every little-endian value's first byte, then every second byte, and so on."""
    planes = list(raw.reshape(size, -1))
    while len(planes) > 1:
        wider = [np.empty(len(planes[0]), f"u{2 * planes[0].itemsize}") for _ in planes[::2]]
        for low, high, out in zip(planes[::2], planes[1::2], wider):
            _interleave(low, high, out)
        planes = wider
    return planes[0]
