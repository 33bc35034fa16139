"""The page of a score."""

from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, ScalarFormatter

from esmdriver.analysis import tables
from esmdriver.analysis.report import charts
from esmdriver.analysis.report.charts import Coordinate
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, INK, Scale

_LINES = {  # Each forecast's colour and style.
    "model": (ACCENT, "-"),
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


def page(scores: xr.Dataset) -> Page:
    """Returns the table of a score, and the skill of a few fields by lead and by depth."""
    sections = {field: list(_of_field(scores.sel(field=field))) for field in tables.some_fields(scores)}
    first_region = scores.isel(region=0, missing_dims="ignore")
    if "rmse" in scores:
        for quantity in dict.fromkeys(scores.quantity.values[np.isfinite(scores.depth.values)]):
            levels = first_region.isel(field=scores.quantity.values == quantity)
            sections[f"{quantity} by depth"] = [_by_depth(levels)]
    if picture := _by_lead(first_region, _ACROSS_FIELDS, "Indices and balances"):
        sections["Across fields"] = [picture]
    starts = "starts" if scores.runs > 1 else "start"
    return Page(
        name=f"Skill of {scores.title}",
        subtitle=f"{scores.runs} {starts} of {scores.members} members, stream {scores.stream}",
        notes=[scores.comment, f"The truth is {scores.truth}. {tables.of_climatology(scores)}"],
        table=tables.of_score(scores),
        sections={heading: pictures for heading, pictures in sections.items() if pictures},
    )


def _of_field(scores: xr.Dataset) -> Iterator[Picture]:
    units = scores.field_units.item()
    in_units = "" if units == "1" else f" ({units})"
    titles = {
        "rmse": f"RMSE{in_units}",
        "crps": f"fair CRPS{in_units}",
        "acc": "anomaly correlation",
        "spread_skill": "spread / skill",
    }
    by_title = {"Skill by lead": scores}
    if "region" in scores.dims:
        by_title = {f"Skill by lead: {region}": scores.sel(region=region) for region in scores.region.values}
    pictures = [_by_lead(of_region, titles, title) for title, of_region in by_title.items()]
    pictures.append(_ranks_and_spectrum(scores.isel(region=0, missing_dims="ignore")))
    yield from filter(None, pictures)


def _by_lead(scores: xr.Dataset, titles: Mapping[str, str], title: str) -> Picture | None:
    """Returns a panel for each measure in `titles` that the score has, or None if it has none."""
    measures = [name for name in titles if name in scores and scores[name].notnull().any()]
    if not measures:
        return None
    figure, panels = charts.row(len(measures))
    for axes, name in zip(panels, measures):
        _draw_measure(axes, scores, name)
        axes.set(xlabel="lead (days)", title=titles[name], ylim=(None if name in _CAN_BE_NEGATIVE else 0, None))
        axes.grid(True)
    charts.legend(figure, panels)
    caption = ""
    if any(f"{name}_interval" in scores for name in measures):
        caption = "Shading is the 95% interval from a bootstrap over blocks of starts."
    return Picture.of(title, caption, figure)


def _draw_measure(axes: Axes, scores: xr.Dataset, name: str) -> None:
    days = scores.lead_days.values
    marker = "o" if len(days) < 4 else None
    for forecast, (colour, style) in _LINES.items():
        values = scores[name].sel(forecast=forecast)
        if values.notnull().any():
            axes.plot(days, values, style, color=colour, label=forecast.replace("_", " "), marker=marker)
    if f"{name}_interval" in scores:
        low, high = scores[f"{name}_interval"].sel(forecast="model").values.T
        axes.fill_between(days, low, high, color=ACCENT, alpha=0.2, lw=0)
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
