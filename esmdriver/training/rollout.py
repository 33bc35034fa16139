"""Validation by free-running ensembles, stepped by the component just as a run steps it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from esmdriver.clock import DAY, Schedule
from esmdriver.component import Import, Model, Setup, Tensors, wet_of
from esmdriver.namelist.training import Rollout
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.step import Step
from esmdriver.training.data import Batch
from esmkernels.statistics import statistics


class Rollouts:
    """Runs a model from windows of training data, and scores its ensemble against the rest of each window."""

    def __init__(self, model: Model, setup: Setup, settings: Rollout) -> None:
        self._model = model
        self._spec = spec = model.spec
        self._setup = setup
        self._settings = settings
        self._leads = settings.calls * spec.frames
        # The record of a window at which the model starts. Those before it are what the model looks back to.
        self._start = -min(self._records(need, origin=0)[0] for need in (*spec.initial, *spec.imports))
        self.length = self._start + 1 + self._leads  # The records in a window.
        areas = [wet_of(export, spec).reshape(-1, spec.grid.cells) * spec.grid.area for export in spec.exports]
        area = torch.cat([torch.tensor(part, dtype=torch.float32) for part in areas]).to(setup.device)
        self._weights = area / area.sum(1, keepdim=True)

    def sums(self, batches: Iterable[Batch]) -> Tensor:
        """Returns the squared error, fair CRPS and variance as `(score, lead, channel)`, summed over the starts."""
        zeros = self._weights.new_zeros(3, self._leads, len(self._weights))
        return sum(map(self._roll_out, batches), zeros)

    def report(self, means: Tensor) -> dict[str, Any]:
        """Returns the scores by channel and lead, from the `sums` divided by the number of starts.

        The spread is scaled so that a reliable ensemble's equals its RMSE.
        """
        spec = self._spec
        members = self._settings.members
        labels = [f"{x.name}@{z:g}" if x.depth else x.name for x in spec.exports for z in x.depth or [0]]
        squared_error, crps, variance = means
        scores = {"rmse": squared_error.sqrt(), "crps": crps, "spread": (variance * (members + 1) / members).sqrt()}
        days = [(k + 1) * spec.step.nominal / spec.frames / DAY for k in range(self._leads)]
        return {"days": days} | {name: dict(zip(labels, values.T.tolist())) for name, values in scores.items()}

    def _records(self, need: Import, origin: int) -> list[int]:
        """The records that an import reads, in the step that starts at the record `origin`."""
        return [origin + math.ceil(end * self._spec.frames - 1e-9) for _, end in need.when]

    def _roll_out(self, batch: Batch) -> Tensor:
        """The scores of one start."""
        spec = self._spec
        schedule = Schedule(self._setup.calendar, batch.times[0], spec.step)
        ensemble = Ensemble(self._settings.members, spec.batch, Communicator())
        names = [export.name for export in spec.exports]

        def step(first: int, last: int) -> Step:
            return Step(
                calendar=self._setup.calendar,
                start=schedule.between(first, self._start / spec.frames),
                end=schedule.between(last, self._start / spec.frames),
                wanted=frozenset(names),
                ensemble=ensemble,
                batch=spec.batch,
                device=self._setup.device,
                key=("rollout", schedule.origin),
            )

        def read(needs: Sequence[Import], origin: int) -> dict[str, Tensor]:
            return {need.name: batch.values[need.name][:, self._records(need, origin)] for need in needs}

        state, _ = self._model.initialize(read(spec.initial, self._start), step(0, 0))
        scores = []
        for call in range(self._settings.calls):
            origin = self._start + call * spec.frames
            state, frames = self._model.advance(state, read(spec.imports, origin), step(call, call + 1))
            truth = {name: batch.values[name][:, origin + 1 : origin + 1 + spec.frames] for name in names}
            scores.append(self._score(self._as_channels(frames), self._as_channels(truth)[0]))
        return torch.cat(scores, 1)

    def _as_channels(self, fields: Tensors) -> Tensor:
        """The exports as `(member, frame, channel, cell)`."""
        parts = [fields[export.name] for export in self._spec.exports]
        return torch.cat([x.reshape(*x.shape[:2], -1, self._spec.grid.cells) for x in parts], 2)

    def _score(self, members: Tensor, truth: Tensor) -> Tensor:
        mean, crps, std = statistics(members, ["mean", "fair_crps", "std"], truth).values()
        maps = torch.stack([(mean - truth) ** 2, crps, std**2])
        return (maps.where(self._weights > 0, 0) * self._weights).sum(-1)
