"""Pools each start's terms into the measures of a score, with intervals from a bootstrap over blocks of starts."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import xarray as xr

RESAMPLES = 1000
LEVEL = 0.95
FEWEST = 8  # Starts, for an interval.

_BY_FORECAST = ("field", "lead", "forecast", "region")
_OF_MODEL = ("field", "lead", "region")

# The measures that a score may hold, with their meaning.
MEASURES = {
    "rmse": "root mean square error of the ensemble mean",
    "mae": "mean absolute error of the ensemble mean",
    "bias": "mean error",
    "acc": "anomaly correlation",
    "pearson": "spatial correlation",
    "ssim": "structural similarity",
    "crps": "fair CRPS",
    "empirical_crps": "empirical CRPS",
    "spread": "ensemble spread, corrected for the ensemble's size",
    "spread_skill": "ratio of spread to RMSE",
    "rank_histogram": "share of the sea in which the truth has each rank",
    "rank_deviation": "RankDev: the rank histogram's distance from flat",
    "calibration_error": "CalibErr: mean error in the coverage of central intervals",
    "tendency_error": "error in the change of the mean anomaly, in the truth's standard deviations",
    "geostrophy_error": "error in the correlation of surface currents with the sea's slope",
    "variability_error": "log ratio of the members' spatial standard deviation to the truth's",
    "spectrum": "zonal power spectrum of anomalies",
    "nino34": "Nino 3.4 skill",
}

AXES = {
    **dict.fromkeys(["square_error", "bias", "mae", "variance", "empirical_crps", "crps"], _BY_FORECAST),
    **dict.fromkeys(["acc", "pearson", "ssim", "tendency_error"], _BY_FORECAST),
    **dict.fromkeys(["rank_deviation", "calibration_error", "variability_error"], _OF_MODEL),
    "rank_histogram": (*_OF_MODEL, "rank"),
    "spectrum": ("field", "lead", "of", "wavenumber"),
    "geostrophy_error": ("lead", "forecast", "region"),
    **dict.fromkeys(["nino_error", "nino34_crps"], ("lead", "forecast")),
    **dict.fromkeys(["nino_observed", "lead_days"], ("lead",)),
}
_KEPT = ("square_error", "variance", "crps", "nino_error", "nino_observed")


class Pool:
    """Sums over starts, in their order. Only the few terms that intervals need are kept for each start."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}
        self._counts: dict[str, np.ndarray] = {}
        self._each: dict[str, list[np.ndarray]] = {name: [] for name in _KEPT}

    def add(self, terms: Mapping[str, np.ndarray]) -> None:
        for name, values in terms.items():
            known = np.isfinite(values)
            self._sums[name] = self._sums.get(name, 0) + np.where(known, values, 0).astype(float)
            self._counts[name] = self._counts.get(name, 0) + known.astype(np.int32)
            if name in _KEPT:
                self._each[name].append(values)

    @property
    def starts(self) -> np.ndarray:
        """`(field, lead)`: how many were scored."""
        return self._counts["square_error"][:, :, 0].max(-1) if "square_error" in self._counts else np.zeros(0)

    @np.errstate(invalid="ignore")
    def mean(self, name: str) -> np.ndarray:
        return self._sums[name] / self._counts[name]

    @np.errstate(invalid="ignore", divide="ignore")
    def measures(self, wanted: Collection[str], block: int) -> xr.Dataset:
        means = xr.Dataset({name: (AXES[name], self.mean(name)) for name in self._sums})
        means = means.assign(_derived(means.square_error, means.variance, means.crps))
        if len(self._each["square_error"]) >= FEWEST:
            means = means.assign(self._intervals(block))
        if self._each["nino_error"]:
            means = means.assign(_nino(*(np.stack(self._each[name]).astype(float) for name in _KEPT[3:])))
        scores = xr.Dataset({"starts": (("field", "lead"), self.starts)}, {"lead_days": means.lead_days})
        for measure in wanted:
            names = [measure, *(measure + end for end in ("_interval", "_gain", "_gain_interval"))]
            for name in [str(key) for key in means if str(key).startswith("nino34")] if measure == "nino34" else names:
                if name in means:
                    scores[name] = means[name].assign_attrs(long_name=MEASURES[measure] + _suffix(name, measure))
        return scores

    def _intervals(self, block: int) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """Percentiles of a circular block bootstrap. Every forecast gets the same draws, so gains are paired."""
        count = len(self._each["square_error"])
        firsts = np.random.default_rng(0).integers(count, size=(RESAMPLES, math.ceil(count / block), 1))
        draws = ((firsts + np.arange(block)) % count).reshape(RESAMPLES, -1)[:, :count]
        times = np.stack([np.bincount(draw, minlength=count) for draw in draws]).astype(float)
        found: dict[str, list[np.ndarray]] = {}
        for field in range(len(self.starts)):
            terms = [np.stack([start[field] for start in self._each[name]]) for name in _KEPT[:3]]
            means = [np.tensordot(times, np.nan_to_num(x), 1) / np.tensordot(times, np.isfinite(x), 1) for x in terms]
            drawn = [xr.DataArray(x, dims=("draw", *_BY_FORECAST[1:])) for x in means]
            for name, values in (_derived(*drawn) | {"crps": drawn[2]}).items():
                ordered, valid = np.sort(values.values, 0), np.isfinite(values.values).sum(0)
                places = np.rint(np.multiply.outer([1 - LEVEL, 1 + LEVEL], (valid - 1) / 2)).astype(int)
                enough = (self.starts[field] >= FEWEST)[:, None, None]
                found.setdefault(name, []).append(np.where(enough, np.take_along_axis(ordered, places, 0), np.nan))
        axes = (*_BY_FORECAST, "bound")
        return {f"{name}_interval": (axes, np.moveaxis(np.stack(parts), 1, -1)) for name, parts in found.items()}


def _derived(square_error: xr.DataArray, variance: xr.DataArray, crps: xr.DataArray) -> dict[str, xr.DataArray]:
    """A gain is the share of a baseline's error that the model removes."""
    rmse, spread = square_error**0.5, variance**0.5
    gains = {
        f"{name}_gain": (1 - x.isel(forecast=0) / x).transpose(*x.dims) for name, x in (("rmse", rmse), ("crps", crps))
    }
    return {"rmse": rmse, "spread": spread, "spread_skill": spread / rmse, **gains}


def _suffix(name: str, measure: str) -> str:
    words = name.removeprefix(measure).replace("_gain", ", share of it that the model removes")
    return words.replace("_interval", f", {LEVEL:.0%} interval").replace("_", ": ", 1).replace("_", " ")


def _nino(error: np.ndarray, observed: np.ndarray) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """From `(start, lead, forecast)` and `(start, lead)`."""
    truth = observed[..., None] + 0 * error

    def mean(x: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
        return np.nansum(x, axis, keepdims=True) / np.isfinite(x).sum(axis, keepdims=True)

    def correlation(axis: int | tuple[int, ...]) -> np.ndarray:
        a, b = (x - mean(x, axis) for x in (truth + error, truth))
        enough = np.isfinite(a).sum(axis) >= 3
        return np.where(
            enough, (mean(a * b, axis) / (mean(a * a, axis) * mean(b * b, axis)) ** 0.5).squeeze(axis), np.nan
        )

    return {
        "nino34_rmse": (("lead", "forecast"), mean(error**2, 0)[0] ** 0.5),
        "nino34_correlation": (("lead", "forecast"), correlation(0)),
        "nino34_correlation_over_all_leads": (("forecast",), correlation((0, 1))),
    }
