"""What a model may ask of the driver during one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

import torch
from torch import Tensor

from esmdriver.clock import Calendar
from esmdriver.component import Tensors
from esmdriver.parallel.ensemble import Ensemble, even_shares
from esmkernels import noise
from esmkernels.memory import empty
from esmkernels.threads import parallel


@dataclass(frozen=True)
class Step:
    """One step of a model: its times, and the driver's noise, micro-batches and ensemble statistics."""

    calendar: Calendar
    start: int
    end: int  # The same as `start` in `initialize`.
    wanted: frozenset[str]  # The exports that are needed from this step. A model may skip the others.
    ensemble: Ensemble  # How the members are shared among processes.
    batch: int  # The members in a micro-batch.
    device: torch.device
    key: tuple[str | int, ...]  # What `noise` is drawn from: the seed, the run's start and the component.

    @property
    def members(self) -> range:
        """The numbers of the members in this process."""
        return self.ensemble.members

    @property
    def run_start(self) -> int:
        """The time at which the run began. A branch has its control's."""
        return int(self.key[1])

    def noise(self, label: str, *shape: int) -> Tensor:
        """Returns standard normal `(member, *shape)`. The same label in the same step gives the same values."""
        key = (*self.key, "initialize" if self.start == self.end else "advance", label)
        return noise.normal(key, self.members, self.start, shape, self.device)

    def statistics(self, values: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns `mean`, `std`, `min`, `max` or `qNN` over the whole ensemble, each with a member axis of one."""
        self.ensemble.coupled = True
        reduced = self.ensemble.statistics(values, names)
        return dict(zip(names, reduced.split(1)))

    def map(
        self, function: Callable[..., Mapping[str, Tensor]], *given: Tensors, any_size_up_to: int | None = None
    ) -> dict[str, Tensor]:
        """Calls `function` on micro-batches of the mappings in `given`, and joins its results.

        A member always has the same slot in a batch of the same size, on one thread, so its bits do not depend on
        the other members or on the cores. Tensors that all members share (a member axis of one) are expanded.

        A function whose bits depend on neither size nor slot may say so with `any_size_up_to`. It then gets batches
        of about equal size, with no slot wasted.
        """
        count = len(self.members)
        batches = self.batches(any_size_up_to)
        joined: dict[str, Tensor] = {}
        lock = Lock()

        def work(k: int) -> None:
            slots = batches[k]
            low = max(slots.start, 0)
            high = min(slots.stop, count)
            result = function(*(self.batch_of(mapping, slots) for mapping in given))
            with lock:
                for name, tensor in result.items():
                    if name not in joined:
                        joined[name] = empty(count, *tensor.shape[1:], device=tensor.device, dtype=tensor.dtype)
            for name, tensor in result.items():
                joined[name][low:high] = tensor[low - slots.start : high - slots.start]

        if self.device.type == "cpu":
            parallel(work, len(batches))
        else:
            for k in range(len(batches)):
                work(k)
        return joined

    def batches(self, any_size_up_to: int | None = None) -> list[range]:
        """Each batch's slots, counted from this process's first member. The first and last may reach past its own."""
        count = len(self.members)
        if any_size_up_to:
            return even_shares(count, -(-count // any_size_up_to))
        offset = self.members.start % self.batch
        return [range(first, first + self.batch) for first in range(-offset, count, self.batch)]

    def batch_of(self, tensors: Tensors, slots: range) -> dict[str, Tensor]:
        """Returns one micro-batch of some tensors. A slot that has no member repeats the nearest that has."""
        low = max(slots.start, 0)
        high = min(slots.stop, len(self.members))

        def rows(tensor: Tensor) -> Tensor:
            if len(tensor) == 1:
                return tensor.expand(len(slots), *tensor.shape[1:])
            if len(slots) == high - low:
                return tensor if len(tensor) == len(slots) else tensor[low:high]
            return tensor[torch.arange(slots.start, slots.stop, device=tensor.device).clamp(low, high - 1)]

        return {name: rows(tensor).contiguous() for name, tensor in tensors.items()}
