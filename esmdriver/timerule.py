"""The one rule for time. An instant is linear between its stamps, a mean is constant over its interval, and a longer
mean is the integral of that path. Before the first record and after the last, the path is constant."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from esmkernels.elementwise import accumulate


@dataclass(frozen=True)
class Frame:
    """A mean from `start` to `end`, or an instant if they are equal."""

    start: int
    end: int
    values: Tensor


def bounds_of(frames: Sequence[Frame]) -> np.ndarray:
    return np.array([(frame.start, frame.end) for frame in frames])


def weights(bounds: np.ndarray, t0: int, t1: int) -> list[tuple[int, float]]:
    """The records, with weights above zero that sum to one, that make the mean from t0 to t1 or the instant t0 = t1.

    The instant at which one mean ends and the next begins belongs to the one that ends.
    """
    last = len(bounds) - 1
    if bounds[0, 0] != bounds[0, 1]:
        if t0 == t1:
            return [(min(int(np.searchsorted(bounds[:, 1], t0)), last), 1.0)]
        first, final = (min(int(k), last) for k in np.searchsorted(bounds[:, 1], (t0 + 1, t1)))
        edges = [t0, *bounds[first:final, 1].tolist(), t1]
        return [(first + k, (b - a) / (t1 - t0)) for k, (a, b) in enumerate(itertools.pairwise(edges))]
    first = max(int(np.searchsorted(bounds[:, 0], t0, "right")) - 1, 0)
    stamps = bounds[first : int(np.searchsorted(bounds[:, 0], t1)) + 1, 0].tolist()
    shares = [0.0] * len(stamps)
    edges = [t0, *(stamp for stamp in stamps if t0 < stamp < t1), t1]
    k = 0
    for a, b in itertools.pairwise(edges):
        k += k + 1 < len(stamps) and stamps[k + 1] <= a
        share = (b - a) / (t1 - t0) if t1 > t0 else 1.0
        later = max((a + b - 2 * stamps[k]) / (2 * (stamps[k + 1] - stamps[k])), 0) if k + 1 < len(stamps) else 0
        shares[k] += share * (1 - later)
        if later:
            shares[k + 1] += share * later
    return [(first + k, share) for k, share in enumerate(shares) if share > 0]


def exact(weight: float) -> float:
    """Rounds a weight so that its product with a float32 is exact in float64.

    A sum of such products has the same bits with and without fused multiply-add, which torch uses for some elements of
    a tensor and not for others.
    """
    return float(np.float32(weight))


def combine(terms: Iterable[tuple[Tensor, float]]) -> Tensor:
    """The weighted mean of float32 tensors."""
    pairs = iter(terms)
    first, weight = next(pairs)
    total, norm = None, exact(weight)
    for values, weight in pairs:
        total = first.double().contiguous() * norm if total is None else total
        accumulate(total, values, exact(weight))
        norm += exact(weight)
    return first if total is None else total.div_(norm).float()


def resample(frames: Sequence[Frame], t0: int, t1: int) -> Tensor:
    return combine((frames[k].values, weight) for k, weight in weights(bounds_of(frames), t0, t1))
