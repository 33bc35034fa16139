"""Made-up files that are laid out as Copernicus delivers GLORYS12: one for each day, packed, chunked and deflated."""

import itertools
import shutil
from pathlib import Path

import deflate
import h5py
import netCDF4
import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

from esmcomponents.geography import land_fraction
from esmdriver.grids.shapes import named_grid

DEPTH = (
    *(0.494025, 1.541375, 2.645669, 3.819495, 5.078224, 6.440614, 7.92956, 9.572997, 11.405, 13.46714, 15.81007),
    *(18.49556, 21.59882, 25.21141, 29.44473, 34.43415, 40.34405, 47.37369, 55.76429, 65.80727, 77.85385, 92.32607),
    *(109.7293, 130.666, 155.8507, 186.1256, 222.4752, 266.0403, 318.1274, 380.213, 453.9377, 541.0889, 643.5668),
    *(763.3331, 902.3393, 1062.44, 1245.291, 1452.251, 1684.284, 1941.893, 2225.078, 2533.336, 2865.703, 3220.82),
    *(3597.032, 3992.484, 4405.224, 4833.291, 5274.784, 5727.917),
)
FILL = -32767
FIRST_DAY = pd.Timestamp("1993-01-01")
# Each variable's units, scale and offset, as in the real files. Then its made-up mean, and the size of its eddies.
VARIABLES = {
    "zos": ("m", 0.0003051851, 0, 0, 0.2),
    "thetao": ("degrees_C", 0.0007324442, 21, 14, 1.5),
    "so": ("1e-3", 0.001525925, -0.001525925, 35, 0.3),
    "uo": ("m s-1", 0.0006103702, 0, 0, 0.15),
    "vo": ("m s-1", 0.0006103702, 0, 0, 0.15),
}


def write_glorys(folder: Path, days: int, cells_per_degree: float = 12) -> None:
    """Writes some days. Later ones are copies of the first with other offsets, since deflating takes a minute."""
    folder.mkdir(parents=True)
    paths = [folder / f"mercatorglorys12v1_gl12_mean_{day:%Y%m%d}.nc" for day in pd.date_range(FIRST_DAY, periods=days)]
    lat = np.linspace(-80, 90, round(170 * cells_per_degree) + 1)
    lon = np.arange(360 * cells_per_degree) / cells_per_degree - 180
    _lay_out(paths[0], lat, lon)
    _fill(paths[0], _sea_floor(lat, lon))
    for day, path in enumerate(paths[1:], 1):
        shutil.copy(paths[0], path)
        with netCDF4.Dataset(path, "r+") as file:
            file["time"][0] += 24 * day
            for name in VARIABLES:
                file[name].add_offset += 0.01 * day


def write_era5(folder: Path, days: int, degrees: float = 0.25) -> None:
    """Writes the papers' forcing for the same days, every six hours."""
    folder.mkdir(parents=True)
    coords = {
        "valid_time": pd.date_range(FIRST_DAY, periods=4 * days + 1, freq="6h"),
        "latitude": np.arange(90, -90.01, -degrees),
        "longitude": np.arange(0, 360, degrees),
    }
    shape = [len(axis) for axis in coords.values()]
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    fields = {"u10": (0, 5, "m s**-1"), "v10": (0, 4, "m s**-1"), "t2m": (285, 5, "K"), "msl": (101000, 900, "Pa")}
    data = {name: (tuple(coords), mean + std * noise, {"units": units}) for name, (mean, std, units) in fields.items()}
    xr.Dataset(data, coords).to_netcdf(folder / "single-levels.nc")


def _lay_out(path: Path, lat: np.ndarray, lon: np.ndarray) -> None:
    noon = (FIRST_DAY - pd.Timestamp("1950-01-01")) / pd.Timedelta("1h") + 12
    axes = {
        "time": ([noon], {"units": "hours since 1950-01-01", "calendar": "gregorian"}),
        "depth": (DEPTH, {"units": "m", "positive": "down"}),
        "latitude": (lat, {"units": "degrees_north"}),
        "longitude": (lon, {"units": "degrees_east"}),
    }
    with netCDF4.Dataset(path, "w") as file:
        file.title = "daily mean fields from Global Ocean Physics Analysis and Forecast updated Daily"
        for name, (values, attrs) in axes.items():
            file.createDimension(name, len(values))
            axis = file.createVariable(name, "f4", [name])
            axis.setncatts(attrs | {"standard_name": name})
            axis[:] = values
        for name, (units, scale, offset, _, _) in VARIABLES.items():
            dims = [dim for dim in axes if dim != "depth" or name != "zos"]
            chunks = (
                (1, len(lat) // 3 + 1, len(lon) // 3) if name == "zos" else (1, 7, len(lat) // 6 + 1, len(lon) // 6)
            )
            variable = file.createVariable(name, "i2", dims, "zlib", complevel=1, chunksizes=chunks, fill_value=FILL)
            variable.setncatts({"units": units, "scale_factor": scale, "add_offset": float(offset)})


def _fill(path: Path, floor: np.ndarray) -> None:
    """Writes the chunks directly, which is several times quicker than through the netCDF library."""
    with h5py.File(path, "r+") as file:
        for seed, (name, (_, scale, offset, mean, size)) in enumerate(VARIABLES.items()):
            variable = file[name]
            eddies = (size / scale * _noise(floor.shape, width=12, seed=seed)).astype(np.float32)
            levels_in_chunk = variable.chunks[1] if variable.ndim == 4 else 1
            depths = DEPTH if variable.ndim == 4 else DEPTH[:1]
            for first in range(0, len(depths), levels_in_chunk):
                slab = np.full((levels_in_chunk, *floor.shape), FILL, np.int16)
                for codes, depth in zip(slab, depths[first:]):
                    values = (mean - offset) / scale + eddies * (0.15 + float(np.exp(-depth / 700)))
                    np.copyto(codes, values, "unsafe", where=floor > depth)
                _write_chunks(variable, slab, first)


def _write_chunks(variable: h5py.Dataset, slab: np.ndarray, first_level: int) -> None:
    rows, columns = variable.chunks[-2:]
    for row, column in itertools.product(range(0, slab.shape[1], rows), range(0, slab.shape[2], columns)):
        part = slab[:, row : row + rows, column : column + columns]
        chunk = np.full((len(slab), rows, columns), FILL, np.int16)
        chunk[:, : part.shape[1], : part.shape[2]] = part
        shuffled = chunk.view(np.uint8).reshape(-1, 2).T.tobytes()
        corner = (0, first_level, row, column) if variable.ndim == 4 else (0, row, column)
        variable.id.write_direct_chunk(corner, bytes(deflate.zlib_compress(shuffled, 1)))


def _sea_floor(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Returns depths with the Earth's coasts, then shelves, slopes and rough basins. None reaches the last level."""
    land = land_fraction(named_grid("1deg")).numpy().reshape(180, 360)
    places = np.meshgrid(np.clip(lat + 89.5, 0, 179), (lon - 0.5) % 360, indexing="ij")
    fraction = ndimage.map_coordinates(land, places, order=1, mode="grid-wrap")
    is_sea = fraction + 0.15 * _noise(fraction.shape, width=4, seed=10).clip(-3, 3) < 0.5
    degrees_offshore = ndimage.distance_transform_edt(is_sea) * (lon[1] - lon[0])
    slope = 5 + 100 * degrees_offshore + 4000 * (1 - np.exp(-((degrees_offshore / 2.5) ** 3)))
    return np.where(is_sea, (slope.clip(max=4300) * (1 + 0.2 * _noise(fraction.shape, 20, 11))).clip(5, 5700), 0)


def _noise(shape: tuple[int, ...], width: float, seed: int) -> np.ndarray:
    """Returns smooth noise with a standard deviation of one. `width` is in cells of the real grid."""
    white = np.random.default_rng(seed).standard_normal(shape, np.float32)
    smooth = ndimage.gaussian_filter(white, width * shape[1] / 4320, mode="wrap")
    return smooth / smooth.std()
