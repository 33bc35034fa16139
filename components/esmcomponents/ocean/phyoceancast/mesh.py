"""The icosahedral mesh, its maps to and from a grid, and its neighbourhoods."""

import itertools
from functools import cache

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.spatial import ConvexHull, KDTree

from esmdriver.grids.shapes import Grid

TILE = 64  # The most nodes whose attention is computed together.


class Mesh:
    """An icosahedron whose edges are halved `level` times. `nodes` are unit vectors, and `faces` triples of them."""

    def __init__(self, level: int) -> None:
        golden = (1 + 5**0.5) / 2
        corners = [np.roll([0, a, b * golden], k) for a, b, k in itertools.product((-1, 1), (-1, 1), range(3))]
        nodes = _unit(np.array(corners))
        for _ in range(level):
            nodes = np.concatenate([nodes, _unit(nodes[_edges(ConvexHull(nodes).simplices)].sum(1))])
        # In a k-d tree's order, runs of nodes lie close together. Sorting makes the order the same everywhere.
        self.nodes = nodes[_bisected(nodes.round(9), np.lexsort(nodes.round(9).T))]
        self.faces = ConvexHull(self.nodes).simplices
        self.edges = _edges(self.faces)

    def from_grid(self, grid: Grid) -> csr_array:
        """Each node is a mean of the cells near it, by their area and by a Gaussian of their geodesic distance."""
        spacing = np.linalg.norm(np.subtract(*self.nodes[self.edges.T]), axis=1).max()
        radius = min(2, max(0.75 * spacing, np.sqrt(grid.area.max())))
        pairs = KDTree(self.nodes).sparse_distance_matrix(KDTree(grid.xyz), radius, output_type="ndarray")
        angle = 2 * np.arcsin(pairs["v"].clip(0, 2) / 2)
        values = grid.area[pairs["j"]] * np.exp(-2 * (angle / radius) ** 2)
        weights = csr_array((values, (pairs["i"], pairs["j"])), shape=(len(self.nodes), grid.cells))
        return diags_array(1 / weights.sum(1)) @ weights

    def to_grid(self, grid: Grid) -> csr_array:
        """Each cell by its barycentric coordinates in the triangle that holds it."""
        corners = self.nodes[self.faces]
        _, near = KDTree(_unit(corners.sum(1))).query(grid.xyz, 6)
        shares = np.einsum("cj,cfjk->cfk", grid.xyz, np.linalg.inv(corners)[near])
        cells, best = np.arange(grid.cells), shares.min(2).argmax(1)
        shares = shares[cells, best] / shares[cells, best].sum(1, keepdims=True)
        places = np.repeat(cells, 3), self.faces[near[cells, best]].ravel()
        return csr_array((shares.ravel(), places), shape=(grid.cells, len(self.nodes)))

    def tiles(self, hops: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each tile: its nodes, the nodes within `hops` edges of any of them, and which of those each may see.

        Lists that are short are filled up with repeats, which nothing sees.
        """
        count = len(self.nodes)
        step = csr_array((np.ones(len(self.edges), bool), tuple(self.edges.T)), shape=(count, count))
        step, reach = step + step.T + eye_array(count, dtype=bool), csr_array(eye_array(count, dtype=bool))
        for _ in range(hops):
            reach = reach @ step
        own = _halves(np.arange(count))
        own = [np.resize(nodes, max(map(len, own))) for nodes in own]
        near = [np.unique(reach[nodes].indices) for nodes in own]
        size = -(-max(map(len, near)) // 16) * 16
        seen = [np.pad(reach[a][:, b].toarray(), ((0, 0), (0, size - len(b)))) for a, b in zip(own, near)]
        return np.stack(own), np.stack([np.resize(nodes, size) for nodes in near]), np.stack(seen)


@cache
def mesh_of(level: int) -> Mesh:
    return Mesh(level)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _edges(faces: np.ndarray) -> np.ndarray:
    return np.unique(np.sort(faces[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2)), axis=0)


def _halves(nodes: np.ndarray) -> list[np.ndarray]:
    return [nodes] if len(nodes) <= TILE else [tile for half in np.array_split(nodes, 2) for tile in _halves(half)]


def _bisected(points: np.ndarray, order: np.ndarray) -> np.ndarray:
    if len(order) <= TILE:
        return order
    along = points[order, np.ptp(points[order], axis=0).round(6).argmax()]
    return np.concatenate([_bisected(points, half) for half in np.array_split(order[along.argsort(stable=True)], 2)])
