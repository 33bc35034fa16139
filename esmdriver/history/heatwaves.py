"""Marine heatwaves as Hobday et al. (2016) define them, found during the run.

A heatwave is five or more days in a row above a threshold for the time of year. Two with a gap of two days or less are
one, and the gap belongs to it. So whether a day counts is known only six days later, and records wait that long.
"""

import copy
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from esmdriver.clock import DAY, Duration, Schedule
from esmdriver.component import Setup
from esmdriver.errors import InputError
from esmdriver.history.baseline import Baseline
from esmdriver.history.indices import ICE_EDGE
from esmdriver.history.quantity import TIE, Quantity
from esmdriver.history.reduction import Reduction
from esmdriver.namelist.output import Diagnostic
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.timerule import Frame
from esmkernels.transfer import to_device

SHORTEST = 5  # Days.
LONGEST_GAP = 2
UNDECIDED = SHORTEST + LONGEST_GAP - 1  # The latest days, which those to come may yet make part of a heatwave.
FULL_RUN = (1 << SHORTEST) - 1

# Each measure's title, its units after the field's, and how a record is made of its days.
MEASURES = {
    "days": ("heatwave days", "d", "integral"),
    "intensity": ("highest intensity of a heatwave", "{}", "max"),
    "cumulative": ("cumulative intensity of heatwaves", "{} d", "integral"),
    "probability": ("probability of a heatwave", "1", "max"),
}


class HeatwaveQuantity(Quantity):
    """One measure of a field's heatwaves. It is found in each cell, so the chain of operations acts on records."""

    def diagnose_heatwaves(self, name: str, measure: str, diagnostic: Diagnostic, setup: Setup) -> None:
        """Opens the threshold and the climatology, and describes the measure."""
        assert diagnostic.heatwave
        if self.depth:
            raise InputError(f"{self.label}: heatwaves are of a field without levels, such as sst.")
        self.measure = measure
        self.threshold = Baseline(self.label, diagnostic.heatwave, self.field, self.grid, self.defined, None, setup)
        self.normal = None
        if measure in ("intensity", "cumulative"):
            if diagnostic.anomaly is None:
                raise InputError(
                    f"{self.label}: an intensity is above the climatological mean. Give that as 'anomaly'."
                )
            self.normal = Baseline(self.label, diagnostic.anomaly, self.field, self.grid, self.defined, None, setup)
        if self.threshold.is_monthly:
            raise InputError(
                f"{self.label}: the source under 'heatwave' has monthly values, and the threshold must be a daily one. "
                "Prepare it with 'climatology: daily' and 'quantile: 0.9'."
            )
        title, units, self.time_method = MEASURES[measure]
        self.is_anomaly = measure == "intensity"
        self._describe(
            f"{diagnostic.long_name}: {title}" if diagnostic.long_name else title, units.format(self.field.units)
        )
        self._rename(name)

    @property
    def baselines(self) -> dict[str, Baseline]:
        """The threshold, and for an intensity the climatology."""
        return {"/threshold": self.threshold} | ({"": self.normal} if self.normal else {})

    def of_frame(self, frame: Frame, ice: Tensor | None = None) -> Tensor:
        """Returns `(member, 1 or 2, cell)`: the field, and any ice cover."""
        return frame.values[:, None] if ice is None else torch.stack([frame.values, ice], 1)

    def of_record(self, values: Tensor, start: int, end: int) -> Tensor:
        """Returns a record of the measure on the stream's grid, or its index."""
        return self._apply(values, None)


class HeatwaveReduction:
    """Reduces frames to daily means, decides which days are in a heatwave, and reduces those to records.

    It stands in for a `Reduction`. Each cell has two bytes of days, in which bit k is the day k days ago: one says
    which were above the threshold, and the other which are part of a heatwave.
    """

    def __init__(self, quantity: HeatwaveQuantity, windows: Schedule, start: int) -> None:
        self._quantity = quantity
        self._start = start
        self._days = Schedule(windows.calendar, start - start % DAY, Duration(seconds=DAY))
        self._daily = Reduction("mean", self._days, start)
        self._records = Reduction(quantity.time_method or "", windows, start)
        self._waiting: list[Frame] = []  # The undecided days, each with what it gives if it is in a heatwave.
        self._above: Tensor | None = None
        self._within: Tensor | None = None

    @property
    def written(self) -> int:
        """How many records are final."""
        return self._records.written

    def add(self, frame: Frame) -> None:
        """Takes the next frame."""
        self._daily.add(frame)

    def drain(self, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Yields the number and the values of each record whose days are now all decided."""
        self._take_days(self._daily.drain(stop), stop)
        return self._records.drain(stop)

    def finish(self, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Yields the remaining records, as if no warm day followed the stop. This reduction stays as it is."""
        rest = copy.copy(self)
        rest._records = self._records.copy()
        rest._waiting = list(self._waiting)
        rest._take_days(self._daily.finish(stop), stop)
        while rest._waiting:
            rest._decide_oldest()
        return rest._records.finish(stop)

    def save(self, snapshot: Snapshot, key: str) -> None:
        """Puts its state into a restart."""
        self._records.save(snapshot, key)
        self._daily.save(snapshot, f"{key}/daily")
        snapshot.put_frames(f"{key}/waiting", self._waiting)
        if self._above is not None and self._within is not None:
            snapshot.tensors |= {f"{key}/above": self._above, f"{key}/within": self._within}

    def restore(self, snapshot: Snapshot, key: str) -> None:
        """Takes up the state that `save` put into a restart."""
        self._records.restore(snapshot, key)
        self._daily.restore(snapshot, f"{key}/daily")
        self._waiting = snapshot.frames(f"{key}/waiting")
        self._above = snapshot.tensors.get(f"{key}/above")
        self._within = snapshot.tensors.get(f"{key}/within")

    def _take_days(self, days: Iterable[tuple[int, Tensor]], stop: int) -> None:
        for number, means in days:
            begin = max(self._days.tick(number), self._start)
            end = min(self._days.tick(number + 1), stop)
            values = means[:, 0]
            threshold = to_device(self._quantity.threshold.read(begin, end), values.device)
            is_above = values > threshold + TIE * threshold.abs()
            if means.shape[1] > 1:
                is_above &= means[:, 1] < ICE_EDGE
            self._note(is_above)

            normal = self._quantity.normal
            worth = (
                values - to_device(normal.read(begin, end), values.device)
                if normal
                else values.new_ones(len(values), 1)
            )
            self._waiting.append(Frame(begin, end, worth))
            if len(self._waiting) > UNDECIDED:
                self._decide_oldest()

    def _note(self, is_above: Tensor) -> None:
        """Adds a day. If it completes a run, that is marked, and so is a short gap to the heatwave before."""
        today = is_above.view(torch.uint8)
        self._above = today if self._above is None else ((self._above << 1) | today) & FULL_RUN
        within = torch.zeros_like(today) if self._within is None else self._within << 1
        earlier = within & (0xFF - FULL_RUN)
        gap = (earlier >> 1) | (earlier >> 2)  # The days after a marked one, up to the longest gap.
        self._within = within | (self._above == FULL_RUN).view(torch.uint8) * (gap | FULL_RUN)

    def _decide_oldest(self) -> None:
        assert self._within is not None
        day = self._waiting.pop(0)
        counts = (self._within >> len(self._waiting)) & 1
        self._records.add(Frame(day.start, day.end, torch.where(counts.view(torch.bool), day.values, 0)))
