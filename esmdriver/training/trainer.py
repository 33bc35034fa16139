"""One training's state, and its steps. A step depends only on the state and on its number."""

import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esmdriver import weights
from esmdriver.component import Model, Setup
from esmdriver.errors import InputError, RunError
from esmdriver.namelist.training import Stage, TrainSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.training.epochs import Epoch, plan_epochs
from esmdriver.training.learner import Learner
from esmdriver.training.loader import Loader
from esmdriver.training.optimiser import Optimiser
from esmdriver.training.rollout import Rollouts
from esmkernels import noise
from esmkernels.threads import parallel

log = logging.getLogger("esmdriver")

BALANCED_LOSS = 0.001  # What each term of the loss is scaled to, at `balance_after`.
VALIDATION_STEP = -1  # The step whose noise every validation uses, so that their losses can be compared.


class Trainer:
    """Takes a training's steps, validates, and saves and restores its state.

    Every process holds the whole state, and takes its share of each batch's samples.
    `make_model` turns the learner's module into a component, for rollouts.
    """

    def __init__(
        self,
        learner: Learner,
        make_model: Callable[[Any, Setup], Model],
        data: TrainingSet,
        settings: TrainSettings,
        setup: Setup,
        communicator: Communicator,
    ) -> None:
        self.learner = learner
        self.loader = Loader(data, setup.device)
        self._make_model = make_model
        self._settings = settings
        self._setup = setup
        self._communicator = communicator
        self._windows = lru_cache(2)(data.windows)
        self._micro_batch = settings.micro_batch or (settings.batch if setup.device.type == "cuda" else 1)

        self.epochs = plan_epochs(settings, [self._count_samples(stage) for stage in settings.stages])
        self.total = sum(epoch.steps for epoch in self.epochs)
        self.done = 0  # The steps that have been taken.
        self.curve: list[dict[str, Any]] = []  # An entry of losses.json for each finished epoch.
        self._loss_sum = 0.0  # Over this epoch's steps so far.
        self._term_weights = dict.fromkeys(learner.terms, 1.0)

    def _count_samples(self, stage: Stage) -> int:
        """The windows that a stage can train on. It fails now, and not after an epoch, if it has none to validate."""
        length = self.learner.window(stage)
        self._windows(length, self._settings.years.validation)
        return len(self._windows(length, self._settings.years.train))

    def start(self, checkpoint: Path, prepare: Callable[[], None]) -> None:
        """Restores the checkpoint's state or, if there is none, starts from what `prepare` puts in the module."""
        saved = None
        if checkpoint.exists():
            saved = self._restore(checkpoint)
        else:
            prepare()
        self.optimiser = Optimiser(self.learner.module.to(self._setup.device), self._settings)
        if saved:
            self.optimiser.restore(saved.under("optimiser/"))
        if self._settings.rollout:  # Fail now if the validation years are too short for one.
            self._windows(self._rollouts().length, self._settings.years.validation)

    def _restore(self, checkpoint: Path) -> Snapshot:
        """Restores all but the optimiser, which is yet to be built, and returns the checkpoint's tensors."""
        tensors, card, _ = weights.read(str(checkpoint))
        if "checksum" in card and card["checksum"] != _checksum(tensors):
            raise InputError(
                f"{checkpoint} is damaged: it does not match its checksum. Put back a copy, or start anew."
            )
        self.done = card["done"]
        self.curve = card["curve"]
        self._loss_sum = card["running"]
        self._term_weights = dict(zip(self._term_weights, tensors["balance"].tolist()))
        saved = Snapshot(tensors)
        self.learner.module.load_state_dict(saved.under("module/"))
        return saved

    def save(self, checkpoint: Path) -> None:
        """Writes all that is needed to continue with bit-identical results."""
        parts = {"module": self.learner.module.state_dict(), "optimiser": self.optimiser.state()}
        tensors = {f"{part}/{key}": value for part, state in parts.items() for key, value in state.items()}
        tensors["balance"] = torch.tensor(list(self._term_weights.values()))
        card = {
            "format": weights.FORMAT,
            "done": self.done,
            "running": self._loss_sum,
            "curve": self.curve,
            "checksum": _checksum(tensors),
        }
        weights.write(checkpoint, tensors, card)

    def steps(self, epoch: Epoch) -> Iterator[None]:
        """Takes the epoch's remaining steps, and yields after each."""
        settings = self._settings
        length = self.learner.window(epoch.stage)
        windows = _shuffled(self._windows(length, settings.years.train), seed=[settings.seed, epoch.first_step])
        micro_batches = self._own_micro_batches(range(settings.batch))
        remaining = range(self.done - epoch.first_step, epoch.steps)
        groups = (
            [windows[(step * settings.batch + samples) % len(windows)] for samples in micro_batches]
            for step in remaining
        )
        stream = self.loader.stream(groups, length)
        for _ in remaining:
            self._step(epoch, stream, micro_batches)
            yield

    def _step(self, epoch: Epoch, stream: Iterator[list[Batch]], micro_batches: list[np.ndarray]) -> None:
        parameters = self.optimiser.parameters
        has_gradient = [False] * len(parameters)

        def loss_and_gradient(terms: dict[str, Tensor]) -> Tensor:
            """One flat tensor, so that the processes need only one exchange."""
            loss = self._weighted_loss(terms)
            # Checkpointing repeats calls, which must see this thread's choice of kernels on a GPU too.
            with torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            has_gradient[:] = [gradient is not None for gradient in gradients]
            return torch.cat([loss.detach()[None], *(x.flatten() for x in gradients if x is not None)])

        with self._communicator.together():
            total = self._sum_over_samples(next(stream), micro_batches, epoch.stage, self.done, loss_and_gradient)
        mean = self._communicator.all_reduce(total.div_(self._settings.batch))
        loss, sum_of_all = torch.stack([mean[0], mean.sum()]).tolist()
        if not math.isfinite(sum_of_all):
            raise RunError(f"The loss is not finite at step {self.done}. Train in a new directory with a lower 'rate'.")
        gradients = _unflattened(mean[1:], parameters, has_gradient)
        self.optimiser.step(gradients, epoch.rate(self.done), epoch.averaging)
        self.done += 1
        self._loss_sum += loss

    def finish_epoch(self, epoch: Epoch) -> dict[str, Any]:
        """Validates the averaged weights, and returns the epoch's new entry in `curve`."""
        stage = epoch.stage
        rollout = self._settings.rollout
        with self.optimiser.averaged(), torch.no_grad():
            terms = self._validate(stage)
            entry: dict[str, Any] = {
                "epoch": len(self.curve) + 1,
                "stage": epoch.stage_number,
                "part": stage.part,
                "calls": stage.calls,
                "train": self._loss_sum / epoch.steps,
                "validate": float(self._weighted_loss(terms)),
                "terms": {name: float(value) for name, value in terms.items()},
            }
            ends_stage = epoch.number == stage.epochs - 1
            if rollout and (ends_stage or (epoch.number + 1) % rollout.every == 0):
                entry["rollout"] = self._roll_out(rollout.starts)
        self.curve.append(entry)
        self._loss_sum = 0.0
        if len(self.curve) == self._settings.balance_after:
            self._balance(terms)
            if self._communicator.is_root:
                log.info("After epoch %d, `balance_after` rescales the loss to %g.", len(self.curve), BALANCED_LOSS)
        return entry

    def _balance(self, terms: dict[str, Tensor]) -> None:
        """Weights the terms so that their validation losses are equal, but none over 1000 times another."""
        losses = torch.stack(list(terms.values()))
        least = 1e-3 * float(losses.max()) + 1e-12
        self._term_weights.update(zip(terms, (BALANCED_LOSS / losses.clamp(min=least)).tolist()))

    def _weighted_loss(self, terms: dict[str, Tensor]) -> Tensor:
        values = torch.stack(list(terms.values())).float()
        return (values * values.new_tensor([self._term_weights[name] for name in terms])).mean()

    def _validation_windows(self, length: int, count: int) -> np.ndarray:
        return _shuffled(self._windows(length, self._settings.years.validation), seed=0)[:count]

    def _validate(self, stage: Stage) -> dict[str, Tensor]:
        """The mean of each term of the loss, over the validation samples."""
        length = self.learner.window(stage)
        batch = self._settings.batch
        windows = self._validation_windows(length, self._settings.validation_samples)
        numbers = range(len(windows))
        groups = [self._own_micro_batches(numbers[first : first + batch]) for first in numbers[::batch]]
        groups = [group for group in groups if group]  # A short last batch may leave this process no sample.
        names: list[str] = []

        def stacked(terms: dict[str, Tensor]) -> Tensor:
            names[:] = terms
            return torch.stack(list(terms.values()))

        with self._communicator.together():
            stream = self.loader.stream(([windows[samples] for samples in group] for group in groups), length)
            own_sums = [
                self._sum_over_samples(batches, group, stage, VALIDATION_STEP, stacked).cpu()
                for batches, group in zip(stream, groups)
            ]
        all_sums = [x for sums in self._communicator.all_gather(own_sums) for x in sums]
        means = torch.stack(all_sums).sum(0) / len(windows)
        return dict(zip(self._communicator.broadcast(names), means))

    def _rollouts(self) -> Rollouts:
        assert self._settings.rollout
        setup = Setup(self._setup.calendar, start=0, stop=0, device=self._setup.device, precision="float32")
        return Rollouts(self._make_model(self.learner.module, setup), setup, self._settings.rollout)

    def _roll_out(self, starts: int) -> dict[str, Any]:
        communicator = self._communicator
        rollouts = self._rollouts()
        windows = self._validation_windows(rollouts.length, starts)
        with communicator.together():
            groups = ([window[None]] for window in windows[communicator.rank :: communicator.size])
            total = rollouts.sums(batch for (batch,) in self.loader.stream(groups, rollouts.length))
        return rollouts.report(communicator.all_reduce(total) / len(windows))

    def _own_micro_batches(self, samples: range) -> list[np.ndarray]:
        """This process's share of the samples' numbers, in micro-batches."""
        own = np.array(samples[self._communicator.rank :: self._communicator.size])
        return [own[first : first + self._micro_batch] for first in range(0, len(own), self._micro_batch)]

    def _sum_over_samples(
        self,
        batches: Sequence[Batch],
        samples: Sequence[np.ndarray],
        stage: Stage,
        step: int,
        from_terms: Callable[[dict[str, Tensor]], Tensor],
    ) -> Tensor:
        """Sums what `from_terms` makes of the loss, over micro-batches whose samples have these numbers.

        On a CPU each core takes whole micro-batches, which are then summed in their order.
        """
        device = self._setup.device
        mixed_precision = self._setup.precision == "bfloat16" and torch.is_grad_enabled()
        results = {}

        def work(k: int) -> None:
            def draw(label: str, *shape: int) -> Tensor:
                return noise.normal((self._settings.seed, "train", label), samples[k].tolist(), step, shape, device)

            with torch.autocast(device.type, torch.bfloat16, enabled=mixed_precision):
                terms = self.learner.loss(batches[k], stage, draw)
            results[k] = from_terms(terms) * len(samples[k])

        if device.type == "cpu":
            parallel(work, len(samples))
        else:
            for k in range(len(samples)):
                work(k)
        return sum((results[k] for k in range(1, len(samples))), results[0])


def _shuffled(windows: np.ndarray, seed: int | list[int]) -> np.ndarray:
    return windows[np.random.default_rng(seed).permutation(len(windows))]


def _unflattened(flat: Tensor, parameters: Sequence[Tensor], present: Sequence[bool]) -> list[Tensor | None]:
    """A piece of `flat` for each parameter that is present in it, and None for the others."""
    sizes = [parameter.numel() for parameter, has_piece in zip(parameters, present) if has_piece]
    pieces = iter(flat.split(sizes))
    return [
        next(pieces).view(parameter.shape) if has_piece else None for parameter, has_piece in zip(parameters, present)
    ]


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for _, tensor in sorted(tensors.items()):
        total = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).numpy().tobytes(), total)
    return total
