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
LATTICE_OFFSET = 0.37  # Keeps the equator and the poles off the lattice's planes and nodes, where the noise is weak.


def pattern(settings: Perturbation, key: Sequence[str | int], members: range, grid: Grid, wet: np.ndarray) -> Tensor:
    """Returns noise of the shape `(member, cell)`.

    Its RMS is one: in expectation for white noise, and over the sea for Perlin noise.
    """
    if settings.type == "white":
        return noise.normal(key, members, 0, (grid.cells,))
    points = grid.xyz * EARTH_RADIUS / (1e3 * settings.scale)
    total = np.zeros((len(members), grid.cells))
    for octave in range(OCTAVES):
        total += _perlin(points * 2**octave + LATTICE_OFFSET, (*key, octave), members) / 2**octave
    area = grid.area * wet
    normalized = [field / np.sqrt((field * field * area).sum() / area.sum()) for field in total]
    return torch.tensor(np.array(normalized), dtype=torch.float32)


def _perlin(points: np.ndarray, key: Sequence[str | int], members: range) -> np.ndarray:
    """Returns gradient noise for each member. The lattice fills space, so that the sphere has no seam and no pole."""
    unit_cube = np.array(list(itertools.product((0, 1), repeat=3)))
    corners = np.floor(points).astype(int) + unit_cube[:, None]  # (corner, point, axis)
    offsets = points - corners
    nearness = 1 - abs(offsets)
    fade = (nearness**3 * (10 - 15 * nearness + 6 * nearness * nearness)).prod(-1, keepdims=True)
    weighted_offsets = fade * offsets

    # Only the lattice's nodes that are some point's corner get a gradient.
    shifted = corners - corners.min()
    flat_corners = np.ravel_multi_index(tuple(shifted.T), [shifted.max() + 1] * 3).T
    nodes, node_of_corner = np.unique(flat_corners, return_inverse=True)
    fields = []
    for member in members:
        gradients = noise.normal(key, [member], 0, (len(nodes), 3))[0].numpy()
        fields.append((weighted_offsets * gradients[node_of_corner.reshape(8, -1)]).sum((0, 2)))
    return np.array(fields)
