"""A case for `fme.ace.inference` that has the paper's network, random data and monthly output.

Two work-arounds: `peer_network` mends the skips, and the time-mean diagnostics, which fail on HEALPix after the output
has been written, are skipped.
"""

import datetime
import sys
from pathlib import Path

import numpy as np
import torch
import xarray as xr
import yaml

STATE, FORCING = [f"s{k}" for k in range(46)], [f"f{k}" for k in range(10)]
SPACE = ("face", "height", "width")


def prepare(folder: Path, members: int, calls: int) -> None:
    from fme.ace.stepper.single_module import StepperConfig
    from fme.core.coordinates import HEALPixCoordinates, NullVerticalCoordinate
    from fme.core.dataset_info import DatasetInfo
    from fme.core.step.step import StepSelector

    from benchmarks.peer import peer_network
    from esmcomponents.ocean.dlesym.network import UNet

    names, coords = STATE + FORCING, {"face": np.arange(12.0), "height": np.arange(64.0), "width": np.arange(64.0)}
    step = {
        "builder": {"type": "prebuilt", "config": {"module": peer_network(UNet(56, 46, noise=0), 64)}},
        "in_names": names,
        "out_names": STATE,
        "normalization": {"network": {"means": dict.fromkeys(names, 0.0), "stds": dict.fromkeys(names, 1.0)}},
    }
    grid = HEALPixCoordinates(*(torch.tensor(values, dtype=torch.float32) for values in coords.values()))
    info = DatasetInfo(grid, NullVerticalCoordinate(), timestep=datetime.timedelta(days=8))
    stepper = StepperConfig(step=StepSelector("single_module", step)).get_stepper(dataset_info=info)
    (folder / "forcing").mkdir(parents=True)
    torch.save({"stepper": stepper.get_state()}, folder / "stepper.tar")
    times, random = xr.date_range("2019-01-01", periods=calls + 1, freq="8D", use_cftime=True), np.random.default_rng(0)

    def fields(names: list[str], dim: str, count: int) -> dict:
        return {name: ((dim, *SPACE), random.standard_normal((count, 12, 64, 64), np.float32)) for name in names}

    xr.Dataset(fields(FORCING, "time", len(times)), {"time": times, **coords}).to_netcdf(folder / "forcing/data.nc")
    xr.Dataset(fields(STATE, "sample", members), {"time": ("sample", [times[0]] * members), **coords}).to_netcdf(
        folder / "start.nc"
    )
    case = {
        "experiment_dir": str(folder / "out"),
        "n_forward_steps": calls,
        "forward_steps_in_memory": 2,
        "checkpoint_path": str(folder / "stepper.tar"),
        "logging": {"log_to_wandb": False},
        "initial_condition": {"path": str(folder / "start.nc")},
        "forcing_loader": {"dataset": {"data_path": str(folder / "forcing"), "spatial_dimensions": "healpix"}},
        "data_writer": {"save_prediction_files": False, "save_monthly_files": True, "names": STATE[:23]},
        "allow_incompatible_dataset": True,
    }
    (folder / "case.yaml").write_text(yaml.safe_dump(case))


if __name__ == "__main__":
    from fme.ace.aggregator.inference.main import InferenceAggregator
    from fme.ace.inference.inference import main
    from fme.core.distributed import Distributed

    InferenceAggregator.flush_diagnostics = lambda *_, **__: None
    with Distributed.context():
        main(sys.argv[1])
