"""The section `edits`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from esmdriver.clock import Calendar, Duration
from esmdriver.namelist.regions import Region
from esmdriver.namelist.values import (
    DATA_SUFFIXES,
    AnySource,
    Moment,
    Offset,
    Settings,
    Several,
    SourceSettings,
    Span,
    date_of,
)

Month = Annotated[int, Field(ge=1, le=12)]
Metres = Annotated[float, Field(ge=0)]


class OtherYear(Settings):
    """The edited source itself, at another time."""

    year: int = Field(
        ge=1, le=9999, description="of the run's clock; it stands in for the year in which the edit begins"
    )


def _replacement_tag(given: Any) -> str:
    is_year = isinstance(given, OtherYear) or (isinstance(given, Mapping) and "year" in given)
    return "[year]" if is_year else "[source]"


def _amount_tag(given: Any) -> str:
    is_file = isinstance(given, str) and given.endswith(DATA_SUFFIXES)  # The source's error then gives the cure.
    return "[source]" if is_file or isinstance(given, Mapping | SourceSettings) else "[number]"


Replacement = Annotated[
    Annotated[OtherYear, Tag("[year]")] | Annotated[AnySource, Tag("[source]")], Discriminator(_replacement_tag)
]
Amount = Annotated[
    Annotated[float, Tag("[number]")] | Annotated[AnySource, Tag("[source]")], Discriminator(_amount_tag)
]


class EditSettings(Settings):
    """A change to a model's forcing or state. It takes one of `add`, `scale` and `replace`."""

    fields: Several[str] = Field(
        min_length=1, description="`u10`, `v10` and `ws10` are one wind, and `sst` is the top of `thetao`"
    )
    add: Amount | None = Field(None, description="a number in the field's units, or a source of differences")
    scale: Amount | None = Field(None, description="a factor, or a source of factors")
    replace: Replacement | None = Field(None, description="a source, such as `climatology`, or another year")
    weight: float = Field(1, description="0.5 goes half of the way")
    per: Span | None = Field(None, description="makes a trend, which grows by the amount in this time")
    region: Region | None = Field(None, description="everywhere by default")
    depth: tuple[Metres, Metres] | None = Field(None, description="only the levels from one depth to another, in m")
    begin: Moment | None = Field(None, alias="from", description="always by default. `+10d` counts from the start")
    until: Moment | None = Field(None, description="the first moment without the edit")
    ramp: Offset = Field(Duration(), description="linear, inside the window, in steps of 6 hours")
    months: Annotated[Several[Month], Field(min_length=1)] | None = Field(
        None, description="only in these months, from 1 to 12"
    )
    target: Literal["forcing", "initial", "state"] = Field(
        "forcing", description="`initial` applies once, to the initial fields, and `state` after a model's steps"
    )
    at: Moment | None = Field(None, description="for the state: once, after the first step that reaches this time")
    timescale: Span | None = Field(None, description="for the state: nudges it towards `replace`, at this rate")
    component: str | None = Field(None, description="for the state: whose it is, if several models have the field")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if sum(action is not None for action in (self.add, self.scale, self.replace)) != 1:
            raise ValueError("an edit takes exactly one of 'add', 'scale' and 'replace'")
        has_times = self.begin or self.until or self.months or self.per
        if self.target == "initial" and has_times:
            raise ValueError(
                "an edit of the initial state applies once, so it takes no 'from' or 'until', 'months' or 'per'"
            )
        if self.at and has_times:
            raise ValueError("an edit with 'at' applies once, so it takes no 'from', 'until', 'months' or 'per'")
        if self.ramp.nominal < 0 or (self.ramp.nominal and not (self.begin or self.until)):
            raise ValueError("'ramp' must be positive, and needs 'from' or 'until'")
        if self.per and self.replace:
            raise ValueError("'per' makes a trend of 'add' or 'scale', and not of 'replace'")
        if self.depth and self.depth[0] > self.depth[1]:
            raise ValueError("'depth' runs from the top down")
        if self.target == "state":
            self._check_keys_of_state()
        elif self.at or self.timescale or self.component:
            raise ValueError("'at', 'timescale' and 'component' are for an edit with 'target: state'")
        return self

    def _check_keys_of_state(self) -> None:
        if isinstance(self.replace, OtherYear):
            raise ValueError("a state has no other years. Give 'replace' a source, with a 'shift'")
        if self.timescale and (self.at or not self.replace):
            raise ValueError("'timescale' nudges the state towards 'replace' at every step, and takes no 'at'")
        if self.replace and not 0 <= self.weight <= 1:
            raise ValueError("a state goes at most all the way to 'replace', so 'weight' lies from 0 to 1")
        if self.scale is not None and not self.at:
            raise ValueError("'scale' changes a state once, and needs 'at'")
        if self.add is not None and not (self.at or self.per):
            raise ValueError("'add' changes a state either once, with 'at', or at a steady rate, with 'per'")

    @property
    def amount(self) -> float | SourceSettings | None:
        """What is under `add` or `scale`."""
        return self.scale if self.add is None else self.add

    @property
    def reads_data(self) -> bool:
        """Whether it takes its amount or its replacement from a source."""
        return not isinstance(self.amount, float)

    def meets(self, start: str, stop: str) -> bool:
        """Returns whether its window, which must be `dated`, meets a run between two dates."""
        if self.at:
            return start <= self.at < stop
        return (self.begin or "") < stop and (not self.until or self.until > start)

    def dated(self, start: str, calendar: Calendar) -> Self:
        """Returns the same edit in a run from `start`, with a date for each time such as `+10d`."""
        times = {key: date_of(getattr(self, key), start, calendar) for key in ("begin", "until", "at")}
        return self.model_copy(update=times)


def edits_of_start(edits: Sequence[Mapping[str, Any]], start: str, calendar: Calendar) -> list[dict[str, Any]]:
    """Returns a campaign's resolved edits as one start has them: with dates, and without those that are over."""
    found = []
    for given in edits:
        edit: dict[str, Any] = dict(given) | {
            key: date_of(given[key], start, calendar) for key in ("from", "until", "at") if key in given
        }
        has_ended = "until" in edit and edit["until"] <= start
        if not has_ended and edit.get("at", start) >= start:
            found.append(edit)
    return found
