"""The directory of a run, a campaign or a sweep, as a reader sees it.

`status` uses this too, and must start quickly. So xarray and the namelist's schema are imported where they are used.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr

from esmdriver.clock import Calendar, Duration
from esmdriver.errors import InputError, require_format, suggest
from esmdriver.files import zarr_store
from esmdriver.namelist.points import folder_of, folder_of_point, points_of
from esmdriver.namelist.stored import stored_namelist
from esmdriver.rundir import fingerprints
from esmdriver.rundir.completeness import STORE_FORMAT, Contents, record_bounds
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.experiment import differences, experiment_of
from esmdriver.rundir.lifecycle import kind_of

if TYPE_CHECKING:
    import xarray as xr

CURE = "Put a copy back, or run the namelist, which writes it again if a restart from before then is left."


class Results(Mapping[str, "xr.Dataset"]):
    """A run, a campaign or a sweep: a mapping from each stream's name to a lazy dataset of its complete records.

    `directory` is its path, `namelist` its namelist with the defaults filled in, and `provenance` its
    provenance.json.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._found = RunDirectory(os.path.abspath(directory))
        self.namelist: dict[str, Any] = self._found.run_namelist()
        self.directory = self._found.path
        self.provenance = self._found.provenance
        self.calendar = Calendar(self.namelist["run"]["calendar"])

    @property
    def finished(self) -> bool:
        """Whether it has run to its end: a run to its stop, and a campaign through all its starts."""
        return self.provenance["legs"][-1]["outcome"] == "finished"

    @property
    def runs(self) -> dict[str, Run]:
        """The runs that have begun, by their starts."""
        raise NotImplementedError

    def require_every_start(self) -> None:
        """Refuses a finished campaign that has since lost a start. For a single run it does nothing."""

    def settings(self, stream: str) -> dict[str, Any]:
        """Returns a stream's section of the namelist."""
        if stream not in self.namelist["history"]:
            raise _NoStream(f"{self.directory} has no stream '{stream}'. {suggest(stream, self)}")
        return self.namelist["history"][stream]

    def __iter__(self) -> Iterator[str]:
        return iter(self.namelist["history"])

    def __len__(self) -> int:
        return len(self.namelist["history"])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.directory}: {', '.join(self)}>"


class Run(Results):
    """One run. `run[name]` opens a history stream as an xarray dataset, and iterating gives the streams' names."""

    @property
    def runs(self) -> dict[str, Run]:
        """A mapping from the run's start date to the run itself, so that one loop serves runs and campaigns."""
        return {self.namelist["run"]["start"]: self}

    @property
    def has_records(self) -> bool:
        """Whether it has gone far enough for every stream to have a store."""
        try:
            return self.finished or all(self.group(stream) is not None for stream in self)
        except NotWritten:
            return False

    def location(self, stream: str) -> str:
        """Returns the path or URL of a stream's store."""
        return self._found.store(stream, self.settings(stream).get("path"))

    def group(self, stream: str) -> zarr.Group:
        """Returns a stream's Zarr group, once it is known to be this run's and to hold all its complete records."""
        location = self.location(stream)
        self._found.require_own_store(stream, self.settings(stream).get("path"), "Put the run's own store back.")
        try:
            group = zarr.open_group(zarr_store(location), mode="r", use_consolidated=True)
        except (FileNotFoundError, ValueError):
            if self.finished:
                raise LostRecords(f"{location} is gone. {CURE}") from None
            raise NotWritten(f"The stream '{stream}' has not been written to {location} yet.") from None
        if "esmdriver_format" not in group.attrs:
            raise LostRecords(f"{location} has lost its attributes, as after xarray's to_zarr(mode='a'). {CURE}")
        require_format(group.attrs["esmdriver_format"], STORE_FORMAT, location)
        self._require_records(group, location, _arrays_of(self.settings(stream)))
        return group

    def _require_records(self, group: zarr.Group, location: str, arrays: list[str]) -> None:
        text = self.calendar.text
        start = self.calendar.parse(str(group.attrs["start"]))
        until = self.calendar.parse(str(group.attrs["complete_until"]))
        stop = self.namelist["run"]["stop"]
        if self.finished and until < self.calendar.parse(stop):
            raise LostRecords(f"{location} has lost the records from {text(until)} to {stop}. {CURE}")

        contents = Contents(location, group, self._found.has_leg)
        if lost := contents.lost_coordinates():
            raise LostRecords(f"{location} has lost the values of {lost[0]}. {CURE}")
        bounds = start + record_bounds(group)
        complete = int(np.sum(bounds[:, 1] <= until))
        for name, records in contents.lost_records(dict.fromkeys(arrays, complete)).items():
            first = text(bounds[records[0], 0])
            last = text(bounds[records[-1], 1])
            raise LostRecords(f"{location} has lost {len(records)} records of {name}, from {first} to {last}. {CURE}")

    def open(self, stream: str, decode_times: bool = True, chunks: Any = "auto") -> xr.Dataset:
        """Returns a stream's complete records as a lazy dataset. `decode_times` and `chunks` are as in xarray."""
        from esmdriver.rundir.datasets import records_until

        group = self.group(stream)
        until = self.calendar.parse(str(group.attrs["complete_until"])) - self.calendar.parse(str(group.attrs["start"]))
        return records_until(self.location(stream), group, until, decode_times, chunks)

    def __getitem__(self, stream: str) -> xr.Dataset:
        return self.open(stream)


class Campaign(Results):
    """A campaign: one run for each start.

    `campaign[name]` joins the starts' streams along `init_time` and `lead_time`. `time` gives each record's date,
    and NaN pads short runs.
    """

    @cached_property
    def starts(self) -> list[str]:
        """The dates of all its starts, whether or not they have begun."""
        from esmdriver.namelist.period import CampaignRun

        return CampaignRun.model_validate(self.namelist["run"], context=self.calendar).starts

    @property
    def runs(self) -> dict[str, Run]:
        """The runs that have begun, by their starts."""
        return {start: self.run_from(start) for start in self.begun}

    @property
    def begun(self) -> list[str]:
        """The dates of the starts that have begun."""
        return [start for start in self.starts if (folder_of(self.directory, start) / "provenance.json").exists()]

    def run_from(self, start: str) -> Run:
        """Returns the run of one start. A run that belongs to another experiment is refused."""
        run = Run(folder_of(self.directory, start))
        self._require_own_start(start, run)
        return run

    def _require_own_start(self, start: str, run: Run) -> None:
        from esmdriver.namelist.edits import edits_of_start

        edits = edits_of_start(self.namelist["edits"], start, self.calendar)
        expected = self.namelist | {"edits": edits, "run": self.namelist["run"] | {"start": start}}
        is_foreign = run.provenance.get("campaign_id", self._found.identity) != self._found.identity
        if is_foreign and (others := fingerprints.changed(run.provenance["inputs"], self.provenance.get("inputs", {}))):
            raise InputError(
                f"{run.directory} is not this campaign's start: it was made from another {others[0]}. Move it away."
            )
        models = run.provenance["numerics"]
        ours, theirs = (_by_name(experiment_of(namelist, models)) for namelist in (expected, run.namelist))
        for key, old, new in differences(ours, theirs):
            if (
                key == "ensemble.members" and new < old and not self.finished
            ):  # It has yet to get those that were added.
                continue
            whole_edit = re.fullmatch(r"edits\.[0-9]+", key)
            if whole_edit or None not in (old, new):  # Any other key may be newer than one of the two.
                raise InputError(f"{run.directory} is not this campaign's start: they differ in {key}. Move it away.")

    @property
    def lost_starts(self) -> list[str]:
        """The starts that had finished, and whose folders have since been deleted or replaced by older copies."""
        if not self.finished:
            return []
        finished = {start for start, run in self.runs.items() if run.finished}
        return [start for start in self.starts if start not in finished]

    def require_every_start(self) -> None:
        """Refuses a finished campaign that has since lost a start."""
        if lost := self.lost_starts:
            raise LostRecords(
                f"The campaign in {self.directory} has lost {len(lost)} of its starts, the first {lost[0]}. "
                "Put a copy back, or run the namelist, which runs them again."
            )

    def __getitem__(self, stream: str) -> xr.Dataset:
        from esmdriver.rundir.datasets import along_starts

        self.require_every_start()
        every = Duration.parse(self.settings(stream)["every"])
        parts = {}
        for start, run in self.runs.items():
            with suppress(NotWritten, _NoStream):  # A stream that was added reaches the starts one by one.
                part = run.open(stream, decode_times=False)
                if part.sizes["time"]:
                    parts[self.calendar.parse(start)] = part
        if not parts:
            raise NotWritten(f"No start of {self.directory} has written the stream '{stream}' yet.")
        return along_starts(parts, every)


class Sweep(Results):
    """A sweep: a run or a campaign for each combination of its axes' values.

    `sweep[name]` joins their streams along those axes, and is NaN for what is not yet written. Its `namelist` is as it
    was written, and each of its `points` has its own, with the defaults filled in.
    """

    @property
    def labels(self) -> dict[str, list[str]]:
        """The labels of each axis's values."""
        return self.provenance["labels"]

    @cached_property
    def points(self) -> dict[str, Run | Campaign]:
        """The runs or campaigns that have begun, by names such as `wind=0.8/model=a`."""
        folders = {name: folder_of_point(self.directory, name) for name in points_of(self.labels)}
        return {name: _open_point(folder) for name, folder in folders.items() if (folder / "provenance.json").exists()}

    @property
    def runs(self) -> dict[str, Run]:
        """The runs that have begun, by their points and their starts."""
        return {f"{name}, {start}": run for name, point in self.points.items() for start, run in point.runs.items()}

    def require_every_start(self) -> None:
        """Refuses a finished sweep that has since lost a point, or a start of one."""
        for name in points_of(self.labels) if self.finished else ():
            if name not in self.points or not self.points[name].finished:
                raise LostRecords(
                    f"The sweep in {self.directory} has lost {name}. Put a copy back, or run the namelist again."
                )
            self.points[name].require_every_start()

    def settings(self, stream: str) -> dict[str, Any]:
        """Returns a stream's section of the first point's namelist that has it."""
        for point in self.points.values():
            if stream in point.namelist["history"]:
                return point.settings(stream)
        raise _NoStream(f"{self.directory} has no stream '{stream}'. {suggest(stream, self)}")

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(stream for point in self.points.values() for stream in point))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, stream: str) -> xr.Dataset:
        from esmdriver.rundir.joining import along_axes

        self.require_every_start()
        self.settings(stream)
        parts = {}
        for name, point in self.points.items():
            with suppress(NotWritten, _NoStream):
                parts[name] = point[stream]
        if not parts:
            raise NotWritten(f"No point of {self.directory} has written the stream '{stream}' yet.")
        return along_axes(parts, self.labels, f"The stream '{stream}'")


def _by_name(value: Any) -> Any:
    """Settings with each file by its name alone, since it may have moved with its campaign."""
    if isinstance(value, Mapping):
        return {key: _by_name(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_by_name, value))
    return os.path.basename(value) if isinstance(value, str) else value


def _arrays_of(stream: Mapping[str, Any]) -> list[str]:
    """The arrays that hold a stream's records. A user may have added others."""
    statistics = [f"{name}_{statistic}" for name in stream["variables"] for statistic in stream.get("statistics", [])]
    return [*(stream["variables"] if stream["members"] else []), *statistics, *stream["indices"]]


class NotWritten(InputError):
    """A run has yet to write a stream."""


class LostRecords(InputError):
    """A store lacks records that its run has written."""


class _NoStream(InputError, KeyError):
    __str__ = InputError.__str__


def open_run(directory: str | os.PathLike[str]) -> Run | Campaign | Sweep:
    """Opens the run, the campaign or the sweep in a directory, for reading.

    The result maps each history stream's name to a lazy xarray dataset of the records that are complete, so it can
    be used while the run goes on. A store that has lost records is refused with an `InputError`.
    """
    return Sweep(directory) if kind_of(stored_namelist(os.fspath(directory))) == "sweep" else _open_point(directory)


def _open_point(directory: str | os.PathLike[str]) -> Run | Campaign:
    return Run(directory) if kind_of(stored_namelist(os.fspath(directory))) == "run" else Campaign(directory)
