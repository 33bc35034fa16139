"""The terms of OceanFlow's losses. All fields are normalised."""

import torch
from torch import Tensor

from esmcomponents.ocean.oceanflow.emulator import Emulator, in_units
from esmcomponents.ocean.oceanflow.patterns import grid_sum
from esmcomponents.ocean.oceanflow.transport import INITIAL_STD, SPREAD_FLOOR, Transport
from esmdriver.component import Tensors

PATTERN_SHARE = 0.05  # Gamma p: the share of the error's own pattern in the flow's target.
LEAST_SHARE = 0.25  # Of the error, that the flow is to make however wide the reference is.
TARGET_BOUNDS = (0.05, 10.0)  # Of the spread's target, in the emulator's `residual_unit`.


def grid_norm(x: Tensor) -> Tensor:
    """Returns each channel's Euclidean norm over the grid."""
    return (grid_sum(x * x) + 1e-20).sqrt()


def relative_error(x: Tensor, truth: Tensor) -> Tensor:
    """Returns each channel's relative error (equation 12).

    A true field that is all but zero counts as one of 1% of its usual size.
    """
    cells = truth[0, ..., 0].numel()
    return (grid_norm(x - truth) / grid_norm(truth).clamp(min=0.01 * cells**0.5)).mean((0, 1, 2))


def crps(members: Tensor, truth: Tensor) -> Tensor:
    """Returns the empirical CRPS (equation 14), with the pairs of members taken one shift at a time."""
    count = len(members)
    pairs = sum((members[k:] - members[:-k]).abs().mean() * (count - k) for k in range(1, count))
    return (members - truth).abs().mean() - pairs / count**2


def flow_terms(
    emulator: Emulator,
    transport: Transport,
    *,
    before: Tensor,
    after: Tensor,
    truth: Tensor,
    unit: Tensor,
    normal: Tensors,
) -> dict[str, Tensor]:
    """Returns the terms of the flow's loss for one step (appendix E.4), under their names in `LossWeights`.

    `before` and `after` are the reference members. All of them make the anchor, and the first few go through the flow.
    Errors are measured in the RMS of each channel's `unit`, so that all channels count.
    """
    count = emulator.recipe.members
    anchor = transport.anchor(before, after)
    reference_mean = after.mean(0, keepdim=True)
    before = before[:count]
    after = after[:count]
    reference = transport.departures(after)

    # The residuals should supply the part of the anchor's error that the reference's spread does not cover.
    error = truth - anchor.mean.detach()
    rms_unit = grid_norm(unit) / grid_norm(emulator.sea)
    error_size = (grid_norm(error) / grid_norm(unit)).clamp(*TARGET_BOUNDS)
    covered = grid_norm(transport.std(reference)) / grid_norm(unit)
    target_spread = (error_size**2 - covered**2).clamp(min=0).sqrt().maximum(LEAST_SHARE * error_size)

    # Flow matching, at a random time on the straight path from noise to a target residual.
    noise = transport.noise(normal["residual"])
    loadings = transport.departures(normal["pattern"])
    source = INITIAL_STD * noise
    random_part = (1 - PATTERN_SHARE) * target_spread * noise
    target = random_part + PATTERN_SHARE * loadings / transport.std(loadings) * in_units(error, unit)
    time = torch.special.ndtr(normal["time"])
    velocity = target - source
    if emulator.recipe.learned_flow:
        velocity = transport.velocity(torch.lerp(source, target, time), before, anchor.embedding, time)

    residuals = transport.residuals(noise, before, anchor)
    members = transport.assemble(anchor.mean, reference, residuals)
    # The reference's departures are in proportion to the amplitude, which so gets its gradient, from the spread.
    with_amplitude = reference * (emulator.amplitude / emulator.amplitude.detach())
    spread = transport.std(transport.departures(transport.assemble(anchor.mean, with_amplitude, residuals)))
    mean = members.mean(0, keepdim=True)

    def mean_square(x: Tensor) -> Tensor:
        return (x / rms_unit).square().mean()

    score = crps(members / rms_unit, truth / rms_unit)
    return {
        "matching": (velocity - (target - source)).square().mean(),
        "anchor": relative_error(anchor.mean, truth).mean(),
        "mean": relative_error(mean, truth).mean(),
        "improvement": (mean_square(mean - truth) - mean_square(reference_mean - truth)).relu(),
        "crps": score,
        "gain": (score - crps(after / rms_unit, truth / rms_unit)).relu(),
        "member": relative_error(members, truth).mean(),
        "spread": mean_square(emulator.smooth(spread) - emulator.smooth(error_size * unit)),
        "spread_map": (anchor.spread - target_spread * emulator.sea).square().mean(),
        "floor": mean_square((SPREAD_FLOOR * transport.std(reference) - spread).relu()),
    }
