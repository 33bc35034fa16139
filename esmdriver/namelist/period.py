"""The section `run`: one stretch of time, or one for each of a campaign's starts."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from esmdriver.clock import Calendar, Schedule
from esmdriver.namelist.values import CalendarName, Date, LocalPath, Settings, Several, Span

MAX_STARTS = 100_000


class _Length(Settings):
    stop: Date | None = Field(None, description="output covers exactly `start` to `stop`")
    length: Span | None = Field(None, description="in place of `stop`")
    calendar: CalendarName = Field(
        "standard", description="or `proleptic_gregorian`, `julian`, `noleap`, `all_leap`, `360_day`"
    )

    def stop_after(self, start: str) -> str:
        """Returns the date at which a run from `start` stops."""
        calendar = Calendar(self.calendar)
        if (self.stop is None) == (self.length is None):
            raise ValueError("give either 'stop' or 'length'")
        first = calendar.parse(start)
        stop = calendar.add(first, self.length) if self.length else calendar.parse(self.stop or "")
        if stop <= first:
            raise ValueError(f"stop ({self.stop}) must come after start ({start})")
        if calendar.month(stop) >= 12 * 10_000:
            raise ValueError("a run must stop before the year 10000")
        return calendar.text(stop)


class Period(_Length):
    """A stretch of time. Once it is validated, it has a `stop` and no `length`."""

    start: Date = Field(description="a date")

    @model_validator(mode="after")
    def _resolve_stop(self) -> Self:
        self.__dict__.update(stop=self.stop_after(self.start), length=None)
        return self

    @property
    def times(self) -> tuple[int, int]:
        """The start and the stop, in seconds."""
        calendar = Calendar(self.calendar)
        return calendar.parse(self.start), calendar.parse(self.stop or "")


class _Directory(Settings):
    directory: LocalPath = Field(description="where the run keeps everything")
    description: str | None = Field(None, description="shown in the report, and stored with the output")


class BranchSettings(Settings):
    """Makes the run a twin of a control, and spares it the steps that they share."""

    control: LocalPath = Field(alias="from", description="the control's directory, which is only read")
    at: Date = Field(description="no edit of the branch's own may begin before this")


class RunSettings(Period, _Directory):
    """The run's directory and dates."""

    branch: BranchSettings | None = None

    @model_validator(mode="after")
    def _check_branch(self) -> Self:
        start, stop = self.times
        if self.branch and not start <= Calendar(self.calendar).parse(self.branch.at) < stop:
            raise ValueError(
                f"branch.at is {self.branch.at}, and must lie from the control's start, {self.start}, to before the "
                f"stop, {self.stop}. A branch keeps its control's start, and 'length' counts from there"
            )
        return self


class Starts(Settings):
    """Evenly spaced starts."""

    first: Date = Field(alias="from", description="the first start")
    to: Date = Field(description="no start is later")
    every: Span = Field(description="from one start to the next")


def _start_tag(given: Any) -> str:
    return "[range]" if isinstance(given, Mapping | Starts) else "[list]"


class CampaignRun(_Length, _Directory):
    """The campaign's directory, and the dates of its runs."""

    start: Annotated[
        Annotated[Starts, Tag("[range]")] | Annotated[Several[Date], Tag("[list]")], Discriminator(_start_tag)
    ] = Field(description="a list or a range of dates makes a campaign: one run for each")

    @model_validator(mode="before")
    @classmethod
    def _refuse_branch(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("branch"):
            raise ValueError("a campaign cannot be a branch. Give it the control's starts and seed, and it is a twin")
        return given

    @model_validator(mode="after")
    def _check_starts(self) -> Self:
        if not self.starts:
            raise ValueError("'start' holds no date. In a range, 'to' must not come before 'from'")
        self.stop_after(self.starts[-1])
        return self

    @property
    def starts(self) -> list[str]:
        """The dates of the starts, in the order of time."""
        calendar = Calendar(self.calendar)
        if not isinstance(self.start, Starts):
            return sorted(self.start, key=calendar.parse)
        ticks = Schedule(calendar, calendar.parse(self.start.first), self.start.every)
        count = ticks.index(calendar.parse(self.start.to)) + 1
        if count > MAX_STARTS:
            raise ValueError(f"'start' holds {count:,} dates, and the limit is {MAX_STARTS:,}")
        return [calendar.text(ticks.tick(k)) for k in range(count)]
