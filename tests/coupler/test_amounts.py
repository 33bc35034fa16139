"""Edits by maps and series, and their shapes in time and space."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import esmdriver
from coupler.test_edits import received
from coupler.test_models import tanks
from esmdriver import InputError
from helpers import LAT, LON, assert_same, case, daily_wind, dataset, days, stream

PATTERN = np.linspace(-2, 3, 72, dtype="f4").reshape(6, 12)


def saved_map(values, path="map.nc", name="anomaly", units="m s-1", lat=LAT, lon=LON):
    data = dataset(days(1), lat, lon, **{name: values[None]}).isel(time=0, drop=True)
    data[name].attrs = {"units": units} if units else {}
    data.to_netcdf(path)
    return {"path": path}


def test_a_map_is_added_or_multiplies():
    wind = daily_wind([4] * 10)
    added = received(wind, {"fields": "ws10", "add": saved_map(PATTERN)}, directory="added")
    np.testing.assert_allclose(added, np.broadcast_to(4 + PATTERN, added.shape), rtol=1e-6)
    factor = saved_map(1 + PATTERN / 10, "factor.nc", units=None)
    scaled = received(wind, {"fields": "ws10", "scale": factor, "weight": 0.5}, directory="scaled")
    np.testing.assert_allclose(scaled[3], 4 * (1 + PATTERN / 20), rtol=1e-6)


def test_a_map_on_another_grid_keeps_its_area_mean_and_its_gaps_change_nothing():
    lat, lon = np.arange(85.0, -90, -10), np.arange(-175.0, 180, 10)
    fine = np.random.default_rng(0).uniform(0, 2, (18, 36))
    fine[lat > 60] = np.nan
    got = received(daily_wind([4] * 10), {"fields": "ws10", "add": saved_map(fine, lat=lat, lon=lon)})[0] - 4
    blocks = xr.DataArray(fine, {"lat": lat, "lon": lon % 360}).sortby(["lat", "lon"])
    weight = np.cos(np.radians(blocks.lat)) * xr.ones_like(blocks)
    expected = (blocks * weight).coarsen(lat=3, lon=3).sum() / weight.coarsen(lat=3, lon=3).sum()
    np.testing.assert_allclose(got, expected, atol=1e-5)
    assert (got.sel(lat=75) == 0).all()


@pytest.mark.parametrize(("units", "kelvins"), [("degC", 2), ("K", 2), ("degF", 2 / 1.8)])
def test_what_is_added_is_a_difference(units, kelvins):
    dataset(days(9), t2m=[280] * 9).to_netcdf("air.nc")
    edit = {"fields": "t2m", "add": saved_map(np.full((6, 12), 2.0), name="tas", units=units)}
    ocean = {"type": "bucket", "grid": "30deg", "imports": "t2m", "units": "K"}
    run = esmdriver.run(case(ocean, {"path": "air.nc"}, edits=[edit], history={"out": stream("t2m")}))
    np.testing.assert_allclose(run["out"].t2m, 280 + kelvins, rtol=1e-6)


def test_a_series_of_maps_and_a_plain_series():
    wind = daily_wind([4] * 10)
    maps = daily_wind(np.arange(10) - 3, "maps.nc")
    np.testing.assert_allclose(received(wind, {"fields": "ws10", "add": maps})[:, 0, 0], np.arange(10) + 1)
    xr.Dataset({"index": ("time", np.arange(10.0), {"units": "km/h"})}, {"time": days(10)}).to_netcdf("index.nc")
    got = received(wind, {"fields": "ws10", "add": {"path": "index.nc", "stamp": "start"}}, directory="plain")
    np.testing.assert_allclose(got[:, 2, 3], 4 + np.arange(10) / 3.6, rtol=1e-6)


def test_a_trend_of_a_number_or_a_map_grows_from_its_beginning():
    wind = daily_wind([6] * 10)
    growth = np.maximum(np.arange(10) - 1.5, 0) / 4  # The mean of each day.
    trend = {"fields": "ws10", "per": "4d", "from": "2001-01-03"}
    np.testing.assert_allclose(received(wind, trend | {"add": -1})[:, 0, 0], 6 - growth, rtol=1e-6)
    by_map = received(wind, trend | {"add": saved_map(PATTERN)}, directory="map")
    np.testing.assert_allclose(by_map, 6 + growth[:, None, None] * PATTERN, rtol=1e-6)
    scaled = received(wind, trend | {"scale": 1.1}, directory="scaled")
    np.testing.assert_allclose(scaled[:, 0, 0], 6 * (1 + 0.1 * growth), rtol=1e-6)


@pytest.mark.parametrize(("units", "per"), [("m s-1/decade", "10y"), ("m s-1 yr-1", "1d"), ("m/s per century", "1mo")])
def test_a_trend_may_be_a_rate(units, per):
    years = 100 if "century" in units else 10 if "decade" in units else 1
    trend = {"fields": "ws10", "add": saved_map(0 * PATTERN + 36.525 * years, units=units), "per": per}
    got = received(daily_wind([4] * 10), trend)
    np.testing.assert_allclose(got[:, 0, 0], 4 + 0.1 * np.arange(0.5, 10), rtol=1e-4)


def test_a_falling_factor_of_the_speed_stops_at_zero():
    got = received(daily_wind([4] * 10), {"fields": "ws10", "scale": 0.5, "per": "2d"})
    np.testing.assert_allclose(got[:, 0, 0], [3.5, 2.5, 1.5, 0.5, 0, 0, 0, 0, 0, 0])


def test_a_map_with_one_stamp_holds_at_all_times():
    dataset(days(1, "2085-07-01"), ws10=PATTERN[None]).to_netcdf("mean.nc")
    got = received(daily_wind([4] * 10), {"fields": "ws10", "add": {"path": "mean.nc"}})
    np.testing.assert_allclose(got, np.broadcast_to(4 + PATTERN, got.shape), rtol=1e-6)


def test_months_select_a_season():
    got = received(daily_wind([4] * 100), {"fields": "ws10", "scale": 0.5, "months": [12, 1, 3]}, length="100d")
    np.testing.assert_array_equal(got[:, 0, 0], np.where(got.time.dt.month.isin([1, 3]), 2, 4))


def test_a_gaussian_patch_has_its_width_and_crosses_the_meridian():
    lat, lon = np.arange(-89.0, 90, 2), np.arange(1.0, 360, 2)
    dataset(days(3), lat, lon, ws10=[4] * 3).to_netcdf("wind.nc")
    edit = {"fields": "ws10", "add": 8, "region": {"lat": 5, "lon": -3, "sigma": [6, 15]}}
    namelist = case({"type": "bucket", "grid": "2deg"}, {"path": "wind.nc"}, length="1d", edits=[edit])
    got = esmdriver.run(namelist | {"history": {"out": stream("ws10")}})["out"].ws10[0, 0]
    east = (got.lon + 3 + 180) % 360 - 180
    np.testing.assert_allclose(got, 4 + 8 * np.exp(-(((got.lat - 5) / 6) ** 2 + (east / 15) ** 2) / 2), atol=1e-4)


def test_times_count_from_each_start_of_a_campaign():
    edit = {"fields": "ws10", "add": 1, "from": "+2d", "until": "+4d"}
    namelist = case("bucket", daily_wind([4] * 20), length="5d", start=["2001-01-01", "2001-01-09"], edits=[edit])
    out = esmdriver.run(namelist | {"history": {"out": stream("ws10")}, "compute": {"processes": 1}})["out"]
    np.testing.assert_allclose(out.ws10.isel(member=0, cell=0), [[4, 4, 5, 5, 4]] * 2, rtol=1e-6)


def test_what_one_model_passes_to_another_is_edited():
    namelist = tanks(sea="2d") | {"history": {"out": stream("sea", "flow", component="ocean", every="2d")}}
    namelist["edits"] = [{"fields": "flow", "scale": 0, "from": "+4d"}]
    out = esmdriver.run(namelist)["out"].isel(member=0, cell=0)
    assert (out.flow[:2] > 0).all() and (out.flow[2:] == 0).all()
    assert out.sea[1] < out.sea[2] == out.sea[-1]


def test_an_edit_between_the_slab_and_its_atmosphere_warms_the_sea():
    def warmth(directory, *edits):
        history = {"out": {"indices": ["global_sst"], "every": "8d", "time": "instant", "component": "ocean"}}
        namelist = case({"type": "slab", "grid": "hpx4"}, {"type": "ebm", "grid": "hpx4"}, directory, history=history)
        return float(esmdriver.run(namelist | {"edits": list(edits)})["out"].global_sst[-1, 0])

    gain = warmth("twin", {"fields": "hfsea", "add": 100}) - warmth("control")
    assert gain == pytest.approx(100 * 8 * 86400 / (50 * 4.09e6), rel=0.15)


def test_members_share_fewer_forcing_members():
    winds = xr.concat([dataset(days(9), ws10=[speed] * 9) for speed in (1, 2, 3)], pd.Index(range(3), name="member"))
    winds.to_netcdf("three.nc")
    run = esmdriver.run(case("bucket", {"path": "three.nc"}, members=6, history={"out": stream("ws10")}))
    np.testing.assert_allclose(run["out"].ws10[0, :, 0], [1, 2, 3, 1, 2, 3], rtol=1e-6)


def test_a_restart_of_any_date_starts_a_run():
    ocean = {"type": "slab", "grid": "hpx2", "weather": 0}
    history = {"out": stream("sst", time="instant")}
    whole = esmdriver.run(case(ocean, "climatology", "whole", "12d", history=history))
    esmdriver.run(case(ocean, "climatology", "spin-up", "8d"))
    later = ocean | {"initial": {"path": "spin-up/restart/2001-01-09T000000"}}
    run = esmdriver.run(case(later, "climatology", "later", "4d", start="2013-01-09", history=history))
    np.testing.assert_allclose(run["out"].sst, whole["out"].sst[8:], atol=2e-3)


def test_edits_by_files_are_exact_across_restarts_and_notice_a_changed_file():
    edits = [
        {"fields": "ws10", "add": saved_map(PATTERN), "per": "20d", "from": "+1d"},
        {"fields": "ws10", "scale": 1.1, "region": {"lat": 0, "lon": 170, "sigma": [20, 40]}, "months": 1},
    ]
    namelist = case({"type": "bucket", "noise": 1}, "climatology", members=3, edits=edits)
    namelist["history"] = {"out": stream("level", every="2d")}
    esmdriver.run(namelist, ["run.directory=whole"])
    esmdriver.run(namelist, ["run.length=3d"])
    esmdriver.run(namelist)
    assert_same("whole", "run")
    saved_map(PATTERN + 1)
    with pytest.raises(InputError, match=r"map\.nc"):
        esmdriver.run(namelist, ["run.length=9d"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"add": {"path": "kelvins.nc"}}, "anomaly in .*kelvins.nc"),
        ({"add": {"path": "bare.nc"}}, "has no units"),
        ({"add": {"path": "short.nc", "stamp": "start"}}, "short.nc"),
        ({"add": {"path": "two.nc"}}, "Say which is the amount"),
        ({"add": {"path": "empty.nc"}}, "only missing values"),
        ({"add": 1, "months": [7]}, "would change nothing"),
        ({"add": 1, "depth": [50, 100]}, "would change nothing"),
        ({"replace": "climatology", "per": "1y"}, "makes a trend of"),
        ({"add": 1, "timescale": "1d"}, "target: state"),
        ({"add": "two.nc"}, "write {path: two.nc}"),
        ({"add": {"path": "rate.nc"}}, "is a rate"),
        ({"add": {"path": "zonal.nc"}}, "no longitudes"),
        ({"add": {"path": "months.nc"}}, "type: climatology"),
    ],
)
def test_check_refuses(edit, message):
    saved_map(PATTERN, "kelvins.nc", units="K")
    saved_map(PATTERN, "bare.nc", units=None)
    saved_map(PATTERN * np.nan, "empty.nc")
    daily_wind([1] * 3, "short.nc")
    saved_map(PATTERN, "rate.nc", units="m s-1 yr-1")
    winds = dataset(days(365), ws10=[1] * 365)
    winds.mean(["time", "lon"], keep_attrs=True).to_netcdf("zonal.nc")
    winds.groupby("time.month").mean().to_netcdf("months.nc")
    dataset(days(9), one=[1] * 9, other=[2] * 9).to_netcdf("two.nc")
    with pytest.raises(InputError, match=message):
        esmdriver.check(case("bucket", daily_wind([4] * 10), edits=[{"fields": "ws10", **edit}]))
