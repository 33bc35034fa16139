"""What a file says, short of CF bounds, about the meaning of its time stamps."""

import re
from dataclasses import dataclass

import numpy as np

from esmdriver.clock import DAY, Calendar
from esmdriver.sources import timeline
from esmdriver.sources.layout import Layout

_SNAPSHOTS = re.compile(r"snapshot|instantaneous|initial condition")
_MONTHLY = re.compile(r"monthly|\bmon\b|\bmonth_1\b|^0000-01-00|^p1m$")
_DAILY = re.compile(r"daily[ -](mean|ave|oi|optimum|sea )|mean daily|center time of the day|^day$|^0000-00-01|^p1d$")
_SEVERAL_A_DAY = re.compile(r"\dx ?daily")
_MONTHLY_IN_GRIB = ("avgua", "avgad", "avgid")
_STAMPED_AT_THE_END = re.compile(r"^(cam|ccsm|cesm|pop|cice|clm)")  # CESM stamps January's mean 1 February.


@dataclass(frozen=True)
class Evidence:
    """All that one variable's attributes, and those of its file and its time axis, say of its records."""

    method: str | None  # As in CF's `cell_methods`: `point`, `mean` and so on.
    period: str | None  # `day` or `month`, where each record is said to be the mean of one.
    stamped_at_the_end: bool  # Perhaps, by the habit of the model that wrote it.


def evidence_of(layout: Layout) -> Evidence:
    variable, time = layout.variable, layout.time
    assert time
    about_file = ("title", "source", "description", "frequency", "time_period_freq", "time_coverage_resolution")
    words = [str(layout.header.attrs.get(key, "")).strip().lower() for key in about_file]
    words += [variable.text(key).lower() for key in ("long_name", "dataset", "statistic")]
    words += [time.text(key).lower() for key in ("long_name", "avg_period")]

    def said(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, words))

    method = method_of(layout) or ("point" if said(_SNAPSHOTS) else None)
    monthly = said(_MONTHLY) or variable.text("GRIB_stepType") in _MONTHLY_IN_GRIB
    daily = (said(_DAILY) and not said(_SEVERAL_A_DAY)) or "time_shift" in time.attrs  # The CDS's daily statistics.
    by_cesm = bool(_STAMPED_AT_THE_END.match(str(layout.header.attrs.get("source", "")).lower()))
    period = None if method == "point" else "month" if monthly and not daily else "day" if daily else None
    return Evidence(method, period, by_cesm)


def method_of(layout: Layout) -> str | None:
    """The first of a variable's `cell_methods` over time, which may name the axis in several ways."""
    assert layout.time
    axes = "|".join(map(re.escape, {"time", layout.time.name, *layout.time.dims}))
    found = re.search(rf"\b(?:{axes}):(?:\s*\w+:)*\s*(\w+)", layout.variable.text("cell_methods"), re.IGNORECASE)
    by_xios = {"average": "mean", "instant": "point"}.get(layout.variable.text("online_operation"))
    return found[1].lower() if found else by_xios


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
    if evidence.period == "day":  # The attributes of daily data survive resampling.
        return True
    mid_month = 13 <= calendar.date(stamps[0]).day <= 18
    return not mid_month and evidence.period is None and evidence.method is None


def may_be_of_the_month_before(evidence: Evidence, calendar: Calendar, stamps: np.ndarray) -> bool:
    """Whether these are monthly means from a model that stamps them at their ends, and have lost their bounds."""
    on_the_first = calendar.month_start(calendar.month(stamps[0])) == stamps[0]
    return (
        evidence.stamped_at_the_end
        and evidence.method == "mean"
        and on_the_first
        and timeline.is_monthly(calendar, stamps)
    )
