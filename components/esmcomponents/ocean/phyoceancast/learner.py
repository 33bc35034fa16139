"""How `phyoceancast` is trained."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from esmcomponents.ocean.emulation.learner import EmulatorLearner, frozen
from esmcomponents.ocean.phyoceancast import diffusion
from esmcomponents.ocean.phyoceancast.emulator import Emulator
from esmcomponents.ocean.phyoceancast.recipe import Recipe
from esmdriver.component import Tensors
from esmdriver.errors import InputError
from esmdriver.namelist.training import Stage
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.training.learner import Noise
from esmdriver.weights import Weights

MARGIN = 1.2  # Training's levels of noise reach beyond the sampler's by this factor.
GUESS_BOUND = 8.0  # Of a residual, in the guess's spread.


def normal_crps(error: Tensor, spread: Tensor) -> Tensor:
    """Returns the CRPS of a normal distribution whose mean has this error."""
    z = error / spread
    return error * torch.erf(z * math.sqrt(0.5)) + spread * (math.sqrt(2) * torch.exp(-0.5 * z * z) - 1) / math.pi**0.5


class Learner(EmulatorLearner):
    """Trains PhyOceanCast by the denoising loss, weighted by area and depth.

    With `guess`, the part `guess` first trains the features, the mean and the spread, and `denoiser` then the rest.
    """

    Emulator = Emulator

    def __init__(self, recipe: Recipe, data: TrainingSet) -> None:
        super().__init__(recipe, data)
        if recipe.guess:
            self.parts = ("guess", "denoiser")
            self.terms += [f"guess: {label}" for label in self.module.labels]

    def plan(self, stages: Sequence[Stage], start: Weights | None) -> None:
        """Checks the stages: the guess comes first, the denoiser last, and only the guess has rollouts."""
        super().plan(stages, start)
        if self.module.guess and (self.trained[0] != "guess" or self.trained[-1] != "denoiser"):
            raise InputError("train.stages: with 'guess', the first stage trains the guess, and the last the denoiser.")
        for k, stage in enumerate(stages):
            if stage.calls > 1 and stage.part != "guess":
                raise InputError(f"train.stages.{k}.calls: a denoiser is trained on single steps.")

    def window(self, stage: Stage) -> int:
        """Returns the records in one sample: two to start from, and one for each call."""
        return 2 + stage.calls

    def loss(self, batch: Batch, stage: Stage, noise: Noise) -> dict[str, Tensor]:
        """Returns the loss of the stage's part in each channel."""
        season = self.season(batch, 1)
        records = self.state(batch, first=0, means=season["means"])
        if stage.part == "guess":
            names = self.terms[self.module.channels :]
            terms = self._guess_loss(batch, stage, season, records)
        else:
            names = self.module.labels
            terms = self._denoising_loss(batch, stage, season, records, noise)
        return dict(zip(names, terms * self._channel_weights))

    @cached_property
    def _cell_weights(self) -> Tensor:
        """Each cell's share of its channel's sea."""
        area = self.module.sea * self.module.latitude.cos()
        return area / area.sum((0, 1, 2))

    @cached_property
    def _channel_weights(self) -> Tensor:
        """They grow linearly with depth, and have doubled at `depth_scale`."""
        emulator = self.module
        depth = emulator.sea.new_tensor([z for field in emulator.fields for z in field.depth or [0]])
        weights = 1 + depth / emulator.recipe.depth_scale
        return weights / weights.mean()

    def _mean(self, x: Tensor) -> Tensor:
        """Each channel's mean over the batch and the sea."""
        return (x * self._cell_weights).flatten(0, 2).sum(0) / len(x)

    def _denoising_loss(self, batch: Batch, stage: Stage, season: Tensors, records: Tensor, noise: Noise) -> Tensor:
        """The squared error of the denoised residual, with EDM's weight for each level of noise."""
        emulator = self.module
        recipe = emulator.recipe
        with frozen(records.device) if recipe.guess else nullcontext():
            prepared = emulator.prepare(self.forcing(batch, first=2, count=1), season)
            features, mean, spread = stage.call(emulator.condition, records[:, :2], season, prepared)
        residual = (records[:, 2] - mean) / spread.clamp(min=1e-12)
        if recipe.guess or recipe.local:
            residual = residual.clamp(-GUESS_BOUND, GUESS_BOUND)
        features = emulator.network.enter_features(features).repeat_interleave(recipe.draws, 0)
        residual = residual.repeat_interleave(recipe.draws, 0)

        sigma = self._noise_levels(noise)
        sigma_maps = sigma[:, None, None, None]
        normal = noise("noise", recipe.draws, *residual.shape[1:]).flatten(0, 1)
        noisy = torch.addcmul(residual, normal, sigma_maps)
        modulations = emulator.network.modulations(sigma, self._dropout(noise))
        denoised = stage.call(emulator.denoise, noisy, sigma, features, modulations)
        return self._mean((denoised - residual).square() * (1 + 1 / sigma_maps**2))

    def _noise_levels(self, noise: Noise) -> Tensor:
        """A sigma for each draw of each sample. One sample's draws are spread evenly over the levels."""
        recipe = self.module.recipe
        offset = torch.special.ndtr(noise("sigma", 1))
        shares = (offset + torch.arange(recipe.draws, device=offset.device)).flatten() / recipe.draws
        return diffusion.level(shares, recipe.sampler.highest * MARGIN, recipe.sampler.lowest / MARGIN)

    def _dropout(self, noise: Noise) -> Tensor | None:
        """The factor of each channel of each denoiser block. Validation has none."""
        recipe = self.module.recipe
        if not recipe.dropout or not torch.is_grad_enabled():
            return None
        uniform = torch.special.ndtr(noise("dropout", recipe.draws, sum(self.module.network.block_widths)))
        kept = uniform.flatten(0, 1) > recipe.dropout
        return kept / (1 - recipe.dropout)

    def _guess_loss(self, batch: Batch, stage: Stage, season: Tensors, records: Tensor) -> Tensor:
        """The mean's RMS error along a rollout of means, and the first call's CRPS, which trains only the spread."""
        emulator = self.module
        unit = (emulator.tendency_std / emulator.state_std)[:, 0]
        frames = records[:, :2]
        truth = records[:, 2]
        errors = []
        for call in range(stage.calls):
            if call > 0:
                season = self.season(batch, call + 1)
                truth = self.state(batch, first=call + 2, means=season["means"][:, 2:])[:, 0]
            prepared = emulator.prepare(self.forcing(batch, first=call + 2, count=1), season)
            _, mean, spread = stage.call(emulator.condition, frames, season, prepared)
            if call == 0:
                crps = self._mean(normal_crps((truth - mean).detach(), spread + 1e-4 * unit))
            if stage.scores(call):
                errors.append((self._mean((mean - truth).square()) + 1e-20).sqrt())
            frames = torch.stack([frames[:, 1], mean], 1)
        return (torch.stack(errors).mean(0) + crps) / unit
