"""The namelist of a run."""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from esmdriver.clock import Calendar, Duration
from esmdriver.errors import suggest
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist import text
from esmdriver.namelist.values import (
    AnyComponent,
    AnySource,
    CalendarName,
    Date,
    LocalPath,
    Location,
    Named,
    Offset,
    Settings,
    Several,
    Span,
    validate,
)
from esmkernels.statistics import MOMENTS, quantile_of

MAX_MEMBERS = 10_000

Namelist = str | os.PathLike[str] | Mapping[str, Any]
Latitude = Annotated[float, Field(ge=-90, le=90)]
Longitude = Annotated[float, Field(ge=-360, le=720)]


class Period(Settings):
    start: Date
    stop: Date | None = None
    length: Span | None = None
    calendar: CalendarName = "standard"

    @model_validator(mode="after")
    def _resolve_stop(self) -> Self:
        calendar = Calendar(self.calendar)
        if (self.stop is None) == (self.length is None):
            raise ValueError("give either 'stop' or 'length'")
        start = calendar.parse(self.start)
        stop = calendar.add(start, self.length) if self.length else calendar.parse(self.stop or "")
        if stop <= start:
            raise ValueError(f"stop ({self.stop}) must come after start ({self.start})")
        if calendar.month(stop) >= 12 * 10_000:
            raise ValueError("a run must stop before the year 10000")
        self.__dict__.update(stop=calendar.text(stop), length=None)
        return self

    @property
    def times(self) -> tuple[int, int]:
        return Calendar(self.calendar).parse(self.start), Calendar(self.calendar).parse(self.stop or "")


class RunSettings(Period):
    directory: LocalPath
    description: str | None = None


class Perturbation(Settings):
    type: Literal["white", "perlin", "lagged"]
    fields: Several[str] = []
    amplitude: float = Field(0, ge=0)
    scale: float = Field(2000, ge=10)
    every: Span | None = None
    count: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "lagged" and (not self.every or self.fields or self.amplitude):
            raise ValueError("a lagged start takes 'every' and perhaps 'count', and applies to all fields")
        if self.type != "lagged" and (
            not self.fields or "amplitude" not in self.model_fields_set or self.every or self.count
        ):
            raise ValueError("noise takes 'fields' and 'amplitude', and Perlin noise perhaps 'scale'")
        return self


class EnsembleSettings(Settings):
    members: int = Field(1, ge=1, le=MAX_MEMBERS)
    seed: int = Field(0, ge=0)
    perturb: Several[Perturbation] = []

    @model_validator(mode="after")
    def _one_lag(self) -> Self:
        if sum(entry.type == "lagged" for entry in self.perturb) > 1:
            raise ValueError("only one perturbation may be 'lagged'")
        return self


class Region(Settings):
    lat: tuple[Latitude, Latitude] = (-90, 90)
    lon: tuple[Longitude, Longitude] = (0, 360)
    taper: float = Field(0, ge=0, le=90)

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.lat[0] >= self.lat[1] or self.lon[0] == self.lon[1]:
            raise ValueError("a region runs from south to north and from west to east, and is not empty")
        return self


class Edit(Settings):
    fields: Several[str] = Field(min_length=1)
    add: float | None = None
    scale: float | None = None
    replace: AnySource | None = None
    weight: float = 1
    region: Region | None = None
    begin: Date | None = Field(None, alias="from")
    until: Date | None = None
    ramp: Offset = Duration()
    target: Literal["forcing", "initial"] = "forcing"

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if sum(action is not None for action in (self.add, self.scale, self.replace)) != 1:
            raise ValueError("an edit takes exactly one of 'add', 'scale' and 'replace'")
        if self.target == "initial" and (self.begin or self.until):
            raise ValueError("an edit of the initial state applies once, so it takes no 'from' or 'until'")
        if self.ramp.nominal < 0 or (self.ramp.nominal and not (self.begin or self.until)):
            raise ValueError("'ramp' must be positive, and needs 'from' or 'until'")
        return self


def _statistic(name: str) -> str:
    if name not in MOMENTS and quantile_of(name) is None:
        raise ValueError(f"'{name}' is not a statistic. {suggest(name, [*MOMENTS, 'q10', 'q50', 'q90'])}")
    return name


class StreamSettings(Settings):
    component: str = "ocean"
    variables: Several[str] = []
    indices: Several[str] = []
    every: Span
    time: Literal["mean", "instant", "min", "max"] = "mean"
    members: bool = False
    statistics: Several[Annotated[str, AfterValidator(_statistic)]] | None = None
    grid: Annotated[str, AfterValidator(lambda name: name if name == "native" else named_grid(name).name)] = "native"
    path: Location | None = None

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.variables and not self.indices:
            raise ValueError("a stream needs 'variables' or 'indices'")
        if self.variables and self.statistics == [] and not self.members:
            raise ValueError("with no 'statistics' and 'members: false', the variables would not be written")
        return self


class RestartSettings(Settings):
    every: Span = Duration(12)
    keep: int = Field(2, ge=1)


class ComputeSettings(Settings):
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$")
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    processes: int | None = Field(None, ge=1, le=4096)
    walltime: Span | None = None
    scheduler: str | None = None


class CacheSettings(Settings):
    output: LocalPath


class CaseSettings(Settings):
    run: RunSettings
    ensemble: EnsembleSettings = EnsembleSettings()
    components: Named[AnyComponent]
    edits: list[Edit] = []
    history: Named[StreamSettings] = {}
    restart: RestartSettings = RestartSettings()
    compute: ComputeSettings = ComputeSettings()
    prepare: CacheSettings | None = None

    @model_validator(mode="after")
    def _default_statistics(self) -> Self:
        for stream in self.history.values():
            if stream.statistics is None:
                summary = ["mean", "std"] if self.ensemble.members > 1 else ["mean"]
                stream.__dict__["statistics"] = summary if stream.variables and not stream.members else []
        return self


def calendar_in(tree: text.Section, section: str) -> str:
    """Dates are judged by the calendar, so it is read ahead of the rest."""
    return str(tree[section].get("calendar")) if isinstance(tree.get(section), Mapping) else "standard"


def load(namelist: Namelist, overrides: Iterable[str] = ()) -> CaseSettings:
    tree = text.read(namelist, overrides)
    return validate(CaseSettings, tree, calendar_in(tree, "run"))
