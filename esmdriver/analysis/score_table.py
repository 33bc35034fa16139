"""A score in a few rows and sentences, for the terminal and for reports."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from esmdriver.analysis.score.measures import BASELINES
from esmdriver.analysis.tables import Table, digits_to_tell_apart, number
from esmdriver.rundir.joining import AXES, each_point

MOST_LEADS = 7
MOST_LEADS_OF_MODELS = 3  # Where each model, or each point of a sweep, has a row.
OVERALL = "all fields"

Cells = list[tuple[str, str]]  # A row, with each cell's heading.

_HEADINGS = {"rmse": "RMSE", "crps": "CRPS", "acc": "ACC", "correlation": "correlation", "spread_skill": "spread/skill"}
_SHORT = {"persistence": "persistence", "damped_persistence": "damped", "climatology": "climatology"}


def models_in(scores: xr.Dataset) -> list[str]:
    """Returns the forecasts that are not baselines."""
    return [name for name in scores.forecast.values.tolist() if name not in BASELINES]


def some_fields(scores: xr.Dataset) -> list[str]:
    """Returns the top, middle and bottom level of each quantity, and any that has maps."""
    fields = scores.map_field.values.tolist() if "map_field" in scores.dims else []
    for quantity in dict.fromkeys(scores.quantity.values):
        levels = scores.field.values[scores.quantity.values == quantity]
        fields += [str(field) for field in levels[np.unique([0, len(levels) // 2, len(levels) - 1])]]
    return [field for field in scores.field.values.tolist() if field in fields]


def main_parts(scores: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    """Yields the means over all fields, named like one field's measures, and then the scores of some fields."""
    if "overall_rmse" in scores:
        names = [str(name) for name in scores if str(name).startswith("overall_") and name != "overall_scale"]
        overall = scores[names].rename({name: name.removeprefix("overall_") for name in names})
        yield OVERALL, overall.assign(starts=scores.starts.max("field")).assign_coords(field_units="1")
    for field in some_fields(scores):
        yield field, scores.sel(field=field)


def each_region(scores: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    """Yields each region's name and scores. A score with no regions has one, with no name."""
    if "region" not in scores.dims:
        yield "", scores
        return
    for region in scores.region.values.tolist():
        yield region, scores.sel(region=region)


def table(scores: xr.Dataset) -> Table:
    """Returns the main measures at a few leads, and at a few levels of each field."""
    measures = _measures_shown(scores)
    is_one_model = len(models_in(scores)) == 1
    most_leads = MOST_LEADS if is_one_model and AXES not in scores.attrs else MOST_LEADS_OF_MODELS
    rows: list[Cells] = []
    for field, of_field in main_parts(scores):
        for region, of_region in each_region(of_field):
            place = [("field", field), ("region", region)] if region else [("field", field)]
            for lead in _some_leads(of_field, most_leads):
                for point, at in each_point(of_region.sel(lead=lead)):
                    labels = [*place, ("lead (d)", number(at.lead_days, digits=4)), *point.items()]
                    labels.append(("starts", number(at.starts, digits=9)))
                    own_rows = [_of_one_model(at, measures)] if is_one_model else _side_by_side(at, measures)
                    rows += [labels + cells for cells in own_rows]
    headings = [heading for heading, _ in rows[0]] if rows else []
    return headings, [[text for _, text in row] for row in rows]


def notes(scores: xr.Dataset) -> list[str]:
    """Returns sentences on the truth, the climatology and the table."""
    attrs = scores.attrs
    found = [f"The truth is {attrs.get('truth', 'not the same for all points')}."]
    climatology = attrs.get("climatology", "the truth")
    if "no other years" in climatology:
        found.append(
            "Climatology, damped persistence and measures of anomalies such as ACC are left out: "
            "they need a truth that also covers the same dates in other years."
        )
    elif not climatology.startswith("nothing"):
        found.append(f"The climatology is made from {climatology}.")
    if "drift" in attrs:
        found.append(attrs["drift"])
    if "overall_rmse" in scores:
        found.append(f"For '{OVERALL}', each field's errors are divided by the truth's typical anomaly, and averaged.")
    if "versus" in scores.dims:
        first = models_in(scores)[0]
        found.append(
            f"A difference is the row's score minus {first}'s. With 8 or more starts, its 95% interval follows."
        )
    return found


def _measures_shown(scores: xr.Dataset) -> dict[str, str]:
    """Returns the heading of each main measure that the score has. With none of them, it takes the others."""
    if main := {name: heading for name, heading in _HEADINGS.items() if name in scores}:
        return main
    others = scores.drop_vars("available_starts", errors="ignore")
    axes = {"field", "lead", "forecast"}
    return {str(name): str(name) for name, array in others.items() if set(array.dims) - {"region"} == axes}


def _value(scores: xr.Dataset, name: str, forecast: str) -> str:
    return number(scores[name].sel(forecast=forecast)) if name in scores else "-"


def _of_one_model(scores: xr.Dataset, measures: dict[str, str]) -> Cells:
    """Returns the headings and cells of one row, with the baselines' errors beside the model's."""
    baselines = {name: short for name, short in _SHORT.items() if name in scores.forecast.values}
    cells = []
    for name, heading in measures.items():
        cells.append((heading, _value(scores, name, "model")))
        if name in ("rmse", "crps"):
            cells += [(short, _value(scores, name, baseline)) for baseline, short in baselines.items()]
    return cells


def _side_by_side(scores: xr.Dataset, measures: dict[str, str]) -> Iterator[Cells]:
    """Yields the headings and cells of a row for each forecast."""
    for forecast in scores.forecast.values.tolist():
        cells = [("forecast", _SHORT.get(forecast, forecast))]
        for name, heading in measures.items():
            cells.append((heading, _value(scores, name, forecast)))
            if name in ("rmse", "crps"):
                cells.append(("difference", _difference(scores, name, forecast)))
        yield cells


def _difference(scores: xr.Dataset, name: str, forecast: str) -> str:
    first = scores.versus.values[0]
    if forecast == first or forecast in BASELINES:
        return ""
    pair = scores.sel(forecast=forecast, versus=first)
    difference = pair[f"{name}_difference"]
    interval = pair.get(f"{name}_difference_interval")
    if interval is None or interval.isnull().any():
        return number(difference, "+")
    digits = digits_to_tell_apart(*interval.values)
    middle, low, high = (number(value, "+", digits) for value in (difference, *interval.values))
    return f"{middle} ({low} to {high})"


def _some_leads(scores: xr.Dataset, most: int) -> list[int]:
    """Returns some of the leads at which one field is scored, closer together at first."""
    scored = scores.lead.values[(scores.starts > 0).any(set(scores.starts.dims) - {"lead"}).values]
    if not len(scored):
        return []
    places = np.geomspace(1, len(scored), most).round().astype(int) - 1
    return scored[np.unique(places)].tolist()
