"""The orthogonal Daubechies-4 transform, periodic along each axis."""

import math

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, kron
from torch import Tensor

from esmkernels.sparse import Sparse

MOMENTS = 4


def daubechies(moments: int) -> np.ndarray:
    """Returns the low-pass filter of least phase, from the roots of Daubechies' polynomial."""
    roots = np.roots([math.comb(moments - 1 + k, k) for k in reversed(range(moments))])
    zeros = [min(np.roots([1, 4 * y - 2, 1]), key=abs) for y in roots]  # Those inside the unit circle.
    taps = np.poly(zeros + [-1] * moments).real
    return taps * math.sqrt(2) / taps.sum()


def analysis(size: int) -> csr_array:
    """Returns the transform along one axis. Row 2k is an approximation, and row 2k + 1 its detail."""
    low = daubechies(MOMENTS)
    high = low[::-1] * (-1.0) ** np.arange(len(low))
    filters = np.stack([low, high])
    rows = np.arange(size)
    columns = (rows[:, None] // 2 * 2 + np.arange(len(low)) - 1) % size
    indices = (np.repeat(rows, len(low)), columns.ravel())
    return csr_array((filters[rows % 2].ravel(), indices), shape=(size, size))


class Wavelet:
    """One level of the two-dimensional transform, as PWTC uses it to separate scales."""

    def __init__(self, rows: int, columns: int) -> None:
        # This order puts the four bands of each coarse cell side by side.
        order = np.arange(rows * columns).reshape(rows // 2, 2, columns // 2, 2).transpose(0, 2, 1, 3).ravel()
        self._east = Sparse(kron(eye_array(rows), analysis(columns)))
        self._north = Sparse(csr_array(kron(analysis(rows), eye_array(columns)))[order])

    def split(self, x: Tensor) -> Tensor:
        """Turns `(batch, row, column, channel)` into half the rows and columns, with four bands of channels."""
        batch, rows, columns, _ = x.shape
        return self._north.apply_channels_last(self._east.apply_channels_last(x.flatten(1, 2))).view(
            batch, rows // 2, columns // 2, -1
        )

    def merge(self, bands: Tensor) -> Tensor:
        """Reverses `split`."""
        batch, rows, columns, _ = bands.shape
        merged = self._north.transposed.apply_channels_last(bands.view(batch, 4 * rows * columns, -1))
        merged = self._east.transposed.apply_channels_last(merged)
        return merged.view(batch, 2 * rows, 2 * columns, -1)


def in_time(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Transforms two frames along time. That gives their sum and their difference, and is its own inverse."""
    return torch.add(first, second).mul_(math.sqrt(0.5)), torch.sub(first, second).mul_(math.sqrt(0.5))
