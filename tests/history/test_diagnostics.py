import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError
from helpers import Probe, assert_same, case, dataset, days, stream

STATE = {"type": "climatology", "path": "builtin:slab-state"}


def slab(history, diagnostics=None, grid="10deg", directory="run", length="6d", **more):
    ocean = {"type": "slab", "grid": grid, "step": "2d", "weather": 5}
    history = {name: {"every": "2d", "time": "instant"} | settings for name, settings in history.items()}
    whole = {"all": stream("sst", "sic", "thetao", every="2d", time="instant")}
    return esmdriver.run(
        case(ocean, "climatology", directory, length, 4, history=whole | history, diagnostics=diagnostics or {}, **more)
    )


def mean(field, dims=("lat", "lon")):
    return field.astype(float).weighted(field.wet_area).mean(dims)


def close(got, expected, **tolerance):
    np.testing.assert_allclose(got, expected.transpose(*got.dims), **{"rtol": 1e-6} | tolerance)


def test_means_and_integrals_over_boxes_and_masks():
    lat, lon = np.arange(-85.0, 90, 10), np.arange(5.0, 360, 10)
    weights = np.random.default_rng(0).uniform(0, 1, (18, 36))
    dataset([0], lat, lon, weight=weights[None]).to_netcdf("mask.nc")
    diagnostics = {
        "box": {"field": "sst", "region": {"lat": [-20, 30], "lon": [-30, 20]}},
        "masked": {"field": "sst", "region": {"mask": "mask.nc"}},
        "profile": {"field": "thetao", "region": "tropics"},
        "heat": {"field": "thetao", "heat_content": 200, "total": True},
    }
    run = slab({"out": {"indices": [*diagnostics, "ice_area_north", "ice_extent_south"]}}, diagnostics)
    whole, out = run["all"], run["out"]
    close(out.box, mean(whole.sst.sel(lat=slice(-20, 30), lon=[335, 345, 355, 5, 15])))
    close(out.masked, whole.sst.astype(float).weighted(whole.wet_area * weights).mean(["lat", "lon"]))
    close(out.profile, mean(whole.thetao.sel(lat=slice(-20, 20))))
    close(out.ice_area_north, (whole.sic * whole.wet_area).sel(lat=slice(0, 90)).sum(["lat", "lon"]))
    close(out.ice_extent_south, ((whole.sic >= 0.15) * whole.wet_area).sel(lat=slice(-90, 0)).sum(["lat", "lon"]))
    layers = xr.DataArray([50, 62.5, 87.5, 0], dims="depth")  # Edges lie midway between 25, 75, 150 and 300 m.
    close(
        out.heat,
        (4.09e6 * (whole.thetao.astype(float) - 273.15) * layers * whole.wet_area).sum(["depth", "lat", "lon"]),
        rtol=1e-5,
    )
    assert (out.heat.units, out.ice_area_north.units, out.ice_area_north.standard_name) == ("J", "m2", "sea_ice_area")


def test_anomalies_and_the_probability_of_exceeding_a_threshold():
    normal = 285 + 0.5 * np.arange(365.0) / 10
    dataset(days(365, "1999-01-01"), sst=normal).to_netcdf("normal.nc")
    source = {"type": "climatology", "path": "normal.nc"}
    diagnostics = {
        "warm": {"field": "sst", "anomaly": source},
        "hot": {"field": "sst", "anomaly": source, "at_least": 10},
    }
    history = {"out": {"variables": ["warm", "hot"], "statistics": ["mean"]}, "box": {"indices": ["warm"]}}
    run = slab(history, diagnostics)
    anomaly = run["all"].sst - xr.DataArray(normal[2:7:2].astype("f4"), dims="time")
    close(run["out"].warm_mean, anomaly.mean("member"), atol=1e-4)
    close(run["out"].hot_mean, (anomaly >= 10).where(anomaly.notnull()).mean("member"))
    close(run["box"].warm, mean(anomaly), atol=1e-4)
    assert ((run["out"].hot_mean > 0) & (run["out"].hot_mean < 1)).any()
    assert run["box"].warm.units_metadata == "temperature: difference"
    slab(history, diagnostics, directory="legs", length="3d")
    slab(history, diagnostics, directory="legs", compute={"processes": 2})
    assert_same("run", "legs")


def test_a_run_has_no_anomaly_from_its_own_daily_climatology():
    def run(directory, length, history, diagnostics):
        ocean = {"type": "slab", "grid": "30deg", "step": "5d"}
        return esmdriver.run(case(ocean, "climatology", directory, length, history=history, diagnostics=diagnostics))

    sst = run("first", "60d", {"out": stream("sst")}, {})["out"].sst[:, 0]
    dataset(days(365), sst=sst.values[np.arange(365) % 60]).to_netcdf("normal.nc")
    own = {"field": "sst", "anomaly": {"type": "climatology", "path": "normal.nc", "stamp": "start"}}
    history = {"maps": stream("own"), "months": {"indices": ["own"], "every": "1mo"}}
    for length in ("17d", "60d"):
        second = run("second", length, history, {"own": own})
    assert abs(second["maps"].own).max() < 1e-4 and abs(second["months"].own).max() < 1e-4


def echo(diagnostics, time="instant", length="3d", **fields):
    """A run whose instants are these daily values."""
    dataset(days(len(fields["sst"])), **fields).to_netcdf("ocean.nc")
    ocean = {"type": "echo", "grid": "30deg", "imports": " ".join(fields)}
    history = {"out": stream(*diagnostics, time=time)}
    namelist = case(ocean, {"path": "ocean.nc"}, length=length, history=history, diagnostics=diagnostics)
    return esmdriver.run(namelist)["out"].isel(member=0, lat=0, lon=0)


def test_an_instant_meets_daily_means_at_their_middles():
    dataset(days(6), sst=280.5 + np.arange(6)).to_netcdf("means.nc")
    out = echo({"x": {"field": "sst", "anomaly": {"path": "means.nc", "stamp": "start"}}}, sst=280 + np.arange(6))
    assert out.x.values.tolist() == [0, 0, 0]


def test_a_marine_heatwave_leaves_out_ties_and_ice():
    dataset(days(6), sst=[271.35] * 6).to_netcdf("p90.nc")
    anomaly = {"field": "sst", "anomaly": {"path": "p90.nc"}}
    diagnostics = {
        "heatwave": anomaly | {"above": 0},
        "anywhere": anomaly | {"above": 0, "open_water": False},
        "reached": anomaly | {"at_least": 0},
        "mild": {"field": "sst", "above": 271.35, "below": 272, "open_water": True},
    }
    rounded = np.nextafter(np.float32(271.35), np.float32(300))
    out = echo(diagnostics, length="5d", sst=[280, 271.35, rounded, 271.5, 271.5, 273], sic=[0, 0, 0, 0.9, 0.1, 0])
    assert out.heatwave.values.tolist() == [0, 0, 0, 1, 1]
    assert out.anywhere.values.tolist() == [0, 0, 1, 1, 1]
    assert out.reached.values.tolist() == [1, 1, 1, 1, 1]
    assert out.mild.values.tolist() == [0, 1, 0, 1, 0]


def test_zonal_means_sections_and_cuts():
    history = {
        "zonal": stream("thetao", every="2d", average="lon", region={"lat": [-40, 40], "lon": [-60, 20]}),
        "section": stream("thetao", every="2d", average="lat", region={"lat": [-10, 10], "lon": [120, -80]}),
        "cut": stream("sst", "thetao", every="2d", region={"lat": [0, 40], "lon": [-40, 10]}, depth=[50, 75]),
        "upper": stream("thetao", every="2d", depth={"to": 100}),
    }
    run = slab(history)
    whole = run["all"].thetao
    basin = whole.sel(lat=slice(-40, 40)).where((whole.lon > 300) | (whole.lon < 20))
    close(run["zonal"].thetao.squeeze("lon"), mean(basin, "lon"))
    close(run["section"].thetao.squeeze("lat"), mean(whole.sel(lat=slice(-10, 10), lon=slice(120, 280)), "lat"))
    close(run["cut"].thetao, whole.sel(lat=slice(0, 40), lon=[5, 325, 335, 345, 355]).interp(depth=[50, 75]))
    assert run["upper"].thetao.equals(whole.isel(depth=[0, 1]))


def test_a_region_and_a_zonal_mean_of_healpix():
    history = {
        "cut": stream("sst", every="2d", region="northeast_pacific"),
        "zonal": stream("sst", every="2d", average="lon"),
    }
    run = slab(history, grid="hpx8")
    whole, cut = run["all"].sst, run["cut"].sst
    inside = (abs(whole.lat - 40) <= 15) & (abs(whole.lon - 220) <= 20)
    assert cut.equals(whole.isel(cell=inside.values)) and cut.size
    close(mean(run["zonal"].sst), mean(whole, "cell"))


def test_a_quantile_climatology_for_marine_heatwaves():
    values = np.random.default_rng(0).normal(290, 1, 365 * 3).astype("f4")
    dataset(days(len(values)), sst=values).to_netcdf("sst.nc")
    prepare = {
        "output": "p90.zarr",
        "climatology": "daily",
        "quantile": 0.9,
        "start": "2001-01-01",
        "length": "3y",
        "fields": "sst",
    }
    esmdriver.prepare(
        {"prepare": prepare | {"forcing": {"path": "sst.nc", "stamp": "start"}}, "compute": {"processes": 1}}
    )
    got = Probe({"type": "climatology", "path": "p90.zarr"}).value("sst", "2001-02-01", "2001-02-02")
    assert got == pytest.approx(np.quantile(values.reshape(3, 365)[:, 26:37], 0.9))


@pytest.mark.parametrize(
    ("diagnostic", "settings", "message"),
    [
        ({"field": "sts"}, {}, "Did you mean 'sst'"),
        ({"field": "sst", "depth": 10}, {}, "no depth axis"),
        ({"field": "thetao", "depth": 900}, {}, "levels are at 25, 75"),
        ({"field": "thetao", "heat_content": 700}, {}, "reach 375 m"),
        ({"field": "sst", "at_least": 28}, {}, "threshold in K"),
        ({"field": "sic", "above": 15}, {}, "between 0 and 1. Give the threshold as a fraction"),
        ({"field": "sic", "at_least": 0}, {}, "same answer for every value"),
        ({"field": "ws10", "below": 0}, {}, "same answer for every value"),
        ({"field": "sst", "anomaly": "climatology", "above": 300}, {}, "between -60 and 60"),
        ({"field": "sst", "at_least": 300, "above": 300}, {}, "either 'at_least' or 'above'"),
        ({"field": "sst", "above": 300, "below": 290}, {}, "no value is both"),
        ({"field": "sst", "open_water": True}, {}, "needs a threshold"),
        ({"field": "t2m", "above": 300, "open_water": True}, {}, "exports both t2m and sic"),
        ({"field": "sst", "region": {"lat": [20, 30], "lon": [0, 20]}}, {}, "covers no sea"),
        ({"field": "sst"}, {"region": {"lat": [1, 2]}}, "covers no sea"),
        ({"field": "sst"}, {"depth": 5}, "nothing in the stream has a depth"),
        ({"field": "sst", "anomaly": {"path": "builtin:winds"}}, {}, "has no sst"),
    ],
)
def test_a_diagnostic_that_cannot_work_is_refused(diagnostic, settings, message):
    with pytest.raises(InputError, match=message):
        slab({"out": {"variables": ["x"], **settings}}, {"x": diagnostic})


def with_imports(directory="run", length="2d"):
    diagnostics = {"air": {"field": "t2m"}, "area": {"field": "t2m", "above": 200, "total": True}}
    history = {
        "native": stream("t2m", "sst", every="2d"),
        "alone": stream("t2m", every="2d"),
        "coarse": stream("t2m", every="2d", grid="30deg"),
        "zonal": stream("t2m", every="2d", average="lon"),
        "indices": {"indices": list(diagnostics), "every": "2d"},
    }
    ocean = {"type": "slab", "grid": "10deg", "step": "2d"}
    return esmdriver.run(case(ocean, "climatology", directory, length, history=history, diagnostics=diagnostics))


def test_means_of_an_import_are_over_the_sea():
    run = with_imports()
    air = run["native"].t2m
    assert air.notnull().all() and run["coarse"].t2m.notnull().all()
    for got in (run["indices"].air, mean(run["alone"].t2m), mean(run["coarse"].t2m)):
        close(got, mean(air))
    close(run["zonal"].t2m.squeeze("lon"), mean(air, "lon"))
    assert run["indices"].area.values.item() == pytest.approx(float(air.wet_area.sum()))


def test_a_run_of_version_0_2_keeps_land_in_its_means(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("esmdriver.history.stream.LATEST_RULES", 1)
        with_imports("old")
    path = Path("old/provenance.json")
    provenance = json.loads(path.read_text())
    del provenance["stream_rules"]
    path.write_text(json.dumps(provenance))
    old = with_imports("old", "4d")
    close(old["indices"].air, old["native"].t2m.weighted(old["alone"].wet_area).mean(["lat", "lon"]), rtol=1e-5)
    np.testing.assert_allclose(old["indices"].area, 5.1e14, rtol=1e-3)
    assert "means of air, area include land" in Path("old/run.log").read_text() + caplog.text
    with_imports("new")
    with pytest.raises(InputError, match="include land"):
        esmdriver.compare("old", "new")


def test_a_quantile_of_months_is_no_threshold_for_days():
    dataset(days(24, freq="MS"), sst=290 + np.arange(24) / 10).to_netcdf("sst.nc")
    prepare = {"output": "p90.zarr", "quantile": 0.9, "start": "2001-01-01", "length": "2y", "fields": "sst"}
    prepare["forcing"] = {"path": "sst.nc", "stamp": "start"}
    with pytest.raises(InputError, match="source of daily data"):
        esmdriver.prepare({"prepare": prepare | {"climatology": "daily"}})
    esmdriver.prepare({"prepare": prepare | {"climatology": "monthly"}, "compute": {"processes": 1}})
    heatwave = {"field": "sst", "anomaly": {"type": "climatology", "path": "p90.zarr"}, "above": 0}
    with pytest.raises(InputError, match="climatology: daily"):
        slab({"out": {"indices": ["x"]}}, {"x": heatwave})
