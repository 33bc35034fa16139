"""Runs on several processes, and what they survive."""

import json
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import xarray as xr

import esmdriver
from coupler.test_models import tanks
from esmdriver import InputError, RunError
from esmdriver.clock import Calendar
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.rundir import lock
from esmdriver.step import Step
from helpers import ROOT, assert_same, case, cli, command, daily_wind, save, stream, wait_for
from runtime.test_restart import DEMO, bucket, restarts

CPU = "compute.device=cpu"


def on(processes):
    return [f"compute.processes={processes}", CPU]


def gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_fifty_members_killed_on_two_continued_on_three_and_extended_on_one():
    history = {
        "monthly": stream("sst", "sic", "ws10", every="1mo", statistics=["mean", "std", "q10"]),
        "indices": {"every": "1mo", "indices": ["global_sst", "ice_extent_north"]},
    }
    namelist = case(DEMO, "climatology", length="100d", members=50, history=history, restart={"every": "16d"})
    esmdriver.run(namelist, ["run.directory=whole", "run.length=130d", CPU])
    with subprocess.Popen(command("run", save(namelist | {"compute": {"processes": 2, "device": "cpu"}}))) as first:
        wait_for(Path("run/restart/2001-01-17T000000/manifest.json").exists)
        workers = psutil.Process(first.pid).children()
        first.kill()
    wait_for(lambda: all(map(gone, workers)), 10)
    assert len(workers) == 1 and esmdriver.status("run")["state"] == "killed"
    esmdriver.run(namelist, on(3))
    esmdriver.run(namelist, ["run.length=130d", CPU])
    assert_same("whole", "run")
    assert [leg["processes"] for leg in esmdriver.status("run")["legs"]] == [2, 3, 1]


def test_coupled_members_and_models_on_uneven_shares():
    namelist = tanks("2d", "5d", length="23d", members=5, restart={"every": "3d"})
    namelist["components"]["birds"] = {"type": "flock", "noise": 0.1}
    namelist["history"]["birds"] = stream("place", every="4d", component="birds", statistics=["std"])
    esmdriver.run(namelist, ["run.directory=whole", "components.atmosphere.noise=0.1", CPU])
    esmdriver.run(namelist, ["components.atmosphere.noise=0.1", *on(3)])
    assert_same("whole", "run")


def test_a_failure_in_any_process_is_everyones(monkeypatch):
    monkeypatch.setenv("TOY", "nan@10")
    with pytest.raises(RunError, match="member 1 at 2001-01-12"):
        esmdriver.run(bucket(members=2), on(2))
    assert "member 1" in esmdriver.status("run")["outcome"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 75), (signal.SIGKILL, 1)])
def test_a_signal_to_one_worker(number, code):
    esmdriver.run(bucket(directory="whole"), [CPU])
    slow = os.environ | {"TOY": "slow@0.2"}
    with subprocess.Popen(
        command("run", save(bucket(compute={"processes": 2, "device": "cpu"}))),
        env=slow,
        stderr=subprocess.PIPE,
        text=True,
    ) as leader:
        wait_for(lambda: len(restarts()) > 1)
        assert esmdriver.status("run")["state"] == "running"
        assert xr.open_zarr("run/history/at.zarr").level[:4].notnull().all()  # A reader can look on.
        psutil.Process(leader.pid).children()[0].send_signal(number)
        message = leader.communicate(timeout=20)[1]
    assert leader.returncode == code and ("Stopped by SIGUSR1" if code == 75 else "killed by signal 9") in message
    assert "Traceback" not in message
    esmdriver.run(bucket(), [CPU])
    assert_same("whole", "run")


@pytest.mark.slow
def test_torchrun_which_sigusr1_kills():
    esmdriver.run(bucket(directory="whole"), [CPU])
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    with subprocess.Popen(
        [*launch, "-m", "esmdriver", "run", save(bucket(compute={"device": "cpu"}))],
        env=os.environ | {"TOY": "slow@0.2"},
    ) as agent:
        wait_for(lambda: len(restarts()) > 1)
        workers = psutil.Process(agent.pid).children()
        agent.send_signal(signal.SIGUSR1)
    wait_for(lambda: all(map(gone, workers)), 20)
    facts = json.loads(cli("status", "run", "--json").stdout)
    assert (facts["state"], facts["legs"][0]["processes"]) == ("stopped", 2) and 0 < facts["progress"] < 1
    esmdriver.run(bucket(), [CPU])
    assert_same("whole", "run")
    assert "Reached 2001-01-31 (100%). Leg 2: finished" in cli("status", "run").stdout


@pytest.mark.slow
def test_a_few_random_kills():
    done = subprocess.run(
        [sys.executable, ROOT / "run/kill_campaign.py", "8"], capture_output=True, text=True, timeout=400
    )
    assert "every run equals the unbroken one" in done.stdout, done.stderr


def test_a_lease_from_another_node_blocks_only_while_it_is_renewed(monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY", 1.0)
    namelist, over = bucket(length="2d"), threading.Event()
    Path("run").mkdir()

    def renew():
        Path("lease").write_text(
            json.dumps({"host": f"not-{platform.node()}", "pid": 1, "token": "", "renewed": time.time()})
        )
        Path("lease").replace("run/.lease")

    def live():
        while not over.wait(0.1):
            renew()

    renew()
    (holder := threading.Thread(target=live)).start()
    try:
        with pytest.raises(InputError, match=r"running in .*, on not-"):
            esmdriver.run(namelist)
    finally:
        over.set()
        holder.join()
    assert esmdriver.run(namelist).finished and not Path("run/.lease").exists()


def test_changed_forcing_is_noticed():
    namelist = bucket(length="10d")
    esmdriver.run(namelist)
    original = xr.load_dataset("wind.nc").ws10[:, 0, 0].values
    daily_wind(original + 1)
    with pytest.raises(InputError, match="has changed since the run read it"):
        esmdriver.run(namelist, ["run.length=20d"])
    daily_wind([*original, 1, 2])  # A longer download.
    esmdriver.run(namelist, ["run.length=20d"])
    assert esmdriver.status("run")["changed_inputs"] == [os.path.abspath("wind.nc")]


def test_a_disk_that_really_fills():
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "disk"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    try:
        namelist = case(
            {"type": "slab", "grid": "hpx8"},
            "climatology",
            "disk/run",
            "60d",
            5,
            history={"out": stream("sst", "thetao")},
            restart={"every": "3d"},
        )
        assert "No space left" in cli("run", save(namelist), code=1).stderr
        subprocess.run(["mount", "-o", "remount,size=50m", "disk"], check=True)
        esmdriver.run(namelist)
        esmdriver.run(namelist, ["run.directory=whole"])
        assert_same("whole", "disk/run")
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True)


def test_verify_passes_a_sound_case_and_finds_hidden_state():
    assert cli("verify", save(bucket(compute={"device": "cpu"}))).stdout.count("PASS") == 2 and not Path("run").exists()
    done = cli("verify", "case.yaml", "--set", "ensemble.members=1", env={"TOY": "remember@0"}, code=1)
    assert "FAIL" in done.stdout and "level in the stream out at 2001-01-04, member 0" in done.stdout


@pytest.mark.parametrize(("processes", "busiest"), [(1, 50), (2, 25), (4, 13), (8, 7)])
def test_members_that_may_be_joined_spread_evenly_and_fill_no_spare_slot(processes, busiest):
    seen = []
    for rank in range(processes):
        ensemble, batches = Ensemble(50, 1, Communicator(rank, processes)), []
        step = Step(Calendar(), 0, 1, frozenset(), ensemble, 1, torch.device("cpu"), (0,))
        numbers = {"number": torch.tensor(ensemble.members)}
        joined = step.map(lambda x, batches=batches: batches.append(len(x["number"])) or x, numbers, any_size_up_to=10)
        assert sum(batches) == len(ensemble.members) <= busiest and min(batches) + 1 >= max(batches) <= 10
        seen += joined["number"].tolist()
    assert seen == list(range(50))


def test_only_a_lost_connection_is_called_a_lost_process(monkeypatch):
    def fail(*given, **options):
        raise RuntimeError("NCCL error: unhandled cuda error\nout of memory")

    monkeypatch.setattr(torch.distributed, "all_reduce", fail)
    communicator = Communicator(0, 2)
    with pytest.raises(RunError, match="processes failed: NCCL error: unhandled cuda error out of memory"):
        communicator.all_reduce(torch.ones(1))
