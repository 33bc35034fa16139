"""Grids, and the sparse matrices between them."""
