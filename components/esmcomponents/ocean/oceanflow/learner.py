"""How `oceanflow` is trained: first the reference, and then, with that frozen, the anchor and the flow."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from esmcomponents.ocean.emulation.learner import EmulatorLearner, frozen
from esmcomponents.ocean.oceanflow.emulator import QUICK, Emulator, in_units
from esmcomponents.ocean.oceanflow.patterns import over_grid
from esmcomponents.ocean.oceanflow.recipe import LossWeights, Recipe
from esmcomponents.ocean.oceanflow.transport import FLOOR, START, Transport
from esmdriver.component import Tensors
from esmdriver.errors import InputError
from esmdriver.namelist.training import Stage
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.training.learner import Noise
from esmdriver.weights import Weights

PATTERN = 0.05  # Gamma p: the share of the error's own pattern in the flow's target.
LEAST_SHARE = 0.25  # Of the error, that the flow is to make however wide the reference is.
TARGET_BOUNDS = (0.05, 10.0)  # Of the spread's target, in the season's unit.


class Together:
    """A whole ensemble in one batch, with gradients."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def reduce(self, values: Tensor, *names: str) -> Sequence[Tensor]:
        reductions = {"mean": torch.mean, "min": torch.amin, "max": torch.amax}
        return [reductions[name](values, 0, True) for name in names]  # type: ignore[operator]

    def each(self, function: Callable[..., Tensor], own: Sequence[Tensor], *shared: Tensors) -> Tensor:
        if not self._stage.recompute:
            return function(*own, *shared)
        return torch.cat([self._stage.call(function, *member, *shared) for member in zip(*(x.split(1) for x in own))])


def norm(x: Tensor) -> Tensor:
    """Each channel's, over the grid."""
    return (over_grid(x * x) + 1e-20).sqrt()


def relative_error(x: Tensor, truth: Tensor) -> Tensor:
    """Equation 12, for each channel. A field that is all but zero counts as one of 1% of its usual size."""
    return (norm(x - truth) / norm(truth).clamp(min=0.01 * truth[0, ..., 0].numel() ** 0.5)).mean((0, 1, 2))


def crps(members: Tensor, truth: Tensor) -> Tensor:
    """Equation 14, with the pairs taken one shift at a time."""
    count = len(members)
    pairs = sum((members[k:] - members[:-k]).abs().mean() * (count - k) for k in range(1, count))
    return (members - truth).abs().mean() - pairs / count**2


class Learner(EmulatorLearner):
    Emulator = Emulator
    parts = ("reference", "flow")

    def __init__(self, recipe: Recipe, data: TrainingSet) -> None:
        super().__init__(recipe, data)
        self.terms += [f"flow: {name}" for name in LossWeights.model_fields]

    def plan(self, stages: Sequence[Stage], start: Weights | None) -> None:
        super().plan(stages, start)
        if self.trained[0] != "reference":
            raise InputError("train.stages.0.part: the flow needs a trained reference. Train that first.")

    def window(self, stage: Stage) -> int:
        return 1 + stage.calls

    def loss(self, batch: Batch, stage: Stage, noise: Noise) -> dict[str, Tensor]:
        if stage.part == "reference":
            return self._reference(batch, stage)
        recipe, size = self.module.recipe, (self.module.perlin.size, self.module.channels)
        draws: dict[str, tuple[int, ...]] = {
            "perturbation": (recipe.references, *size),
            "residual": (recipe.members, *size),
        }
        draws |= {"pattern": (recipe.members, 1, 1, 1), "time": ()}
        normal = {label: noise(label, stage.calls, *shape) for label, shape in draws.items()}
        scores = []
        for k, time in enumerate(batch.times):
            sample = Batch({name: x[k : k + 1] for name, x in batch.values.items()}, [time])
            scores += self._flow(sample, stage, {label: x[k] for label, x in normal.items()})
        return {
            f"flow: {name}": weight * torch.stack([score[name] for score in scores]).mean()
            for name, weight in recipe.loss
        }

    def _setting(self, batch: Batch, call: int) -> tuple[Tensors, Tensor, Tensor]:
        """A call's season and surroundings, and the true frames at its start and its end."""
        season = self.season(batch, call)
        outer = self.module.surroundings(self.forcing(batch, call, 2), season)
        return season, outer, self.state(batch, call, season["centres"][:, 1:])

    def _reference(self, batch: Batch, stage: Stage) -> dict[str, Tensor]:
        emulator, scores = self.module, []
        for call in range(stage.calls):
            season, outer, truth = self._setting(batch, call)
            if not call:
                state = truth[:, 0]
            state = stage.call(emulator.advance, state, season, emulator.reference.prepare(outer, emulator.static))
            if not call:  # On the side, `error` follows the RMS error. That adds a gradient, and nothing to the loss.
                size = (norm(state.detach() - truth[:, 1]) / norm(season["pace"])).mean((0, 1, 2)).clamp(1e-3, 10)
                misfit = size / emulator.error + QUICK * emulator.log_error
            if stage.scores(call):
                scores.append(relative_error(state, truth[:, 1]))
        return dict(zip(emulator.labels, torch.stack(scores).mean(0) + (misfit - misfit.detach())))

    def _flow(self, sample: Batch, stage: Stage, normal: Tensors) -> list[dict[str, Tensor]]:
        emulator, scores = self.module, []
        for call in range(stage.calls):
            with frozen(emulator.wet):
                season, outer, truth = self._setting(sample, call)
                if not call:
                    state = truth[:, 0]
                fresh = not call or emulator.recipe.renew
                before = emulator.perturbed(state, normal["perturbation"][call], season) if fresh else state
                after = emulator.advance(before, season, emulator.reference.prepare(outer, emulator.static))
                state = emulator.carried(after, before - state, season) if emulator.recipe.renew else after
            if stage.scores(call):
                transport = Transport(emulator, Together(stage), season, outer)
                own = {label: x[call] for label, x in normal.items()}
                scores.append(self._terms(transport, before, after, truth[:, 1], emulator.unit(season), own))
        return scores

    def _terms(
        self, transport: Transport, before: Tensor, after: Tensor, truth: Tensor, unit: Tensor, normal: Tensors
    ) -> dict[str, Tensor]:
        """Appendix E.4. Errors are measured in each channel's RMS unit, so that all channels count."""
        emulator, count = self.module, self.module.recipe.members
        centre, reference_mean = transport.anchor(before, after), after.mean(0, keepdim=True)
        anchor, before, (_, reference) = centre["anchor"], before[:count], transport.centred(after[:count])
        error, rms = truth - anchor.detach(), norm(unit) / norm(emulator.sea)
        whole, covered = (
            (norm(error) / norm(unit)).clamp(*TARGET_BOUNDS),
            norm(transport.deviation(reference)) / norm(unit),
        )
        target = (whole**2 - covered**2).clamp(min=0).sqrt().maximum(LEAST_SHARE * whole)

        noise, (_, share) = transport.noise(normal["residual"]), transport.centred(normal["pattern"])
        first = START * noise
        last = (1 - PATTERN) * target * noise + PATTERN * share / transport.deviation(share) * in_units(error, unit)
        time = torch.special.ndtr(normal["time"])
        velocity = transport.velocity(torch.lerp(first, last, time), before, centre["embedding"], time)

        residuals = transport.residuals(noise, before, centre)
        members = transport.members(anchor, reference, residuals)
        # The reference's departures are in proportion to the amplitude, which so gets its gradient, from the spread.
        scaled = transport.members(anchor, reference * (emulator.amplitude / emulator.amplitude.detach()), residuals)
        spread, mean = transport.deviation(transport.centred(scaled)[1]), members.mean(0, keepdim=True)

        def square(x: Tensor) -> Tensor:
            return (x / rms).square().mean()

        score, relative = crps(members / rms, truth / rms), partial(relative_error, truth=truth)
        return {
            "matching": (velocity - (last - first)).square().mean(),
            "anchor": relative(anchor).mean(),
            "mean": relative(mean).mean(),
            "improvement": (square(mean - truth) - square(reference_mean - truth)).relu(),
            "crps": score,
            "gain": (score - crps(after[:count] / rms, truth / rms)).relu(),
            "member": relative(members).mean(),
            "spread": square(emulator.smooth(spread) - emulator.smooth(whole * unit)),
            "spread_map": (centre["size"] - target * emulator.sea).square().mean(),
            "floor": square((FLOOR * transport.deviation(reference) - spread).relu()),
        }
