"""The GPU path on the stand-in card, and what only a stand-in can show: planted faults, broken kernels and stalls."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import esmdriver
from gpu.test_on_card import HISTORY, OCEANS
from helpers import ROOT, assert_same, case, cli, save, stream
from stand_in import StandIn

pytest.importorskip("triton")

SMALL = {"type": "dlesym", "weights": "random", "grid": "hpx4", "widths": [8, 8], "blocks": 1}
SMALL |= {"fields": ["sst"], "forcing": ["ws10"]}


def stand_in(name="card", **settings):
    return StandIn(Path(f"{name}.log"), **settings)


def python(card, *words):
    return subprocess.run([sys.executable, *words], env=os.environ | card.environment, capture_output=True, text=True)


def small_case(directory, members=3, **compute):
    history = {"out": stream("sst", every="8d", statistics=["mean", "std"])}
    return save(case(SMALL, "climatology", directory, "16d", members, history=history, compute=compute))


def test_it_finds_planted_faults():
    done = python(stand_in(cards=2), ROOT / "tests/planted_faults.py")
    found = json.loads(done.stdout)
    assert done.returncode == 1 and found.pop("nothing_wrong") == ""
    expected = {
        "mixed_devices": "add mixes devices",
        "mixed_devices_on_a_thread": "add mixes devices",
        "a_card_index_into_the_host": "mixes devices",
        "numpy_of_a_card_tensor": "numpy is given",
        "a_host_tensor_for_a_kernel": "not on the current card",
        "a_number_read_in_a_capture": "waits for the card inside a capture",
        "an_upload_in_a_capture": "inside a capture",
        "a_list_as_an_index_in_a_capture": "waits for the card inside a capture",
        "a_graph_collected_in_a_capture": "an old graph is freed inside a capture",
        "a_replay_of_freed_memory": "has been freed",
        "a_frame_that_history_holds_over_a_replay": "a later replay has overwritten",
        "a_restart_that_copies_after_the_next_replay": "another stream writes, with no wait",
        "a_restart_that_may_still_be_copying_at_the_next_replay": "a replay overwrites a tensor that another stream",
        "another_stream_with_no_wait": "another stream writes, with no wait",
        "a_download_read_too_soon": "a copy is still writing",
        "a_copy_on_the_stream_that_is_being_captured": "another thread's capture",
        "nccl_with_a_host_tensor": "NCCL is given a tensor on the wrong device",
        "a_thread_that_never_set_its_device": "uses the cards [0, 1]",
    }
    assert list(found) == list(expected)
    for name, words in expected.items():
        assert words in found[name], name


LAT_LON = "oceanflow or phyoceancast"


@pytest.mark.parametrize(
    ("files", "selection", "seen"),
    [
        pytest.param(["gpu/test_on_card"], "headline", "capture", marks=pytest.mark.slow),
        (["gpu/test_on_card"], "two_processes or demo", "nccl"),
        (["gpu/test_on_card"], f"not (headline or two_processes or demo or {LAT_LON})", "replay"),
        pytest.param(["gpu/test_on_card"], LAT_LON, "replay", marks=pytest.mark.slow),
        pytest.param(
            ["components/test_exported", "components/test_ace"],
            "torch_modules_own or couples_both_ways or an_ocean_agrees or stochastic",
            "kernel",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["headline", "commands", "components", "lat-lon emulators", "models from elsewhere"],
)
def test_the_gpu_path(files, selection, seen):
    card, paths = stand_in(cards=2), [ROOT / f"tests/{name}.py" for name in files]
    done = python(card, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=inner", *paths, "-k", selection)
    assert card.events("fault") == []
    assert done.returncode == 0 and " skipped" not in done.stdout, done.stdout[-6000:]
    assert card.events(seen)


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [
        ("dlesym", {"_pair", "_linear"}),
        pytest.param("oceanflow", {"_gated_mix", "_reduce"}, marks=pytest.mark.slow),
        pytest.param("phyoceancast", {"_attend", "_axial"}, marks=pytest.mark.slow),
    ],
)
def test_shipped_weights_in_the_real_kernels(kind, kernels):
    """Errors are in units of a step's usual change. Temperatures in float32 alone round by about 0.001 of that."""
    bounds = {"float32": 0.003, "tf32": 0.015, "float16": 0.015, "bfloat16": 0.1}
    card = stand_in(interpret=True)
    done = python(card, ROOT / "tests/shipped_weights.py", kind, *bounds)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    assert all(errors[name] < bound for name, bound in bounds.items()), errors
    assert errors["float32"] < min(errors["tf32"], errors["float16"]) < errors["bfloat16"]
    assert {"_multiply", "_norm", "_philox", *kernels} <= set(card.events("kernel"))


@pytest.mark.slow
def test_a_broken_kernel_gives_way_in_every_process_and_for_good():
    broken = stand_in("broken", cards=2, broken="conv:wrong:1")
    said = cli("run", small_case("legs", processes=2), "--set", "run.length=8d", env=broken.environment).stderr
    (line,) = [line for line in Path("legs/run.log").read_text().splitlines() if "gpu.conv failed" in line]
    assert "self-test" in line and "gpu.conv failed" in said
    mended = stand_in("mended")
    cli("run", small_case("legs"), env=mended.environment)
    assert "with the tuned kernels but for gpu.conv" in cli("status", "legs").stdout
    assert "_pair" in mended.events("kernel")
    said = cli("run", small_case("whole"), env=stand_in(broken="conv:compile").environment).stderr
    assert "gpu.conv failed: PassManager::run failed." in said
    assert_same("whole", "legs")
    assert "compute.kernels was" in cli("run", small_case("legs", kernels="reference"), code=2).stderr


@pytest.mark.slow
def test_a_broken_kernel_is_an_error_where_it_may_not_give_way():
    broken = stand_in(broken="statistics:wrong").environment
    said = cli("run", small_case("strict", kernels="tuned"), code=1, env=broken).stderr
    assert "gpu.statistics failed" in cli("check", small_case("strict", kernels="tuned"), code=1, env=broken).stderr
    assert "gpu.statistics failed" in said and "compute.kernels: reference" in said and not Path("strict").exists()
    cli("run", small_case("begun"), "--set", "run.length=8d", env=stand_in().environment)
    assert "gpu.statistics failed" in cli("run", small_case("begun"), code=1, env=broken).stderr


@pytest.mark.slow
def test_a_campaign_on_two_cards_keeps_its_precision_and_tells_of_a_faulty_card():
    namelist, starts = small_case("run", 1), [f"2001-0{month}-01" for month in range(1, 7)]
    faulty, many = stand_in(cards=2, broken="conv:wrong:0").environment, f"run.start={starts}"
    assert "starts do without kernels that failed" in cli("run", namelist, "--set", many, env=faulty).stderr
    assert "ocean in float16, with the tuned kernels but for gpu.conv" in cli("status", "run").stdout
    esmdriver.run(namelist, ["run.directory=begun", f"run.start={starts[:1]}"])
    on_one = "--set", "run.directory=begun", "--set", "compute.device=cuda:1", "--set", "compute.processes=2"
    cli("run", namelist, "--set", many, *on_one, env=stand_in(cards=2).environment)
    assert esmdriver.status("begun")["precision"] == {"ocean": ["float32"]}
    esmdriver.run("run/starts/2001-01-01/namelist.yaml", ["run.length=24d"])
    assert esmdriver.status("run/starts/2001-01-01")["precision"] == {"ocean": ["float16", "float32"]}


def test_members_go_alone_on_a_card_where_their_batch_matters():
    said = cli("run", small_case("run"), env=stand_in(broken="linear:batch").environment).stderr
    assert "gpu.batching" in said and esmdriver.status("run")["reference_kernels"] == ["gpu.batching"]


def test_onnx_runtime_may_not_leave_the_card_in_silence():
    from components.test_exported import card, export

    export(lambda state: state + 1, {"state": (1, 6, 12)})
    namelist = save(case(card("climatology")))
    said = cli("run", namelist, code=2, env=stand_in(broken="onnx:missing").environment).stderr
    assert "onnxruntime-gpu" in said and "compute.device: cpu" in said


STALLS = """
import json, sys, esmdriver
from stand_in.card import log
for number, namelist in enumerate(json.loads(sys.argv[1])):
    for name, length in {"fills-the-caches": "8d", "short": "8d", "long": "32d"}.items():
        log("stall", "/")
        esmdriver.run(namelist, [f"run.directory={name}{number}", f"run.length={length}"])
"""


@pytest.mark.slow
def test_the_host_never_drains_the_cards_queue_in_a_step():
    anomaly = {"warmth": {"field": "sst", "anomaly": "climatology"}}
    history = HISTORY | {"box": {"variables": ["warmth"], "every": "8d", "region": "nino34"}}
    parts = [(ocean, "climatology") for ocean in OCEANS.values()] + [(OCEANS["slab"], {"type": "ebm", "grid": "10deg"})]
    card = stand_in()
    namelists = [case(*pair, members=2, history=history, diagnostics=anomaly) for pair in parts]
    done = python(card, "-c", STALLS, json.dumps(namelists))
    assert done.returncode == 0, done.stderr
    runs = [Counter(part.split("\n")) for part in "\n".join([*card.events("stall"), ""]).split("/\n")[1:]]
    assert len(runs) == 3 * len(parts)
    for short, long in zip(runs[1::3], runs[2::3]):
        assert short.total() > 1 and long == short
