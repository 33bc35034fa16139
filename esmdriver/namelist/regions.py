"""A part of the globe, as edits, diagnostics, streams, scores and comparisons all name it."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from esmdriver.errors import suggest
from esmdriver.namelist.values import SHORTHAND, Location, Settings, Several

Latitude = Annotated[float, Field(ge=-90, le=90)]
Longitude = Annotated[float, Field(ge=-360, le=720)]


def _as_pair(given: Any, validate_pair: ValidatorFunctionWrapHandler) -> tuple[float, float]:
    """Returns two bounds from a list of two, or from one number, which may be in a list."""
    numbers = given if isinstance(given, list | tuple) else [given]
    if len(numbers) == 2:
        return validate_pair(numbers)
    if len(numbers) != 1:
        raise ValueError(f"give two numbers for a box, or one for a point, and not {len(numbers)}")
    try:
        return validate_pair((numbers[0], numbers[0]))
    except ValidationError as error:  # It would name an item of a pair that the user did not write.
        raise ValueError(f"{error.errors()[0]['msg'].replace('Input', 'this')}, not '{numbers[0]}'") from None


def _as_written(pair: tuple[float, float]) -> float | tuple[float, float]:
    return pair[0] if pair[0] == pair[1] else pair


# A point is written with single numbers, and is held as a box of no size.
_LatitudePair = tuple[Latitude, Latitude]
_LongitudePair = tuple[Longitude, Longitude]
Latitudes = Annotated[
    _LatitudePair,
    WrapValidator(_as_pair, json_schema_input_type=_LatitudePair | Latitude),
    PlainSerializer(_as_written),
]
Longitudes = Annotated[
    _LongitudePair,
    WrapValidator(_as_pair, json_schema_input_type=_LongitudePair | Longitude),
    PlainSerializer(_as_written),
]
_Sigma = Annotated[float, Field(gt=0, le=1000)]
Sigmas = Annotated[
    tuple[_Sigma, _Sigma], WrapValidator(_as_pair, json_schema_input_type=tuple[_Sigma, _Sigma] | _Sigma)
]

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
    """A box, a point, a Gaussian patch, a mask, or part of a mask. A name alone stands for `{name: NAME}`."""

    model_config = SHORTHAND

    name: str | None = Field(None, description=f"a box: {', '.join(f'`{name}`' for name in REGIONS)}")
    lat: Latitudes = Field((-90, 90), description="south and north, or one number for a point")
    lon: Longitudes = Field((0, 360), description="west and east, across any meridian, or one number for a point")
    taper: float = Field(0, ge=0, le=90, description="degrees inside the box, over which its weight rises as sin^2")
    sigma: Sigmas | None = Field(
        None, description="makes a Gaussian patch about the point: its standard deviations in latitude and longitude"
    )
    mask: Location | None = Field(None, description="a file with a map of weights from 0 to 1, on any grid")
    variable: str | None = Field(None, description="the map's name, if the file has several")
    codes: Several[float] | None = Field(None, description="for a map of basin numbers, those that are in the region")

    @property
    def point(self) -> tuple[float, float] | None:
        """The latitude and longitude, if the region is a point. It then stands for the one cell that holds it."""
        return self.centre if self.sigma is None else None

    @property
    def centre(self) -> tuple[float, float] | None:
        """The latitude and longitude of a point or of a Gaussian patch."""
        if self.lat[0] == self.lat[1] and self.lon[0] == self.lon[1]:
            return self.lat[0], self.lon[0]
        return None

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"name": given}
        if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
            return given
        name = given["name"]
        if name not in REGIONS:
            raise ValueError(f"there is no region '{name}'. {suggest(name, REGIONS)} For a file, write {{mask: PATH}}.")
        if given.get("lat") is not None or given.get("lon") is not None:
            raise ValueError("a region has either a 'name', or 'lat' and 'lon'")
        south, north, west, east = REGIONS[name]
        return {**given, "name": None, "lat": (south, north), "lon": (west, east)}

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.sigma:
            if self.taper or not self.centre:
                raise ValueError("a patch with 'sigma' takes one number for each of 'lat' and 'lon', and no 'taper'")
        elif self.point:
            if self.taper or self.mask:
                raise ValueError("a point is one cell, and takes neither a 'taper' nor a 'mask'")
        elif self.lat[0] >= self.lat[1] or self.lon[0] == self.lon[1]:
            raise ValueError(
                "a region runs from south to north and from west to east, and is not empty. "
                "For a point, give one number for each of 'lat' and 'lon'"
            )
        if not self.mask and (self.variable or self.codes):
            raise ValueError("'variable' and 'codes' describe a 'mask', and there is none")
        return self


def named_region(name: str) -> Region:
    """Returns one of the boxes in `REGIONS`."""
    return Region.model_validate(name)
