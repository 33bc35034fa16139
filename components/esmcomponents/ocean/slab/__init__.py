"""A mixed layer over three deeper layers, with thermodynamic sea ice."""
