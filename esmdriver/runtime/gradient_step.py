"""A step whose micro-batches and ensemble statistics torch can differentiate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

import torch
from torch import Tensor

from esmdriver.component import Tensors
from esmdriver.step import Step
from esmkernels import statistics


@dataclass(frozen=True)
class GradientStep(Step):
    """A step for some of an ensemble's members, all on the calling thread.

    Other threads step other members meanwhile. A model expects that only within `map`, so each holds `turn` elsewhere.
    """

    turn: Lock

    def statistics(self, values: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns statistics over the members, which must then be the whole ensemble."""
        simple: dict[str, Callable[..., Tensor]] = {"mean": torch.mean, "min": torch.amin, "max": torch.amax}
        others = [name for name in names if name not in simple]
        found = statistics.reference(values, others) if others else {}
        return {name: (simple[name](values, 0) if name in simple else found[name])[None] for name in names}

    def map(
        self, function: Callable[..., Mapping[str, Tensor]], *given: Tensors, any_size_up_to: int | None = None
    ) -> dict[str, Tensor]:
        """Calls `function` on micro-batches, in order, and joins its results."""
        count = len(self.members)
        parts = []
        self.turn.release()
        try:
            for slots in self.batches(any_size_up_to):
                result = function(*(self.batch_of(mapping, slots) for mapping in given))
                own = slice(max(-slots.start, 0), count - slots.start)
                parts.append({name: x if len(x[own]) == len(x) else x[own] for name, x in result.items()})
        finally:
            self.turn.acquire()
        if len(parts) == 1:
            return parts[0]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
