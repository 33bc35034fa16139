"""Statistics of paired samples: the same member, or the same seed, in two runs."""

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

STATISTICS = ("first", "second", "difference", "low", "high", "p", "significant", "pairing")


def without_copies(first: np.ndarray, second: np.ndarray, cycle: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two `(sample, ...)`, cut short if their samples are all the same, or repeat after `cycle`.

    That is so for the members of a model with no noise, from one start or from a cycle of lagged ones.
    """
    for period in (1, cycle):
        if _repeats(first, period) and _repeats(second, period):
            return first[:period], second[:period]
    return first, second


def _repeats(samples: np.ndarray, period: int) -> bool:
    return all(np.array_equal(later, earlier, equal_nan=True) for later, earlier in zip(samples[period:], samples))


@np.errstate(invalid="ignore", divide="ignore")
def differences(first: np.ndarray, second: np.ndarray, level: float) -> np.ndarray:
    """Returns `STATISTICS` along a new first axis, from two `(sample, ..., test)`.

    The interval is Student's. `significant` holds the false-discovery rate along the last axis to 1 - `level`.
    `pairing` is how many unpaired samples each paired one is worth. A difference has no interval where neither side
    varies, since that shows no sampling noise to judge it by.
    """
    count = len(first)
    change = second - first
    mean = change.mean(0)

    def variance(samples: np.ndarray) -> np.ndarray:
        return np.square(samples - samples.mean(0)).sum(0) / (count - 1)

    constant = (first == first[0]).all(0) & (second == second[0]).all(0)
    standard_error = np.where(constant & (mean != 0), np.nan, np.sqrt(variance(change) / count))
    half_width = stdtrit(count - 1, (1 + level) / 2) * standard_error
    unchanged = (standard_error == 0) & (mean == 0)
    p = np.where(unchanged, 1, 2 * stdtr(count - 1, -abs(mean / standard_error)))
    significant = np.apply_along_axis(_benjamini_hochberg, -1, p, 1 - level)
    pairing = np.where(standard_error > 0, (variance(first) + variance(second)) / variance(change), np.nan)
    low = mean - half_width
    high = mean + half_width
    return np.stack([first.mean(0), second.mean(0), mean, low, high, p, significant, pairing])


def _benjamini_hochberg(p: np.ndarray, rate: float) -> np.ndarray:
    """Returns 1 for each p up to the last that is under its share of the false-discovery rate, and otherwise 0."""
    ordered = np.sort(p[np.isfinite(p)])
    passing = ordered[ordered <= rate * np.arange(1, len(ordered) + 1) / len(ordered)]
    return np.where(np.isfinite(p), p <= passing.max(initial=-1), np.nan)


@np.errstate(invalid="ignore", divide="ignore")
def ratio_of_members(first: np.ndarray, second: np.ndarray, level: float) -> tuple[float, float, float]:
    """Returns the second's probability over the first's, and its interval, from whether each member has the event.

    The interval is Bonett and Price's (2006) hybrid of two Wilson intervals. It holds where a run has no event.
    """
    in_first = float(first.sum())
    in_second = float(second.sum())
    in_either = float((first | second).sum())
    ratio = float(np.divide(in_second, in_first))
    if len(first) < 2:
        return ratio, np.nan, np.nan
    if not in_either:
        return np.nan, 0, np.inf
    joint_error = np.sqrt(((first != second).sum() + 2) / ((in_first + 1) * (in_second + 1)))
    own_errors = sum(np.sqrt((1 - (count + 1) / (in_either + 2)) / (count + 1)) for count in (in_first, in_second))
    z = ndtri((1 + level) / 2) * joint_error / own_errors

    def wilson(count: float) -> np.ndarray:
        """Returns the ends of a count's interval, but for a factor that cancels in the ratio."""
        half_width = z * np.sqrt(z * z + 4 * count * (1 - count / in_either))
        centre = 2 * count + z * z
        return np.array([centre - half_width if count else 0.0, centre + half_width])

    low, high = wilson(in_second) / abs(wilson(in_first))[::-1]
    return ratio, float(low), float(high)


@np.errstate(invalid="ignore", divide="ignore")
def ratio_of_seeds(first: np.ndarray, second: np.ndarray, level: float) -> tuple[float, float, float]:
    """Returns the second's probability over the first's, and Fieller's interval, from each seed's probabilities."""
    count = len(first)
    first_mean = first.mean()
    second_mean = second.mean()
    ratio = float(second_mean / first_mean)
    if count < 2:
        return ratio, np.nan, np.nan
    # The interval's ends are the roots r of: square r^2 - 2 linear r + constant.
    covariance = np.cov(first, second) / count * stdtrit(count - 1, (1 + level) / 2) ** 2
    square = first_mean * first_mean - covariance[0, 0]
    linear = first_mean * second_mean - covariance[0, 1]
    constant = second_mean * second_mean - covariance[1, 1]
    root = np.sqrt(max(linear**2 - square * constant, 0))
    if not first_mean or not second_mean or not root:  # Seeds that all agree say nothing of how another could differ.
        return ratio, 0, np.inf
    low = max(constant / (linear + root), 0) if constant > 0 else 0
    high = (linear + root) / square if square > 0 else np.inf
    return ratio, float(low), float(high)
