"""SGAN-MOC: an encoder for each variable, and attention between nearby nodes of a mesh on the sphere."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from esmcomponents.ocean.phyoceancast.mesh import mesh_of
from esmcomponents.ocean.phyoceancast.recipe import Graph
from esmdriver.grids.shapes import Grid
from esmkernels.attention import attend
from esmkernels.axial import Axial
from esmkernels.layers import Dense, noise_norm
from esmkernels.sparse import Sparse

DILATIONS = (1, 2, 4)


class Encoder(nn.Module):
    """A cascade of convolutions whose reach grows. The result is the sum of all its scales."""

    def __init__(self, levels: int, width: int) -> None:
        super().__init__()
        self.lift = Dense(levels, width)
        self.near = nn.ModuleList(Axial(width, 3, dilation, True) for dilation in DILATIONS)
        self.mix = nn.ModuleList(Dense(width, width) for _ in DILATIONS)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.lift(x)
        for near, mix in zip(self.near, self.mix):
            hidden = mix(near(hidden), skip=hidden)
        return hidden


class Tiles(nn.Module):
    """Attention within some hops on the mesh. A tile of nodes attends, under a mask, to all that any can see."""

    seen: Tensor

    def __init__(self, level: int, hops: int) -> None:
        super().__init__()
        own, near, seen = mesh_of(level).tiles(hops)
        count = len(mesh_of(level).nodes)
        self._own, self._near = _picking(own.ravel(), count), _picking(near.ravel(), count)
        self._back = _picking(np.unique(own.ravel(), return_index=True)[1], own.size)
        self.register_buffer("seen", torch.tensor(np.where(seen, 0, -np.inf), dtype=torch.float32)[:, None], False)

    def forward(self, queries: Tensor, keys_and_values: Tensor, heads: int) -> Tensor:
        def split(x: Tensor) -> Tensor:
            return x.unflatten(2, (heads, -1)).unflatten(1, (len(self.seen), -1)).transpose(2, 3)

        parts = split(self._own.mix(queries)), *map(split, self._near.mix(keys_and_values).chunk(2, 2))
        attended = torch.stack([attend(q, k, v, self.seen).transpose(1, 2) for q, k, v in zip(*parts)])
        return self._back.mix(attended.flatten(1, 2).flatten(2))


def _picking(columns: np.ndarray, count: int) -> Sparse:
    return Sparse(csr_array((np.ones(len(columns)), (np.arange(len(columns)), columns)), shape=(len(columns), count)))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.Parameter(torch.zeros(2, 2, 1, width))
        self.query, self.key_and_value, self.out = Dense(width, width), Dense(width, 2 * width), Dense(width, width)
        self.channel = Dense(width, 4 * width, width)

    def forward(self, x: Tensor, tiles: Tiles) -> Tensor:
        normal = noise_norm(x, *self.norms[0])
        x = self.out(tiles(self.query(normal), self.key_and_value(normal), self.heads), skip=x)
        return self.channel(noise_norm(x, *self.norms[1]), skip=x)


class GraphModule(nn.Module):
    places: Tensor

    def __init__(self, settings: Graph, grid: Grid, levels: Sequence[int], features: int) -> None:
        super().__init__()
        mesh, width = mesh_of(settings.mesh), settings.width
        self._levels, self._up, self._down = list(levels), Sparse(mesh.from_grid(grid)), Sparse(mesh.to_grid(grid))
        self.encoders = nn.ModuleList(Encoder(count, settings.encoder) for count in levels)
        self.place_weight = nn.Parameter(torch.tensor(0.5))  # Alpha.
        self.enter = Dense(len(levels) * settings.encoder, features, width)
        self.enter_features = Dense(features, width)
        self.tiles = Tiles(settings.mesh, settings.hops)
        self.layers = nn.ModuleList(Layer(width, settings.heads) for _ in range(settings.layers))
        self.leave, self.direct = Dense(width, features), Dense(len(levels) * settings.encoder, features)
        # Sines and cosines of multiples of the latitude, and then of the longitude.
        k = np.arange(settings.encoder)
        half = k % -(-len(k) // 2)
        angle = np.radians(np.where(k == half, grid.lat[:, None], grid.lon[:, None])) * (1 + half // 2)
        places = torch.tensor(np.sin(angle + half % 2 * np.pi / 2), dtype=torch.float32)
        self.register_buffer("places", places.view(*grid.shape, -1), False)

    def forward(self, frames: Tensor, features: Tensor) -> Tensor:
        """Adds to `features` what it makes of `(batch, 2, row, column, channel)`."""
        places, each = self.place_weight * self.places, frames.flatten(0, 1).split(self._levels, -1)
        encoded = (encoder(x).float().unflatten(0, (-1, 2)) for encoder, x in zip(self.encoders, each))
        variables = torch.cat([x[:, 0] + x[:, 1] + places for x in encoded], -1)
        nodes = self.enter_features(self._up.mix(features.flatten(1, 2)))
        nodes = self.enter(self._up.mix(variables.flatten(1, 2)), skip=nodes).float()
        for layer in self.layers:
            nodes = layer(nodes, self.tiles)
        return self.direct(variables, skip=features) + self._down.mix(self.leave(nodes)).view(features.shape)
