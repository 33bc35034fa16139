"""Scores of a field's shape in space: structural similarity, zonal spectra, and currents against the sea's slope."""

from functools import cache

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from torch import Tensor

from esmdriver.grids.shapes import Grid, Healpix, LatLon
from esmkernels import healpix

WINDOW = 7  # Cells along the side of SSIM's window.


class Image:
    """A global grid as rows of latitude with evenly spaced columns. Of HEALPix, it takes every second ring."""

    def __init__(self, cells: np.ndarray, grid: Grid, rows: np.ndarray) -> None:
        self.shape, self._cells = cells.shape, torch.from_numpy(cells.ravel())
        self._plain = isinstance(grid, LatLon)
        self.lat = torch.tensor(grid.lat[cells[:, :1]], dtype=torch.float32)
        self.rows = torch.tensor(rows, dtype=torch.float32)  # In proportion to their areas.
        self._scale = torch.tensor(rows[:, None] / grid.area[cells], dtype=torch.float32)

    def __call__(self, values: Tensor) -> Tensor:
        return (values if self._plain else values.index_select(-1, self._cells)).unflatten(-1, self.shape)

    def weights(self, areas: Tensor) -> Tensor:
        """From cells' weights `(region, cell)` to pixels' that sum to one."""
        pixels = self(areas) * self._scale
        return pixels / pixels.sum((-2, -1), keepdim=True)


@cache
def image_of(grid: Grid) -> Image | None:
    """None for a grid that does not circle the globe."""
    if isinstance(grid, Healpix):
        ring, turns = healpix.rings(grid.nside)
        order, columns = np.lexsort((turns, ring)), 4 * grid.nside
        _, firsts, counts = (part[::2] for part in np.unique(ring[order], return_index=True, return_counts=True))
        cells = order[firsts[:, None] + (2 * np.arange(columns) + 1) * counts[:, None] // (2 * columns)]
        return Image(cells, grid, counts / counts.sum())
    assert isinstance(grid, LatLon)
    if min(grid.shape) < 3 or not np.isclose(np.diff(grid.columns.bounds).sum(), 360):
        return None
    return Image(np.arange(grid.cells).reshape(grid.shape), grid, grid.area[:: grid.shape[1]])


def similarity(image: Image, forecasts: Tensor, observed: Tensor, valid: Tensor, areas: Tensor) -> Tensor:
    """`(forecast, region)`: the SSIM of Wang et al. (2004), over the valid cells of each window.

    The range is the truth's, and variances are those of samples.
    """
    sea = image(valid)
    y = image(observed)
    if not (known := y[sea]).numel():
        return torch.full((len(forecasts), len(areas)), torch.nan)
    base, span = known.mean(), known.max() - known.min()
    x, y = (image(forecasts) - base).where(sea, 0), (y - base).where(sea, 0)[None]
    parts = [sea[None].float(), y, y * y, x, x * x, x * y]
    smooth = uniform_filter(torch.cat(parts).numpy(), WINDOW, mode=("constant", "wrap"), axes=(1, 2))
    share, *moments = torch.from_numpy(smooth).split([len(part) for part in parts])
    my, yy, mx, xx, xy = (moment / share for moment in moments)
    count = (share * WINDOW**2).round()
    unbiased, c1, c2 = count / (count - 1).clamp(min=1), (0.01 * span) ** 2, (0.03 * span) ** 2
    texture = (2 * unbiased * (xy - mx * my) + c2) / (unbiased * (xx - mx * mx + yy - my * my) + c2)
    brightness = 1 - (mx - my).square() / ((mx + base).square() + (my + base).square() + c1)
    return (brightness * texture).where(sea, 0).flatten(1) @ image.weights(areas).flatten(1).T


def spectra(image: Image, members: Tensor, observed: Tensor, valid: Tensor) -> Tensor:
    """`(3, wavenumber)`: the members' mean spectrum, their mean's and the truth's. The fields are 0 where not valid.

    Rows count by their area, and a spectrum sums to the mean square over the valid cells.
    """
    sea, columns = image(valid), image.shape[1]
    rows = image.rows
    sides = torch.full((columns // 2 + 1,), 2.0)
    sides[[0, -1] if columns % 2 == 0 else [0]] = 1

    def power(field: Tensor) -> Tensor:
        return torch.view_as_real(torch.fft.rfft(image(field))).square_()

    # One member at a time, which stays in cache.
    each = sum((power(member) for member in members[1:]), power(members[0])) / len(members)
    powers = torch.stack([each, power(members.mean(0)), power(observed)]).sum(-1)
    return powers.transpose(1, 2) @ rows * sides / (columns * (rows * sea.sum(1)).sum())


def geostrophy(image: Image, height: Tensor, east: Tensor, north: Tensor, areas: Tensor) -> Tensor:
    """`(..., 2, region)`: the correlations of u with -dh/dy and of v with dh/dx, from 10 to 80 degrees of latitude.

    The fields are anomalies `(..., cell)`, NaN where not valid. Gradients are centred differences between cells.
    """
    h, u, v = image(height), image(east), image(north)
    upward = 1 if image.lat[-1] > image.lat[0] else -1
    slopes = torch.stack([upward * (h.roll(1, -2) - h.roll(-1, -2)), h.roll(-1, -1) - h.roll(1, -1)], -3)
    currents = torch.stack([u, v], -3)
    usable = (slopes + currents + h.unsqueeze(-3)).isfinite().flatten(0, -3).all(0)
    usable &= (image.lat.abs() >= 10) & (image.lat.abs() <= 80)
    usable[[0, -1]] = False
    weights = (image.weights(areas) * usable).flatten(1)
    a, b = (part.where(usable, 0).flatten(-2).double() for part in (slopes, currents))
    ma, mb, aa, bb, ab = torch.stack([a, b, a * a, b * b, a * b]) @ (weights / weights.sum(1, True)).double().T
    return ((ab - ma * mb) / ((aa - ma * ma) * (bb - mb * mb)).sqrt()).float()
