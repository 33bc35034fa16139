"""The coupler at run time: it reads forcing ahead of the models, and passes frames between them."""

import zlib
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass

import torch
from torch import Tensor

from esmdriver.component import Tensors
from esmdriver.coupler.links import ModelLink, SourceLink
from esmdriver.coupler.records_read import RecordsRead
from esmdriver.coupler.used_records import Entry, UsedRecords
from esmdriver.coupler.wiring import Wiring
from esmdriver.fields import VECTORS
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.utils.timing import Timers
from esmkernels.transfer import to_device

AHEAD = 3  # Steps of forcing that may wait for each model.


@dataclass(frozen=True)
class Reading:
    """One import from a source, for one step."""

    values: Tensor
    checksum: bytes
    records: list[Entry]  # For monthly data, the stored records that it was made from.


class Coupler:
    """Supplies the inputs of each model's steps, and keeps checksums of the forcing that has entered the state."""

    def __init__(
        self,
        wiring: Wiring,
        records_read: Mapping[str, RecordsRead],
        device: torch.device,
        communicator: Communicator,
        timers: Timers,
    ) -> None:
        """`records_read` are of the sources that edits read on the models' own grids."""
        self._records_read = records_read
        self._wiring = wiring
        self._device = device
        self._communicator = communicator
        self._timers = timers
        self._threads: dict[str, ThreadPoolExecutor] = {}
        self._queues: dict[str, deque[dict[str, Future[Reading]]]] = {model: deque() for model in wiring.specs}
        self._used_records = UsedRecords()
        self._checksums: dict[str, int] = {}  # Only the root process's are stored.
        self._model_links = wiring.keepers_of_frames
        source_fields = []
        for model in wiring.specs:
            for source_link in wiring.source_links(model):
                self._checksums[f"{model}.{source_link.need.name}"] = 0
                source_fields += source_link.regridded.source_fields
        self._reads_in_parallel = all(field.independent for field in source_fields)

    def wanted(self, model: str) -> set[str]:
        """Returns the exports of a model that another reads."""
        return {export.name for link in self._links_from(model) for export in link.exported_field.exports}

    def prefetch(self, model: str, index: int) -> None:
        """Begins to read the forcing of a model's step, and of the next few."""
        queue = self._queues[model]
        # What all members share is read by the root process alone.
        links = [link for link in self._wiring.source_links(model) if self._communicator.is_root or not link.shared]
        stop = min(index + AHEAD, self._wiring.counts[model])
        for ahead in range(index + len(queue), stop):
            queue.append({link.need.name: self._begin_reading(link, ahead) for link in links})

    def collect(self, model: str, index: int) -> dict[str, Tensor]:
        """Returns the inputs of a model's step, on its device. Steps must be collected in order."""
        self.prefetch(model, index)
        links = [link for link in self._wiring.links[model] if not isinstance(link, SourceLink)]
        with self._communicator.together():  # Nothing has changed yet if any of this fails.
            readings = {name: future.result() for name, future in self._queues[model][0].items()}
            from_models = {link.need.name: link.gather(index) for link in links}
        self._queues[model].popleft()
        for link in self._wiring.model_links(model):
            link.release(index)
        for name, reading in readings.items():
            self._note_used(f"{model}.{name}", reading)
        forcing = {name: reading.values for name, reading in readings.items()}
        if self._communicator.size > 1:
            forcing |= self._broadcast_shared(model, forcing)

        return {name: to_device(values, self._device) for name, values in forcing.items()} | from_models

    def wait(self) -> None:
        """Waits until no thread is reading. The netCDF library is not safe while a script uses it too."""
        wait([future for queue in self._queues.values() for readings in queue for future in readings.values()])

    def publish(self, model: str, exported: Tensors, edges: list[int]) -> None:
        """Passes a model's new frames, between the times in `edges`, to the models that read them."""
        for link in self._links_from(model):
            link.frames += link.exported_field.frames(exported, edges)

    def save(self, snapshot: Snapshot) -> None:
        """Puts the checksums, and the frames that models have yet to read, into a restart."""
        snapshot.facts["forcing_checksums"] = dict(self._checksums)
        snapshot.facts["forcing_records"] = self._used_records.stored()
        if read := {key: records.checked for key, records in self._records_read.items() if records.any}:
            snapshot.facts["edit_checksums"] = read
        for key, link in self._model_links.items():
            snapshot.put_frames(key, link.frames)

    def restore(self, snapshot: Snapshot) -> None:
        """Takes back what `save` has put into a restart."""
        self._checksums = dict(snapshot.facts.get("forcing_checksums", {}))
        self._used_records = UsedRecords(snapshot.facts.get("forcing_records"))
        for key, checked in snapshot.facts.get("edit_checksums", {}).items():
            self._records_read[key].checked = tuple(checked)
        for key, link in self._model_links.items():
            link.frames = snapshot.frames(key)

    def close(self) -> None:
        """Stops the threads that read ahead."""
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)

    def _links_from(self, model: str) -> list[ModelLink]:
        return [link for link in self._model_links.values() if link.provider == model]

    def _note_used(self, key: str, reading: Reading) -> None:
        if key in self._checksums:  # An old restart has none.
            self._checksums[key] = zlib.crc32(reading.checksum, self._checksums[key])
        self._used_records.enter(key, reading.records)

    def _broadcast_shared(self, model: str, forcing: Tensors) -> dict[str, Tensor]:
        """Returns the root process's copy of the forcing that all members share."""
        names = [link.need.name for link in self._wiring.source_links(model) if link.shared]
        if not names:
            return {}
        own = [forcing[name].numpy() for name in names] if self._communicator.is_root else []
        arrays = self._communicator.broadcast(own)
        return {name: torch.from_numpy(array) for name, array in zip(names, arrays)}

    def _begin_reading(self, link: SourceLink, index: int) -> Future[Reading]:
        def read() -> Reading:
            with self._timers("reading forcing", background=True):
                values = link.gather(index)
                return Reading(values, link.checksum(index, values), link.records_used(index))

        return self._thread_for(link.field.name).submit(copy_context().run, read)

    def _thread_for(self, name: str) -> ThreadPoolExecutor:
        """Returns a field's thread: one of its own, where that is safe. A vector's components are read together."""
        key = VECTORS.get(name, [name])[0] if self._reads_in_parallel else ""
        if key not in self._threads:
            self._threads[key] = ThreadPoolExecutor(1, "esmdriver-read")
        return self._threads[key]
