"""What a file says, short of CF bounds, about the meaning of its time stamps."""

import re
from dataclasses import dataclass

import numpy as np

from esmdriver.clock import DAY, Calendar
from esmdriver.errors import InputError
from esmdriver.fields import Field
from esmdriver.sources import timeline
from esmdriver.sources.layout import Layout

_SNAPSHOTS = re.compile(r"snapshot|instantaneous|initial condition")
_MONTHLY = re.compile(r"monthly|\bmon\b|\bmonth_1\b|^0000-01-00|^p1m$")
_DAILY = re.compile(r"daily[ -](mean|ave|oi|optimum|sea )|mean daily|center time of the day|^day$|^0000-00-01|^p1d$")
_SEVERAL_A_DAY = re.compile(r"\dx ?daily")
_MONTHLY_IN_GRIB = ("avgua", "avgad", "avgid")
_LONGER = re.compile(r"weekly mean|pentad|[2-9]-day mean|^0000-00-0[2-9]")
_CESM = re.compile(r"\b(cam|ccsm|cesm|pop|cice|clm)\d?\b")
ASK = "say what the stamps mark, with 'stamp: instant', 'start', 'middle' or 'end'."


@dataclass(frozen=True)
class Evidence:
    """All that one variable's attributes, and those of its file and its time axis, say of its records."""

    method: str | None  # As in CF's `cell_methods`: `point`, `mean` and so on.
    period: str | None  # `day` or `month`, where each record is said to be the mean of one.
    by_cesm: bool  # It stamps January's mean 1 February.


def evidence_of(layout: Layout) -> Evidence:
    variable, time = layout.variable, layout.time
    assert time
    about_file = ("title", "source", "description", "frequency", "time_period_freq", "time_coverage_resolution")
    words = [str(layout.header.attrs.get(key, "")).strip().lower() for key in about_file]
    words += [variable.text(key).lower() for key in ("long_name", "dataset", "statistic")]
    words += [time.text(key).lower() for key in ("long_name", "avg_period")]

    def said(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, words))

    method = method_of(layout) or ("point" if said(_SNAPSHOTS) else None) or ("mean" if said(_LONGER) else None)
    monthly = said(_MONTHLY) or variable.text("GRIB_stepType") in _MONTHLY_IN_GRIB
    daily = (said(_DAILY) and not said(_SEVERAL_A_DAY)) or "time_shift" in time.attrs  # The CDS's daily statistics.
    by_cesm = bool(_CESM.search(str(layout.header.attrs.get("source", "")).lower()))
    period = None if method == "point" else "month" if monthly and not daily else "day" if daily else None
    return Evidence(method, period, by_cesm)


def method_of(layout: Layout) -> str | None:
    """The first of a variable's `cell_methods` over time that does more than take a point."""
    assert layout.time
    axes = "|".join(map(re.escape, {"time", layout.time.name, *layout.time.dims}))
    found = re.findall(rf"\b(?:{axes}):(?:\s*\w+:)*\s*(\w+)", layout.variable.text("cell_methods"), re.IGNORECASE)
    methods = sorted(map(str.lower, found), key=lambda method: method == "point")
    by_the_model = layout.variable.text("online_operation") or layout.variable.text("time_rep")  # NEMO and CICE.
    return methods[0] if methods else {"average": "mean", "averaged": "mean", "instant": "point"}.get(by_the_model)


def implied_bounds(evidence: Evidence, calendar: Calendar, stamps: np.ndarray) -> np.ndarray | None:
    """The day or month that holds each stamp, where the records are known to be means of those."""
    days = stamps // DAY * DAY
    if len(np.unique(days)) < len(days):
        return None
    if evidence.period == "month":
        months = [calendar.month(stamp) for stamp in stamps.tolist()]
        return timeline.months_of(calendar, months).bounds if len(set(months)) == len(months) else None
    at_noon = evidence.method == "mean" and timeline.cadence_of(stamps) == DAY and (stamps - days == DAY // 2).all()
    return np.stack([days, days + DAY], 1) if evidence.period == "day" or at_noon else None


def is_open(evidence: Evidence, calendar: Calendar, stamps: np.ndarray) -> bool:
    """Whether records a month apart, with no bounds, could be the means of their months as well as something else."""
    if not timeline.is_monthly(calendar, stamps) or evidence.method == "point":
        return False
    mid_month = 13 <= calendar.date(stamps[0]).day <= 18
    return not mid_month and evidence.period is None and evidence.method is None


def require_clear_months(layout: Layout, evidence: Evidence, calendar: Calendar, stamps: np.ndarray) -> None:
    """Refuses records a month apart, with no bounds, that may well be something other than their months' means."""
    if not timeline.is_monthly(calendar, stamps):
        return
    if evidence.period == "day":
        raise InputError(
            f"{layout.what} is described as daily, and has a record for each month. If they are monthly means, give "
            "'stamp: start'. If they are single days, give 'stamp: instant'."
        )
    assert layout.time
    first = calendar.date(stamps[0])
    has_lost_bounds = bool(layout.time.text("bounds"))
    is_like_cesm = evidence.by_cesm or (calendar.name == "noleap" and (has_lost_bounds or first.month == 2))
    if is_like_cesm and evidence.method == "mean" and first.day == 1:
        raise InputError(
            f"{layout.what} has lost its time bounds, and CESM stamps a mean at its end. Put them back, or {ASK}"
        )


def require_plain_values(layout: Layout, evidence: Evidence, field: Field) -> None:
    """Refuses a variable that has a field's name, and calls itself a maximum, an error or an anomaly of it."""
    variable = layout.variable
    kind = variable.text("standard_name").partition(" ")[2].strip()
    if evidence.method not in (None, "point", "mean", "median", "sum"):
        kind = f"{evidence.method} over time"
    if "anomal" in variable.text("long_name").lower() and field.units == "K":
        kind = "anomaly"
    if kind:
        raise InputError(
            f"{layout.what} is the {kind}, and so is not {field.name}. "
            f"To use it all the same, give 'variables: {{{field.name}: {variable.name}}}'."
        )
