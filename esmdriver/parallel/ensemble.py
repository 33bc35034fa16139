"""Which members this process holds, and the operations that need the others.

Processes exchange members and never partial results, so no value depends on how the members are shared out.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.parallel.communicator import Communicator
from esmkernels.statistics import statistics


def even_shares(count: int, parts: int) -> list[range]:
    """Cuts `range(count)` into parts whose sizes differ by one at most."""
    edges = [count * k // parts for k in range(parts + 1)]
    return [range(first, last) for first, last in itertools.pairwise(edges)]


class Ensemble:
    def __init__(self, size: int, batch: int, communicator: Communicator) -> None:
        """Each process gets whole micro-batches where there are enough."""
        if communicator.size > size:
            raise InputError(
                f"{communicator.size} processes cannot share {size} members. Use no more processes than members."
            )
        batch = batch if -(-size // batch) >= communicator.size else 1
        self.size, self.communicator = size, communicator
        self.coupled = False  # Whether a model's members affect each other, by its word or by its deeds.
        self._all = [
            range(batch * part.start, min(batch * part.stop, size))
            for part in even_shares(-(-size // batch), communicator.size)
        ]
        self.members = self._all[communicator.rank]

    def statistics(self, values: Tensor, names: Sequence[str]) -> Tensor:
        """`(statistic, ...)` over the whole ensemble, from this process's `(member, ...)`."""
        return self._reduce(values, lambda x: torch.stack(list(statistics(x, names).values())))

    def _reduce(self, values: Tensor, reduction: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies a cell-by-cell reduction, from `(every member, cell)` to `(result, cell)`, to `(member, ...)`.

        Each process reduces its own range of cells, and all get the whole result.
        """
        flat, communicator = values.reshape(len(values), -1), self.communicator
        if communicator.size == 1:
            return reduction(flat).view(-1, *values.shape[1:])
        cells = even_shares(flat.shape[1], communicator.size)
        own = len(cells[communicator.rank])
        parts = communicator.all_to_all(
            [flat[:, part.start : part.stop] for part in cells], [len(held) * own for held in self._all]
        )
        # With no cells of its own, a process still needs the number of results.
        reduced = reduction(torch.cat(parts).view(self.size, own) if own else flat.new_zeros(self.size, 1))[:, :own]
        parts = communicator.all_to_all([reduced] * communicator.size, [len(reduced) * len(part) for part in cells])
        return torch.cat([x.view(len(reduced), len(part)) for x, part in zip(parts, cells)], 1).view(
            -1, *values.shape[1:]
        )

    def collect(self, values: Tensor, block: range, owner: int) -> Tensor | None:
        """Brings a block of members to one process. The others get None."""
        communicator, first = self.communicator, self.members.start
        own = values[max(block.start - first, 0) : max(block.stop - first, 0)]
        if communicator.size == 1:
            return own
        counts = [len(range(max(block.start, held.start), min(block.stop, held.stop))) for held in self._all]
        sizes = [count * values[0].numel() * (communicator.rank == owner) for count in counts]
        parts = communicator.all_to_all([own if k == owner else own[:0] for k in range(communicator.size)], sizes)
        return torch.cat(parts).view(-1, *values.shape[1:]) if communicator.rank == owner else None
