"""Validation by free-running ensembles, stepped by the component just as a run steps it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from esmdriver.clock import DAY, Schedule
from esmdriver.component import Import, Model, Setup, wet_of
from esmdriver.namelist.training import Rollout
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.step import Step
from esmdriver.training.data import Batch
from esmkernels.statistics import statistics


class Rollouts:
    def __init__(self, model: Model, setup: Setup, settings: Rollout) -> None:
        self._model, self._setup, self._settings, spec = model, setup, settings, model.spec
        self._first = -min(self._records(need, 0)[0] for need in (*spec.initial, *spec.imports))
        self.length = self._first + 1 + settings.calls * spec.frames  # The records in a window.
        areas = (wet_of(export, spec).reshape(-1, spec.grid.cells) * spec.grid.area for export in spec.exports)
        area = torch.cat([torch.tensor(part, dtype=torch.float32) for part in areas]).to(setup.device)
        self._weights = area / area.sum(1, keepdim=True)

    def _records(self, need: Import, origin: int) -> list[int]:
        return [origin + math.ceil(end * self._model.spec.frames - 1e-9) for _, end in need.when]

    def sums(self, batches: Iterable[Batch]) -> Tensor:
        """`(score, lead, channel)`: the squared error, the fair CRPS and the variance, summed over the starts."""
        leads = self._settings.calls * self._model.spec.frames
        return sum(map(self._scores, batches), self._weights.new_zeros(3, leads, len(self._weights)))

    def _scores(self, batch: Batch) -> Tensor:
        model, spec, calendar, device = self._model, self._model.spec, self._setup.calendar, self._setup.device
        steps, names = Schedule(calendar, batch.times[0], spec.step), [export.name for export in spec.exports]
        ensemble = Ensemble(self._settings.members, spec.batch, Communicator())

        def step(first: int, last: int) -> Step:
            start, end = (steps.between(k, self._first / spec.frames) for k in (first, last))
            return Step(calendar, start, end, frozenset(names), ensemble, spec.batch, device, ("rollout", steps.origin))

        def read(needs: Sequence[Import], origin: int) -> dict[str, Tensor]:
            return {need.name: batch.values[need.name][:, self._records(need, origin)] for need in needs}

        def channels(fields: Any) -> Tensor:
            return torch.cat([fields[name].reshape(*fields[name].shape[:2], -1, spec.grid.cells) for name in names], 2)

        state, _ = model.initialize(read(spec.initial, self._first), step(0, 0))
        scores = []
        for call in range(self._settings.calls):
            origin = self._first + call * spec.frames
            state, frames = model.advance(state, read(spec.imports, origin), step(call, call + 1))
            truth = channels({name: batch.values[name][:, origin + 1 : origin + 1 + spec.frames] for name in names})[0]
            mean, crps, std = statistics(channels(frames), ["mean", "fair_crps", "std"], truth).values()
            maps = torch.stack([(mean - truth) ** 2, crps, std**2])
            scores.append((maps.where(self._weights > 0, 0) * self._weights).sum(-1))
        return torch.cat(scores, 1)

    def report(self, means: Tensor) -> dict[str, Any]:
        """From the means over the starts. The spread is scaled so that a reliable ensemble's equals its RMSE."""
        spec, members = self._model.spec, self._settings.members
        labels = [f"{x.name}@{z:g}" if x.depth else x.name for x in spec.exports for z in x.depth or [0]]
        scores = {"rmse": means[0].sqrt(), "crps": means[1], "spread": (means[2] * (members + 1) / members).sqrt()}
        days = [(k + 1) * spec.step.nominal / spec.frames / DAY for k in range(means.shape[1])]
        return {"days": days} | {name: dict(zip(labels, values.T.tolist())) for name, values in scores.items()}
