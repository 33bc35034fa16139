"""Recognises a variable's coordinates, by their CF attributes and by their names.

A coordinate's role is `lat`, `lon`, `time`, `member`, `depth` or `pressure`.
"""

import numpy as np

from esmdriver.fields import conversion, measures
from esmdriver.sources.dates import is_dated
from esmdriver.sources.header import Header, Variable
from esmdriver.sources.names import ALIASES, known_as

_POSITION_UNITS = {"lat": ("degreenorth", "degreen"), "lon": ("degreeeast", "degreee")}  # Singular, and without "_".
_STANDARD_NAMES = {"lat": "latitude", "lon": "longitude", "member": "realization", "pressure": "air_pressure"}


def is_a(coordinate: Variable, role: str) -> bool:
    """Returns whether a coordinate has a role."""
    if coordinate.text("standard_name") == _STANDARD_NAMES.get(role, role):
        return True
    units = coordinate.text("units")
    if role in _POSITION_UNITS:
        spelling = units.lower().replace("degrees", "degree").replace("_", "")
        return spelling in _POSITION_UNITS[role] or known_as(coordinate, role)
    if role == "time":
        return is_dated(coordinate) or known_as(coordinate, role)
    if role == "depth":
        return _is_depth(coordinate)
    if role == "pressure":
        return measures(units, "Pa") or (known_as(coordinate, role) and not units)
    return known_as(coordinate, role)


def _is_depth(coordinate: Variable) -> bool:
    """A depth is a vertical axis that points down, or one that points up and lies below the surface."""
    units = coordinate.text("units")
    direction = coordinate.text("positive").lower()
    if measures(units, "Pa"):
        return False
    if direction == "down" or known_as(coordinate, "depth"):
        return True
    is_vertical = direction or coordinate.text("axis") == "Z" or coordinate.name.lower() == "z"
    if not is_vertical or not measures(units or "m", "m"):
        return False
    return direction != "up" or bool((coordinate.flat <= 0).all())


def find_coordinate(header: Header, variable: Variable, role: str) -> Variable | None:
    """Returns the variable's coordinate with a role, if it has one.

    Where several fit, the one that spans most axes wins, and then the first in the table of aliases.
    """
    aliases = ALIASES[role]
    # NEMO's files have both of these times.
    wrong_time = "time_centered" if "point" in variable.text("cell_methods") else "time_instant"

    def rank(candidate: Variable) -> tuple[bool, int, bool, int]:
        name = candidate.name
        is_undated = role == "time" and not is_dated(candidate) and name not in ("month", "dayofyear")
        preference = aliases.index(name) if name in aliases else len(aliases)
        return is_undated, -len(candidate.dims), name == wrong_time, preference

    candidates = [found for found in header.coordinates(variable) if found is not variable and is_a(found, role)]
    return min(candidates, key=rank, default=None)


def pressure_index(pressure: Variable, hectopascals: float) -> int | None:
    """Returns the index of a level in a coordinate of pressures, if it has that level."""
    scale, _ = conversion(pressure.text("units") or "hPa", "hPa", pressure.name)
    matches = np.flatnonzero(np.isclose(pressure.flat * scale, hectopascals))
    return int(matches[0]) if len(matches) else None
