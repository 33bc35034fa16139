"""One record against its truth, reduced to area means. Means add over starts; roots and ratios are taken later."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from esmdriver.analysis import structure
from esmdriver.analysis.structure import Image
from esmdriver.analysis.truth import Reference
from esmkernels.statistics import statistics

FORECASTS = ("model", "persistence", "climatology", "damped_persistence")
COVERAGES = torch.arange(1, 10) / 10
_QUANTILES = [f"q{percent}" for percent in (*range(45, 0, -5), *range(55, 100, 5))]
_BASIC = ["mean", "std", "crps", "fair_crps"]


@dataclass(frozen=True)
class Scored:
    """One level of one record."""

    terms: dict[str, Tensor]
    anomalies: Tensor  # `(forecast and then truth, cell)`, NaN where not valid.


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
    others = [truth.persistence, truth.climatology, truth.damped]
    ensembles = [members, *(None if x is None else x[..., level, :].view(-1, len(y)) for x in others)]
    there = torch.tensor([x is not None for x in ensembles])
    mean, variance, crps, fair = torch.stack([_moments(x, y, own if x is members else None) for x in ensembles], 1)
    valid = (mean[there].sum(0) + y).isfinite()
    if not whole:
        variance[0], crps[0], fair[0] = (
            torch.nan if spread is None else spread.square() * (size + 1) / size,
            torch.nan,
            torch.nan,
        )
    weights = areas * valid
    weights = weights / weights.sum(1, True)

    def average(*fields: Tensor) -> Tensor:
        stacked = torch.stack(fields)
        return stacked.masked_fill_(~valid, 0) @ weights.T

    normal = y * torch.nan if truth.normal is None else truth.normal[level]
    error, ours, theirs = mean - y, mean - normal, y - normal
    centre = y.where(valid, 0) @ weights[0].nan_to_num(0)  # Near enough to the mean to keep the sums accurate.
    x0, y0 = mean - centre, y - centre
    means = average(
        error.square(),
        error,
        error.abs(),
        variance,
        crps,
        fair,
        ours,
        ours.square(),
        ours * theirs,
        x0,
        x0.square(),
        x0 * y0,
    )
    square, bias, mae, spreads, empirical, unbiased, a, aa, ab, mx, xx, xy = means
    b, bb, my, yy = average(theirs, theirs.square(), y0, y0.square())
    deviation = (bb - b * b).sqrt()
    terms = {
        "square_error": square,
        "bias": bias,
        "mae": mae,
        "variance": spreads,
        "empirical_crps": empirical,
        "crps": unbiased,
        "acc": ab / (aa * bb).sqrt(),
        "pearson": (xy - mx * my) / ((xx - mx * mx) * (yy - my * my)).sqrt(),
        "anomaly_error": a - b,
        "deviation": deviation.expand_as(a),
    }
    if ranked:
        terms |= _calibration(own, y, size, weights, valid)
    if image and "ssim" in wanted:
        terms["ssim"] = structure.similarity(image, mean, y, valid, areas * valid)
    if whole and truth.normal is not None and {"variability_error", "spectrum"} & set(wanted):
        departures = (members - normal).masked_fill_(~valid, 0)
        if image and "spectrum" in wanted:
            terms["spectrum"] = structure.spectra(image, departures, theirs.where(valid, 0), valid)
        first = departures @ weights.T
        terms["variability_error"] = (
            ((departures.square_() @ weights.T - first * first).sqrt().mean(0) / deviation).log().abs()
        )
    if nino is not None and (box := (nino * valid).nonzero()[:, 0]).numel():
        terms |= _nino(ensembles, y, normal, box, nino[box] / nino[box].sum(), whole)
    return Scored(terms, torch.cat([ours, theirs[None]]).where(valid, torch.nan))


def _moments(ensemble: Tensor | None, y: Tensor, known: dict[str, Tensor] | None) -> Tensor:
    """The mean, the variance and both CRPS. The variance is widened by (M + 1) / M, as the mean's error is."""
    if ensemble is None:
        return y.new_full((4, len(y)), torch.nan)
    if (size := len(ensemble)) == 1:
        miss = (ensemble[0] - y).abs()
        return torch.stack([ensemble[0], y * torch.nan, miss, miss])
    mean, std, crps, fair = ((known := known or statistics(ensemble, _BASIC, y))[name] for name in _BASIC)
    return torch.stack([mean, std.square() * ((size + 1) / size), crps, fair])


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
    crps = torch.stack([statistics(error[:, None], ["crps"], torch.zeros(1))["crps"][0] for error in errors])
    crps[0] = crps[0] if whole else torch.nan
    observed = (y[box] - normal[box]) @ weights
    return {
        "nino_error": torch.stack([error.mean() for error in errors]),
        "nino34_crps": crps,
        "nino_observed": observed,
    }
