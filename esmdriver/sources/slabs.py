"""Loads the records of a large field a few levels at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SlabLoader:
    """The `load` of a series whose records are large. It can also load a part of a record.

    A slab is a group of levels that the files store together, so that reading all of them costs little more than one.
    """

    slabs: list[list[int]]  # The levels of each, counted from the top.
    load_levels: Callable[[int, Sequence[int]], Tensor]  # Gives some of a slab's levels in a record.

    def __call__(self, record: int) -> Tensor:
        """Returns a whole record."""
        first, *others = self.slabs
        top = self.load_levels(record, first)
        members, _, cells = top.shape
        whole = torch.empty(members, sum(map(len, self.slabs)), cells)
        whole[:, first] = top
        for slab in others:
            whole[:, slab] = self.load_levels(record, slab)
        return whole
