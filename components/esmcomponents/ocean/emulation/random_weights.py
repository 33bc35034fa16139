"""Builds an untrained emulator with a plausible normalisation, for timing and for tests."""

from collections.abc import Sequence

import torch

from esmcomponents import geography
from esmcomponents.ocean.emulation.channels import Channels, Variable
from esmcomponents.ocean.emulation.recipe import EmulatorRecipe
from esmdriver.fields import ANY, field_of


def random_emulator(kind: type[Channels], recipe: EmulatorRecipe, default_depth: Sequence[float]) -> Channels:
    """Returns an emulator with random weights, which are the same at every call."""

    def variable(name: str, mean: bool) -> Variable:
        field = field_of(name)
        depth = tuple(recipe.depth or default_depth) if field.layered else None
        return Variable(name, field.units, mean, depth)

    fields = [variable(name, mean=kind.LAG == 1) for name in recipe.fields]
    forcing = [variable(name, mean=recipe.forcing_time == "mean") for name in recipe.forcing]
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        emulator = kind(recipe, fields, forcing)
        _randomise_zero_layers(emulator)
    _normalise_by_typical_values(emulator)
    emulator.wet[:] = torch.tensor(geography.sea(emulator.grid))
    emulator.set_constants()
    return emulator


def _randomise_zero_layers(emulator: Channels) -> None:
    """Layers that start at zero would let no noise through."""
    for parameter in emulator.parameters():
        if parameter is not emulator.embedding and parameter.ndim > 1 and not parameter.any():
            parameter.normal_(0, min(0.1, parameter.shape[-1] ** -0.5))


def _normalise_by_typical_values(emulator: Channels) -> None:
    typical = [field_of(name).typical for name in emulator.names]
    ranges = [(-1, 1) if span == ANY else span for span in typical]
    low, high = torch.tensor(ranges, dtype=torch.float32).T[..., None]
    middle = (low + high) / 2
    emulator.mean[:] = middle[emulator.mean_rows]
    if emulator.has_constant_rows:
        emulator.constant_mean[:] = middle
    emulator.std[:] = (high - low) / 4
    emulator.tendency_std[:] = 1e-3 * emulator.state_std  # Small, so that long runs stay finite.
