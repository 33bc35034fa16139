"""Random perturbations of an initial state."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from esmdriver.grids.shapes import EARTH_RADIUS, Grid
from esmdriver.namelist.schema import Perturbation
from esmkernels import noise

OCTAVES = 3


def pattern(settings: Perturbation, key: Sequence[str | int], members: range, grid: Grid, wet: np.ndarray) -> Tensor:
    """`(member, cell)`, with an RMS of one: in expectation for white noise, and over the sea for Perlin noise."""
    if settings.type == "white":
        return noise.normal(key, members, 0, (grid.cells,))
    points = grid.xyz * EARTH_RADIUS / (1e3 * settings.scale)
    total = sum(_perlin(points * 2**octave + 0.37, (*key, octave), members) / 2**octave for octave in range(OCTAVES))
    area = grid.area * wet
    return torch.tensor(
        np.array([x / np.sqrt((x * x * area).sum() / area.sum()) for x in np.asarray(total)]), dtype=torch.float32
    )


def _perlin(points: np.ndarray, key: Sequence[str | int], members: range) -> np.ndarray:
    """Gradient noise on a lattice in space, so that the sphere has no seam and no pole."""
    corners = np.floor(points).astype(int) + np.array(list(itertools.product((0, 1), repeat=3)))[:, None]
    offsets = points - corners
    t = 1 - abs(offsets)
    pull = (t**3 * (10 - 15 * t + 6 * t * t)).prod(-1, keepdims=True) * offsets
    shifted = corners - corners.min()
    nodes, node = np.unique(np.ravel_multi_index(tuple(shifted.T), [shifted.max() + 1] * 3).T, return_inverse=True)
    gradients = (noise.normal(key, [member], 0, (len(nodes), 3))[0].numpy() for member in members)
    return np.array([(pull * gradient[node.reshape(8, -1)]).sum((0, 2)) for gradient in gradients])
