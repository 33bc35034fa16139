"""The component interfaces, proved with toys whose answers are known."""

import numpy as np
import pytest

import esmdriver
from esmdriver import InputError
from helpers import LAT, LON, assert_same, case, daily_wind, dataset, days, stream


def series(run, name, stream="out", **where):
    values = run[stream][name].isel(**where).values
    return values.reshape(len(values), -1)[:, 0].tolist()


def test_a_long_step_gets_the_mean_of_its_days_across_a_restart():
    namelist = case(
        {"type": "bucket", "step": "4d"}, daily_wind(range(1, 9)), history={"out": stream("ws10", "level", every="4d")}
    )
    assert series(esmdriver.run(namelist, ["run.length=2d"]), "level") == [2.5]
    run = esmdriver.run(namelist)
    assert (series(run, "ws10"), series(run, "level")) == ([2.5, 6.5], [5, 23])


def test_coupled_members():
    run = esmdriver.run(
        case({"type": "flock"}, members=5, length="3d", history={"out": stream("place", time="instant")})
    )
    expected = 2 + (np.arange(5) - 2) / np.array([[2], [4], [8]])
    np.testing.assert_array_equal(run["out"].place[..., 0], expected)


def test_depth_units_and_derived_sst():
    start = dataset(days(1))
    levels = np.array([10.0, 8, 6, 2])[:, None, None] + np.zeros((1, 4, len(LAT), len(LON)))
    start["thetao"] = ("time", "depth", "lat", "lon"), levels, {"units": "degrees_C"}
    start.assign_coords(depth=("depth", [0.0, 10, 90, 500], {"units": "m"})).to_netcdf("start.nc")
    ocean = {"type": "column", "step": "2d", "initial": {"path": "start.nc"}}
    out = esmdriver.run(case(ocean, length="3d", history={"out": stream("thetao", "sst", time="instant")}))["out"]
    assert out.thetao.dims == ("time", "member", "depth", "cell") and out.thetao.units == "K"
    np.testing.assert_allclose(
        out.thetao[:, 0, :, 1] - 273.15, np.array([9, 7, 2]) + np.outer([1, 2, 3], [1, 2, 3]), atol=1e-4
    )
    np.testing.assert_array_equal(out.sst, out.thetao[:, :, 0])
    assert out.thetao[0, 0, :, 0].isnull().values.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("calendar", "lengths"), [("standard", [31, 29, 31]), ("noleap", [31, 28, 31]), ("360_day", [30, 30, 30])]
)
def test_a_monthly_step(calendar, lengths):
    namelist = case(
        {"type": "bucket", "step": "1mo"}, daily_wind([1] * 100, start="2004-01-01"), start="2004-01-01", length="3mo"
    )
    run = esmdriver.run(
        namelist | {"history": {"out": stream("level", every="1mo", time="instant")}}, [f"run.calendar={calendar}"]
    )
    assert series(run, "level") == np.cumsum(lengths).tolist()


def tanks(air="1d", sea="3d", **more):
    history = {
        "sea": stream("sea", every="3d", time="instant"),
        "air": stream("air", every="3d", time="instant", component="atmosphere"),
    }
    return case(
        {"type": "tank", "step": sea},
        {"type": "tank", "role": "air", "step": air, "grid": "hpx2"},
        history=history,
        **more,
    )


def test_a_two_way_pair_with_unequal_steps():
    run = esmdriver.run(tanks(length="12d"))
    air, sea, expected = 16.0, 0.0, []
    for _ in range(4):
        air = sea + (air - sea) * 0.9**3  # The sea is held for its whole step.
        sea = 16 - air
        expected.append((air, sea))
    np.testing.assert_allclose(
        np.transpose([series(run, "air", "air"), series(run, "sea", "sea")]), expected, rtol=1e-6
    )


@pytest.mark.parametrize(("air", "sea"), [("1d", "3d"), ("2d", "5d"), ("4d", "1mo"), ("2d", "2d"), ("3d", "1d")])
def test_a_two_way_pair_is_exact_across_legs(air, sea):
    noisy = ["components.atmosphere.noise=0.1", "restart.every=2d"]
    esmdriver.run(tanks(air, sea, directory="whole", length="40d", members=3), noisy)
    for length in ("1d", "4d", "17d", "40d"):
        esmdriver.run(tanks(air, sea, length=length, members=3), noisy)
    assert_same("whole", "run")


def test_a_models_export_beats_a_sources_and_comes_first():
    namelist = case({"type": "bucket", "imports": "sst", "units": "degC", "step": "3d"}, "climatology", length="6d")
    namelist["components"]["water"] = {"type": "slab", "grid": "hpx1", "step": "2d"}
    namelist["history"] = {"got": stream("sst", every="3d"), "gave": stream("sst", every="3d", component="water")}
    run = esmdriver.run(namelist)
    gave = run["gave"].sst.values
    np.testing.assert_allclose(run["got"].sst.values[np.isfinite(gave)] + 273.15, gave[np.isfinite(gave)], atol=1e-4)


def test_two_sources_of_one_field_are_refused_until_told_apart():
    namelist = case({"type": "slab", "grid": "hpx1"}, "climatology")
    namelist["components"]["winds"] = daily_wind([5] * 9)
    with pytest.raises(InputError, match="both atmosphere and winds provide it"):
        esmdriver.check(namelist)
    wiring = esmdriver.check(namelist, ["components.atmosphere={type: climatology, fields: t2m}"]).wiring
    assert [provider.split(":")[0] for _, provider, _ in wiring[:2]] == ["winds", "atmosphere"]


def test_a_field_that_a_model_atmosphere_lacks_comes_from_the_source_that_the_error_names():
    namelist = case({"type": "dynamic", "grid": "hpx4"}, {"type": "ebm", "grid": "15deg"})
    with pytest.raises(InputError, match=r"Add a source to 'components'.*type: climatology, fields: .u10."):
        esmdriver.check(namelist)
    namelist["components"]["more"] = {"type": "climatology", "fields": ["u10", "v10"]}
    esmdriver.check(namelist)
