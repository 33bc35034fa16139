"""The section `prepare` of a namelist that is not a run's."""

from typing import Literal, Self

from pydantic import Field, model_validator

from esmdriver.clock import Calendar
from esmdriver.namelist.edits import EditSettings
from esmdriver.namelist.period import Period
from esmdriver.namelist.values import AnySource, GridName, LocalPath, Several, Span


class PrepareSettings(Period):
    """What `prepare` makes, and from what: a forcing cache, a climatology or a training set."""

    output: LocalPath = Field(description="the store, on a file system")
    forcing: AnySource | None = Field(None, description="the source of a cache, a climatology or a model's forcing")
    states: Several[AnySource] = Field([], description="for a training set: the first source that has each field")
    edits: list[EditSettings] = []
    time: Literal["instant", "mean"] = Field("instant", description="whether a training set's states are means")
    every: Span | None = Field(
        None, description="between a training set's records; by default the frame, or for dlesym what the data allow"
    )
    climatology: Literal["daily", "monthly"] | None = Field(None, description="makes a climatology")
    quantile: float | None = Field(None, gt=0, lt=1, description="of the years, in place of a climatology's mean")
    smooth: bool = Field(
        False, description="makes a daily climatology as for heatwaves: from 11 days, then a running mean of 31"
    )
    fields: Several[str] | None = Field(None, description="a climatology's; by default the source's atmospheric ones")
    grid: GridName | None = Field(None, description="a climatology's; by default the source's")

    @model_validator(mode="after")
    def _check_quantile(self) -> Self:
        if self.quantile and not self.climatology:
            raise ValueError("'quantile' needs 'climatology: daily' or 'monthly'")
        if self.every and not self.states:
            raise ValueError("'every' is for a training set, which needs 'states'")
        if self.smooth and self.climatology != "daily":
            raise ValueError("'smooth' needs 'climatology: daily'")
        return self

    @model_validator(mode="after")
    def _date_edits(self) -> Self:
        self.__dict__["edits"] = [edit.dated(self.start, Calendar(self.calendar)) for edit in self.edits]
        return self
