"""`train`: epochs of steps, with checkpoints, to a weights file."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from esmdriver import hub, registry, weights
from esmdriver.component import Setup
from esmdriver.errors import InputError, Stopped
from esmdriver.namelist import training as schema
from esmdriver.namelist.schema import Namelist
from esmdriver.namelist.stored import read_provenance
from esmdriver.namelist.values import ComponentSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.devices import pick_device
from esmdriver.parallel.launch import communicator_for
from esmdriver.rundir import fingerprints
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import earlier_settings, recording_the_end
from esmdriver.runtime.downloads import kept_commits, shared_commits
from esmdriver.runtime.kernels import choice_for, log_failures, using_kernels
from esmdriver.runtime.stopping import Stopper
from esmdriver.sources.archive import releasing_files
from esmdriver.training.calibration import calibrate
from esmdriver.training.data import TrainingSet
from esmdriver.training.final_weights import require_own_weights, save_weights
from esmdriver.training.learner import Learner
from esmdriver.training.losses import require_own_losses, write_losses
from esmdriver.training.trainer import Trainer
from esmdriver.utils.progress import progress
from esmkernels.backends import current_choice
from esmkernels.names import describe_kernels
from esmkernels.precision import torch_precision
from esmkernels.threads import single_threaded

FREE = ("train.directory", "train.about", "prepare", "compute")  # The keys that may change while a training goes on.
SAVE_EVERY = 600  # Seconds, within an epoch.
CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "weights.safetensors"

log = logging.getLogger("esmdriver")


def train(namelist: Namelist, overrides: Iterable[str] = ()) -> Path:
    """Trains the emulator that a namelist's sections `model` and `train` describe, and returns the path of its weights.

    `namelist` and `overrides` are as for `run`. After an interruption the same call continues the training.
    """
    began = time.monotonic()
    settings = schema.load(namelist, overrides)
    if settings.model is None or settings.train is None:
        raise InputError("A namelist for training needs the sections 'model' and 'train'.")
    _keep_earlier_defaults(settings.train)
    _inherit_model_keys(settings.model, settings.train)
    gpus = 0 if settings.compute.device == "cpu" else torch.cuda.device_count()
    processes = min(settings.compute.processes or 1, settings.train.batch)
    if gpus:
        processes = min(processes, gpus)
    stopper = Stopper(settings.compute.walltime, began)
    with stopper.listening(), communicator_for(settings, processes, _assist) as communicator:
        return _train_leg(settings, communicator, stopper)


def _keep_earlier_defaults(settings: schema.TrainSettings) -> None:
    """A training goes on with the defaults that it began with, whatever this release's are."""
    stored = read_provenance(Path(settings.directory)).get("namelist", {})
    if "train" in stored:
        settings.take_defaults(schema.with_averages(stored)["train"])


def _inherit_model_keys(recipe: ComponentSettings, settings: schema.TrainSettings) -> None:
    """Gives any `INHERITED` keys that the namelist leaves out the values of the model that is taken up."""
    keys = set(getattr(recipe, "INHERITED", ())) - recipe.model_fields_set
    earlier = read_provenance(Path(settings.directory)).get("namelist", {}).get("model")
    if keys and not earlier and settings.weights:
        earlier = weights.load(settings.weights, recipe.type).model.get("recipe")
    for key in keys & set(earlier or ()):
        recipe.__dict__[key] = earlier[key]  # Settings are frozen.


def _assist(namelist: Namelist, communicator: Communicator, stopper: Stopper) -> None:
    """The work of each process that `train` starts."""
    _train_leg(schema.load(namelist), communicator, stopper)


def _train_leg(settings: schema.TrainingSettings, communicator: Communicator, stopper: Stopper) -> Path:
    """Trains until the end or a stop. Every process calls this, and only the root writes."""
    assert settings.model and settings.train
    kernels = choice_for(settings.compute.kernels)
    with communicator.together():
        kept = kept_commits(settings.train.directory)
    with (
        hub.keeping(shared_commits(settings.train, kept, communicator)),
        single_threaded(),
        torch.random.fork_rng([]),
        torch.enable_grad(),
        using_kernels(kernels),
        releasing_files(),
        ExitStack() as stack,
    ):
        with communicator.together():
            directory = RunDirectory(settings.train.directory, settings.resolved())
            device = pick_device(settings.compute.device, communicator)
            earlier_settings(directory, settings, lambda stored: schema.load(schema.with_averages(stored)), FREE)
            start = _starting_weights(directory, settings)
            if communicator.size > settings.train.batch:
                raise InputError(f"{communicator.size} processes cannot share a batch of {settings.train.batch}.")
            torch.default_generator.manual_seed(settings.train.seed)
            data = TrainingSet(settings.train.data, settings.train.years.train)
            inputs = _unchanged_inputs(directory, data) if communicator.is_root else {}

            checkpoint = directory.path / CHECKPOINT
            weights_path = directory.path / WEIGHTS
            if weights_path.exists() and not checkpoint.exists():
                log.info("The training in %s is already complete.", directory.path)
                return weights_path

            component = registry.component_class(settings.model.type)
            learner = component.Learner(settings.model, data)
            learner.plan(settings.train.stages, start)
            precision = directory.provenance.get("precision") or _precision(settings.compute.precision, device)
            stack.enter_context(torch_precision(precision, device))
            setup = Setup(data.calendar, start=0, stop=0, device=device, precision=precision)
            trainer = Trainer(learner, component.around, data, settings.train, setup, communicator)
            stack.callback(trainer.loader.close)
            trainer.start(checkpoint, prepare=partial(_prepare_module, learner, start, data, settings))
            require_own_losses(directory.path, trainer.curve)

        with communicator.together():
            if communicator.is_root:
                stack.enter_context(directory.claimed())
                _begin_leg(
                    directory,
                    settings,
                    setup,
                    processes=communicator.size,
                    epochs_before=len(trainer.curve),
                    start=start,
                    inputs=inputs,
                )
                log.info("Training on %s, in %s, with %s.", device, precision, describe_kernels(kernels.disabled))
                stopper.mind_slurm()

        with recording_the_end(
            directory, communicator.is_root, lambda: {"reference_kernels": sorted(kernels.disabled)}
        ):
            _run_epochs(trainer, directory.path, stopper, communicator)
            with communicator.together(), trainer.optimiser.averaged():
                if communicator.is_root:
                    require_own_weights(weights_path, learner)
                    write_losses(directory.path, trainer.curve)
                    save_weights(weights_path, settings, data, trainer, start)
    return weights_path


def _starting_weights(directory: RunDirectory, settings: schema.TrainingSettings) -> weights.Weights | None:
    """The weights that are fine-tuned, if any. They must be those that the training began with."""
    assert settings.model and settings.train
    if not settings.train.weights:
        return None
    start = weights.load(settings.train.weights, settings.model.type)
    recorded = directory.provenance.get("weights", {})
    if start.location in recorded and recorded[start.location] != start.checksum:
        raise InputError(
            f"{start.location} has changed since the training started. Put it back, or use a new directory."
        )
    return start


def _unchanged_inputs(directory: RunDirectory, data: TrainingSet) -> Mapping[str, Any]:
    """The fingerprint of each file of data. They must be those that the training began with."""
    inputs = fingerprints.in_full({path: found for archive in data.archives for path, found in archive.inputs.items()})
    if changed := fingerprints.changed(directory.provenance.get("inputs", {}), inputs):
        raise InputError(f"{changed[0]} has changed since the training began. Put it back, or use a new directory.")
    return inputs


def _precision(asked: str, device: torch.device) -> str:
    """The precision to train in. Gradients need the range of bfloat16, so that serves for both 16-bit types."""
    if device.type != "cuda":
        return "bfloat16" if asked == "bfloat16" else "float32"
    if asked in ("float32", "tf32"):
        return asked
    return "bfloat16" if torch.cuda.is_bf16_supported(False) else "float32"


def _prepare_module(
    learner: Learner, start: weights.Weights | None, data: TrainingSet, settings: schema.TrainingSettings
) -> None:
    """Fills the module of a new training: from the weights that it starts from, or else by calibrating it."""
    if start:
        with start.reading():
            learner.module.load_state_dict(start.tensors)
    else:
        calibrate(learner, data, settings)


def _begin_leg(
    directory: RunDirectory,
    settings: schema.TrainingSettings,
    setup: Setup,
    *,
    processes: int,
    epochs_before: int,
    start: weights.Weights | None,
    inputs: Mapping[str, Any],
) -> None:
    """Records this leg in the directory's provenance."""
    earlier_legs = directory.provenance.get("legs", [])
    directory.begin_leg(
        settings.resolved(),
        setup.device,
        {"processes": processes, "epochs_before": epochs_before},
        precision=setup.precision,
        weights={start.location: start.checksum} if start else {},
        commits=hub.commits_in_use(),
        inputs=inputs,
    )
    if earlier_legs and earlier_legs[-1].get("processes", 1) != processes:
        log.warning("The number of processes has changed, so the training will not match an unbroken one.")


class _Checkpointer:
    """Saves a training's checkpoint and its losses, and times that."""

    def __init__(self, trainer: Trainer, directory: Path, writes: bool) -> None:
        self._trainer = trainer
        self._directory = directory
        self._writes = writes
        self._last_saved = time.monotonic()
        self.seconds = 0.0  # How long the last save took.

    def is_due(self) -> bool:
        return time.monotonic() > self._last_saved + SAVE_EVERY

    def save(self) -> None:
        began = time.monotonic()
        if self._writes:
            self._trainer.save(self._directory / CHECKPOINT)
            write_losses(self._directory, self._trainer.curve)
        self._last_saved = time.monotonic()
        self.seconds = self._last_saved - began


def _run_epochs(trainer: Trainer, directory: Path, stopper: Stopper, communicator: Communicator) -> None:
    """Takes the remaining steps. It saves after each epoch, now and then within one, and before it stops."""
    checkpointer = _Checkpointer(trainer, directory, writes=communicator.is_root)

    def describe(calls: float, rate: float) -> str:
        return f"step {trainer.done} of {trainer.total}, {rate:.3g} calls a second"

    # Progress is counted in calls, because a step takes longer in a stage with a longer rollout.
    remaining = trainer.epochs[len(trainer.curve) :]
    last = trainer.epochs[-1].calls_before(trainer.total)
    first = remaining[0].calls_before(trainer.done) if remaining else last
    stopper.start()
    with progress(first, last, describe, communicator.is_root) as show_progress:
        for epoch in remaining:
            for _ in trainer.steps(epoch):
                show_progress(epoch.calls_before(trainer.done))
                log_failures(current_choice())
                seconds_to_stop = 2 * checkpointer.seconds + 1
                reason = communicator.first_not_none(stopper.reason(seconds_to_stop))
                if reason or checkpointer.is_due():
                    checkpointer.save()
                if reason:
                    message = f"Stopped by {reason} at step {trainer.done}. Run the same command to continue."
                    raise Stopped(message, reason)
            entry = trainer.finish_epoch(epoch)
            log_failures(current_choice())
            checkpointer.save()
            if communicator.is_root:
                log.info(
                    "Epoch %(epoch)d, %(calls)d calls: loss %(train).4g in training, %(validate).4g in validation.",
                    entry,
                )
