"""Maps with coastlines: the globe in Equal Earth, a pole from above, or a region. Each pixel looks up its cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import contourpy
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from esmdriver.analysis.report.land import land_share
from esmdriver.analysis.report.scales import Scale
from esmdriver.grids.shapes import Axis, Grid, Healpix, LatLon

LAND = (205, 200, 188, 255)
NO_DATA = (165, 170, 176, 255)  # Darker than the middle or the pale end of any scale.
STIPPLE = (90, 90, 90, 255)
COAST = "#3d3a33"

GLOBE = 0
NORTH_POLE = 1
SOUTH_POLE = -1
_TITLES = {GLOBE: "", NORTH_POLE: "Arctic", SOUTH_POLE: "Antarctic"}

Box = tuple[float, float, float, float]  # South, north, west and east.
Extent = int | Box  # The globe, a pole, or a box.
Pixels = tuple[np.ndarray, np.ndarray, np.ndarray]  # Longitude, latitude, and a measure that is negative off the map.


@dataclass(frozen=True)
class Panel:
    """One field to draw as a map."""

    title: str
    values: np.ndarray  # `(cell,)`
    scale: Scale
    stippled: np.ndarray | None = None  # `(cell,)`


@dataclass(frozen=True)
class _Canvas:
    """The pixels of a map, and its coasts and outline."""

    lon: np.ndarray
    lat: np.ndarray
    inside: np.ndarray
    land: np.ndarray
    lines: list[np.ndarray]


def maps(grid: Grid, panels: Sequence[Panel]) -> Figure:
    """Returns a figure of maps side by side, each with its own colour bar. Four make two rows."""
    extents = _extents(grid, panels[0])
    columns = 2 if len(panels) == 4 else len(panels)
    rows = len(panels) // columns
    figure = Figure((5.6 * columns, 3.8 * rows), layout="constrained")
    for part, panel in zip(figure.subfigures(rows, columns, squeeze=False).flat, panels):
        colour_map, low, high = panel.scale.colours(panel.scale.shown(panel.values))
        colours = ScalarMappable(Normalize(low, high), colour_map)
        row = list(part.subplots(1, len(extents), squeeze=False)[0])
        for axes, extent in zip(row, extents):
            _draw(axes, grid, extent, panel, colours)
        label = panel.scale.label
        part.colorbar(colours, ax=row, location="bottom", shrink=0.65, aspect=30, label=label, ticks=MaxNLocator(5))
        part.suptitle(panel.title, fontsize=11.5)
    return figure


def small_maps(panels: Sequence[tuple[Grid, Panel]]) -> Figure:
    """Returns a figure of maps in rows, with one colour bar for them all."""
    columns = 2 if len(panels) in (2, 4) else min(len(panels), 3)
    rows = -(-len(panels) // columns)
    width = min(11.2, 5.6 * columns)
    figure = Figure((width, rows * (0.5 * width / columns + 0.35) + 0.9), layout="constrained")
    scale = panels[0][1].scale
    colour_map, low, high = scale.colours(np.concatenate([scale.shown(panel.values) for _, panel in panels]))
    colours = ScalarMappable(Normalize(low, high), colour_map)
    places = figure.add_gridspec(rows, 2 * columns)  # A map takes two, and a pair of poles one each.
    for number, (grid, panel) in enumerate(panels):
        row, column = divmod(number, columns)
        extents = _extents(grid, panel)
        span = 2 // len(extents)
        for first, extent in zip(range(2 * column, 2 * column + 2, span), extents):
            axes = figure.add_subplot(places[row, first : first + span])
            _draw(axes, grid, extent, panel, colours)
            axes.set_title(panel.title, fontsize=10.5 if len(extents) == 1 else 8.5)
    figure.colorbar(
        colours, ax=figure.axes, location="bottom", shrink=0.45, aspect=35, label=scale.label, ticks=MaxNLocator(5)
    )
    return figure


def latitude_label(degrees: float, _position: object = None) -> str:
    """Returns a tick's label, such as 30°S."""
    if degrees == 0:
        return "0°"
    return f"{abs(degrees):g}°{'N' if degrees > 0 else 'S'}"


def longitude_label(degrees: float, _position: object = None) -> str:
    """Returns a tick's label, such as 120°W."""
    east = (degrees + 180) % 360 - 180
    if east in (0, -180):
        return f"{abs(east):g}°"
    return f"{abs(east):g}°{'E' if east > 0 else 'W'}"


def _extents(grid: Grid, panel: Panel) -> list[Extent]:
    """Returns what to show of a field: a region by itself, ice from above each pole that has data, or the globe."""
    known = np.isfinite(panel.values)
    if not known.any():
        return [GLOBE]
    lat = grid.lat[known]
    lon = np.unique(grid.lon[known])
    gaps = np.diff(np.r_[lon, lon[0] + 360])
    margin = 3 + np.degrees(np.sqrt(np.median(grid.area)))
    if gaps.max() > max(120, 3 * margin):
        west = lon[(gaps.argmax() + 1) % len(lon)]
        east = west + 360 - gaps.max()
        return [(max(lat.min() - margin, -90), min(lat.max() + margin, 90), west - margin, east + margin)]
    poles: list[Extent] = [pole for pole in (NORTH_POLE, SOUTH_POLE) if (pole * lat > 55).any()]
    is_polar = panel.scale.is_ice or abs(lat).min() > 40
    return poles if poles and is_polar else [GLOBE]


def _draw(axes: Axes, grid: Grid, extent: Extent, panel: Panel, colours: ScalarMappable) -> None:
    canvas = _canvas(extent)
    cells = _cells(grid, extent)
    values = np.r_[panel.scale.shown(panel.values), np.nan]  # The last is for the pixels that have no cell.
    of_cells = np.where(np.isnan(values)[:, None], NO_DATA, colours.to_rgba(values, bytes=True))
    pixels = of_cells.astype(np.uint8)[cells]
    if panel.stippled is not None:
        rows, columns = np.indices(cells.shape)
        dots = (rows % 6 < 2) & ((columns + rows // 6 * 3) % 6 < 2)
        pixels[np.r_[panel.stippled, False][cells] & dots] = STIPPLE
    is_marine = np.isnan(panel.values).any()
    pixels[canvas.land & (is_marine | (cells < 0))] = LAND
    pixels[~canvas.inside] = 255
    axes.imshow(pixels, origin="lower", interpolation="nearest")
    axes.add_collection(LineCollection(canvas.lines, colors=COAST, linewidths=0.45), autolim=False)
    if isinstance(extent, tuple):
        _label_box(axes, extent, *cells.shape)
    else:
        axes.set_axis_off()
        axes.set_title(_TITLES[extent], fontsize=9.5)


def _label_box(axes: Axes, box: Box, height: int, width: int) -> None:
    south, north, west, east = box
    sides = [(axes.yaxis, south, north, height, latitude_label), (axes.xaxis, west, east, width, longitude_label)]
    for axis, low, high, pixels, label in sides:
        most_ticks = pixels / 100 + 1.5
        step = next((step for step in (1, 2, 5, 10, 20, 30) if (high - low) / step <= most_ticks), 60)
        ticks = np.arange(np.ceil(low / step) * step, high, step)
        axis.set_ticks((ticks - low) / (high - low) * (pixels - 1), [label(tick) for tick in ticks], fontsize=9)


@lru_cache(6)
def _canvas(extent: Extent) -> _Canvas:
    if isinstance(extent, tuple):
        lon, lat, edge = _pixels_of_box(extent)
    elif extent == GLOBE:
        lon, lat, edge = _pixels_of_globe()
    else:
        lon, lat, edge = _pixels_of_pole(extent)
    land = land_share(lat, lon)
    coasts = contourpy.contour_generator(z=np.ma.array(land, mask=edge < 0)).lines(0.5)
    outline = contourpy.contour_generator(z=edge).lines(0)
    lines = [np.asarray(line) for line in [*coasts, *outline] if len(line) > 8]
    return _Canvas(lon=lon % 360, lat=lat, inside=edge >= 0, land=land > 0.5, lines=lines)


def _pixels_of_box(box: Box) -> Pixels:
    south, north, west, east = box
    height = 700 * (north - south) / ((east - west) * np.cos(np.radians((south + north) / 2)))
    lon, lat = np.meshgrid(np.linspace(west, east, 700), np.linspace(south, north, int(np.clip(height, 140, 700))))
    return lon, lat, np.ones(lon.shape)


def _pixels_of_pole(pole: int) -> Pixels:
    side = np.linspace(-1.01, 1.01, 380)
    x, y = np.meshgrid(side, side)
    radius = np.hypot(x, y)
    return np.degrees(np.arctan2(x, -pole * y)), pole * (90 - 42 * radius), 1 - radius


def _pixels_of_globe() -> Pixels:
    """Inverts the Equal Earth projection of Savric et al. (2019), centred on the Pacific."""
    angles = np.linspace(-np.pi / 3, np.pi / 3, 2001)
    height = np.polynomial.Polynomial([0, 1.340264, 0, -0.081106, 0, 0, 0, 0.000893, 0, 0.003796])
    x, y = np.meshgrid(np.linspace(-2.72, 2.72, 740), np.linspace(-1.33, 1.33, 362))
    angle = np.interp(y, height(angles), angles)
    from_centre = np.degrees(np.sqrt(3) / 2 * x * height.deriv()(angle) / np.cos(angle))
    lat = np.degrees(np.arcsin((2 / np.sqrt(3) * np.sin(angle)).clip(-1, 1)))
    return from_centre + 200, lat, np.minimum(1 - abs(from_centre) / 180, 1 - abs(y) / 1.3173)


@lru_cache(6)
def _cells(grid: Grid, extent: Extent) -> np.ndarray:
    """Returns each pixel's cell, or -1."""
    canvas = _canvas(extent)
    if isinstance(grid, Healpix):
        import hpgeom

        return hpgeom.angle_to_pixel(grid.nside, canvas.lon, canvas.lat)
    assert isinstance(grid, LatLon)
    west = grid.columns.bounds[0, 0]
    rows = _index_along(grid.rows, canvas.lat)
    columns = _index_along(grid.columns, (canvas.lon - west) % 360 + west)
    return np.where(np.minimum(rows, columns) < 0, -1, rows * grid.shape[1] + columns)


def _index_along(axis: Axis, degrees: np.ndarray) -> np.ndarray:
    index = np.searchsorted(axis.bounds[:, 1], degrees).clip(max=len(axis.centres) - 1)
    return np.where((axis.bounds[index, 0] <= degrees) & (degrees <= axis.bounds[index, 1]), index, -1)
