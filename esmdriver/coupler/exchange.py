"""The coupler at run time: it reads forcing ahead of the models, and passes frames between them."""

import zlib
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

import torch
from torch import Tensor

from esmdriver.component import Tensors
from esmdriver.coupler.ledger import Entry, Ledger
from esmdriver.coupler.links import SourceLink
from esmdriver.coupler.wiring import Wiring
from esmdriver.fields import VECTORS
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.utils.timing import Timers
from esmkernels.transfer import to_device

AHEAD = 3  # Steps of forcing that may wait for each model.

Reading = tuple[Tensor, bytes, list[Entry]]  # One import for one step, its checksum, and the monthly records used.


class Coupler:
    def __init__(self, wiring: Wiring, device: torch.device, communicator: Communicator, timers: Timers) -> None:
        self._communicator = communicator
        self._wiring, self._device, self._timers = wiring, device, timers
        self._readers: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "esmdriver-read"))
        regridded_fields = [link.regridded for name in wiring.specs for link in wiring.source_links(name)]
        self._in_parallel = all(
            source_field.independent for regridded in regridded_fields for source_field in regridded.source_fields
        )
        # Of all the forcing that has entered the state. Only the leader's are stored.
        self._checksums = {f"{name}.{link.need.name}": 0 for name in wiring.specs for link in wiring.source_links(name)}
        self._ledger = Ledger()
        self._queues: dict[str, deque[dict[str, Future[Reading]]]] = {name: deque() for name in wiring.specs}
        self._links = {f"{name}/{link.need.name}": link for name in wiring.specs for link in wiring.model_links(name)}

    def wanted(self, name: str) -> set[str]:
        """The exports of a model that another reads."""
        return {
            part.name for link in self._links.values() if link.provider == name for part in link.exported_field.exports
        }

    def prefetch(self, name: str, index: int) -> None:
        queue = self._queues[name]
        # What all members share is read by the leader alone.
        links = [link for link in self._wiring.source_links(name) if self._communicator.is_root or not link.shared]
        for ahead in range(index + len(queue), min(index + AHEAD, self._wiring.counts[name])):
            queue.append({link.need.name: self._begin_reading(link, ahead) for link in links})

    def collect(self, name: str, index: int) -> dict[str, Tensor]:
        """The inputs of a model's step. Steps must be collected in order."""
        self.prefetch(name, index)
        with self._communicator.together():
            readings = {field: read.result() for field, read in self._queues[name].popleft().items()}
        forcing = {field: values for field, (values, *_) in readings.items()}
        for field, (_, checksum, records) in readings.items():
            if (key := f"{name}.{field}") in self._checksums:
                self._checksums[key] = zlib.crc32(checksum, self._checksums[key])
            self._ledger.enter(key, records)
        if self._communicator.size > 1 and (
            shared := [link.need.name for link in self._wiring.source_links(name) if link.shared]
        ):
            arrays = self._communicator.broadcast(
                [forcing[field].numpy() for field in shared] if self._communicator.is_root else []
            )
            forcing |= dict(zip(shared, map(torch.from_numpy, arrays)))
        inputs = {field: to_device(values, self._device) for field, values in forcing.items()}
        rest = (link for link in self._wiring.links[name] if link.need.name not in inputs)
        return inputs | {link.need.name: link.gather(index) for link in rest}

    def publish(self, name: str, exported: Tensors, edges: list[int]) -> None:
        for link in self._links.values():
            if link.provider == name:
                link.frames += link.exported_field.frames(exported, edges)

    def _begin_reading(self, link: SourceLink, index: int) -> Future[Reading]:
        """Each field has a thread of its own, where that is safe. A vector's components share their feeds."""
        name = link.source_field.field.name
        thread = VECTORS.get(name, [name])[0] if self._in_parallel else ""

        def read() -> Reading:
            with self._timers("reading forcing", background=True):
                values = link.gather(index)
                return values, link.checksum(index, values), link.records_used(index)

        return self._readers[thread].submit(copy_context().run, read)

    def save(self, snapshot: Snapshot) -> None:
        snapshot.facts["forcing_checksums"] = dict(self._checksums)
        snapshot.facts["forcing_records"] = self._ledger.stored()
        for key, link in self._links.items():
            snapshot.put_frames(f"coupler/{key}", link.frames)

    def restore(self, snapshot: Snapshot) -> None:
        self._checksums = dict(snapshot.facts.get("forcing_checksums", {}))
        self._ledger = Ledger(snapshot.facts.get("forcing_records"))
        for key, link in self._links.items():
            link.frames = snapshot.frames(f"coupler/{key}")

    def close(self) -> None:
        for reader in self._readers.values():
            reader.shutdown(cancel_futures=True)
