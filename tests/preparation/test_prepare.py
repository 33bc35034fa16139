import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError, Stopped, weights
from esmdriver.clock import Duration
from esmdriver.commands.status.text import lines
from esmdriver.training.data import TrainingSet
from helpers import Probe, assert_same, case, cli, command, dataset, days, save, stream
from sources.test_providers import ocean_state

HERE = {"compute": {"processes": 1}}


def weather(count, freq="6h", start="2001-01-01"):
    random = np.random.default_rng(0)
    u, v, t = (mean + 5 * random.standard_normal((count, 6, 12)) for mean in (0, 0, 285))
    data = dataset(days(count, start, freq), u10=u, v10=v, t2m=t)
    data.to_netcdf("air.nc")
    return data


def test_a_run_from_a_cache_has_the_sources_bits():
    weather(130)
    ocean, history = {"type": "slab", "grid": "hpx2", "step": "2d"}, {"out": stream("sst", "ws10", every="5d")}
    edits = [{"fields": "u10", "add": 2, "from": "2001-01-09", "ramp": "3d"}]
    namelist = case(
        ocean,
        {"path": "air.nc"},
        "source",
        "29d",
        2,
        history=history,
        edits=edits,
        prepare={"output": "cache.zarr"},
        **HERE,
    )
    esmdriver.run(namelist)
    esmdriver.prepare(namelist)
    cached = case(ocean, {"path": "cache.zarr"}, "run", "29d", 2, history=history)
    esmdriver.run(cached)
    assert_same("source", "run")
    for override, message in {
        "edits=[{fields: u10, add: 1}]": "cannot be applied to the cache",
        "edits=[{fields: t2m, add: 1}]": "cannot be applied to the cache",
        "run.start=2001-01-02": "not a whole number of steps away",
        "components.ocean.grid=hpx4": "is for the grid hpx2",
    }.items():
        with pytest.raises(InputError, match=message):
            esmdriver.check(cached, [override, "run.directory=other", "run.length=8d"])


@pytest.mark.parametrize("kind", ["daily", "monthly"])
def test_a_climatology(kind):
    data = weather(731, "D", "2003-01-01")
    period = {"output": "climate.zarr", "start": "2003-01-01", "stop": "2005-01-01", "climatology": kind}
    esmdriver.prepare({"prepare": period | {"forcing": {"path": "air.nc", "stamp": "start"}}} | HERE)
    assert set(xr.open_zarr("climate.zarr")) >= {"u10", "v10", "ws10", "t2m"}
    speed = np.hypot(data.u10, data.v10).sel(time=data.time.dt.month == 3)
    expected, end = (speed.sel(time=speed.time.dt.day == 1), "2020-03-02") if kind == "daily" else (speed, "2020-04-01")
    got = Probe({"type": "climatology", "path": "climate.zarr"}, "2020-01-01", "2021-01-01").read(
        "ws10", "2020-03-01", end
    )
    np.testing.assert_allclose(got, expected.mean("time").values.ravel(), rtol=1e-6)


def training_namelist():
    weather(4 * 500)
    state = ocean_state(days(500))
    state["thetao"] = state.thetao.copy(data=state.thetao.values % 7 + np.sin(np.arange(500) / 9)[:, None, None, None])
    state.to_netcdf("sea.nc")
    model = {
        "type": "dlesym",
        "grid": "hpx4",
        "widths": [4],
        "blocks": 1,
        "fields": ["thetao", "sit"],
        "depth": [10, 300],
        "forcing": ["ws10", "t2m"],
    }
    prepare = {
        "output": "train.zarr",
        "start": "2001-01-01",
        "stop": "2002-05-01",
        "every": "4d",
        "states": [{"path": "sea.nc"}],
        "forcing": {"path": "air.nc"},
    }
    train = {
        "directory": "train",
        "data": "train.zarr",
        "years": {"train": [2001, 2001], "validate": [2002, 2002]},
        "stages": [{"epochs": 1}],
    }
    return {"model": model, "prepare": prepare, "train": train | {"samples": 2, "batch": 2, "validation_samples": 2}}


def test_a_training_set_holds_what_a_run_would_receive():
    namelist = training_namelist() | HERE
    data = xr.open_zarr(esmdriver.prepare(namelist))
    assert (
        data.thetao.dims == ("time", "depth", "cell")
        and data.thetao[0, 1].isnull().sum() > data.thetao[0, 0].isnull().sum() > 0
    )
    path = esmdriver.train(namelist)
    stored = xr.open_zarr("train.zarr", group="normalisation", consolidated=False).scale.values
    np.testing.assert_array_equal(weights.load(str(path), "dlesym").tensors["scale"], stored)
    np.testing.assert_allclose(stored[-1], data.t2m.sel(time="2001").std(), rtol=0.3)

    ocean = {"type": "dlesym", "weights": str(path), "initial": {"path": "sea.nc"}}
    run = esmdriver.run(
        case(ocean, {"path": "air.nc"}, start="2001-01-09", history={"out": stream("ws10", "t2m", every="4d")})
    )
    for name in ("ws10", "t2m"):
        np.testing.assert_array_equal(run["out"][name][:, 0], data[name][2:4])
    with pytest.raises(InputError, match=r"prepare\.stop was"):
        esmdriver.prepare(namelist, ["prepare.stop=2002-01-01"])
    with pytest.raises(InputError, match="not an earlier prepared store"):
        esmdriver.prepare(namelist, ["prepare.output=run"])


def test_dlesym_trains_on_every_phase_that_the_data_allow():
    namelist = training_namelist() | HERE
    del namelist["prepare"]["every"]
    namelist["prepare"]["stop"] = "2001-02-10"

    def samples(name, *overrides):
        path = esmdriver.prepare(namelist, [f"prepare.output={name}", *overrides])
        data = TrainingSet([str(path)], (2001, 2001))
        data.select(["thetao", "ws10"], "hpx4", Duration.parse("4d"), None)
        windows = data.windows(4, data.years)
        batch = data.batch(windows, 4)
        return {time: {name: x[k] for name, x in batch.values.items()} for k, time in enumerate(batch.times)}

    daily = samples("daily.zarr")
    assert len(daily) == 40 - 3 - 3 * 4 and set(np.diff(list(daily))) == {86400}
    for day in (1, 2):  # Each phase's samples are those of a store of whole frames.
        of_one_phase = samples(f"from{day}.zarr", "prepare.every=4d", f"prepare.start=2001-01-0{day}")
        assert 4 * len(of_one_phase) in range(len(daily) - 3, len(daily) + 4)
        for first, sample in of_one_phase.items():
            for name, values in sample.items():
                np.testing.assert_allclose(daily[first][name], values, rtol=1e-6)
    assert samples("from1.zarr").keys() < daily.keys()  # A store keeps the spacing that it began with.
    with pytest.raises(InputError, match="3d does not divide"):
        samples("wrong.zarr", "prepare.every=3d")

    stds = [xr.open_zarr(name, group="normalisation", consolidated=False) for name in ("daily.zarr", "from1.zarr")]
    for name in ("scale", "tendency"):
        np.testing.assert_allclose(stds[0][name], stds[1][name], rtol=0.15)


@pytest.mark.slow
def test_a_killed_build_on_two_workers_goes_on():
    namelist = training_namelist()
    esmdriver.prepare(namelist | HERE, ["prepare.output=whole.zarr"])
    with subprocess.Popen(
        command("prepare", save(namelist | {"compute": {"processes": 2}})), stderr=subprocess.DEVNULL
    ) as build:
        while not Path("train.zarr/thetao/c/17").exists():
            assert build.poll() is None
            time.sleep(0.005)
        build.kill()
    with pytest.raises(InputError, match="no complete records"):
        esmdriver.train(namelist)
    assert esmdriver.status("train.zarr")["state"] == "killed"
    left = int(cli("prepare", "case.yaml").stderr.split(" of 32 tasks")[0].split()[-1])
    assert 0 < left < 32
    xr.testing.assert_equal(xr.open_zarr("train.zarr"), xr.open_zarr("whole.zarr"))


def test_a_build_stops_before_its_job_ends_and_goes_on():
    namelist = training_namelist() | HERE
    esmdriver.prepare(namelist, ["prepare.output=whole.zarr"])
    with pytest.raises(Stopped, match="allocation after task 1 of 32"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_JOB_END_TIME", "0")
        esmdriver.prepare(namelist)
    facts = esmdriver.status("train.zarr")
    assert (facts["state"], facts["progress"]) == ("stopped", 1 / 32)
    assert "stopped by the end of the Slurm allocation (3%)" in lines(facts)[1]

    esmdriver.prepare(namelist)
    xr.testing.assert_equal(xr.open_zarr("train.zarr"), xr.open_zarr("whole.zarr"))
    assert [leg["outcome"].split()[0] for leg in esmdriver.status("train.zarr")["legs"]] == ["stopped", "finished"]
    shutil.copytree("train.zarr", "copy.zarr")
    assert esmdriver.status("copy.zarr")["state"] == "finished"
    shutil.rmtree("copy.zarr/thetao/c/17")
    assert esmdriver.status("copy.zarr")["state"] == "incomplete"


def test_a_training_set_of_one_record_is_refused():
    model = {"type": "dlesym", "grid": "hpx8", "fields": ["sst"]}
    prepare = {"output": "one.zarr", "start": "2001-01-01", "length": "5d", "states": "climatology"}
    with pytest.raises(InputError, match="at least two frames"):
        esmdriver.prepare({"model": model, "prepare": prepare})
