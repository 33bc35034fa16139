"""Which members this process holds, and the operations that need the others."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Ensemble:
    size: int

    @property
    def members(self) -> range:
        return range(self.size)

    def reduce(self, values: Tensor, reduction: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies a cell-by-cell reduction, from `(every member, cell)` to `(result, cell)`, to `(member, ...)`."""
        return reduction(values.flatten(1) if values.ndim > 1 else values[:, None]).view(-1, *values.shape[1:])
