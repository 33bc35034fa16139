"""The page of a score."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, ScalarFormatter

from esmdriver.analysis import score_table
from esmdriver.analysis.report import charts, of_sweep, score_maps, score_series
from esmdriver.analysis.report.charts import Coordinate
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, INK, Scale
from esmdriver.analysis.report.score_series import Model
from esmdriver.rundir.joining import AXES, each_point, in_words

MOST_PANELS = 4
LARGEST_RATIO = 4  # Of spread to skill, that is shown. With few starts the error may be nearly zero by chance.

_LINES = {  # Each baseline's colour and style.
    "persistence": ("#888888", ":"),
    "damped_persistence": ("#555555", "--"),
    "climatology": ("black", "-."),
}
_ACROSS_FIELDS = {
    "nino34_rmse": "Niño 3.4 RMSE (K)",
    "nino34_crps": "Niño 3.4 CRPS (K)",
    "nino34_correlation": "Niño 3.4 correlation",
    "geostrophy_error": "currents against the slope: error",
}
_LIKENESS = {"pearson": "correlation of the fields", "ssim": "structural similarity"}
_DIAGNOSTICS = {
    "tendency_error": "tendency error",
    "variability_error": "variability error",
}
_CAN_BE_NEGATIVE = ("acc", "correlation", "nino34_correlation", "bias", "pearson", "ssim")


def page(scores: xr.Dataset) -> Page:
    """Returns the table of a score, and pictures of a few fields: their skill, their reliability and their maps."""
    attrs = scores.attrs
    sections: dict[str, list[Picture | None]] = {}
    subjects = _subjects(scores)
    for field, (baselines, models) in subjects.items():
        sections[field] = list(_of_field(baselines, models))

    models = _models(scores)
    for field in scores.map_field.values.tolist() if "map_field" in scores.dims else []:
        sections[field].extend(score_maps.pictures(models, field, attrs.get("map_start", "")))
    in_first_region = [model.where(region=0) for model in models]
    if "rmse" in scores:
        for quantity in dict.fromkeys(scores.quantity.values[np.isfinite(scores.depth.values)]):
            levels = [model.where(field=scores.quantity.values == quantity) for model in in_first_region]
            sections[f"{quantity} by depth"] = [_by_depth(levels[:MOST_PANELS])]
    _, first_point = next(each_point(scores.isel(region=0, missing_dims="ignore")))
    sections["Across fields"] = [_by_lead(first_point, in_first_region, _ACROSS_FIELDS, "Indices and balances")]

    starts = "1 start" if attrs.get("runs") == 1 else f"{attrs.get('runs', 'several')} starts"
    members = " or ".join(map(str, np.unique(attrs.get("members", "several"))))
    return Page(
        name=f"Skill of {scores.title}",
        subtitle=f"{starts} of {members} members, stream {attrs.get('stream', '')}",
        notes=[scores.comment, " ".join(score_table.notes(scores))],
        table=score_table.table(scores),
        sections={heading: drawn for heading, pictures in sections.items() if (drawn := list(filter(None, pictures)))},
    )


def _models(scores: xr.Dataset) -> list[Model]:
    """Returns the models of a score, or the points of a sweep."""
    if AXES in scores.attrs:
        points = [(point, part) for point, part in each_point(scores) if part.starts.notnull().any()]
        styles = of_sweep.line_styles([point for point, _ in points])
        return [
            Model(in_words(point), part.sel(forecast="model"), style) for (point, part), style in zip(points, styles)
        ]
    names = score_table.models_in(scores)
    colours = [ACCENT] if len(names) == 1 else of_sweep.colours(len(names), are_ordered=False)
    labels = [f" {name}" if name.startswith("_") else name for name in names]  # A legend would leave such a name out.
    styles = [{"color": colour, "label": label} for colour, label in zip(colours, labels)]
    return [Model(name, scores.sel(forecast=name), style) for name, style in zip(names, styles)]


def _subjects(scores: xr.Dataset) -> dict[str, tuple[xr.Dataset, list[Model]]]:
    """Returns the scores with the baselines, and the models, for all fields together and for some single ones."""
    found = {}
    for field, part in score_table.main_parts(scores):
        has_begun = (own for _, own in each_point(part) if own.starts.notnull().any())
        found[field] = next(has_begun), _models(part)
    return found


def _of_field(scores: xr.Dataset, models: Sequence[Model]) -> Iterator[Picture | None]:
    scale = Scale({"units": scores.field_units.item()}, "spread")
    units = scale.label if scale.symbol.startswith("1e") else scale.symbol
    in_units = f" ({units})" if units else ""
    errors = {"rmse": f"RMSE{in_units}", "crps": f"fair CRPS{in_units}"}
    titles = errors | {"acc": "anomaly correlation", "correlation": "correlation", "spread_skill": "spread / skill"}
    for place, (region, of_region) in enumerate(score_table.each_region(scores)):
        ending = f": {region}" if region else ""
        own = [model.where(region=place) for model in models]
        yield _by_lead(of_region, own, titles, f"Skill by lead{ending}")
        if "versus" in scores.dims:
            yield _differences(own, errors | {"acc": "anomaly correlation"}, f"Differences{ending}")

    scores = scores.isel(region=0, missing_dims="ignore")
    models = [model.where(region=0) for model in models]
    scored = np.flatnonzero(scores.starts.values > 0)
    if not len(scored):
        return
    leads = scored[np.unique([0, len(scored) // 2, len(scored) - 1])].tolist()
    yield from score_series.plumes(models)
    yield score_series.by_start(models, leads, in_units)
    yield _reliability(models, leads)
    yield _by_lead(
        scores, models, {"bias": f"bias{in_units}", "mae": f"MAE{in_units}"} | _LIKENESS, "Bias and likeness"
    )
    yield _by_lead(scores, models, _DIAGNOSTICS, "Physical diagnostics")
    yield _spectra([model.where(lead=leads[-1]) for model in models[:MOST_PANELS]])


def _by_lead(scores: xr.Dataset, models: Sequence[Model], titles: Mapping[str, str], title: str) -> Picture | None:
    """Returns a panel for each measure in `titles` that the models have, beside the baselines in `scores`."""
    measures = [name for name in titles if any(model.has(name) for model in models)]
    if not measures:
        return None
    figure, panels = charts.row(len(measures))
    for axes, name in zip(panels, measures):
        for model in models:
            _draw_line(axes, model.scores, name, model.style)
            if name == "rmse" and model.has("member_rmse"):
                _draw_line(axes, model.scores, "member_rmse", model.style | {"lw": 0.7, "label": None})
        for forecast, (colour, style) in _LINES.items():
            if "forecast" in scores[name].dims and forecast in scores.forecast.values:
                line = {"color": colour, "ls": style, "label": forecast.replace("_", " "), "zorder": 2}
                _draw_line(axes, scores[[name]].sel(forecast=forecast), name, line)
        axes.set(xlabel="lead (days)", title=titles[name], ylim=(None if name in _CAN_BE_NEGATIVE else 0, None))
        if name == "spread_skill":
            axes.axhline(1, color="black", lw=0.8)
            axes.set_ylim(0, np.clip(axes.get_ylim()[1], 1.05, LARGEST_RATIO))
    charts.legend(figure, panels)
    sentences = []
    if "rmse" in measures and any(model.has("member_rmse") for model in models):
        sentences.append("A thin line is the RMSE of single members.")
    if any(f"{name}_interval" in scores for name in measures):
        sentences.append("Shading is the 95% interval from a bootstrap over blocks of starts.")
    return Picture.of(title, " ".join(sentences), figure)


def _draw_line(axes: Axes, scores: xr.Dataset, name: str, style: dict) -> None:
    """Draws a measure by lead, and shades its interval if it has one."""
    if scores[name].isnull().all():
        return
    days = scores.lead_days.values
    line: dict = {"zorder": 3, "marker": "o" if len(days) < 4 else None}
    axes.plot(days, scores[name], **line | style)
    if f"{name}_interval" in scores:
        low, high = scores[f"{name}_interval"].values.T
        axes.fill_between(days, low, high, color=style["color"], alpha=0.2, lw=0)
    axes.grid(True)


def _differences(models: Sequence[Model], titles: Mapping[str, str], title: str) -> Picture | None:
    first, *others = models
    measures = [name for name in titles if first.has(f"{name}_difference")]
    if not measures:
        return None
    figure, panels = charts.row(len(measures))
    for axes, name in zip(panels, measures):
        for model in others:
            _draw_line(axes, model.scores.isel(versus=0), f"{name}_difference", model.style)
        axes.axhline(0, color="black", lw=0.8)
        axes.set(xlabel="lead (days)", title=titles[name])
    charts.legend(figure, panels)
    caption = f"Each model minus {first.name}, on the same starts."
    if f"{measures[0]}_difference_interval" in first.scores:
        caption += " Shading is the 95% interval of the paired difference."
    return Picture.of(title, caption, figure)


def _reliability(models: Sequence[Model], leads: Sequence[int]) -> Picture | None:
    """Returns the rank histograms at some leads, and the coverage of central intervals at the last."""
    ranked = [model for model in models if model.has("rank_histogram")]
    covering = [model.where(lead=leads[-1]) for model in models if model.has("coverage")]
    if not ranked and not covering:
        return None
    figure, panels = charts.row(len(leads) * bool(ranked) + bool(covering))
    for axes, lead in zip(panels, leads if ranked else []):
        _draw_ranks(axes, [model.where(lead=lead) for model in ranked])
    if covering:
        _draw_coverage(panels[-1], covering)
    if len(models) > 1:
        charts.legend(figure, panels)
    caption = "A reliable ensemble has flat ranks, and coverage near the diagonal. A U shape means too little spread."
    if len(ranked) == 1 < len(models):
        caption += f" Only {ranked[0].name} has members to rank."
    return Picture.of("Rank histograms and coverage", caption, figure)


def _draw_ranks(axes: Axes, models: Sequence[Model]) -> None:
    for model in models:
        shares = model.scores.rank_histogram.dropna("rank").values
        style = model.style if len(models) > 1 else {"fill": True, "color": INK, "alpha": 0.75}
        axes.stairs(shares * len(shares), np.linspace(0, 1, len(shares) + 1), **style)
    axes.axhline(1, color="black", lw=0.8)
    axes.set(xlabel="the truth's rank, low to high", title=f"ranks at {models[0].days}")


def _draw_coverage(axes: Axes, models: Sequence[Model]) -> None:
    for model in models:
        axes.plot(model.scores.nominal_coverage, model.scores.coverage, "o-", ms=3, **model.style)
    axes.plot([0, 1], [0, 1], color="black", lw=0.8)
    axes.set(xlabel="central interval", title=f"coverage at {models[0].days}", xlim=(0, 1), ylim=(0, 1))
    axes.grid(True)


def _spectra(models: Sequence[Model]) -> Picture | None:
    models = [model for model in models if model.has("spectrum")]
    if not models:
        return None
    figure, panels = charts.row(len(models))
    for axes, model in zip(panels, models):
        scores = model.scores
        for kind, colour, style in (("truth", "black", "-"), ("members", ACCENT, "-"), ("mean", ACCENT, "--")):
            power = scores.spectrum.sel(of=kind).values[1:] + 1e-30  # A logarithmic axis cannot show 0.
            axes.loglog(scores.wavenumber.values[1:], power, style, color=colour, label=kind)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_major_formatter("{x:.0e}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_formatter(NullFormatter())
        axes.set(xlabel="zonal wavenumber", title=model.name)
        axes.sharey(panels[0])
    panels[0].set_ylabel("power")
    charts.legend(figure, panels)
    return Picture.of("Spectra", f"The power of the anomalies at {models[0].days}.", figure)


def _by_depth(models: Sequence[Model]) -> Picture:
    figure, panels = charts.row(len(models), 3.6)
    for axes, model in zip(panels, models):
        scores = model.scores
        lead = Coordinate("lead (days)", scores.lead_days.values[scores.lead_days.notnull()])
        depth = Coordinate("depth", scores.depth.values)
        scale = Scale({"units": scores.field_units.values[0]}, "spread")
        charts.section(axes, lead, depth, scores.rmse.values[:, : len(lead.values)], scale, title=model.name)
    return Picture.of("RMSE", "", figure)
