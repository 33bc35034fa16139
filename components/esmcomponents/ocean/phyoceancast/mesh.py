"""The icosahedral mesh, its maps to and from a grid, and its neighbourhoods."""

import itertools
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.spatial import ConvexHull, KDTree

from esmdriver.grids.shapes import Grid

TILE = 64  # The most nodes whose attention is computed together.


@dataclass(frozen=True)
class Tiling:
    """The mesh's nodes in tiles, for attention. Lists that are short are filled up with repeats, which nothing sees."""

    queries: np.ndarray  # `(tile, query)`: each tile's nodes.
    keys: np.ndarray  # `(tile, key)`: the nodes within reach of any of them.
    visible: np.ndarray  # `(tile, query, key)`: which of those each may see.


class Mesh:
    """The mesh of SGAN-MOC: an icosahedron whose edges are halved `level` times.

    `nodes` are unit vectors, `faces` triples of their indices, and `edges` pairs.
    """

    def __init__(self, level: int) -> None:
        golden = (1 + 5**0.5) / 2
        corners = [np.roll([0, a, b * golden], k) for a, b, k in itertools.product((-1, 1), (-1, 1), range(3))]
        nodes = _unit(np.array(corners))
        for _ in range(level):
            edges = _edges(ConvexHull(nodes).simplices)
            midpoints = _unit(nodes[edges].sum(1))
            nodes = np.concatenate([nodes, midpoints])
        # In a k-d tree's order, runs of nodes lie close together. Sorting makes the order the same everywhere.
        rounded = nodes.round(9)
        self.nodes = nodes[_tree_order(rounded, np.lexsort(rounded.T))]
        self.faces = ConvexHull(self.nodes).simplices
        self.edges = _edges(self.faces)

    def from_grid(self, grid: Grid) -> csr_array:
        """Returns the map that makes each node a mean of nearby cells, by area and by a Gaussian of their distance."""
        starts, ends = self.nodes[self.edges.T]
        spacing = np.linalg.norm(starts - ends, axis=1).max()
        radius = min(2, max(0.75 * spacing, np.sqrt(grid.area.max())))
        pairs = KDTree(self.nodes).sparse_distance_matrix(KDTree(grid.xyz), radius, output_type="ndarray")
        nodes, cells, chords = pairs["i"], pairs["j"], pairs["v"]
        angle = 2 * np.arcsin(chords.clip(0, 2) / 2)
        values = grid.area[cells] * np.exp(-2 * (angle / radius) ** 2)
        weights = csr_array((values, (nodes, cells)), shape=(len(self.nodes), grid.cells))
        return diags_array(1 / weights.sum(1)) @ weights

    def to_grid(self, grid: Grid) -> csr_array:
        """Returns the map that interpolates to each cell, by barycentric coordinates in the face that holds it."""
        corners = self.nodes[self.faces]
        _, candidates = KDTree(_unit(corners.sum(1))).query(grid.xyz, 6)
        coordinates = np.einsum("cj,cfjk->cfk", grid.xyz, np.linalg.inv(corners)[candidates])
        cells = np.arange(grid.cells)
        holder = coordinates.min(2).argmax(1)  # Only in that face is no coordinate negative.
        weights = coordinates[cells, holder]
        weights = weights / weights.sum(1, keepdims=True)
        indices = (np.repeat(cells, 3), self.faces[candidates[cells, holder]].ravel())
        return csr_array((weights.ravel(), indices), shape=(grid.cells, len(self.nodes)))

    def tiling(self, hops: int) -> Tiling:
        """Returns the tiles for an attention that reaches so many edges from each node."""
        reach = self._reach(hops)
        tiles = _halves(np.arange(len(self.nodes)))
        query_count = max(map(len, tiles))
        queries = [np.resize(nodes, query_count) for nodes in tiles]
        keys = [np.unique(reach[nodes].indices) for nodes in queries]
        key_count = 16 * math.ceil(max(map(len, keys)) / 16)
        visible = [
            np.pad(reach[own][:, near].toarray(), ((0, 0), (0, key_count - len(near))))
            for own, near in zip(queries, keys)
        ]
        return Tiling(
            queries=np.stack(queries),
            keys=np.stack([np.resize(nodes, key_count) for nodes in keys]),
            visible=np.stack(visible),
        )

    def _reach(self, hops: int) -> csr_array:
        """`[node, node]`: True for the pairs that are at most `hops` edges apart."""
        count = len(self.nodes)
        identity = eye_array(count, dtype=bool)
        edges = csr_array((np.ones(len(self.edges), bool), tuple(self.edges.T)), shape=(count, count))
        one_hop = edges + edges.T + identity
        reach = csr_array(identity)
        for _ in range(hops):
            reach = reach @ one_hop
        return reach


@cache
def mesh_of(level: int) -> Mesh:
    """Returns the mesh of that level, which is built only once."""
    return Mesh(level)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _edges(faces: np.ndarray) -> np.ndarray:
    sides = faces[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2)
    return np.unique(np.sort(sides), axis=0)


def _halves(nodes: np.ndarray) -> list[np.ndarray]:
    """Halves a run of nodes until each part fits in a tile."""
    if len(nodes) <= TILE:
        return [nodes]
    return [tile for half in np.array_split(nodes, 2) for tile in _halves(half)]


def _tree_order(points: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Sorts the points in `order` along their widest axis, and then each half along its own, as a k-d tree does."""
    if len(order) <= TILE:
        return order
    widest = np.ptp(points[order], axis=0).round(6).argmax()
    order = order[points[order, widest].argsort(stable=True)]
    return np.concatenate([_tree_order(points, half) for half in np.array_split(order, 2)])
