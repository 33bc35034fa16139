"""A large field is read a few levels at a time, and its levels share one matrix. Here small fields count as large."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

from esmdriver import InputError
from esmdriver.clock import DAY
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.grids import regrid
from esmdriver.grids.shapes import named_grid
from esmdriver.sources import blocks, chunks
from esmkernels.backends import references_only
from helpers import Probe, days

DEPTH = np.array([0.5, 10, 30, 60, 100, 200, 400, 800])
LAT = np.arange(-77.5, 90, 5)
LON = np.arange(-177.5, 180, 5)
FIELDS = {"thetao": ("degrees_C", 15, 5), "uo": ("m s-1", 0, 0.3), "vo": ("m s-1", 0, 0.3)}


def ocean():
    """Three days, with land that widens with depth. The last level is all land, as GLORYS12's is."""
    random = np.random.default_rng(0)
    floor = np.where((abs(LAT[:, None]) < 40) & (abs(LON) < 50), 0, random.uniform(0, 700, (len(LAT), len(LON))))
    depth = "depth", DEPTH, {"units": "m", "positive": "down"}
    data = xr.Dataset(coords={"time": days(3), "depth": depth, "latitude": LAT, "longitude": LON})
    for name, (units, mean, std) in FIELDS.items():
        values = random.normal(mean, std, (3, len(DEPTH), *floor.shape))
        data[name] = tuple(data.coords), np.where(floor > DEPTH[:, None, None], values, np.nan), {"units": units}
    return data


def write(data, path="sea.nc"):
    packing = {"dtype": "i2", "_FillValue": -32767, "add_offset": 0.5, "scale_factor": 0.002}
    data.to_netcdf(path, encoding={name: packing | {"zlib": True, "chunksizes": (1, 3, 20, 30)} for name in FIELDS})


@contextmanager
def all_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "LARGE_RECORD_BYTES", 0)
        patch.setattr(blocks, "BLOCK_BYTES", 0)
        patch.setattr(blocks, "LARGE", 0)
        patch.setattr(regrid, "MAX_WEIGHTS", 0)
        patch.setattr("esmdriver.coupler.slabs.MAX_KEPT_BYTES", 0)
        yield


class Reading:
    """Some fields of sea.nc on another grid, with a value in every cell."""

    def __init__(self, names, depth, grid="15deg", **source):
        probe = Probe({"path": "sea.nc", "stamp": "start"} | source)
        self.start = probe.calendar.parse("2001-01-01")
        target = named_grid(grid)
        needed = np.zeros(target.cells, bool)
        self.fields = {}
        for name in names:
            field = probe.source_field(name)
            self.fields[name] = RegriddedField(field, target, needed, field.depth and depth, self.start, fill=True)

    def read(self, first=0.0, last=1.0):
        interval = self.start + int(first * DAY), self.start + int(last * DAY)
        return {name: field.read(*interval).numpy() for name, field in self.fields.items()}


@pytest.mark.parametrize(
    ("grid", "source", "upwards"), [("15deg", {}, False), ("hpx4", {}, True), ("10deg", {"regrid": "bilinear"}, False)]
)
def test_slabs_give_the_bits_of_whole_records(grid, source, upwards):
    write(ocean().isel(depth=slice(None, None, -1 if upwards else 1)))
    case = ["thetao", "uo", "vo", "sst"], (0.5, 45.0, 450.0), grid
    whole = Reading(*case, **source)
    with all_large():
        in_slabs = Reading(*case, **source)
        for interval in (0, 1), (0.5, 3):
            for name, values in in_slabs.read(*interval).items():
                assert values.tobytes() == whole.read(*interval)[name].tobytes(), name
        with references_only():
            np.testing.assert_allclose(in_slabs.read(1, 2)["vo"], whole.read(1, 2)["vo"], atol=1e-6)
        records = [reading.fields["uo"].source_field.record(2) for reading in (whole, in_slabs)]
    torch.testing.assert_close(*records, rtol=0, atol=0, equal_nan=True)


def test_a_level_is_the_mean_over_its_own_sea():
    write(ocean())
    with all_large():
        got = Reading(["thetao"], (200.0,), "10deg").read()["thetao"].reshape(18, 36)
    with xr.open_dataset("sea.nc") as data:
        level = data.thetao[0].sel(depth=200).roll(longitude=36).load() + 273.15
    area = np.cos(np.radians(level.latitude)) * level.notnull()
    total, sea = (x.coarsen(latitude=2, longitude=2).sum().transpose(*level.dims) for x in (level * area, area))
    expected = (total / sea).values
    assert 0 < np.isnan(expected).sum() < expected.size
    np.testing.assert_allclose(got[1:][sea > 0], expected[sea > 0], rtol=1e-6)


def test_only_the_needed_levels_are_read_and_a_vector_once(monkeypatch):
    write(ocean())
    read = []
    real = chunks.read
    monkeypatch.setattr(chunks, "read", lambda *args: read.append((args[1], args[3][1])) or real(*args))
    with all_large():
        reading = Reading(["uo", "vo", "sst"], (10.0, 80.0))
        read.clear()
        reading.read(1, 2)
    levels = [slice(1, 2, 1), slice(3, 5, 1)]
    assert read == [(name, own) for own in levels for name in ("uo", "vo")] + [("thetao", slice(0, 1, 1))]


def test_values_outside_a_valid_range_are_missing_in_slabs_too():
    data = ocean()
    data.thetao.attrs["valid_max"] = np.int16(25000)
    data.thetao[:, 0, 0, :] = 60  # A code for land.
    write(data)
    expected = Reading(["thetao"], (0.5,)).read()["thetao"]
    with all_large():
        np.testing.assert_array_equal(Reading(["thetao"], (0.5,)).read()["thetao"], expected)
    assert expected.max() < 310


@pytest.mark.parametrize(
    ("where", "value", "depth", "message"),
    [
        (np.s_[1, 4, 30], np.nan, 100, "missing values in thetao at 2001-01-02.*latitude 72.5"),
        (np.s_[1, 4, 30, 0], 61.5, 100, "thetao in .* is 61.5 at 2001-01-02, at latitude 72.5, longitude 182.5"),
        (np.s_[0, 4, :20], 0, 100, "exactly 0 in"),
        (np.s_[0], np.nan, 100, "only missing values"),
        (np.s_[:0], 0, 700, "has levels from 0.5 to 400 m"),
    ],
)
def test_bad_data_are_refused_in_slabs_too(where, value, depth, message):
    data = ocean()
    data.thetao[where] = value
    write(data)
    with all_large(), pytest.raises(InputError, match=message):
        Reading(["thetao"], (float(depth),)).read(1, 2)


def test_the_files_of_an_archive_share_one_grid():
    for day in range(2):
        write(ocean().isel(time=[day]), Path(f"day{day}.nc"))
    probe = Probe({"path": "day*.nc", "stamp": "start"})
    assert probe.source_field("uo").series.grid is probe.source_field("thetao").series.grid
