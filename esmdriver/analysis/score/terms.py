"""One record against its truth, reduced to area means. Means add over starts; roots and ratios are taken later."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmdriver.analysis.score import structure
from esmdriver.analysis.score.structure import Image
from esmdriver.analysis.score.truth import Reference
from esmdriver.fields import ANY
from esmkernels.memory import empty
from esmkernels.statistics import statistics

FORECASTS = ("model", "persistence", "climatology", "damped_persistence")
DAMPED = FORECASTS.index("damped_persistence")
COVERAGES = torch.arange(1, 10) / 10
FAR = 6.0  # Standard deviations, beyond which a tail is nothing in float32, and only slows the arithmetic down.
_QUANTILES = [f"q{percent}" for percent in (*range(45, 0, -5), *range(55, 100, 5))]
_BASIC = ["mean", "std", "crps", "fair_crps"]


@dataclass(frozen=True)
class Scored:
    """One level of one record."""

    terms: dict[str, Tensor]
    anomalies: Callable[[], Tensor]  # `(forecast and then truth, cell)`, NaN where not valid.


def score_level(
    members: Tensor,
    spread: Tensor | None,
    size: int,
    truth: Reference,
    level: int,
    areas: Tensor,
    nino: Tensor | None,
    image: Image | None,
    wanted: Collection[str],
) -> Scored:
    """`members` is `(member, cell)`, or just the mean of `size` members. `areas` is `(region, cell)`.

    All forecasts are scored on the same cells: those where each of them, and the truth, has a value.
    """
    y, whole = truth.observed[level], len(members) == size
    ranked = whole and size > 1 and bool({"rank_histogram", "rank_deviation", "calibration_error"} & set(wanted))
    own = statistics(members, [*_BASIC, *["rank", "ties", *_QUANTILES] * ranked], y)
    damped = truth.damped
    others = [truth.persistence, truth.climatology, damped.mean if damped else None]
    ensembles = [members, *(None if x is None else x[..., level, :].view(-1, len(y)) for x in others)]
    moments = empty(4, len(FORECASTS), len(y))
    for k, ensemble in enumerate(ensembles):
        torch.stack(_moments(ensemble, y, own if k == 0 else None), out=moments[:, k])
    if damped:
        moments[1, DAMPED] = damped.std[level].square()
        moments[2:, DAMPED] = gaussian_crps(damped.mean[level], damped.std[level], y, damped.bounds)
    if not whole:
        moments[1:, 0] = torch.nan
        moments[1, 0] = torch.nan if spread is None else spread.square() * (size + 1) / size
    normal, mean = y * torch.nan if truth.normal is None else truth.normal[level], moments[0]
    valid = sum((mean[k] for k, ensemble in enumerate(ensembles) if ensemble is not None), y).isfinite()
    weights = areas * valid
    weights /= weights.sum(1, True)
    if not len(cells := valid.nonzero()[:, 0]):
        return Scored({}, lambda: y.new_full((len(FORECASTS) + 1, len(y)), torch.nan))
    terms = _area_means(_pick(moments, cells), y[cells], normal[cells], weights[:, cells])
    deviation, theirs = terms["deviation"][0], y - normal
    if ranked:
        terms |= _calibration(own, y, size, weights, valid)
    if image and "ssim" in wanted:
        terms["ssim"] = structure.similarity(image, mean, y, valid, areas * valid)
    if whole and truth.normal is not None and {"variability_error", "spectrum"} & set(wanted):
        departures = torch.sub(members, normal.where(valid, torch.nan), out=empty(*members.shape)).nan_to_num_(0)
        if image and "spectrum" in wanted:
            terms["spectrum"] = structure.spectra(image, departures, theirs.where(valid, 0), valid)
        first = departures @ weights.T
        terms["variability_error"] = (
            ((departures.square_() @ weights.T - first * first).sqrt().mean(0) / deviation).log().abs()
        )
    if nino is not None and (box := (nino * valid).nonzero()[:, 0]).numel():
        shares = nino[box] / nino[box].sum()
        terms |= _nino(ensembles, y, normal, box, shares, whole)
        if damped:
            std = damped.std_of_index(level, box, shares)
            terms["nino34_crps"][DAMPED] = gaussian_crps(terms["nino_error"][DAMPED], std, torch.zeros(()))
    return Scored(terms, lambda: torch.cat([mean - normal, theirs[None]]).where(valid, torch.nan))


def _pick(values: Tensor, cells: Tensor) -> Tensor:
    """Leaves land out, into a recycled buffer."""
    picked = empty(*values.shape).view(-1)[: values[..., 0].numel() * len(cells)].view(*values.shape[:-1], len(cells))
    np.take(values.numpy(), cells.numpy(), -1, picked.numpy(), "clip")
    return picked


def _area_means(moments: Tensor, y: Tensor, normal: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """Each as `(forecast, region)`, from `(moment, forecast, cell)` and `(region, cell)`."""
    centre = y.mean()  # Near enough to every mean to keep the sums of squares accurate.
    error, ours, x = moments[0] - y, moments[0] - normal, moments[0] - centre
    theirs, y = y - normal, y - centre

    def mean(*fields: Tensor) -> list[Tensor]:
        return [(weights @ field.view(-1, len(y)).T).T for field in fields]

    a, aa, ab, b, bb = mean(ours, ours * ours, ours * theirs, theirs, theirs * theirs)
    mx, xx, xy, my, yy = mean(x, x * x, x * y, y, y * y)
    names = "square_error", "bias", "mae", "variance", "empirical_crps", "crps"
    return dict(zip(names, mean(error * error, error, error.abs(), *moments[1:]))) | {
        "acc": ab / (aa * bb).sqrt(),
        "pearson": (xy - mx * my) / ((xx - mx * mx) * (yy - my * my)).sqrt(),
        "anomaly_error": a - b,
        "deviation": (bb - b * b).sqrt().expand_as(a),
    }


def _moments(ensemble: Tensor | None, y: Tensor, known: dict[str, Tensor] | None) -> list[Tensor]:
    """The mean, the variance, and the empirical and the fair CRPS.

    The variance is widened by (M + 1) / M, as the mean's error is.
    """
    if ensemble is None:
        return [y * torch.nan] * 4
    if (size := len(ensemble)) == 1:
        miss = (ensemble[0] - y).abs()
        return [ensemble[0], y * torch.nan, miss, miss]
    mean, std, crps, fair = ((known := known or statistics(ensemble, _BASIC, y))[name] for name in _BASIC)
    return [mean, std.square() * ((size + 1) / size), crps, fair]


def gaussian_crps(mean: Tensor, std: Tensor, y: Tensor, bounds: tuple[float, float] = ANY) -> Tensor:
    """The CRPS of a normal distribution whose tails beyond `bounds` are moved onto them. The mean lies within them."""
    std = std.clamp(min=1e-20)
    within = y.clamp(*bounds)
    error = within - mean
    z = (error / std).clamp(-FAR, FAR)
    crps = error * torch.erf(z / math.sqrt(2)) + std * (2 * _density(z) - 1 / math.sqrt(math.pi))
    for bound in filter(math.isfinite, bounds):
        edge = (-(mean - bound).abs() / std).clamp(min=-FAR)
        tail = torch.special.ndtr(edge)
        # The integral of the squared distribution function over the tail, which is no longer there.
        lost = tail * (edge * tail + 2 * _density(edge)) - torch.special.ndtr(edge * math.sqrt(2)) / math.sqrt(math.pi)
        crps -= std * lost
    return crps + (y - within).abs()


def _density(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def _calibration(own: dict[str, Tensor], y: Tensor, size: int, weights: Tensor, valid: Tensor) -> dict[str, Tensor]:
    """Where the truth equals some members, as ice does where there is none, it takes each place among them equally."""
    rank, ties = (own[name].where(valid, 0) for name in ("rank", "ties"))
    shares, steps = (weights / (ties + 1)).double(), torch.zeros(len(weights), size + 2, dtype=torch.float64)
    for row, share in zip(steps, shares):
        row += torch.bincount(rank.long(), share, size + 2) - torch.bincount((rank + ties).long() + 1, share, size + 2)
    histogram = steps.cumsum(1)[:, :-1].float()
    lows, highs = torch.stack([own[name] for name in _QUANTILES]).view(2, len(COVERAGES), -1)
    covered = ((lows <= y) & (y <= highs)).float()
    if (tied := (ties > 1).nonzero()[:, 0]).numel():
        first, length, half = rank[tied] / (size - 1), (ties[tied] - 1) / (size - 1), COVERAGES[:, None] / 2
        covered[:, tied] = ((first + length).minimum(0.5 + half) - first.maximum(0.5 - half)).clamp(min=0) / length
    return {
        "rank_histogram": histogram,
        "rank_deviation": (histogram - 1 / (size + 1)).square().sum(1).sqrt(),
        "calibration_error": (covered @ weights.T - COVERAGES[:, None]).abs().mean(0),
    }


def _nino(
    ensembles: list[Tensor | None], y: Tensor, normal: Tensor, box: Tensor, weights: Tensor, whole: bool
) -> dict[str, Tensor]:
    """Each forecast's index as a departure from the truth's, and the truth's as an anomaly."""
    errors = [torch.full((1,), torch.nan) if x is None else (x[:, box] - y[box]) @ weights for x in ensembles]
    crps = torch.cat([_moments(error[:, None], torch.zeros(1), None)[-1] for error in errors])
    crps[0] = crps[0] if whole else torch.nan
    observed = (y[box] - normal[box]) @ weights
    return {
        "nino_error": torch.stack([error.mean() for error in errors]),
        "nino34_crps": crps,
        "nino_observed": observed,
    }
