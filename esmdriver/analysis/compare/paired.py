"""Statistics of paired samples: the same member, or the same seed, in two runs."""

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

STATISTICS = ("first", "second", "difference", "low", "high", "p", "significant", "pairing")


def without_copies(first: np.ndarray, second: np.ndarray, cycle: int) -> tuple[np.ndarray, np.ndarray]:
    """Two `(sample, ...)`, cut short if their samples are all the same, or repeat after `cycle`.

    That is so for the members of a model with no noise, from one start or from a cycle of lagged ones.
    """
    for count in (1, cycle):
        later = range(count, len(first))
        if all(np.array_equal(x[k], x[k - count], equal_nan=True) for x in (first, second) for k in later):
            return first[:count], second[:count]
    return first, second


@np.errstate(invalid="ignore", divide="ignore")
def differences(first: np.ndarray, second: np.ndarray, level: float) -> np.ndarray:
    """`STATISTICS` along a new first axis, from two `(sample, ..., test)`.

    The interval is Student's. `significant` holds the false-discovery rate along the last axis to 1 - `level`.
    `pairing` is how many unpaired samples each paired one is worth. A difference has no interval where neither side
    varies, since that shows no sampling noise to judge it by.
    """
    count, change = len(first), second - first
    mean = change.mean(0)

    def variance(x: np.ndarray) -> np.ndarray:
        return np.square(x - x.mean(0)).sum(0) / (count - 1)

    constant = (first == first[0]).all(0) & (second == second[0]).all(0)
    error = np.where(constant & (mean != 0), np.nan, np.sqrt(variance(change) / count))
    half = stdtrit(count - 1, (1 + level) / 2) * error
    p = np.where((error == 0) & (mean == 0), 1, 2 * stdtr(count - 1, -abs(mean / error)))
    pairing = np.where(error > 0, (variance(first) + variance(second)) / variance(change), np.nan)
    found = np.apply_along_axis(_discoveries, -1, p, 1 - level)
    return np.stack([first.mean(0), second.mean(0), mean, mean - half, mean + half, p, found, pairing])


def _discoveries(p: np.ndarray, rate: float) -> np.ndarray:
    """Benjamini and Hochberg's: 1 for each p up to the last that is under its share of the rate."""
    ordered = np.sort(p[np.isfinite(p)])
    passing = ordered[ordered <= rate * np.arange(1, len(ordered) + 1) / len(ordered)]
    return np.where(np.isfinite(p), p <= passing.max(initial=-1), np.nan)


@np.errstate(invalid="ignore", divide="ignore")
def ratio_of_members(first: np.ndarray, second: np.ndarray, level: float) -> tuple[float, float, float]:
    """The second's probability over the first's, and its interval, from whether each member has the event.

    The interval is Bonett and Price's (2006) hybrid of two Wilson intervals. It holds where a run has no event.
    """
    a, b, either = float(first.sum()), float(second.sum()), float((first | second).sum())
    if len(first) < 2:
        return float(np.divide(b, a)), np.nan, np.nan
    if not either:
        return np.nan, 0, np.inf
    spread = np.sqrt(((first != second).sum() + 2) / ((a + 1) * (b + 1)))
    z = ndtri((1 + level) / 2) * spread / sum(np.sqrt((1 - (k + 1) / (either + 2)) / (k + 1)) for k in (a, b))

    def wilson(k: float) -> np.ndarray:
        half = z * np.sqrt(z * z + 4 * k * (1 - k / either))
        return np.array([(2 * k + z * z - half) * (k > 0), 2 * k + z * z + half])

    low, high = wilson(b) / abs(wilson(a))[::-1]
    return float(np.divide(b, a)), float(low), float(high)


@np.errstate(invalid="ignore", divide="ignore")
def ratio_of_seeds(first: np.ndarray, second: np.ndarray, level: float) -> tuple[float, float, float]:
    """As above, from the event's probability under each seed. The interval is Fieller's."""
    a, b, count = first.mean(), second.mean(), len(first)
    if count < 2:
        return float(b / a), np.nan, np.nan
    (aa, ab), (_, bb) = np.cov(first, second) / count * stdtrit(count - 1, (1 + level) / 2) ** 2
    square, linear, constant = a * a - aa, a * b - ab, b * b - bb
    root = np.sqrt(max(linear**2 - square * constant, 0))
    # Seeds that all agree say nothing of how far another could differ.
    if not a or not b or not root:
        return float(b / a), 0, np.inf
    low = max(constant / (linear + root), 0) if constant > 0 else 0
    return float(b / a), float(low), float((linear + root) / square) if square > 0 else np.inf
