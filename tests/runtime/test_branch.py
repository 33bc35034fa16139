import shutil
from pathlib import Path

import numpy as np
import pytest

import esmdriver
from esmdriver import InputError, files
from helpers import assert_same, case, cli, dataset, days, save, stream

HISTORY = {
    "frames": stream("sst", "ws10", every="3d"),
    "monthly": {"variables": ["sst"], "indices": ["nino34"], "every": "1mo"},
}


def control(ocean=None, **more):
    ocean = ocean or {"type": "slab", "grid": "hpx2", "step": "8d"}
    namelist = case(ocean, "climatology", "control", "80d", 3, history=HISTORY, restart={"every": "16d", "keep": 9})
    return save(namelist | more, "control.yaml")


def twin(at, directory="twin", branch=True, **more):
    run = {"directory": directory, "branch": {"from": "control", "at": at} if branch else None}
    edits = [{"fields": "ws10", "scale": 0.5, "from": at}]
    return save({"extends": "control.yaml", "run": run, "edits": edits} | more, f"{directory}.yaml")


def contents(directory):
    return {
        path: (files.checksum(path), path.stat().st_mtime_ns) for path in Path(directory).rglob("*") if path.is_file()
    }


@pytest.mark.parametrize(
    ("at", "keep", "restart"),
    [
        ("2001-02-13T12:00", 9, "2001-02-02"),
        ("2001-02-18", 9, "2001-02-18"),
        ("2001-02-13", 1, "2001-01-01"),
        ("2001-01-01", 9, "2001-01-01"),
    ],
)
def test_a_branch_is_the_twin_from_the_start_and_leaves_the_control_alone(at, keep, restart):
    first = esmdriver.run(control(), [f"restart.keep={keep}"])
    before = contents("control")
    branch = esmdriver.run(twin(at))
    assert f"restart of {restart}." in Path("twin/run.log").read_text() and contents("control") == before
    esmdriver.run(twin(at, "whole", branch=False))
    assert_same("twin", "whole")
    differs = (branch["frames"].sst != first["frames"].sst).where(first["frames"].sst.notnull(), False)
    assert differs[-1].any() and not differs.sel(time=slice(np.datetime64(at) - np.timedelta64(10, "D"))).any()


def test_a_branch_of_an_emulator_on_two_processes_outlives_its_control():
    ocean = {"type": "dlesym", "weights": "builtin:dlesym-demo"}
    esmdriver.run(control(ocean, ensemble={"members": 30}), ["run.length=24d"])  # Enough members for shards.
    esmdriver.run(twin("2001-01-20"), ["run.length=24d", "compute.processes=2"])
    shutil.rmtree("control")
    esmdriver.run("twin.yaml", ["run.length=32d"])
    esmdriver.run(twin("2001-01-20", "whole", branch=False), ["run.length=32d"])
    assert_same("twin", "whole")


def test_a_branch_with_new_output_or_a_damaged_restart_goes_further_back():
    esmdriver.run(control())
    next(Path("control/restart/2001-02-02T000000").glob("*.safetensors")).write_bytes(b"")
    esmdriver.run(twin("2001-02-10"), ["run.start="])
    assert "restart of 2001-01-17." in Path("twin/run.log").read_text()
    more = {"history": {"ice": stream("sic", every="10d")}}
    esmdriver.run(twin("2001-02-10", "more", **more))
    esmdriver.run(twin("2001-02-10", "whole", branch=False, **more))
    assert_same("more", "whole")


def test_a_branch_of_a_run_without_forcing_leaves_at_its_date_too():
    esmdriver.run(
        control(
            components={
                "air": {"type": "ebm", "grid": "15deg"},
                "ocean": {"type": "slab", "grid": "hpx2", "step": "5d"},
            }
        )
    )
    for name, branch in (("twin", True), ("whole", False)):
        esmdriver.run(twin("2001-01-25", name, branch, edits=[]), ["run.length=30d"])
    assert_same("twin", "whole")
    assert "restart of 2001-01-21." in Path("twin/run.log").read_text()


def test_a_changed_initial_state_or_forcing_is_noticed():
    dataset(days(90, "2000-12-31"), ws10=[5] * 90).to_netcdf("wind.nc")
    state = {"type": "climatology", "path": "builtin:slab-state"}
    dataset(days(1), sst=[290]).to_netcdf("sst.nc")
    ocean = {"type": "slab", "grid": "hpx2", "step": "8d", "initial": [{"path": "sst.nc"}, state]}
    esmdriver.run(control(components={"ocean": ocean, "air": {"path": "wind.nc", "fallback": "climatology"}}))
    dataset(days(1), sst=[291]).to_netcdf("sst.nc")
    with pytest.raises(InputError, match=r"initial ocean.sst of .*control has changed"):
        esmdriver.run(twin("2001-02-10", history={"ice": stream("sic")}))
    dataset(days(90, "2000-12-31"), ws10=[6] * 90).to_netcdf("wind.nc")
    with pytest.raises(InputError, match="has changed since"):
        esmdriver.run(twin("2001-02-10", "other"))


def test_what_a_branch_may_not_do():
    path = control(edits=[{"fields": "t2m", "add": 1}])
    assert "Run the control first" in cli("run", twin("2001-02-10"), code=2).stderr
    esmdriver.run(path)
    warm, wind = {"fields": "t2m", "add": 1}, {"fields": "ws10", "add": 1}
    for change, message in [
        ({}, "repeat the control's edits"),
        ({"edits": [warm, wind | {"from": "2001-02-09"}]}, r"edits\.1 begins before"),
        ({"edits": [warm, wind]}, "Let it begin at 2001-02-10"),
        ({"edits": [warm, {"fields": "sst", "add": 1, "target": "initial"}]}, "Leave 'branch' out"),
        ({"edits": [warm], "ensemble": {"seed": 1}}, "ensemble.seed is 0 in the control"),
        ({"edits": [warm], "components": {"ocean": {"weather": 2}}}, "components.ocean.weather"),
    ]:
        with pytest.raises(InputError, match=message):
            esmdriver.run(twin("2001-02-10", **change))
    with pytest.raises(InputError, match="control stops at"):
        esmdriver.run(twin("2001-05-01"), ["run.length=1y"])
    assert not Path("twin").exists()
    assert esmdriver.run(twin("2001-02-10", edits=[warm, wind | {"from": "2001-02-10"}])).finished
