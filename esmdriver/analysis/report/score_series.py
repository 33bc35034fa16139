"""A score's pictures along the calendar: each start's error, and the truth over the plumes of an index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cftime
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from esmdriver.analysis.report import charts
from esmdriver.analysis.report.page import Picture
from esmdriver.analysis.report.scales import Scale
from esmdriver.clock import DAY, Calendar

MOST_PLUMES = 24  # Of one model.
MOST_MODELS = 4  # That get plumes.


@dataclass(frozen=True)
class Model:
    """One model's part of a score, and the style of its lines."""

    name: str
    scores: xr.Dataset
    style: dict

    def has(self, name: str) -> bool:
        """Returns whether a measure has any value."""
        return name in self.scores and bool(self.scores[name].notnull().any())

    def where(self, **places: Any) -> "Model":
        """Returns the model at some places along the axes that its scores have."""
        return replace(self, scores=self.scores.isel(places, missing_dims="ignore"))

    @property
    def days(self) -> str:
        """Its only lead, in words."""
        days = float(self.scores.lead_days)
        return "1 day" if days == 1 else f"{days:.4g} days"

    def scale(self, kind: Any = "value") -> Scale:
        """Returns how its only field is shown."""
        attrs = {"units": self.scores.field_units.item(), "long_name": self.scores.field_name.item()}
        return Scale(attrs, "change" if kind == "value" and self.scores.is_anomaly else kind)


def by_start(models: Sequence[Model], leads: Sequence[int], in_units: str) -> Picture | None:
    """Returns each start's RMSE at some leads."""
    models = [model for model in models if model.has("rmse_by_start")]
    if not models or models[0].scores.sizes["init_time"] < 2:
        return None
    calendar, times = _start_times(models[0].scores)
    figure, panels = charts.row(len(leads))
    for axes, lead in zip(panels, leads):
        for model in models:
            axes.plot(times, model.scores.rmse_by_start.isel(lead=lead), "o-", ms=2.5, lw=0.8, **model.style)
        axes.set(title=f"RMSE{in_units} at {models[0].where(lead=lead).days}", xlabel="start")
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(True)
        charts.label_dates(axes.xaxis, calendar, times)
    if len(models) > 1:
        charts.legend(figure, panels)
    return Picture.of("Each start", "", figure)


def plumes(models: Sequence[Model]) -> Iterator[Picture]:
    """Yields each model's members with the truth over them, as values and as anomalies from the climatology."""
    for model in [model for model in models if model.has("member_values")][:MOST_MODELS]:
        scores = model.scores
        shown = {"value": (0 * scores.middle_days, model.scale())}
        if model.has("climatology_values"):
            shown["anomaly from the truth's climatology"] = scores.climatology_values, model.scale("change")
        figure, panels = charts.row(len(shown), 3.6)
        for axes, (heading, (origin, scale)) in zip(panels, shown.items()):
            _draw_plumes(axes, scores, origin, scale)
            axes.set(title=heading, ylabel=scale.label)
        charts.legend(figure, panels)
        title = "Plumes and the truth" + (f": {model.name}" if len(models) > 1 else "")
        caption = f"Of {scores.field_name.item()}."
        if scores.sizes["init_time"] > MOST_PLUMES:
            caption += f" These are {MOST_PLUMES} of the {scores.sizes['init_time']} starts."
        yield Picture.of(title, caption, figure)


def _draw_plumes(axes: Axes, scores: xr.Dataset, origin: xr.DataArray, scale: Scale) -> None:
    calendar, starts = _start_times(scores)
    times = starts[:, None] + DAY * scores.middle_days.values.astype(float)
    members = scale.shown((scores.member_values.dropna("member", how="all") - origin).values)
    chosen = np.unique(np.linspace(0, len(starts) - 1, MOST_PLUMES).round().astype(int))
    for start in chosen:
        known = np.isfinite(members[start, :, 0])
        if known.any():
            charts.plume(axes, times[start, known], members[start, known])

    truth = scale.shown((scores.truth_values - origin).values)
    known = np.isfinite(truth)
    dates, firsts = np.unique(times[known], return_index=True)
    gaps = 1 + np.flatnonzero(np.diff(dates) > 1.5 * np.nanmax(np.diff(times), initial=0))
    line = np.insert(dates, gaps, np.nan), np.insert(truth[known][firsts], gaps, np.nan)
    axes.plot(*line, ".-", color="black", lw=1.2, ms=3 if len(dates) < 100 else 0, label="truth", zorder=4)
    charts.label_dates(axes.xaxis, calendar, times[np.isfinite(times)])


def _start_times(scores: xr.Dataset) -> tuple[Calendar, np.ndarray]:
    """Returns the calendar and the starts, from an axis `init_time` that has not been decoded."""
    axis = scores.init_time
    calendar = Calendar(axis.calendar)
    return calendar, np.array(
        [calendar.time_of(date) for date in cftime.num2date(axis.values, axis.units, axis.calendar)]
    )
