"""Gives the measures of a score their coordinates and attributes."""

import math

import numpy as np
import xarray as xr

from esmdriver.analysis.score import bootstrap
from esmdriver.analysis.score.lineup import Lineup
from esmdriver.analysis.score.measures import COVERAGES, ONLY_MODEL
from esmdriver.analysis.score.request import MapChoice
from esmdriver.analysis.score.scorer import Scorer
from esmdriver.grids import cf
from esmdriver.grids.shapes import Grid


def labelled(
    variables: dict[str, tuple], scorer: Scorer, lineup: Lineup, maps: MapChoice, has_normal: bool
) -> xr.Dataset:
    """Returns the dataset of a score, from what `summarise` gives. `has_normal` says if a climatology was found."""
    request = scorer.request
    first = lineup.starts[0].streams[0]
    calendar = first.run.calendar
    models = lineup.names if len(lineup.names) > 1 else [ONLY_MODEL]
    forecasts = [*models, *request.baseline_names]
    variables = {name: _by_forecast(variable, len(models), len(forecasts)) for name, variable in variables.items()}
    has_maps = "bias_map" in variables
    if has_maps:
        variables = {name: _on_grid(variable, first.grid) for name, variable in variables.items()}
    if not request.regions:
        variables = {name: _without("region", variable) for name, variable in variables.items()}
    sizes = {axis: size for axes, values, _ in variables.values() for axis, size in zip(axes, values.shape)}

    names, depths = zip(*scorer.labels)
    fields = [name if math.isnan(depth) else f"{name}@{depth:g}" for name, depth in scorer.labels]
    labels = {
        "field": fields,
        "lead": np.arange(1, sizes["lead"] + 1),
        "forecast": forecasts,
        "versus": models,
        "region": list(request.regions),
        "nominal_coverage": COVERAGES,
        "of": ["members", "mean", "truth"],
        "bound": ["low", "high"],
        "map_field": [fields[field] for field in scorer.mapped_fields],
        "map_lead": np.add(maps.leads, 1),
        "map_member": ["first", "middle", "last"],
        **{axis: np.arange(sizes.get(axis, 0)) for axis in ("rank", "wavenumber", "member")},
    }
    coords: dict = {axis: values for axis, values in labels.items() if axis in sizes}
    coords["lead_days"] = variables.pop("lead_days")
    coords["quantity"] = "field", list(names)
    coords["depth"] = "field", list(depths), {"units": "m"}
    coords["field_units"] = "field", [scorer.attrs[name]["units"] for name in names]
    coords["field_name"] = "field", [scorer.attrs[name]["long_name"].partition(", ensemble")[0] for name in names]
    coords["is_anomaly"] = "field", ["difference" in scorer.attrs[name].get("units_metadata", "") for name in names]
    if "init_time" in sizes:
        times = np.array([start.time for start in lineup.starts])
        axis = cf.time_arrays("init_time", calendar, first.start, times, None)["init_time"]
        about = axis.attrs | {"standard_name": "forecast_reference_time"}
        coords["init_time"] = xr.coders.CFDatetimeCoder().decode(xr.Variable(axis.dims, axis.values, about))

    attrs = _attributes(scorer, lineup, has_normal)
    if has_maps:
        assert maps.example is not None
        attrs["map_start"] = calendar.text(maps.example)
        coords |= {name: (own.dims, own.values, own.attrs) for name, own in cf.space_arrays(first.grid).items()}
    return xr.Dataset(variables, coords, attrs)


def _by_forecast(variable: tuple, models: int, forecasts: int) -> tuple:
    """Puts what only models have on the axis `forecast`, where the baselines get NaN. A single model needs no axis."""
    axes, values, attrs = variable
    if "model" not in axes or models == 1:
        return _without("model", variable)
    padding = [(0, forecasts - models if axis == "model" else 0) for axis in axes]
    renamed = tuple("forecast" if axis == "model" else axis for axis in axes)
    return renamed, np.pad(values, padding, constant_values=np.nan), attrs


def _without(axis: str, variable: tuple) -> tuple:
    """Drops an axis of length one, if a variable has it."""
    axes, values, attrs = variable
    if axis not in axes:
        return variable
    return tuple(own for own in axes if own != axis), values.squeeze(axes.index(axis)), attrs


def _on_grid(variable: tuple, grid: Grid) -> tuple:
    axes, values, attrs = variable
    if axes[-1] != "cell":
        return variable
    return (*axes[:-1], *cf.space_axes(grid)), values.reshape(*values.shape[:-1], *grid.shape), attrs


def _attributes(scorer: Scorer, lineup: Lineup, has_normal: bool) -> dict:
    streams = lineup.starts[0].streams
    truths = [truth.source_field for truth in scorer.truths.values()]
    comments = [stream.attrs["comment"] for stream in streams]
    if len(set(comments)) > 1:
        comments = [f"{name}: {comment}" for name, comment in zip(lineup.names, comments)]
    attrs: dict = {
        "esmdriver_kind": "score",
        "title": ", ".join(lineup.names),
        "comment": " ".join(dict.fromkeys(comments)),
        "truth": truths[0].origin,
        "climatology": _climatology_in_words(scorer, has_normal),
        "stream": streams[0].name,
        "runs": len(lineup.starts),
        "members": streams[0].members if len(streams) == 1 else [stream.members for stream in streams],
        "block": bootstrap.block_length(lineup.starts),
    }
    if scorer.request.table:
        attrs["truth"] += f", where {' and '.join(note for truth in truths for note in truth.notes)}"
    if scorer.request.remove_drift:
        attrs["drift"] = "The mean error at each lead, of the starts in the same month of other years, is removed."
    return attrs


def _climatology_in_words(scorer: Scorer, has_normal: bool) -> str:
    baselines = next(iter(scorer.baselines.values()))
    if not baselines.has_climatology:
        return "nothing, since none is needed"
    if not has_normal:
        return "nothing, since the truth has no other years"
    if baselines.prepared:
        return baselines.prepared.source_field.origin
    words = f"the truth's years {baselines.years[0]} to {baselines.years[1]}"
    return words if scorer.request.climatology else f"{words}, outside each run"
