"""A column of a table as the truth of an index. Its numbers must be of the index's kind: anomalies or absolute."""

import logging
from contextlib import suppress

import numpy as np
import pandas as pd
import torch

from esmdriver.analysis.score.indices import ONE_CELL, IndexStream
from esmdriver.analysis.score.table import Column, Table, TableSettings, plain
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Series
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError, suggest
from esmdriver.fields import conversion, own_field

MOST_KELVINS = 15  # Between a column's typical temperature and the model's.
MOST_RATIO = 20  # Between the typical sizes of any other quantity.

_USUAL_UNITS = {"K": ("K", "degC"), "1e6 km2": ("1e6 km2", "km2", "m2")}  # By the index's own.

log = logging.getLogger("esmdriver")


def indices_in_table(settings: TableSettings, stream: IndexStream, names: list[str]) -> dict[str, SourceField]:
    """Returns the truth of those of some indices that a table has a column for."""
    table = Table(settings)
    for name in settings.variables:
        if name not in stream.quantities:
            raise InputError(f"The stream '{stream.name}' has no index '{name}'. {suggest(name, stream.quantities)}")
    found = {}
    for name in names:
        if source_field := index_in_table(table, stream, name):
            found[name] = source_field
    if not found:
        raise no_column(table, names)
    return found


def index_in_table(table: Table, stream: IndexStream, name: str) -> SourceField | None:
    """Returns the truth of an index, or None if the table has no column for it."""
    given = table.variables.get(name, Column())
    column = next((own for own in table.columns if plain(own) == plain(given.name or name)), None)
    if given.name and not column:
        raise InputError(f"{table.origin} has no column '{given.name}'. {suggest(given.name, table.columns)}")
    return _source_field(table, column, given, stream, name) if column and not stream.depth(name) else None


def no_column(table: Table, names: list[str]) -> InputError:
    """Returns the error for a table that has none of some indices."""
    return InputError(
        f"{table.origin} has no column for {' or '.join(names)}. Its columns are {', '.join(table.columns)}. "
        f"Name one with --truth '{{path: ..., variables: {{{names[0]}: COLUMN}}}}'."
    )


def _source_field(table: Table, column: str, given: Column, stream: IndexStream, name: str) -> SourceField:
    values = table.numbers(column)
    what = f"The column '{column}' of {table.origin}"
    is_anomaly = stream.diagnostic(name).anomaly is not None
    _require_same_kind(values, column, given, is_anomaly, what, name)
    own_units = stream.attributes(name)["units"]
    modelled = stream.index(name)

    for units in [given.units] if given.units else _USUAL_UNITS.get(own_units, [own_units]):
        scale, offset = conversion(units, own_units, what)
        converted = values * scale + (0 if is_anomaly else offset)
        is_stated = given.units and given.anomaly is not None
        if is_stated or _is_alike(converted.to_numpy(), modelled, own_units):
            break
    else:
        raise InputError(
            f"{what} is about {values.median():.4g}, and the model's {name} about {np.median(modelled):.4g} "
            f"{own_units}. If that is the right column, say what it holds, with --truth "
            f"'{{path: ..., variables: {{{name}: {{name: {column}, units: UNITS, anomaly: {is_anomaly}}}}}}}'."
        )

    calendar = stream.run.calendar
    records = _records(converted, table.is_monthly, calendar)
    maps = torch.tensor(list(records.values()), dtype=torch.float32).view(-1, 1, 1)
    kind = f"{'monthly' if table.is_monthly else 'daily'} {'anomalies' if is_anomaly else 'means'}"
    note = f"{name} is the column '{column}', as {kind} in {units}"
    bounds = np.array(list(records))
    series = Series(table.origin, ONE_CELL, bounds, maps.__getitem__, monthly=table.is_monthly, notes=(note,))
    return SourceField(own_field(name, own_units), {name: series}, None, calendar)


def _require_same_kind(values: pd.Series, column: str, given: Column, is_anomaly: bool, what: str, name: str) -> None:
    """Refuses anomalies as the truth of an absolute index, and the reverse."""
    lies_around_zero = abs(values.mean()) < values.std() and values.min() < 0 < values.max()
    holds_anomalies = "anom" in plain(column) or lies_around_zero if given.anomaly is None else given.anomaly
    if holds_anomalies == is_anomaly:
        return
    if holds_anomalies:
        problem = f"holds anomalies, and {name} is absolute"
        cure = "Choose a column of absolute values, or score a diagnostic that has an 'anomaly'."
    else:
        problem = f"holds absolute values, and {name} is an anomaly"
        cure = "Choose a column of anomalies, or score the absolute index."
    if given.anomaly is None:
        cure += f" If the column is misjudged, give it 'anomaly: {str(is_anomaly).lower()}' under 'variables'."
    raise InputError(f"{what} {problem}. {cure}")


def _is_alike(observed: np.ndarray, modelled: np.ndarray, units: str) -> bool:
    """Returns whether two series are near enough in size to be one quantity in the same units."""
    if units == "K":
        return bool(abs(np.median(observed) - np.median(modelled)) < MOST_KELVINS)
    smaller, larger = sorted(float(abs(values).max()) for values in (observed, modelled))
    return larger < MOST_RATIO * smaller


def _records(values: pd.Series, is_monthly: bool, calendar: Calendar) -> dict[tuple[int, int], float]:
    """Returns each value by the interval that it is the mean of. A day that the calendar lacks is left out."""
    records = {}
    for date, value in zip(pd.DatetimeIndex(values.index), values):
        with suppress(ValueError):
            begin = calendar.time(date.year, date.month, date.day)
            end = calendar.month_start(calendar.month(begin) + 1) if is_monthly else begin + DAY
            records[begin, end] = value
    return records
