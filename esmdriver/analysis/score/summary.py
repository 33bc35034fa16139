"""Turns pooled terms into the measures of a score: roots, ratios, differences, means over fields, and intervals."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from esmdriver.analysis.score import bootstrap
from esmdriver.analysis.score.measures import AXES, BY_FORECAST, COVERAGES, MEASURES
from esmdriver.analysis.score.pool import Pool

Arrays = dict[str, np.ndarray]
Variable = tuple[tuple[str, ...], np.ndarray]  # Its axes and its values.
Variables = dict[str, Variable]

# The measures that have intervals and means over fields, each with its term.
_MAIN = {"rmse": "square_error", "spread": "variance", "crps": "crps", "empirical_crps": "empirical_crps", "acc": "acc"}
_ROOTS = ("rmse", "spread")
_ENDINGS = {
    "_gain": ", share of it that the first model removes",
    "_difference": ", minus that of the model `versus`",
    "_by_start": ", for each start",
}


@np.errstate(invalid="ignore", divide="ignore")
def summarise(pool: Pool, wanted: Collection[str], block: int, of_indices: bool) -> dict[str, tuple]:
    """Returns the variables of the `wanted` measures, each as its axes, its values and its attributes.

    The bootstrap draws `block` consecutive starts at a time.
    """
    means = pool.means()
    scales = _scales(means) if "overall" in wanted else None
    found: Variables = {name: (AXES[name], values) for name, values in means.items()}
    found |= _on_axes(_compared(_main(means), pool.models, wanted), BY_FORECAST[:2])
    found |= _of_each_start(pool)
    if "member_square_error" in means:
        found["member_rmse"] = BY_FORECAST, means["member_square_error"] ** 0.5
    if of_indices:
        found |= _of_indices(pool, means)
    if scales is not None:
        found |= _overall(means, scales, pool.models, wanted)
    found |= _intervals(pool, block, scales, wanted)

    counted = {"long_name": "starts on which every forecast is scored"}
    variables: dict[str, tuple] = {
        "lead_days": (*found["lead_days"], {"long_name": "days from the start to the record's end"}),
        "starts": (("field", "lead"), pool.is_scored.sum(0, np.int32), counted),
        "available_starts": (BY_FORECAST[:3], pool.available_starts, {"long_name": "starts for which it exists"}),
    }
    for name, variable in sorted(found.items()):
        if long_name := _long_name(name, wanted):
            variables[name] = (*variable, {"long_name": long_name})
    if scales is not None:
        variables["overall_scale"] = (
            ("field", "region"),
            scales,
            {"long_name": "root mean square of the truth's anomaly"},
        )
    if pool.has("nino_error"):
        variables |= _nino_skill(pool, means)
    if "plumes" in wanted:
        variables |= _plumes(pool)
    return variables | _maps(pool, means)


def _long_name(name: str, wanted: Collection[str]) -> str | None:
    """Returns what a variable is, or None if it belongs to none of the `wanted` measures."""
    measure = name.removeprefix("overall_").removesuffix("_interval")
    ending = next((ending for ending in _ENDINGS if measure.endswith(ending)), "")
    measure = measure.removesuffix(ending)
    is_overall = name.startswith("overall_")
    if measure not in wanted and not (is_overall and measure == "rmse"):
        return None
    words = MEASURES[measure]
    if is_overall:
        words += f", {MEASURES['overall']}"
    words += _ENDINGS.get(ending, "")
    return f"{words}, {bootstrap.LEVEL:.0%} interval" if name.endswith("_interval") else words


def _main(means: Mapping[str, np.ndarray]) -> Arrays:
    """Returns the main measures, from their terms."""
    held = {name: means[term] for name, term in _MAIN.items() if term in means}
    return {name: values**0.5 if name in _ROOTS else values for name, values in held.items()}


def _compared(main: Arrays, models: int, wanted: Collection[str]) -> Arrays:
    """Returns the main measures with their ratios, gains and differences. The last axes are `(forecast, region)`."""
    found = main | {"spread_skill": main["spread"] / main["rmse"]}
    found = {name: values for name, values in found.items() if name in wanted or name == "rmse"}
    for name in {"rmse", "crps"} & found.keys():
        found[f"{name}_gain"] = 1 - main[name][..., :1, :] / main[name]
    for name in (main.keys() - {"spread"}) & found.keys() if models > 1 else ():
        found[f"{name}_difference"] = main[name][..., :, None, :] - main[name][..., None, :models, :]
    return found


def _on_axes(arrays: Arrays, leading: tuple[str, ...], prefix: str = "", are_intervals: bool = False) -> Variables:
    """Names the axes of what `_compared` gives."""
    variables = {}
    for name, values in arrays.items():
        axes = (*leading, "forecast", *["versus"] * name.endswith("_difference"), "region")
        if are_intervals:
            variables[f"{prefix}{name}_interval"] = (*axes, "bound"), values
        else:
            variables[prefix + name] = axes, values
    return variables


def _of_each_start(pool: Pool) -> Variables:
    terms = {term: pool.pooled_of_each_start(term) for term in (*_MAIN.values(), "bias") if pool.has(term)}
    measures = _main(terms) | {"bias": terms["bias"]}
    return {f"{name}_by_start": (("init_time", *BY_FORECAST), values) for name, values in measures.items()}


def _scales(means: Arrays) -> np.ndarray | None:
    """Returns what each field is divided by in a mean over fields, as `(field, region)`.

    A field with no anomalies has NaN, and is left out. The result is None unless several fields remain.
    """
    scales = _mean(means["truth_square_anomaly"], 1)[:, 0] ** 0.5
    scales[scales == 0] = np.nan
    return scales if np.isfinite(scales).sum(0).max() > 1 else None


def _share_of_overall(main: Arrays, scales: np.ndarray, field: int) -> Arrays:
    """Returns what one field's measures add to their normalised mean over fields."""
    counts = np.isfinite(scales)
    normalised = {name: values if name == "acc" else values / scales[field] for name, values in main.items()}
    return {name: np.where(counts[field], values, 0) / counts.sum(0) for name, values in normalised.items()}


def _add_to(totals: Arrays, parts: Arrays) -> None:
    for name, values in parts.items():
        totals[name] = totals.get(name, 0) + values


def _overall(means: Arrays, scales: np.ndarray, models: int, wanted: Collection[str]) -> Variables:
    main = _main(means)
    totals: Arrays = {}
    for field in range(len(scales)):
        _add_to(totals, _share_of_overall({name: values[field] for name, values in main.items()}, scales, field))
    variables = _on_axes(_compared(totals, models, wanted), ("lead",), "overall_")
    if "coverage" in means:
        counts = np.isfinite(scales)[:, None, None, :, None]
        pooled = {name: _mean(np.where(counts, means[name], np.nan), 0)[0] for name in ("rank_histogram", "coverage")}
        pooled |= _reliability(pooled)
        variables |= {f"overall_{name}": (AXES[name][1:], values) for name, values in pooled.items()}
    return variables


def _reliability(means: Arrays) -> Arrays:
    """Returns how far a pooled rank histogram is from flat, and pooled coverages from their nominal values."""
    histogram = means["rank_histogram"]
    departures = histogram - _mean(histogram, -1)  # A smaller ensemble's histogram ends in NaN.
    return {
        "rank_deviation": np.nansum(departures**2, -1) ** 0.5 + 0 * histogram[..., 0],
        "calibration_error": abs(means["coverage"] - COVERAGES).mean(-1),
    }


def _intervals(pool: Pool, block: int, scales: np.ndarray | None, wanted: Collection[str]) -> Variables:
    """Returns the percentiles of a bootstrap. Forecasts and fields share the draws, so differences are paired."""
    is_scored = pool.is_scored
    starts = np.flatnonzero(is_scored.any((1, 2)))
    if len(starts) < bootstrap.FEWEST:
        return {}
    terms = {term: pool.pooled_of_each_start(term) for term in _MAIN.values() if pool.has(term)}
    drawn = bootstrap.times_drawn(len(starts), block)
    has_enough = is_scored.sum(0) >= bootstrap.FEWEST

    def intervals(main: Arrays) -> Arrays:
        return {name: bootstrap.central_interval(own) for name, own in _compared(main, pool.models, wanted).items()}

    by_field: dict[str, list[np.ndarray]] = defaultdict(list)
    totals: Arrays = {}
    for field, enough in enumerate(has_enough):
        values = {term: np.where(enough[:, None, None], own[starts, field], np.nan) for term, own in terms.items()}
        main = _main({term: bootstrap.means_of_draws(drawn, own) for term, own in values.items()})
        for name, interval in intervals(main).items():
            by_field[name].append(interval)
        if scales is not None:
            _add_to(totals, _share_of_overall(main, scales, field))
    stacked = {name: np.stack(parts) for name, parts in by_field.items()}
    variables = _on_axes(stacked, BY_FORECAST[:2], are_intervals=True)
    return variables | _on_axes(intervals(totals) if totals else {}, ("lead",), "overall_", are_intervals=True)


def _mean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Returns the mean of the finite values, and keeps the axis."""
    return np.nansum(values, axis, float, keepdims=True) / np.isfinite(values).sum(axis, keepdims=True)


def _correlation(error: np.ndarray, observed: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Returns the correlation of forecasts with the truth, from their errors and the truth's anomalies."""
    truth = observed.astype(float) + 0 * error  # NaN wherever the forecast is.
    forecast = truth + error
    x = forecast - _mean(forecast, axis)
    y = truth - _mean(truth, axis)
    r = _mean(x * y, axis) / (_mean(x * x, axis) * _mean(y * y, axis)) ** 0.5
    varies = _mean(x * x, axis) > 1e-8 * _mean(y * y, axis)  # The climatology's anomaly is only rounding.
    return np.where((np.isfinite(x).sum(axis) >= 3) & varies.squeeze(axis), r.squeeze(axis), np.nan)


def _of_indices(pool: Pool, means: Arrays) -> Variables:
    """Returns the measures that a single value cannot give, from all starts together."""
    variables: Variables = {}
    if "coverage" in means:
        variables |= {name: (AXES[name], values) for name, values in _reliability(means).items()}
    if pool.has("truth_anomaly"):
        observed = pool.pooled_of_each_start("truth_anomaly")[..., None, :]
        variables["correlation"] = BY_FORECAST, _correlation(pool.pooled_of_each_start("bias"), observed, 0)
    return variables


def _plumes(pool: Pool) -> dict[str, tuple]:
    truth = pool.of_each_start("truth")[..., 0]
    normal = truth - pool.of_each_start("truth_anomaly")[..., 0]
    axes = ("init_time", "field", "lead")
    middle = {"long_name": "days from the start to the record's middle"}
    return {
        "member_values": (("init_time", *AXES["members"]), pool.of_each_start("members"), {"long_name": "each member"}),
        "truth_values": (axes, truth, {"long_name": "the truth"}),
        "climatology_values": (axes, normal, {"long_name": "the climatology's mean"}),
        "middle_days": (("init_time", "lead"), pool.of_each_start("middle_days"), middle),
    }


def _nino_skill(pool: Pool, means: Arrays) -> dict[str, tuple]:
    error = pool.pooled_of_each_start("nino_error").astype(float)
    observed = pool.pooled_of_each_start("nino_observed")[..., None]
    by_lead = ("lead", "forecast")
    variables = {
        "crps": (by_lead, means["nino34_crps"]),
        "rmse": (by_lead, _mean(error**2, 0)[0] ** 0.5),
        "correlation": (by_lead, _correlation(error, observed, 0)),
        "correlation_over_all_leads": (("forecast",), _correlation(error, observed, (0, 1))),
    }
    return {
        f"nino34_{name}": (*variable, {"long_name": f"{MEASURES['nino34']}: {name.replace('_', ' ')}"})
        for name, variable in variables.items()
    }


def _maps(pool: Pool, means: Arrays) -> dict[str, tuple]:
    if "mapped" not in means:
        return {}
    rmse = means["square_error_map"] ** 0.5
    spread = means["variance_map"] ** 0.5
    over_starts = {"rmse": rmse, "bias": means["bias_map"], "spread": spread}
    over_starts["spread_skill"] = np.where(rmse > 0, spread / rmse, np.nan)
    variables: dict[str, tuple] = {
        f"{name}_map": (AXES["bias_map"], values.astype(np.float32), {"long_name": f"{MEASURES[name]}, in each cell"})
        for name, values in over_starts.items()
    }
    for name, values in pool.examples.items():
        variables[name] = AXES[name], values, {"long_name": f"{name.removesuffix('_map')}, from the start `map_start`"}
    return variables
