"""Single passes over long arrays, where torch or numpy would take several."""

import numpy as np
import torch

from esmkernels.cpu.simd import kernel
from esmkernels.memory import empty


@kernel
def add_scaled(total: np.ndarray, x: np.ndarray, weight: float) -> None:
    """Adds `weight * x` to `total`."""
    for k in range(len(total)):
        total[k] += weight * x[k]


@kernel
def speed(u: np.ndarray, v: np.ndarray, out: np.ndarray) -> None:
    """Fills `out` with the lengths of the vectors `(u, v)`."""
    for k in range(len(out)):
        out[k] = np.sqrt(u[k] * u[k] + v[k] * v[k])


@kernel
def any_outside(x: np.ndarray, low: np.float32, high: np.float32) -> bool:
    """Returns whether any value is below `low` or above `high`. With no early exit, the loop is vectorised."""
    found = False
    for k in range(len(x)):
        found |= (x[k] < low) | (x[k] > high)
    return found


@kernel
def look_up(table: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    """Fills `out` with the table's entry for each code."""
    for k in range(len(out)):
        out[k] = table[codes[k]]


@kernel
def count_codes(codes: np.ndarray, counts: np.ndarray) -> None:
    """Adds to `counts` how often each code occurs."""
    for k in range(len(codes)):
        counts[codes[k]] += 1


@kernel
def _join_two(low: np.ndarray, high: np.ndarray, out: np.ndarray) -> None:
    """Joins pairs of unsigned integers into integers of twice the width."""
    for k in range(len(out)):
        out[k] = np.uint64(low[k]) | np.uint64(high[k]) << np.uint64(8 * low.itemsize)


@kernel
def _join_four(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, out: np.ndarray) -> None:
    """Joins four bytes, the lowest first, into each 32-bit integer."""
    for k in range(len(out)):
        out[k] = np.uint32(a[k]) | np.uint32(b[k]) << 8 | np.uint32(c[k]) << 16 | np.uint32(d[k]) << 24


def unshuffle(raw: np.ndarray, size: int) -> np.ndarray:
    """Returns the values, as unsigned integers of `size` bytes, from bytes that HDF5 has shuffled.

    The shuffle stores planes: every little-endian value's first byte, then every second byte, and so on.
    """
    planes = list(raw.reshape(size, -1))
    while len(planes) > 1:
        group = 4 if len(planes) >= 4 else 2
        join = _join_four if group == 4 else _join_two
        itemsize = group * planes[0].itemsize
        joined = []
        for first in range(0, len(planes), group):
            out = empty(len(planes[0]) * itemsize, dtype=torch.uint8).numpy().view(f"u{itemsize}")
            join(*planes[first : first + group], out)
            joined.append(out)
        planes = joined
    return planes[0]
