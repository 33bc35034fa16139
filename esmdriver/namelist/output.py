"""The sections `history` and `diagnostics`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from esmdriver.errors import suggest
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.regions import Region
from esmdriver.namelist.values import AnySource, Location, Settings, Several, Span
from esmkernels.statistics import MOMENTS, quantile_of

MAX_STATISTICS = 128
HEATWAVE_MEASURES = ("days", "intensity", "cumulative", "probability")

Metres = Annotated[float, Field(ge=0)]


class Diagnostic(Settings):
    """A quantity made from each frame of a field, by the keys below in their order.

    Under a stream's `variables` it is a map. Under `indices` it is that map's mean over the sea.
    """

    field: str = Field(description="an export, or an import as the model received it")
    anomaly: AnySource | None = Field(None, description="a source to subtract, such as `climatology`")
    depth: Metres | None = Field(None, description="the field at this depth, in metres")
    heat_content: Annotated[float, Field(gt=0)] | None = Field(
        None, description="the heat of `thetao` down to this depth, in J m-2 above 0 degrees Celsius"
    )
    at_least: float | None = Field(None, description="1 where the value reaches this, and 0 elsewhere")
    above: float | None = Field(None, description="1 where the value is more than this; a tie is not")
    below: float | None = Field(None, description="1 where the value is less than this")
    heatwave: AnySource | None = Field(
        None,
        description="a threshold for the time of year, which makes this Hobday's heatwaves. Streams then list "
        "`NAME_days`, `NAME_intensity`, `NAME_cumulative` or `NAME_probability`",
    )
    open_water: bool | None = Field(
        None,
        description="makes a threshold 0 under ice, where the model's `sic` is 0.15 or more. "
        "By default it is on for a marine heatwave, which is `heatwave`, or `above` on an anomaly, of `sst`",
    )
    region: Region | None = Field(None, description="leaves out the rest of the globe")
    total: bool = Field(False, description="makes the index an integral over the area, in place of a mean")
    long_name: str | None = Field(None, description="its title in stores and reports")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.heat_content and (self.field != "thetao" or self.depth is not None):
            raise ValueError("'heat_content' needs 'field: thetao', and takes no 'depth'")
        if self.at_least is not None and self.above is not None:
            raise ValueError("give either 'at_least' or 'above'")
        lowest = self.at_least if self.above is None else self.above
        if lowest is not None and self.below is not None and lowest >= self.below:
            raise ValueError(f"no value is both over {lowest:g} and below {self.below:g}. Use two diagnostics")
        if self.heatwave and (self.has_threshold or self.heat_content or self.depth is not None):
            raise ValueError("'heatwave' takes no other threshold, no 'depth' and no 'heat_content'")
        if self.open_water and not (self.has_threshold or self.heatwave):
            raise ValueError("'open_water' needs a threshold: 'at_least', 'above' or 'below'")
        return self

    @property
    def has_threshold(self) -> bool:
        """Whether values become 1 or 0, by `at_least`, `above` or `below`."""
        return (self.at_least, self.above, self.below) != (None, None, None)

    @property
    def is_marine_heatwave(self) -> bool:
        """Whether this marks where `sst` is above a threshold for the time of year."""
        return self.field == "sst" and bool(self.heatwave or (self.anomaly and self.above is not None))


def listed_diagnostics(diagnostics: Mapping[str, Diagnostic]) -> dict[str, str]:
    """Returns the names that streams may list, each with its diagnostic's. A heatwave has one for each measure."""
    listed: dict[str, str] = {}
    for name, diagnostic in diagnostics.items():
        names = [f"{name}_{measure}" for measure in HEATWAVE_MEASURES] if diagnostic.heatwave else [name]
        listed |= dict.fromkeys(names, name)
    return listed


class DepthRange(Settings):
    """The model's own levels between two depths."""

    top: Metres = Field(0, alias="from", description="in metres")
    to: Metres = Field(description="in metres")


def _depth_tag(given: Any) -> str:
    return "[range]" if isinstance(given, Mapping | DepthRange) else "[list]"


Depths = Annotated[
    Annotated[DepthRange, Tag("[range]")] | Annotated[Several[Metres], Field(min_length=1), Tag("[list]")],
    Discriminator(_depth_tag),
]


def _statistic(name: str) -> str:
    if name not in MOMENTS and quantile_of(name) is None:
        raise ValueError(f"'{name}' is not a statistic. {suggest(name, [*MOMENTS, 'q10', 'q50', 'q90'])}")
    return name


def _grid_name(name: str) -> str:
    return name if name == "native" else named_grid(name).name


class StreamSettings(Settings):
    """One stream, which is one store."""

    component: str = Field("ocean", description="the model whose fields these are")
    variables: Several[str] = Field([], description="maps: exports, imports as received, and diagnostics")
    indices: Several[str] = Field([], description="area means, always for each member: built-in ones and diagnostics")
    every: Span = Field(description="the length of a record")
    time: Literal["mean", "instant", "min", "max"] = Field("mean", description="how frames become a record")
    members: bool = Field(False, description="writes each member")
    statistics: Several[Annotated[str, AfterValidator(_statistic)]] | None = Field(
        None,
        description="over members, of the record: `mean`, `std`, `min`, `max` or any `qNN`. By default `[mean, std]`, "
        "only `mean` for one member, and none with `members: true`",
    )
    grid: Annotated[str, AfterValidator(_grid_name)] = Field(
        "native", description="each frame is regridded before it is reduced"
    )
    region: Region | None = Field(None, description="keeps only the maps' cells whose centres are in it")
    depth: Depths | None = Field(
        None, description="a list of depths to interpolate to, or a range of the model's levels"
    )
    average: Literal["lon", "lat"] | None = Field(
        None, description="over the region's longitudes, for a zonal mean, or its latitudes, for a section"
    )
    path: Location | None = Field(None, description="a directory or an fsspec URL, in place of `history/NAME.zarr`")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.variables and not self.indices:
            raise ValueError("a stream needs 'variables' or 'indices'")
        if len(self.statistics or ()) > MAX_STATISTICS:
            raise ValueError(f"a stream may have at most {MAX_STATISTICS} statistics")
        if self.variables and self.statistics == [] and not self.members:
            raise ValueError("with no 'statistics' and 'members: false', the variables would not be written")
        if (self.region or self.average) and not self.variables:
            raise ValueError("'region' and 'average' shape a stream's 'variables'. An index has a region of its own")
        if self.average and self.region and self.region.centre:
            raise ValueError("'average' needs a box to average over, and the 'region' is a point")
        if both := set(self.variables) & set(self.indices):
            raise ValueError(f"{both.pop()} is in both 'variables' and 'indices'. Put one in another stream")
        return self
