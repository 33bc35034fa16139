"""Finds the variable of a file that holds a field, by its name and its CF standard name."""

import re

import numpy as np

from esmdriver.errors import InputError
from esmdriver.fields import VECTORS, Field
from esmdriver.sources.coordinates import find_coordinate, is_a, pressure_index
from esmdriver.sources.header import Header, Variable
from esmdriver.sources.ice import is_floe_thickness
from esmdriver.sources.names import ALIASES, known_as

_HEIGHTS = {"t2m": 2, "u10": 10, "v10": 10, "ws10": 10}  # Of the near-surface fields, in metres.


def identify(header: Header, field: Field) -> Variable | None:
    """Returns the variable that holds a field, if there is one. Refuses a file in which two could.

    The field's own name wins. Standard names are shared by many variables, so a known name settles a tie.
    """
    maps = [variable for variable in header.variables.values() if variable.dims and not is_a(variable, "time")]
    exact = [variable for variable in maps if variable.name == field.name]
    if field.name in VECTORS:  # CESM's U10 is a speed.
        exact = [variable for variable in exact if not is_speed(variable)]
    named = _with_known_name(header, maps, field)
    if field.name == "sit" and len(named) == 1:
        maps = named
    standard = _with_standard_name(header, maps, field)
    known_names = {variable.name for variable in named}
    both = [variable for variable in standard if variable.name in known_names]

    found = exact or both or named or standard
    if len(found) > 1:
        raise InputError(
            f"In {header.file.location}, both {found[0].name} and {found[1].name} could be {field.name}. "
            f"Pick one with 'variables: {{{field.name}: {found[0].name}}}'."
        )
    return found[0] if found else None


def _with_known_name(header: Header, maps: list[Variable], field: Field) -> list[Variable]:
    """Returns the variables that have one of the field's aliases, short of those that are plainly something else."""
    named = [variable for variable in maps if known_as(variable, field.name)]
    if field.name in VECTORS:
        named = [variable for variable in named if not is_speed(variable)]
    if field.name in _HEIGHTS:
        named = [variable for variable in named if not is_aloft(header, variable)]
    if field.name == "sit":
        named = [variable for variable in named if not is_floe_thickness(variable)] or named
    if field.layered:  # Names such as `temp` mean other things where there is no depth.
        named = [variable for variable in named if find_coordinate(header, variable, "depth")]
    if field.name == "olr" and not named:
        net_fluxes = [variable for variable in maps if known_as(variable, "net_longwave")]
        named = sorted(net_fluxes, key=lambda variable: variable.name)[:1]
    return named


def _with_standard_name(header: Header, maps: list[Variable], field: Field) -> list[Variable]:
    if field.name == "z1000":
        fitting = [variable for variable in maps if _is_geopotential_at_1000_hpa(header, variable)]
        most_axes = max((len(variable.dims) for variable in fitting), default=0)
        return [variable for variable in fitting if len(variable.dims) == most_axes]
    if not field.standard_name:
        return []
    matching = [variable for variable in maps if variable.text("standard_name") == field.standard_name]
    return [variable for variable in matching if not _is_look_alike(header, variable, field)]


def _is_geopotential_at_1000_hpa(header: Header, variable: Variable) -> bool:
    if not known_as(variable, "geopotential") and variable.text("standard_name") not in ALIASES["geopotential"]:
        return False
    pressure = find_coordinate(header, variable, "pressure")
    return pressure is not None and pressure_index(pressure, 1000) is not None


def _is_look_alike(header: Header, variable: Variable, field: Field) -> bool:
    """Returns whether a variable with a field's standard name is an extreme of it, or lies at another height."""
    if any(method in variable.text("cell_methods") for method in ("maximum", "minimum", "standard_deviation")):
        return True
    if field.name not in _HEIGHTS:
        return False
    heights = _heights(header, variable)
    if heights and not any(np.allclose(height, _HEIGHTS[field.name], atol=0.6) for height in heights):
        return True
    if is_aloft(header, variable) or known_as(variable, "aloft"):
        return True
    return find_coordinate(header, variable, "pressure") is not None


def _heights(header: Header, variable: Variable) -> list[np.ndarray]:
    return [found.flat for found in header.coordinates(variable) if found.text("standard_name") == "height"]


def is_aloft(header: Header, variable: Variable) -> bool:
    """Returns whether a variable lies far above the surface, by its coordinates or by its description."""
    heights = _heights(header, variable)
    if heights and all(height.min() > 20 for height in heights):
        return True
    words = f"{variable.text('long_name')} {variable.text('level_desc')}".lower()
    return bool(re.search(r"\d ?(hpa|mb)|tropopause|pressure level|model level|\b\d{3,} ?m", words))


def is_speed(variable: Variable) -> bool:
    """Returns whether a variable describes itself as the wind's speed, and not as one of its components."""
    words = f"{variable.text('standard_name')} {variable.text('long_name')}".lower()
    is_component = re.search(r"east|north|zonal|merid|\b[uv]\b|component", words)
    return bool(re.search(r"wind.speed", words)) and not is_component
