"""OceanFlow's and PhyOceanCast's examples at toy size, from made-up archives through training to the scores."""

import json
import shlex
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import esmdriver
from emulators import TOYS
from esmdriver.cli import app
from esmdriver.commands import init as catalogue
from manual.test_papers import variables

pytestmark = pytest.mark.slow

SHAPES = ("reference", "velocity", "factors", "kernel", "lattice", "members", "references")
SHAPES += ("graph", "sampler", "physics", "features", "widths", "blocks")
SHORT = ["compute.processes=1", "run.length=2d"]


def write_archives():
    """Daily means like GLORYS12's, ERA5 at noon and midnight, and two of OneForecast's forecasts."""
    for folder in ("glorys", "era5", "oneforecast"):
        Path(folder).mkdir()
    space = {"latitude": np.arange(-75.0, 90, 30), "longitude": np.arange(-165.0, 180, 30)}
    times = pd.date_range("2018-12-25T12", "2020-02-10")
    coords = {"time": times, "depth": ("depth", [0.49, 2.65], {"units": "m", "positive": "down"}), **space}
    deep = {"thetao": (2, 28, "degrees_C"), "so": (33, 36, "1e-3"), "uo": (-1, 1, "m s-1"), "vo": (-1, 1, "m s-1")}
    flat = variables(("time", *space), (len(times), 6, 12), {"zos": (-1, 1, "m")})
    ocean = xr.Dataset(variables(tuple(coords), (len(times), 2, 6, 12), deep) | flat, coords)
    for array in ocean.values():
        array.attrs["cell_methods"] = "time: mean"
    ocean.where((ocean.latitude < 0) | (ocean.longitude != 75)).to_netcdf("glorys/all.nc")

    times = pd.date_range("2018-12-25", "2020-02-10", freq="12h")
    air = {"u10": (-9, 9, "m s**-1"), "v10": (-9, 9, "m s**-1"), "t2m": (270, 300, "K"), "msl": (99e3, 102e3, "Pa")}
    coords = {"valid_time": times, **space}
    xr.Dataset(variables(tuple(coords), (len(times), 6, 12), air), coords).to_netcdf("era5/all.nc")

    with h5py.File("oneforecast/out.h5", "w") as file:
        predicted = file.create_dataset("predicted", (2, 13, 69, 120, 240), "f4", chunks=(1, 1, 1, 120, 240))
        for channel, value in enumerate([3, 4, 285, 101000], 65):
            predicted[:, :, channel] = value


def train(kind, stages):
    catalogue.copy_example(f"{kind}-hindcasts", Path())
    shapes = {key: value for key, value in TOYS[kind].items() if key in SHAPES}
    small = {
        "model": shapes | {"grid": "30deg", "depth": [0.49, 2.65]},
        "prepare": {"start": "2019-01-01", "stop": "2020-02-05"},
        "train": {"years": {"train": [2019, 2019], "validate": [2020, 2020]}, "stages": stages, "batch": 2},
        "compute": {"processes": 1},
    }
    small["train"] |= {"samples": 2, "validation_samples": 2, "rollout": {"calls": 1, "members": 2, "starts": 1}}
    settings = [f"{section}={json.dumps(keys)}" for section, keys in small.items()]
    esmdriver.prepare(f"train-paper-{kind}.yaml", settings)
    esmdriver.train(f"train-paper-{kind}.yaml", settings)


def scored_as_the_example_says(name):
    """Gives the command in the example's heading, with the one year that there is as the climatology."""
    _, _, command = Path(f"{name}.yaml").read_text().partition("# Then: esmdriver ")
    words = shlex.split(command.splitlines()[0])
    first = words.index("--climatology") + 1
    words[first : first + 2] = ["2019", "2019"]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    scores = xr.load_dataset(f"runs/{name}/score.nc")
    assert scores.sizes["field"] == 9 and (scores.starts == 2).all()
    assert scores[["overall_rmse", "overall_acc", "overall_rank_deviation", "ssim"]].to_array().notnull().all()
    return scores


def test_oceanflow():
    write_archives()
    train("oceanflow", [{"part": "reference", "epochs": 1}, {"part": "flow", "epochs": 1}])
    names = [f"oceanflow-{name}" for name in ("hindcasts", "deterministic", "perlin", "forecasts")]
    for name in names:
        members = [] if "deterministic" in name else ["ensemble.members=3"]
        esmdriver.run(f"{name}.yaml", [*SHORT, *members, "run.start.to=2020-01-03"])
    scored_as_the_example_says("oceanflow-hindcasts")

    scores = esmdriver.score(
        [f"runs/{name}" for name in names], "oceanflow.zarr", baselines=[], measures=["rmse", "spread"]
    )
    assert scores.forecast.values.tolist() == names
    assert (scores.spread.max(["field", "lead"]) > 0).values.tolist() == [True, False, True, True]
    assert esmdriver.score("runs/oceanflow-hindcasts", "oceanflow.zarr", "indices").rmse[0, :, 0].notnull().all()
    with pytest.raises(esmdriver.InputError, match="2024"):  # Until the archives and the store reach that year.
        esmdriver.check("oceanflow-2024.yaml")


def test_phyoceancast():
    write_archives()
    train("phyoceancast", [{"epochs": 1}])
    esmdriver.run("phyoceancast-hindcasts.yaml", [*SHORT, "ensemble.members=3", "run.start.to=2020-02-01"])
    assert scored_as_the_example_says("phyoceancast-hindcasts").members == 3
