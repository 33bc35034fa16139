"""Exactness, and what happens when runs are stopped, killed, damaged or misused."""

import json
import os
import pickle
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError, RunError, Stopped
from esmdriver.history.store import Store
from helpers import assert_same, case, cli, command, daily_wind, save, stream

DEMO = {"type": "dlesym", "weights": "builtin:dlesym-demo"}
HISTORY = {
    "monthly": stream("sst", "sic", "ws10", every="1mo", statistics=["mean", "std", "q10"]),
    "extremes": stream("sst", every="10d", time="max", grid="10deg"),
    "indices": {"every": "5d", "time": "instant", "indices": ["global_sst", "ice_extent_north"]},
}


def bucket(**more):
    history = {
        "out": stream("level", "ws10", every="5d", statistics=["mean", "std"]),
        "at": stream("level", time="instant"),
    }
    wind = {"path": "wind.nc", "stamp": "start"} if Path("wind.nc").exists() else daily_wind(np.arange(60) % 7)
    return case(
        {"type": "bucket", "noise": 0.1},
        wind,
        **{"members": 3, "length": "30d", "history": history, "restart": {"every": "4d"}} | more,
    )


def restarts(directory="run"):
    return sorted(path.parent.name[:10] for path in Path(directory).glob("restart/*/manifest.json"))


@pytest.mark.parametrize("ocean", [{"type": "slab", "grid": "hpx4"}, DEMO], ids=["slab", "dlesym"])
def test_legs_that_end_in_mid_month_and_mid_step_equal_one_run(ocean):
    esmdriver.run(case(ocean, "climatology", "whole", "70d", 7, history=HISTORY))
    for length in ("3d", "5d", "31d", "45d", "70d"):
        esmdriver.run(case(ocean, "climatology", "run", length, 7, history=HISTORY))
    assert_same("whole", "run")


@pytest.mark.parametrize("ocean", [{"type": "slab", "grid": "hpx4"}, DEMO], ids=["slab", "dlesym"])
def test_a_member_depends_on_neither_the_ensembles_size_nor_the_cores(ocean):
    history = {"out": stream("sst", "sic", every="8d", indices=["global_sst"])}
    large = esmdriver.run(case(ocean, "climatology", "large", "24d", 13, history=history))["out"]
    one_core = (
        (lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])) if hasattr(os, "sched_setaffinity") else None
    )
    cli("run", save(case(ocean, "climatology", "small", "24d", 3, history=history)), preexec_fn=one_core)
    xr.testing.assert_equal(esmdriver.open_run("small")["out"], large.isel(member=slice(3)))
    assert (large.global_sst[-1].values[1:] != large.global_sst[-1].values[0]).any()


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 75), ("SIGUSR1", 75), ("SIGINT", 75), ("SIGKILL", -9)])
def test_a_signal_in_mid_step_and_then_the_same_command(name, code):
    esmdriver.run(bucket(directory="whole"))
    cli("run", save(bucket()), code=code, env={"TOY": f"{name}@13"})
    if code == 75:
        assert restarts()[-1] == "2001-01-15"
        assert esmdriver.open_run("run")["out"].sizes["time"] == 2 and not esmdriver.open_run("run").finished
        assert xr.open_zarr("run/history/out.zarr").level[2:].isnull().all()
    cli("run", "case.yaml")
    assert_same("whole", "run")
    assert restarts() == ["2001-01-01", "2001-01-29", "2001-01-31"]


def test_the_wall_time(monkeypatch):
    monkeypatch.setenv("TOY", "slow@0.1")
    with pytest.raises(Stopped, match="wall time"):
        esmdriver.run(bucket(compute={"walltime": "2s"}))
    monkeypatch.delenv("TOY")
    esmdriver.run(bucket())
    esmdriver.run(bucket(directory="whole"))
    assert_same("whole", "run")


def test_a_non_finite_state_is_named_and_leaves_the_last_good_restart():
    done = cli("run", save(bucket()), code=1, env={"TOY": "nan@10"})
    assert "level of ocean is not finite in member 1 at 2001-01-12" in done.stderr
    assert "last good restart is of 2001-01-09" in done.stderr and restarts()[-1] == "2001-01-09"
    assert np.isfinite(esmdriver.open_run("run")["at"].level).all()


def test_missing_values_in_later_forcing_stop_the_run_with_a_restart():
    daily_wind(np.where(np.arange(60) == 17, np.nan, 1))
    with pytest.raises(InputError, match="missing values in ws10 at 2001-01-18"):
        esmdriver.run(bucket())
    assert restarts()[-1] == "2001-01-18"


def test_a_failed_write_is_clear_and_the_run_can_go_on(monkeypatch):
    write = Store.write

    def failing(self, name, record, *rest):
        if (name, record) == ("ws10", 3):
            raise OSError(28, "No space left on device")
        write(self, name, record, *rest)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(Store, "write", failing)
        esmdriver.run(bucket())
    assert restarts()[-1] <= "2001-01-17"
    esmdriver.run(bucket())
    esmdriver.run(bucket(directory="whole"))
    assert_same("whole", "run")


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


@pytest.mark.parametrize("damage", ["truncate", "flip", "pickle", "manifest"])
def test_a_damaged_restart_gives_way_to_the_one_before(damage):
    esmdriver.run(bucket(length="13d"))
    path = next(
        Path("run/restart/2001-01-14T000000").glob("manifest.json" if damage == "manifest" else "*.safetensors")
    )
    content = path.read_bytes()
    spoilt = {"truncate": content[:-7], "flip": content[:-1] + b"\x07", "pickle": pickle.dumps(Bomb())}
    path.write_bytes(spoilt.get(damage, content.replace(b'"ocean": 13', b'"ocean": 12')))
    esmdriver.run(bucket())
    esmdriver.run(bucket(directory="whole"))
    assert_same("whole", "run")
    assert "is damaged" in Path("run/run.log").read_text() and not Path("marker").exists()


def contents(directory="run"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != "run.log"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ensemble.seed=1", "ensemble.seed was 0 and is now 1"),
        ("history.out.variables=[level]", "history.out.variables"),
        ("components.ocean.noise=0.2", "components.ocean.noise"),
        ("run.length=5d", "not shortened"),
    ],
)
def test_another_namelist_is_refused_and_changes_nothing(override, message):
    esmdriver.run(bucket(length="8d"))
    before = contents()
    with pytest.raises(InputError, match=message):
        esmdriver.run(bucket(), [override])
    esmdriver.run(bucket(length="8d"))
    esmdriver.run("run/namelist.yaml")
    assert contents() == before


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not():
    save(bucket())
    with subprocess.Popen(
        command("run", "case.yaml"), env=os.environ | {"TOY": "slow@30"}, stderr=subprocess.PIPE
    ) as first:
        first.stderr.readline()
        with pytest.raises(InputError, match="Another process is running"):
            esmdriver.run("case.yaml")
        first.send_signal(signal.SIGKILL)
    assert esmdriver.run("case.yaml").finished


def test_a_directory_of_other_things_is_not_overwritten():
    Path("run/history").mkdir(parents=True)
    with pytest.raises(InputError, match="no run of ours"):
        esmdriver.run(bucket())


def test_a_leg_on_other_software_goes_on_and_says_so():
    esmdriver.run(bucket(length="8d"))
    provenance = json.loads(Path("run/provenance.json").read_text())
    provenance["legs"][0]["platform"]["torch"] = "2.0"
    Path("run/provenance.json").write_text(json.dumps(provenance))
    assert len(esmdriver.run(bucket()).provenance["legs"]) == 2
    assert "torch 2.0 to" in Path("run/run.log").read_text()


def test_a_restart_in_several_files(monkeypatch):
    monkeypatch.setattr("esmdriver.rundir.restart_writer.FILE_BYTES", 700)
    esmdriver.run(bucket(length="13d", members=7))
    assert 2 < len(list(Path("run/restart/2001-01-14T000000").glob("*.safetensors"))) <= 7
    esmdriver.run(bucket(members=7))
    esmdriver.run(bucket(directory="whole", members=7))
    assert_same("whole", "run")
