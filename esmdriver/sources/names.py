"""Recognises coordinates and fields: by CF attributes, and by the one table of the names that providers use."""

import re
from difflib import SequenceMatcher

import numpy as np

from esmdriver.errors import InputError
from esmdriver.fields import FIELDS, VECTORS, Field, conversion, measures
from esmdriver.sources.dates import is_dated
from esmdriver.sources.header import Header, Variable
from esmdriver.sources.ice import is_floe_thickness

ALIASES = {
    "lat": "lat latitude lats nav_lat grid_yt",
    "lon": "lon longitude lons nav_lon grid_xt",
    "time": "valid_time time time_centered time_instant time_counter month dayofyear",
    "member": "member number realization ensemble member_id ens sample",
    "depth": "depth deptht lev z_l zlev zl olevel st_ocean",
    "pressure": "pressure_level level plev isobaricinhpa lev",
    "sst": "sst tos sea_surface_temperature analysed_sst sstk",
    "sic": "sic siconc ci ice icec aice sea_ice_cover sea_ice_fraction",
    "sit": "sit sivol sithick icetk sithic",
    "ssh": "ssh zos",
    "thetao": "thetao votemper temp",
    "so": "so vosaline salt",
    "uo": "uo vozocrtx",
    "vo": "vo vomecrty",
    "u10": "u10 10u var_10u u10m uas ugrd10m 10m_u_component_of_wind",
    "v10": "v10 10v var_10v v10m vas vgrd10m 10m_v_component_of_wind",
    "ws10": "ws10 si10 10si sfcwind 10m_wind_speed",
    "t2m": "t2m 2t var_2t tas tmp2m 2m_temperature",
    "msl": "msl psl slp mslp prmsl mean_sea_level_pressure",
    "z1000": "z1000",
    "geopotential": "z zg gh hgt geopotential geopotential_height",
    "olr": "olr rlut ulwrf_avetoa",
    "net_longwave": "ttr avg_tnlwrf mtnlwrf top_net_thermal_radiation mean_top_net_long_wave_radiation_flux",
    # These share their standard names with near-surface fields.
    "aloft": "u v t ua va ta ws u100 v100 si100 u10n v10n tasmax tasmin mx2t mn2t temperature wind_speed "
    "u_component_of_wind v_component_of_wind 100m_u_component_of_wind 100m_v_component_of_wind",
}
# WeatherBench 2 keeps ECMWF's long names and units, and often drops the attribute that says so.
IMPLIED_UNITS = {
    **dict.fromkeys(["10m_u_component_of_wind", "10m_v_component_of_wind", "10m_wind_speed"], "m s-1"),
    "2m_temperature": "K",
    "mean_sea_level_pressure": "Pa",
    "geopotential": "m2 s-2",
    "mean_top_net_long_wave_radiation_flux": "W m-2",
}
_ALIASES = {key: names.split() for key, names in ALIASES.items()}
LEADS = ("prediction_timedelta", "step", "lead_time", "forecast_hour")
_HEIGHTS = {"t2m": 2, "u10": 10, "v10": 10, "ws10": 10}
_COMPASS = {"lat": ("north", "n"), "lon": ("east", "e")}
_STANDARD = {"lat": "latitude", "lon": "longitude", "member": "realization", "pressure": "air_pressure"}


def known_as(variable: Variable, key: str) -> bool:
    names = _ALIASES.get(key, [key.lower()])
    return variable.name.lower() in names or variable.text("GRIB_shortName") in names


def is_a(coordinate: Variable, role: str) -> bool:
    """Whether a coordinate is a `lat`, `lon`, `time`, `member`, `depth` or `pressure`."""
    units = coordinate.text("units").lower()
    if coordinate.text("standard_name") == _STANDARD.get(role, role):
        return True
    if role in _COMPASS:
        return units.replace("degrees", "degree").replace("_", "") in [f"degree{end}" for end in _COMPASS[role]] or (
            known_as(coordinate, role)
        )
    if role == "time":
        return is_dated(coordinate) or known_as(coordinate, role)
    if role == "depth":
        return _is_depth(coordinate)
    if role == "pressure":
        return measures(coordinate.text("units"), "Pa") or (known_as(coordinate, role) and not units)
    return known_as(coordinate, role)


def _is_depth(coordinate: Variable) -> bool:
    """A vertical axis that points down, or one that points up and lies below the surface."""
    units, direction = coordinate.text("units"), coordinate.text("positive").lower()
    if measures(units, "Pa"):
        return False
    if direction == "down" or known_as(coordinate, "depth"):
        return True
    vertical = direction or coordinate.text("axis") == "Z" or coordinate.name.lower() == "z"
    if not vertical or not measures(units or "m", "m"):
        return False
    return direction != "up" or bool((coordinate.flat <= 0).all())


def coordinate(header: Header, variable: Variable, role: str) -> Variable | None:
    """Where several fit, the one that spans most axes wins, and then the first in the table of aliases."""
    names = [*_ALIASES[role], ""]
    found = [c for c in header.coordinates(variable) if c is not variable and is_a(c, role)]
    unfit = "time_centered" if "point" in variable.text("cell_methods") else "time_instant"  # NEMO's files have both.

    def rank(c: Variable) -> tuple[bool, int, bool, int]:
        undated = role == "time" and not is_dated(c) and c.name not in ("month", "dayofyear")
        return undated, -len(c.dims), c.name == unfit, names.index(c.name if c.name in names else "")

    return min(found, key=rank, default=None)


def level_of(pressure: Variable, hectopascals: float) -> int | None:
    scale, _ = conversion(pressure.text("units") or "hPa", "hPa", pressure.name)
    hits = np.flatnonzero(np.isclose(pressure.flat * scale, hectopascals))
    return int(hits[0]) if len(hits) else None


def identify(header: Header, field: Field) -> Variable | None:
    """The variable that holds a field. Standard names are shared by many variables, so a known name settles a tie."""
    maps = [variable for variable in header.variables.values() if variable.dims and not is_a(variable, "time")]
    exact = [variable for variable in maps if variable.name == field.name]
    named = [variable for variable in maps if known_as(variable, field.name)]
    if field.name in VECTORS:  # CESM's U10 is a speed.
        exact, named = ([v for v in own if not _is_speed(v)] for own in (exact, named))
    if field.name in _HEIGHTS:
        named = [variable for variable in named if not _is_aloft(header, variable)]
    if field.name == "sit":
        named = [variable for variable in named if not is_floe_thickness(variable)] or named
        maps = named if len(named) == 1 else maps
    if field.layered:  # Names such as `temp` mean other things where there is no depth.
        named = [variable for variable in named if coordinate(header, variable, "depth")]
    if field.name == "olr":
        named = named or sorted((v for v in maps if known_as(v, "net_longwave")), key=lambda v: v.name)[:1]
    if field.name == "z1000":
        heights = [
            v for v in maps if known_as(v, "geopotential") or v.text("standard_name") in _ALIASES["geopotential"]
        ]
        fitting = [v for v in heights if (p := coordinate(header, v, "pressure")) and level_of(p, 1000) is not None]
        standard = [v for v in fitting if len(v.dims) == max(len(other.dims) for other in fitting)]
    else:
        standard = [
            v for v in maps if field.standard_name == v.text("standard_name") != "" and _plain(header, v, field)
        ]
    found = (
        exact or [variable for variable in standard if variable.name in [v.name for v in named]] or named or standard
    )
    if len(found) > 1:
        raise InputError(
            f"In {header.file.location}, both {found[0].name} and {found[1].name} could be {field.name}. "
            f"Pick one with 'variables: {{{field.name}: {found[0].name}}}'."
        )
    return found[0] if found else None


def _is_aloft(header: Header, variable: Variable) -> bool:
    """Whether a variable lies far above the surface, by its coordinates or by its description."""
    heights = [c.flat for c in header.coordinates(variable) if c.text("standard_name") == "height"]
    words = f"{variable.text('long_name')} {variable.text('level_desc')}".lower()
    is_high = bool(heights) and all(height.min() > 20 for height in heights)
    return is_high or bool(re.search(r"\d ?(hpa|mb)|tropopause|pressure level|model level|\b\d{3,} ?m", words))


def overlooked(header: Header, field: Field) -> Variable | None:
    """Returns a variable that describes itself as a near-surface field, and that nothing has identified as that."""
    patterns = {
        "ws10": r"wind.speed",
        "t2m": r"(2 ?m|10 ?m|reference.height|surface).*air.temperature|height temperature",
    }
    for variable in header.variables.values() if field.name in patterns else ():
        words = variable.text("long_name").lower()
        is_other = re.search(r"max|min|gust|error|anomal|neutral|deviation", words) or _is_aloft(header, variable)
        if re.search(patterns[field.name], words) and not is_other and measures(variable.text("units"), field.units):
            return variable
    return None


def _is_speed(variable: Variable) -> bool:
    words = f"{variable.text('standard_name')} {variable.text('long_name')}".lower()
    return bool(re.search(r"wind.speed", words)) and not re.search(r"east|north|zonal|merid|\b[uv]\b|component", words)


def likely_match(header: Header, field: Field) -> Variable | None:
    """For a message: of the variables in units that suit a field, the one whose description is most like its own."""

    def likeness(variable: Variable) -> float:
        return SequenceMatcher(None, variable.text("long_name").lower() or variable.name, field.long_name).ratio()

    suited = [v for v in header.variables.values() if v.values is None and measures(v.text("units"), field.units)]
    unknown = [v for v in suited if not any(known_as(v, name) for name in FIELDS)]
    suited = unknown + [v for v in suited if field.name == "ws10" and _is_speed(v)]
    suited = [v for v in suited if not (field.marine and "air" in v.text("long_name").lower())]
    return max(suited, key=likeness, default=None)


def _plain(header: Header, variable: Variable, field: Field) -> bool:
    """Rules out extremes, and the same quantity at another height."""
    if any(method in variable.text("cell_methods") for method in ("maximum", "minimum", "standard_deviation")):
        return False
    if field.name not in _HEIGHTS:
        return True
    heights = [c.flat for c in header.coordinates(variable) if c.text("standard_name") == "height"]
    near = not heights or any(np.allclose(height, _HEIGHTS[field.name], atol=0.6) for height in heights)
    return (
        near
        and not _is_aloft(header, variable)
        and not known_as(variable, "aloft")
        and not coordinate(header, variable, "pressure")
    )
