"""One training's state, and its steps. A step depends only on the state and on its number."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from esmdriver.training.learner import Learner
from esmdriver.training.loader import Loader
from esmdriver.training.optimiser import Optimiser
from esmdriver.training.rollout import Rollouts
from esmkernels import noise
from esmkernels.threads import parallel

WARM_UP = 0.03  # The share of a stage over which the rate rises.


@dataclass(frozen=True)
class Epoch:
    stage: Stage
    order: int  # Its stage's, from 1.
    number: int  # Within its stage.
    first: int  # Its first step, counted over the whole training.
    steps: int
    averaging: bool

    def rate(self, step: int) -> float:
        share = (self.number * self.steps + step - self.first + 0.5) / (self.stage.epochs * self.steps)
        if self.stage.decay == "root":
            return self.stage.rate * min(share / WARM_UP, (WARM_UP / share) ** 0.5)
        return self.stage.rate * min(share / WARM_UP, 1) * (1 + math.cos(math.pi * share)) / 2


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for _, tensor in sorted(tensors.items()):
        total = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).numpy().tobytes(), total)
    return total


class Trainer:
    """Every process holds the whole state, and takes its share of each batch's samples."""

    def __init__(
        self,
        learner: Learner,
        around: Callable[[Any, Setup], Model],
        data: TrainingSet,
        settings: TrainSettings,
        setup: Setup,
        communicator: Communicator,
    ) -> None:
        self.learner, self._around, self._settings, self._setup, self._communicator = (
            learner,
            around,
            settings,
            setup,
            communicator,
        )
        self._windows, self.loader = lru_cache(2)(data.windows), Loader(data, setup.device)
        self._size = settings.micro_batch or (settings.batch if setup.device.type == "cuda" else 1)
        self.epochs: list[Epoch] = []
        self.total = 0
        for k, stage in enumerate(settings.stages):
            self._windows(learner.window(stage), settings.years.validation)
            available = len(self._windows(learner.window(stage), settings.years.train))
            steps = math.ceil((stage.samples or settings.samples or available) / settings.batch)
            average = k > 0 if stage.average is None else stage.average
            for number in range(stage.epochs):
                # Averaging begins after one epoch of warming up, and goes on through later stages.
                averaging = average and (number > 0 or (bool(self.epochs) and self.epochs[-1].averaging))
                self.epochs.append(Epoch(stage, k + 1, number, self.total, steps, averaging))
                self.total += steps
        self.done, self.running = 0, 0.0  # Steps, and the sum of this epoch's losses.
        self.curve: list[dict[str, Any]] = []
        self.balance = dict.fromkeys(learner.terms, 1.0)

    def start(self, checkpoint: Path, prepare: Callable[[], None]) -> None:
        """From the checkpoint, or if there is none from what `prepare` puts in the module."""
        stored = None
        if checkpoint.exists():
            tensors, card, _ = weights.read(str(checkpoint))
            if "checksum" in card and card["checksum"] != _checksum(tensors):
                raise InputError(
                    f"{checkpoint} is damaged: it does not match its checksum. Put back a copy, or start anew."
                )
            stored, self.balance = Snapshot(tensors), dict(zip(self.balance, tensors["balance"].tolist()))
            self.done, self.running, self.curve = card["done"], card["running"], card["curve"]
            self.learner.module.load_state_dict(stored.under("module/"))
        else:
            prepare()
        self.optimiser = Optimiser(self.learner.module.to(self._setup.device), self._settings)
        if stored:
            self.optimiser.restore(stored.under("optimiser/"))
        if self._settings.rollout:
            self._windows(self._rollouts().length, self._settings.years.validation)

    def save(self, checkpoint: Path) -> None:
        parts = {"module": self.learner.module.state_dict(), "optimiser": self.optimiser.state()}
        tensors = {f"{part}/{key}": value for part, state in parts.items() for key, value in state.items()}
        card = {"format": weights.FORMAT, "done": self.done, "running": self.running, "curve": self.curve}
        tensors["balance"] = torch.tensor(list(self.balance.values()))
        weights.write(checkpoint, tensors, card | {"checksum": _checksum(tensors)})

    def steps(self, epoch: Epoch) -> Iterator[None]:
        """Takes the epoch's remaining steps, and yields after each."""
        settings, length, parameters = self._settings, self.learner.window(epoch.stage), self.optimiser.parameters
        windows, parts = self._windows(length, settings.years.train), self._parts(range(settings.batch))
        windows = windows[np.random.default_rng([settings.seed, epoch.first]).permutation(len(windows))]
        places = range(self.done - epoch.first, epoch.steps)
        groups = ([windows[(place * settings.batch + part) % len(windows)] for part in parts] for place in places)
        reached = [False] * len(parameters)

        def gradients(terms: dict[str, Tensor]) -> Tensor:
            """The loss and then its gradient, flat."""
            loss = self._balanced(terms)
            found = torch.autograd.grad(loss, parameters, allow_unused=True)
            reached[:] = (x is not None for x in found)
            return torch.cat([loss.detach()[None], *(x.flatten() for x in found if x is not None)])

        stream = self.loader.stream(groups, length)
        for _ in places:
            with self._communicator.together():
                total = self._sum(next(stream), parts, epoch.stage, self.done, gradients)
            mean = self._communicator.all_reduce(total.div_(settings.batch))
            loss, check = torch.stack([mean[0], mean.sum()]).tolist()
            if not math.isfinite(check):
                raise RunError(
                    f"The loss is not finite at step {self.done}. Train in a new directory with a lower 'rate'."
                )
            pieces = iter(mean[1:].split([p.numel() for p, used in zip(parameters, reached) if used]))
            found = [next(pieces).view(p.shape) if used else None for p, used in zip(parameters, reached)]
            self.optimiser.step(found, epoch.rate(self.done), epoch.averaging)
            self.done, self.running = self.done + 1, self.running + loss
            yield

    def close(self, epoch: Epoch) -> dict[str, Any]:
        """Validates, and sets each term's weight to 0.001 over its validation loss when the time has come."""
        stage, rollout = epoch.stage, self._settings.rollout
        entry: dict[str, Any] = {"epoch": len(self.curve) + 1, "stage": epoch.order, "part": stage.part}
        with self.optimiser.averaged(), torch.no_grad():
            terms = self._validate(stage)
            entry |= {"calls": stage.calls, "train": self.running / epoch.steps}
            entry |= {"validate": float(self._balanced(terms)), "terms": {k: float(x) for k, x in terms.items()}}
            if rollout and ((epoch.number + 1) % rollout.every == 0 or epoch.number == stage.epochs - 1):
                entry["rollout"] = self._roll_out(rollout.starts)
        self.curve.append(entry)
        self.running = 0.0
        if len(self.curve) == self._settings.balance_after:
            values = torch.stack(list(terms.values()))
            self.balance |= zip(terms, (0.001 / values.clamp(min=1e-3 * float(values.max()) + 1e-12)).tolist())
        return entry

    def _balanced(self, terms: dict[str, Tensor]) -> Tensor:
        values = torch.stack(list(terms.values())).float()
        return (values * values.new_tensor([self.balance[name] for name in terms])).mean()

    def _held_out(self, length: int, count: int) -> np.ndarray:
        windows = self._windows(length, self._settings.years.validation)
        return windows[np.random.default_rng(0).permutation(len(windows))[:count]]

    def _validate(self, stage: Stage) -> dict[str, Tensor]:
        length, batch = self.learner.window(stage), self._settings.batch
        names: list[str] = []
        windows = self._held_out(length, self._settings.validation_samples)
        numbers = range(len(windows))
        groups = [parts for first in numbers[::batch] if (parts := self._parts(numbers[first : first + batch]))]

        def stacked(terms: dict[str, Tensor]) -> Tensor:
            names[:] = terms
            return torch.stack(list(terms.values()))

        with self._communicator.together():
            stream = self.loader.stream(([windows[part] for part in parts] for parts in groups), length)
            sums = [self._sum(batches, parts, stage, -1, stacked).cpu() for batches, parts in zip(stream, groups)]
        total = torch.stack([x for own in self._communicator.all_gather(sums) for x in own]).sum(0)
        return dict(zip(self._communicator.broadcast(names), total / len(windows)))

    def _rollouts(self) -> Rollouts:
        assert self._settings.rollout
        setup = Setup(self._setup.calendar, 0, 0, self._setup.device, "float32")
        return Rollouts(self._around(self.learner.module, setup), setup, self._settings.rollout)

    def _roll_out(self, starts: int) -> dict[str, Any]:
        rollouts, communicator = self._rollouts(), self._communicator
        windows = self._held_out(rollouts.length, starts)
        with communicator.together():
            own = ([window[None]] for window in windows[communicator.rank :: communicator.size])
            total = rollouts.sums(batch for (batch,) in self.loader.stream(own, rollouts.length))
        return rollouts.report(communicator.all_reduce(total) / len(windows))

    def _parts(self, samples: range) -> list[np.ndarray]:
        """This process's micro-batches."""
        own = np.array(samples[self._communicator.rank :: self._communicator.size])
        return [own[first : first + self._size] for first in range(0, len(own), self._size)]

    def _sum(
        self,
        batches: Sequence[Batch],
        parts: Sequence[np.ndarray],
        stage: Stage,
        step: int,
        use: Callable[[dict[str, Tensor]], Tensor],
    ) -> Tensor:
        """The sum over samples of `use(terms)`. On a CPU each core takes whole micro-batches, summed in their order."""
        device, results = self._setup.device, {}
        mixed = self._setup.precision == "bfloat16" and torch.is_grad_enabled()

        def work(k: int) -> None:
            def draw(label: str, *shape: int) -> Tensor:
                return noise.normal((self._settings.seed, "train", label), parts[k].tolist(), step, shape, device)

            with torch.autocast(device.type, torch.bfloat16, mixed):
                terms = self.learner.loss(batches[k], stage, draw)
            results[k] = use(terms) * len(parts[k])

        if device.type == "cpu":
            parallel(work, len(parts))
        else:
            for k in range(len(parts)):
                work(k)
        return sum((results[k] for k in range(1, len(parts))), results[0])
