"""Grids, and the sparse matrices between them.

`shapes` has the kinds of grid, and `mesh` and `cells` make one from an ocean model's coordinates. `overlap` finds the
areas that two grids share, with `polygons` and `neighbours` for meshes, and `regrid` turns those into a regridding.
`boxes` and `points` weight the cells of a region. `cf` describes a grid as a store holds it.
"""
