"""Maps with coastlines: the globe in Equal Earth, a pole from above, or a region. Each pixel looks up its cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import resources

import contourpy
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import map_coordinates

from esmdriver.analysis.report.scales import Scale
from esmdriver.grids.shapes import Axis, Grid, Healpix, LatLon

LAND, NO_DATA, COAST = (205, 200, 188, 255), (236, 236, 234, 255), "#3d3a33"

Box = tuple[float, float, float, float]  # South, north, west and east.
Where = int | Box  # A box, a pole as 1 or -1, or 0 for the globe.


@dataclass(frozen=True)
class Panel:
    title: str
    values: np.ndarray  # `(cell,)`
    scale: Scale
    doubtful: np.ndarray | None = None  # The cells to stipple.


@dataclass(frozen=True)
class _Canvas:
    lon: np.ndarray
    lat: np.ndarray
    inside: np.ndarray
    land: np.ndarray
    lines: list[np.ndarray]


@cache
def _land() -> np.ndarray:
    """The land's share of each quarter degree, from the south and from longitude 0."""
    with resources.files(__package__).joinpath("land.npz").open("rb") as file:
        share = np.load(file)["fifteenths"] / np.float32(15)
    return np.pad(share, ((0, 0), (1, 1)), "wrap")


@lru_cache(6)
def _canvas(where: Where) -> _Canvas:
    if isinstance(where, tuple):
        south, north, west, east = where
        height = 700 * (north - south) / ((east - west) * np.cos(np.radians((south + north) / 2)))
        lon, lat = np.meshgrid(np.linspace(west, east, 700), np.linspace(south, north, int(np.clip(height, 140, 700))))
        edge = np.ones(lon.shape)
    elif where:
        x, y = np.meshgrid(*[np.linspace(-1.01, 1.01, 380)] * 2)
        lon, lat, edge = np.degrees(np.arctan2(x, -where * y)), where * (90 - 42 * np.hypot(x, y)), 1 - np.hypot(x, y)
    else:
        theta = np.linspace(-np.pi / 3, np.pi / 3, 2001)
        curve = np.polynomial.Polynomial([0, 1.340264, 0, -0.081106, 0, 0, 0, 0.000893, 0, 0.003796])
        x, y = np.meshgrid(np.linspace(-2.72, 2.72, 740), np.linspace(-1.33, 1.33, 362))
        angle = np.interp(y, curve(theta), theta)
        turn = np.degrees(np.sqrt(3) / 2 * x * curve.deriv()(angle) / np.cos(angle))
        lon, lat = turn + 200, np.degrees(np.arcsin((2 / np.sqrt(3) * np.sin(angle)).clip(-1, 1)))
        edge = np.minimum(1 - abs(turn) / 180, 1 - abs(y) / 1.3173)
    land = map_coordinates(_land(), [4 * (lat + 90) - 0.5, 4 * (lon % 360) + 0.5], order=1, mode="nearest")
    coasts = contourpy.contour_generator(z=np.ma.array(land, mask=edge < 0)).lines(0.5)
    lines = [np.asarray(line) for line in [*coasts, *contourpy.contour_generator(z=edge).lines(0)] if len(line) > 8]
    return _Canvas(lon % 360, lat, edge >= 0, land > 0.5, lines)


@lru_cache(6)
def _cells(grid: Grid, where: Where) -> np.ndarray:
    """Each pixel's cell, or -1."""
    canvas = _canvas(where)
    if isinstance(grid, Healpix):
        import hpgeom

        return hpgeom.angle_to_pixel(grid.nside, canvas.lon, canvas.lat)
    assert isinstance(grid, LatLon)

    def place(axis: Axis, at: np.ndarray) -> np.ndarray:
        k = np.searchsorted(axis.bounds[:, 1], at).clip(max=len(axis.centres) - 1)
        return np.where((axis.bounds[k, 0] <= at) & (at <= axis.bounds[k, 1]), k, -1)

    west = grid.columns.bounds[0, 0]
    rows, columns = place(grid.rows, canvas.lat), place(grid.columns, (canvas.lon - west) % 360 + west)
    return np.where(np.minimum(rows, columns) < 0, -1, rows * grid.shape[1] + columns)


def _views(grid: Grid, panel: Panel) -> list[Where]:
    """Ice is seen from above each pole that has data, and a region by itself."""
    known = np.isfinite(panel.values)
    lat, lon = grid.lat[known], np.unique(grid.lon[known])
    if not known.any():
        return [0]
    gaps, margin = np.diff(np.r_[lon, lon[0] + 360]), 3 + np.degrees(np.sqrt(np.median(grid.area)))
    poles: list[Where] = [pole for pole in (1, -1) if (pole * lat > 55).any()]
    if gaps.max() > max(120, 3 * margin):
        west = lon[(gaps.argmax() + 1) % len(lon)]
        return [
            (max(lat.min() - margin, -90), min(lat.max() + margin, 90), west - margin, west + 360 - gaps.max() + margin)
        ]
    return poles if poles and (panel.scale.icy or abs(lat).min() > 40) else [0]


def _draw(axes: Axes, grid: Grid, where: Where, panel: Panel, colours: ScalarMappable) -> None:
    canvas, cells = _canvas(where), _cells(grid, where)
    values = np.r_[panel.scale.shown(panel.values), np.nan]
    pixels = np.where(np.isnan(values)[:, None], NO_DATA, colours.to_rgba(values, bytes=True)).astype(np.uint8)[cells]
    if panel.doubtful is not None:
        rows, columns = np.indices(cells.shape)
        pixels[np.r_[panel.doubtful, False][cells] & (rows % 6 < 2) & ((columns + rows // 6 * 3) % 6 < 2)] = (
            90,
            90,
            90,
            255,
        )
    pixels[canvas.land & (np.isnan(panel.values).any() | (cells < 0))] = LAND
    pixels[~canvas.inside] = 255
    axes.imshow(pixels, origin="lower", interpolation="nearest")
    axes.add_collection(LineCollection(canvas.lines, colors=COAST, linewidths=0.45), autolim=False)
    if not isinstance(where, tuple):
        axes.set_axis_off()
        axes.set_title({1: "Arctic", -1: "Antarctic", 0: ""}[where], fontsize=9.5)
        return
    for axis, (low, high), count, words in (
        (axes.yaxis, where[:2], cells.shape[0], latitude),
        (axes.xaxis, where[2:], cells.shape[1], longitude),
    ):
        step = next(
            step for step in (1, 2, 5, 10, 20, 30, 60) if (high - low) / step <= count / 100 + 1.5 or step == 60
        )
        ticks = np.arange(np.ceil(low / step) * step, high, step)
        axis.set_ticks((ticks - low) / (high - low) * (count - 1), [words(tick) for tick in ticks], fontsize=9)


def latitude(degrees: float, _: object = None) -> str:
    return f"{abs(degrees):g}°{'N' if degrees > 0 else 'S' if degrees else ''}"


def longitude(degrees: float, _: object = None) -> str:
    east = (degrees + 180) % 360 - 180
    return f"{abs(east):g}°{'' if east in (0, -180) else 'E' if east > 0 else 'W'}"


def maps(grid: Grid, panels: Sequence[Panel]) -> Figure:
    """Side by side, each with its own colour bar."""
    views = _views(grid, panels[0])
    figure = Figure((5.6 * len(panels), 3.8), layout="constrained")
    for part, panel in zip(figure.subfigures(1, len(panels), squeeze=False)[0], panels):
        colour_map, low, high = panel.scale.colours(panel.scale.shown(panel.values))
        colours, row = ScalarMappable(Normalize(low, high), colour_map), part.subplots(1, len(views), squeeze=False)[0]
        for axes, where in zip(row, views):
            _draw(axes, grid, where, panel, colours)
        part.colorbar(
            colours,
            ax=list(row),
            location="bottom",
            shrink=0.65,
            aspect=30,
            label=panel.scale.label,
            ticks=MaxNLocator(5),
        )
        part.suptitle(panel.title, fontsize=11.5)
    return figure
