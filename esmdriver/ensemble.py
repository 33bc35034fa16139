"""Which members this process holds, and the operations that need the others.

Processes exchange members and never partial results, so no value depends on how the members are shared out.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.team import Team
from esmkernels.statistics import statistics


def even_shares(count: int, parts: int) -> list[range]:
    """Cuts `range(count)` into parts whose sizes differ by one at most."""
    edges = [count * k // parts for k in range(parts + 1)]
    return [range(first, last) for first, last in itertools.pairwise(edges)]


class Ensemble:
    def __init__(self, size: int, batch: int, team: Team) -> None:
        """Each process gets whole micro-batches where there are enough."""
        if team.size > size:
            raise InputError(f"{team.size} processes cannot share {size} members. Use no more processes than members.")
        batch = batch if -(-size // batch) >= team.size else 1
        self.size, self.team = size, team
        self.coupled = False  # Whether a model's members affect each other, by its word or by its deeds.
        self._all = [
            range(batch * part.start, min(batch * part.stop, size))
            for part in even_shares(-(-size // batch), team.size)
        ]
        self.members = self._all[team.rank]

    def statistics(self, values: Tensor, names: Sequence[str]) -> Tensor:
        """`(statistic, ...)` over the whole ensemble, from this process's `(member, ...)`."""
        return self._reduce(values, lambda x: torch.stack(list(statistics(x, names).values())))

    def _reduce(self, values: Tensor, reduction: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies a cell-by-cell reduction, from `(every member, cell)` to `(result, cell)`, to `(member, ...)`.

        Each process reduces its own range of cells, and all get the whole result.
        """
        flat, team = values.reshape(len(values), -1), self.team
        if team.size == 1:
            return reduction(flat).view(-1, *values.shape[1:])
        cells = even_shares(flat.shape[1], team.size)
        own = len(cells[team.rank])
        parts = team.exchange(
            [flat[:, part.start : part.stop] for part in cells], [len(held) * own for held in self._all]
        )
        # With no cells of its own, a process still needs the number of results.
        reduced = reduction(torch.cat(parts).view(self.size, own) if own else flat.new_zeros(self.size, 1))[:, :own]
        parts = team.exchange([reduced] * team.size, [len(reduced) * len(part) for part in cells])
        return torch.cat([x.view(len(reduced), len(part)) for x, part in zip(parts, cells)], 1).view(
            -1, *values.shape[1:]
        )

    def collect(self, values: Tensor, block: range, owner: int) -> Tensor | None:
        """Brings a block of members to one process. The others get None."""
        team, first = self.team, self.members.start
        own = values[max(block.start - first, 0) : max(block.stop - first, 0)]
        if team.size == 1:
            return own
        counts = [len(range(max(block.start, held.start), min(block.stop, held.stop))) for held in self._all]
        sizes = [count * values[0].numel() * (team.rank == owner) for count in counts]
        parts = team.exchange([own if k == owner else own[:0] for k in range(team.size)], sizes)
        return torch.cat(parts).view(-1, *values.shape[1:]) if team.rank == owner else None
