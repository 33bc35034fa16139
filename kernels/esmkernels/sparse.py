"""Linear maps over a flat cell axis: regridding, area means, halos, pooling. Each row is summed in a fixed order."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from esmkernels.backends import current_choice, dispatch, using


class CSR(NamedTuple):
    """A matrix in compressed sparse row form. Row r has the entries from `offsets[r]` up to `offsets[r + 1]`."""

    offsets: Tensor  # int64
    columns: Tensor  # int32
    weights: Tensor  # float64


class Sparse:
    """A constant sparse matrix that applies to float32 tensors on any device, with a backward pass."""

    def __init__(self, matrix: scipy.sparse.sparray) -> None:
        self.matrix = scipy.sparse.csr_array(matrix, dtype=np.float64)
        self.matrix.sum_duplicates()
        self.matrix.eliminate_zeros()
        self.rows, self.columns = self.matrix.shape
        self._by_device: dict[torch.device, CSR] = {}

    @cached_property
    def transposed(self) -> "Sparse":
        """The transposed matrix."""
        return Sparse(self.matrix.T)

    def on(self, device: torch.device) -> CSR:
        """Returns the matrix as tensors on a device, to which it is copied only once."""
        if device not in self._by_device:
            self._by_device[device] = CSR(
                offsets=torch.tensor(self.matrix.indptr, dtype=torch.int64, device=device),
                columns=torch.tensor(self.matrix.indices, dtype=torch.int32, device=device),
                weights=torch.tensor(self.matrix.data, device=device),
            )
        return self._by_device[device]

    def apply(self, x: Tensor) -> Tensor:
        """Maps the last axis of `x`, summing in float64. Cells without a weight are not read, so they may be NaN."""
        mapped = _multiply("apply", x.reshape(-1, x.shape[-1]), self)
        return mapped.view(*x.shape[:-1], self.rows)

    def apply_channels_last(self, x: Tensor) -> Tensor:
        """Maps the cells of a channels-last `[batch, cell, channel]`, summing in float32."""
        return _multiply("apply_channels_last", x, self)


def reference(x: Tensor, matrix: Sparse) -> Tensor:
    """Maps axis 1 of `x` with plain torch. `embedding_bag` sums each row in order, where `index_add` would not."""
    csr = matrix.on(x.device)
    dtype = torch.float64 if x.ndim == 2 else torch.float32
    by_cell = x.transpose(0, 1).reshape(matrix.columns, -1).to(dtype).contiguous()
    by_row = functional.embedding_bag(
        input=csr.columns,
        weight=by_cell,
        offsets=csr.offsets,
        mode="sum",
        per_sample_weights=csr.weights.to(dtype),
        include_last_offset=True,
    )
    return by_row.view(matrix.rows, len(x), *x.shape[2:]).transpose(0, 1).float().contiguous()


def _multiply(function: str, x: Tensor, matrix: Sparse) -> Tensor:
    """Maps axis 1 of `x` with the kernel's function of that name, `apply` or `apply_channels_last`."""
    if x.shape[1] != matrix.columns:
        raise ValueError(f"the matrix takes {matrix.columns} cells, not {x.shape[1]}")
    if x.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(function, x.float(), matrix)
    x = x.detach().float().contiguous()
    return dispatch(
        "sparse",
        x.device,
        tuned=lambda module: getattr(module, function)(x, matrix),
        reference=lambda: reference(x, matrix),
    )


class _Differentiable(torch.autograd.Function):
    """The product with a backward pass, which is the product with the transpose."""

    @staticmethod
    def forward(ctx: Any, function: str, x: Tensor, matrix: Sparse) -> Tensor:
        ctx.function = function
        ctx.matrix = matrix
        ctx.choice = current_choice()
        return _multiply(function, x, matrix)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None]:
        with using(ctx.choice):  # On a GPU this runs on a thread of torch's.
            return None, _multiply(ctx.function, grads[0], ctx.matrix.transposed), None
