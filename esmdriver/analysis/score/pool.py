"""Adds up the terms of all starts, such that at each lead every forecast is scored on the same starts."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from esmdriver.analysis.score.measures import AXES

# Terms that are pooled over the same starts form a family. It is named after the term that shows which forecasts a
# start has. Every term that is not listed belongs to the family of `square_error`.
_FAMILIES = {
    **dict.fromkeys(["nino_error", "nino34_crps", "nino_observed"], "nino_error"),
    **dict.fromkeys(["mapped", "square_error_map", "bias_map", "variance_map"], "mapped"),
    "geostrophy_error": "geostrophy_error",
    "lead_days": "lead_days",
}
_KEPT_FOR_EACH_START = {"square_error", "variance", "crps", "empirical_crps", "acc", "bias"}
_KEPT_FOR_EACH_START |= {"truth", "truth_anomaly", "nino_error", "nino_observed", "members", "middle_days"}
_NOT_SUMMED = {"members", "middle_days", "truth"}
EXAMPLES = ("truth_map", "climatology_map", "mean_map", "member_map")  # Only one start has these.


class Pool:
    """Sums of terms over `starts` starts, for `forecasts` forecasts of which the first `models` are models.

    The truth may not supply a baseline for some starts, which are then left out for every forecast. Which those
    are is known only at the end, so there is one sum for each set of forecasts that occurs.
    """

    def __init__(self, starts: int, models: int, forecasts: int) -> None:
        self.models = models
        self.examples: dict[str, np.ndarray] = {}
        self._starts = starts
        self._bits = 1 << np.arange(forecasts)  # A set of forecasts is the sum of their bits.
        self._all_models = int(self._bits[:models].sum())
        self._sums: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self._counts: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self._available: dict[str, np.ndarray] = {}  # Each start's sets of forecasts, by family.
        self._each_start: dict[str, np.ndarray] = {}

    def add(self, start: int, terms: Mapping[str, np.ndarray]) -> None:
        """Adds the terms of the start with some number. They lie along the axes in `AXES`."""
        for family in filter(lambda name: _family(name) == name, terms):
            self._keep(self._available, family, start, self._forecasts_in(family, terms[family]), fill=0)
        for name, values in terms.items():
            if name in _KEPT_FOR_EACH_START:
                self._keep(self._each_start, name, start, values, fill=np.nan)
            if name in EXAMPLES:
                self.examples[name] = values
            elif name not in _NOT_SUMMED:
                self._add_to_sums(name, values, self._available[_family(name)][start])

    def has(self, name: str) -> bool:
        """Returns whether any start had a term."""
        return name in self._sums or name in self._each_start

    @property
    def is_scored(self) -> np.ndarray:
        """Which records are pooled, as `(start, field, lead)`."""
        return _has_all(self._available["square_error"], self._compared("square_error"))

    @property
    def available_starts(self) -> np.ndarray:
        """For how many starts each forecast could be scored, as `(field, lead, forecast)`."""
        return _has_all(self._available["square_error"][..., None], self._bits).sum(0, np.int32)

    @np.errstate(invalid="ignore", divide="ignore")
    def means(self) -> dict[str, np.ndarray]:
        """Returns each term's mean over the starts."""
        compared = {family: self._compared(family) for family in self._available}
        means = {}
        for name, by_set in self._sums.items():
            total = count = np.zeros(())
            for forecasts, sums in by_set.items():
                pooled = self._is_pooled(name, forecasts, compared[_family(name)], sums)
                total = total + sums * pooled
                count = count + self._counts[name][forecasts] * pooled
            means[name] = total / count
        return means

    def of_each_start(self, name: str) -> np.ndarray:
        """Returns a term as `(start, ...)`, whether or not each value is pooled."""
        return self._each_start[name]

    def pooled_of_each_start(self, name: str) -> np.ndarray:
        """Returns a term as `(start, ...)`, with NaN for the values that are left out."""
        family = _family(name)
        values = self._each_start[name]
        pooled = self._is_pooled(name, self._available[family], self._compared(family)[None], values)
        return np.where(pooled, values, np.float32("nan"))

    def _keep(self, kept: dict[str, np.ndarray], name: str, start: int, values: np.ndarray, fill: float) -> None:
        if name not in kept:
            kept[name] = np.full((self._starts, *values.shape), fill, values.dtype)
        kept[name][start] = values

    def _add_to_sums(self, name: str, values: np.ndarray, available: np.ndarray) -> None:
        sums = self._sums[name]
        counts = self._counts[name]
        for forecasts in np.unique(available).tolist():
            known = np.isfinite(values) & _spread_over(available == forecasts, values)
            sums[forecasts] = sums.get(forecasts, 0) + np.where(known, values, 0).astype(float)
            counts[forecasts] = counts.get(forecasts, 0) + known.astype(np.int32)

    def _forecasts_in(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns the set of forecasts that have a value, along the term's axes up to its lead."""
        known = np.isfinite(values)
        if "forecast" not in AXES[name]:
            return known * self._all_models
        if "region" in AXES[name]:
            known = known.any(-1)
        return known @ self._bits

    def _compared(self, family: str) -> np.ndarray:
        """Returns the set of forecasts that are scored, at each lead and for each field.

        A baseline that would cost more than half of the models' starts is itself left out.
        """
        available = self._available[family]
        compared = np.full(available.shape[1:], self._all_models)
        of_models = _has_all(available, compared).sum(0)
        for bit in self._bits[self.models :]:
            left = _has_all(available, compared | bit).sum(0)
            compared = np.where(2 * left >= of_models, compared | bit, compared)
        return compared

    def _is_pooled(self, name: str, available: np.ndarray | int, compared: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Returns which elements of a term count, for a start that has the `available` forecasts."""
        pooled = _spread_over(_has_all(available, compared), like)
        if "forecast" not in AXES[name]:
            return pooled
        return pooled & _spread_over(_has_all(compared[..., None], self._bits), like)


def _family(name: str) -> str:
    return _FAMILIES.get(name, "square_error")


def _has_all(available: np.ndarray | int, wanted: np.ndarray) -> np.ndarray:
    return np.asarray(available & wanted == wanted)


def _spread_over(leading: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Returns an array along the first axes of `like`, shaped so that it broadcasts over the others."""
    return np.expand_dims(leading, tuple(range(leading.ndim, like.ndim)))
