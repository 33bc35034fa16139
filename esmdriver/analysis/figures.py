"""Maps and series, as PNG."""

import io
from collections.abc import Sequence
from functools import cache

import cmocean
import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure

LAND, INK = "#c9c4b8", "#17537d"
COLOURS = {
    "sst": "thermal",
    "thetao": "thermal",
    "t2m": "thermal",
    "sic": "ice",
    "sit": "ice",
    "so": "haline",
    "ws10": "speed",
}
SIGNED = ("uo", "vo", "u10", "v10", "ssh", "hfds", "hfcorr")


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def shown(values: np.ndarray, units: str, spread: bool = False) -> tuple[np.ndarray, str]:
    """Values in the units that people read."""
    if units == "K" and not spread:
        return values - 273.15, "°C"
    return (values / 1e12, "million km²") if units == "m2" else (values, "" if units == "1" else units)


@cache
def _view(pole: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The longitude and latitude of each pixel, and which are on the globe: Equal Earth, or down onto a pole."""
    if pole:
        x, y = np.meshgrid(*[np.linspace(-1, 1, 360)] * 2)
        return np.degrees(np.arctan2(x, -pole * y)) % 360, pole * (90 - 42 * np.hypot(x, y)), np.hypot(x, y) <= 1
    theta = np.linspace(-np.pi / 3, np.pi / 3, 2001)
    height = np.polynomial.Polynomial([0, 1.340264, 0, -0.081106, 0, 0, 0, 0.000893, 0, 0.003796])
    x, y = np.meshgrid(np.linspace(-2.7066, 2.7066, 720), np.linspace(-1.3173, 1.3173, 350))
    angle = np.interp(y, height(theta), theta)
    lon = np.degrees(np.sqrt(3) / 2 * x * height.deriv()(angle) / np.cos(angle))
    return (lon + 200) % 360, np.degrees(np.arcsin((2 / np.sqrt(3) * np.sin(angle)).clip(-1, 1))), abs(lon) <= 180


def _raster(field: xr.DataArray, pole: int) -> tuple[np.ndarray, np.ndarray]:
    lon, lat, inside = _view(pole)
    if "cell" in field.dims:
        import healpy

        return field.values[healpy.ang2pix(healpy.npix2nside(field.size), lon, lat, nest=True, lonlat=True)], inside
    rows, columns = (
        np.searchsorted((c[1:] + c[:-1]) / 2, at) for c, at in ((field.lat.values, lat), (field.lon.values, lon))
    )
    return field.values[rows, columns], inside


def _draw(
    axes: Axes, field: xr.DataArray, pole: int, colours: Colormap, limits: Sequence[float]
) -> matplotlib.image.AxesImage:
    values, inside = _raster(field, pole)
    axes.imshow(np.where(inside, 0, np.nan), cmap=matplotlib.colors.ListedColormap([LAND]), origin="lower")
    axes.set_axis_off()
    return axes.imshow(
        np.where(inside, values, np.nan),
        cmap=colours,
        vmin=limits[0],
        vmax=limits[1],
        origin="lower",
        interpolation="nearest",
    )


def maps(name: str, units: str, mean: xr.DataArray, spread: xr.DataArray | None) -> Figure:
    """The ensemble's mean and spread side by side. Ice is seen from above each pole."""
    poles = (1, -1) if name in ("sic", "sit") else (0,)
    panels = [
        ("ensemble mean", mean, False),
        *([] if spread is None else [("ensemble spread (standard deviation)", spread, True)]),
    ]
    figure = Figure((5.6 * len(panels), 3.7), layout="constrained")
    for part, (title, field, is_spread) in zip(figure.subfigures(1, len(panels), squeeze=False)[0], panels):
        values, label = shown(field.values, units, is_spread)
        finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        low, high = (0, finite.max()) if poles != (0,) else np.percentile(finite, (0 if is_spread else 0.5, 99.5))
        signed = name in SIGNED and not is_spread
        limits = (-max(-low, high), max(-low, high)) if signed else (0 if is_spread else low, high)
        colours = cmocean.cm.cmap_d["amp" if is_spread else "balance" if signed else COLOURS.get(name, "deep")]
        row = part.subplots(1, len(poles), squeeze=False)[0]
        for axes, pole in zip(row, poles):
            image = _draw(axes, field.copy(data=values), pole, colours, limits)
            axes.set_title({1: "Arctic", -1: "Antarctic", 0: ""}[pole], fontsize=9)
        part.colorbar(image, ax=list(row), location="bottom", shrink=0.6, aspect=30, label=label)
        part.suptitle(title, fontsize=11)
    return figure


def plume(years: np.ndarray, members: np.ndarray, units: str, per_year: int) -> Figure:
    """`members` is `(time, member)`. The second panel takes away the mean year, or else the ensemble mean."""
    values, label = shown(members, units)
    if per_year and len(values) >= 2 * per_year:
        cycle = np.array([values[k::per_year].mean() for k in range(per_year)])
        departure, title = values - np.resize(cycle, len(values))[:, None], "departure from the run's mean year"
    else:
        departure, title = values - values.mean(1, keepdims=True), "departure from the ensemble mean"
    figure = Figure((11.2, 3.1), layout="constrained")
    for axes, series, heading in zip(figure.subplots(1, 2), (values, departure), ("value", title)):
        marker = "o" if len(years) < 3 else None
        axes.fill_between(
            years, *np.percentile(series, (10, 90), axis=1), color=INK, alpha=0.25, lw=0, label="10 to 90%"
        )
        axes.plot(years, series[:, :50], color=INK, lw=0.4, alpha=0.25, marker=marker)
        axes.plot(years, series.mean(1), color="#c2401b", lw=1.4, label="ensemble mean", marker=marker)
        axes.set(xlabel="year", ylabel=label, title=heading)
        axes.title.set_fontsize(11)
        axes.ticklabel_format(useOffset=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False, fontsize=9)
    return figure
