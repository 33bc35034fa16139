"""One record against its truth, reduced to area means. Means add over starts; roots and ratios are taken later."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from esmdriver.analysis.score import structure
from esmdriver.analysis.score.baselines import MOMENTS, Reference
from esmdriver.analysis.score.measures import COVERAGES, NEED_ANOMALIES, NEED_RANKS
from esmdriver.analysis.score.structure import Image
from esmdriver.fields import ANY
from esmkernels.memory import empty
from esmkernels.statistics import statistics

MEAN, VARIANCE, EMPIRICAL_CRPS, FAIR_CRPS = range(4)  # The places along the axis of moments.
FAR = 6.0  # Standard deviations, beyond which a tail is nothing in float32, and only slows the arithmetic down.
WHOLE_BOX = 0.95  # The share of the Nino 3.4 box in which the truth must have values.
ROUNDING = 1e-5  # A variance below this share of the squared mean is that of a uniform field, in float32.
SHOWN_MEMBERS = 3  # Whose maps are kept.

_COVERAGES = torch.tensor(COVERAGES, dtype=torch.float32)
_QUANTILES = [f"q{percent}" for percent in (*range(45, 0, -5), *range(55, 100, 5))]  # The ends of the `COVERAGES`.


@dataclass(frozen=True)
class Scope:
    """What is measured, and where. It is the same for every record."""

    measures: Collection[str]
    baselines: Sequence[str]
    areas: Tensor  # `(region, cell)`
    nino_box: Tensor | None  # Each cell's area in the Nino 3.4 box, if that index is scored.
    image: Image | None  # None for a grid that does not circle the globe.

    def wants(self, *measures: str) -> bool:
        """Returns whether any of some measures is asked for."""
        return any(measure in self.measures for measure in measures)


@dataclass(frozen=True)
class Ensemble:
    """A model's forecast of one field. `members` is `(member, level, cell)`, or just the mean of `size` members."""

    members: Tensor
    size: int
    std: Tensor | None = None  # `(level, cell)`, where it is stored in place of the members.

    @property
    def has_members(self) -> bool:
        """Whether each member is at hand."""
        return len(self.members) == self.size


@dataclass(frozen=True)
class _Forecast:
    """A model or a baseline at one level."""

    moments: Sequence[Tensor]  # For each cell. The variance is widened by (M + 1) / M, as the mean's error is.
    members: Tensor | None = None  # `(member, cell)`
    size: float = math.inf
    ranks: dict[str, Tensor] | None = None  # The truth's rank and the members' quantiles, if they are needed.


@dataclass(frozen=True)
class Scored:
    """The result for one level of one record. What few records need is computed on demand."""

    terms: dict[str, Tensor]
    anomalies: Callable[[], Tensor]  # `(forecast and then truth, cell)`, NaN where not valid.
    error_maps: Callable[[], dict[str, Tensor]]
    own_maps: Callable[[], dict[str, Tensor]]


def score_level(models: Sequence[Ensemble], truth: Reference, level: int, scope: Scope, is_sst: bool) -> Scored | None:
    """Scores the models and the baselines at one level of one record. It returns None if no cell can be scored.

    All forecasts are scored on the same cells: those where each of them, the truth and its climatology have a value.
    """
    observed = truth.observed[level]
    missing = torch.full_like(observed, torch.nan)
    normal = truth.climatology.normal[level] if truth.climatology else missing
    of_models = [_model(ensemble, level, observed, scope, missing) for ensemble in models]
    forecasts = [*of_models, *(_baseline(name, truth, level, missing) for name in scope.baselines)]

    moments = empty(4, len(forecasts), len(observed))
    rows = [forecast.moments[moment] if forecast else missing for moment in range(4) for forecast in forecasts]
    torch.stack(rows, out=moments.view(-1, len(observed)))
    means = moments[MEAN]
    known = observed + normal if truth.climatology else observed
    valid = torch.from_numpy(np.isfinite(sum((own.moments[MEAN] for own in forecasts if own), known).numpy()))
    cells = torch.from_numpy(np.flatnonzero(valid.numpy()))
    if not len(cells):
        return None
    weights = scope.areas * valid
    weights /= weights.sum(1, True)

    terms = _area_means(_select(moments, cells), observed[cells], normal[cells], weights[:, cells], scope)
    if scope.wants("member_rmse"):
        terms["member_square_error"] = _member_square_error(terms, forecasts)
    if scope.image and scope.wants("ssim"):
        terms["ssim"] = structure.similarity(scope.image, means, observed, valid, scope.areas * valid)
    if is_sst and scope.nino_box is not None:
        terms |= _nino_terms(forecasts, truth, normal, scope, valid)

    of_members: list[dict[str, Tensor]] = [{} for _ in models]
    for own, model in zip(of_members, of_models):
        if model.ranks:
            own |= _calibration(model.ranks, observed, int(model.size), weights, valid)
        if model.members is not None and truth.climatology and scope.wants("variability_error", "spectrum"):
            own |= _structure_terms(model.members, observed, normal.where(valid, torch.nan), weights, terms, scope)
    terms |= _by_model(of_members)

    def anomalies() -> Tensor:
        return (torch.cat([means, observed[None]]) - normal).where(valid, torch.nan)

    def error_maps() -> dict[str, Tensor]:
        error = (means[: len(models)] - observed).where(valid, torch.nan)
        variance = moments[VARIANCE, : len(models)].where(valid, torch.nan)
        maps = {"bias_map": error, "square_error_map": error * error, "variance_map": variance}
        return maps | {"mapped": terms["square_error"]}

    def own_maps() -> dict[str, Tensor]:
        members = torch.stack([_some_members(model, missing) for model in of_models])
        maps = {"truth_map": observed, "climatology_map": normal, "mean_map": means[: len(models)]}
        return {name: values.where(valid, torch.nan) for name, values in (maps | {"member_map": members}).items()}

    return Scored(terms, anomalies, error_maps, own_maps)


def shown_members(size: int) -> list[int]:
    """Returns the members whose maps are kept: the first, the middle one and the last."""
    return np.unique(np.linspace(0, size - 1, SHOWN_MEMBERS).astype(int)).tolist()


def padded(parts: Sequence[Tensor]) -> Tensor:
    """Stacks tensors whose last axes differ in length, and fills the shorter ones up with NaN."""
    stacked = pad_sequence([part.movedim(-1, 0) for part in parts], batch_first=True, padding_value=torch.nan)
    return stacked.movedim(1, -1)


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


def _model(ensemble: Ensemble, level: int, observed: Tensor, scope: Scope, missing: Tensor) -> _Forecast:
    members = ensemble.members[:, level]
    size = ensemble.size
    if not ensemble.has_members:
        variance = missing if ensemble.std is None else ensemble.std[level].square() * ((size + 1) / size)
        return _Forecast([members[0], variance, missing, missing], size=size)
    if size > 1 and scope.wants(*NEED_RANKS):
        ranks = statistics(members, [*MOMENTS, "rank", "ties", *_QUANTILES], observed)
        return _Forecast(_moments(members, observed, missing, ranks), members, size, ranks)
    return _Forecast(_moments(members, observed, missing), members, size)


def _baseline(name: str, truth: Reference, level: int, missing: Tensor) -> _Forecast | None:
    """Returns a baseline, or None if the truth cannot supply it."""
    observed = truth.observed[level]
    if name == "persistence" and truth.persistence is not None:
        members = truth.persistence[None, level]
        return _Forecast(_moments(members, observed, missing), members, 1)
    if name == "climatology" and truth.climatology:
        members = truth.climatology.members[:, level]
        known = {moment: values[level] for moment, values in truth.climatology.moments.items()}
        return _Forecast(_moments(members, observed, missing, known), members, len(members))
    if name == "damped_persistence" and truth.damped:
        mean = truth.damped.mean[level]
        std = truth.damped.std[level]
        crps = gaussian_crps(mean, std, observed, truth.damped.bounds)
        return _Forecast([mean, std.square(), crps, crps])
    return None


def _moments(
    members: Tensor, observed: Tensor, missing: Tensor, known: dict[str, Tensor] | None = None
) -> list[Tensor]:
    """Returns the mean, the variance, and the empirical and the fair CRPS. `known` holds them, if they are at hand."""
    size = len(members)
    if size == 1:
        miss = (members[0] - observed).abs()
        return [members[0], missing, miss, miss]
    known = known or statistics(members, MOMENTS, observed)
    return [known["mean"], known["std"].square() * ((size + 1) / size), known["crps"], known["fair_crps"]]


def _some_members(model: _Forecast, missing: Tensor) -> Tensor:
    maps = [] if model.members is None else list(model.members[shown_members(len(model.members))])
    return torch.stack(maps + [missing] * (SHOWN_MEMBERS - len(maps)))


def _by_model(of_models: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Joins the models' terms along a first axis. A model that lacks a term has NaN."""
    if len(of_models) == 1:
        return {name: values[None] for name, values in of_models[0].items()}
    examples = {name: values for own in of_models for name, values in own.items()}
    return {name: padded([own.get(name, like * torch.nan) for own in of_models]) for name, like in examples.items()}


def _select(values: Tensor, cells: Tensor) -> Tensor:
    """Returns some cells along the last axis, in a recycled buffer."""
    shape = (*values.shape[:-1], len(cells))
    selected = empty(*values.shape).view(-1)[: math.prod(shape)].view(shape)
    np.take(values.numpy(), cells.numpy(), axis=-1, out=selected.numpy(), mode="clip")
    return selected


def _area_means(moments: Tensor, observed: Tensor, normal: Tensor, weights: Tensor, scope: Scope) -> dict[str, Tensor]:
    """Returns terms as `([forecast,] region)`, from `(moment, forecast, cell)` and the weights `(region, cell)`."""
    by_cell = weights.T

    def mean(values: Tensor) -> Tensor:
        return values @ by_cell

    error = moments[MEAN] - observed
    observed_anomaly = observed - normal
    terms = dict(zip(("variance", "empirical_crps", "crps"), mean(moments[VARIANCE:])))
    terms["square_error"] = mean(error * error)
    terms["bias"] = mean(error)
    if scope.wants("mae"):
        terms["mae"] = mean(error.abs())
    if scope.wants("plumes"):
        terms["truth"] = mean(observed)
    terms["truth_anomaly"] = mean(observed_anomaly)
    if scope.wants(*NEED_ANOMALIES):
        terms["truth_square_anomaly"] = mean(observed_anomaly * observed_anomaly)
        terms["truth_deviation"] = (terms["truth_square_anomaly"] - terms["truth_anomaly"].square()).sqrt()
    if scope.wants("acc"):
        anomaly = moments[MEAN] - normal
        squares = mean(anomaly * anomaly) * terms["truth_square_anomaly"]
        terms["acc"] = mean(anomaly * observed_anomaly) / squares.sqrt()
    if scope.wants("pearson"):
        centre = observed.mean()  # Near enough to every mean to keep the sums of squares accurate.
        x = moments[MEAN] - centre
        y = observed - centre
        mean_x = mean(x)
        mean_y = mean(y)
        variance_y = mean(y * y) - mean_y * mean_y
        variances = (mean(x * x) - mean_x * mean_x) * variance_y
        pearson = (mean(x * y) - mean_x * mean_y) / variances.sqrt()
        terms["pearson"] = pearson.where(variance_y > ROUNDING * mean_y * mean_y, torch.nan)
    return terms


def _member_square_error(terms: dict[str, Tensor], forecasts: Sequence[_Forecast | None]) -> Tensor:
    """Returns the members' mean squared error: that of their mean, plus their squared departures from it."""
    sizes = torch.tensor([[float(forecast.size) if forecast else math.nan] for forecast in forecasts])
    departures = terms["variance"] * (1 - 2 / (sizes + 1))
    return terms["square_error"] + departures.where(sizes > 1, 0)


def _structure_terms(
    members: Tensor, observed: Tensor, normal: Tensor, weights: Tensor, terms: dict[str, Tensor], scope: Scope
) -> dict[str, Tensor]:
    """Returns the spectra, and how far the members' spatial standard deviation is from the truth's.

    `normal` is NaN in the cells that are not scored.
    """
    found = {}
    anomalies = torch.sub(members, normal, out=empty(*members.shape)).nan_to_num_(0)
    if scope.image and scope.wants("spectrum"):
        observed_anomaly = (observed - normal).nan_to_num_(0)
        found["spectrum"] = structure.spectra(scope.image, anomalies, observed_anomaly, normal.isfinite())
    mean = anomalies @ weights.T
    std = (anomalies.square_() @ weights.T - mean * mean).sqrt()
    found["variability_error"] = (std.mean(0) / terms["truth_deviation"]).log().abs()
    return found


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

    lows, highs = torch.stack([of_model[name] for name in _QUANTILES]).view(2, len(_COVERAGES), -1)
    covered = ((lows <= observed) & (observed <= highs)).float()
    tied = (ties > 1).nonzero()[:, 0]
    if tied.numel():
        first = rank[tied] / (size - 1)
        length = (ties[tied] - 1) / (size - 1)
        half = _COVERAGES[:, None] / 2
        covered[:, tied] = ((first + length).minimum(0.5 + half) - first.maximum(0.5 - half)).clamp(min=0) / length
    coverage = weights @ covered.T
    return {
        "rank_histogram": histogram,
        "coverage": coverage,
        "rank_deviation": (histogram - 1 / (size + 1)).square().sum(1).sqrt(),
        "calibration_error": (coverage - _COVERAGES).abs().mean(1),
    }


def _nino_terms(
    forecasts: Sequence[_Forecast | None], truth: Reference, normal: Tensor, scope: Scope, valid: Tensor
) -> dict[str, Tensor]:
    """Returns each forecast's index as a departure from the truth's, and the truth's as an anomaly."""
    area = scope.nino_box
    assert area is not None
    box = (area * valid).nonzero()[:, 0]
    if not box.numel() or area[box].sum() < WHOLE_BOX * area.sum():
        return {}
    weights = area[box] / area[box].sum()
    observed = truth.observed[0, box]
    errors = torch.full((len(forecasts),), torch.nan)
    crps = errors.clone()
    zero = torch.zeros(1)
    for place, forecast in enumerate(forecasts):
        if forecast is None:
            continue
        errors[place] = (forecast.moments[MEAN][box] - observed) @ weights
        if forecast.members is not None:
            of_members = (forecast.members[:, box] - observed) @ weights
            crps[place] = _moments(of_members[:, None], zero, zero)[FAIR_CRPS][0]
        elif truth.damped and math.isinf(forecast.size):
            crps[place] = gaussian_crps(errors[place], truth.damped.std_of_index(0, box, weights), zero[0])
    return {"nino_error": errors, "nino34_crps": crps, "nino_observed": (observed - normal[box]) @ weights}
