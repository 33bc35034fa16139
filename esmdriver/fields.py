"""The table of fields: their names, units and physical bounds, and how one derives from others."""

import locale
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from esmdriver.errors import InputError
from esmkernels.elementwise import speed

GRAVITY = 9.80665
ANY = (-math.inf, math.inf)
POSITIVE = (0.0, math.inf)
AS_STORED = "unknown"  # The units of a field that is taken as its source has it.


@dataclass(frozen=True)
class Field:
    """A physical quantity that components exchange, with its units and its limits."""

    name: str
    units: str
    standard_name: str = ""
    long_name: str = ""
    typical: tuple[float, float] = ANY  # Where the median of a real field lies. Beyond it, the units must be wrong.
    bounds: tuple[float, float] = ANY  # What the quantity cannot pass by its nature. Edits and smoothing keep to it.
    marine: bool = False  # It has no value on land.
    layered: bool = False  # It has a depth axis.

    @property
    def physical_range(self) -> tuple[float, float]:
        """The values that the field can have anywhere on Earth, with room for packing and for other climates."""
        return _PHYSICAL_RANGES.get(self.name, ANY) if self.standard_name else ANY


FIELDS = {
    field.name: field
    for field in [
        Field("sst", "K", "sea_surface_temperature", "sea surface temperature", (260, 320), marine=True),
        Field("sic", "1", "sea_ice_area_fraction", "sea ice concentration", (0, 1.03), (0, 1), marine=True),
        Field("sit", "m", "sea_ice_thickness", "sea ice thickness", (0, 15), POSITIVE, marine=True),
        Field("ssh", "m", "sea_surface_height_above_geoid", "sea surface height", (-5, 5), marine=True),
        Field(
            "thetao", "K", "sea_water_potential_temperature", "sea temperature", (260, 320), marine=True, layered=True
        ),
        Field("so", "1e-3", "sea_water_salinity", "salinity", (1, 50), POSITIVE, marine=True, layered=True),
        Field("uo", "m s-1", "eastward_sea_water_velocity", "eastward current", (-3, 3), marine=True, layered=True),
        Field("vo", "m s-1", "northward_sea_water_velocity", "northward current", (-3, 3), marine=True, layered=True),
        Field("u10", "m s-1", "eastward_wind", "eastward wind at 10 m", (-100, 100)),
        Field("v10", "m s-1", "northward_wind", "northward wind at 10 m", (-100, 100)),
        Field("ws10", "m s-1", "wind_speed", "wind speed at 10 m", (0, 100), POSITIVE),
        Field("t2m", "K", "air_temperature", "air temperature at 2 m", (170, 340)),
        Field("msl", "Pa", "air_pressure_at_mean_sea_level", "sea-level pressure", (85000, 110000), POSITIVE),
        Field("z1000", "m2 s-2", "geopotential", "geopotential at 1000 hPa", (-6000, 6000)),
        Field("olr", "W m-2", "toa_outgoing_longwave_flux", "outgoing longwave radiation", (50, 450), POSITIVE),
    ]
}


_PHYSICAL_RANGES: dict[str, tuple[float, float]] = {
    "sst": (260, 320),
    "sic": (-0.01, 1.003),  # NSIDC's flags begin at 1.004.
    "sit": (-0.02, 100),  # Models pile ice up in closed bays.
    "ssh": (-30, 30),  # Models let ice press the surface down, and closed seas drift.
    "thetao": (260, 325),
    "so": (-1, 100),
    "uo": (-10, 10),
    "vo": (-10, 10),
    "u10": (-120, 120),
    "v10": (-120, 120),
    "ws10": (-0.1, 120),
    "t2m": (170, 335),
    "msl": (85000, 112000),
    "z1000": (-13000, 8000),
    "olr": (40, 520),
}


def field_of(name: str, units: str = "1") -> Field:
    """Returns the table's entry for a name. A field that a model brings along has only its name and units."""
    return FIELDS.get(name) or Field(name, units, long_name=name)


@dataclass(frozen=True)
class Derivation:
    """How a field is computed from others, where a source or a model does not offer it."""

    inputs: tuple[str, ...]
    compute: Callable[..., Tensor]
    text: str


DERIVED = {
    "ws10": Derivation(("u10", "v10"), speed, "speed of u10 and v10"),
    "sst": Derivation(("thetao",), lambda thetao: thetao[..., 0, :], "top level of thetao"),
}

VECTORS = {name: pair for pair in [("u10", "v10"), ("uo", "vo")] for name in pair}  # Eastward and northward.

# Spellings in real files that UDUNITS does not know, or takes for something else.
_SPELLINGS = {
    **dict.fromkeys(["deg c", "degc", "degrees c", "degree c", "degrees celsius", "deg_c", "c"], "degC"),
    **dict.fromkeys(["deg k", "degk", "degrees k", "degrees kelvin"], "K"),
    **dict.fromkeys(["(0 - 1)", "(0-1)", "0-1", "fraction", "dimensionless", "unitless"], "1"),
    **dict.fromkeys(["psu", "pss-78", "pss", "ppt"], "1e-3"),
    "m/s": "m s-1",
    **dict.fromkeys(["mb", "hectopascal(hpa)"], "hPa"),
    "gpm": "m",
    "w/m2": "W m-2",
    "w/m^2": "W m-2",
}


@cache
def _unit_system() -> Any:
    """Returns UDUNITS with the database that ships with it, whatever the environment and the locale say."""
    other_database = os.environ.pop("UDUNITS2_XML_PATH", None)
    numeric_locale = locale.setlocale(locale.LC_NUMERIC)
    locale.setlocale(locale.LC_NUMERIC, "C")  # The database has decimal points.
    try:
        import gimli

        return gimli.units
    finally:
        locale.setlocale(locale.LC_NUMERIC, numeric_locale)
        if other_database is not None:
            os.environ["UDUNITS2_XML_PATH"] = other_database


def _parse_units(text: str) -> Any:
    """Returns UDUNITS' unit for a spelling, or None if it knows none."""
    spelling = text.strip().replace("#", "1")  # A count, as in "# m-3".
    if not spelling:  # UDUNITS would take it for 1.
        return None
    system = _unit_system()
    from gimli.errors import GimliError

    try:
        return system.Unit(_SPELLINGS.get(spelling.lower(), spelling))
    except GimliError:
        return None


@cache
def measures(units: str, like: str) -> bool:
    """Returns whether some units are known, and are of the same quantity as others."""
    have = _parse_units(units)
    want = _parse_units(like)
    return have is not None and want is not None and have.is_convertible_to(want)


def conversion(source: str, target: str, what: str) -> tuple[float, float]:
    """Returns the scale and offset that turn values in `source` units into `target` units."""
    if source == target or target == AS_STORED:
        return 1.0, 0.0
    have = _parse_units(source)
    want = _parse_units(target)
    if have is None or want is None:
        unknown = source if have is None else target
        raise InputError(f"{what} has the units '{unknown}', which UDUNITS does not know.")
    if have == want:
        return 1.0, 0.0
    if not have.is_convertible_to(want):
        raise InputError(f"{what} has the units '{source}', which do not convert to {target}.")
    converter = have.to(want)
    offset = converter(0.0)
    scale = converter(1.0) - offset
    return float(f"{scale:.12g}"), offset  # The subtraction leaves noise in the last digits.


def convert(values: Tensor, scale: float, offset: float) -> Tensor:
    """Returns `values * scale + offset` in float32. It rounds once, so that 80 % and 0.8 give the same number."""
    if offset == 0 and values.dtype == torch.float32 and scale != 1:
        return values / (1 / scale) if abs(scale) < 1 else values * scale
    if scale == 1 and offset == 0:
        return values.float()
    return (values.double() * scale + offset).float()
