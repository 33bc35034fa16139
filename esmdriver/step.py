"""What a model may ask of the driver during one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

import torch
from torch import Tensor

from esmdriver.clock import Calendar
from esmdriver.component import Tensors
from esmdriver.ensemble import Ensemble
from esmkernels import noise
from esmkernels.memory import empty
from esmkernels.threads import parallel


@dataclass(frozen=True)
class Step:
    calendar: Calendar
    start: int
    end: int  # The same as `start` in `initialize`.
    wanted: frozenset[str]  # The exports that anyone reads of this step.
    ensemble: Ensemble
    batch: int
    device: torch.device
    key: tuple[str | int, ...]  # The seed, the run's start and the component.

    @property
    def members(self) -> range:
        """The numbers of the members in this process."""
        return self.ensemble.members

    def noise(self, label: str, *shape: int) -> Tensor:
        """Standard normal `(member, *shape)`. The same label in the same step gives the same values."""
        key = (*self.key, "initialize" if self.start == self.end else "advance", label)
        return noise.normal(key, self.members, self.start, shape).to(self.device, non_blocking=True)

    def statistics(self, values: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """`mean`, `std`, `min`, `max` or `qNN` over the whole ensemble, each with a member axis of one."""
        self.ensemble.coupled = True
        reduced = self.ensemble.statistics(values, names)
        return dict(zip(names, reduced.split(1)))

    def map(self, function: Callable[..., Mapping[str, Tensor]], *given: Tensors) -> dict[str, Tensor]:
        """Calls `function` on micro-batches of the mappings in `given`, and joins its results.

        A member always has the same slot in a batch of the same size, on one thread, so its bits do not depend on
        the other members or on the cores. Tensors that all members share (a member axis of one) are expanded.
        """
        members, size = self.members, self.batch
        firsts = range(members.start - members.start % size, members.stop, size)
        joined: dict[str, Tensor] = {}
        lock = Lock()

        def work(k: int) -> None:
            first = firsts[k] - members.start
            low, high = max(first, 0), min(first + size, len(members))

            def slots(tensor: Tensor) -> Tensor:
                if len(tensor) == 1:
                    return tensor.expand(size, *tensor.shape[1:]).contiguous()
                if high - low == size:
                    return tensor[low:high].contiguous()
                return tensor[torch.arange(first, first + size, device=tensor.device).clamp(low, high - 1)].contiguous()

            result = function(*({name: slots(tensor) for name, tensor in mapping.items()} for mapping in given))
            with lock:
                for name, tensor in result.items():
                    if name not in joined:
                        joined[name] = empty(len(members), *tensor.shape[1:], device=tensor.device, dtype=tensor.dtype)
            for name, tensor in result.items():
                joined[name][low:high] = tensor[low - first : high - first]

        if self.device.type == "cpu":
            parallel(work, len(firsts))
        else:
            for k in range(len(firsts)):
                work(k)
        return joined
