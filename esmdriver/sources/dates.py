"""From the numbers on a CF time axis, and from its bounds, to whole seconds. cftime reads the units."""

import re
import warnings
from dataclasses import replace

import cftime
import numpy as np

from esmdriver.clock import CALENDARS, DAY, Calendar
from esmdriver.errors import InputError
from esmdriver.fields import conversion
from esmdriver.sources.header import Header, Variable

ABSOLUTE = "day as %Y%m%d.%f"  # ICON's and cdo's.
_CALENDARS = {re.sub(r"_|s$", "", name): meant for name, meant in CALENDARS.items()}
_CALENDARS |= {"utc": "standard", "tai": "standard", "360": "360_day", "365": "noleap", "366": "all_leap"}


def is_dated(time: Variable) -> bool:
    return " since " in time.text("units").lower() or time.text("units") == ABSOLUTE


def decode(time: Variable, values: np.ndarray, what: str) -> tuple[Calendar, np.ndarray]:
    """Some numbers in the units and the calendar of `time`."""
    name = time.text("calendar") or "standard"
    try:
        if not is_dated(time) or not np.isfinite(values).all():
            raise ValueError
        calendar = Calendar(_CALENDARS[re.sub(r"[_ -]|s$", "", name.lower())])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cftime.CFWarning)
            return calendar, _seconds(time.text("units"), calendar, values, what)
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{what} has no usable time axis: {time.name} has the units '{time.text('units')}' and the calendar "
            f"'{name}'. It needs units such as 'hours since 1900-01-01', a CF calendar and no missing values."
        ) from None


def _seconds(units: str, calendar: Calendar, values: np.ndarray, what: str) -> np.ndarray:
    if units == ABSOLUTE:
        dawns = np.vectorize(lambda day: calendar.time(day // 10000, day // 100 % 100, day % 100))(values.astype(int))
        return dawns + 60 * np.rint(values % 1 * DAY / 60).astype(np.int64)

    unit, origin = re.split(" since ", units, maxsplit=1, flags=re.IGNORECASE)
    unit = unit.strip().lower()
    origin = re.sub(r"([ T]\d\d?)(?=Z?$| UTC$)", r"\1:00", origin.strip())  # cftime drops an hour with no minutes.
    zero = calendar.time_of(cftime.num2date(0, f"seconds since {origin}", calendar.name, has_year_zero=True))
    if unit.startswith(("month", "year")):  # People mean the calendar's, which cftime and UDUNITS do not give.
        months = values.astype(float) * (12 if unit.startswith("year") else 1)
        whole = np.floor(months.round(6)).astype(int)
        start, end = (np.vectorize(calendar.month_start)(whole + calendar.month(zero) + k) for k in (0, 1))
        return start + np.rint((months - whole).clip(0) * (end - start)).astype(np.int64)

    try:
        first, second = cftime.num2date([0, 1], f"{unit} since 2000-01-01", calendar.name)
        length = (second - first).total_seconds()
    except ValueError:  # UDUNITS also has nanoseconds, which xarray writes, and weeks.
        length = conversion(unit, "s", what)[0]
    # A float32 cannot hold an hour that is many years from its origin, so it stands for the nearest round time.
    blur = length * float(np.spacing(abs(values).max(initial=0))) if values.dtype == np.float32 else 0
    tick = next((tick for tick in (1, 60, 1800) if tick > blur), 3600)
    return np.rint((zero + values.astype(float) * length) / tick).astype(np.int64) * tick


def decode_bounds(header: Header, time: Variable, stamps: np.ndarray, what: str) -> tuple[np.ndarray | None, bool]:
    """`[record, 2]`, or None if there are none that hold their stamps; and whether the file names any for this axis.

    Bounds may have units of their own, as xarray writes them, or have kept ones that no longer apply.
    """
    if (stored := header.time_bounds(time)) is None or stored.values is None:
        return None, False
    pairs = stored.values if stored.shape[-1] == 2 and stored.dims[-1] not in time.dims else stored.values.T
    readings = [time]
    if is_dated(stored):
        readings.insert(0, replace(time, attrs=time.attrs | {"units": stored.text("units")}))
    for reading in readings if pairs.size == 2 * stamps.size and np.isfinite(pairs).all() else []:
        bounds = np.sort(decode(reading, pairs.reshape(-1, 2), what)[1])
        # Some providers end an interval a second or a day early, and stamp it at its true end.
        room = np.where(bounds[:, 1] - bounds[:, 0] > 26 * DAY, DAY, 1)
        if ((bounds[:, 0] <= stamps) & (stamps <= bounds[:, 1] + room)).all():
            return bounds, True
    return None, stored.name == time.text("bounds")
