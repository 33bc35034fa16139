"""Linear maps over a flat cell axis: regridding, area means, halos, pooling. Each row is summed in a fixed order."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from esmkernels.backends import current_choice, dispatch, using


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
    """Maps axis 1 of `x` with plain torch. `embedding_bag` sums each row in order, where `index_add` would not."""
    offsets, columns, weights = matrix.on(x.device)
    summed_in = torch.float64 if x.ndim == 2 else torch.float32
    by_cell = x.transpose(0, 1).reshape(matrix.columns, -1).to(summed_in).contiguous()
    rows = functional.embedding_bag(
        columns, by_cell, offsets, mode="sum", per_sample_weights=weights.to(summed_in), include_last_offset=True
    )
    return rows.view(matrix.rows, len(x), *x.shape[2:]).transpose(0, 1).float().contiguous()


def _run(kernel: str, x: Tensor, matrix: Sparse) -> Tensor:
    if x.shape[1] != matrix.columns:
        raise ValueError(f"the matrix takes {matrix.columns} cells, not {x.shape[1]}")
    if x.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(kernel, x.float(), matrix)
    x = x.detach().float().contiguous()
    return dispatch("sparse", x.device, lambda module: getattr(module, kernel)(x, matrix), lambda: reference(x, matrix))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: str, x: Tensor, matrix: Sparse) -> Tensor:
        ctx.kernel, ctx.matrix, ctx.choice = kernel, matrix, current_choice()
        return _run(kernel, x, matrix)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None]:
        with using(ctx.choice):  # On a GPU this runs on a thread of torch's.
            return None, _run(ctx.kernel, grads[0], ctx.matrix.transposed), None
