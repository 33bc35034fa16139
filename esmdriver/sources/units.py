"""Converts from a variable's units and sign to its field's, and checks that the stated units fit the values."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.fields import AS_STORED, GRAVITY, Field, conversion, measures
from esmdriver.sources import names
from esmdriver.sources.layout import Layout


@dataclass(frozen=True)
class Conversion:
    """The way from a variable's values to a field's: times `scale`, plus `offset`."""

    units: str  # The variable's.
    scale: float = 1
    offset: float = 0
    accumulated: bool = False  # The values are totals, to be divided by the seconds over which they were gathered.
    notes: tuple[str, ...] = ()  # What is done, in words.


def conversion_of(layout: Layout, field: Field, given_units: str | None) -> Conversion:
    """Returns the conversion of a variable to a field. `given_units`, from the namelist, replace the file's."""
    variable = layout.variable
    units = given_units or variable.text("units") or names.IMPLIED_UNITS.get(variable.name)
    if not field.standard_name and field.units in (AS_STORED, units):
        return Conversion(field.units)
    if not units:
        raise InputError(f"{layout.what} has no units. {_cure(field, variable.name)}")

    is_downward = field.name == "olr" and names.known_as(variable, "net_longwave")
    is_accumulated = field.name == "olr" and measures(units, "J m-2")
    is_height = field.name == "z1000" and measures(units, "m")
    if is_accumulated and not is_downward and not (layout.time and layout.header.time_bounds(layout.time)):
        raise InputError(f"{layout.what} is an accumulation, and has no time bounds to say over how long.")
    if field.name == "so" and units == "1":  # Practical salinity has no dimension, and its values are near 35.
        units = field.units

    if is_height:
        scale, offset = conversion(units, "m", layout.what)
        scale *= GRAVITY
    else:
        scale, offset = conversion(units, "J m-2" if is_accumulated else field.units, layout.what)
    notes = []
    if is_accumulated or abs(scale) != 1 or offset != 0:
        notes.append(f"{units} to {field.units}")
    if is_downward:
        scale = -scale
        notes.append("sign reversed")
    return Conversion(units, scale, offset, accumulated=is_accumulated, notes=tuple(notes))


def check_plausible(values: Tensor, field: Field, applied: Conversion, what: str, date: Callable[[], str]) -> bool:
    """Raises if converted values contradict the units. Returns whether there were any values to judge by."""
    stride = (1 + values.numel() // 100_000) | 1  # An odd one does not keep to a few columns.
    sample = values.flatten()[::stride]
    sample = sample[sample.isfinite()]
    is_cover = field.name == "sic"
    if is_cover:  # Its largest value tells its units, so a code for missing data must not count.
        sample = sample[(sample >= 0) & (sample <= 101)]
    if not len(sample):
        return False

    low, high = field.typical
    typical = float(sample.max() if is_cover else sample.median())
    is_in_range = low <= typical <= high
    is_fraction_called_percent = is_cover and applied.scale < 1 and 0 < typical <= 0.0103
    if not is_in_range or is_fraction_called_percent:
        verb = "reach only" if is_in_range else "about"
        raise InputError(
            f"{what} is said to be in '{applied.units}', which would make {field.name} {verb} {typical:.4g} "
            f"(in units of {field.units}) at {date()}. {_cure(field, what.split()[0])}"
        )
    return True


def _cure(field: Field, name: str) -> str:
    return f"State its true units with 'variables: {{{field.name}: {{name: {name}, units: UNITS}}}}'."
