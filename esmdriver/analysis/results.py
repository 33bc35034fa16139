"""A run directory, as a reader sees it."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from esmdriver.clock import Calendar
from esmdriver.errors import InputError, require_format, suggest
from esmdriver.history import FORMAT
from esmdriver.rundir import RunDirectory


class Run(Mapping[str, xr.Dataset]):
    """Each history stream by name, as a lazy dataset of the records that are complete."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        found = RunDirectory(os.path.abspath(directory))
        if "run" not in found.provenance.get("namelist", {}):
            raise InputError(f"{directory} is not the directory of a run: it has no provenance.json from one.")
        self.directory, self.provenance = found.path, found.provenance
        self.namelist: dict[str, Any] = self.provenance["namelist"]
        self.calendar = Calendar(self.namelist["run"]["calendar"])

    @property
    def finished(self) -> bool:
        return self.provenance["legs"][-1]["outcome"] == "finished"

    def location(self, stream: str) -> str:
        if stream not in self.namelist["history"]:
            raise _NoStream(f"The run has no stream '{stream}'. {suggest(stream, self)}")
        return self.namelist["history"][stream].get("path") or str(self.directory / "history" / f"{stream}.zarr")

    def open(self, stream: str, decode_times: bool = True) -> xr.Dataset:
        location = self.location(stream)
        try:
            raw = xr.open_zarr(location, decode_times=False, decode_timedelta=False, consolidated=True)
        except (FileNotFoundError, ValueError):
            raise InputError(f"The stream '{stream}' has not been written to {location} yet.") from None
        require_format(raw.attrs["esmdriver_format"], FORMAT, location)
        ends = raw["time_bnds"].values[:, 1] if "time_bnds" in raw else raw["time"].values
        until = self.calendar.parse(raw.attrs["complete_until"]) - self.calendar.parse(raw.attrs["start"])
        raw = raw.isel(time=slice(int(np.sum(ends <= until))))
        return xr.decode_cf(raw, decode_timedelta=False) if decode_times else raw

    def __getitem__(self, stream: str) -> xr.Dataset:
        return self.open(stream)

    def __iter__(self) -> Iterator[str]:
        return iter(self.namelist["history"])

    def __len__(self) -> int:
        return len(self.namelist["history"])

    def __repr__(self) -> str:
        return f"<Run {self.directory}: {', '.join(self)}>"


class _NoStream(InputError, KeyError):
    __str__ = InputError.__str__


def open_run(directory: str | os.PathLike[str]) -> Run:
    return Run(directory)
