"""`prepare`, an initial state and a score's truth from files like GLORYS12's, at their real size."""

import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import xarray as xr
import yaml
from torch import Tensor

from benchmarks import glorys_files
from benchmarks.common import Options, process, row
from esmdriver import registry, weights
from esmdriver.clock import DAY, Calendar
from esmdriver.commands import init as catalogue
from esmdriver.component import Setup
from esmdriver.namelist import training
from esmdriver.training.data import TrainingSet
from esmkernels.threads import single_threaded

FEW = 2  # Days.
MANY = 6
SMALL_NETWORK = {"widths": [8, 8], "blocks": [0, 0]}


@dataclass(frozen=True)
class Cost:
    """What one command took."""

    seconds: float
    processor_seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"processor {self.processor_seconds:.1f} s; {self.gigabytes:.1f} GB"


def preparing(options: Options) -> None:
    """`prepare` in one process from GLORYS12's grid, against xarray reading and decoding the levels that it uses"""
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, ESMDRIVER_CACHE=f"{name}/cache"):
        folder = Path(name)
        glorys_files.write_glorys(folder / "glorys", MANY, cells_per_degree=1 if options.tiny else 12)
        glorys_files.write_era5(folder / "era5", MANY, degrees=2 if options.tiny else 0.25)
        for kind in ("phyoceancast", "oceanflow"):
            catalogue.copy_example(f"train-paper-{kind}", folder)
            _compare(kind, folder)
        for part, case in (("fit", "oceanflow: statistics of one year"), ("load", "oceanflow: loading its weights")):
            cost = _cost(folder, "-m", __name__, part)
            row(case, cost.seconds, {}, str(cost))
        print(f"  Those weights take {(folder / 'weights.safetensors').stat().st_size / 1e9:.2f} GB.")
        _start_and_score(folder)


def _cost(folder: Path, *words: object) -> Cost:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, gigabytes = process(*words, folder=folder)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, gigabytes)


def _compare(kind: str, folder: Path) -> None:
    """Times both sides for a few days and for more. The difference is what each day of 27 years would take."""

    def prepare(days: int) -> Cost:
        shutil.rmtree(folder / f"{kind}.zarr", ignore_errors=True)
        changes = [f"prepare.stop=1993-01-{1 + days:02}", "compute.processes=1", "model.seasons=0"]
        words = [word for change in changes for word in ("--set", change)]
        return _cost(folder, "-m", "esmdriver", "prepare", f"train-paper-{kind}.yaml", *words)

    shutil.rmtree(folder / "cache", ignore_errors=True)
    first = prepare(FEW)
    row(f"{kind}: {FEW} days, with an empty cache", first.seconds, {}, str(first))
    ours = [prepare(days) for days in (FEW, MANY)]
    theirs = [_cost(folder, "-m", __name__, "decode", kind, days) for days in (FEW, MANY)]
    for case, own, other in ((f"{MANY} days", ours[1], theirs[1]), ("each further day", _each(*ours), _each(*theirs))):
        note = f"{own}; xarray's processor {other.processor_seconds:.1f} s"
        row(f"{kind}: {case}", own.seconds, {"xarray": other.seconds}, note)


def _each(few: Cost, many: Cost) -> Cost:
    days = MANY - FEW
    return Cost(
        (many.seconds - few.seconds) / days, (many.processor_seconds - few.processor_seconds) / days, many.gigabytes
    )


def _start_and_score(folder: Path) -> None:
    """Runs a small OceanFlow with the paper's grid and levels for a day, and scores it."""
    model = {"reference": SMALL_NETWORK, "velocity": SMALL_NETWORK, "response": 8, "seasons": 0}
    ocean = {"type": "oceanflow", "weights": "random", "model": model, "variant": "deterministic"}
    namelist = {
        "run": {"directory": "run", "start": "1993-01-02", "length": "1d"},
        "components": {"atmosphere": {"path": "era5/*.nc"}, "ocean": ocean | {"initial": {"path": "glorys/*.nc"}}},
        "history": {"daily": {"variables": ["ssh", "thetao", "so", "uo", "vo"], "every": "1d", "members": True}},
        "compute": {"processes": 1},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(namelist))
    commands = {
        "a run that starts from GLORYS12": ["run", "run.yaml"],
        "the same again, with a filled cache": ["run", "run.yaml", "--set", "run.directory=again"],
        "its score against GLORYS12": ["score", "run", "--truth", "glorys/*.nc"],
    }
    for case, words in commands.items():
        cost = _cost(folder, "-m", "esmdriver", *words)
        row(case, cost.seconds, {}, str(cost))


def _decode(kind: str, days: str) -> None:
    """Reads the model's levels, one layer of chunks at a time, so that each chunk is inflated once."""
    depth = training.load(f"train-paper-{kind}.yaml").model.depth
    levels = abs(np.subtract.outer(depth, glorys_files.DEPTH)).argmin(1)
    for path in sorted(Path("glorys").iterdir())[: int(days)]:
        with xr.open_dataset(path, cache=False, mask_and_scale=False) as day:
            xr.decode_cf(day[["zos"]]).load()
            for name in ("thetao", "so", "uo", "vo"):
                layers = levels // day[name].encoding["chunksizes"][1]
                for layer in np.unique(layers):
                    own = levels[layers == layer]
                    span = day[[name]].isel(depth=slice(own[0], own[-1] + 1)).load()  # A stride would be far slower.
                    xr.decode_cf(span if len(own) == span.sizes["depth"] else span.isel(depth=own - own[0])).load()


class _Repeated(TrainingSet):
    """A short store, read again and again as if it held a year."""

    def records(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        start = self.calendar.time(1993, 1, 1)
        for repeat in range(365 // MANY):
            for day, (_, record) in enumerate(super().records(), 1 + repeat * MANY):
                yield start + day * DAY, record


def _fit() -> None:
    """Fits the statistics as `prepare` does, and saves them with an untrained network."""
    recipe = training.load("train-paper-oceanflow.yaml").model
    data = _Repeated(["oceanflow.zarr"], (1993, 1993), cache_bytes=0)
    learner = registry.component_class("oceanflow").Learner(recipe, data)
    with single_threaded():
        learner.calibrate()
    weights.save(Path("weights.safetensors"), "oceanflow", learner.module.state_dict(), learner.describe(), "", {})


def _load() -> None:
    component = registry.component_class("oceanflow")
    component(component.Settings(type="oceanflow", weights="weights.safetensors"), Setup(Calendar(), 0, DAY))


if __name__ == "__main__":
    {"decode": _decode, "fit": _fit, "load": _load}[sys.argv[1]](*sys.argv[2:])
