"""`train`: epochs of steps, with checkpoints, to a weights file."""

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from esmdriver import files, registry, weights
from esmdriver.component import Setup
from esmdriver.errors import InputError, Stopped
from esmdriver.namelist import training as schema
from esmdriver.namelist.schema import Namelist
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.devices import pick_device
from esmdriver.parallel.launch import communicator_for
from esmdriver.rundir import fingerprints
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import earlier_settings, recording_the_end
from esmdriver.runtime.kernels import choice_for, describe_kernels, log_failures, using_kernels
from esmdriver.runtime.stopping import Stopper
from esmdriver.sources.archive import releasing_files
from esmdriver.training.calibration import calibrate
from esmdriver.training.data import TrainingSet
from esmdriver.training.learner import Learner
from esmdriver.training.trainer import Trainer
from esmdriver.utils.progress import progress
from esmkernels.backends import current_choice
from esmkernels.precision import torch_precision
from esmkernels.threads import single_threaded

FREE = ("train.directory", "train.about", "prepare", "compute")
SAVE_EVERY = 600  # Seconds, within an epoch.

log = logging.getLogger("esmdriver")


def train(namelist: Namelist, overrides: Iterable[str] = ()) -> Path:
    """Trains the namelist's model, or continues to, and returns the path of its weights."""
    began, settings = time.monotonic(), schema.load(namelist, overrides)
    if settings.model is None or settings.train is None:
        raise InputError("A namelist for training needs the sections 'model' and 'train'.")
    gpus = 0 if settings.compute.device == "cpu" else torch.cuda.device_count()
    size = min(settings.compute.processes or 1, settings.train.batch, gpus or settings.train.batch)
    stopper = Stopper(settings.compute.walltime, began)
    with stopper.listening(), communicator_for(settings, size, _assist) as communicator:
        return _train_leg(settings, communicator, stopper)


def _assist(namelist: Namelist, communicator: Communicator, stopper: Stopper) -> None:
    _train_leg(schema.load(namelist), communicator, stopper)


def _train_leg(settings: schema.TrainingSettings, communicator: Communicator, stopper: Stopper) -> Path:
    """What each process does. Only the leader writes."""
    assert settings.model and settings.train
    kernels = choice_for(settings.compute.kernels)
    with (
        single_threaded(),
        torch.random.fork_rng([]),
        torch.enable_grad(),
        using_kernels(kernels),
        releasing_files(),
        ExitStack() as stack,
    ):
        with communicator.together():
            directory, device = (
                RunDirectory(settings.train.directory, settings.resolved()),
                pick_device(settings.compute.device, communicator),
            )
            checkpoint = directory.path / "checkpoint.safetensors"
            start = _require_same_training(directory, settings)
            if communicator.size > settings.train.batch:
                raise InputError(f"{communicator.size} processes cannot share a batch of {settings.train.batch}.")
            torch.default_generator.manual_seed(settings.train.seed)
            data = TrainingSet(settings.train.data, settings.train.years.train)
            inputs = {path: mark for archive in data.archives for path, mark in archive.inputs.items()}
            inputs = fingerprints.in_full(inputs) if communicator.is_root else {}
            if communicator.is_root and (
                changed := fingerprints.changed(directory.provenance.get("inputs", {}), inputs)
            ):
                raise InputError(
                    f"{changed[0]} has changed since the training began. Put it back, or use a new directory."
                )
            path = directory.path / "weights.safetensors"
            if not checkpoint.exists() and path.exists():
                log.info("The training in %s is already complete.", directory.path)
                return path
            component = registry.component_class(settings.model.type)
            learner = component.Learner(settings.model, data)
            learner.plan(settings.train.stages, start)
            precision = directory.provenance.get("precision") or _precision(settings.compute.precision, device)
            stack.enter_context(torch_precision(precision, device))
            setup = Setup(data.calendar, 0, 0, device, precision)
            trainer = Trainer(learner, component.around, data, settings.train, setup, communicator)
            stack.callback(trainer.loader.close)
            trainer.start(
                checkpoint, partial(_adopt, learner, start) if start else partial(calibrate, learner, data, settings)
            )
        with communicator.together():
            if communicator.is_root:
                stack.enter_context(directory.claimed())
                facts: dict[str, Any] = {
                    "precision": precision,
                    "weights": {start.location: start.checksum} if start else {},
                }
                facts["inputs"] = inputs
                legs = directory.provenance.get("legs", [])
                directory.begin_leg(settings.resolved(), device, {"processes": communicator.size}, **facts)
                if legs and legs[-1].get("processes", 1) != communicator.size:
                    log.warning("The number of processes has changed, so the training will not match an unbroken one.")
                log.info("Training on %s, in %s, with %s.", device, precision, describe_kernels(kernels.avoided))
                stopper.mind_slurm()
        with recording_the_end(directory, communicator.is_root, lambda: {"reference_kernels": sorted(kernels.avoided)}):
            _epochs(trainer, checkpoint, stopper, communicator)
            with communicator.together(), trainer.optimiser.averaged():
                if communicator.is_root:
                    _require_own_weights(path, learner)
                    files.write_json(checkpoint.with_name("losses.json"), trainer.curve)
                    card = _card(settings, data, trainer, start)
                    weights.save(path, settings.model.type, learner.module.state_dict(), learner.describe(), *card)
    return path


def _require_same_training(directory: RunDirectory, settings: schema.TrainingSettings) -> weights.Weights | None:
    """Returns the weights that it starts from, if any."""
    assert settings.model and settings.train
    earlier_settings(directory, settings, schema.load, FREE)
    if not settings.train.weights:
        return None
    start = weights.load(settings.train.weights, settings.model.type)
    if directory.provenance.get("weights", {}).get(start.location, start.checksum) != start.checksum:
        raise InputError(
            f"{start.location} has changed since the training started. Put it back, or use a new directory."
        )
    return start


def _require_own_weights(path: Path, learner: Learner) -> None:
    """A finished training writes its weights again, for their description. It must not replace any others."""
    if not path.exists():
        return
    with suppress(InputError):
        found, own = weights.read(str(path))[0], learner.module.state_dict()
        if found.keys() == own.keys() and all(found[key].equal(own[key].cpu()) for key in own):
            return
    raise InputError(f"{path} exists, and is not this training's weights. Move it away.")


def _adopt(learner: Learner, start: weights.Weights) -> None:
    with start.reading():
        learner.module.load_state_dict(start.tensors)


def _precision(asked: str, device: torch.device) -> str:
    """Gradients need the range of bfloat16, so that serves for both 16-bit types."""
    if device.type == "cuda" and asked in ("float32", "tf32"):
        return asked
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(False) else "float32"
    return "bfloat16" if asked == "bfloat16" else "float32"


def _epochs(trainer: Trainer, checkpoint: Path, stopper: Stopper, communicator: Communicator) -> None:
    saved, cost = time.monotonic(), 0.0

    def save() -> None:
        nonlocal saved, cost
        began = time.monotonic()
        if communicator.is_root:
            trainer.save(checkpoint)
            files.write_json(checkpoint.with_name("losses.json"), trainer.curve)
        saved, cost = time.monotonic(), time.monotonic() - began

    def describe(step: float, rate: float) -> str:
        return f"step {step} of {trainer.total}, {rate:.2g} a second"

    stopper.start()
    with progress(trainer.done, trainer.total, describe, communicator.is_root) as bar:
        for epoch in trainer.epochs[len(trainer.curve) :]:
            for _ in trainer.steps(epoch):
                bar(trainer.done)
                log_failures(current_choice())
                reason = communicator.first_not_none(stopper.reason(2 * cost + 1))
                if reason or time.monotonic() > saved + SAVE_EVERY:
                    save()
                if reason:
                    raise Stopped(
                        f"Stopped by {reason} at step {trainer.done}. Run the same command to continue.", reason
                    )
            entry = trainer.close(epoch)
            log_failures(current_choice())
            save()
            if communicator.is_root:
                log.info(
                    "Epoch %(epoch)d, %(calls)d calls: loss %(train).4g in training, %(validate).4g in validation.",
                    entry,
                )


def _card(
    settings: schema.TrainingSettings, data: TrainingSet, trainer: Trainer, start: weights.Weights | None
) -> tuple[str, dict]:
    """What the weights say of their training: the user's words, or else what the data say of themselves."""
    assert settings.model and settings.train
    train = settings.train
    origins = {Path(archive.origin).name: archive.headers[0].attrs.get("comment", "") for archive in data.archives}
    said = " ".join(dict.fromkeys(origins.values())).strip()
    first, last = train.years.train
    about = f"A {settings.model.type} emulator trained on {', '.join(origins)}, {first} to {last}."
    about += f" The data are from: {said}" if said else ""
    about = train.about or about + (f" It was fine-tuned from: {start.about}" if start else "")
    recipe = {key: value for key, value in train.resolved().items() if key not in ("directory", "data", "about")}
    recipe |= {"weights": {"sha256": start.checksum, "training": start.training}} if start else {}
    return about, {"data": origins, **recipe, "validation_loss": trainer.curve[-1]["terms"]}
