"""A history store as an xarray dataset, and those of a campaign's starts as one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
import zarr

from esmdriver.clock import Duration
from esmdriver.files import zarr_store


def records_until(location: str, group: zarr.Group, until: int, decode_times: bool, chunks: Any) -> xr.Dataset:
    """Returns the records of a store that end by a time, which is in seconds from its start."""
    raw = xr.open_zarr(
        zarr_store(location),
        decode_times=False,
        decode_timedelta=False,
        consolidated=True,
        chunks=chunks,
        drop_variables=_outgrown(group),
    )
    raw = raw.isel(time=slice(int(np.sum(_ends(raw) <= until))))
    return xr.decode_cf(raw, decode_timedelta=False) if decode_times else raw


def along_starts(parts: Mapping[int, xr.Dataset], every: Duration) -> xr.Dataset:
    """Joins the undecoded datasets of several starts, given by their times, along `init_time` and `lead_time`."""
    origin = min(parts)
    all_leads = [_ends(part) for part in parts.values()]
    leads = max(all_leads, key=len)
    if any((own != leads[: len(own)]).any() for own in all_leads):  # Months differ in length.
        leads = every.nominal * np.arange(1, len(leads) + 1)

    pieces = [_by_lead(part, start - origin, leads) for start, part in parts.items()]
    timed = [name for name, array in pieces[0].data_vars.items() if "lead_time" in array.dims]
    whole = xr.concat(pieces, "init_time", data_vars=timed, coords="minimal", compat="override", join="outer")

    about_starts = {key: parts[origin].time.attrs[key] for key in ("units", "calendar")}
    about_starts["standard_name"] = "forecast_reference_time"
    whole.coords["init_time"] = "init_time", np.array(list(parts)) - origin, about_starts
    of_one_start = ("start", "complete_until", "run_id", "leg_id")
    whole.attrs = {key: value for key, value in whole.attrs.items() if key not in of_one_start}

    lead_times = whole.lead_time.values.astype("m8[s]").astype("m8[ns]")
    decoded = xr.decode_cf(whole, decode_timedelta=False).set_coords("time")
    return decoded.assign_coords(lead_time=("lead_time", lead_times, {"standard_name": "forecast_period"}))


def _outgrown(group: zarr.Group) -> list[str]:
    """The arrays that a user added before the run was extended. They no longer fit its time axis."""
    arrays = dict(group.arrays())
    axes = {name: getattr(array.metadata, "dimension_names", None) or () for name, array in arrays.items()}
    lengths = {name: arrays[name].shape[own.index("time")] for name, own in axes.items() if "time" in own}
    return [name for name, length in lengths.items() if length != lengths["time"]]


def _ends(raw: xr.Dataset) -> np.ndarray:
    """Returns the end of each record, in seconds from the start."""
    return (raw["time_bnds"].values[:, 1] if "time_bnds" in raw else raw["time"].values).astype(np.int64)


def _by_lead(raw: xr.Dataset, offset: int, leads: np.ndarray) -> xr.Dataset:
    """Returns a start's dataset along `lead_time`, with its times counted from `offset` seconds earlier."""
    part = raw.assign_coords(lead_time=("time", leads[: raw.sizes["time"]])).swap_dims(time="lead_time")
    part = part.reset_coords("time")
    return part.assign(
        {name: part[name].copy(data=part[name].values + offset) for name in ("time", "time_bnds") if name in part}
    )
