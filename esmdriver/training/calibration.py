"""A training set's normalisation and masks, which `prepare` stores in it so that `train` need not read it twice."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr

from esmdriver import registry
from esmdriver.namelist.training import TrainingSettings
from esmdriver.training.data import TrainingSet

GROUP = "normalisation"


def _purpose(settings: TrainingSettings, years: tuple[int, int]) -> str:
    assert settings.model
    return json.dumps([settings.model.resolved(), years], sort_keys=True)


def _buffers(learner: Any) -> list[tuple[str, torch.Tensor]]:
    tensors = learner.module.state_dict(keep_vars=True)
    return [(name, tensor) for name, tensor in tensors.items() if not isinstance(tensor, torch.nn.Parameter)]


def store_calibration(settings: TrainingSettings, path: Path) -> None:
    """Over the training years if the namelist names them, and otherwise over all."""
    assert settings.model and settings.prepare
    whole = int(settings.prepare.start[:4]), int(str(settings.prepare.stop)[:4])
    years = settings.train.years.train if settings.train else whole
    group = zarr.open_group(path, mode="r+", use_consolidated=False).require_group(GROUP)
    if group.attrs.get("purpose") == _purpose(settings, years):
        return
    learner = registry.component_class(settings.model.type).Learner(settings.model, TrainingSet([str(path)], years, 0))
    learner.calibrate()
    group.attrs["purpose"] = None
    for name, buffer in _buffers(learner):
        values = buffer.numpy()
        group.create_array(
            name, data=values, dimension_names=[f"{name}_{k}" for k in range(values.ndim)], overwrite=True
        )
    group.attrs["purpose"] = _purpose(settings, years)


def calibrate(learner: Any, data: TrainingSet, settings: TrainingSettings) -> None:
    """Takes the stored calibration if it was made for this model and these years."""
    location = Path(data.archives[0].origin) / GROUP
    group = zarr.open_group(location, mode="r") if len(data.archives) == 1 and location.is_dir() else None
    with torch.no_grad():
        if group is None or group.attrs.get("purpose") != _purpose(settings, data.years):
            learner.calibrate()
            return
        for name, buffer in _buffers(learner):
            buffer.copy_(torch.from_numpy(np.asarray(group[name])))
