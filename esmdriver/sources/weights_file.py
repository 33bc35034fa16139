"""Reads the regridding weights that ESMF, SCRIP or cdo made."""

from functools import cache

import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from esmdriver.errors import InputError
from esmdriver.grids.shapes import Mapped
from esmdriver.sources import files
from esmdriver.sources.regular import from_points

_WEIGHT_NAMES = {
    "ESMF": ("S", "row", "col", "yc_a", "xc_a", "yc_b", "xc_b"),
    "SCRIP": (
        "remap_matrix",
        "dst_address",
        "src_address",
        *(f"{end}_grid_center_{axis}" for end in ("src", "dst") for axis in ("lat", "lon")),
    ),
}


@cache
def read_weights(file: files.File) -> Mapped:
    def degrees(variable: xr.DataArray) -> np.ndarray:
        return np.degrees(variable.values) if variable.attrs.get("units") == "radians" else variable.values

    with file.attempt(file.open) as dataset:
        keys = next((keys for keys in _WEIGHT_NAMES.values() if set(keys) <= set(dataset.variables)), None)
        if keys is None or dataset[keys[0]].size != dataset[keys[1]].size:
            raise InputError(f"{file.location} is not a file of first-order ESMF or SCRIP weights, with cell centres.")
        weights, rows, columns = (dataset[key].values.ravel() for key in keys[:3])
        if dataset.attrs.get("normalization") == "fracarea":  # Undone, so that a half-dry cell counts by half.
            weights = (
                weights * dataset["frac_b" if "frac_b" in dataset else "dst_grid_frac"].values[rows.astype(int) - 1]
            )
        lat, lon, *destination = (degrees(dataset[key]).astype(float).ravel() for key in keys[3:])
    found = from_points(destination[0], destination[1], file.location)
    if found is None:
        raise InputError(f"The weights in {file.location} must lead to a lat-lon, Gaussian or HEALPix grid.")
    matrix = csr_array(
        (weights, (rows.astype(int) - 1, columns.astype(int) - 1)), shape=(len(destination[0]), len(lat))
    )
    return Mapped(lat, lon % 360, found[0], matrix[found[1]])
