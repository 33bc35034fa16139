"""The coupler at run time: it reads forcing ahead of the models, and passes frames between them."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

import torch
from torch import Tensor

from esmdriver.component import Tensors
from esmdriver.coupler.wiring import Wiring
from esmdriver.snapshot import Snapshot
from esmdriver.team import Team
from esmdriver.timing import Timers
from esmkernels.transfer import to_device

AHEAD = 3  # Steps of forcing that may wait for each model.


class Coupler:
    def __init__(self, wiring: Wiring, device: torch.device, team: Team, timers: Timers) -> None:
        self._team = team
        self._wiring, self._device, self._timers = wiring, device, timers
        self._reader = ThreadPoolExecutor(1, "esmdriver-read")
        self._queues: dict[str, deque[Future[dict[str, Tensor]]]] = {name: deque() for name in wiring.specs}
        self._links = {f"{name}/{link.need.name}": link for name in wiring.specs for link in wiring.model_links(name)}

    def wanted(self, name: str) -> set[str]:
        """The exports of a model that another reads."""
        return {part.name for link in self._links.values() if link.provider == name for part in link.outlet.exports}

    def prefetch(self, name: str, index: int) -> None:
        queue = self._queues[name]
        for ahead in range(index + len(queue), min(index + AHEAD, self._wiring.counts[name])):
            queue.append(self._reader.submit(copy_context().run, self._read, name, ahead))

    def collect(self, name: str, index: int) -> dict[str, Tensor]:
        """The inputs of a model's step. Steps must be collected in order."""
        self.prefetch(name, index)
        with self._team.together():
            forcing = self._queues[name].popleft().result()
        if self._team.size > 1 and (
            shared := [link.need.name for link in self._wiring.source_links(name) if link.shared]
        ):
            arrays = self._team.share([forcing[field].numpy() for field in shared] if self._team.leads else [])
            forcing |= dict(zip(shared, map(torch.from_numpy, arrays)))
        inputs = {field: to_device(values, self._device) for field, values in forcing.items()}
        rest = (link for link in self._wiring.links[name] if link.need.name not in inputs)
        return inputs | {link.need.name: link.gather(index) for link in rest}

    def publish(self, name: str, exported: Tensors, edges: list[int]) -> None:
        for link in self._links.values():
            if link.provider == name:
                link.frames += link.outlet.frames(exported, edges)

    def _read(self, name: str, index: int) -> dict[str, Tensor]:
        with self._timers("reading forcing", background=True):
            # What all members share is read by the leader alone.
            own = (link for link in self._wiring.source_links(name) if self._team.leads or not link.shared)
            return {link.need.name: link.gather(index) for link in own}

    def save(self, snapshot: Snapshot) -> None:
        for key, link in self._links.items():
            snapshot.put_frames(f"coupler/{key}", link.frames)

    def restore(self, snapshot: Snapshot) -> None:
        for key, link in self._links.items():
            link.frames = snapshot.frames(f"coupler/{key}")

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
