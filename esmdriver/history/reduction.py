"""Reduces one variable's frames to records, as they arrive."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.timerule import Frame, bounds_of, exact, resample, weights
from esmkernels.elementwise import accumulate
from esmkernels.memory import empty
from esmkernels.threads import rowwise


class Reduction:
    """Record k is the mean, min or max between ticks k and k + 1 of `windows`, or the instant at tick k + 1.

    The arithmetic never depends on the run's stop: a piece of a window is added only when all of it lies before the
    stop, and the record that the stop cuts short is finished on a copy. So an extended run equals an unbroken one.
    """

    def __init__(self, kind: str, windows: Schedule, start: int) -> None:
        self._kind, self._windows = kind, windows
        self._frames: list[Frame] = []
        self._record, self._done = 0, start
        self._total: Tensor | None = None
        self._weight = 0.0  # Of all that is in the total.
        self._carry = 0.0  # The weight that the latest instant has earned so far, so that each is added only once.

    def add(self, frame: Frame) -> None:
        """Frames that overlap the ones before add only their new part."""
        if not self._frames or frame.end > self._frames[-1].end:
            start = max(frame.start, self._frames[-1].end) if self._frames else frame.start
            self._frames.append(Frame(start, frame.end, frame.values))

    def drain(self, stop: int) -> Iterator[tuple[int, Tensor]]:
        """The records that the frames now complete."""
        while self._frames:
            close = self._windows.tick(self._record + 1)
            ahead = next((frame.end for frame in self._frames if frame.end > self._done), None)
            if ahead is None or (until := min(ahead, close)) > stop:
                return
            self._advance(until)
            if until == close:
                yield self._record, self._result(close)
                self._record += 1
            while len(self._frames) > 1 and self._frames[1].end <= self._done:
                del self._frames[0]

    def finish(self, stop: int) -> Iterator[tuple[int, Tensor]]:
        """The remaining records up to the stop. This reduction stays as it is."""
        rest = copy.copy(self)
        rest._frames, rest._total = list(self._frames), None if self._total is None else self._total.clone()
        last = rest._frames[-1]
        rest.add(Frame(stop if last.start == last.end else last.end, stop, last.values))
        yield from rest.drain(stop)
        if self._kind != "instant" and self._windows.tick(rest._record) < stop:
            if rest._done < stop:
                rest._advance(stop)
            yield rest._record, rest._result(stop)

    def _advance(self, until: int) -> None:
        frames, begin, self._done = self._frames, self._done, until
        if self._kind == "mean":
            (k, share), *later = weights(bounds_of(frames), begin, until)
            self._accumulate(frames[k].values, share * (until - begin) + self._carry)
            self._carry = sum(share for _, share in later) * (until - begin)
        elif self._kind != "instant":
            # The extremes of a straight piece are at its ends.
            instants = frames[0].start == frames[0].end
            for values in [resample(frames, t, t) for t in ((begin, until) if instants else (until,))]:
                pick = torch.minimum if self._kind == "min" else torch.maximum
                self._total = values if self._total is None else pick(self._total, values)

    def _accumulate(self, values: Tensor, weight: float) -> None:
        weight = exact(weight)
        if self._total is None:
            self._total = empty(*values.shape, device=values.device, dtype=torch.float64)
            rowwise(lambda total, x: total.copy_(x).mul_(weight), self._total, values)
        else:
            accumulate(self._total, values, weight)
        self._weight += weight

    def _result(self, close: int) -> Tensor:
        if self._carry:
            self._accumulate(next(frame.values for frame in self._frames if frame.end >= close), self._carry)
        total, weight = self._total, self._weight
        self._total, self._weight, self._carry = None, 0.0, 0.0
        if total is None:
            return resample(self._frames, close, close)
        if self._kind != "mean":
            return total
        mean = empty(*total.shape, device=total.device)
        rowwise(lambda out, x: out.copy_(x.div_(weight)), mean, total)
        return mean

    def save(self, snapshot: Snapshot, key: str) -> None:
        snapshot.put_frames(f"{key}/frames", self._frames)
        snapshot.facts[key] = {"record": self._record, "done": self._done, "weight": self._weight, "carry": self._carry}
        if self._total is not None:
            snapshot.tensors[f"{key}/total"] = self._total
            self._total = empty(*self._total.shape, device=self._total.device, dtype=self._total.dtype)
            rowwise(Tensor.copy_, self._total, snapshot.tensors[f"{key}/total"])

    def restore(self, snapshot: Snapshot, key: str) -> None:
        facts = snapshot.facts[key]
        self._frames, self._total = snapshot.frames(f"{key}/frames"), snapshot.tensors.get(f"{key}/total")
        self._record, self._done, self._weight, self._carry = (
            facts[name] for name in ("record", "done", "weight", "carry")
        )

    @property
    def written(self) -> int:
        """How many records are final."""
        return self._record
