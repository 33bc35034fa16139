"""A training set's normalisation and masks, which `prepare` stores in it so that `train` need not read it twice.

The first model's are the store's group `normalisation`. Those of other models, or of other years, are files that do
not count in the store's fingerprint, so that adding them does not stop a training that has begun.
"""

import json
from pathlib import Path

import numpy as np
import torch
import zarr

from esmdriver import files, registry, weights
from esmdriver.namelist.training import TrainingSettings
from esmdriver.rundir.completeness import NOTES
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
    further = _further_file(path, purpose)
    if group.attrs.get("purpose") == purpose or further.exists():
        return
    data = TrainingSet([str(path)], years, cache_bytes=0)
    learner = registry.component_class(settings.model.type).Learner(settings.model, data)
    learner.calibrate()
    if group.attrs.get("purpose"):
        weights.write(further, _buffers(learner), {"format": weights.FORMAT, "purpose": purpose})
        return
    for name, buffer in _buffers(learner).items():
        dimensions = [f"{name}_{k}" for k in range(buffer.ndim)]
        group.create_array(name, data=buffer.numpy(), dimension_names=dimensions, overwrite=True)
    group.attrs["purpose"] = purpose  # Last, so that a write that is cut short is never used.


def forget_calibrations(path: Path, from_year: int) -> None:
    """Drops those of a store's calibrations whose years reach a year in which it is about to get more records."""
    if (path / GROUP).is_dir():
        group = zarr.open_group(path / GROUP, mode="a")
        purpose = group.attrs.get("purpose")
        if purpose and _last_year(str(purpose)) >= from_year:
            group.attrs["purpose"] = None
    for file in (path / NOTES).glob(f"{GROUP}-*.safetensors"):
        if int(file.name.split("-")[1]) >= from_year:
            file.unlink()


@torch.no_grad()
def calibrate(learner: Learner, data: TrainingSet, settings: TrainingSettings) -> None:
    """Fills the learner's buffers: from the store if it was calibrated for this model and these years, or else anew."""
    path = Path(data.archives[0].origin)
    purpose = _purpose(settings, data.years)
    group = zarr.open_group(path / GROUP, mode="r") if len(data.archives) == 1 and (path / GROUP).is_dir() else None
    further = _further_file(path, purpose)
    if group is not None and group.attrs.get("purpose") == purpose:
        for name, buffer in _buffers(learner).items():
            buffer.copy_(torch.from_numpy(np.asarray(group[name])))
    elif group is not None and further.exists():
        stored, _, _ = weights.read(str(further))
        for name, buffer in _buffers(learner).items():
            buffer.copy_(stored[name])
    else:
        learner.calibrate()


def _further_file(store: Path, purpose: str) -> Path:
    return store / NOTES / f"{GROUP}-{_last_year(purpose)}-{files.checksum_of(purpose)[:16]}.safetensors"


def _last_year(purpose: str) -> int:
    _, (_, last) = json.loads(purpose)
    return int(last)


def _purpose(settings: TrainingSettings, years: tuple[int, int]) -> str:
    """All that a calibration depends on, besides the data."""
    assert settings.model
    return json.dumps([settings.model.resolved(), years], sort_keys=True)


def _buffers(learner: Learner) -> dict[str, torch.Tensor]:
    """The buffers that the weights will hold, under their names there."""
    tensors = learner.module.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, torch.nn.Parameter)}
