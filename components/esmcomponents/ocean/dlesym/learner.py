"""How `dlesym` is trained: its normalisation, its rollout and its loss."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from esmcomponents import geography
from esmcomponents.ocean.dlesym.emulator import Emulator, Variable
from esmcomponents.ocean.dlesym.loss import PatchEnergyScore
from esmcomponents.ocean.dlesym.recipe import Recipe
from esmcomponents.seasons import Sun, neighbours, seasonal
from esmdriver.errors import InputError
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.training.schema import Stage


def set_constants(emulator: Emulator) -> None:
    """The land fraction, and the surface's height in units of 3 km."""
    emulator.constants[0] = 2 * geography.land_fraction(emulator.grid) - 1
    emulator.constants[1] = geography.embedded("surface", "height", emulator.grid) / 3000


class Learner:
    def __init__(self, recipe: Recipe, data: TrainingSet) -> None:
        stored = data.select([*recipe.fields, *recipe.forcing], recipe.grid, recipe.frame, recipe.depth)
        variables = {name: Variable(name, entry.units, entry.mean, entry.depth) for name, entry in stored.items()}
        self.module = Emulator(recipe, [variables[n] for n in recipe.fields], [variables[n] for n in recipe.forcing])
        torch.nn.init.zeros_(self.module.network.head.weights[0])  # Training starts from persistence.
        self.terms = [f"{v.name}@{z:g}" if v.depth else v.name for v in self.module.fields for z in v.depth or [0]]
        self._data, self._sun = data, Sun(self.module.grid, data.calendar)
        self._score: PatchEnergyScore | None = None

    def window(self, stage: Stage) -> int:
        return 2 + 2 * stage.calls

    def calibrate(self) -> None:
        emulator, calendar = self.module, self._data.calendar
        set_constants(emulator)
        _, first = next(self._data.records())
        emulator.wet[:] = emulator.pack(first, emulator.fields)[:, 0].isfinite().all(0)
        if not emulator.wet.any(1).all():
            raise InputError(
                f"The training data have no value of {self.terms[int(emulator.wet.any(1).byte().argmin())]}."
            )
        wet = torch.cat([emulator.wet, emulator.wet.any(0).expand(len(emulator.scale) - emulator.channels, -1)])

        def mean(x: Tensor) -> Tensor:
            return (x * wet).sum(-1, keepdim=True) / wet.sum(-1, keepdim=True)

        # A least-squares fit of the piecewise-linear year. With one node it is the mean.
        nodes = len(emulator.centre)
        gram, moments = torch.zeros(nodes, nodes).double(), torch.zeros(nodes, *wet.shape).double()
        for time, record in self._data.records():
            before, after, weight = neighbours(calendar.phase(time), nodes)
            hat, values = torch.zeros(nodes).double(), self._channels(record, time).mean(0)[0]
            for node, share in ((before, 1 - weight), (after, weight)):
                hat[node] += share
                moments[node].add_(values, alpha=share)
            gram += torch.outer(hat, hat)
        if torch.linalg.matrix_rank(gram) < nodes:
            raise InputError(f"model.seasons: the training years are too few to fit {nodes} parts of the year.")
        centre = torch.linalg.solve(gram, moments.flatten(1)).view(moments.shape)
        emulator.centre[:] = centre if emulator.recipe.seasons else mean(centre)
        sums, counts = torch.zeros(2, *wet.shape).double(), [0, 0]
        recent: dict[int, Tensor] = {}
        emulator.floor[:] = torch.inf
        for time, record in self._data.records():
            values = self._channels(record, time)[:, 0]
            emulator.floor[:] = emulator.floor.minimum(values[:, : emulator.channels].amin((0, 2))[:, None])
            anomaly = values - seasonal(emulator.centre, calendar.phase(time))
            earlier = recent.pop(time - 2 * emulator.recipe.frame.seconds, None)
            for k, x in enumerate(
                [anomaly] if earlier is None or len(earlier) != len(anomaly) else [anomaly, anomaly - earlier]
            ):
                sums[k] += x.square().mean(0)
                counts[k] += 1
            recent = {t: x for t, x in recent.items() if t == time - emulator.recipe.frame.seconds} | {time: anomaly}
        for buffer, total, count in zip((emulator.scale, emulator.tendency), sums, counts):
            # Cells count by their own variance, so that ice is scaled by how it varies where there is some.
            deviation = (mean(total.square()) / mean(total) / count).sqrt()[: len(buffer)]
            buffer[:] = deviation.where(deviation > 0, 1)

    def _channels(self, values: dict[str, Tensor], time: int) -> Tensor:
        """The state with its land filled, and then the forcing."""
        emulator = self.module
        out = torch.cat(
            [emulator.fill(emulator.pack(values, emulator.fields)), emulator.pack(values, emulator.forcing)], 2
        )
        if not out.sum().isfinite():
            raise InputError(
                f"The training data have missing values at or soon after {self._data.calendar.text(time)}."
            )
        return out

    def loss(self, batch: Batch, stage: Stage, noise: Callable[..., Tensor]) -> Tensor:
        emulator, recipe = self.module, self.module.recipe
        self._score = self._score or PatchEnergyScore(emulator.wet, emulator.grid.nside, recipe.alpha)  # type: ignore[attr-defined]
        truth, forcing = self._channels(batch.values, min(batch.times)).tensor_split([emulator.channels], 2)
        z = noise(stage.calls, recipe.members, recipe.noise)

        def each(x: Tensor) -> Tensor:
            return x.repeat_interleave(recipe.members, 0)

        state, scores = each(truth[:, :2]), []
        for call in range(stage.calls):
            ahead, lead = slice(2 * call + 2, 2 * call + 4), (2 * call + 1) * recipe.frame.seconds
            seasons = [emulator.season(self._sun, self._data.calendar, time + lead) for time in batch.times]
            centre, maps = (each(torch.cat([season[key] for season in seasons])) for key in ("centre", "maps"))
            given = state, each(forcing[:, ahead]), centre, maps, z[:, call].flatten(0, 1)
            if stage.recompute and torch.is_grad_enabled():
                state = checkpoint(emulator, *given, use_reentrant=False, preserve_rng_state=False)
            else:
                state = emulator(*given)
            if stage.score == "all" or call == stage.calls - 1:
                members = state.unflatten(0, (-1, recipe.members)).transpose(0, 1)
                scores.append(self._score(members, truth[:, ahead]) / emulator.tendency[:, 0])
        return torch.stack(scores).mean(0)

    def describe(self) -> dict[str, Any]:
        emulator = self.module
        variables = {key: [asdict(v) for v in getattr(emulator, key)] for key in ("fields", "forcing")}
        return {"recipe": emulator.recipe.resolved(), **variables}
