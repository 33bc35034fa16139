"""How `oceanflow` is trained: first the reference, and then, with that frozen, the anchor and the flow."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from esmcomponents.ocean.emulation.learner import EmulatorLearner, frozen
from esmcomponents.ocean.oceanflow.emulator import SCALAR_GAIN, Emulator
from esmcomponents.ocean.oceanflow.loss import flow_terms, grid_norm, relative_error
from esmcomponents.ocean.oceanflow.recipe import LossWeights, Recipe
from esmcomponents.ocean.oceanflow.transport import Transport
from esmdriver.component import Tensors
from esmdriver.errors import InputError
from esmdriver.namelist.training import Stage
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.training.learner import Noise
from esmdriver.weights import Weights

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"mean": torch.mean, "min": torch.amin, "max": torch.amax}


class BatchedMembers:
    """The `Members` of a training: a whole ensemble in one batch, with gradients."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def reduce(self, values: Tensor, *names: str) -> Sequence[Tensor]:
        """Returns each of the named statistics over the batch."""
        return [_REDUCTIONS[name](values, dim=0, keepdim=True) for name in names]

    def map(self, function: Callable[..., Tensor], own: Sequence[Tensor], *shared: Tensors) -> Tensor:
        """Returns `function(*own, *shared)`. If the stage recomputes activations, members go one at a time."""
        if not self._stage.recompute:
            return function(*own, *shared)
        members = zip(*(x.split(1) for x in own))
        return torch.cat([self._stage.call(function, *member, *shared) for member in members])


class Learner(EmulatorLearner):
    """Trains OceanFlow in the paper's two stages, which a namelist calls the parts `reference` and `flow`."""

    Emulator = Emulator
    parts = ("reference", "flow")

    def __init__(self, recipe: Recipe, data: TrainingSet) -> None:
        super().__init__(recipe, data)
        self.terms += [f"flow: {name}" for name in LossWeights.model_fields]

    def plan(self, stages: Sequence[Stage], start: Weights | None) -> None:
        """Checks the stages, and that the reference is trained before the flow."""
        super().plan(stages, start)
        if self.trained[0] != "reference":
            raise InputError("train.stages.0.part: the flow needs a trained reference. Train that first.")

    def window(self, stage: Stage) -> int:
        """Returns the records in one sample: one to start from, and one for each call."""
        return 1 + stage.calls

    def loss(self, batch: Batch, stage: Stage, noise: Noise) -> dict[str, Tensor]:
        """Returns the reference's relative error in each channel, or the weighted terms of the flow's loss."""
        if stage.part == "reference":
            return self._reference_loss(batch, stage)
        return self._flow_loss(batch, stage, noise)

    def _call_data(self, batch: Batch, call: int) -> tuple[Tensors, Tensor, Tensor]:
        """A call's season and external inputs, and the true frames at its start and its end."""
        season = self.season(batch, call)
        external = self.module.external_inputs(self.forcing(batch, first=call, count=2), season)
        truth = self.state(batch, first=call, means=season["means"][:, 1:])
        return season, external, truth

    def _reference_loss(self, batch: Batch, stage: Stage) -> dict[str, Tensor]:
        emulator = self.module
        scores = []
        for call in range(stage.calls):
            season, external, truth = self._call_data(batch, call)
            if call == 0:
                state = truth[:, 0]
            state = stage.call(emulator.advance, state, season, emulator.prepare_reference(external))
            if call == 0:
                misfit = self._error_misfit(state.detach() - truth[:, 1], season)
            if stage.scores(call):
                scores.append(relative_error(state, truth[:, 1]))
        # The misfit adds a gradient, and nothing to the loss.
        return dict(zip(emulator.labels, torch.stack(scores).mean(0) + (misfit - misfit.detach())))

    def _error_misfit(self, error: Tensor, season: Tensors) -> Tensor:
        """A term that is least when the emulator's `error` equals the RMS of this one."""
        size = (grid_norm(error) / grid_norm(season["tendency_std"])).mean((0, 1, 2)).clamp(1e-3, 10)
        return size / self.module.error + SCALAR_GAIN * self.module.log_error

    def _flow_loss(self, batch: Batch, stage: Stage, noise: Noise) -> dict[str, Tensor]:
        recipe = self.module.recipe
        noise_shape = (self.module.noise.size, self.module.channels)
        normal = {
            "perturbation": noise("perturbation", stage.calls, recipe.references, *noise_shape),
            "residual": noise("residual", stage.calls, recipe.members, *noise_shape),
            "pattern": noise("pattern", stage.calls, recipe.members, 1, 1, 1),
            "time": noise("time", stage.calls),
        }
        scores = []
        for k, time in enumerate(batch.times):
            sample = Batch({name: x[k : k + 1] for name, x in batch.values.items()}, [time])
            scores += self._flow_rollout(sample, stage, {label: x[k] for label, x in normal.items()})
        return {
            f"flow: {name}": weight * torch.stack([score[name] for score in scores]).mean()
            for name, weight in recipe.loss
        }

    def _flow_rollout(self, sample: Batch, stage: Stage, normal: Tensors) -> list[dict[str, Tensor]]:
        """The terms of each scored call, along a rollout of the frozen reference from one sample."""
        emulator = self.module
        renew = emulator.recipe.renew
        scores = []
        for call in range(stage.calls):
            draws = {label: x[call] for label, x in normal.items()}
            with frozen(emulator.wet.device):
                season, external, truth = self._call_data(sample, call)
                if call == 0:
                    state = truth[:, 0]
                before = emulator.perturbed(state, draws["perturbation"], season) if call == 0 or renew else state
                after = emulator.advance(before, season, emulator.prepare_reference(external))
                state = emulator.carry_over(after, before - state, season) if renew else after
            if stage.scores(call):
                transport = Transport(emulator, BatchedMembers(stage), season, external)
                unit = emulator.residual_unit(season)
                scores.append(
                    flow_terms(
                        emulator, transport, before=before, after=after, truth=truth[:, 1], unit=unit, normal=draws
                    )
                )
        return scores
