"""A score in a few rows and sentences, for the terminal and for reports."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from esmdriver.analysis.score.measures import BASELINES
from esmdriver.analysis.tables import Table, number
from esmdriver.rundir.joining import each_point

MOST_LEADS = 7
MOST_LEADS_OF_MODELS = 3  # Where each model has a row.
OVERALL = "all fields"

_HEADINGS = {"rmse": "RMSE", "crps": "CRPS", "acc": "ACC", "correlation": "correlation", "spread_skill": "spread/skill"}
_SHORT = {"persistence": "persistence", "damped_persistence": "damped", "climatology": "climatology"}


def models_in(scores: xr.Dataset) -> list[str]:
    """Returns the forecasts that are not baselines."""
    return [name for name in scores.forecast.values.tolist() if name not in BASELINES]


def some_fields(scores: xr.Dataset) -> list[str]:
    """Returns the top, middle and bottom level of each quantity."""
    fields = []
    for quantity in dict.fromkeys(scores.quantity.values):
        levels = scores.field.values[scores.quantity.values == quantity]
        fields += [str(field) for field in levels[np.unique([0, len(levels) // 2, len(levels) - 1])]]
    return fields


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
    models = models_in(scores)
    measures = _measures_shown(scores)
    most_leads = MOST_LEADS if len(models) == 1 else MOST_LEADS_OF_MODELS
    headings: list[str] = []
    rows = []
    for point, of_point in each_point(scores):
        for field, of_field in main_parts(of_point):
            for region, of_region in each_region(of_field):
                for lead in _some_leads(of_field, most_leads):
                    at = of_region.sel(lead=lead)
                    labels = [*point.items(), ("field", field), *[("region", region)] * bool(region)]
                    labels += [("lead (d)", f"{float(at.lead_days):.4g}"), ("starts", str(int(at.starts)))]
                    for cells in [_of_one_model(at, measures)] if len(models) == 1 else _side_by_side(at, measures):
                        headings = [heading for heading, _ in labels + cells]
                        rows.append([text for _, text in labels + cells])
    return headings, rows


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
        found.append(f"A difference is from {models_in(scores)[0]}. With 8 or more starts, its 95% interval follows.")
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


def _of_one_model(scores: xr.Dataset, measures: dict[str, str]) -> list[tuple[str, str]]:
    """Returns the headings and cells of one row, with the baselines' errors beside the model's."""
    baselines = {name: short for name, short in _SHORT.items() if name in scores.forecast.values}
    cells = []
    for name, heading in measures.items():
        cells.append((heading, _value(scores, name, "model")))
        if name in ("rmse", "crps"):
            cells += [(short, _value(scores, name, baseline)) for baseline, short in baselines.items()]
    return cells


def _side_by_side(scores: xr.Dataset, measures: dict[str, str]) -> Iterator[list[tuple[str, str]]]:
    """Yields the headings and cells of a row for each forecast."""
    for forecast in scores.forecast.values.tolist():
        cells = [("forecast", forecast)]
        for name, heading in measures.items():
            cells.append((heading, _value(scores, name, forecast)))
            if name in ("rmse", "crps"):
                cells.append(("difference", _difference(scores, name, forecast)))
        yield cells


def _difference(scores: xr.Dataset, name: str, forecast: str) -> str:
    first = scores.versus.values[0]
    if forecast == first:
        return ""
    pair = scores.sel(forecast=forecast, versus=first)
    words = number(pair[f"{name}_difference"], "+")
    interval = pair.get(f"{name}_difference_interval")
    if interval is None or interval.isnull().any():
        return words
    low, high = (number(bound, "+") for bound in interval.values)
    return f"{words} ({low} to {high})"


def _some_leads(scores: xr.Dataset, most: int) -> list[int]:
    """Returns some of the leads at which one field is scored, closer together at first."""
    scored = scores.lead.values[scores.starts.values > 0]
    if not len(scored):
        return []
    places = np.geomspace(1, len(scored), most).round().astype(int) - 1
    return scored[np.unique(places)].tolist()
