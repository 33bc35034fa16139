"""Reduces one variable's frames to records, as they arrive."""

import copy
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from esmdriver.clock import DAY, Schedule
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.timerule import Frame, bounds_of, exact, resample, weights
from esmkernels.elementwise import accumulate
from esmkernels.memory import empty
from esmkernels.threads import rowwise

SUMS = ("mean", "integral")


class Reduction:
    """A running `mean`, `min`, `max` or `instant` over time, as `kind` says, or an `integral` over days.

    Record k covers the time between ticks k and k + 1 of `windows`, or is the instant at tick k + 1.

    The arithmetic never depends on the run's stop: a piece of a window is added only when all of it lies before the
    stop, and the record that the stop cuts short is finished on a copy. So an extended run equals an unbroken one.
    """

    def __init__(self, kind: str, windows: Schedule, start: int) -> None:
        self._kind = kind
        self._windows = windows
        self._frames: list[Frame] = []
        self._record = 0  # The one that is being made.
        self._done = start  # The time up to which the frames are in the total.
        self._total: Tensor | None = None
        self._weight = 0.0  # Of all that is in the total.
        self._carry = 0.0  # The weight that the latest instant has earned so far, so that each is added only once.

    @property
    def written(self) -> int:
        """How many records are final."""
        return self._record

    def add(self, frame: Frame) -> None:
        """Takes the next frame. One that overlaps those before adds only its new part."""
        if not self._frames:
            self._frames.append(frame)
            return
        latest = self._frames[-1].end
        if frame.end > latest:
            self._frames.append(Frame(max(frame.start, latest), frame.end, frame.values))

    def drain(self, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Yields the number and the values of each record that the frames now complete."""
        while self._frames:
            window_end = self._windows.tick(self._record + 1)
            frame_end = next((frame.end for frame in self._frames if frame.end > self._done), None)
            if frame_end is None:
                return
            until = min(frame_end, window_end)
            if until > stop:
                return
            self._advance(until)
            if until == window_end:
                yield self._record, self._close(window_end)
                self._record += 1
            while len(self._frames) > 1 and self._frames[1].end <= self._done:
                del self._frames[0]

    def copy(self) -> Self:
        """Returns a reduction that goes on from here, and leaves this one as it is."""
        other = copy.copy(self)
        other._frames = list(self._frames)
        other._total = None if self._total is None else self._total.clone()
        return other

    def finish(self, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Yields the remaining records up to the stop. This reduction stays as it is."""
        rest = self.copy()
        last = rest._frames[-1]
        is_instant = last.start == last.end
        rest.add(Frame(stop if is_instant else last.end, stop, last.values))  # The last frame lasts until the stop.
        yield from rest.drain(stop)
        if self._kind != "instant" and self._windows.tick(rest._record) < stop:
            if rest._done < stop:
                rest._advance(stop)
            yield rest._record, rest._close(stop)

    def save(self, snapshot: Snapshot, key: str) -> None:
        """Puts its state into a restart. The restart takes the total itself, and this goes on with a copy."""
        snapshot.put_frames(f"{key}/frames", self._frames)
        snapshot.facts[key] = {"record": self._record, "done": self._done, "weight": self._weight, "carry": self._carry}
        if self._total is not None:
            saved = self._total
            snapshot.tensors[f"{key}/total"] = saved
            self._total = empty(*saved.shape, device=saved.device, dtype=saved.dtype)
            rowwise(Tensor.copy_, self._total, saved)

    def restore(self, snapshot: Snapshot, key: str) -> None:
        """Takes up the state that `save` put into a restart."""
        facts = snapshot.facts[key]
        self._frames = snapshot.frames(f"{key}/frames")
        self._total = snapshot.tensors.get(f"{key}/total")
        self._record = facts["record"]
        self._done = facts["done"]
        self._weight = facts["weight"]
        self._carry = facts["carry"]

    def _advance(self, until: int) -> None:
        """Adds the time from `_done` to `until`, which lies within one frame and one window."""
        frames = self._frames
        begin = self._done
        self._done = until
        if self._kind in SUMS:
            (first, share), *later = weights(bounds_of(frames), begin, until)
            self._accumulate(frames[first].values, share * (until - begin) + self._carry)
            self._carry = sum(share for _, share in later) * (until - begin)
        elif self._kind != "instant":
            extreme = torch.minimum if self._kind == "min" else torch.maximum
            of_instants = frames[0].start == frames[0].end
            for time in (begin, until) if of_instants else (until,):  # A straight piece has its extremes at its ends.
                values = resample(frames, time, time)
                self._total = values if self._total is None else extreme(self._total, values)

    def _accumulate(self, values: Tensor, weight: float) -> None:
        weight = exact(weight)
        if self._total is None:
            self._total = empty(*values.shape, device=values.device, dtype=torch.float64)
            rowwise(lambda total, part: total.copy_(part).mul_(weight), self._total, values)
        else:
            accumulate(self._total, values, weight)
        self._weight += weight

    def _close(self, end: int) -> Tensor:
        """Returns the record that ends at a time, and starts the next."""
        if self._carry:
            self._accumulate(next(frame.values for frame in self._frames if frame.end >= end), self._carry)
        total = self._total
        weight = DAY if self._kind == "integral" else self._weight
        self._total = None
        self._weight = 0.0
        self._carry = 0.0
        if total is None:
            return resample(self._frames, end, end)
        if self._kind not in SUMS:
            return total
        mean = empty(*total.shape, device=total.device)
        rowwise(lambda out, part: out.copy_(part.div_(weight)), mean, total)
        return mean
