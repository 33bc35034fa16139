"""Reading ERA5-like archives of random data."""

import os
import tempfile
import time
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

from benchmarks.common import Options, row, timed
from esmcomponents.atmosphere.replay import Replay
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Setup
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.fields import FIELDS
from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import named_grid

VARIABLES = {"u10": (0, 6, "m s**-1"), "v10": (0, 6, "m s**-1"), "t2m": (280, 9, "K"), "ttr": (-8e5, 9e4, "J m**-2")}


def _write(path: Path, hours: np.ndarray, rows: int, **encoding: object) -> None:
    random, dims = np.random.default_rng(0), ("valid_time", "latitude", "longitude")
    shape = len(hours), rows, 2 * rows - 2
    fields = {}
    for name, (mean, spread, units) in VARIABLES.items():
        # About as compressible as ERA5, whose values have 16 significant bits.
        noise = (random.standard_normal(shape[1:], np.float32) * 64).round() / 4096 + np.sin(
            np.arange(shape[2], dtype="f4") / 50
        ).round(2)
        fields[name] = (
            dims,
            mean + spread * np.stack([np.roll(noise, 7 * k, 1) for k in range(len(hours))]),
            {"units": units},
        )
    coords = {"latitude": np.linspace(90, -90, rows), "longitude": np.arange(shape[2]) * 360 / shape[2]}
    coords["valid_time"] = "valid_time", hours, {"units": "hours since 1970-01-01"}
    xr.Dataset(fields, coords).to_netcdf(path, encoding=dict.fromkeys(fields, encoding))


def _reader(pattern: str) -> Reader:
    return Reader(Replay.Settings(type="replay", path=[pattern]), Setup(Calendar(), 0, 8 * DAY))


def streaming(options: Options) -> None:
    """8 days of hourly 0.25-degree ws10, t2m and olr, to 4-day means on nside 64"""
    grid, packed = named_grid("hpx64"), {"zlib": True, "complevel": 1, "shuffle": True}
    forms = {"compressed, a chunk an hour": {**packed, "chunksizes": (1, 721, 1440)}, "uncompressed": {}}
    forms["compressed, long chunks"] = {**packed, "chunksizes": (48, 181, 360)}
    for label, encoding in forms.items():
        with tempfile.TemporaryDirectory() as folder:
            _write(path := Path(folder, "era5.nc"), np.arange(193), 721, **encoding)

            def ours(path: Path = path) -> list:
                reader = _reader(str(path))
                ways = [
                    RegriddedField(reader.source_field(FIELDS[name]), grid, np.ones(grid.cells, bool), None, 0)
                    for name in ("ws10", "t2m", "olr")
                ]
                return [way.read(first, first + 4 * DAY)[0].numpy() for first in (0, 4 * DAY) for way in ways]

            def decode(path: Path = path, step: int = encoding.get("chunksizes", [4])[0]) -> None:
                with netCDF4.Dataset(path) as dataset:
                    dataset.set_auto_mask(False)
                    for name in VARIABLES:
                        for first in range(0, 193, step):
                            dataset[name][first : first + step]

            matrix = overlap(grid, _reader(str(path)).source_field(FIELDS["t2m"]).series.grid) / grid.area[0]

            def usual(path: Path = path, matrix: object = matrix) -> list:
                with xr.open_dataset(path, chunks={}) as data:
                    fields = xr.Dataset(
                        {"ws10": np.hypot(data.u10, data.v10), "t2m": data.t2m, "olr": data.ttr / -3600}
                    )
                    means = (
                        fields.isel(valid_time=slice(192)).resample(valid_time="4D").mean().sortby("latitude").compute()
                    )
                return [matrix @ means[name][k].values.ravel() for k in range(2) for name in means]

            own, peer = timed(ours, ours=True, budget=0), timed(usual, budget=0)
            np.testing.assert_allclose(
                own.result, peer.result, rtol=0.01, atol=0.1
            )  # xarray's mean is an hour earlier.
            row(
                label,
                own.seconds,
                {"reading and decoding alone": timed(decode, budget=0).seconds, "xarray": peer.seconds},
            )


def opening(options: Options) -> None:
    """indexing 30 years of hourly data in monthly files, with an empty cache and again"""
    with tempfile.TemporaryDirectory() as folder:
        edges = [Calendar().month_start(12 * 1970 + month) // 3600 for month in range(361)]
        _write(Path(folder, "0.nc"), np.arange(edges[1]), 3)
        with xr.open_dataset(Path(folder, "0.nc"), decode_times=False) as first:
            for month in range(1, 360):
                hours = np.arange(edges[month], edges[month + 1])
                part = first.isel(valid_time=slice(len(hours)))
                part.assign_coords(valid_time=part.valid_time.copy(data=hours)).to_netcdf(Path(folder, f"{month}.nc"))
        os.environ["ESMDRIVER_CACHE"] = f"{folder}/cache"
        for label in ("the first time", "the second time"):
            begin = time.perf_counter()
            reader = _reader(f"{folder}/*.nc")
            assert all(
                len(reader.source_field(FIELDS[name]).series.bounds) == edges[-1] for name in ("ws10", "t2m", "olr")
            )
            row(label, time.perf_counter() - begin, {})
        del os.environ["ESMDRIVER_CACHE"]
