"""The map, climatology or series that an edit adds, or multiplies by.

It is no physical field: a warming of 2 degC is 2 K, and neither has the range of a temperature.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from esmdriver import registry
from esmdriver.component import Setup
from esmdriver.coupler import quantities
from esmdriver.coupler.edits import FOREVER
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import AS_STORED, Field, conversion, convert, field_of, measures, own_field
from esmdriver.namelist.edits import EditSettings
from esmdriver.namelist.sources import FileSettings, VariableSettings
from esmdriver.sources import files
from esmdriver.sources.coordinates import is_a
from esmdriver.sources.header import BOUNDS, Header, Variable, read_header
from esmdriver.sources.variables import identify

AMOUNT = own_field("amount", AS_STORED)


def open_amount(edit: EditSettings, field: Field, setup: Setup) -> tuple[SourceField, dict[str, str]]:
    """Returns what an edit adds to a field or multiplies it by, and the fingerprints of its files."""
    settings = edit.amount
    if not isinstance(settings, FileSettings) or settings.fallback or settings.beyond or settings.fields:
        raise InputError("an amount comes from files under 'path', with no 'fallback', 'beyond' or 'fields'.")
    named = _field_that_names(edit, field)
    if unknown := settings.variables.keys() - set(edit.fields):
        raise InputError(f"its amount has 'variables' for {unknown.pop()}, which is not among the edit's 'fields'.")
    given = settings.variables.get(named.name, VariableSettings())
    headers = [read_header(file) for file in files.find(settings.path, settings.storage)]
    variable = _variable_of(headers, named, given.name)

    what = f"{variable.name} in {settings.path[0]}"
    units = given.units or variable.text("units") or ("1" if edit.add is None else None)
    if not units:
        raise InputError(f"{what} has no units. State them with 'variables: {{{named.name}: {{units: UNITS}}}}'.")
    factor = _factor(edit, units, field, what)
    _require_known_axes(variable, settings, what)

    as_stored = given.model_copy(update={"name": variable.name, "units": None})
    source = registry.build(settings.model_copy(update={"variables": {AMOUNT.name: as_stored}}), setup)
    series = source.series(AMOUNT)

    def load(record: int) -> Tensor:
        return convert(series.load(record), factor, 0)

    converted = replace(series, load=load)
    if len(series.bounds) == 1 and len(headers) == 1:  # A map with one stamp, as `cdo timmean` leaves it.
        converted = replace(converted, bounds=np.array([[-FOREVER, FOREVER]]), dated=False, monthly=False)
    amount = SourceField(AMOUNT, {AMOUNT.name: converted}, None, setup.calendar)
    amount.bilinear = settings.regrid == "bilinear"
    return amount, dict(source.inputs)


def _factor(edit: EditSettings, units: str, field: Field, what: str) -> float:
    """Returns what turns a file's values into amounts. A trend's may be rates, in units such as K/decade."""
    if edit.add is None:
        return conversion(units, "1", what)[0]
    spelt_out = units.replace("decade", "(10 year)").replace("century", "(100 year)").replace(" per ", "/")
    rate = f"({field.units})/s"
    if not measures(spelt_out, rate):
        return conversion(units, field.units, what)[0]
    if not edit.per:
        raise InputError(f"{what} is a rate, in {units}. Make the edit a trend, with 'per'.")
    return conversion(spelt_out, rate, what)[0] * edit.per.nominal


def _require_known_axes(variable: Variable, settings: FileSettings, what: str) -> None:
    """Gives the cure for the axes that xarray's `groupby` and `mean` leave."""
    if {"month", "dayofyear"} & set(variable.dims) and settings.type != "climatology":
        raise InputError(f"{what} is a seasonal cycle. Give the amount 'type: climatology'.")
    if "year" in variable.dims:
        raise InputError(f"{what} has an axis of years, and needs one of dates. Make it with `resample(time='YS')`.")
    axes = {dim.lower()[:3] for dim in variable.dims}
    if "lat" in axes and "lon" not in axes:
        raise InputError(f"{what} has latitudes and no longitudes. Repeat it along an axis of longitudes.")


def _field_that_names(edit: EditSettings, field: Field) -> Field:
    """Returns the field under whose name the file may hold the amount. One factor scales the whole of a quantity."""
    if edit.add is not None and field.name in edit.fields:
        return field
    name = next((name for name in edit.fields if name in quantities.quantity_of(field.name)), field.name)
    return field if name == field.name else field_of(name)


def _variable_of(headers: list[Header], field: Field, name: str | None) -> Variable:
    """Returns the variable with a given name, or else the one that is known as the field, or else the only one."""
    candidates = {variable.name: variable for header in headers for variable in _data_variables(header)}
    if name:
        found = candidates.get(name)
    else:
        found = next(filter(None, (identify(header, field) for header in headers)), None)
        if found is None and len(candidates) == 1:
            (found,) = candidates.values()
    if found is None:
        raise InputError(
            f"{headers[0].file.location} holds {', '.join(candidates) or 'no data'}. Say which is the amount, with "
            f"'variables: {{{field.name}: NAME}}'."
        )
    return found


def _data_variables(header: Header) -> list[Variable]:
    """Returns the maps and series in a file, without their coordinates."""
    return [
        variable
        for variable in header.variables.values()
        if variable.dims
        and variable.name not in variable.dims
        and not variable.name.endswith(BOUNDS)
        and variable.name not in ("wet_area", "expver")
        and not any(is_a(variable, kind) for kind in ("time", "lat", "lon"))
    ]
