"""Linear maps over a flat cell axis: regridding, area means, halos, pooling. Each row is summed in a fixed order."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from esmkernels.backends import backend


class Sparse:
    """A constant sparse matrix that applies to float32 tensors on any device, with a backward pass."""

    def __init__(self, matrix: scipy.sparse.sparray) -> None:
        self.matrix = scipy.sparse.csr_array(matrix, dtype=np.float64)
        self.matrix.sum_duplicates()
        self.matrix.eliminate_zeros()
        self.rows, self.columns = self.matrix.shape
        self._placed: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = {}

    @cached_property
    def transposed(self) -> "Sparse":
        return Sparse(self.matrix.T)

    def on(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The row offsets, column indices and weights of the CSR form."""
        if device not in self._placed:
            self._placed[device] = (
                torch.tensor(self.matrix.indptr, dtype=torch.int64, device=device),
                torch.tensor(self.matrix.indices, dtype=torch.int32, device=device),
                torch.tensor(self.matrix.data, device=device),
            )
        return self._placed[device]

    def apply(self, x: Tensor) -> Tensor:
        """Maps the last axis of `x`, summing in float64. Cells without a weight are not read, so they may be NaN."""
        return _run("apply", x.reshape(-1, x.shape[-1]), self).view(*x.shape[:-1], self.rows)

    def mix(self, x: Tensor) -> Tensor:
        """Maps the cells of a channels-last `[batch, cell, channel]`."""
        return _run("mix", x, self)


def reference(x: Tensor, matrix: Sparse) -> Tensor:
    """Maps axis 1 of `x` with plain torch."""
    offsets, columns, weights = matrix.on(x.device)
    rows = torch.repeat_interleave(offsets.diff())
    terms = x.double().index_select(1, columns) * weights.view(-1, *[1] * (x.ndim - 2))
    return terms.new_zeros(len(x), matrix.rows, *x.shape[2:]).index_add(1, rows, terms).float()


def _run(kernel: str, x: Tensor, matrix: Sparse) -> Tensor:
    if x.shape[1] != matrix.columns:
        raise ValueError(f"the matrix takes {matrix.columns} cells, not {x.shape[1]}")
    if x.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(kernel, x.float(), matrix)
    return getattr(backend("sparse", x), kernel)(x.detach().float().contiguous(), matrix)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: str, x: Tensor, matrix: Sparse) -> Tensor:
        ctx.kernel, ctx.matrix = kernel, matrix
        return _run(kernel, x, matrix)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None]:
        return None, _run(ctx.kernel, grads[0], ctx.matrix.transposed), None
