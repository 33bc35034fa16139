"""From a variable's units and sign to its field's."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.fields import AS_STORED, GRAVITY, Field, conversion, measures
from esmdriver.sources import names
from esmdriver.sources.layout import Layout


@dataclass(frozen=True)
class Meaning:
    units: str
    scale: float
    offset: float
    accumulated: bool  # The values are totals, to be divided by the seconds over which they were gathered.
    notes: tuple[str, ...]


def of(layout: Layout, field: Field, given: str | None) -> Meaning:
    variable, what = layout.variable, layout.what
    units = given or variable.text("units") or names.IMPLIED_UNITS.get(variable.name)
    if not field.standard_name and field.units in (AS_STORED, units):
        return Meaning(field.units, 1, 0, False, ())
    if not units:
        raise InputError(f"{what} has no units. {_cure(field, variable.name)}")
    downward = field.name == "olr" and names.known_as(variable, "net_longwave")
    accumulated = field.name == "olr" and measures(units, "J m-2")
    if accumulated and not downward and not (layout.time and layout.header.time_bounds(layout.time)):
        raise InputError(f"{what} is an accumulation, and has no time bounds to say over how long.")
    height = field.name == "z1000" and measures(units, "m")
    if field.name == "so" and units == "1":  # Practical salinity has no dimension, and its values are near 35.
        units = field.units
    scale, offset = conversion(units, "J m-2" if accumulated else "m" if height else field.units, what)
    scale *= -1 if downward else GRAVITY if height else 1
    notes = [f"{units} to {field.units}"] * (accumulated or (abs(scale), offset) != (1, 0)) + [
        "sign reversed"
    ] * downward
    return Meaning(units, scale, offset, accumulated, tuple(notes))


def plausible(values: Tensor, field: Field, meaning: Meaning, what: str, date: Callable[[], str]) -> bool:
    """Raises if the units contradict the values. False if there are no values to judge by."""
    sample = values.flatten()[:: 1 + values.numel() // 100_000 | 1]
    sample = sample[sample.isfinite()]
    if field.name == "sic":  # Its largest value tells its units, so a code for missing data must not count.
        sample = sample[(sample >= 0) & (sample <= 101)]
    if not len(sample):
        return False
    low, high = field.typical
    typical = float(sample.max() if field.name == "sic" else sample.median())
    if not low <= typical <= high or (field.name == "sic" and meaning.scale < 1 and 0 < typical <= 0.0103):
        raise InputError(
            f"{what} is said to be in '{meaning.units}', which would make {field.name} "
            f"{'reach only' if low <= typical <= high else 'about'} {typical:.4g} (in units of {field.units}) "
            f"at {date()}. "
            f"{_cure(field, what.split()[0])}"
        )
    return True


def _cure(field: Field, name: str) -> str:
    return f"State its true units with 'variables: {{{field.name}: {{name: {name}, units: UNITS}}}}'."
