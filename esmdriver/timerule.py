"""The one rule for interpolating and averaging in time.

Records define a path in time. Between instants it is linear, and over a mean's interval it is constant. Before the
first record and after the last it is constant too. A mean over any other interval is the integral of that path.
"""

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
    """Returns the start and end of each frame, with the shape `(frame, 2)`."""
    return np.array([(frame.start, frame.end) for frame in frames])


def weights(bounds: np.ndarray, t0: int, t1: int) -> list[tuple[int, float]]:
    """Returns the records that make the mean from t0 to t1, or the instant t0 = t1, each with its weight.

    The weights are above zero and sum to one.
    """
    are_means = bounds[0, 0] != bounds[0, 1]
    if are_means:
        return _weights_of_means(bounds[:, 1], t0, t1)
    return _weights_of_instants(bounds[:, 0], t0, t1)


def _weights_of_means(ends: np.ndarray, t0: int, t1: int) -> list[tuple[int, float]]:
    """The instant at which one mean ends and the next begins belongs to the one that ends."""

    def record_at(time: int) -> int:
        return min(int(np.searchsorted(ends, time)), len(ends) - 1)

    if t0 == t1:
        return [(record_at(t0), 1.0)]
    first = record_at(t0 + 1)
    last = record_at(t1)
    edges = [t0, *ends[first:last].tolist(), t1]
    return [(first + k, (end - start) / (t1 - t0)) for k, (start, end) in enumerate(itertools.pairwise(edges))]


def _weights_of_instants(all_stamps: np.ndarray, t0: int, t1: int) -> list[tuple[int, float]]:
    """The stamps cut the interval into pieces. A piece's mean is the value of the path at its middle."""
    first = max(int(np.searchsorted(all_stamps, t0, "right")) - 1, 0)
    last = int(np.searchsorted(all_stamps, t1))
    stamps = all_stamps[first : last + 1].tolist()
    edges = [t0, *(stamp for stamp in stamps if t0 < stamp < t1), t1]
    shares = [0.0] * len(stamps)
    k = 0  # The stamp before the piece.
    for start, end in itertools.pairwise(edges):
        if k + 1 < len(stamps) and stamps[k + 1] <= start:
            k += 1
        share = (end - start) / (t1 - t0) if t1 > t0 else 1.0
        towards_next = 0.0
        if k + 1 < len(stamps):
            towards_next = max((start + end - 2 * stamps[k]) / (2 * (stamps[k + 1] - stamps[k])), 0)
        shares[k] += share * (1 - towards_next)
        if towards_next:
            shares[k + 1] += share * towards_next
    return [(first + k, share) for k, share in enumerate(shares) if share > 0]


def exact(weight: float) -> float:
    """Rounds a weight so that its product with a float32 is exact in float64.

    A sum of such products has the same bits with and without fused multiply-add, which torch uses for some elements of
    a tensor and not for others.
    """
    return float(np.float32(weight))


def combine(terms: Iterable[tuple[Tensor, float]]) -> Tensor:
    """Returns the weighted mean of float32 tensors. A single one is returned as it is."""
    pairs = iter(terms)
    first, first_weight = next(pairs)
    total = None
    total_weight = exact(first_weight)
    for values, weight in pairs:
        if total is None:
            total = first.double().contiguous() * total_weight
        accumulate(total, values, exact(weight))
        total_weight += exact(weight)
    if total is None:
        return first
    return total.div_(total_weight).float()


def resample(frames: Sequence[Frame], t0: int, t1: int) -> Tensor:
    """Returns the mean of some frames from t0 to t1, or their value at the instant t0 = t1."""
    return combine((frames[k].values, weight) for k, weight in weights(bounds_of(frames), t0, t1))
