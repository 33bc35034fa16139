"""Long sums over cells, such as the gradient of a weight, in an order that does not depend on the number of cores."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from esmkernels.memory import empty
from esmkernels.threads import parallel

_MAX_PIECES = 16


def sum_in_pieces(
    add: Callable[[np.ndarray, int, int], object], shape: Sequence[int], count: int, grain: int
) -> Tensor:
    """Returns the sum over `count` items, of which `add(total, first, last)` adds a range to an array of this shape.

    The ranges start at multiples of `grain`. Each has a total of its own, and those are then added in order.
    """
    size = grain * -(-count // (grain * _MAX_PIECES))
    totals = [empty(*shape) for _ in range(0, count, size)]

    def add_piece(k: int) -> None:
        add(totals[k].zero_().numpy(), k * size, min(count, (k + 1) * size))

    parallel(add_piece, len(totals))
    for total in totals[1:]:
        totals[0] += total
    return totals[0]
