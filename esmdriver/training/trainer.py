"""One training's state, and its steps. A step depends only on the state and on its number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from esmdriver import weights
from esmdriver.errors import RunError
from esmdriver.snapshot import Snapshot
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.training.optimiser import Optimiser
from esmdriver.training.schema import Stage, TrainSettings
from esmkernels import noise
from esmkernels.threads import parallel

WARM_UP = 0.03  # The share of a stage over which the rate rises. It then falls to zero as a cosine.


class Learner(Protocol):
    """A trainable component's `Learner`, built from its `Recipe` and the `TrainingSet`."""

    module: nn.Module  # Its state is what the weights file holds.
    terms: list[str]  # The parts of the loss, which the loop balances.

    def window(self, stage: Stage) -> int:
        """The records in one sample."""

    def calibrate(self) -> None:
        """Fills the module's buffers, such as normalisation and masks, from the data."""

    def loss(self, batch: Batch, stage: Stage, noise: Callable[..., Tensor]) -> Tensor:
        """Each term's mean over the batch. `noise(*shape)` gives standard normal `(sample, *shape)`."""

    def describe(self) -> dict[str, Any]:
        """What the component needs to build the module again."""


@dataclass(frozen=True)
class Epoch:
    stage: Stage
    number: int  # Within its stage.
    first: int  # Its first step, counted over the whole training.
    steps: int
    averaging: bool


class Trainer:
    def __init__(self, learner: Learner, data: TrainingSet, settings: TrainSettings, device: torch.device) -> None:
        self.learner, self._data, self._settings, self._device = learner, data, settings, device
        self._windows = lru_cache(2)(data.windows)
        self.epochs: list[Epoch] = []
        self.total = 0
        for k, stage in enumerate(settings.stages):
            self._windows(learner.window(stage), settings.years.validation)
            samples = settings.samples or len(self._windows(learner.window(stage), settings.years.train))
            steps, average = math.ceil(samples / settings.batch), k > 0 if stage.average is None else stage.average
            for number in range(stage.epochs):
                # Averaging begins after one epoch of warming up, and goes on through later stages.
                averaging = average and (number > 0 or (bool(self.epochs) and self.epochs[-1].averaging))
                self.epochs.append(Epoch(stage, number, self.total, steps, averaging))
                self.total += steps
        self.done, self.running = 0, 0.0  # Steps, and the sum of this epoch's losses.
        self.curve: list[dict[str, Any]] = []
        self.balance = torch.ones(len(learner.terms))

    def start(self, checkpoint: Path, calibrate: Callable[[], None]) -> None:
        stored = None
        if checkpoint.exists():
            tensors, card, _ = weights.read(str(checkpoint))
            stored, self.balance = Snapshot(tensors), tensors["balance"]
            self.done, self.running, self.curve = card["done"], card["running"], card["curve"]
            self.learner.module.load_state_dict(stored.under("module/"))
        else:
            calibrate()
        self.optimiser = Optimiser(self.learner.module.to(self._device), self._settings)
        if stored:
            self.optimiser.restore(stored.under("optimiser/"))

    def save(self, checkpoint: Path) -> None:
        parts = {"module": self.learner.module.state_dict(), "optimiser": self.optimiser.state()}
        tensors = {f"{part}/{key}": value for part, state in parts.items() for key, value in state.items()}
        card = {"format": weights.FORMAT, "done": self.done, "running": self.running, "curve": self.curve}
        weights.write(checkpoint, tensors | {"balance": self.balance}, card)

    def step(self, epoch: Epoch) -> None:
        settings, stage, place = self._settings, epoch.stage, self.done - epoch.first
        windows = self._windows(self.learner.window(stage), settings.years.train)
        order = np.random.default_rng([settings.seed, epoch.first]).permutation(len(windows))
        chosen = windows[order.take(range(place * settings.batch, (place + 1) * settings.batch), mode="wrap")]
        parameters, balance = self.optimiser.parameters, self.balance.to(self._device)

        def gradients(terms: Tensor) -> list[Tensor]:
            loss = (terms * balance).mean()
            return [loss.detach(), *torch.autograd.grad(loss, parameters, materialize_grads=True)]

        loss, *mean = self._average(chosen, stage, self.done, gradients)
        if not all(tensor.isfinite().all() for tensor in (loss, *mean)):
            raise RunError(f"The loss is not finite at step {self.done}. Train in a new directory with a lower 'rate'.")
        share = (epoch.number * epoch.steps + place + 0.5) / (stage.epochs * epoch.steps)
        rate = stage.rate * min(share / WARM_UP, 1) * (1 + math.cos(math.pi * share)) / 2
        self.optimiser.step(mean, rate, epoch.averaging)
        self.done, self.running = self.done + 1, self.running + float(loss)

    def close(self, epoch: Epoch) -> dict[str, Any]:
        """Validates, and sets each term's weight to 0.001 over its validation loss when the time has come."""
        windows = self._windows(self.learner.window(epoch.stage), self._settings.years.validation)
        chosen = windows[np.random.default_rng(0).permutation(len(windows))[: self._settings.validation_samples]]
        with self.optimiser.averaged(), torch.no_grad():
            terms = self._average(chosen, epoch.stage, -1, lambda terms: [terms])[0].cpu()
        entry: dict[str, Any] = {
            "epoch": len(self.curve) + 1,
            "calls": epoch.stage.calls,
            "train": self.running / epoch.steps,
        }
        entry |= {
            "validate": float((terms * self.balance).mean()),
            "terms": dict(zip(self.learner.terms, terms.tolist())),
        }
        self.curve.append(entry)
        self.running = 0.0
        if len(self.curve) == self._settings.balance_after:
            self.balance = 0.001 / terms.clamp(min=1e-3 * float(terms.max()) + 1e-12)
        return entry

    def _average(
        self, windows: np.ndarray, stage: Stage, step: int, use: Callable[[Tensor], list[Tensor]]
    ) -> list[Tensor]:
        """The mean over samples of `use(terms)`. On a CPU each core takes whole samples, summed in their order."""
        length, gpu = self.learner.window(stage), self._device.type == "cuda"
        size = self._settings.batch if gpu else 1
        total: list[Tensor] = []
        for first in range(0, len(windows), self._settings.batch):
            stop = min(first + self._settings.batch, len(windows))
            parts = [range(k, min(k + size, stop)) for k in range(first, stop, size)]
            batches = [self._data.batch(windows[part], length) for part in parts]
            results: dict[int, list[Tensor]] = {}

            def work(
                k: int, parts: list[range] = parts, batches: list[Batch] = batches, results: dict = results
            ) -> None:
                def draw(*shape: int) -> Tensor:
                    return noise.normal((self._settings.seed, "train"), parts[k], step, shape).to(self._device)

                batch = Batch({name: x.to(self._device) for name, x in batches[k].values.items()}, batches[k].times)
                results[k] = [x * (len(parts[k]) / len(windows)) for x in use(self.learner.loss(batch, stage, draw))]

            parallel(work, len(parts))
            for k in range(len(parts)):
                total = [a + b for a, b in zip(total, results[k])] if total else results[k]
        return total
