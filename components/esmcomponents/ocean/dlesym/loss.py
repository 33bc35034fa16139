"""The almost-fair energy score, of patches and of the means over large areas."""

from itertools import combinations

import torch
from torch import Tensor

from esmkernels import healpix

AREAS = (1, 12, 48, 192)  # The globe is cut into so many. In nested order, each is a run of cells.


class PatchEnergyScore:
    """The paper's loss: an energy score over every 3 x 3 patch that lies within a face and holds some sea.

    `wet` is `(channel, cell)`. An `alpha` of 1 makes the score fair.
    Patches cannot show whether distant cells vary together. So `area_weight` adds the score of some areas' means.
    """

    def __init__(self, wet: Tensor, nside: int, alpha: float, area_weight: float = 0) -> None:
        self._wet = wet
        self._nside = nside
        self._alpha = alpha
        self._area_weight = area_weight
        wet_cells = self._patch_sums(wet.float())
        self._land_factor = torch.where(wet_cells > 0, 9 / wet_cells, 0)  # Makes up for a patch's land.
        self._patches = (wet_cells > 0).sum((-3, -2, -1)).clamp(min=1)

    def _patch_sums(self, x: Tensor) -> Tensor:
        to_faces = healpix.padding(self._nside, 0, "isolatitude")
        faces = to_faces.apply(x).unflatten(-1, (12, self._nside, self._nside))
        rows = faces[..., :-2, :] + faces[..., 1:-1, :] + faces[..., 2:, :]
        return rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]

    def _distance(self, difference: Tensor) -> Tensor:
        """The Euclidean norm in each patch, averaged over the patches and over all axes before the channel."""
        square = self._land_factor * self._patch_sums(difference.where(self._wet, 0).square())
        # The root's slope is infinite at zero, where members are when training starts and where there is no ice.
        root = square.clamp(min=1e-30).sqrt().sum((-3, -2, -1)) / self._patches
        if self._area_weight:
            root = root + self._area_weight * self._area_distance(difference)
        return root.reshape(-1, len(self._wet)).mean(0)

    def _area_distance(self, difference: Tensor) -> Tensor:
        """The size of each area's mean, averaged over the sea, and summed over the sizes of area."""
        at_sea = difference.where(self._wet, 0)
        sums = [at_sea.unflatten(-1, (count, -1)).sum(-1).abs().sum(-1) for count in AREAS]
        return torch.stack(sums).sum(0) / self._wet.sum(-1)

    def __call__(self, members: Tensor, truth: Tensor) -> Tensor:
        """Returns each channel's score, from `(member, ..., channel, cell)` and `(..., channel, cell)`."""
        count = len(members)
        skill = self._distance(members - truth)
        if count == 1:
            return skill
        spread = self._distance(torch.stack([a - b for a, b in combinations(members.unbind(0), 2)]))
        epsilon = (1 - self._alpha) / count
        return skill - (1 - epsilon) * spread / 2
