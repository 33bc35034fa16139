"""The page of a score."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, ScalarFormatter

from esmdriver.analysis import tables
from esmdriver.analysis.report import charts, of_sweep
from esmdriver.analysis.report.charts import Coordinate
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, INK, Scale
from esmdriver.rundir.joining import AXES, each_point

_LINES = {  # Each baseline's colour and style.
    "persistence": ("#888888", ":"),
    "damped_persistence": ("#555555", "--"),
    "climatology": (INK, "-."),
}
_ACROSS_FIELDS = {
    "nino34_rmse": "Niño 3.4 RMSE (K)",
    "nino34_crps": "Niño 3.4 CRPS (K)",
    "nino34_correlation": "Niño 3.4 correlation",
    "geostrophy_error": "currents against the slope: error",
}
_CAN_BE_NEGATIVE = ("acc", "nino34_correlation")

Models = Sequence[tuple[xr.Dataset, dict]]  # Scores whose model is drawn, each with the style of its line.


def page(scores: xr.Dataset) -> Page:
    """Returns the table of a score, and the skill of a few fields by lead and by depth."""
    attrs = scores.attrs
    sections = _of_points(list(each_point(scores))) if AXES in attrs else _of_experiment(scores)
    starts = "1 start" if attrs.get("runs") == 1 else f"{attrs.get('runs', 'several')} starts"
    return Page(
        name=f"Skill of {scores.title}",
        subtitle=f"{starts} of {attrs.get('members', 'several')} members, stream {attrs.get('stream', '')}",
        notes=[scores.comment, f"The truth is {scores.truth}. {tables.of_climatology(scores)}"],
        table=tables.of_score(scores),
        sections={heading: pictures for heading, pictures in sections.items() if pictures},
    )


def _of_points(points: Sequence[tuple[dict[str, str], xr.Dataset]]) -> dict[str, list[Picture]]:
    """Returns each field's skill by lead, with a line for each of a sweep's points, beside the first's baselines."""
    _, first = points[0]
    styles = of_sweep.line_styles([point for point, _ in points])
    sections: dict[str, list[Picture]] = {}
    for field in tables.some_fields(first):
        for region in first.region.values.tolist() if "region" in first.dims else [None]:
            place = {"field": field} | ({"region": region} if region else {})
            models = [(part.sel(place), style) for (_, part), style in zip(points, styles)]
            title = f"Skill by lead: {region}" if region else "Skill by lead"
            if picture := _by_lead(first.sel(place), _titles(first.sel(place)), title, models):
                sections.setdefault(field, []).append(picture)
    return sections


def _of_experiment(scores: xr.Dataset) -> dict[str, list[Picture]]:
    sections = {field: list(_of_field(scores.sel(field=field))) for field in tables.some_fields(scores)}
    first_region = scores.isel(region=0, missing_dims="ignore")
    if "rmse" in scores:
        for quantity in dict.fromkeys(scores.quantity.values[np.isfinite(scores.depth.values)]):
            levels = first_region.isel(field=scores.quantity.values == quantity)
            sections[f"{quantity} by depth"] = [_by_depth(levels)]
    if picture := _by_lead(first_region, _ACROSS_FIELDS, "Indices and balances"):
        sections["Across fields"] = [picture]
    return sections


def _titles(scores: xr.Dataset) -> dict[str, str]:
    units = scores.field_units.item()
    in_units = "" if units == "1" else f" ({units})"
    return {
        "rmse": f"RMSE{in_units}",
        "crps": f"fair CRPS{in_units}",
        "acc": "anomaly correlation",
        "spread_skill": "spread / skill",
    }


def _of_field(scores: xr.Dataset) -> Iterator[Picture]:
    titles = _titles(scores)
    by_title = {"Skill by lead": scores}
    if "region" in scores.dims:
        by_title = {f"Skill by lead: {region}": scores.sel(region=region) for region in scores.region.values}
    pictures = [_by_lead(of_region, titles, title) for title, of_region in by_title.items()]
    pictures.append(_ranks_and_spectrum(scores.isel(region=0, missing_dims="ignore")))
    yield from filter(None, pictures)


def _by_lead(scores: xr.Dataset, titles: Mapping[str, str], title: str, models: Models = ()) -> Picture | None:
    """Returns a panel for each measure in `titles` that the score has, or None if it has none."""
    measures = [name for name in titles if name in scores and scores[name].notnull().any()]
    if not measures:
        return None
    figure, panels = charts.row(len(measures))
    for axes, name in zip(panels, measures):
        _draw_measure(axes, scores, name, models or [(scores, {"color": ACCENT, "label": "model"})])
        axes.set(xlabel="lead (days)", title=titles[name], ylim=(None if name in _CAN_BE_NEGATIVE else 0, None))
        axes.grid(True)
    charts.legend(figure, panels)
    caption = ""
    if any(f"{name}_interval" in scores for name in measures):
        caption = "Shading is the 95% interval from a bootstrap over blocks of starts."
    return Picture.of(title, caption, figure)


def _draw_measure(axes: Axes, scores: xr.Dataset, name: str, models: Models) -> None:
    days = scores.lead_days.values
    marker = "o" if len(days) < 4 else None
    for own, line in models:
        axes.plot(own.lead_days.values, own[name].sel(forecast="model"), marker=marker, zorder=3, **line)
        if f"{name}_interval" in own:
            low, high = own[f"{name}_interval"].sel(forecast="model").values.T
            axes.fill_between(own.lead_days.values, low, high, color=line["color"], alpha=0.2, lw=0)
    for forecast, (colour, style) in _LINES.items():
        values = scores[name].sel(forecast=forecast)
        if values.notnull().any():
            axes.plot(days, values, style, color=colour, label=forecast.replace("_", " "), marker=marker)
    if name == "spread_skill":
        axes.axhline(1, color="black", lw=0.8)


def _ranks_and_spectrum(scores: xr.Dataset) -> Picture | None:
    """Returns the rank histograms at the first, middle and last lead, and the spectrum at the last."""
    scored = np.flatnonzero(scores.starts.values)
    if not len(scored):
        return None
    leads = scored[np.unique([0, len(scored) // 2, len(scored) - 1])].tolist()
    ranked_leads = leads if "rank_histogram" in scores else []
    has_spectrum = "spectrum" in scores and bool(scores.spectrum.notnull().any())
    if not ranked_leads and not has_spectrum:
        return None
    figure, panels = charts.row(len(ranked_leads) + int(has_spectrum))
    for axes, lead in zip(panels, ranked_leads):
        _draw_ranks(axes, scores.isel(lead=lead))
    if has_spectrum:
        _draw_spectrum(panels[-1], scores.isel(lead=leads[-1]))
    caption = "A reliable ensemble's ranks are flat, at 1. A U shape means too little spread." if ranked_leads else ""
    return Picture.of("Rank histograms and spectra", caption, figure)


def _draw_ranks(axes: Axes, scores: xr.Dataset) -> None:
    shares = scores.rank_histogram.values
    axes.stairs(shares * len(shares), np.arange(len(shares) + 1) - 0.5, fill=True, color=INK, alpha=0.75)
    axes.axhline(1, color="black", lw=0.8)
    axes.set(xlabel="the truth's rank", title=f"ranks at {float(scores.lead_days):.4g} days")


def _draw_spectrum(axes: Axes, scores: xr.Dataset) -> None:
    wavenumbers = scores.wavenumber.values[1:]
    for kind, colour, style in (("truth", "black", "-"), ("members", ACCENT, "-"), ("mean", ACCENT, "--")):
        power = scores.spectrum.sel(of=kind).values[1:] + 1e-30  # A logarithmic axis cannot show 0.
        axes.loglog(wavenumbers, power, style, color=colour, label=kind)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_major_formatter("{x:.0e}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="zonal wavenumber", title=f"power at {float(scores.lead_days):.4g} days")
    axes.legend(fontsize=9)


def _by_depth(scores: xr.Dataset) -> Picture:
    figure, (axes,) = charts.row(1, 3.6)
    lead = Coordinate("lead (days)", scores.lead_days.values)
    depth = Coordinate("depth", scores.depth.values)
    scale = Scale({"units": scores.field_units.values[0]}, "spread")
    charts.section(axes, lead, depth, scores.rmse.sel(forecast="model").values, scale, title="RMSE")
    return Picture.of("The model's error", "", figure)
