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
    """A global grid as rows of latitude with evenly spaced columns.

    `cells` is `(row, column)`, and gives the grid's cell for each pixel. `row_weights` go as the rows' areas.
    """

    def __init__(self, cells: np.ndarray, grid: Grid, row_weights: np.ndarray) -> None:
        self.shape = cells.shape
        self.lat = torch.tensor(grid.lat[cells[:, :1]], dtype=torch.float32)
        self.row_weights = torch.tensor(row_weights, dtype=torch.float32)
        self._cells = None if isinstance(grid, LatLon) else torch.from_numpy(cells.ravel())
        self._weight_per_area = torch.tensor(row_weights[:, None] / grid.area[cells], dtype=torch.float32)

    def __call__(self, values: Tensor) -> Tensor:
        """Returns `(..., cell)` as `(..., row, column)`."""
        if self._cells is not None:
            values = values.index_select(-1, self._cells)
        return values.unflatten(-1, self.shape)

    def weights(self, areas: Tensor) -> Tensor:
        """Returns the pixels' weights in each region, which sum to one, from the cells' `(region, cell)`."""
        pixels = self(areas) * self._weight_per_area
        return pixels / pixels.sum((-2, -1), keepdim=True)


@cache
def image_of(grid: Grid) -> Image | None:
    """Returns a grid as an image, or None if it does not circle the globe. Of HEALPix it takes every second ring."""
    if isinstance(grid, Healpix):
        ring, turns = healpix.rings(grid.nside)
        order = np.lexsort((turns, ring))
        _, firsts, counts = (part[::2] for part in np.unique(ring[order], return_index=True, return_counts=True))
        columns = 4 * grid.nside
        place_in_ring = (2 * np.arange(columns) + 1) * counts[:, None] // (2 * columns)
        return Image(order[firsts[:, None] + place_in_ring], grid, counts / counts.sum())
    assert isinstance(grid, LatLon)
    if min(grid.shape) < 3 or not np.isclose(np.diff(grid.columns.bounds).sum(), 360):
        return None
    return Image(np.arange(grid.cells).reshape(grid.shape), grid, grid.area[:: grid.shape[1]])


def similarity(image: Image, forecasts: Tensor, observed: Tensor, valid: Tensor, areas: Tensor) -> Tensor:
    """Returns the SSIM of Wang et al. (2004) as `(forecast, region)`, over the valid cells of each window.

    The range is the truth's, and variances are those of samples.
    """
    sea = image(valid)
    truth = image(observed)
    known = truth[sea]
    if not known.numel():
        return torch.full((len(forecasts), len(areas)), torch.nan)
    base = known.mean()
    data_range = known.max() - known.min()
    x = (image(forecasts) - base).where(sea, 0)
    y = (truth - base).where(sea, 0)[None]

    parts = [sea[None].float(), y, y * y, x, x * x, x * y]
    smooth = uniform_filter(torch.cat(parts).numpy(), WINDOW, mode=("constant", "wrap"), axes=(1, 2))
    sea_share, *moments = torch.from_numpy(smooth).split([len(part) for part in parts])
    mean_y, mean_yy, mean_x, mean_xx, mean_xy = (moment / sea_share for moment in moments)
    count = (sea_share * WINDOW**2).round()
    unbiased = count / (count - 1).clamp(min=1)

    c1 = (0.01 * data_range) ** 2
    c2 = (0.03 * data_range) ** 2
    covariance = mean_xy - mean_x * mean_y
    variances = mean_xx - mean_x * mean_x + mean_yy - mean_y * mean_y
    texture = (2 * unbiased * covariance + c2) / (unbiased * variances + c2)
    brightness = 1 - (mean_x - mean_y).square() / ((mean_x + base).square() + (mean_y + base).square() + c1)
    return (brightness * texture).where(sea, 0).flatten(1) @ image.weights(areas).flatten(1).T


def spectra(image: Image, members: Tensor, observed: Tensor, valid: Tensor) -> Tensor:
    """Returns the members' mean spectrum, their mean's and the truth's, as `(3, wavenumber)`.

    The fields must be 0 where not valid. Rows count by their area, and a spectrum sums to the valid cells' mean square.
    """
    columns = image.shape[1]
    sides = torch.full((columns // 2 + 1,), 2.0)  # A wave counts for itself and for its negative, if it has one.
    sides[0] = 1
    if columns % 2 == 0:
        sides[-1] = 1

    def power(field: Tensor) -> Tensor:
        return torch.view_as_real(torch.fft.rfft(image(field))).square_()

    # One member at a time, which stays in cache.
    of_members = sum((power(member) for member in members[1:]), power(members[0])) / len(members)
    powers = torch.stack([of_members, power(members.mean(0)), power(observed)]).sum(-1)
    valid_weight = (image.row_weights * image(valid).sum(1)).sum()
    return powers.transpose(1, 2) @ image.row_weights * sides / (columns * valid_weight)


def geostrophy(image: Image, height: Tensor, east: Tensor, north: Tensor, areas: Tensor) -> Tensor:
    """Returns the correlations of u with -dh/dy and of v with dh/dx, from 10 to 80 degrees, as `(..., 2, region)`.

    The fields are anomalies `(..., cell)`, NaN where not valid. Gradients are centred differences between cells.
    """
    height = image(height)
    northward = 1 if image.lat[-1] > image.lat[0] else -1
    southward_slope = northward * (height.roll(1, -2) - height.roll(-1, -2))
    eastward_slope = height.roll(-1, -1) - height.roll(1, -1)
    slopes = torch.stack([southward_slope, eastward_slope], -3)
    currents = torch.stack([image(east), image(north)], -3)

    usable = (slopes + currents + height.unsqueeze(-3)).isfinite().flatten(0, -3).all(0)
    usable &= (image.lat.abs() >= 10) & (image.lat.abs() <= 80)
    usable[[0, -1]] = False
    weights = (image.weights(areas) * usable).flatten(1)
    weights = (weights / weights.sum(1, True)).double()

    x = slopes.where(usable, 0).flatten(-2).double()
    y = currents.where(usable, 0).flatten(-2).double()
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = torch.stack([x, y, x * x, y * y, x * y]) @ weights.T
    variances = (mean_xx - mean_x * mean_x) * (mean_yy - mean_y * mean_y)
    return ((mean_xy - mean_x * mean_y) / variances.sqrt()).float()
