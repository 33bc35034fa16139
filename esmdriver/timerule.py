"""The one rule by which records give a value for any interval or instant.

The records describe a path in time. Between instants it is linear, and over the interval of a mean it is constant.
Before the first record and after the last it is constant too. A mean over any interval is the mean of that path.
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
    """Returns the start and end of each frame, as `(frame, 2)`."""
    return np.array([(frame.start, frame.end) for frame in frames])


def weights(bounds: np.ndarray, t0: int, t1: int) -> list[tuple[int, float]]:
    """Returns the records that make the mean from t0 to t1, or the instant t0 = t1, each with its weight.

    The weights are above zero, and sum to one. The instant at which one mean ends and the next begins belongs to the
    one that ends.
    """
    if bounds[0, 0] == bounds[0, 1]:
        return _weights_of_instants(bounds[:, 0], t0, t1)
    return _weights_of_means(bounds[:, 1], t0, t1)


def _weights_of_means(ends: np.ndarray, t0: int, t1: int) -> list[tuple[int, float]]:
    last_record = len(ends) - 1
    if t0 == t1:
        return [(min(int(np.searchsorted(ends, t0)), last_record), 1.0)]
    first, last = (min(int(record), last_record) for record in np.searchsorted(ends, (t0 + 1, t1)))
    edges = [t0, *ends[first:last].tolist(), t1]
    return [(record, (end - begin) / (t1 - t0)) for record, (begin, end) in enumerate(itertools.pairwise(edges), first)]


def _weights_of_instants(times: np.ndarray, t0: int, t1: int) -> list[tuple[int, float]]:
    first = max(int(np.searchsorted(times, t0, "right")) - 1, 0)
    last = int(np.searchsorted(times, t1))
    stamps = times[first : last + 1].tolist()
    shares = [0.0] * len(stamps)
    edges = [t0, *(stamp for stamp in stamps if t0 < stamp < t1), t1]
    k = 0  # The stamp at or before the piece.
    for begin, end in itertools.pairwise(edges):
        if k + 1 < len(stamps) and stamps[k + 1] <= begin:
            k += 1
        share = (end - begin) / (t1 - t0) if t1 > t0 else 1.0
        towards_next = 0.0  # How far the piece's middle lies on the way to the next stamp.
        if k + 1 < len(stamps):
            towards_next = max((begin + end - 2 * stamps[k]) / (2 * (stamps[k + 1] - stamps[k])), 0)
        shares[k] += share * (1 - towards_next)
        if towards_next:
            shares[k + 1] += share * towards_next
    return [(record, share) for record, share in enumerate(shares, first) if share > 0]


def exact(weight: float) -> float:
    """Rounds a weight so that its product with a float32 is exact in float64.

    A sum of such products has the same bits with and without fused multiply-add, which torch uses for some elements of
    a tensor and not for others.
    """
    return float(np.float32(weight))


def combine(terms: Iterable[tuple[Tensor, float]]) -> Tensor:
    """Returns the weighted mean of float32 tensors, which are summed in float64. A single one is returned as it is."""
    remaining = iter(terms)
    first, first_weight = next(remaining)
    total_weight = exact(first_weight)
    total = None
    for values, weight in remaining:
        if total is None:
            total = first.double().contiguous() * total_weight
        accumulate(total, values, exact(weight))
        total_weight += exact(weight)
    return first if total is None else total.div_(total_weight).float()


def resample(frames: Sequence[Frame], t0: int, t1: int) -> Tensor:
    """Returns the mean of frames from t0 to t1, or their value at the instant t0 = t1."""
    return combine((frames[index].values, weight) for index, weight in weights(bounds_of(frames), t0, t1))
