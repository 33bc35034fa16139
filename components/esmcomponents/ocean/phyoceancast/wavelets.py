"""The orthogonal Daubechies-4 transform, periodic along each axis."""

import math

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, kron
from torch import Tensor

from esmkernels.sparse import Sparse

MOMENTS = 4


def daubechies(moments: int) -> np.ndarray:
    """The low-pass filter of least phase, from the roots of Daubechies' polynomial."""
    ys = np.roots([math.comb(moments - 1 + k, k) for k in reversed(range(moments))])
    inner = [min(np.roots([1, 4 * y - 2, 1]), key=abs) for y in ys]
    taps = np.poly([*inner, *[-1] * moments]).real
    return taps * math.sqrt(2) / taps.sum()


def analysis(size: int) -> csr_array:
    """Along one axis. Row 2k is an approximation, and row 2k + 1 its detail."""
    low = daubechies(MOMENTS)
    filters = np.stack([low, low[::-1] * (-1.0) ** np.arange(len(low))])
    rows = np.arange(size)
    columns = (rows[:, None] // 2 * 2 + np.arange(len(low)) - 1) % size
    return csr_array((filters[rows % 2].ravel(), (np.repeat(rows, len(low)), columns.ravel())), shape=(size, size))


class Wavelet:
    """One level on a grid, from `(batch, row, column, channel)` to half the rows and columns, each with four bands."""

    def __init__(self, rows: int, columns: int) -> None:
        order = np.arange(rows * columns).reshape(rows // 2, 2, columns // 2, 2).transpose(0, 2, 1, 3).ravel()
        self._east = Sparse(kron(eye_array(rows), analysis(columns)))
        self._north = Sparse(csr_array(kron(analysis(rows), eye_array(columns)))[order])

    def split(self, x: Tensor) -> Tensor:
        batch, rows, columns, _ = x.shape
        return self._north.mix(self._east.mix(x.flatten(1, 2))).view(batch, rows // 2, columns // 2, -1)

    def merge(self, bands: Tensor) -> Tensor:
        batch, rows, columns, _ = bands.shape
        merged = self._east.transposed.mix(self._north.transposed.mix(bands.view(batch, 4 * rows * columns, -1)))
        return merged.view(batch, 2 * rows, 2 * columns, -1)


def in_time(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """On two frames the periodic transform is their sum and their difference, and is its own inverse."""
    return torch.add(first, second).mul_(math.sqrt(0.5)), torch.sub(first, second).mul_(math.sqrt(0.5))
