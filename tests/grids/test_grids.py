import shutil
import subprocess

import healpy
import numpy as np
import pytest
import torch
import xarray as xr

from esmdriver.grids.overlap import overlap
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import LatLon, named_grid
from helpers import Probe, dataset, days

PAIRS = [
    ("5deg", "hpx8"),
    ("hpx8", "5deg"),
    ("2.5deg", "hpx32"),
    ("hpx1", "3deg"),
    ("60deg", "hpx4"),
    ("2deg", "5deg"),
    ("hpx4", "hpx16"),
    ("hpx16", "hpx2"),
]


def smooth(grid):
    x, y, z = grid.xyz.T
    return 2 + z + x * y


def regrid(source, values, target, wet=None):
    regridder = Regridder(source, np.isfinite(values) if wet is None else wet, target)
    return regridder(torch.tensor(values, dtype=torch.float32)).numpy(), regridder


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_overlaps_add_up_to_both_grids_areas(source, target):
    source, target = named_grid(source), named_grid(target)
    shared = overlap(target, source)
    np.testing.assert_allclose(shared.sum(1), target.area, rtol=1e-8)
    np.testing.assert_allclose(shared.sum(0), source.area, rtol=1e-8)


def test_healpix_overlaps_match_a_count_of_small_pixels():
    lon, lat = healpy.pix2ang(512, np.arange(12 * 512**2), nest=True, lonlat=True)
    box = ((lat + 90) // 20 * 18 + lon // 20).astype(int)
    counted = np.bincount(np.arange(len(box)) // 256**2 * 162 + box, minlength=48 * 162).reshape(48, 162) / 256**2
    assert abs(overlap(named_grid("hpx2"), named_grid("20deg")).toarray() / (np.pi / 12) - counted).max() < 0.003
    np.testing.assert_allclose(
        named_grid("hpx4").lat, healpy.pix2ang(4, np.arange(192), nest=True, lonlat=True)[1], atol=1e-10
    )


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_constants_and_wet_integrals_are_kept(source, target):
    source, target = named_grid(source), named_grid(target)
    wet = (source.xyz[:, 0] < 0.5) & (np.random.default_rng(0).random(source.cells) < 0.8)
    assert (regrid(source, np.where(wet, 290, np.nan), target)[0] == 290).all()
    values, regridder = regrid(source, np.where(wet, smooth(source), 1e9), target, wet)
    assert (values * regridder.wet_area).sum() == pytest.approx((smooth(source) * source.area)[wet].sum(), rel=1e-6)
    assert values.max() < 4


@pytest.mark.parametrize(("source", "target"), [("1deg", "hpx32"), ("hpx64", "2deg")])
def test_an_analytic_field(source, target):
    source, target = named_grid(source), named_grid(target)
    assert abs(regrid(source, smooth(source), target)[0] - smooth(target)).max() < 0.01


@pytest.mark.skipif(not shutil.which("cdo"), reason="cdo is not installed")
def test_latlon_agrees_with_cdo():
    values = np.random.default_rng(0).uniform(280, 300, (1, 60, 120))
    values[:, 20:33, 100:] = np.nan
    dataset(days(1), np.arange(-88.5, 90, 3), np.arange(-180.0, 180, 3), sst=values).to_netcdf("in.nc")
    subprocess.run(["cdo", "-s", "remapcon,global_5", "in.nc", "out.nc"], check=True)
    expected = xr.open_dataset("out.nc").sst[0]
    probe = Probe({"path": "in.nc"})
    ours, regridder = regrid(probe.source_field("sst").series.grid, probe.read("sst", "2001-01-01"), named_grid("5deg"))
    ours = np.where(regridder.wet_area > 0, ours, np.nan).reshape(36, 72)
    np.testing.assert_allclose(ours, np.roll(expected, 36, 1), rtol=1e-6)


@pytest.mark.parametrize(
    "lon", [np.arange(0.5, 360), np.arange(-179.5, 180), np.arange(0.5, 361), np.arange(359.5, 0, -1)]
)
def test_longitude_wraps(lon):
    values = np.select([lon % 360 == 0.5, lon % 360 == 359.5], [4, 2], 9)
    dataset(days(1), lon=lon, ws10=values[None, None]).to_netcdf("in.nc")
    probe = Probe({"path": "in.nc"})
    assert (
        regrid(probe.source_field("ws10").series.grid, probe.read("ws10", "2001-01-01"), LatLon.box(0, 10, -0.5, 0.5))[
            0
        ]
        == 3
    )


@pytest.mark.parametrize(
    "lat",
    [np.arange(90.0, -91, -1), np.arange(-89.5, 90), np.degrees(np.arcsin(np.polynomial.legendre.leggauss(48)[0]))],
)
def test_both_poles_are_covered(lat):
    dataset(days(1), lat=lat, ws10=[1]).to_netcdf("in.nc")
    probe = Probe({"path": "in.nc"})
    for target in (named_grid("hpx64"), named_grid("0.5deg")):
        values, regridder = regrid(probe.source_field("ws10").series.grid, probe.read("ws10", "2001-01-01"), target)
        assert (values == 1).all()
        np.testing.assert_allclose(regridder.wet_area, target.area, rtol=1e-6)
