"""The page of a score."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, ScalarFormatter

from esmdriver.analysis import tables
from esmdriver.analysis.report import charts
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, INK, Scale

LINES = {
    "model": (ACCENT, "-"),
    "persistence": ("#888888", ":"),
    "damped_persistence": ("#555555", "--"),
    "climatology": (INK, "-."),
}


def page(scores: xr.Dataset) -> Page:
    sections = {field: list(_of_field(scores.sel(field=field))) for field in tables.some_fields(scores)}
    for quantity in dict.fromkeys(scores.quantity.values[np.isfinite(scores.depth.values)]) if "rmse" in scores else ():
        sections[f"{quantity} by depth"] = [_by_depth(scores.isel(field=scores.quantity.values == quantity))]
    others = {
        "nino34_rmse": "Niño 3.4 RMSE (K)",
        "nino34_crps": "Niño 3.4 CRPS (K)",
        "nino34_correlation": "Niño 3.4 correlation",
    }
    others["geostrophy_error"] = "currents against the slope: error"
    if picture := _by_lead(scores.isel(region=0, missing_dims="ignore"), others, "Indices and balances"):
        sections["Across fields"] = [picture]
    return Page(
        f"Skill of {scores.title}",
        f"{scores.runs} {'starts' if scores.runs > 1 else 'start'} of {scores.members} members, stream {scores.stream}",
        [scores.comment, f"The truth is {scores.truth}. The climatology is made from {scores.climatology}."],
        table=tables.of_score(scores),
        sections={heading: pictures for heading, pictures in sections.items() if pictures},
    )


def _by_lead(scores: xr.Dataset, measures: dict[str, str], title: str) -> Picture | None:
    if not (
        known := {name: label for name, label in measures.items() if name in scores and scores[name].notnull().any()}
    ):
        return None
    figure, panels = charts.row(len(known))
    days, shaded = scores.lead_days.values, False
    for axes, (name, label) in zip(panels, known.items()):
        for forecast, (colour, style) in LINES.items():
            values = scores[name].sel(forecast=forecast) if "forecast" in scores[name].dims else scores[name]
            if values.notnull().any() and (forecast == "model" or "forecast" in scores[name].dims):
                axes.plot(
                    days,
                    values,
                    style,
                    color=colour,
                    label=forecast.replace("_", " "),
                    marker="o" * (len(days) < 4) or None,
                )
        if f"{name}_interval" in scores:
            axes.fill_between(
                days, *scores[f"{name}_interval"].sel(forecast="model").values.T, color=ACCENT, alpha=0.2, lw=0
            )
            shaded = True
        if name == "spread_skill":
            axes.axhline(1, color="black", lw=0.8)
        axes.set(
            xlabel="lead (days)",
            title=label,
            ylim=(None if name in ("acc", "ssim", "bias") or "corr" in name else 0, None),
        )
        axes.grid(True)
    charts.legend(figure, panels)
    return Picture.of(title, "Shading is the 95% interval from a bootstrap over blocks of starts." * shaded, figure)


def _of_field(scores: xr.Dataset) -> Iterator[Picture]:
    units = scores.field_units.item()
    units = "" if units == "1" else f" ({units})"
    measures = {
        "rmse": f"RMSE{units}",
        "crps": f"fair CRPS{units}",
        "acc": "anomaly correlation",
        "spread_skill": "spread / skill",
    }
    for region in scores.region.values if "region" in scores.dims else [None]:
        own = scores.sel(region=region) if region else scores
        if picture := _by_lead(own, measures, "Skill by lead" + f": {region}" * bool(region)):
            yield picture
    first = scores.isel(region=0, missing_dims="ignore")
    scored = np.flatnonzero(first.starts.values)
    leads = scored[np.unique([0, len(scored) // 2, len(scored) - 1])].tolist() if len(scored) else []
    ranks = leads if "rank_histogram" in first else []
    spectrum = leads[-1:] if "spectrum" in first and first.spectrum.notnull().any() else []
    if not ranks + spectrum:
        return
    figure, panels = charts.row(len(ranks + spectrum))
    for axes, lead in zip(panels, ranks):
        shares = first.rank_histogram.values[lead]
        axes.stairs(shares * len(shares), np.arange(len(shares) + 1) - 0.5, fill=True, color=INK, alpha=0.75)
        axes.axhline(1, color="black", lw=0.8)
        axes.set(xlabel="the truth's rank", title=f"ranks at {first.lead_days.values[lead]:.4g} days")
    for lead in spectrum:
        _spectrum(panels[-1], first.isel(lead=lead))
    caption = "A reliable ensemble's ranks are flat, at 1. A U shape means too little spread." * bool(ranks)
    yield Picture.of("Rank histograms and spectra", caption, figure)


def _spectrum(axes: Axes, scores: xr.Dataset) -> None:
    for kind, colour, style in (("truth", "black", "-"), ("members", ACCENT, "-"), ("mean", ACCENT, "--")):
        axes.loglog(
            scores.wavenumber.values[1:],
            scores.spectrum.sel(of=kind).values[1:] + 1e-30,
            style,
            color=colour,
            label=kind,
        )
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_major_formatter("{x:.0e}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="zonal wavenumber", title=f"power at {float(scores.lead_days):.4g} days")
    axes.legend(fontsize=9)


def _by_depth(scores: xr.Dataset) -> Picture:
    own = scores.isel(region=0, missing_dims="ignore")
    figure, (axes,) = charts.row(1, 3.6)
    scale = Scale({"units": own.field_units.values[0]}, "spread")
    rmse = own.rmse.sel(forecast="model").values
    charts.section(axes, ("lead (days)", own.lead_days.values), ("depth", own.depth.values), rmse, scale, None, "RMSE")
    return Picture.of("The model's error", "", figure)
