"""What all emulators share in training: processes, precision, rollouts, fine-tuning, stops, and the data's forms."""

import json
import re
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import esmdriver
from emulators import TOYS, random_ocean, slab_data, training
from esmcomponents.ocean.emulation.calibration import calibrate
from esmcomponents.ocean.emulation.channels import Channels, Variable
from esmcomponents.ocean.emulation.recipe import EmulatorRecipe
from esmdriver import InputError, Stopped, weights
from esmdriver.clock import DAY, Calendar
from esmdriver.commands import init as catalogue
from esmdriver.namelist import training as schema
from esmdriver.testing import check_component
from helpers import case, cli, command, dataset, days, save, stream, wait_for

FLOW = [{"part": "reference", "epochs": 3, "rate": 0.01}, {"part": "flow", "epochs": 2, "samples": 4, "rate": 0.01}]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return slab_data(tmp_path_factory.mktemp("data"))


def curve(directory="train"):
    return json.loads(Path(directory, "losses.json").read_text())


def tensors(directory="train"):
    return weights.read(f"{directory}/weights.safetensors")[0]


def started(kind, data, **more):
    ocean = {"type": kind, "weights": "train/weights.safetensors", "initial": {"path": data, "member": 0}} | more
    history = {"out": stream("thetao", "sic", every="8d")}
    return case(ocean, "climatology", start="2004-01-02", length="16d", members=3, history=history)


def test_oceanflow_learns_in_two_stages_and_the_second_leaves_the_reference(data):
    namelist = training("oceanflow", data, FLOW[:1])
    esmdriver.train(namelist)
    assert curve()[-1]["validate"] < curve()[0]["validate"]
    own = curve()
    Path("train/losses.json").write_text(json.dumps([own[0] | {"note": "mine"}, *own[1:]]))
    with pytest.raises(InputError, match=r"losses\.json has been changed"):
        esmdriver.train(namelist)
    assert curve()[0]["note"] == "mine"
    Path("train/losses.json").unlink()
    esmdriver.train(namelist)
    assert curve() == own
    with pytest.raises(InputError, match=r"flow .* was not trained"):
        esmdriver.check(started("oceanflow", data))
    assert esmdriver.run(started("oceanflow", data, variant="perlin"))["out"].thetao.std("member").max() > 0

    namelist["train"] |= {"directory": "flow", "weights": "train/weights.safetensors", "weight_decay": 0.1}
    namelist["train"]["stages"] = [FLOW[1] | {"calls": 2, "score": "all"}]
    assert "fine-tuned from" in weights.load(str(esmdriver.train(namelist)), "oceanflow").about
    moved = {name.split(".")[0] for name, x in tensors("flow").items() if not torch.equal(x, tensors()[name])}
    assert moved >= {"velocity", "centre_out", "log_amplitude", "blend", "summarise"}
    assert not moved & {"reference", "static", "log_error", "centre", "scale"}
    assert len(curve("flow")[-1]["terms"]) == 10
    esmdriver.check(
        started("oceanflow", data, weights="flow/weights.safetensors") | {"history": {}}, ["run.directory=b"]
    )
    with pytest.raises(InputError, match=r"model\.context: 4, and this training has 8"):
        esmdriver.train(namelist, ["train.directory=other", "model.context=8"])


@pytest.mark.parametrize("guess", [False, True])
def test_phyoceancast_learns(data, guess):
    stages = [{"epochs": 3, "rate": 0.01, "decay": "root"} | ({"part": "denoiser"} if guess else {})]
    stages = [{"part": "guess", "epochs": 2, "calls": 2, "rate": 0.01}] * guess + stages
    esmdriver.train(training("phyoceancast", data, stages, guess=guess, local=guess, seasons=6 * guess))
    for stage in range(1, len(stages) + 1):
        first, *_, last = (entry["validate"] for entry in curve() if entry["stage"] == stage)
        assert last < first
    out = esmdriver.run(started("phyoceancast", data))["out"]
    assert 265 < out.thetao.min() < out.thetao.max() < 310 and 0 <= out.sic.min() < out.sic.max() <= 1


def test_two_processes_train_as_one_does_and_continue_exactly_after_a_stop_and_a_kill(data):
    namelist = training("oceanflow", data, FLOW) | {"compute": {"device": "cpu"}}
    namelist["train"] |= {"micro_batch": 1, "batch": 2, "rollout": {"calls": 2, "starts": 3, "every": 9}}
    esmdriver.train(namelist)
    namelist["compute"]["processes"], namelist["train"]["directory"] = 2, "two"
    with pytest.raises(Stopped):
        esmdriver.train(namelist, ["compute.walltime=1s"])
    with subprocess.Popen(command("train", save(namelist)), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: curve("two"))
        process.send_signal(signal.SIGKILL)
    assert not Path("two/weights.safetensors").exists()
    cli("train", "case.yaml")
    torch.testing.assert_close(tensors("two"), tensors(), rtol=0, atol=0)  # A sum of two has one order.
    assert re.findall("<h3>(.*)</h3>", esmdriver.report("two").read_text()) == ["Loss", "Rollouts"]
    np.testing.assert_allclose(*(curve(name)[-1]["rollout"]["crps"]["sic"] for name in ("two", "train")), rtol=1e-5)


@pytest.mark.parametrize(("kind", "stages"), [("oceanflow", FLOW), ("phyoceancast", [{"epochs": 2}])])
def test_mixed_precision_follows_float32(data, kind, stages):
    namelist = training(kind, data, [stage | {"epochs": 1, "samples": 8, "rate": 1e-3} for stage in stages])
    for precision in ("float32", "bfloat16"):
        esmdriver.train(namelist, [f"train.directory={precision}", f"compute.precision={precision}"])
    full, mixed = (curve(name)[-1]["train"] for name in ("float32", "bfloat16"))
    assert mixed != full and mixed == pytest.approx(full, rel=0.02)
    assert tensors("bfloat16")["scale"].dtype == torch.float32


def red_noise(count, memory, shape):
    values = np.random.default_rng(0).normal(size=(count, *shape))
    for k in range(1, count):
        values[k] = memory * values[k - 1] + (1 - memory**2) ** 0.5 * values[k]
    return values


@pytest.mark.parametrize(
    ("model", "stages"),
    [
        ({"type": "dlesym", "grid": "hpx4", "widths": [4], "blocks": 1}, [{}]),
        ({"type": "oceanflow"} | TOYS["oceanflow"], [{"part": "reference"}]),
    ],
)
@pytest.mark.slow
def test_monthly_fields_with_their_own_masks_and_no_forcing(model, stages):
    """The data are a seasonal cycle and red noise, so the best forecast and its error are known."""
    months = pd.date_range("1961-01-01", periods=480, freq="MS")
    noise, cycle = red_noise(480, 0.6, (1, 1)) + np.zeros((6, 12)), 5 * np.cos(np.arange(480) * np.pi / 6)
    ocean = dataset(months, sst=290 + cycle[:, None, None] + noise, sic=0.5 + noise / 20)
    ocean.sst.where(abs(ocean.lat) < 30).to_netcdf("sst.nc")
    ice = ocean.sic.where(ocean.lon > 90, 0)  # Its open water is 0, so what is missing counts as land.
    ice.where(abs(ocean.lat) > 60).to_netcdf("sic.nc")
    model = model | {
        "fields": ["sst", "sic"],
        "depth": None,
        "forcing": [],
        "frame": "1mo",
        "seasons": 12,
        "local": True,
    }
    states = [{"path": f"{name}.nc", "stamp": "start"} for name in ("sst", "sic")]
    prepare = {"output": "set.zarr", "start": "1961-01-01", "stop": "2001-01-01", "states": states, "time": "mean"}
    train = {"directory": "train", "data": "set.zarr", "years": {"train": [1961, 1990], "validate": [1991, 2000]}}
    train |= {"stages": [stage | {"epochs": 1, "rate": 1e-9} for stage in stages], "samples": 1, "batch": 1}
    train |= {"validation_samples": 1, "rollout": {"calls": 2, "starts": 40, "members": 30 * ("kernel" in model) + 2}}
    namelist = {"model": model, "prepare": prepare, "train": train, "compute": {"processes": 1}}
    esmdriver.prepare(namelist)
    esmdriver.train(namelist)
    np.testing.assert_allclose(curve()[0]["rollout"]["rmse"]["sst"][:2], [0.8, 0.93], rtol=0.25)

    ocean = {"type": model["type"], "weights": "train/weights.safetensors", "initial": {"path": "set.zarr"}}
    ocean |= {"variant": "deterministic"} if "kernel" in model else {}
    namelist = case(ocean, start="1995-02-01", length="3mo", history={"out": stream("sst", "sic", every="1mo")})
    out, damping = esmdriver.run(namelist)["out"], tensors()["local"][1:4, 0, 0].float().amax(1).numpy()
    usual = (290 + cycle + noise[:, 0, 0])[:360].reshape(30, 12).mean(0)
    expected = usual[1:4] + damping.cumprod() * (290 + cycle[408] + noise[408, 0, 0] - usual[0])
    np.testing.assert_allclose(out.sst.max(out.sst.dims[1:]), expected, atol=2e-3)
    assert (
        damping == pytest.approx(0.6, abs=0.2) and out.sic.notnull().any() and not (out.sst + out.sic).notnull().any()
    )
    with pytest.raises(InputError, match="first of a month"):
        esmdriver.check(namelist, ["run.start=1995-02-02", "run.directory=late"])


def test_oceanflow_is_trained_and_run_on_the_forcing_at_noon():
    hours = days(4 * 740, "2001-01-01", "6h")
    dataset(hours, t2m=280 + hours.hour + hours.day_of_year / 100).to_netcdf("air.nc")
    dataset(days(740), sst=290 + red_noise(740, 0.9, (6, 12))).to_netcdf("sea.nc")
    model = {"type": "oceanflow"} | TOYS["oceanflow"] | {"fields": "sst", "forcing": "t2m", "seasons": 0}
    model |= {"forcing_time": None, "depth": None}
    sea = {"path": "sea.nc", "stamp": "start"}
    prepare = {"output": "set.zarr", "start": "2001-12-20", "stop": "2002-01-10", "time": "mean", "states": sea}
    train = {"directory": "train", "data": "set.zarr", "years": {"train": [2001, 2001], "validate": [2002, 2002]}}
    train |= {"stages": [{"part": "reference", "epochs": 1}], "rollout": {"calls": 2, "starts": 1}}
    namelist = {"model": model, "prepare": prepare | {"forcing": {"path": "air.nc"}}, "train": train}
    stored = xr.open_zarr(esmdriver.prepare(namelist, ["compute.processes=1"])).t2m
    np.testing.assert_allclose(stored[12:15, 0, 0], [292.01, 292.02, 292.03])
    ocean = {"type": "oceanflow", "weights": str(esmdriver.train(namelist)), "initial": sea, "variant": "perlin"}
    history = {"out": stream("t2m", every="12h", time="instant")}
    out = esmdriver.run(case(ocean, {"path": "air.nc"}, start="2002-01-02", length="2d", history=history))["out"]
    np.testing.assert_allclose(out.t2m[::2, 0, 0, 0], [292.02, 292.03])


@pytest.mark.parametrize(
    ("kind", "stages", "changes", "message"),
    [
        ("oceanflow", [{}], {}, "Give reference or flow"),
        ("oceanflow", [{"part": "flow"}], {}, "needs a trained reference"),
        ("oceanflow", [{"part": "reference"}], {"forcing_time": "middle"}, "forcing_time: mean"),
        ("phyoceancast", [{"part": "guess"}], {}, "Leave 'part' out"),
        ("phyoceancast", [{"part": "guess"}], {"guess": True}, "the last the denoiser"),
        ("phyoceancast", [{"calls": 2}], {}, "single steps"),
    ],
)
def test_stages_that_cannot_work_are_refused(data, kind, stages, changes, message):
    with pytest.raises(InputError, match=message):
        esmdriver.train(training(kind, data, [stage | {"epochs": 1} for stage in stages], **changes))
    assert not Path("train").exists()


@pytest.mark.parametrize("kind", ["dlesym", "oceanflow", "phyoceancast"])
def test_the_recipes_are_valid_and_the_shipped_weights_are_their_examples(kind):
    assert schema.load(catalogue.example_path(f"train-paper-{kind}")).prepare
    examples = {"demo": "train" if kind == "dlesym" else f"train-{kind}"}
    if kind != "phyoceancast":
        examples["enso"] = f"train-{kind}-enso"
    for name, example_name in examples.items():
        example = schema.load(catalogue.example_path(example_name))
        stored = weights.load(f"builtin:{kind}-{name}", kind)
        assert type(example.model)(**stored.model["recipe"]) == example.model and stored.about == example.train.about


@pytest.mark.parametrize(
    ("kind", "of_all", "of_stages"),
    [
        ("dlesym", (0.05, 0, 10), [(5e-4, "cosine", False), (5e-4, "cosine", True), (5e-4, "cosine", True)]),
        ("oceanflow", (0, 0, 0), [(1e-3, "cosine", False)] * 3),
        ("phyoceancast", (0, 0.01, 0), [(1e-3, "root", True)] * 3),
    ],
)
def test_each_models_defaults_are_its_papers_and_the_namelist_comes_first(kind, of_all, of_stages):
    namelist = {"extends": str(catalogue.example_path(f"train-paper-{kind}")), "train": {"stages": [{"epochs": 1}] * 3}}
    train = schema.load(namelist).train
    assert (train.clip, train.weight_decay, train.balance_after) == of_all
    assert [(stage.rate, stage.decay, stage.average) for stage in train.stages] == of_stages
    train = schema.load(namelist, ["train.clip=0", "train.weight_decay=0", "train.stages.1.average=false"]).train
    assert (train.clip, train.weight_decay, train.stages[1].average) == (0, 0, False)


def test_a_training_goes_on_with_the_defaults_that_it_began_with(data):
    stages = [{"part": "reference", "epochs": 2}] * 2
    namelist = training("oceanflow", data, stages)
    namelist["train"]["samples"] = 4
    as_in_0_2 = [
        "train.clip=0.05",
        "train.stages.0.rate=5e-4",
        "train.stages.1.rate=5e-4",
        "train.stages.1.average=true",
    ]
    esmdriver.train(namelist, [*as_in_0_2, "train.directory=whole"])
    with pytest.raises(Stopped):
        esmdriver.train(namelist, [*as_in_0_2, "compute.walltime=1s"])
    provenance = json.loads(Path("train/provenance.json").read_text())
    for stage in provenance["namelist"]["train"]["stages"]:
        del stage["average"]
    Path("train/provenance.json").write_text(json.dumps(provenance))

    with pytest.raises(InputError, match=r"train\.clip was 0\.05 and is now 0"):
        esmdriver.train(namelist, ["train.clip=0"])
    esmdriver.train(namelist)
    assert all(torch.equal(x, tensors("whole")[name]) for name, x in tensors().items())


@pytest.mark.parametrize(
    ("switch", "still"),
    [
        ({"factorized": False, "state_response": "none"}, set()),
        ({"state_response": "fixed", "learned_flow": False}, {"velocity", "summarise", "embed"}),
        ({"anchored": False}, set()),
    ],
)
def test_oceanflows_ablations_are_trained_and_run(data, switch, still):
    namelist = training("oceanflow", data, [FLOW[0] | {"epochs": 2}], **switch)
    esmdriver.train(namelist, ["train.directory=reference"])
    assert curve("reference")[1]["train"] < curve("reference")[0]["train"]
    namelist["train"] |= {"weights": "reference/weights.safetensors", "stages": [FLOW[1]]}
    esmdriver.train(namelist)
    moved = {name.split(".")[0] for name, x in tensors().items() if not torch.equal(x, tensors("reference")[name])}
    assert "blend" in moved and not moved & still
    assert esmdriver.run(started("oceanflow", data))["out"].thetao.std("member").max() > 0


@pytest.mark.parametrize("kind", ["oceanflow", "phyoceancast"])
def test_the_components_keep_the_drivers_promises(kind):
    check_component({"type": kind, "weights": f"builtin:{kind}-demo"})
    check_component(random_ocean(kind) | ({"variant": "perlin"} if kind == "oceanflow" else {}))


@pytest.mark.parametrize("kind", ["oceanflow", pytest.param("phyoceancast", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_demo_swaps_for_the_slab_and_answers_warming_as_it_does(kind):
    def mean(ocean, add):
        history, edits = {"out": {"indices": ["global_sst"], "every": "1y"}}, [{"fields": "t2m", "add": add}]
        run = esmdriver.run(case(ocean, "climatology", f"{ocean['type']}{add}", "1y", 3, edits=edits, history=history))
        return float(run["out"].global_sst.mean())

    oceans = {"type": "slab", "grid": "5deg"}, {"type": kind, "weights": f"builtin:{kind}-demo"}
    slab, ours = ([mean(ocean, add) for add in (0, 2)] for ocean in oceans)
    assert ours[0] == pytest.approx(slab[0], abs=0.1)
    assert ours[1] - ours[0] == pytest.approx(slab[1] - slab[0], rel=0.3)


@pytest.mark.parametrize("nodes", [365, 366])
def test_a_year_fitted_without_a_leap_year_is_smooth_in_one(nodes):
    calendar, random = Calendar(), np.random.default_rng(0)
    ends = calendar.time(2001, 1, 1) + DAY * np.arange(1, 731)
    values = 290 + 5 * np.cos(2 * np.pi * np.arange(1, 731) / 365)[:, None] + random.normal(0, 0.02, (730, 12))
    records = [(int(end), {"sst": torch.tensor(x).float().view(1, 1, 12)}) for end, x in zip(ends, values)]
    data = SimpleNamespace(calendar=calendar, records=lambda: iter(records))
    recipe = EmulatorRecipe(type="any", grid="hpx1", fields=["sst"], forcing=[], seasons=nodes)
    emulator = Channels(recipe, [Variable("sst", "K", True)], [])
    calibrate(emulator, data)
    phases = [emulator.phase(calendar, calendar.time(2004, 1, 1) + day * DAY) for day in range(366)]
    leap_year = torch.cat([emulator.mean_at(phase) for phase in phases]).numpy()
    assert abs(leap_year - (290 + 5 * np.cos(2 * np.pi * np.arange(366) / 366))[:, None]).max() < 0.05


def test_oceanflow_keeps_the_seasons_of_the_model_that_it_takes_up(data):
    namelist = training("oceanflow", data, [{"part": "reference", "epochs": 1}], seasons=5)
    namelist["train"] |= {"samples": 4, "validation_samples": 4}
    first = str(esmdriver.train(namelist))
    del namelist["model"]["seasons"]
    assert str(esmdriver.train(namelist)) == first
    tuned = esmdriver.train(namelist, ["train.directory=tuned", f"train.weights={first}"])
    assert len(weights.read(str(tuned))[0]["centre"]) == 5
