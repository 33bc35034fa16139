"""The shapes and sizes of a mesh's cells: from their corners, or from their neighbours where those are lacking.

`centres` are unit vectors in the stored shape, and NaN where unknown. `corners` is `(2, cell, corner)`, in degrees.
"""

import numpy as np

from esmdriver.grids.shapes import unit_vectors
from esmdriver.utils.cache import Arrays

SAME_PLACE = 2e-6  # Radians. Coordinates in single precision are this uncertain.
MAX_MISPLACED = 0.05  # If a larger share of the cells do not lie within their corners, no corners are believed.
BLOCK = 1 << 14  # Cells that are measured together.


def is_place(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Returns where coordinates could be a latitude and a longitude, and so are not missing values."""
    return (abs(lat) <= 90.001) & (abs(lon) <= 720)


def survey_polygons(centres: np.ndarray, corners: np.ndarray) -> Arrays | None:
    """Returns each cell's area and radius, and what `repaired` needs, or None if the corners do not fit the centres.

    Files often have faulty corners along the borders of their arrays. On a curvilinear grid those are rebuilt from the
    neighbours. Any other such cell has an area of 0.
    """
    points = centres.reshape(-1, 3)
    order = _order_of_corners(points, corners)
    area, radius, misplaced = _measure(points, corners[..., order])
    if not area.any() or misplaced.sum() > MAX_MISPLACED * np.count_nonzero(area):
        return None
    rebuilt = np.zeros(0, int)
    new_corners = np.zeros((2, 0, len(order)))
    faulty = np.flatnonzero((area == 0) & np.isfinite(points[:, 0]))
    if len(faulty) and _is_curvilinear(centres) and len(order) == 4:
        rebuilt = faulty
        new_corners = _parallelograms(centres, faulty)
        area[rebuilt], radius[rebuilt], _ = _measure(points[rebuilt], new_corners)
    repairs = {"order": order, "rebuilt": rebuilt, "new_corners": new_corners, "clockwise": area < 0}
    return {"area": abs(area), "radius": radius, **repairs}


def repaired(corners: np.ndarray, survey: Arrays) -> np.ndarray:
    """Returns the corners as anticlockwise polygons, by what `survey_polygons` found."""
    corners = _without_gaps(corners.take(survey["order"], -1))
    corners[:, survey["rebuilt"]] = survey["new_corners"]
    corners[:, survey["clockwise"]] = corners[:, survey["clockwise"], ::-1]
    return corners


def estimate_sizes(centres: np.ndarray, cells: np.ndarray) -> Arrays:
    """Returns the area and radius of cells that have no corners, from the distances between centres."""
    points = centres.reshape(-1, 3)
    area = np.full(len(points), np.nan)
    radius = np.full(len(points), np.nan)
    if _is_curvilinear(centres):
        height = np.linalg.norm(_steps(centres, 0), axis=-1)
        width = np.linalg.norm(_steps(centres, 1), axis=-1)
        area = height * width
        radius = 0.6 * np.hypot(height, width)
    unknown = cells[np.isnan(area[cells])]
    if len(unknown):
        from scipy.spatial import KDTree

        count = min(9, len(cells))  # A cell and the eight around it.
        distances, _ = KDTree(points[cells], balanced_tree=False).query(points[unknown], [count])
        to_farthest = distances[:, 0]
        area[unknown] = np.pi * to_farthest**2 / count
        radius[unknown] = 0.7 * to_farthest
    return {"area": area, "radius": radius}


def _is_curvilinear(centres: np.ndarray) -> bool:
    return centres.ndim == 3 and min(centres.shape[:2]) > 1


def _steps(centres: np.ndarray, axis: int) -> np.ndarray:
    """Returns `(cell, 3)`: the step along an axis to each centre's nearer neighbour. The other may lie far off."""
    steps = np.diff(centres, axis=axis)
    steps[np.linalg.norm(steps, axis=-1) < SAME_PLACE] = np.nan
    before = np.insert(steps, 0, np.nan, axis).reshape(-1, 3)
    after = np.insert(steps, steps.shape[axis], np.nan, axis).reshape(-1, 3)
    use_after = np.isnan(before[:, 0]) | (np.linalg.norm(after, axis=1) < np.linalg.norm(before, axis=1))
    return np.where(use_after[:, None], after, before)


def _parallelograms(centres: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Returns corners that lie half a step from the centres along each axis."""
    up = _steps(centres, 0)[cells]
    across = _steps(centres, 1)[cells]
    spokes = np.stack([-up - across, -up + across, up + across, up - across], 1) / 2
    x, y, z = np.moveaxis(centres.reshape(-1, 3)[cells, None] + spokes, -1, 0)
    return np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])


def _without_gaps(corners: np.ndarray) -> np.ndarray:
    """Replaces the missing corners of a cell that has fewer than others with copies of its last."""
    missing = ~is_place(corners[0], corners[1])
    if not missing.any():
        return corners
    corners = np.where(missing, np.nan, corners)
    for k in range(1, corners.shape[-1]):
        corners[..., k] = np.where(missing[:, k], corners[..., k - 1], corners[..., k])
    return corners


def _measure(centres: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each polygon's signed area, its radius, and whether it is misplaced. An unusable one has no area."""
    area = np.zeros(len(centres))
    radius = np.zeros(len(centres))
    fits = np.zeros(len(centres), bool)
    for first in range(0, len(centres), BLOCK):
        block = slice(first, first + BLOCK)
        spokes = _spokes(centres[block], corners[:, block])
        lengths = np.sort(np.sqrt(np.einsum("ckd,ckd->ck", spokes, spokes)))
        area[block] = _signed_area(centres[block], spokes)
        radius[block] = lengths[:, -1]
        centred = np.linalg.norm(spokes.mean(1), axis=1) < 0.8 * radius[block]
        stray_corner = (lengths[:, -1] > 10 * lengths[:, 1]) & (corners.shape[-1] <= 4)
        fits[block] = centred & ~stray_corner & (radius[block] < 1)
    is_polygon = abs(area) > 1e-6 * radius**2
    return np.where(is_polygon & fits, area, 0), radius, is_polygon & ~fits


def _spokes(centres: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Returns `(cell, corner, 3)`: the vectors from each centre to its corners."""
    return unit_vectors(*_without_gaps(corners)) - centres[:, None]


def _signed_area(centres: np.ndarray, spokes: np.ndarray) -> np.ndarray:
    """Sums the triangles that each edge forms with the centre. The sum is positive for anticlockwise corners."""
    following = np.roll(spokes, -1, 1)
    volume = np.einsum("cd,ckd->ck", centres, np.cross(spokes, following))
    squares = sum(np.einsum("ckd,ckd->ck", side, side) for side in (spokes, following, following - spokes))
    return 2 * np.arctan2(volume, 4 - squares / 2).sum(1)


def _order_of_corners(centres: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Returns the order that goes round a cell. Some files list four corners row by row, which crosses over."""
    if corners.shape[-1] != 4:
        return np.arange(corners.shape[-1])
    sample = np.linspace(0, len(centres) - 1, 1000).astype(int)
    spokes = _spokes(centres[sample], corners[:, sample])
    orders = np.array([[0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3]])
    areas = np.nan_to_num([abs(_signed_area(centres[sample], spokes[:, order])) for order in orders])
    votes = (areas > 0.9 * areas.max(0)).sum(1)  # An order that crosses over encloses far less.
    return orders[votes.argmax()]
