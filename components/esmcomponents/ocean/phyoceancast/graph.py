"""SGAN-MOC: an encoder for each variable, and attention between nearby nodes of a mesh on the sphere."""

import math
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
    """SGAN-MOC's encoder of one variable: a cascade of convolutions whose reach grows."""

    def __init__(self, levels: int, width: int) -> None:
        super().__init__()
        self.lift = Dense(levels, width)
        self.near = nn.ModuleList(Axial(width, 3, dilation, activated=True) for dilation in DILATIONS)
        self.mix = nn.ModuleList(Dense(width, width) for _ in DILATIONS)

    def forward(self, x: Tensor) -> Tensor:
        """Returns the sum of the features at all scales."""
        hidden = self.lift(x)
        for near, mix in zip(self.near, self.mix):
            hidden = mix(near(hidden), skip=hidden)
        return hidden


class MeshAttention(nn.Module):
    """SGAN-MOC's attention between the nodes that lie within some hops of each other on the mesh.

    A tile of nodes attends, under a mask, to all that any of them can see.
    """

    mask: Tensor

    def __init__(self, level: int, hops: int) -> None:
        super().__init__()
        mesh = mesh_of(level)
        tiling = mesh.tiling(hops)
        self._gather_queries = _gather(tiling.queries.ravel(), len(mesh.nodes))
        self._gather_keys = _gather(tiling.keys.ravel(), len(mesh.nodes))
        _, first_of_node = np.unique(tiling.queries.ravel(), return_index=True)
        self._gather_nodes = _gather(first_of_node, tiling.queries.size)
        mask = torch.tensor(np.where(tiling.visible, 0, -np.inf), dtype=torch.float32)
        self.register_buffer("mask", mask[:, None], persistent=False)

    def forward(self, queries: Tensor, keys_and_values: Tensor, heads: int) -> Tensor:
        """Returns the attention's result for each node, as `(batch, node, channel)`."""

        def by_tile_and_head(x: Tensor) -> Tensor:
            return x.unflatten(2, (heads, -1)).unflatten(1, (len(self.mask), -1)).transpose(2, 3)

        queries = by_tile_and_head(self._gather_queries.apply_channels_last(queries))
        keys, values = map(by_tile_and_head, self._gather_keys.apply_channels_last(keys_and_values).chunk(2, 2))
        attended = torch.stack([attend(q, k, v, self.mask).transpose(1, 2) for q, k, v in zip(queries, keys, values)])
        return self._gather_nodes.apply_channels_last(attended.flatten(1, 2).flatten(2))


def _gather(indices: np.ndarray, count: int) -> Sparse:
    """The matrix that picks these of `count` entries."""
    size = len(indices)
    return Sparse(csr_array((np.ones(size), (np.arange(size), indices)), shape=(size, count)))


class Layer(nn.Module):
    """One transformer layer of SGAN-MOC, on the nodes of the mesh."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.Parameter(torch.zeros(2, 2, 1, width))  # The gain and shift of each of the two layer norms.
        self.query = Dense(width, width)
        self.key_and_value = Dense(width, 2 * width)
        self.out = Dense(width, width)
        self.channel = Dense(width, 4 * width, width)

    def forward(self, x: Tensor, attention: MeshAttention) -> Tensor:
        """Adds the attention's update, and then that of the channels."""
        normed = noise_norm(x, *self.norms[0])
        x = self.out(attention(self.query(normed), self.key_and_value(normed), self.heads), skip=x)
        return self.channel(noise_norm(x, *self.norms[1]), skip=x)


class GraphModule(nn.Module):
    """The paper's SGAN-MOC: it encodes each variable, moves to the mesh, attends there, and returns to the grid."""

    position_encoding: Tensor

    def __init__(self, settings: Graph, grid: Grid, levels: Sequence[int], features: int) -> None:
        super().__init__()
        mesh = mesh_of(settings.mesh)
        width = settings.width
        encoded_width = len(levels) * settings.encoder
        self._levels = list(levels)
        self._to_mesh = Sparse(mesh.from_grid(grid))
        self._to_grid = Sparse(mesh.to_grid(grid))
        self.encoders = nn.ModuleList(Encoder(count, settings.encoder) for count in levels)
        self.place_weight = nn.Parameter(torch.tensor(0.5))  # Alpha: the weight of the position encoding.
        self.enter = Dense(encoded_width, features, width)
        self.enter_features = Dense(features, width)
        self.attention = MeshAttention(settings.mesh, settings.hops)
        self.layers = nn.ModuleList(Layer(width, settings.heads) for _ in range(settings.layers))
        self.leave = Dense(width, features)
        self.direct = Dense(encoded_width, features)  # It bypasses the mesh, which is coarser than the grid.
        self.register_buffer("position_encoding", _position_encoding(grid, settings.encoder), persistent=False)

    def forward(self, frames: Tensor, features: Tensor) -> Tensor:
        """Adds to `features` what it makes of `(batch, 2, row, column, channel)`."""
        position = self.place_weight * self.position_encoding
        variables = frames.flatten(0, 1).split(self._levels, -1)
        by_frame = (encoder(x).float().unflatten(0, (-1, 2)) for encoder, x in zip(self.encoders, variables))
        encoded = torch.cat([x[:, 0] + x[:, 1] + position for x in by_frame], -1)

        nodes = self.enter_features(self._to_mesh.apply_channels_last(features.flatten(1, 2)))
        nodes = self.enter(self._to_mesh.apply_channels_last(encoded.flatten(1, 2)), skip=nodes).float()
        for layer in self.layers:
            nodes = layer(nodes, self.attention)
        return self.direct(encoded, skip=features) + self._to_grid.apply_channels_last(self.leave(nodes)).view(
            features.shape
        )


def _position_encoding(grid: Grid, width: int) -> Tensor:
    """`(row, column, width)`: sines and cosines of multiples of the latitude, and then of the longitude."""
    half = math.ceil(width / 2)
    channel = np.arange(width)
    degrees = np.where(channel < half, grid.lat[:, None], grid.lon[:, None])
    multiple, is_cosine = np.divmod(channel % half, 2)
    angle = np.radians(degrees) * (1 + multiple) + is_cosine * np.pi / 2
    return torch.tensor(np.sin(angle), dtype=torch.float32).view(*grid.shape, -1)
