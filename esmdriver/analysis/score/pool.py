"""Pools each start's terms into the measures of a score, with intervals from a bootstrap over blocks of starts."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import xarray as xr

from esmdriver.analysis.score.measures import AXES, BY_FORECAST, FORECASTS, MEASURES

RESAMPLES = 1000
LEVEL = 0.95
FEWEST = 8  # Starts, for an interval.

Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]

# Terms that are pooled over the same starts form a family. It is named after the term that shows which forecasts a
# start has. Every term that is not listed belongs to the family of `square_error`.
_FAMILIES = {
    "nino_error": "nino_error",
    "nino34_crps": "nino_error",
    "nino_observed": "nino_error",
    "geostrophy_error": "geostrophy_error",
    "lead_days": "lead_days",
}
_KEPT_FOR_EACH_START = ("square_error", "variance", "crps", "nino_error", "nino_observed")
_BITS = 1 << np.arange(len(FORECASTS))  # A set of forecasts is the sum of their bits.
_MODEL = 1


class Pool:
    """Sums of terms over starts, such that at each lead every forecast is scored on the same starts.

    The truth may not supply a baseline for some starts, which are then left out for every forecast. Which those
    are is known only at the end, so there is one sum for each set of forecasts that occurs.
    """

    def __init__(self) -> None:
        self._sums: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self._counts: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self._available: dict[str, list[np.ndarray]] = defaultdict(list)  # Each start's sets of forecasts, by family.
        self._each_start: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, terms: Mapping[str, np.ndarray]) -> None:
        """Adds one start's terms, which lie along the axes in `AXES`."""
        available = {name: _forecasts_in(name, values) for name, values in terms.items() if _family(name) == name}
        for family, sets in available.items():
            self._available[family].append(sets)
        for name, values in terms.items():
            sets = _spread_over(available[_family(name)], values)
            sums = self._sums[name]
            counts = self._counts[name]
            for forecasts in np.unique(sets).tolist():
                known = np.isfinite(values) & (sets == forecasts)
                sums[forecasts] = sums.get(forecasts, 0) + np.where(known, values, 0).astype(float)
                counts[forecasts] = counts.get(forecasts, 0) + known.astype(np.int32)
            if name in _KEPT_FOR_EACH_START:
                self._each_start[name].append(values)

    @property
    def is_empty(self) -> bool:
        """Whether no record has been scored."""
        return not np.any(self._available["square_error"])

    @property
    def starts(self) -> np.ndarray:
        """How many starts are pooled, as `(field, lead)`."""
        return _has_all(np.stack(self._available["square_error"]), self._compared("square_error")).sum(0, np.int32)

    @property
    def available_starts(self) -> np.ndarray:
        """For how many starts each forecast could be scored, as `(field, lead, forecast)`."""
        return _has_all(np.stack(self._available["square_error"])[..., None], _BITS).sum(0, np.int32)

    @np.errstate(invalid="ignore", divide="ignore")
    def measures(self, wanted: Collection[str], block: int) -> xr.Dataset:
        """Returns the `wanted` measures. The bootstrap draws `block` consecutive starts at a time."""
        means = xr.Dataset({name: (AXES[name], self._mean(name)) for name in self._sums})
        means = means.assign(_derived(means.square_error, means.variance, means.crps))
        if len(self._each_start["square_error"]) >= FEWEST:
            means = means.assign(self._intervals(block))
        if self._each_start["nino_error"]:
            means = means.assign(_nino_skill(self._stacked("nino_error"), self._stacked("nino_observed")))

        scores = xr.Dataset(coords={"lead_days": means.lead_days})
        scores["starts"] = ("field", "lead"), self.starts, {"long_name": "starts on which every forecast is scored"}
        about = {"long_name": "starts for which the forecast exists"}
        scores["available_starts"] = ("field", "lead", "forecast"), self.available_starts, about
        for measure in wanted:
            if measure == "nino34":
                names = [str(name) for name in means if str(name).startswith("nino34")]
            else:
                names = [measure + ending for ending in ("", "_interval", "_gain", "_gain_interval")]
            for name in names:
                if name in means:
                    scores[name] = means[name].assign_attrs(long_name=_long_name(name, measure))
        return scores

    def _compared(self, family: str) -> np.ndarray:
        """Returns the set of forecasts that are scored, at each lead and for each field.

        A baseline that would cost more than half of the model's starts is itself left out.
        """
        available = np.stack(self._available[family])
        compared = np.full(available.shape[1:], _MODEL)
        of_model = _has_all(available, compared).sum(0)
        for bit in _BITS[1:]:
            left = _has_all(available, compared | bit).sum(0)
            compared = np.where(2 * left >= of_model, compared | bit, compared)
        return compared

    def _is_pooled(self, name: str, available: np.ndarray | int, compared: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Returns which elements of a term count, for a start that has the `available` forecasts."""
        pooled = _spread_over(_has_all(available, compared), like)
        if "forecast" not in AXES[name]:
            return pooled
        return pooled & _spread_over(_has_all(compared[..., None], _BITS), like)

    def _mean(self, name: str) -> np.ndarray:
        compared = self._compared(_family(name))
        total = count = np.zeros(())
        for forecasts, sums in self._sums[name].items():
            pooled = self._is_pooled(name, forecasts, compared, sums)
            total = total + sums * pooled
            count = count + self._counts[name][forecasts] * pooled
        return total / count

    def _pooled_values(self, name: str) -> list[np.ndarray]:
        """Returns each start's values of a term, with NaN for those that are left out."""
        family = _family(name)
        compared = self._compared(family)
        return [
            np.where(self._is_pooled(name, available, compared, values), values, np.float32("nan"))
            for available, values in zip(self._available[family], self._each_start[name], strict=True)
        ]

    def _stacked(self, name: str) -> np.ndarray:
        return np.stack(self._pooled_values(name)).astype(float)

    def _intervals(self, block: int) -> Variables:
        """Returns the percentiles of a bootstrap. Every forecast gets the same draws, so gains are paired."""
        terms = {name: self._pooled_values(name) for name in ("square_error", "variance", "crps")}
        times_drawn = _block_bootstrap(len(terms["crps"]), block)
        intervals: dict[str, list[np.ndarray]] = defaultdict(list)
        for field, starts in enumerate(self.starts):
            drawn = {}
            for name, each_start in terms.items():
                values = np.stack([start[field] for start in each_start])
                sums = np.tensordot(times_drawn, np.nan_to_num(values), 1)
                counts = np.tensordot(times_drawn, np.isfinite(values), 1)
                drawn[name] = xr.DataArray(sums / counts, dims=("draw", *BY_FORECAST[1:]))
            has_enough = (starts >= FEWEST)[:, None, None]
            for name, draws in (_derived(**drawn) | {"crps": drawn["crps"]}).items():
                intervals[name].append(np.where(has_enough, _central_interval(draws.values), np.nan))
        axes = (*BY_FORECAST, "bound")
        return {f"{name}_interval": (axes, np.moveaxis(np.stack(parts), 1, -1)) for name, parts in intervals.items()}


def _family(name: str) -> str:
    return _FAMILIES.get(name, "square_error")


def _forecasts_in(name: str, values: np.ndarray) -> np.ndarray:
    """Returns the set of forecasts that have a value, along the term's axes up to `lead`."""
    known = np.isfinite(values)
    if "forecast" not in AXES[name]:
        return known * _MODEL
    if "region" in AXES[name]:
        known = known.any(-1)
    return known @ _BITS


def _has_all(available: np.ndarray | int, wanted: np.ndarray) -> np.ndarray:
    return np.asarray(available & wanted == wanted)


def _spread_over(leading: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Returns an array along the first axes of `like`, shaped so that it broadcasts over the others."""
    return np.expand_dims(leading, tuple(range(leading.ndim, like.ndim)))


def _block_bootstrap(starts: int, block: int) -> np.ndarray:
    """Returns how often each start is drawn, as `(draw, start)`, in a circular block bootstrap."""
    firsts = np.random.default_rng(0).integers(starts, size=(RESAMPLES, math.ceil(starts / block), 1))
    draws = ((firsts + np.arange(block)) % starts).reshape(RESAMPLES, -1)[:, :starts]
    return np.stack([np.bincount(draw, minlength=starts) for draw in draws]).astype(float)


def _central_interval(draws: np.ndarray) -> np.ndarray:
    """Returns the two percentiles along the first axis that enclose `LEVEL` of the finite draws."""
    finite = np.isfinite(draws).sum(0)
    places = np.rint(np.multiply.outer([1 - LEVEL, 1 + LEVEL], (finite - 1) / 2)).astype(int)
    return np.take_along_axis(np.sort(draws, 0), places, 0)


def _derived(square_error: xr.DataArray, variance: xr.DataArray, crps: xr.DataArray) -> dict[str, xr.DataArray]:
    rmse = square_error**0.5
    spread = variance**0.5
    return {
        "rmse": rmse,
        "spread": spread,
        "spread_skill": spread / rmse,
        "rmse_gain": _gain(rmse),
        "crps_gain": _gain(crps),
    }


def _gain(error: xr.DataArray) -> xr.DataArray:
    """Returns the share of each baseline's error that the model removes."""
    return (1 - error.isel(forecast=0) / error).transpose(*error.dims)


def _long_name(name: str, measure: str) -> str:
    ending = name.removeprefix(measure)
    ending = ending.replace("_gain", ", share of it that the model removes")
    ending = ending.replace("_interval", f", {LEVEL:.0%} interval")
    return MEASURES[measure] + ending.replace("_", ": ", 1).replace("_", " ")


def _nino_skill(error: np.ndarray, observed: np.ndarray) -> Variables:
    """Returns the skill of the Nino 3.4 index, from `(start, lead, forecast)` and `(start, lead)`."""
    truth = observed[..., None] + 0 * error  # NaN wherever the forecast is.
    forecast = truth + error

    def mean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
        return np.nansum(values, axis, keepdims=True) / np.isfinite(values).sum(axis, keepdims=True)

    def correlation(axis: int | tuple[int, ...]) -> np.ndarray:
        x = forecast - mean(forecast, axis)
        y = truth - mean(truth, axis)
        r = mean(x * y, axis) / (mean(x * x, axis) * mean(y * y, axis)) ** 0.5
        return np.where(np.isfinite(x).sum(axis) >= 3, r.squeeze(axis), np.nan)

    return {
        "nino34_rmse": (("lead", "forecast"), mean(error**2, 0)[0] ** 0.5),
        "nino34_correlation": (("lead", "forecast"), correlation(0)),
        "nino34_correlation_over_all_leads": (("forecast",), correlation((0, 1))),
    }
