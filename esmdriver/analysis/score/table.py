"""Reads observed series from CSV files: their dates, and their columns as numbers."""

import glob
import io
import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import model_validator

from esmdriver import registry
from esmdriver.errors import InputError, one_line
from esmdriver.namelist.values import Location, Settings, Several

SUFFIXES = (".csv", ".tsv")

_YEARS = ("year", "yr")
_MONTHS = ("month", "mo", "mon")
_DAYS = ("day", "dy")
_DATES = ("date", "datetime", "time")
_DATE_FORMATS = ("ISO8601", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y", "%d %b %Y", "%b %Y")
_MISSING = r"|na|n/a|#n/a|nan|null|-+|\*+"
_NINES = r"-9\.990*|-99(\.0*)?|[-+]?99\.9+0*|[-+]?9{3,}(\.9*0*)?"  # Missing too, unless other values lie around them.
_OUTLIER = 10  # Times the range of the middle 80% of a column. A value this far from the median marks missing data.
_GAP = 1.5  # Times the range of all other values. So does one that lies this far beyond them, however often it comes.
_FEWEST_VALUES = 12  # That show a column's range.
_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}  # For the bytes of Excel's CSV, which are not UTF-8.


class Column(Settings):
    """Where an index is in a table, and what its numbers are. A text alone is the name."""

    name: str | None = None
    units: str | None = None
    anomaly: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class TableSettings(Settings):
    """CSV files as the truth of a score."""

    path: Several[Location]
    variables: dict[str, Column] = {}
    missing: str | None = None  # A further number or text that marks missing data.


def is_table(source: Any) -> bool:
    """Returns whether a source, as a namelist gives it, names CSV files."""
    path = source.get("path", "") if isinstance(source, Mapping) else ""
    first_path = path[0] if isinstance(path, list | tuple) and path else path
    return registry.locate(str(first_path)).lower().endswith(SUFFIXES)


def plain(name: str) -> str:
    """Returns a name as it is compared, so that `Niño 3.4` is `nino34` and `anomaly` is `anom`."""
    letters = re.sub("[^a-z0-9]", "", unicodedata.normalize("NFKD", name).lower())
    return re.sub("anomal(y|ies)", "anom", letters)


class Table:
    """The rows of some CSV files in the order of time. Each is the mean of a month, or else of a day."""

    def __init__(self, settings: TableSettings) -> None:
        self.origin = ", ".join(settings.path)
        self.variables = settings.variables
        self._missing = settings.missing
        paths = [path for pattern in settings.path for path in _matches(registry.locate(pattern))]
        self._cells = pd.concat({path: _read(path) for path in paths})  # By file and row.
        self.columns = [str(name) for name in self._cells.columns]

        if self._cells.empty:
            raise InputError(f"{self.origin} has no rows below its headings.")
        dates, self.is_monthly = self._dates()
        if dates.duplicated().any():
            date = dates[dates.duplicated()].iloc[0]
            raise InputError(f"{self.origin} has several rows for {date:%Y-%m-%d}. Keep one for each date.")
        self.dates = dates.sort_values()

    def numbers(self, column: str) -> pd.Series:
        """Returns a column's values by their dates, without those that are missing."""
        texts = self._cells[column].fillna("").loc[self.dates.index]
        texts = texts[texts != self._missing].str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
        texts = texts[~texts.str.fullmatch(_MISSING, case=False)]
        values = pd.to_numeric(texts, errors="coerce").astype(float)
        self._refuse_first(column, ~np.isfinite(values), "is not a number. Correct it, or leave the cell empty")
        values = values[values != pd.to_numeric(self._missing, errors="coerce")]
        others = values[~texts.loc[values.index].str.fullmatch(_NINES)]
        values = values[values.between(others.min(), others.max())]
        if values.empty:
            raise InputError(f"{self.origin} has no value in the column '{column}'.")
        cure = "If it marks missing data, give --truth '{path: ..., missing: VALUE}'"
        self._refuse_first(column, _is_outlier(values), f"is far from all the others. {cure}")
        return values.set_axis(self.dates.loc[values.index])

    def _refuse_first(self, column: str, is_wrong: pd.Series, problem: str) -> None:
        if is_wrong.any():
            path, row = is_wrong.idxmax()
            cell = self._cells[column].loc[path, row]
            raise InputError(f"{path}, row {row + 1} below the headings: '{cell}' in the column '{column}' {problem}.")

    def _column(self, names: tuple[str, ...]) -> str | None:
        return next((column for name in names for column in self.columns if plain(column) == name), None)

    def _dates(self) -> tuple[pd.Series, bool]:
        """Returns the first day of each row, and whether the rows are months."""
        year, month, day, date = (self._column(names) for names in (_YEARS, _MONTHS, _DAYS, _DATES))
        if year and month:
            cells = self._cells
            texts = cells[year] + "-" + cells[month] + "-" + (cells[day] if day else "1")
            dates = pd.to_datetime(texts, format="%Y-%m-%d", errors="coerce")
            dates = dates.fillna(pd.to_datetime(texts, format="%Y-%b-%d", errors="coerce"))
            self._refuse_first(month, dates.isna(), f"makes no date with the column '{year}'")
            if not day:
                return dates, True
        elif date:
            dates = self._dates_in(date)
        else:
            raise InputError(
                f"{self.origin} needs a column 'date', or the columns 'year' and 'month', with a row for each month "
                f"or day. Its columns are {', '.join(self.columns)}."
            )
        days = dates.dt.normalize()
        if days.drop_duplicates().sort_values().diff().min() == pd.Timedelta(days=1):
            return days, False
        if not _are_months(days):
            raise InputError(f"{self.origin} has neither a row for each month nor one for each day.")
        return days.dt.to_period("M").dt.start_time, True

    def _dates_in(self, column: str) -> pd.Series:
        """Returns the dates in a column. Whether day or month comes first must follow from the dates themselves."""
        readings = [
            pd.to_datetime(self._cells[column], format=form, errors="coerce", utc=True) for form in _DATE_FORMATS
        ]
        best = max(readings, key=pd.Series.count)
        self._refuse_first(column, best.isna(), "is not a date such as 1982-01-31")
        whole = [dates for dates in readings if dates.notna().all()]
        if any(not dates.equals(best) for dates in whole):
            whole = [dates for dates in whole if _are_months(dates) and len(dates) > 12]
        if not whole:
            raise InputError(
                f"{self.origin} does not show whether day or month comes first. Write dates as 1982-01-31."
            )
        return whole[0].dt.tz_localize(None)


def _is_outlier(values: pd.Series) -> pd.Series:
    """Returns which values are so far from the rest that they must be a code for missing data."""
    low, median, high = (values.quantile(share, "nearest") for share in (0.1, 0.5, 0.9))
    found = (abs(values - median) > _OUTLIER * (high - low)) & (high > low)
    for extreme in (values.min(), values.max()):
        others = values[values != extreme]
        if others.nunique() >= _FEWEST_VALUES and abs(others - extreme).min() > _GAP * np.ptp(others):
            found |= values == extreme
    return found


def _are_months(dates: pd.Series) -> bool:
    steps = np.diff(np.unique(12 * dates.dt.year + dates.dt.month))
    return len(steps) == dates.nunique() - 1 and 1 in steps


def _matches(pattern: str) -> list[str]:
    paths = glob.glob(glob.escape(pattern)) or sorted(glob.glob(pattern))
    if not paths:
        raise InputError(f"No file matches {pattern}.")
    return paths


def _read(path: str) -> pd.DataFrame:
    """Returns a file's cells as text. Its headings are the first line that has a column of years or dates."""
    try:
        content = Path(path).read_bytes()
        text = content.decode(json.detect_encoding(content), "surrogateescape").translate(_AS_LATIN_1)
        with io.StringIO(text, newline=None) as file:
            headings = next((found for found in enumerate(file) if _separator(found[1])), None)
            if headings is None:
                raise InputError(
                    f"{path} has no line of headings with a column 'date' or 'year'. "
                    "It must be text, with commas, semicolons or tabs between the columns."
                )
            file.seek(0)
            number, line = headings
            options = {"dtype": str, "keep_default_na": False, "skipinitialspace": True}
            rows = pd.read_csv(file, sep=_separator(line), skiprows=number, header=None, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {one_line(error, 200)}") from None
    rows = rows.apply(lambda column: column.str.strip())
    names = rows.iloc[0]
    is_repeated = names.duplicated(keep=False) & names.ne("")
    names = names.mask(is_repeated, names.shift(fill_value="") + " " + names)  # NOAA has ANOM after each index.
    cells = rows[1:].set_axis(names, axis=1).reset_index(drop=True).drop(columns="", errors="ignore")
    if cells.columns.has_duplicates:
        raise InputError(f"{path} has several columns called '{cells.columns[cells.columns.duplicated()][0]}'.")
    return cells[cells.ne("").any(axis=1) & ~cells.iloc[:, 0].str.startswith("#")]


def _separator(line: str) -> str | None:
    """Returns what separates the columns in a line of headings, or None for any other line."""
    for separator in ";\t,":
        names = [plain(name) for name in line.split(separator)]
        if len(names) > 1 and not {*_YEARS, *_DATES}.isdisjoint(names):
            return separator
    return None
