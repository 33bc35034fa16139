"""Files that are shaped like a CDS download of ERA5, with made-up values."""

import zlib
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd

# Each variable's mean, spread and units.
VARIABLES = {
    "u10": (0, 6, "m s**-1"),
    "v10": (0, 5, "m s**-1"),
    "z": (800, 700, "m**2 s**-2"),
    "ttr": (-8e5, 9e4, "J m**-2"),
}
PIECES = 4  # Chunks along each axis of a month's file.


def write_months(folder: Path, first: str, months: int, rows: int = 721, compressed: bool = True) -> str:
    """Writes 6-hourly u10, v10, z at 1000 hPa and ttr, a file for each month. Returns the pattern that finds them."""
    folder.mkdir(parents=True, exist_ok=True)
    chunk = (31, -(-rows // PIECES), -(-(2 * rows - 2) // PIECES))
    blocks = {name: _block(chunk, mean, spread) for name, (mean, spread, _) in VARIABLES.items()}
    stored = {name: _deflated(block) if compressed else block.tobytes() for name, block in blocks.items()}
    for month in pd.period_range(first, periods=months, freq="M"):
        path = folder / f"era5-{month}.nc"
        _lay_out(path, month, rows, chunk, compressed)
        with h5py.File(path, "r+") as file:  # Every chunk is the same, which makes a year quick to write.
            for name, content in stored.items():
                for where in file[name].iter_chunks():
                    file[name].id.write_direct_chunk([part.start for part in where], content)
    return str(folder / "*.nc")


def as_forcing(path: str) -> list[str]:
    """Overrides that drive the example `benchmark` with the paper's fields, from these files."""
    return [f"components.atmosphere={{type: replay, path: {path}}}", "components.ocean.forcing=[ws10, z1000, olr]"]


def _block(shape: tuple[int, ...], mean: float, spread: float) -> np.ndarray:
    """Waves with a little noise, in 16 bits as ERA5 is. They deflate to 45% of their size, much as ERA5 does."""
    time, row, column = np.indices(shape, sparse=True)
    waves = np.sin(column / 19 + time / 5) + np.cos(row / 23 - time / 7)
    values = waves + 0.02 * np.random.default_rng(0).standard_normal(shape)
    unit = 2.0 ** np.floor(np.log2(spread / 4096))
    return (np.round((mean + spread * values) / unit) * unit).astype("f4")


def _deflated(block: np.ndarray) -> bytes:
    return zlib.compress(block.view("u1").reshape(-1, 4).T.tobytes(), 1)


def _lay_out(path: Path, month: pd.Period, rows: int, chunk: tuple[int, ...], compressed: bool) -> None:
    first = int(month.start_time.timestamp())
    axes = {
        "valid_time": (first + 21600 * np.arange(4 * month.days_in_month), "seconds since 1970-01-01"),
        "pressure_level": (np.array([1000.0]), "hPa"),
        "latitude": (np.linspace(90, -90, rows), "degrees_north"),
        "longitude": (np.linspace(0, 360, 2 * rows - 2, endpoint=False), "degrees_east"),
    }
    with netCDF4.Dataset(path, "w") as file:
        for name, (values, units) in axes.items():
            file.createDimension(name, len(values))
            file.createVariable(name, values.dtype, name)[:] = values
            file[name].units = units
        for name, (_, _, units) in VARIABLES.items():
            dims = [dim for dim in axes if dim != "pressure_level" or name == "z"]
            sizes = (chunk[0], 1, *chunk[1:]) if name == "z" else chunk
            options = {"zlib": compressed, "complevel": 1, "shuffle": compressed, "fill_value": np.float32("nan")}
            file.createVariable(name, "f4", dims, chunksizes=sizes, **options).units = units
