import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import esmdriver
from esmdriver import InputError
from helpers import assert_same, case, daily_wind, stream

INDICES = ["global_sst", "nino34", "ice_extent_north", "ice_extent_south"]


def slab(history, grid="hpx8", **more):
    return case({"type": "slab", "grid": grid}, "climatology", history=history, **{"members": 5} | more)


def test_layout_and_statistics():
    statistics = ["mean", "std", "min", "max", "q10", "q90"]
    esmdriver.run(slab({"out": stream("sst", "thetao", every="4d", statistics=statistics)}))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = xr.open_zarr("run/history/out.zarr").load()
    assert (out.sst.dims, out.thetao_std.dims) == (("time", "member", "cell"), ("time", "depth", "cell"))
    assert out.member.values.tolist() == [0, 1, 2, 3, 4] and {"lat", "lon"} <= set(out.coords)
    assert (out.sst.units, out.sst.standard_name, out.attrs["complete_until"]) == (
        "K",
        "sea_surface_temperature",
        "2001-01-09",
    )
    mapping = out[out.sst.grid_mapping].attrs
    assert [mapping[key] for key in ("indexing_scheme", "refinement_level", "healpix_order", "healpix_nside")] == [
        "nested",
        3,
        "nested",
        8,
    ]
    x = out.sst.values.astype(float)
    assert 0.2 < np.isnan(x).mean() < 0.4
    for name, expected in zip(
        statistics, [x.mean(1), x.std(1, ddof=1), x.min(1), x.max(1), *np.quantile(x, [0.1, 0.9], 1)]
    ):
        np.testing.assert_allclose(out[f"sst_{name}"], expected, rtol=1e-5 if name == "std" else 2e-7)


def test_months_are_right_although_steps_do_not_divide_them():
    history = {"out": stream("level", every="1mo"), "at": stream("level", every="1mo", time="instant")}
    run = esmdriver.run(
        case({"type": "bucket", "step": "4d"}, daily_wind([1] * 99), start="2001-01-20", length="49d", history=history)
    )
    bounds = np.datetime_as_string(run["out"].time_bnds.values, "D").tolist()
    assert bounds == [["2001-01-20", "2001-02-01"], ["2001-02-01", "2001-03-01"], ["2001-03-01", "2001-03-10"]]
    np.testing.assert_allclose(run["out"].level[:, 0, 0], [6, 26, 44.5], rtol=1e-6)
    assert (str(run["at"].time.values[0])[:10], run["at"].level[:, 0, 0].values.tolist()) == ("2001-02-20", [31])


def test_indices_and_regridded_output():
    history = {
        "out": stream("sst", "sic", time="instant", indices=INDICES),
        "coarse": stream("sst", time="instant", grid="hpx4"),
    }
    run = esmdriver.run(slab(history, "5deg", length="2d"))
    out, coarse = run["out"].load(), run["coarse"].load()
    assert out.sst.dims == ("time", "member", "lat", "lon") and out.lat[0] == -87.5 and out.lon[0] == 2.5
    weights = np.cos(np.radians(out.lat))
    np.testing.assert_allclose(out.global_sst, out.sst.astype(float).weighted(weights).mean(("lat", "lon")), rtol=1e-7)
    np.testing.assert_allclose(
        out.nino34, out.sst.sel(lat=slice(-5, 5), lon=slice(190, 240)).mean(("lat", "lon")), rtol=1e-6
    )
    area = 4 * np.pi * 6371e3**2 * weights / weights.sum() / 72
    np.testing.assert_allclose(
        out.ice_extent_south, ((out.sic >= 0.15) * area).sel(lat=slice(-90, 0)).sum(("lat", "lon")), rtol=1e-6
    )
    np.testing.assert_allclose(
        coarse.sst.astype(float).weighted(coarse.wet_area).mean("cell"), out.global_sst, rtol=1e-6
    )


def test_large_records_go_to_shards_and_survive_an_extension():
    history = {"out": stream("thetao", every="2d", statistics=["mean"])}
    esmdriver.run(slab(history, "hpx32", directory="whole", length="4d", members=3))
    for length in ("3d", "4d"):
        esmdriver.run(slab(history, "hpx32", length=length, members=3))
    assert_same("whole", "run")
    assert zarr.open_array("run/history/out.zarr/thetao").shards == (1, 3, 4, 12288)


def test_corruption_is_detected():
    esmdriver.run(slab({"out": stream("sst")}, length="1d"))
    chunk = Path("run/history/out.zarr/sst/c/0/0/0")
    chunk.write_bytes(chunk.read_bytes()[:-9] + b"x" + chunk.read_bytes()[-8:])
    with pytest.raises(ValueError, match="checksum"):
        esmdriver.open_run("run")["out"].sst.load()


def test_a_store_may_live_elsewhere_but_not_on_someone_elses():
    history = {"out": stream("sst", path="elsewhere/out.zarr")}
    assert esmdriver.run(slab(history, length="2d"))["out"].sizes["time"] == 2
    assert esmdriver.run(slab(history, length="3d"))["out"].sizes["time"] == 3
    with pytest.raises(InputError, match="not this run's"):
        esmdriver.run(slab(history, directory="other"))


@pytest.mark.parametrize("start", ["0001-01-01", "2500-06-01T06:00"])
def test_far_dates(start):
    run = esmdriver.run(
        slab({"out": stream("sst", time="instant")}, "hpx1", start=start, length="2d", run={"calendar": "noleap"})
    )
    assert [date.isoformat()[:10] for date in run["out"].time.values] == [f"{start[:8]}02", f"{start[:8]}03"]


@pytest.mark.skipif(not shutil.which("cdo"), reason="cdo is not installed")
def test_cdo_finds_the_same_global_mean():
    run = esmdriver.run(
        slab({"out": {"variables": ["sst"], "indices": ["global_sst"], "every": "1d"}}, "5deg", length="1d", members=1)
    )
    run["out"][["sst_mean", "lat_bnds", "lon_bnds", "time_bnds"]].drop_vars("wet_area").drop_encoding().to_netcdf(
        "out.nc"
    )
    mean = subprocess.check_output(["cdo", "-s", "outputf,%.4f", "-fldmean", "-selname,sst_mean", "out.nc"])
    assert float(mean) == pytest.approx(run["out"].global_sst.values.item(), abs=0.01)
