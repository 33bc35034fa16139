import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import LocalCluster

import esmdriver
from esmdriver import InputError, registry
from helpers import assert_same, case, cli, command, daily_wind, dataset, days, save, stream, wait_for

WEEKLY = {"from": "2001-01-01", "to": "2001-01-30", "every": "7d"}
STARTS = ["2001-01-01", "2001-01-08", "2001-01-15", "2001-01-22", "2001-01-29"]


def hindcasts(start=WEEKLY, directory="run", length="4d", **more):
    """The wind is the day's number, so each level tells which forcing it has had."""
    source = daily_wind(np.arange(99.0)) if not Path("wind.nc").exists() else {"path": "wind.nc", "stamp": "start"}
    return case(
        {"type": "bucket"},
        source,
        directory,
        length,
        2,
        start,
        history={"out": stream("level", every="2d", time="instant")},
        **more,
    )


def require_right(campaign, count=5, leads=2):
    out = campaign["out"]
    first, lead = np.meshgrid(7 * np.arange(count), 2 * np.arange(1, leads + 1), indexing="ij")
    assert out.level.dims == ("init_time", "lead_time", "member", "cell")
    np.testing.assert_array_equal(out.init_time, np.array(STARTS[:count], "M8[ns]"))
    np.testing.assert_array_equal(out.lead_time, lead[0].astype("m8[D]"))
    np.testing.assert_array_equal(out.time, out.init_time + out.lead_time)
    np.testing.assert_array_equal(out.level[:, :, 1, 0], lead * first + lead * (lead - 1) / 2)


def test_a_campaign_from_a_script_without_a_main_guard():
    Path("script.py").write_text(
        f"import esmdriver\nprint(esmdriver.run({save(hindcasts(compute={'processes': 2}))!r}))"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=100)
    assert done.stdout.startswith("<Campaign") and not done.stderr
    require_right(esmdriver.open_run("run"))
    assert "5 finished (100%)" in cli("status", "run").stdout


def test_finished_starts_are_skipped_and_a_campaign_can_grow():
    esmdriver.run(hindcasts(STARTS[1::-1], compute={"processes": 1}))  # Listed out of order.
    require_right(esmdriver.open_run("run"), 2)
    campaign = esmdriver.run(hindcasts(compute={"processes": 1}))
    assert [len(run.provenance["legs"]) for run in campaign.runs.values()] == [1] * 5
    require_right(esmdriver.run(hindcasts(length="6d", compute={"processes": 1})), leads=3)
    for change, message in [({"start": STARTS[:2]}, "only be added"), ({"start": STARTS[0]}, "holds a campaign")]:
        with pytest.raises(InputError, match=message):
            esmdriver.run(hindcasts(length="6d", **change))
    with pytest.raises(InputError, match=r"ensemble\.seed was 0"):
        esmdriver.run(hindcasts([*STARTS, "2001-03-01"], length="6d"), ["ensemble.seed=1"])


def test_each_start_is_the_run_that_it_would_be_alone_and_the_model_is_loaded_once(monkeypatch):
    built, build = [], registry.build
    monkeypatch.setattr(
        registry, "build", lambda settings, setup: built.append(settings.type) or build(settings, setup)
    )
    edits = [{"fields": "t2m", "add": 1, "from": "2001-02-05", "until": "2001-02-20"}]
    slab = case(
        {"type": "slab", "grid": "hpx2", "step": "1mo"},
        "climatology",
        "run",
        "2mo",
        2,
        edits=edits,
        history={"out": stream("sst", every="1mo")},
    )
    campaign = esmdriver.run(slab, ["run.start=[2000-11-01, 2001-02-01, 2001-03-01]", "compute.processes=1"])
    assert built.count("slab") == 1
    esmdriver.run(slab, ["run.start=2001-02-01", "run.directory=alone"])
    assert_same("alone", "run/starts/2001-02-01")
    out = campaign["out"]
    assert out.sst.shape[:2] == (3, 2) and out.sst[..., 20].notnull().all()
    assert out.time_bnds[1].values.astype("M8[D]").astype(str).tolist() == [
        ["2001-02-01", "2001-03-01"],
        ["2001-03-01", "2001-04-01"],
    ]
    late = ["edits=[{fields: t2m, replace: climatology, from: 2020-01-10}]", "run.start=[2001-01-01, 2020-01-01]"]
    assert "2 starts" in esmdriver.check(slab, [*late, "run.directory=other"]).notes[0]
    with pytest.raises(InputError, match="meets none"):
        esmdriver.check(slab, ["run.start=[2003-01-01]", "run.directory=other"])


def test_a_start_that_fails_does_not_hold_up_the_others():
    wind = np.arange(99.0)
    dataset(days(99), ws10=np.where(wind == 16, np.nan, wind)).to_netcdf("wind.nc")
    with pytest.raises(InputError, match=r"1 of the starts .* 2001-01-15: .*missing values"):
        esmdriver.run(hindcasts(compute={"processes": 1}))
    assert list(esmdriver.status("run")["starts"].values()).count("finished") == 4
    assert esmdriver.open_run("run")["out"].level[2, 1].isnull().all()
    daily_wind(wind)
    require_right(esmdriver.run(hindcasts(compute={"processes": 1})))
    with pytest.raises(InputError, match=r"For the start 2001-06-01: .*has no ws10"):
        esmdriver.run(hindcasts([*STARTS, "2001-06-01"], "other"))
    assert not Path("other").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_or_killed_campaign_leaves_no_worker_and_continues(number, monkeypatch):
    path = save(hindcasts(compute={"processes": 2}))
    monkeypatch.setenv("TOY", "slow@0.5")
    with subprocess.Popen(command("run", path), stderr=subprocess.PIPE, text=True) as leader:
        wait_for(lambda: len(list(Path("run").glob("starts/*/restart/*/manifest.json"))) > 0)
        workers = psutil.Process(leader.pid).children()
        leader.send_signal(number)
        assert leader.wait(60) == (75 if number == signal.SIGTERM else -9) and workers
    wait_for(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers))
    monkeypatch.delenv("TOY")
    require_right(esmdriver.run(path, ["compute.processes=1"]))


def test_on_the_users_scheduler():
    quiet = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=1, threads_per_worker=2, **quiet) as cluster:
        require_right(esmdriver.run(hindcasts(compute={"scheduler": cluster.scheduler_address})))


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (WEEKLY | {"to": "2000-01-01"}, "holds no date"),
        (WEEKLY | {"to": "9000-01-01", "every": "1h"}, "the limit is"),
        (["2001-01-01", "2001-1-1"], "listed twice"),
        (["2001-02-30"], r"run\.start\.0: 2001-02-30 does not exist"),
        ({"from": "2001-01-01", "until": "2001-02-01"}, "unknown key 'until'"),
    ],
)
def test_wrong_starts(start, message):
    with pytest.raises(InputError, match=message):
        esmdriver.check(hindcasts(start))
