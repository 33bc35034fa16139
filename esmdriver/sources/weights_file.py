"""Reads the regridding weights that ESMF, SCRIP or cdo made."""

from dataclasses import astuple, dataclass
from functools import cache

import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from esmdriver.errors import InputError
from esmdriver.grids.shapes import Mapped
from esmdriver.sources import files
from esmdriver.sources.regular import from_points


@dataclass(frozen=True)
class _Format:
    """The names of the variables in a file of weights. Rows and columns count from 1."""

    weights: str
    rows: str
    columns: str
    source_lat: str
    source_lon: str
    target_lat: str
    target_lon: str


_ESMF = _Format("S", "row", "col", "yc_a", "xc_a", "yc_b", "xc_b")
_SCRIP = _Format(
    weights="remap_matrix",
    rows="dst_address",
    columns="src_address",
    source_lat="src_grid_center_lat",
    source_lon="src_grid_center_lon",
    target_lat="dst_grid_center_lat",
    target_lon="dst_grid_center_lon",
)


@cache
def read_weights(file: files.File) -> Mapped:
    """Returns the source grid of a file of weights, which is known by its weights onto the target grid."""
    with file.attempt(file.open) as dataset:
        names = next((names for names in (_ESMF, _SCRIP) if set(astuple(names)) <= set(dataset.variables)), None)
        if names is None or dataset[names.weights].size != dataset[names.rows].size:
            raise InputError(f"{file.location} is not a file of first-order ESMF or SCRIP weights, with cell centres.")
        weights = dataset[names.weights].values.ravel()
        rows = dataset[names.rows].values.ravel().astype(int) - 1
        columns = dataset[names.columns].values.ravel().astype(int) - 1
        if dataset.attrs.get("normalization") == "fracarea":  # Undone, so that a half-dry cell counts by half.
            fraction = dataset["frac_b" if "frac_b" in dataset else "dst_grid_frac"]
            weights = weights * fraction.values[rows]
        source_lat = _degrees(dataset[names.source_lat])
        source_lon = _degrees(dataset[names.source_lon])
        target_lat = _degrees(dataset[names.target_lat])
        target_lon = _degrees(dataset[names.target_lon])

    recognised = from_points(target_lat, target_lon, file.location)
    if recognised is None:
        raise InputError(f"The weights in {file.location} must lead to a lat-lon, Gaussian or HEALPix grid.")
    target, places = recognised
    matrix = csr_array((weights, (rows, columns)), shape=(len(target_lat), len(source_lat)))
    return Mapped(source_lat, source_lon % 360, via=target, weights=matrix[places])


def _degrees(variable: xr.DataArray) -> np.ndarray:
    values = np.degrees(variable.values) if variable.attrs.get("units") == "radians" else variable.values
    return values.astype(float).ravel()
