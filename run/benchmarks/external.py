"""Models from elsewhere: an ONNX file against its torch module, and a checkpoint against fme's own inference."""

import datetime
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import xarray as xr
import yaml

import esmdriver
from benchmarks.common import Options, have, process, row, timed

FIELDS, MEMBERS, STEPS = [f"s{k}" for k in range(16)], 4, 40
ONNX_STEPS = 400


def _start(folder: Path, rows: int) -> dict:
    """Random states and forcing, as fme takes them. Returns the namelist's common part."""
    coords = {
        "lat": np.linspace(-90, 90, 2 * rows + 1, dtype="f4")[1::2],
        "lon": np.linspace(0, 360, 4 * rows + 1, dtype="f4")[1::2],
    }
    times, random = xr.date_range("2001-01-01", periods=STEPS + 1, freq="6h", use_cftime=True), np.random.default_rng(0)
    (folder / "forcing").mkdir()
    for path, names, dim, count in [
        ("start.nc", FIELDS, "sample", 1),
        ("forcing/data.nc", ["sun"], "time", len(times)),
    ]:
        fields = {
            name: ((dim, *coords), random.standard_normal((count, rows, 2 * rows), "f4"), {"units": "1"})
            for name in names
        }
        xr.Dataset(fields, coords | {"time": (dim, times[:count])}).to_netcdf(folder / path)
    return {
        "run": {"directory": str(folder / "run"), "start": "2001-01-01", "length": f"{6 * STEPS}h"},
        "ensemble": {"members": MEMBERS},
        "history": {"out": {"variables": FIELDS, "every": "1mo", "members": True}},
    }


def _onnx(folder: Path, rows: int) -> None:
    layers = [torch.nn.Conv2d(a, b, 3, padding=1) for a, b in [(16, 48), (48, 48), (48, 16)]]
    network, x = (
        torch.nn.Sequential(layers[0], torch.nn.GELU(), layers[1], torch.nn.GELU(), layers[2]).eval(),
        torch.zeros(MEMBERS, 16, rows, 2 * rows),
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, (x,), folder / "model.onnx", input_names=["state"], dynamic_axes={"state": [0]}, dynamo=False
        )
    card = {"onnx": "model.onnx", "about": "Random.", "grid": f"{180 / rows:g}deg", "step": "6h"}
    (folder / "card.yaml").write_text(yaml.safe_dump(card | {"fields": {name: {"units": "1"} for name in FIELDS}}))
    model = {"type": "exported", "card": folder / "card.yaml", "initial": {"path": folder / "start.nc"}}
    # Long enough that the first steps, which share the cores with the making of the stores, do not count for much.
    namelist = _start(folder, rows) | {"components": {"ocean": model}}
    parts = esmdriver.run(namelist, [f"run.length={6 * ONNX_STEPS}h"]).provenance["legs"][0]["seconds"]
    with torch.no_grad():
        eager = timed(lambda: network(x)).seconds
    row(f"exported, {rows} x {2 * rows}: a step", parts["model: ocean"] / ONNX_STEPS, {"the bare torch module": eager})


def _ace(folder: Path, rows: int) -> None:
    from fme.ace.stepper.single_module import StepperConfig
    from fme.core.coordinates import LatLonCoordinates, NullVerticalCoordinate
    from fme.core.dataset_info import DatasetInfo

    ours, names = _start(folder, rows), [*FIELDS, "sun"]
    step = {
        "builder": {
            "type": "SphericalFourierNeuralOperatorNet",
            "config": {"embed_dim": 64, "num_layers": 4, "operator_type": "dhconv"},
        },
        "in_names": names,
        "out_names": FIELDS,
        "normalization": {"network": {"means": dict.fromkeys(names, 0.0), "stds": dict.fromkeys(names, 1.0)}},
    }
    with xr.open_dataset(folder / "start.nc") as start:
        grid = LatLonCoordinates(lat=torch.tensor(start.lat.values), lon=torch.tensor(start.lon.values))
    info = DatasetInfo(grid, NullVerticalCoordinate(), timestep=datetime.timedelta(hours=6))
    stepper = StepperConfig.from_state({"step": {"type": "single_module", "config": step}}).get_stepper(
        dataset_info=info
    )
    torch.save({"stepper": stepper.get_state()}, folder / "model.tar")
    ours["components"] = {
        "sun": {"path": "forcing/*.nc"},
        "ocean": {"type": "ace", "checkpoint": "model.tar", "initial": {"path": "start.nc"}},
    }
    theirs = {
        "experiment_dir": "theirs",
        "n_forward_steps": STEPS,
        "n_ensemble_per_ic": MEMBERS,
        "checkpoint_path": "model.tar",
        "logging": {"log_to_wandb": False},
        "initial_condition": {"path": "start.nc"},
        "forcing_loader": {"dataset": {"data_path": "forcing"}},
        "data_writer": {"save_prediction_files": False, "save_monthly_files": True},
        "allow_incompatible_dataset": True,
    }
    for name, config in {"ours": ours, "theirs": theirs}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    seconds, peer = (
        process("-m", *words, folder=folder)[0]
        for words in (["esmdriver", "run", "ours.yaml"], ["fme.ace.inference", "theirs.yaml"])
    )
    row(f"ace, {rows} x {2 * rows}: the command", seconds, {"fme.ace.inference": peer})


def models(options: Options) -> None:
    """4 members of 16 fields, with monthly output"""
    for rows in options.sizes([90], [24]):
        for peer, work in {"onnx": _onnx, "fme": _ace}.items():
            with tempfile.TemporaryDirectory() as scratch:
                if have(peer):
                    work(Path(scratch), rows)
