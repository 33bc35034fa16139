"""Sweeps, through every command that takes one."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError
from esmdriver.namelist.schema import load
from helpers import assert_same, case, cli, daily_wind, dataset, days, save, stream

STARTS = ["2001-01-01", "2001-01-05"]


def control(directory="control", **more):
    history = {"out": stream("level", every="2d", time="instant")}
    ocean = {"type": "bucket", "grid": "30deg", "noise": 1}
    wind = daily_wind([4] * 20) if not Path("wind.nc").exists() else {"path": "wind.nc", "stamp": "start"}
    source = {"type": "replay", **wind}
    return case(ocean, source, directory, "4d", 3, history=history, **{"compute": {"processes": 1}} | more)


def sweep(winds=(0.5, 2), **more):
    axes = {
        "wind": {"key": "edits.0.scale", "values": list(winds)},
        "noise": {"key": "components.ocean.noise", "values": {"calm": 0, "rough": 1}},
    }
    return control("run", edits=[{"fields": "ws10", "scale": 1}], sweep=axes, **more)


def test_each_point_has_the_bits_of_its_own_run_and_values_may_be_added():
    run = esmdriver.run(sweep(compute={"processes": 2}))
    out = run["out"]
    assert out.level.dims == ("wind", "noise", "time", "member", "lat", "lon")
    assert out.wind.values.tolist() == [0.5, 2] and out.noise.values.tolist() == ["calm", "rough"]
    np.testing.assert_array_equal(out.level.sel(noise="calm")[:, -1, 0, 0, 0], [8, 32])
    esmdriver.run(control("alone", edits=[{"fields": "ws10", "scale": 2}]))
    assert_same("alone", "run/sweep/wind=2/noise=rough")

    log = Path("run/sweep/wind=2/noise=rough/run.log").read_text()
    out = esmdriver.run(sweep((0.5, 1.5, 2.0)))["out"]
    np.testing.assert_array_equal(out.level.sel(noise="calm")[:, -1, 0, 0, 0], [8, 24, 32])
    assert Path("run/sweep/wind=2/noise=rough/run.log").read_text() == log
    assert esmdriver.status("run")["state"] == "finished"
    assert esmdriver.run(sweep(), ["run.length=6d"])["out"].sizes["time"] == 3


def test_the_commands():
    esmdriver.run(control())
    path = save(sweep())
    assert "4 points" in cli("check", path).stdout
    esmdriver.run(path)
    assert "wind" in cli("status", "run").stdout
    assert "wind=0.5" in cli("compare", "control", "run", "--event", "level > 12").stdout
    compared = xr.open_datatree("run/compare.nc")
    response = compared["out"].level_series.sel(statistic="difference", noise="rough").isel(time=-1).squeeze()
    np.testing.assert_allclose(response, [-8, 16], rtol=1e-5)
    assert compared.probability.dims[:2] == ("wind", "noise")
    assert "wind" in Path(esmdriver.report("run")).read_text()
    assert len(esmdriver.export("run")) == 4


def test_a_sweep_of_campaigns_is_compared_by_lead():
    esmdriver.run(control(start=STARTS))
    out = esmdriver.run(sweep(start=STARTS))["out"]
    assert out.level.dims[:4] == ("wind", "noise", "init_time", "lead_time")
    series = esmdriver.compare("control", "run")["out"].level_series.sel(noise="rough", statistic="difference")
    np.testing.assert_allclose(series.squeeze(), [[-4, -8], [8, 16]], rtol=1e-5)
    pair = esmdriver.compare("control", "run/sweep/wind=2/noise=rough", begin="+3d")["out"]
    np.testing.assert_allclose(pair.level_mean.sel(statistic="difference"), 16, rtol=1e-5)
    cli("compare", "control", "run/sweep/wind=2/noise=rough")


def test_score_keeps_the_labels_apart():
    dataset(days(20), sst=[290] * 20).to_netcdf("truth.nc")
    namelist = case(
        {"type": "echo", "imports": "sst", "grid": "30deg"}, {"path": "truth.nc"}, length="2d", start=STARTS
    )
    namelist |= {"edits": [{"fields": "sst", "add": 0.1}], "history": {"out": stream("sst", time="instant")}}
    namelist |= {"sweep": {"error": {"key": "edits.0.add", "values": [1, 2]}}, "compute": {"processes": 1}}
    esmdriver.run(namelist)
    cli("score", "run", "--truth", "truth.nc")
    rmse = xr.open_dataset("run/score.nc").rmse.sel(forecast="model")
    np.testing.assert_allclose(rmse.mean([dim for dim in rmse.dims if dim != "error"]), [1, 2], rtol=1e-4)
    assert "<img" in Path(esmdriver.report("run/score.nc")).read_text()


def test_a_sweep_of_branches():
    esmdriver.run(control(restart={"every": "1d", "keep": 5}))
    namelist = sweep(run={"branch": {"from": "control", "at": "2001-01-03"}})
    del namelist["sweep"]["noise"]
    namelist["edits"][0]["from"] = "2001-01-03"
    esmdriver.run(namelist)
    esmdriver.run(control("alone", edits=[namelist["edits"][0] | {"scale": 2}]))
    assert_same("alone", "run/sweep/wind=2")
    assert "restart of 2001-01-03" in Path("run/sweep/wind=2/run.log").read_text()


def test_a_changed_value_under_an_old_label_is_refused():
    namelist = sweep()
    esmdriver.run(namelist)
    namelist["sweep"]["noise"]["values"]["rough"] = 2
    with pytest.raises(InputError, match=r"noise=rough.*components\.ocean\.noise"):
        esmdriver.run(namelist)
    del namelist["sweep"]["noise"]
    with pytest.raises(InputError, match="the axes cannot"):
        esmdriver.run(namelist)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"wind": {"key": "edits.0.scael", "values": [1, 2]}}, "scael"),
        ({"wind": {"key": "edits.3.scale", "values": [1, 2]}}, "not a position in a list"),
        ({"wind": {"key": "edits.0.scale", "values": [2, 2.0]}}, "listed twice"),
        ({"wind": {"key": "edits.0.scale", "values": [2, 1000]}}, "wind=1000.*physical range"),
        ({"wind": {"key": "edits.0.scale", "values": {"from": 1, "to": 2}}}, "three numbers"),
        ({"wind": {"key": "edits.0.scale", "values": {"from": 0, "to": 2, "every": 1e-9}}}, "10,000 values"),
        ({"time": {"key": "edits.0.scale", "values": [2]}}, "plain name"),
        ({"place": {"key": "run.directory", "values": ["a"]}}, "same for a whole sweep"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_point_runs(axes, message):
    with pytest.raises(InputError, match=message):
        esmdriver.run(sweep() | {"sweep": axes})
    assert not Path("run").exists()


@pytest.mark.parametrize("values", [{"from": 0.1, "to": 0.35, "every": 0.1}, np.array([0.1, 0.2, 0.3])])
def test_values_may_be_a_range_or_an_array(values):
    assert load(sweep() | {"sweep": {"wind": {"key": "edits.0.scale", "values": values}}}).labels == {
        "wind": ["0.1", "0.2", "0.3"]
    }


def test_a_swept_key_cannot_be_set():
    with pytest.raises(InputError, match=r"Set sweep\.wind\.values"):
        load(sweep(), ["edits.0.scale=5"])


def test_a_slurm_job_sees_the_restarts_of_a_sweeps_points():
    cli("submit", "--dry-run", save(sweep()))
    functions = [line for line in Path("run/job.sh").read_text().splitlines() if "() {" in line]

    def progress():
        return subprocess.check_output(["bash", "-c", "\n".join([*functions, "restarts"])], cwd="run")

    before = progress()
    assert progress() == before
    esmdriver.run(sweep())
    assert progress() != before
