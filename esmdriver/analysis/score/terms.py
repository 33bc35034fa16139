"""One record against its truth, reduced to area means. Means add over starts; roots and ratios are taken later."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmdriver.analysis.score import structure
from esmdriver.analysis.score.measures import FORECASTS
from esmdriver.analysis.score.structure import Image
from esmdriver.analysis.score.truth import Reference
from esmdriver.fields import ANY
from esmkernels.memory import empty
from esmkernels.statistics import statistics

MODEL = FORECASTS.index("model")
DAMPED = FORECASTS.index("damped_persistence")
MEAN, VARIANCE, EMPIRICAL_CRPS, FAIR_CRPS = range(4)  # The places along the axis of moments.
COVERAGES = torch.arange(1, 10) / 10
FAR = 6.0  # Standard deviations, beyond which a tail is nothing in float32, and only slows the arithmetic down.
WHOLE_BOX = 0.95  # The share of the Nino 3.4 box in which the truth must have values.

_BASIC = ["mean", "std", "crps", "fair_crps"]
_QUANTILES = [f"q{percent}" for percent in (*range(45, 0, -5), *range(55, 100, 5))]  # The ends of the `COVERAGES`.
_NEED_RANKS = {"rank_histogram", "rank_deviation", "calibration_error"}


@dataclass(frozen=True)
class Scope:
    """What is measured, and where. It is the same for every record."""

    measures: Collection[str]
    areas: Tensor  # `(region, cell)`
    nino_box: Tensor | None  # Each cell's area in the Nino 3.4 box, if that index is scored.
    image: Image | None  # None for a grid that does not circle the globe.


@dataclass(frozen=True)
class Scored:
    """The result for one level of one record."""

    terms: dict[str, Tensor]
    anomalies: Callable[[], Tensor]  # `(forecast and then truth, cell)`, NaN where not valid.


def score_level(
    members: Tensor, spread: Tensor | None, size: int, truth: Reference, level: int, scope: Scope, is_sst: bool
) -> Scored:
    """Scores the model and the baselines at one level of one record.

    `members` is `(member, cell)`, or just the mean of `size` members, whose standard deviation `spread` may then give.
    All forecasts are scored on the same cells: those where each of them, and the truth, has a value.
    """
    observed = truth.observed[level]
    normal = observed * torch.nan if truth.normal is None else truth.normal[level]
    has_members = len(members) == size
    needs_ranks = has_members and size > 1 and not _NEED_RANKS.isdisjoint(scope.measures)
    wanted = [*_BASIC, "rank", "ties", *_QUANTILES] if needs_ranks else _BASIC
    of_model = statistics(members, wanted, observed)

    ensembles = [members, *_baselines(truth, level)]
    moments = _moments_of_all(ensembles, observed, of_model, truth, level)
    if not has_members:
        moments[VARIANCE:, MODEL] = torch.nan
        if spread is not None:
            moments[VARIANCE, MODEL] = spread.square() * (size + 1) / size
    means = moments[MEAN]
    valid = sum((mean for mean, ensemble in zip(means, ensembles) if ensemble is not None), observed).isfinite()
    cells = valid.nonzero()[:, 0]
    if not len(cells):
        return Scored({}, lambda: observed.new_full((len(FORECASTS) + 1, len(observed)), torch.nan))
    weights = scope.areas * valid
    weights /= weights.sum(1, True)

    terms = _area_means(_select(moments, cells), observed[cells], normal[cells], weights[:, cells])
    observed_anomaly = observed - normal
    if needs_ranks:
        terms |= _calibration(of_model, observed, size, weights, valid)
    if scope.image and "ssim" in scope.measures:
        terms["ssim"] = structure.similarity(scope.image, means, observed, valid, scope.areas * valid)
    if has_members and truth.normal is not None and {"variability_error", "spectrum"} & set(scope.measures):
        anomalies = torch.sub(members, normal.where(valid, torch.nan), out=empty(*members.shape)).nan_to_num_(0)
        if scope.image and "spectrum" in scope.measures:
            terms["spectrum"] = structure.spectra(scope.image, anomalies, observed_anomaly.where(valid, 0), valid)
        terms["variability_error"] = _variability_error(anomalies, weights, terms["deviation"][0])
    if is_sst and scope.nino_box is not None:
        terms |= _nino_terms(ensembles, truth, normal, scope.nino_box, valid, has_members)
    return Scored(terms, lambda: torch.cat([means - normal, observed_anomaly[None]]).where(valid, torch.nan))


def gaussian_crps(mean: Tensor, std: Tensor, observed: Tensor, bounds: tuple[float, float] = ANY) -> Tensor:
    """Returns the CRPS of a normal distribution whose tails beyond `bounds` are moved onto them.

    The mean must lie within the bounds.
    """
    std = std.clamp(min=1e-20)
    within = observed.clamp(*bounds)
    error = within - mean
    z = (error / std).clamp(-FAR, FAR)
    crps = error * torch.erf(z / math.sqrt(2)) + std * (2 * _density(z) - 1 / math.sqrt(math.pi))
    for bound in filter(math.isfinite, bounds):
        edge = (-(mean - bound).abs() / std).clamp(min=-FAR)
        tail = torch.special.ndtr(edge)
        # The integral of the squared distribution function over the tail, which is no longer there.
        lost = tail * (edge * tail + 2 * _density(edge)) - torch.special.ndtr(edge * math.sqrt(2)) / math.sqrt(math.pi)
        crps -= std * lost
    return crps + (observed - within).abs()


def _density(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def _baselines(truth: Reference, level: int) -> list[Tensor | None]:
    """Returns each baseline as `(member, cell)`, in the order of `FORECASTS`."""
    cells = truth.observed.shape[-1]
    baselines = [truth.persistence, truth.climatology, truth.damped.mean if truth.damped else None]
    return [None if values is None else values[..., level, :].view(-1, cells) for values in baselines]


def _moments_of_all(
    ensembles: list[Tensor | None], observed: Tensor, of_model: dict[str, Tensor], truth: Reference, level: int
) -> Tensor:
    """Returns `(moment, forecast, cell)`."""
    moments = empty(4, len(FORECASTS), len(observed))
    for forecast, ensemble in enumerate(ensembles):
        known = of_model if forecast == MODEL else None
        torch.stack(_moments(ensemble, observed, known), out=moments[:, forecast])
    if damped := truth.damped:
        moments[VARIANCE, DAMPED] = damped.std[level].square()
        moments[EMPIRICAL_CRPS:, DAMPED] = gaussian_crps(damped.mean[level], damped.std[level], observed, damped.bounds)
    return moments


def _moments(ensemble: Tensor | None, observed: Tensor, known: dict[str, Tensor] | None = None) -> list[Tensor]:
    """Returns the mean, the variance, and the empirical and the fair CRPS. `known` holds them, if they are at hand.

    The variance is widened by (M + 1) / M, as the mean's error is.
    """
    if ensemble is None:
        return [observed * torch.nan] * 4
    size = len(ensemble)
    if size == 1:
        miss = (ensemble[0] - observed).abs()
        return [ensemble[0], observed * torch.nan, miss, miss]
    known = known or statistics(ensemble, _BASIC, observed)
    return [known["mean"], known["std"].square() * ((size + 1) / size), known["crps"], known["fair_crps"]]


def _select(values: Tensor, cells: Tensor) -> Tensor:
    """Returns some cells along the last axis, in a recycled buffer."""
    shape = (*values.shape[:-1], len(cells))
    selected = empty(*values.shape).view(-1)[: math.prod(shape)].view(shape)
    np.take(values.numpy(), cells.numpy(), axis=-1, out=selected.numpy(), mode="clip")
    return selected


def _area_means(moments: Tensor, observed: Tensor, normal: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """Returns terms as `(forecast, region)`, from `(moment, forecast, cell)` and the weights `(region, cell)`."""

    def mean(values: Tensor) -> Tensor:
        return (weights @ values.view(-1, len(observed)).T).T

    error = moments[MEAN] - observed
    anomaly = moments[MEAN] - normal
    observed_anomaly = observed - normal
    mean_observed_anomaly = mean(observed_anomaly)
    observed_square = mean(observed_anomaly * observed_anomaly)
    anomaly_error = mean(anomaly) - mean_observed_anomaly

    centre = observed.mean()  # Near enough to every mean to keep the sums of squares accurate.
    x = moments[MEAN] - centre
    y = observed - centre
    mean_x = mean(x)
    mean_y = mean(y)
    covariance = mean(x * y) - mean_x * mean_y
    variances = (mean(x * x) - mean_x * mean_x) * (mean(y * y) - mean_y * mean_y)
    return {
        "square_error": mean(error * error),
        "bias": mean(error),
        "mae": mean(error.abs()),
        "variance": mean(moments[VARIANCE]),
        "empirical_crps": mean(moments[EMPIRICAL_CRPS]),
        "crps": mean(moments[FAIR_CRPS]),
        "acc": mean(anomaly * observed_anomaly) / (mean(anomaly * anomaly) * observed_square).sqrt(),
        "pearson": covariance / variances.sqrt(),
        "anomaly_error": anomaly_error,
        "deviation": (observed_square - mean_observed_anomaly * mean_observed_anomaly).sqrt().expand_as(anomaly_error),
    }


def _variability_error(anomalies: Tensor, weights: Tensor, observed_std: Tensor) -> Tensor:
    """Returns how far the members' spatial standard deviation is from the truth's. It overwrites `anomalies`."""
    mean = anomalies @ weights.T
    std = (anomalies.square_() @ weights.T - mean * mean).sqrt()
    return (std.mean(0) / observed_std).log().abs()


def _calibration(
    of_model: dict[str, Tensor], observed: Tensor, size: int, weights: Tensor, valid: Tensor
) -> dict[str, Tensor]:
    """Returns the rank histogram, and the errors of it and of the central intervals' coverage.

    Where the truth equals some members, as ice does where there is none, it takes each place among them equally.
    """
    rank = of_model["rank"].where(valid, 0)
    ties = of_model["ties"].where(valid, 0)
    shares = (weights / (ties + 1)).double()
    steps = torch.zeros(len(weights), size + 2, dtype=torch.float64)  # The histogram's differences.
    for row, share in zip(steps, shares):
        row += torch.bincount(rank.long(), share, size + 2) - torch.bincount((rank + ties).long() + 1, share, size + 2)
    histogram = steps.cumsum(1)[:, :-1].float()

    lows, highs = torch.stack([of_model[name] for name in _QUANTILES]).view(2, len(COVERAGES), -1)
    covered = ((lows <= observed) & (observed <= highs)).float()
    tied = (ties > 1).nonzero()[:, 0]
    if tied.numel():
        first = rank[tied] / (size - 1)
        length = (ties[tied] - 1) / (size - 1)
        half = COVERAGES[:, None] / 2
        covered[:, tied] = ((first + length).minimum(0.5 + half) - first.maximum(0.5 - half)).clamp(min=0) / length
    return {
        "rank_histogram": histogram,
        "rank_deviation": (histogram - 1 / (size + 1)).square().sum(1).sqrt(),
        "calibration_error": (covered @ weights.T - COVERAGES[:, None]).abs().mean(0),
    }


def _nino_terms(
    ensembles: list[Tensor | None], truth: Reference, normal: Tensor, area: Tensor, valid: Tensor, has_members: bool
) -> dict[str, Tensor]:
    """Returns each forecast's index as a departure from the truth's, and the truth's as an anomaly."""
    box = (area * valid).nonzero()[:, 0]
    if not box.numel() or area[box].sum() < WHOLE_BOX * area.sum():
        return {}
    weights = area[box] / area[box].sum()
    observed = truth.observed[0, box]
    errors = [
        torch.full((1,), torch.nan) if ensemble is None else (ensemble[:, box] - observed) @ weights
        for ensemble in ensembles
    ]
    mean_errors = torch.stack([error.mean() for error in errors])
    crps = torch.cat([_moments(error[:, None], torch.zeros(1))[FAIR_CRPS] for error in errors])
    if not has_members:
        crps[MODEL] = torch.nan
    if truth.damped:
        std = truth.damped.std_of_index(0, box, weights)
        crps[DAMPED] = gaussian_crps(mean_errors[DAMPED], std, torch.zeros(()))
    return {"nino_error": mean_errors, "nino34_crps": crps, "nino_observed": (observed - normal[box]) @ weights}
