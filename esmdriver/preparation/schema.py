"""The section `prepare` of a namelist that is not a run's."""

from typing import Literal

from esmdriver.namelist.schema import Edit, Period
from esmdriver.namelist.values import AnySource, GridName, LocalPath, Several


class PrepareSettings(Period):
    output: LocalPath
    forcing: AnySource
    states: Several[AnySource] = []
    edits: list[Edit] = []
    time: Literal["instant", "mean"] = "instant"
    climatology: Literal["daily", "monthly"] | None = None
    fields: Several[str] | None = None
    grid: GridName | None = None
