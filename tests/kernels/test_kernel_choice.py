"""`compute.kernels` on a CPU. `test_stand_in.py` has the same on a card."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import esmdriver
from emulators import random_ocean, slab_data, training
from esmdriver import InputError, RunError
from esmkernels import selftest
from helpers import assert_same, case, cli, save
from runtime.test_restart import DEMO, HISTORY


def demo(directory, length="16d", **more):
    return case(DEMO, "climatology", directory, length, 3, history=HISTORY, **more)


@pytest.fixture
def broken_convolution(monkeypatch):
    def fail(*given):
        raise TypeError("Failed in nopython mode\nNo implementation of this function")

    monkeypatch.setattr("esmkernels.cpu.conv.conv3x3", fail)
    selftest.require_operation.cache_clear()


def test_the_references_agree_with_the_kernels_and_are_exact():
    plain = {"kernels": "reference"}
    tuned, reference = esmdriver.run(demo("tuned")), esmdriver.run(demo("whole", compute=plain))
    for name in ("sst", "sst_std", "sst_q10", "ws10"):
        np.testing.assert_allclose(reference["monthly"][name], tuned["monthly"][name], rtol=0, atol=3e-4)
    esmdriver.run(demo("legs", "5d", compute=plain))
    cli("run", save(demo("legs", compute=plain | {"processes": 2})))
    assert_same("whole", "legs")
    with pytest.raises(InputError, match=r"compute\.kernels was"):
        esmdriver.run(demo("legs"))


def test_the_references_need_no_kernel_and_a_run_nothing_that_the_kit_leaves_out():
    oceans = [DEMO, random_ocean("oceanflow"), random_ocean("phyoceancast")]
    history = {"out": {"variables": ["sst", "ws10"], "every": "2d", "grid": "30deg"}}
    namelists = [
        case(ocean, "climatology", f"run{k}", "8d", 2, history=history, compute={"kernels": "reference"})
        for k, ocean in enumerate(oceans)
    ]
    absent = ["numba", "triton", "distributed", "cryptography", "onnxruntime", "h5netcdf", "aiohttp", "matplotlib"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import esmdriver; [*map(esmdriver.run, {namelists})]"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert esmdriver.open_run("run2").finished


def test_a_kernel_that_does_not_compile_gives_way_for_good(broken_convolution, monkeypatch):
    esmdriver.run(demo("whole"))
    assert Path("whole/run.log").read_text().count("cpu.conv failed: No implementation of this function.") == 1
    esmdriver.run(demo("legs", "8d"))
    with pytest.raises(RunError, match=r"cpu\.conv failed.*compute\.kernels: reference"):
        esmdriver.run(demo("strict", compute={"kernels": "tuned"}))
    monkeypatch.setattr("esmkernels.cpu.conv.conv3x3", lambda *given: 1 / 0)
    esmdriver.run(demo("legs"))
    assert_same("whole", "legs")
    twin = demo("twin", run={"branch": {"from": "whole", "at": "2001-01-09"}})
    assert esmdriver.run(twin).provenance["reference_kernels"] == ["cpu.conv"]


def test_a_run_that_has_used_a_kernel_gives_it_up_only_on_another_platform(request):
    esmdriver.run(demo("run", "8d"))
    request.getfixturevalue("broken_convolution")
    with pytest.raises(RunError, match=r"cpu\.conv failed"):
        esmdriver.run(demo("run"))
    provenance = json.loads(Path("run/provenance.json").read_text())
    provenance["legs"][-1]["platform"]["numba"] = "0.1"
    Path("run/provenance.json").write_text(json.dumps(provenance))
    assert esmdriver.run(demo("run")).provenance["reference_kernels"] == ["cpu.conv"]


def test_training_with_the_references():
    namelist, losses = training("phyoceancast", slab_data("slab"), [{"epochs": 1}]), []
    for kernels in ("tuned", "reference"):
        path = esmdriver.train(
            namelist, [f"train.directory={kernels}", f"compute.kernels={kernels}", "train.samples=4"]
        )
        losses.append(json.loads(path.with_name("losses.json").read_text())[-1]["validate"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_score_takes_the_choice_too(monkeypatch):
    truth = esmdriver.run(demo("run", "2mo")).location("monthly")
    given = "run", {"path": truth, "member": 0}
    tuned = esmdriver.score(*given, stream="monthly")
    monkeypatch.setattr("esmkernels.cpu.statistics.reduce", lambda *given: 1 / 0)
    for kernels in ("auto", "reference"):
        scores = esmdriver.score(*given, stream="monthly", compute={"kernels": kernels})
        np.testing.assert_allclose(scores.crps, tuned.crps, rtol=1e-4, atol=1e-7)
    with pytest.raises(RunError, match=r"cpu\.statistics failed"):
        esmdriver.score(*given, stream="monthly", compute={"kernels": "tuned"})
