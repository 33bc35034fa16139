"""A score's maps: where each model errs, and one start's forecast beside the truth."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from esmdriver.analysis.report.maps import Panel, maps, small_maps
from esmdriver.analysis.report.page import Picture
from esmdriver.analysis.report.scales import Scale
from esmdriver.analysis.report.score_series import Model
from esmdriver.grids import cf
from esmdriver.grids.shapes import Grid

MOST_MODELS = 6  # That get maps.

_RATIO = Scale({"units": "1"}, "ratio")


def pictures(models: Sequence[Model], field: str, start: str) -> Iterator[Picture]:
    """Yields the maps of one field at each lead that has them. `start` is the date of the one that is shown."""
    first = models[0].scores
    grid = cf.grid_from(first.crs.attrs if "crs" in first.coords else None, lambda name: first[name].values)
    if min(grid.shape) < 2:  # A zonal mean or a section.
        return
    for lead in first.map_lead.values:
        place = {"field": field, "lead": lead, "map_field": field, "map_lead": lead}
        at_lead = [replace(model, scores=model.scores.sel(place)) for model in models]
        drawn = [model for model in at_lead if model.has("rmse_map")][:MOST_MODELS]
        if len(drawn) == 1:
            yield _errors_of_one(grid, drawn[0])
        elif drawn:
            yield from _errors_of_several(grid, drawn)
        for model in drawn:
            if model.has("truth_map"):
                yield _example(grid, model, start, f": {model.name}" if len(drawn) > 1 else "")


def _flat(values: xr.DataArray) -> np.ndarray:
    return values.values.ravel()


def _error_panels(model: Model) -> list[Panel]:
    scores = model.scores
    panels = [
        Panel("RMSE", _flat(scores.rmse_map), model.scale("spread")),
        Panel("bias", _flat(scores.bias_map), model.scale("change")),
    ]
    if model.has("spread_skill_map"):
        panels.append(Panel("spread", _flat(scores.spread_map), model.scale("spread")))
        panels.append(Panel("spread / skill", _flat(scores.spread_skill_map), _RATIO))
    return panels


def _errors_of_one(grid: Grid, model: Model) -> Picture:
    return Picture.of(f"Errors at {model.days}", "Over all starts.", maps(grid, _error_panels(model)))


def _errors_of_several(grid: Grid, models: Sequence[Model]) -> Iterator[Picture]:
    """Yields a picture for each measure, with the models on one scale."""
    by_title: dict[str, list[tuple[Grid, Panel]]] = {}
    for model in models:
        for panel in _error_panels(model):
            by_title.setdefault(panel.title, []).append((grid, replace(panel, title=model.name)))
    for title, panels in by_title.items():
        yield Picture.of(f"{title} at {models[0].days}", "Over all starts.", small_maps(panels))


def _example(grid: Grid, model: Model, start: str, ending: str) -> Picture:
    scores = model.scores
    fields = {"truth": scores.truth_map, "ensemble mean": scores.mean_map}
    members = [member for member in scores.member_map if member.notnull().any()]
    labels = ["first", "middle", "last"] if len(members) == 3 else ["first", "last"]
    fields |= {f"{label} member": member for label, member in zip(labels, members) if len(members) > 1}
    scale = model.scale()
    caption = f"From the start {start}." if start else "From one start."
    if model.has("climatology_map"):
        fields = {title: values - scores.climatology_map for title, values in fields.items()}
        scale = model.scale("change")
        caption += " These are anomalies from the climatology."
    panels = [(grid, Panel(title, _flat(values), scale)) for title, values in fields.items()]
    return Picture.of(f"Truth, mean and members at {model.days}{ending}", caption, small_maps(panels))
