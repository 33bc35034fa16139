"""Edits of a model's state: single changes, steady tendencies and pacemakers."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError
from helpers import assert_same, case, cli, daily_wind, dataset, days, save, stream

SLAB = {"type": "slab", "grid": "hpx4"}
OCEANS = {
    "slab": SLAB,
    "dlesym": {"type": "dlesym", "weights": "builtin:dlesym-demo"},
    "oceanflow": {"type": "oceanflow", "weights": "builtin:oceanflow-demo"},
    "phyoceancast": {"type": "phyoceancast", "weights": "builtin:phyoceancast-demo"},
}


def of_state(fields, **keys):
    return {"target": "state", "fields": fields, **keys}


def level(*edits, **more):
    """The level of a bucket that gains 1 in each day, with what the edits add."""
    history = {"out": stream("level", time="instant"), "means": stream("level_increment")}
    namelist = case(
        {"type": "bucket", "grid": "30deg"}, daily_wind([1] * 8), edits=list(edits), history=history, **more
    )
    run = esmdriver.run(namelist)
    return run["out"].level[:, 0, 0, 0].values, run["means"].level_increment[:, 0, 0, 0].values


def test_a_single_change_follows_the_first_step_that_reaches_its_time():
    found, increment = level(of_state("level", add=10, at="2001-01-03T12:00"), of_state("level", scale=2, at="+6d"))
    np.testing.assert_array_equal(found, [1, 2, 13, 14, 15, 32, 33, 34])
    np.testing.assert_array_equal(increment, [0, 0, 10, 0, 0, 16, 0, 0])


def test_a_steady_tendency():
    found, _ = level(of_state("level", add=1, per="2d", **{"from": "+2d", "until": "+5d"}))
    np.testing.assert_array_equal(found - np.arange(1, 9), [0, 0, 0.5, 1, 1.5, 1.5, 1.5, 1.5])


def test_a_pacemaker_removes_its_share_of_the_gap():
    dataset(days(9), level=np.arange(9) * 3).to_netcdf("target.nc")
    found, increment = level(of_state("level", replace={"path": "target.nc"}, timescale="2d"))
    expected = [0.0]
    for day in range(1, 9):
        free = expected[-1] + 1
        expected.append(free + (3 * day - free) * (1 - np.exp(-1 / 2)))
    np.testing.assert_allclose(found, expected[1:], rtol=1e-6)
    np.testing.assert_allclose(increment, np.diff(expected) - 1, rtol=1e-5)


def test_depth_selects_levels_and_a_region_selects_cells():
    start = dataset(days(2))
    start["thetao"] = ("time", "depth", "lat", "lon"), np.full((2, 3, 6, 12), 5.0), {"units": "degC"}
    start.assign_coords(depth=("depth", [5.0, 50, 500], {"units": "m", "positive": "down"})).to_netcdf("start.nc")
    ocean = {"type": "column", "grid": "30deg", "initial": {"path": "start.nc"}}
    edit = of_state("thetao", add=0.5, depth=[50, 200], at="+1d", region={"lat": [0, 90], "lon": [0, 360]})
    runs = [
        esmdriver.run(case(ocean, None, name, "2d", edits=edits, history={"out": stream("thetao", time="instant")}))
        for name, edits in (("control", []), ("twin", [edit]))
    ]
    change = (runs[1]["out"].thetao - runs[0]["out"].thetao).fillna(0)
    expected = 0.5 * (change.depth == 50) * (change.lat > 0)
    np.testing.assert_allclose(change, expected.broadcast_like(change).transpose(*change.dims), atol=1e-4)


@pytest.mark.parametrize("kind", OCEANS)
def test_each_ocean_is_paced_and_remembers_it(kind):
    dataset(days(80, "2000-12-01"), sst=[303] * 80).to_netcdf("target.nc")
    edit = of_state("sst", replace={"path": "target.nc"}, region="equatorial_pacific", until="+8d")
    history = {
        "out": {"indices": ["nino34"], "every": "8d", "time": "instant"},
        "pace": stream("sst_increment", every="8d"),
    }
    namelist = case(OCEANS[kind], "climatology", length="16d", members=2, history=history, edits=[edit])
    run = esmdriver.run(namelist)
    index = run["out"].nino34
    np.testing.assert_allclose(index[0], 303, atol=0.4 if kind != "slab" else 3)  # Cells straddle the region's edge.
    assert (abs(index[1] - index[0]) < 1.2).all() and (index[1] > 300.5).all()  # Left alone it is near 299.7.
    increment = run["pace"].sst_increment
    assert increment[0].max() > 0.1 and abs(increment[1]).max() == 0
    assert abs(increment.where(abs(increment.lat) > 20)).max() == 0


def test_every_frame_that_a_model_keeps_is_changed():
    def final_state(directory, *edits):
        with esmdriver.simulate(case(OCEANS["dlesym"], "climatology", directory, "8d", edits=list(edits))) as run:
            run.advance("4d")
            loop = run._leg.loop
            return run._access.fields["ocean"].read(loop.states["ocean"], run._access._last_step("ocean"))["sst"]

    change = final_state("twin", of_state("sst", add=1, at="+4d")) - final_state("control")
    assert change.shape[1] == 2
    np.testing.assert_allclose(change[0].amax(-1), [1, 1], atol=1e-4)


def test_the_slabs_heat_content_follows_an_edit_of_its_temperature():
    history = {"out": stream("ohc", "sst", "thetao", time="instant")}
    control = esmdriver.run(case(SLAB, "climatology", "control", "1d", history=history))["out"]
    edit = of_state("sst", add=1, at="+1d", region="nino34")
    twin = esmdriver.run(case(SLAB, "climatology", "twin", "2d", history=history, edits=[edit]))["out"].isel(time=[0])
    change = twin - control
    assert change.sst.max() == pytest.approx(1, abs=1e-4)
    xr.testing.assert_allclose(change.thetao.isel(depth=0, drop=True), change.sst, atol=1e-4)
    np.testing.assert_allclose(change.ohc, change.sst * 50 * 4.09e6, rtol=2e-3, atol=1e5)


def paced(ocean, directory, **more):
    edits = [
        of_state("sst", replace="climatology", timescale="5d", region="equatorial_pacific", **{"from": "+4d"}),
        of_state("thetao", add=0.5, depth=[50, 200], at="+6d"),
    ]
    history = {"out": stream("sst", "thetao", "sst_increment", every="3d")}
    return case(ocean, "climatology", directory, "12d", 3, edits=edits, history=history, **more)


@pytest.mark.parametrize("kind", ["slab", "oceanflow"])
def test_it_is_exact_across_restarts_and_processes(kind):
    ocean = OCEANS[kind]
    esmdriver.run(paced(ocean, "whole"))
    esmdriver.run(paced(ocean, "legs"), ["run.length=5d"])
    esmdriver.run(paced(ocean, "legs"), [f"compute.processes={2 if ocean is SLAB else 1}"])
    assert_same("whole", "legs")


def test_a_branch_has_the_bits_of_a_whole_run():
    history = {"out": stream("sst")}
    edits = [of_state("sst", add=1, at="2001-01-05"), of_state("sst", replace="climatology", timescale="3d")]
    edits[1]["from"] = "2001-01-06"
    esmdriver.run(case(SLAB, "climatology", "control", history=history, restart={"every": "1d", "keep": 9}))
    esmdriver.run(case(SLAB, "climatology", "whole", history=history, edits=edits))
    branch = {"branch": {"from": "control", "at": "2001-01-05"}}
    esmdriver.run(case(SLAB, "climatology", "branch", history=history, edits=edits, run=branch))
    assert_same("whole", "branch")
    assert "restart of 2001-01-04" in Path("branch/run.log").read_text()


def test_a_pacemakers_file_may_grow_and_may_not_change():
    def target(count, first=300):
        dataset(days(count), sst=[first] + [300] * (count - 1)).to_netcdf("target.nc")

    namelist = case(SLAB, "climatology", edits=[of_state("sst", replace={"path": "target.nc"}, timescale="9d")])
    target(5)
    with pytest.raises(InputError, match=r"edits\.0.*target\.nc"):
        esmdriver.check(namelist)
    esmdriver.run(namelist, ["run.length=4d"])
    target(12)
    esmdriver.run(namelist)
    dataset(days(12), sst=[301] * 12).to_netcdf("target.nc")
    with pytest.raises(InputError, match=r"target\.nc"):
        esmdriver.run(namelist, ["run.length=10d"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (of_state("sst", add=1), "either once, with 'at', or at a steady rate"),
        (of_state("sst", add=273, at="+2d"), "outside its physical range"),
        (of_state("sts", add=1, at="+2d"), "Did you mean 'sst'"),
        (of_state("hfds", add=1, at="+2d"), "does not hold hfds"),
        (of_state("sst", add=1, at="2005-01-01"), "would change nothing"),
        (of_state("thetao", add=1, at="+2d", depth=[900, 1000]), "no such field or level"),
        (of_state("sst", add=1, at="+2d", region={"lat": [-89, -85], "lon": [0, 90]}), "region"),
        (of_state("sst", replace={"year": 1990}), "no other years"),
    ],
)
def test_check_refuses(edit, message):
    with pytest.raises(InputError, match=message):
        esmdriver.check(case(SLAB, "climatology", edits=[edit]))


def test_a_change_of_the_air_does_not_reach_back_into_the_step_before():
    history = {"air": stream("t2m", component="atmosphere")}
    control, twin = (
        esmdriver.run(case(SLAB, {"type": "ebm", "grid": "30deg"}, name, "3d", edits=edits, history=history))["air"].t2m
        for name, edits in {"control": [], "twin": [of_state("t2m", add=2, at="+2d")]}.items()
    )
    np.testing.assert_allclose((twin - control)[:, 0, 3, 3], [0, 0, 2], atol=1e-4)


def test_check_says_how_far_a_pacemakers_data_are_and_refuses_anomalies():
    def paced_towards(kelvins):
        dataset(days(10), sst=[kelvins] * 10).to_netcdf(f"{kelvins}.nc")
        edit = of_state("sst", replace={"path": f"{kelvins}.nc"}, timescale="10d", region="equatorial_pacific")
        return save(case({"type": "slab", "grid": "10deg"}, "climatology", edits=[edit]))

    with pytest.raises(InputError, match=r"-2\d\.\d K from the model's sst.*anomalies"):
        esmdriver.check(paced_towards(274))
    assert re.search(r"Its data are \+[23]\.\d+ K from the first state's sst", cli("check", paced_towards(303)).stdout)
