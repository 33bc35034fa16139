"""Passes a run's frames to its streams, and their records to a background writer."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.component import Tensors
from esmdriver.coupler.exported_field import ExportedField
from esmdriver.coupler.links import Link, intervals
from esmdriver.coupler.records_read import RecordsRead
from esmdriver.errors import RunError
from esmdriver.history.layout import layout
from esmdriver.history.store import Store
from esmdriver.history.stream import Stream, Track
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.timerule import Frame
from esmdriver.utils.background import Background, reported
from esmdriver.utils.timing import Timers
from esmkernels.transfer import to_host

PART = "writing history"  # Its name among the timers, and in errors.
QUEUE_BYTES = 1 << 29
LEAST_JOB_BYTES = 1 << 16  # What a small record counts for in the queue.


class History:
    """The output of a run: it reduces the frames of every stream, and writes the records on another thread.

    Each process has a writer, which gets the same sequence of openings and commits. A writer that fails holds its
    error back until the next commit, where all processes learn of it together.
    """

    def __init__(
        self, streams: Sequence[Stream], locations: Mapping[str, str], communicator: Communicator, timers: Timers
    ) -> None:
        self._streams = streams
        self._communicator = communicator
        self._tracks = [(stream, track) for stream in streams for track in stream.tracks]
        self._stores = {stream.name: Store(locations[stream.name], layout(stream)) for stream in streams}
        self._writer = Background(PART, timers, QUEUE_BYTES)
        self._failure: RunError | None = None

    @property
    def failing(self) -> bool:
        """Whether a write has failed, so that the next commit will raise its error."""
        return self._failure is not None

    def open(self, attrs: Mapping[str, Any]) -> None:
        """Prepares the stores for what follows the records written so far."""
        for stream in self._streams:
            store = self._stores[stream.name]
            of_stream = {
                "title": stream.name,
                "comment": stream.spec.about,
                "members": stream.ensemble.size,
                "complete_until": _complete_until(stream),
            }
            self._submit_jointly(on_root=partial(store.open, {**attrs, **of_stream}, _final_records(stream)))
            self._submit_jointly(on_others=store.attach)
        self.commit()
        self._write_complete_records()

    def inherit(self, snapshot: Snapshot, locations: Mapping[str, str]) -> None:
        """Takes up some streams from another run's restart, and copies the records that led to it from its stores."""
        self.restore(snapshot, without=self._stores.keys() - locations.keys())
        for stream in (stream for stream in self._streams if stream.name in locations):
            store = self._stores[stream.name]
            self._submit_jointly(on_root=partial(store.copy, locations[stream.name], _final_records(stream)))
        self._write_complete_records()

    def wanted(self, model: str, start: int, end: int) -> set[str]:
        """Returns the exports that the streams read of a model's step."""
        names: set[str] = set()
        for stream, track in self._tracks:
            source = track.source
            if stream.settings.component != model or not isinstance(source, ExportedField):
                continue
            if _reads_step(stream, source, start, end):
                names.update(_exports_of(source, track.ice))
        return names

    def take(
        self, model: str, exported: Tensors, edges: list[int], inputs: Tensors, index: int, wanted: Set[str]
    ) -> None:
        """Takes the `wanted` frames between `edges`, and the inputs of the step `index` that made them."""
        for stream, track in self._tracks:
            source = track.source
            if stream.settings.component != model:
                continue
            if isinstance(source, ExportedField):
                is_given = all(name in wanted for name in _exports_of(source, track.ice))
                frames = source.frames(exported, edges) if is_given else []
            elif inputs:
                frames = _received_frames(source, [inputs[name] for name in track.imports], index)
            else:
                continue
            for number, frame in enumerate(frames):
                ice = track.ice.frames(exported, edges)[number].values if track.ice else None
                values = track.transform.of_frame(frame, ice)
                values = values.expand(len(stream.ensemble.members), *values.shape[1:])
                track.reduction.add(Frame(frame.start, frame.end, values))
            self._write(stream, track, track.reduction.drain(stream.setup.stop))

    def finish(self) -> None:
        """Writes the records that the stop cuts short."""
        for stream, track in self._tracks:
            self._write(stream, track, track.reduction.finish(stream.setup.stop))

    def commit(self, finished: bool = False) -> Future[None]:
        """Returns a future that is done when all that was taken so far is safely stored."""
        for stream in self._streams:
            store = self._stores[stream.name]
            counts = _final_records(stream)
            until = _complete_until(stream)
            if finished:
                counts = dict.fromkeys(counts, stream.records)
                until = stream.setup.calendar.text(stream.setup.stop)
            self._submit_jointly(on_root=store.flush, on_others=store.flush)
            self._submit_jointly(on_root=partial(store.commit, until, counts, finished))
        return self._writer.submit(lambda: None)

    def save(self, snapshot: Snapshot) -> None:
        """Puts the unfinished records, and the checksums of the anomalies' sources, into a restart."""
        snapshot.facts["anomaly_checksums"] = {
            key: records.checked for key, records in records_read(self._streams).items()
        }
        for stream, track in self._tracks:
            key = _restart_key(stream, track)
            track.reduction.save(snapshot, key)
            if track.transform.subtracts_from_records:
                snapshot.facts[key]["before_anomaly"] = True

    def restore(self, snapshot: Snapshot, without: Collection[str] = ()) -> None:
        """Takes up the state that `save` put into a restart, for all streams but some."""
        streams = [stream for stream in self._streams if stream.name not in without]
        checksums = snapshot.facts.get("anomaly_checksums", {})
        for key, records in records_read(streams).items():
            records.checked = tuple(checksums.get(key, records.checked))
        for stream, track in (pair for pair in self._tracks if pair[0] in streams):
            key = _restart_key(stream, track)
            track.reduction.restore(snapshot, key)
            # The sums in a restart of version 0.2 are of anomalies, so such a run goes on taking them from each frame.
            track.transform.subtracts_from_records = snapshot.facts[key].get("before_anomaly", False)

    def close(self) -> None:
        """Ends the writer's thread."""
        self._writer.close()

    def _submit_jointly(
        self, on_root: Callable[[], None] | None = None, on_others: Callable[[], None] | None = None
    ) -> None:
        """Queues a job that the writers of all processes finish, or fail, together."""
        action = on_root if self._communicator.is_root else on_others

        def job() -> None:
            with self._communicator.together(), reported(PART):
                if self._failure:
                    raise self._failure
                if action:
                    action()

        self._writer.submit(job)

    def _write_complete_records(self) -> None:
        """Writes what the frames in a restart complete, since they may have overshot an earlier stop."""
        for stream, track in self._tracks:
            self._write(stream, track, track.reduction.drain(stream.setup.stop))

    def _write(self, stream: Stream, track: Track, records: Iterable[tuple[int, Tensor]]) -> None:
        store = self._stores[stream.name]
        for record, reduced in records:
            values = track.transform.of_record(reduced, *stream.bounds[record].tolist())
            for name, statistic in stream.statistics(track, values):  # Every process takes part in computing them.
                if self._communicator.is_root:
                    self._submit_write(store, name, record, 0, statistic)
            if track.members:
                self._write_members(stream, track, record, values)

    def _write_members(self, stream: Stream, track: Track, record: int, values: Tensor) -> None:
        """The root writes a small record. The shards of a large one go to each process in turn."""
        store = self._stores[stream.name]
        name = track.field.name
        in_shard = store.members_in_shard(name)
        size = in_shard or stream.ensemble.size
        for shard, first in enumerate(range(0, stream.ensemble.size, size)):
            owner = (record + shard) % self._communicator.size if in_shard else 0
            members = stream.ensemble.collect(values, range(first, first + size), owner)
            if members is not None:
                self._submit_write(store, name, record, first, track.masked(members))

    def _submit_write(self, store: Store, name: str, record: int, member: int, values: Tensor) -> None:
        on_host = to_host(values)

        def job() -> None:
            try:
                with reported(PART):
                    if not self._failure:
                        store.write(name, record, member, on_host().numpy())
            except RunError as error:
                self._failure = error

        self._writer.submit(job, max(values.nbytes, LEAST_JOB_BYTES))


def has_stream(facts: Mapping[str, Any], stream: Stream) -> bool:
    """Returns whether the restart with these facts was saved by a run that had a stream."""
    return all(_restart_key(stream, track) in facts for track in stream.tracks)


def records_read(streams: Iterable[Stream]) -> dict[str, RecordsRead]:
    """Returns what some streams have read of the sources of their anomalies, under the keys that restarts use."""
    return {
        f"{stream.name}/{track.field.name}{role}": baseline.records_read
        for stream in streams
        for track in stream.tracks
        for role, baseline in track.transform.baselines.items()
    }


def _restart_key(stream: Stream, track: Track) -> str:
    return f"history/{stream.name}/{track.field.name}"


def _final_records(stream: Stream) -> dict[str, int]:
    """Returns how many records of each array are final."""
    return {name: track.reduction.written for track in stream.tracks for name in track.arrays}


def _complete_until(stream: Stream) -> str:
    written = min(track.reduction.written for track in stream.tracks)
    return stream.setup.calendar.text(max(stream.setup.start, stream.windows.tick(written)))


def _exports_of(source: ExportedField, ice: ExportedField | None) -> list[str]:
    exports = source.exports + ice.exports if ice else source.exports
    return [export.name for export in exports]


def _reads_step(stream: Stream, source: ExportedField, start: int, end: int) -> bool:
    """Returns whether a stream needs a step's frames. One of instants needs only the steps beside them."""
    if stream.settings.time != "instant" or start == end:
        return True
    reach = end
    if not source.exports[0].mean:
        # An instant that falls within the next step may lie between its first frame and this step's last.
        steps = Schedule(stream.windows.calendar, stream.setup.start, stream.spec.step)
        reach = steps.tick(steps.index(end) + 1) - 1
    return stream.windows.index(reach) > stream.windows.index(start)


def _received_frames(link: Link, parts: list[Tensor], step: int) -> list[Frame]:
    """Returns what a model received in a step, in the order of time. `parts` is one field, or a vector's two."""
    values = parts[0] if len(parts) == 1 else torch.stack(torch.broadcast_tensors(*parts), 2)
    windows = intervals(link.need, link.steps, step)
    frames = [Frame(start, end, frame) for (start, end), frame in zip(windows, values.unbind(1))]
    return sorted(frames, key=lambda frame: (frame.start, frame.end))
