"""`train`: epochs of steps, with checkpoints, to a weights file."""

import logging
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from esmdriver import files, registry, weights
from esmdriver.case import pick_device
from esmdriver.errors import InputError, RunError, Stopped
from esmdriver.namelist.schema import Namelist
from esmdriver.progress import progress
from esmdriver.rundir import RunDirectory, require_same
from esmdriver.stopping import Stopper
from esmdriver.team import Team
from esmdriver.training import schema
from esmdriver.training.calibration import calibrate
from esmdriver.training.data import TrainingSet
from esmdriver.training.trainer import Trainer
from esmkernels.threads import single_threaded

FREE = ("train.directory", "train.about", "prepare", "compute")

log = logging.getLogger("esmdriver")


def train(namelist: Namelist, overrides: Iterable[str] = ()) -> Path:
    """Trains the namelist's model, or continues to, and returns the path of its weights."""
    began, settings = time.monotonic(), schema.load(namelist, overrides)
    if settings.model is None or settings.train is None:
        raise InputError("A namelist for training needs the sections 'model' and 'train'.")
    directory, device = RunDirectory(settings.train.directory), pick_device(settings.compute.device, Team())
    directory.require_free()
    if stored := directory.provenance.get("namelist"):
        require_same(
            directory.path, schema.load(stored).resolved() if "train" in stored else stored, settings.resolved(), FREE
        )
    with single_threaded(), torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(settings.train.seed)
        data = TrainingSet(settings.train.data, settings.train.years.train)
        learner = registry.component_class(settings.model.type).Learner(settings.model, data)
        trainer, checkpoint = Trainer(learner, data, settings.train, device), directory.path / "checkpoint.safetensors"
        trainer.start(checkpoint, partial(calibrate, learner, data, settings))
        stopper = Stopper(settings.compute.walltime, began)
        with directory.claimed(), stopper.listening():
            directory.begin_leg(settings.resolved(), device, {})
            stopper.mind_slurm()
            try:
                _epochs(trainer, checkpoint, stopper)
            except RunError as error:
                directory.end_leg(str(error))
                raise
            path = directory.path / "weights.safetensors"
            with trainer.optimiser.averaged():
                weights.save(
                    path,
                    settings.model.type,
                    learner.module.state_dict(),
                    learner.describe(),
                    *_card(settings, data, trainer),
                )
            directory.end_leg("finished")
    return path


def _epochs(trainer: Trainer, checkpoint: Path, stopper: Stopper) -> None:
    with progress(
        trainer.done, trainer.total, lambda step, rate: f"step {step} of {trainer.total}, {rate:.2g} a second"
    ) as bar:
        for epoch in trainer.epochs[len(trainer.curve) :]:
            while trainer.done < epoch.first + epoch.steps:
                trainer.step(epoch)
                bar(trainer.done)
                if reason := stopper.reason(1):
                    trainer.save(checkpoint)
                    raise Stopped(f"Stopped by {reason} at step {trainer.done}. Run the same command to continue.")
            entry = trainer.close(epoch)
            trainer.save(checkpoint)
            files.write_json(checkpoint.with_name("losses.json"), trainer.curve)
            log.info(
                "Epoch %(epoch)d, %(calls)d calls: loss %(train).4g in training, %(validate).4g in validation.", entry
            )


def _card(settings: schema.TrainingSettings, data: TrainingSet, trainer: Trainer) -> tuple[str, dict]:
    """What the weights say of their training: the user's words, or else what the data say of themselves."""
    assert settings.model and settings.train
    train = settings.train
    origins = {Path(archive.origin).name: archive.headers[0].attrs.get("comment", "") for archive in data.archives}
    said = " ".join(dict.fromkeys(origins.values())).strip()
    first, last = train.years.train
    about = f"A {settings.model.type} emulator trained on {', '.join(origins)}, {first} to {last}."
    about = train.about or about + (f" The data are from: {said}" if said else "")
    recipe = {key: value for key, value in train.resolved().items() if key not in ("directory", "data", "about")}
    return about, {"data": origins, **recipe, "validation_loss": trainer.curve[-1]["terms"]}
