"""The almost-fair patch energy score."""

from itertools import combinations

import torch
from torch import Tensor

from esmkernels import healpix


class PatchEnergyScore:
    """Over every 3 x 3 patch that lies within a face and holds some sea. `wet` is `(channel, cell)`."""

    def __init__(self, wet: Tensor, nside: int, alpha: float) -> None:
        self._wet, self._nside, self._alpha = wet, nside, alpha
        count = self._patch_sums(wet.float())
        self._stretch = torch.where(count > 0, 9 / count, 0)
        self._patches = (count > 0).sum((-3, -2, -1)).clamp(min=1)

    def _patch_sums(self, x: Tensor) -> Tensor:
        faces = healpix.padding(self._nside, 0, "isolatitude").apply(x).unflatten(-1, (12, self._nside, self._nside))
        rows = faces[..., :-2, :] + faces[..., 1:-1, :] + faces[..., 2:, :]
        return rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]

    def _distance(self, difference: Tensor) -> Tensor:
        """The mean over patches, and over all axes before the channel."""
        square = self._stretch * self._patch_sums(difference.where(self._wet, 0).square())
        # The root's slope is infinite at zero, where members are when training starts and where there is no ice.
        root = square.clamp(min=1e-30).sqrt().sum((-3, -2, -1)) / self._patches
        return root.reshape(-1, len(self._wet)).mean(0)

    def __call__(self, members: Tensor, truth: Tensor) -> Tensor:
        """From `(member, ..., channel, cell)` and `(..., channel, cell)` to a score for each channel."""
        count = len(members)
        skill = self._distance(members - truth)
        if count == 1:
            return skill
        spread = self._distance(torch.stack([a - b for a, b in combinations(members.unbind(0), 2)]))
        return skill - (1 - (1 - self._alpha) / count) * spread / 2
