"""Decides when a restart is due: by the run's calendar, or by the wall clock."""

from time import monotonic

from esmdriver.clock import Schedule
from esmdriver.component import Setup
from esmdriver.namelist.schema import RestartSettings
from esmdriver.parallel.communicator import Communicator


class RestartSchedule:
    """The date and the real time at which the next restart is due."""

    def __init__(self, settings: RestartSettings, setup: Setup, communicator: Communicator) -> None:
        self._dates = Schedule(setup.calendar, setup.start, settings.every).on_calendar()
        self._longest_wait = settings.walltime.nominal
        self._communicator = communicator
        self.plan_after(setup.start)

    def plan_after(self, time: int) -> None:
        """Notes that the run is safe up to `time`, as of now."""
        self._next_date = self._dates.tick(self._dates.index(time) + 1)
        self._deadline = monotonic() + self._longest_wait

    def is_due(self, time: int) -> bool:
        """Returns whether to save now. Every process must ask, and all get the same answer."""
        if time >= self._next_date:
            return True
        is_late = monotonic() > self._deadline
        return bool(self._communicator.first_not_none(is_late or None))
