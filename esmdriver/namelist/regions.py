"""A part of the globe, as edits, diagnostics, streams, scores and comparisons all name it."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from esmdriver.errors import suggest
from esmdriver.namelist.values import SHORTHAND, Location, Settings, Several

Latitude = Annotated[float, Field(ge=-90, le=90)]
Longitude = Annotated[float, Field(ge=-360, le=720)]

# South, north, west and east.
REGIONS: dict[str, tuple[float, float, float, float]] = {
    "global": (-90, 90, 0, 360),
    "north": (0, 90, 0, 360),
    "south": (-90, 0, 0, 360),
    "tropics": (-20, 20, 0, 360),
    "equator": (-5, 5, 0, 360),
    "arctic": (60, 90, 0, 360),
    "southern_ocean": (-90, -45, 0, 360),
    "equatorial_pacific": (-5, 5, 120, -80),
    "nino12": (-10, 0, -90, -80),
    "nino3": (-5, 5, -150, -90),
    "nino34": (-5, 5, -170, -120),
    "nino4": (-5, 5, 160, -150),
    "north_pacific": (20, 60, 120, -105),
    "northeast_pacific": (25, 55, -160, -120),
    "north_atlantic": (20, 60, -80, -5),
}


class Region(Settings):
    """A box, a mask file, or the part of the mask in the box. A name alone stands for `{name: NAME}`."""

    model_config = SHORTHAND

    name: str | None = Field(None, description=f"a box: {', '.join(f'`{name}`' for name in REGIONS)}")
    lat: tuple[Latitude, Latitude] = Field((-90, 90), description="south and north")
    lon: tuple[Longitude, Longitude] = Field((0, 360), description="west and east; it may cross any meridian")
    taper: float = Field(0, ge=0, le=90, description="degrees inside the box, over which its weight rises as sin^2")
    mask: Location | None = Field(None, description="a file with a map of weights from 0 to 1, on any grid")
    variable: str | None = Field(None, description="the map's name, if the file has several")
    codes: Several[float] | None = Field(None, description="for a map of basin numbers, those that are in the region")

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        if not isinstance(given, Mapping) or not isinstance(name := given.get("name"), str):
            return given
        if name not in REGIONS:
            raise ValueError(f"there is no region '{name}'. {suggest(name, REGIONS)} For a file, write {{mask: PATH}}.")
        if given.get("lat") or given.get("lon"):
            raise ValueError("a region has either a 'name', or 'lat' and 'lon'")
        return {**given, "name": None, "lat": REGIONS[name][:2], "lon": REGIONS[name][2:]}

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.lat[0] >= self.lat[1] or self.lon[0] == self.lon[1]:
            raise ValueError("a region runs from south to north and from west to east, and is not empty")
        if not self.mask and (self.variable or self.codes):
            raise ValueError("'variable' and 'codes' describe a 'mask', and there is none")
        return self


def named_region(name: str) -> Region:
    return Region.model_validate(name)
