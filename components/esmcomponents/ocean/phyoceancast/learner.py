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
    z = error / spread
    return error * torch.erf(z * math.sqrt(0.5)) + spread * (math.sqrt(2) * torch.exp(-0.5 * z * z) - 1) / math.pi**0.5


class Learner(EmulatorLearner):
    """Without `guess`, every stage trains everything by the denoising loss."""

    Emulator = Emulator

    def __init__(self, recipe: Recipe, data: TrainingSet) -> None:
        super().__init__(recipe, data)
        self.parts = ("guess", "denoiser") if recipe.guess else (None,)
        self.terms += [f"guess: {label}" for label in self.module.labels if recipe.guess]

    def plan(self, stages: Sequence[Stage], start: Weights | None) -> None:
        super().plan(stages, start)
        if self.module.guess and (self.trained[0], self.trained[-1]) != self.parts:
            raise InputError("train.stages: with 'guess', the first stage trains the guess, and the last the denoiser.")
        for k, stage in enumerate(stages):
            if stage.calls > 1 and stage.part != "guess":
                raise InputError(f"train.stages.{k}.calls: a denoiser is trained on single steps.")

    def window(self, stage: Stage) -> int:
        return 2 + stage.calls

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor]:
        """Each cell's share of its channel's sea, and each channel's weight, which doubles by `depth_scale`."""
        emulator = self.module
        area = emulator.sea * emulator.latitude.cos()
        depth = area.new_tensor([z for field in emulator.fields for z in field.depth or [0]])
        weights = 1 + depth / emulator.recipe.depth_scale
        return area / area.sum((0, 1, 2)), weights / weights.mean()

    def _mean(self, x: Tensor) -> Tensor:
        """Over the batch and the sea."""
        return (x * self._weights[0]).flatten(0, 2).sum(0) / len(x)

    def loss(self, batch: Batch, stage: Stage, noise: Noise) -> dict[str, Tensor]:
        season = self.season(batch, 1)
        records = self.state(batch, 0, season["centres"])
        if stage.part == "guess":
            names, terms = self.terms[self.module.channels :], self._guess(batch, stage, season, records)
        else:
            names, terms = self.module.labels, self._denoising(batch, stage, season, records, noise)
        return dict(zip(names, terms * self._weights[1]))

    def _denoising(self, batch: Batch, stage: Stage, season: Tensors, records: Tensor, noise: Noise) -> Tensor:
        emulator, recipe, learning = self.module, self.module.recipe, torch.is_grad_enabled()
        with frozen(records) if recipe.guess else nullcontext():
            prepared = emulator.prepare(self.forcing(batch, 2, 1), season)
            features, mean, spread = stage.call(emulator.condition, records[:, :2], season, prepared)
        residual = (records[:, 2] - mean) / spread.clamp(min=1e-12)
        residual = residual.clamp(-GUESS_BOUND, GUESS_BOUND) if recipe.guess or recipe.local else residual
        features, residual = (
            x.repeat_interleave(recipe.draws, 0) for x in (emulator.network.enter_features(features), residual)
        )

        def uniform(label: str, *shape: int) -> Tensor:
            return torch.special.ndtr(noise(label, *shape))

        # One sample's draws are spread evenly over the levels.
        shares = (uniform("sigma", 1) + torch.arange(recipe.draws, device=mean.device)).flatten() / recipe.draws
        sigma, kept = diffusion.level(shares, recipe.sampler.highest * MARGIN, recipe.sampler.lowest / MARGIN), None
        if learning and recipe.dropout:
            kept = uniform("dropout", recipe.draws, sum(emulator.network.blocks)).flatten(0, 1) > recipe.dropout
            kept = kept / (1 - recipe.dropout)
        normal, each = noise("noise", recipe.draws, *residual.shape[1:]).flatten(0, 1), sigma[:, None, None, None]
        given = torch.addcmul(residual, normal, each), sigma, features, emulator.network.modulations(sigma, kept)
        return self._mean((stage.call(emulator.denoise, *given) - residual).square() * (1 + 1 / each**2))

    def _guess(self, batch: Batch, stage: Stage, season: Tensors, records: Tensor) -> Tensor:
        """The mean's RMS error along a rollout of means, and the first call's CRPS, which trains only the spread."""
        emulator, frames, truth, scores = self.module, records[:, :2], records[:, 2], []
        unit = (emulator.tendency / emulator.scale[: emulator.channels])[:, 0]
        for call in range(stage.calls):
            if call:
                season = self.season(batch, call + 1)
                truth = self.state(batch, call + 2, season["centres"][:, 2:])[:, 0]
            prepared = emulator.prepare(self.forcing(batch, call + 2, 1), season)
            _, mean, spread = stage.call(emulator.condition, frames, season, prepared)
            if not call:
                calibration = self._mean(normal_crps((truth - mean).detach(), spread + 1e-4 * unit))
            if stage.scores(call):
                scores.append((self._mean((mean - truth).square()) + 1e-20).sqrt())
            frames = torch.stack([frames[:, 1], mean], 1)
        return (torch.stack(scores).mean(0) + calibration) / unit
