"""Feeds a run's frames to its streams, and their records to a background writer."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.component import Tensors
from esmdriver.coupler.exported_field import ExportedField
from esmdriver.coupler.links import intervals
from esmdriver.errors import RunError
from esmdriver.history.baseline import Baseline
from esmdriver.history.layout import layout
from esmdriver.history.store import Store
from esmdriver.history.stream import Stream, Track
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.timerule import Frame
from esmdriver.utils.background import Background, reported
from esmdriver.utils.timing import Timers
from esmkernels.transfer import to_host

PART = "writing history"
QUEUE_BYTES = 1 << 29


def _written(stream: Stream) -> dict[str, int]:
    """How many records of each array are final."""
    return {name: track.reduction.written for track in stream.tracks for name in track.arrays}


class History:
    """Each process has a writer, which gets the same sequence of openings and commits.

    A writer that fails holds its error back until the next commit, where all processes learn of it together.
    """

    def __init__(
        self, streams: Sequence[Stream], locations: Mapping[str, str], communicator: Communicator, timers: Timers
    ) -> None:
        self._streams, self._communicator = streams, communicator
        self._tracks = [(stream, track) for stream in streams for track in stream.tracks]
        self._stores = {stream.name: Store(locations[stream.name], layout(stream)) for stream in streams}
        self._writer = Background(PART, timers, QUEUE_BYTES)
        self._failure: RunError | None = None

    def _jointly(self, leader: Callable[[], None], others: Callable[[], None] | None) -> Future[None]:
        def job() -> None:
            with self._communicator.together(), reported(PART):
                if self._failure:
                    raise self._failure
                if action := leader if self._communicator.is_root else others:
                    action()

        return self._writer.submit(job)

    @property
    def failing(self) -> bool:
        return self._failure is not None

    def wanted(self, model: str, start: int, end: int) -> set[str]:
        """The exports that a stream reads of a model's step. A stream of instants reads only the steps beside them."""
        names: set[str] = set()
        for stream, track in self._tracks:
            if stream.settings.component == model and isinstance(track.source, ExportedField):
                exports, ticks = track.source.exports, stream.windows
                # An instant that falls within the next step may lie between its first frame and this step's last.
                steps = Schedule(ticks.calendar, stream.setup.start, stream.spec.step)
                reach = end if exports[0].mean else steps.tick(steps.index(end) + 1) - 1
                if stream.settings.time != "instant" or start == end or ticks.index(reach) > ticks.index(start):
                    names |= {export.name for export in exports}
                    names |= {export.name for export in track.ice.exports} if track.ice else set()
        return names

    def open(self, attrs: Mapping[str, Any]) -> None:
        """Prepares the stores for what follows the records written so far."""
        for stream in self._streams:
            own = {"title": stream.name, "comment": stream.spec.about, "members": stream.ensemble.size}
            own["complete_until"] = self._complete_until(stream)
            store = self._stores[stream.name]
            self._jointly(partial(store.open, {**attrs, **own}, _written(stream)), None)
            self._jointly(lambda: None, store.attach)
        self.commit()
        self._drain()

    def inherit(self, locations: Mapping[str, str]) -> None:
        """After a restore from another run's restart, copies the records that it had written."""
        for stream in self._streams:
            self._jointly(partial(self._stores[stream.name].copy, locations[stream.name], _written(stream)), None)
        self._drain()

    def _drain(self) -> None:
        """Frames may have overshot an earlier stop."""
        for stream, track in self._tracks:
            self._write(stream, track, track.reduction.drain(stream.setup.stop))

    def take(
        self, model: str, exported: Tensors, edges: list[int], inputs: Tensors, index: int, wanted: Set[str]
    ) -> None:
        """Takes the `wanted` frames between `edges`, and the inputs of the step `index` that made them."""
        for stream, track in self._tracks:
            source = track.source
            if stream.settings.component != model:
                continue
            if isinstance(source, ExportedField):
                needed = source.exports + (track.ice.exports if track.ice else ())
                frames = source.frames(exported, edges) if all(x.name in wanted for x in needed) else []
            elif inputs:
                parts = [inputs[name] for name in track.imports]
                values = parts[0] if len(parts) == 1 else torch.stack(torch.broadcast_tensors(*parts), 2)
                received = zip(intervals(source.need, source.steps, index), values.unbind(1))
                frames = [Frame(*times, values) for times, values in sorted(received, key=lambda pair: pair[0])]
            else:
                continue
            for k, frame in enumerate(frames):
                ice = track.ice.frames(exported, edges)[k].values if track.ice else None
                values = track.transform.of_frame(frame, ice)
                values = values.expand(len(stream.ensemble.members), *values.shape[1:])
                track.reduction.add(Frame(frame.start, frame.end, values))
            self._write(stream, track, track.reduction.drain(stream.setup.stop))

    def finish(self) -> None:
        """Writes the records that the stop cuts short."""
        for stream, track in self._tracks:
            self._write(stream, track, track.reduction.finish(stream.setup.stop))

    def _write(self, stream: Stream, track: Track, records: Iterable[tuple[int, Tensor]]) -> None:
        """The leader writes statistics and small records. The blocks of large ones go to each process in turn."""
        store, ensemble = self._stores[stream.name], stream.ensemble
        for record, reduced in records:
            values = track.transform.of_record(reduced, *stream.bounds[record].tolist())
            for name, array in stream.statistics(track, values):
                if self._communicator.is_root:
                    self._send(store, name, record, 0, array)
            if not track.members:
                continue
            name, block = track.field.name, store.block(track.field.name)
            size = block or ensemble.size
            for k, first in enumerate(range(0, ensemble.size, size)):
                owner = (record + k) % self._communicator.size if block else 0
                if (part := ensemble.collect(values, range(first, first + size), owner)) is not None:
                    self._send(store, name, record, first, track.masked(part))

    def _send(self, store: Store, name: str, record: int, member: int, values: Tensor) -> None:
        host = to_host(values)

        def job() -> None:
            try:
                with reported(PART):
                    if not self._failure:
                        store.write(name, record, member, host().numpy())
            except RunError as error:
                self._failure = error

        self._writer.submit(job, max(values.nbytes, 1 << 16))

    def _complete_until(self, stream: Stream) -> str:
        written = min(track.reduction.written for track in stream.tracks)
        return stream.setup.calendar.text(max(stream.setup.start, stream.windows.tick(written)))

    def commit(self, finished: bool = False) -> Future[None]:
        """The future is done when all that was taken so far is safely stored."""
        for stream in self._streams:
            store = self._stores[stream.name]
            until = stream.setup.calendar.text(stream.setup.stop) if finished else self._complete_until(stream)
            counts = dict.fromkeys(_written(stream), stream.records) if finished else _written(stream)
            self._jointly(store.flush, store.flush)
            self._jointly(partial(store.commit, until, counts, finished), None)
        return self._writer.submit(lambda: None)

    def save(self, snapshot: Snapshot) -> None:
        snapshot.facts["anomaly_checksums"] = {key: baseline.checked for key, baseline in self._baselines().items()}
        for stream, track in self._tracks:
            key = f"history/{stream.name}/{track.field.name}"
            track.reduction.save(snapshot, key)
            if track.transform.subtracts_from_records:
                snapshot.facts[key]["before_anomaly"] = True

    def _baselines(self) -> dict[str, Baseline]:
        found = {f"{stream.name}/{track.field.name}": track.transform.baseline for stream, track in self._tracks}
        return {key: baseline for key, baseline in found.items() if baseline}

    def restore(self, snapshot: Snapshot) -> None:
        for key, baseline in self._baselines().items():
            baseline.checked = tuple(snapshot.facts.get("anomaly_checksums", {}).get(key, baseline.checked))
        for stream, track in self._tracks:
            key = f"history/{stream.name}/{track.field.name}"
            track.reduction.restore(snapshot, key)
            # The sums in a restart of version 0.2 are of anomalies, so such a run goes on taking them from each frame.
            track.transform.subtracts_from_records = snapshot.facts[key].get("before_anomaly", False)

    def close(self) -> None:
        self._writer.close()
