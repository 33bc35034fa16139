import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
import yaml

import esmdriver
from esmdriver.clock import Calendar
from esmdriver.component import Setup
from esmdriver.coupler.reader import Reader
from esmdriver.fields import FIELDS
from esmdriver.namelist import text
from esmdriver.namelist.values import AnySource, Settings, validate

ROOT = Path(__file__).parents[1]
LAT, LON = np.arange(-75.0, 90, 30), np.arange(15.0, 360, 30)


def dataset(times, lat=LAT, lon=LON, **fields):
    """Each field is one value for each time, or a whole array, in the field table's units."""
    coords = {
        "time": times,
        "lat": ("lat", lat, {"units": "degrees_north"}),
        "lon": ("lon", lon, {"units": "degrees_east"}),
    }
    out = xr.Dataset(coords=coords)
    for name, values in fields.items():
        values = np.asarray(values, np.float32)
        values = np.broadcast_to(
            values[:, None, None] if values.ndim == 1 else values, (len(times), len(lat), len(lon))
        )
        out[name] = ("time", "lat", "lon"), values.copy(), {"units": FIELDS[name].units if name in FIELDS else "1"}
    return out


def days(count, start="2001-01-01", freq="D"):
    return pd.date_range(start, periods=count, freq=freq)


def daily_wind(values, path="wind.nc", start="2001-01-01"):
    """A source of daily mean wind speeds."""
    dataset(days(len(values), start), ws10=values).to_netcdf(path)
    return {"type": "replay", "path": path, "stamp": "start"}


def case(ocean, atmosphere=None, directory="run", length="8d", members=1, start="2001-01-01", **more):
    components = {"ocean": ocean} | ({"atmosphere": atmosphere} if atmosphere else {})
    run = {"directory": directory, "start": start, "length": length} | more.pop("run", {})
    return {"run": run, "ensemble": {"members": members}, "components": components, **more}


def stream(*variables, every="1d", **more):
    return {"variables": list(variables), "every": every, "members": True, **more}


def save(namelist, path="case.yaml"):
    Path(path).write_text(yaml.safe_dump(namelist, sort_keys=False))
    return path


def command(*words):
    return [sys.executable, "-m", "esmdriver", *map(str, words)]


def cli(*words, code=0, env=None, **options):
    done = subprocess.run(
        command(*words), capture_output=True, text=True, env=os.environ | (env or {}), timeout=200, **options
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def assert_same(first, second):
    """Every array of every stream, bit for bit."""
    first, second = esmdriver.open_run(first), esmdriver.open_run(second)
    assert list(first) == list(second) != []
    for name in first:
        a, b = (xr.open_zarr(run.location(name), decode_times=False) for run in (first, second))
        assert set(a.variables) == set(b.variables)
        assert a.attrs["complete_until"] == b.attrs["complete_until"]
        for key in a.variables:
            np.testing.assert_array_equal(a[key].values, b[key].values, f"{name}/{key}", strict=True)


class _Source(Settings):
    source: AnySource


class Probe:
    """Reads a source as the coupler does, by dates."""

    def __init__(self, source, start="2001-01-01", stop="2002-01-01", calendar="standard"):
        self.calendar = Calendar(calendar)
        setup = Setup(self.calendar, self.calendar.parse(start), self.calendar.parse(stop))
        self.reader = Reader(validate(_Source, text.from_mapping({"source": source}), calendar).source, setup)

    def source_field(self, field):
        return self.reader.source_field(FIELDS[field])

    def read(self, field, t0, t1=None):
        return self.source_field(field).read(self.calendar.parse(t0), self.calendar.parse(t1 or t0))[0].numpy()

    def value(self, field, t0, t1=None):
        values = self.read(field, t0, t1)
        assert np.ptp(values) == 0
        return float(values.flat[0])
