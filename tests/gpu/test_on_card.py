"""The GPU path from end to end. `run/gpu-check` runs these on a card, and `test_stand_in.py` on the stand-in."""

import gc
import json
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import esmdriver
from emulators import slab_data, training
from esmdriver import InputError, RunError, registry, weights
from esmdriver.commands.init import example_path
from helpers import ROOT, assert_same, case, cli, dataset, days, save, stream

sys.path.append(str(ROOT / "run"))

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no card")

OCEANS = {
    "slab": {"type": "slab", "grid": "hpx8", "step": "4d"},
    "dynamic": {"type": "dynamic", "grid": "hpx8", "step": "4d"},
    **{kind: {"type": kind, "weights": f"builtin:{kind}-demo"} for kind in ("dlesym", "oceanflow", "phyoceancast")},
}
HISTORY = {
    "members": stream("sst", "sic", every="8d"),
    "statistics": {"variables": ["sst", "t2m"], "every": "12d", "statistics": ["mean", "std", "q10"], "grid": "10deg"},
    "indices": {"indices": ["global_sst", "ice_extent_north"], "every": "8d"},
}


def run(directory, ocean, members=3, length="16d", atmosphere="climatology", overrides=(), **compute):
    namelist = case(ocean, atmosphere, directory, length, members, history=HISTORY, compute=compute)
    return esmdriver.run(namelist, overrides)


def precision_of(result):
    return result.provenance["numerics"]["ocean"]["precision"]


def require_near(result, expected, share):
    """The RMS difference of the members' SST must be below this share of their spread."""
    got, expected = result["members"].sst.values, expected["members"].sst.values
    assert (np.isnan(got) == np.isnan(expected)).all()
    spread = np.sqrt(np.nanmean((expected - expected.mean(1, keepdims=True)) ** 2))
    assert np.sqrt(np.nanmean((got - expected) ** 2)) < share * spread


def test_the_demo():
    short = "--set", "run.stop=1988-02-01"
    said = cli("demo", "card", *short).stderr
    assert "50 members" in said and "on cuda" in said and "in float16" in said and "failed" not in said
    assert Path("card/report.html").stat().st_size > 50_000
    on_cpu = esmdriver.run(example_path("demo"), ["run.directory=cpu", short[1], "compute.device=cpu"])
    for name in ("sst_mean", "sst_std", "sst_q90"):  # Another seed would differ by 0.05 K.
        np.testing.assert_allclose(esmdriver.open_run("card")["monthly"][name], on_cpu["monthly"][name], atol=5e-3)


@pytest.mark.parametrize("kind", OCEANS)
def test_each_ocean_agrees_with_the_cpu_and_is_exact_across_a_restart(kind):
    whole = run("whole", OCEANS[kind])
    assert precision_of(whole) == ("float32" if kind in ("slab", "dynamic") else "float16")
    assert whole.provenance["reference_kernels"] == []
    require_near(whole, run("cpu", OCEANS[kind], device="cpu"), 0.02)
    run("legs", OCEANS[kind], length="5d")
    run("legs", OCEANS[kind])
    assert_same("whole", "legs")


@pytest.mark.parametrize("kind", ["slab", "dlesym"])
def test_edits_of_the_state_and_sensitivities_agree_with_the_cpu(kind):
    pacemaker = {"target": "state", "fields": "sst", "replace": "climatology", "timescale": "20d", "region": "nino34"}
    derivatives = {}
    for device in ("cuda", "cpu"):
        namelist = case(OCEANS[kind], "climatology", device, "16d", 2, history=HISTORY, compute={"device": device})
        namelist["edits"] = [pacemaker]
        with esmdriver.simulate(namelist | {"run": namelist["run"] | {"directory": f"set-{device}"}}) as simulation:
            simulation.advance("8d")
            simulation.set("sst", simulation.get("sst") + 0.1)
            simulation.advance()
        derivatives[device] = xr.load_dataset(esmdriver.sensitivity(namelist, "nino34"))[["t2m", "initial_sst"]].fillna(
            0
        )
    require_near(esmdriver.open_run("set-cuda"), esmdriver.open_run("set-cpu"), 0.02)
    for name in ("t2m", "initial_sst"):
        expected = derivatives["cpu"][name]
        np.testing.assert_allclose(derivatives["cuda"][name], expected, atol=0.02 * float(abs(expected).max()))


def test_heatwaves_agree_with_the_cpu():
    dataset(days(365), sst=[290] * 365).to_netcdf("threshold.nc")
    days_of = {}
    for device in ("cuda", "cpu"):
        history = {"out": stream("mhw_days", every="10d")}
        namelist = case(OCEANS["slab"], "climatology", device, "20d", 2, history=history, compute={"device": device})
        namelist["diagnostics"] = {"mhw": {"field": "sst", "heatwave": {"path": "threshold.nc", "stamp": "start"}}}
        days_of[device] = esmdriver.run(namelist)["out"].mhw_days.fillna(0)
    assert days_of["cpu"].max() == 10 and (days_of["cuda"] == days_of["cpu"]).mean() > 0.999


def test_two_way_coupling():
    air = {"type": "ebm", "grid": "10deg", "step": "2d"}
    whole = run("whole", OCEANS["slab"], atmosphere=air)
    require_near(whole, run("cpu", OCEANS["slab"], atmosphere=air, device="cpu"), 0.02)
    run("legs", OCEANS["slab"], length="5d", atmosphere=air)
    run("legs", OCEANS["slab"], atmosphere=air)
    assert_same("whole", "legs")


@pytest.mark.parametrize("kind", ["dlesym", "oceanflow", "phyoceancast"])
def test_the_reference_kernels_agree_with_the_tuned_ones(kind):
    reference = run("reference", OCEANS[kind], length="8d", kernels="reference")
    assert reference.provenance["reference_kernels"] == ["all"]
    require_near(reference, run("tuned", OCEANS[kind], length="8d", kernels="tuned", precision="tf32"), 0.05)


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_a_member_is_the_same_in_any_ensemble(kernels):
    one, many = (run(f"run{size}", OCEANS["dlesym"], size, "8d", kernels=kernels) for size in (1, 5))
    for name, key in (("members", "sst"), ("indices", "global_sst")):
        np.testing.assert_array_equal(one[name][key], many[name][key][:, :1])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one card")
@pytest.mark.parametrize("kind", ["dlesym", "oceanflow"])
def test_two_processes_give_the_bits_of_one(kind):
    run("one", OCEANS[kind], 5)
    cli("run", save(case(OCEANS[kind], "climatology", "two", "16d", 5, history=HISTORY, compute={"processes": 2})))
    assert_same("one", "two")


def rescaled(factor):
    """The demo's weights with two inputs multiplied by a factor, and their weights divided by it."""
    tensors, card, _ = weights.read(registry.locate("builtin:dlesym-demo"))
    tensors["constants"] = tensors["constants"] * factor
    for key in ("first.weight", "skip.weights.0"):
        tensors[f"network.encoder.0.0.{key}"][:, 14:16] /= factor  # After two frames of six channels, and of sunlight.
    weights.write(Path(f"{factor}.safetensors"), tensors, card)
    spun_up = {"type": "climatology", "path": "builtin:slab-state"}
    return {"type": "dlesym", "weights": f"{factor}.safetensors", "initial": spun_up}


def test_precision_follows_from_the_weights():
    exact = run("exact", rescaled(1), length="8d", precision="float32")
    assert precision_of(run("plain", rescaled(1), length="8d")) == "float16"
    for factor in (1e4, 1e6, 1e-8):  # Too near the limit, beyond it, and too small.
        automatic = run(f"auto{factor}", rescaled(factor), length="8d")
        assert precision_of(automatic) == "tf32"
        require_near(automatic, exact, 0.05)
    for factor in (1e6, 1e-8):
        with pytest.raises(InputError, match=r"wider range.*compute\.precision: tf32"):
            run("refused", rescaled(factor), precision="float16")


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_an_overflow_in_mid_run_names_the_cure(kernels):
    """These weights have seen next to no change in the air's temperature, so a real one overflows."""
    ocean = rescaled(1)
    tensors, card, _ = weights.read(ocean["weights"])
    tensors["scale"][-1] = 1e-4
    weights.write(Path(ocean["weights"]), tensors, card)
    warming = ["edits=[{fields: t2m, add: 15, from: 2001-01-09}]"]
    with pytest.raises(RunError, match=r"not finite in member 0 at 2001-01-17.*compute\.precision: tf32"):
        run("run", ocean, 1, "32d", overrides=[*warming, "restart.every=8d"], kernels=kernels, precision="float16")
    assert esmdriver.status("run")["restarts"] == ["2001-01-01", "2001-01-09"]
    assert run("cured", ocean, 1, "24d", overrides=warming, kernels=kernels, precision="tf32").finished


def test_a_models_graphs_are_freed_with_it(monkeypatch):
    made, real = [], torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(weakref.ref(graph := real())) or graph)
    gc.disable()
    try:
        run("run", OCEANS["oceanflow"], length="8d")
        assert made and not any(graph() for graph in made)
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return slab_data(str(tmp_path_factory.mktemp("slab")), device="cpu")


STAGES = {
    "dlesym": [{"epochs": 1, "calls": 2}],
    "oceanflow": [{"epochs": 1, "part": "reference"}, {"epochs": 1, "part": "flow"}],
    "phyoceancast": [{"epochs": 1}],
}


@pytest.mark.parametrize("kind", STAGES)
def test_training_and_scoring(kind, data):
    """A card's backward pass does not give the same bits twice, so the losses need only be near the CPU's."""
    namelist = training("oceanflow" if kind == "dlesym" else kind, data, STAGES[kind])
    if kind == "dlesym":
        shape = {"grid": "hpx4", "widths": [8, 8], "blocks": 1, "frame": "8d"}
        namelist["model"] = {"type": kind, "fields": ["sic"], "forcing": ["ws10"], **shape}
        namelist["train"]["data"] = data = slab_data("slab", "hpx4", device="cpu")
    namelist["train"] |= {"samples": 8, "rollout": {"calls": 2, "members": 2, "starts": 1}}
    losses = {}
    for device in ("cpu", "cuda"):
        path = esmdriver.train(namelist, [f"train.directory={device}", f"compute.device={device}"])
        losses[device] = json.loads(path.with_name("losses.json").read_text())[-1]["validate"]
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=0.05)
    source = {"path": data, "member": 0}
    ocean = {"type": kind, "weights": str(path), "initial": source}
    esmdriver.run(case(ocean, source, "run", "16d", 3, "2004-01-02", history={"out": stream("sic", every="8d")}))
    scores = esmdriver.score(["run"], source, measures=["rmse", "crps"])
    assert 0 < float(scores.rmse.sel(forecast="model").max()) < 0.2


def test_the_headline_case_for_one_step():
    from benchmarks.era5 import as_forcing, write_months

    forcing = as_forcing(write_months(Path("era5"), "2019-01", 1, rows=181))
    short = ["run.directory=run", "run.start=2019-01-02", "run.length=8d"]
    short += ["ensemble.members=13"] if "STAND_IN" in os.environ else []  # The stand-in has a CPU's speed.
    result = esmdriver.run(example_path("benchmark"), [*short, *forcing])
    assert precision_of(result) == "float16" and result.provenance["reference_kernels"] == []
    assert esmdriver.status("run")["restarts"] == ["2019-01-02", "2019-01-10"]
    spread = result["monthly"].thetao_std.values
    assert spread.shape == (1, 5, 49152) and np.nanmin(spread) >= 0 and np.nanmean(spread) > 0
