"""Which members this process holds, and the operations that need the others.

Processes exchange members and never partial results, so no value depends on how the members are shared out.
"""

import copy
import itertools
import math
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
    """The members of a run, shared among its processes. `members` are the numbers of this process's own."""

    def __init__(self, size: int, batch: int, communicator: Communicator) -> None:
        """Each process gets whole micro-batches where there are enough."""
        if communicator.size > size:
            raise InputError(
                f"{communicator.size} processes cannot share {size} members. Use no more processes than members."
            )
        if math.ceil(size / batch) < communicator.size:
            batch = 1
        self.size = size
        self.communicator = communicator
        self.coupled = False  # Whether a model's members affect each other: it says so, or has asked for statistics.
        batches = even_shares(math.ceil(size / batch), communicator.size)
        self._all = [range(batch * share.start, min(batch * share.stop, size)) for share in batches]
        self.members = self._all[communicator.rank]

    def part(self, members: range) -> "Ensemble":
        """Returns the ensemble as it is to a thread that steps only some of this process's members."""
        part = copy.copy(self)
        part.members = members
        return part

    def own_share(self, values: Tensor) -> Tensor:
        """Returns this process's members of a source's `(member, ...)`. If it has fewer than the run, they repeat."""
        if len(values) == 1:
            return values
        if len(values) >= self.size:
            return values[self.members.start : self.members.stop]
        return values[[member % len(values) for member in self.members]]

    def statistics(self, values: Tensor, names: Sequence[str]) -> Tensor:
        """Returns `(statistic, ...)` over the whole ensemble, from this process's `(member, ...)`."""
        return self._reduce(values, lambda x: torch.stack(list(statistics(x, names).values())))

    def _reduce(self, values: Tensor, reduction: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies a cell-by-cell reduction, from `(every member, cell)` to `(result, cell)`, to `(member, ...)`.

        Each process reduces its own range of cells, and all get the whole result.
        """
        flat = values.reshape(len(values), -1)
        communicator = self.communicator
        if communicator.size == 1:
            return reduction(flat).view(-1, *values.shape[1:])
        cells = even_shares(flat.shape[1], communicator.size)
        own_cells = len(cells[communicator.rank])
        outgoing = [flat[:, share.start : share.stop] for share in cells]
        received = communicator.all_to_all(outgoing, [len(held) * own_cells for held in self._all])
        if own_cells:
            reduced = reduction(torch.cat(received).view(self.size, own_cells))
        else:  # It still needs the number of results.
            reduced = reduction(flat.new_zeros(self.size, 1))[:, :0]

        results = len(reduced)
        received = communicator.all_to_all([reduced] * communicator.size, [results * len(share) for share in cells])
        whole = torch.cat([part.view(results, len(share)) for part, share in zip(received, cells)], 1)
        return whole.view(-1, *values.shape[1:])

    def collect(self, values: Tensor, block: range, owner: int) -> Tensor | None:
        """Brings a block of members to one process. The others get None."""
        communicator = self.communicator
        first = self.members.start
        own = values[max(block.start - first, 0) : max(block.stop - first, 0)]
        if communicator.size == 1:
            return own
        counts = [len(range(max(block.start, held.start), min(block.stop, held.stop))) for held in self._all]
        is_owner = communicator.rank == owner
        sizes = [count * values[0].numel() if is_owner else 0 for count in counts]
        outgoing = [own if rank == owner else own[:0] for rank in range(communicator.size)]
        received = communicator.all_to_all(outgoing, sizes)
        return torch.cat(received).view(-1, *values.shape[1:]) if is_owner else None
