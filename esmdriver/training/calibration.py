"""A training set's normalisation and masks, which `prepare` stores in it so that `train` need not read it twice."""

import json
from pathlib import Path

import numpy as np
import torch
import zarr

from esmdriver import registry
from esmdriver.namelist.training import TrainingSettings
from esmdriver.training.data import TrainingSet
from esmdriver.training.learner import Learner

GROUP = "normalisation"


def store_calibration(settings: TrainingSettings, path: Path) -> None:
    """Calibrates the model on a prepared store, and writes the result into that store unless it is there already.

    It uses the training years if the namelist names them, and otherwise all.
    """
    assert settings.model and settings.prepare
    if settings.train:
        years = settings.train.years.train
    else:
        years = (int(settings.prepare.start[:4]), int(str(settings.prepare.stop)[:4]))
    purpose = _purpose(settings, years)
    group = zarr.open_group(path, mode="r+", use_consolidated=False).require_group(GROUP)
    if group.attrs.get("purpose") == purpose:
        return
    data = TrainingSet([str(path)], years, cache_bytes=0)
    learner = registry.component_class(settings.model.type).Learner(settings.model, data)
    learner.calibrate()
    group.attrs["purpose"] = None  # So that a write that is cut short is never used.
    for name, buffer in _buffers(learner).items():
        dimensions = [f"{name}_{k}" for k in range(buffer.ndim)]
        group.create_array(name, data=buffer.numpy(), dimension_names=dimensions, overwrite=True)
    group.attrs["purpose"] = purpose


@torch.no_grad()
def calibrate(learner: Learner, data: TrainingSet, settings: TrainingSettings) -> None:
    """Fills the learner's buffers: from the store if it was calibrated for this model and these years, or else anew."""
    location = Path(data.archives[0].origin) / GROUP
    group = zarr.open_group(location, mode="r") if len(data.archives) == 1 and location.is_dir() else None
    if group is None or group.attrs.get("purpose") != _purpose(settings, data.years):
        learner.calibrate()
        return
    for name, buffer in _buffers(learner).items():
        buffer.copy_(torch.from_numpy(np.asarray(group[name])))


def _purpose(settings: TrainingSettings, years: tuple[int, int]) -> str:
    """All that a calibration depends on, besides the data."""
    assert settings.model
    return json.dumps([settings.model.resolved(), years], sort_keys=True)


def _buffers(learner: Learner) -> dict[str, torch.Tensor]:
    """The buffers that the weights will hold, under their names there."""
    tensors = learner.module.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, torch.nn.Parameter)}
