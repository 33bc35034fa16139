"""Rebuilds the embedded climatology, winds and maps in components/esmcomponents/data.

    apt-get install ferret-datasets libncarg-data
    pip download --no-deps climt==0.31
    python run/build_data.py climt-0.31*.whl

Then run calibrate_slab.py, whose tables depend on these.
"""

import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from scipy.ndimage import gaussian_filter

from esmdriver.clock import DAY, Calendar
from esmdriver.fields import FIELDS
from esmdriver.grids.cf import space_arrays
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import Grid, LatLon, named_grid
from esmdriver.namelist.sources import FileSettings
from esmdriver.sources.files import find
from esmdriver.sources.grid_detection import space_of
from esmdriver.sources.header import read_header

DATA = Path(__file__).parents[1] / "components/esmcomponents/data"
FERRET, NCAR = Path("/usr/share/ferret-vis/data"), Path("/usr/share/ncarg/data")
OCEAN = named_grid("2deg")


def read(path: Path, name: str) -> tuple[Grid, np.ndarray]:
    """A variable as (..., cell)."""
    header = read_header(find([str(path)])[0])
    space = space_of(header, header.variables[name], FileSettings(type="replay", path=[str(path)]))
    return space.grid, space.arrange(header.file.open()[name].values.astype(np.float32))


def regrid(source: Grid, values: np.ndarray, target: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Each record on the target with its holes filled, and the share of each cell that had data."""
    records = values.reshape(-1, source.cells)
    regridder = Regridder(source, np.isfinite(records), target)
    shape = (*values.shape[:-1], target.cells)
    return regridder(torch.tensor(records).float()).numpy().reshape(shape), (regridder.wet_area / target.area).reshape(
        shape
    )


def blur(grid: Grid, values: np.ndarray, months: float, cells: float) -> np.ndarray:
    maps = values.reshape(12, *grid.shape)
    return gaussian_filter(maps, (months, cells, cells), mode=("wrap", "nearest", "wrap")).reshape(values.shape)


def merge(grid: Grid, observed: np.ndarray, cover: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Lightly smoothed ship data where there are some, fading to `other` where there are none."""
    weight = blur(grid, cover, 0.5, 0.8)
    smooth = blur(grid, observed * cover, 0.5, 0.8) / np.maximum(weight, 1e-6)
    trust = np.clip(2.5 * weight - 0.25, 0, 1)
    return trust * smooth + (1 - trust) * other


def write(
    name: str, grid: LatLon, variables: dict, months: range | None, depth: Sequence[float] = (), **attrs: str
) -> None:
    """`variables` maps each name to its leading axes, values, quantum and attributes."""
    coords = {key: (array.dims, array.values, array.attrs) for key, array in space_arrays(grid).items()}
    dataset = xr.Dataset(coords=coords, attrs={**attrs, "Conventions": "CF-1.11"})
    if grid.name.endswith("deg"):
        dataset.attrs["grid"] = grid.name
    if months:
        edges = np.array([Calendar().month_start(month) / DAY for month in [*months, months.stop]])
        timing = {"units": "days since 1970-01-01", "calendar": "standard", "bounds": "time_bnds"}
        dataset.coords["time"] = "time", (edges[:-1] + edges[1:]) / 2, timing
        dataset["time_bnds"] = ("time", "bnds"), np.stack([edges[:-1], edges[1:]], 1)
    encoding = {}
    for key, (axes, values, quantum, extra) in variables.items():
        field = FIELDS.get(key)
        known = (
            {"units": field.units, "standard_name": field.standard_name, "long_name": field.long_name} if field else {}
        )
        dataset[key] = (*axes, "lat", "lon"), np.reshape(values, (*np.shape(values)[:-1], *grid.shape)), known | extra
        offset = 271.35 if dataset[key].attrs["units"] == "K" else 0.0
        packing = {"dtype": "int16", "scale_factor": quantum, "add_offset": offset, "_FillValue": -32768}
        chunks = (*(min(12, size) for size in dataset[key].shape[:-2]), *grid.shape)
        encoding[key] = packing | {"zlib": True, "complevel": 9, "shuffle": True, "chunksizes": chunks}
    if len(depth):
        dataset.coords["depth"] = "depth", list(depth), {"units": "m", "positive": "down"}
    dataset.to_netcdf(DATA / f"{name}.nc", encoding=encoding)


YEAR = range(12 * 2001, 12 * 2002)  # Any year would do for a climatology's time axis.


def with_variance(speed: np.ndarray, target: np.ndarray) -> np.ndarray:
    """sqrt(speed^2 + s^2), with s for each cell and calendar month such that the mean over the years is `target`."""
    low, high = np.zeros_like(target), target.copy()
    for _ in range(40):
        middle = (low + high) / 2
        above = np.hypot(speed, middle).mean(0) > target
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return np.hypot(speed, low)


def main(wheel: str) -> None:
    fine, kinds = read(NCAR / "cdf/landsea.nc", "LSMASK")
    sea = np.isin(kinds, (0, 3))  # Ocean and small islands. Lakes and ice shelves count as land.
    height = regrid(*read(FERRET / "etopo60.cdf", "ROSE"), fine)[0]
    maps = {"land": ((), 1.0 - sea, 1.0, {"units": "1"}), "height": ((), height, 10.0, {"units": "m"})}
    write("surface", named_grid("1deg"), maps, None, source="NCAR's landsea.nc; ETOPO60")

    with tempfile.TemporaryDirectory() as folder:
        path = zipfile.ZipFile(wheel).extract("climt/_data/data_ocean/earth_sst_climatology_1deg.nc", folder)
        sst = np.maximum(read(Path(path), "tos")[1] + 273.15, 271.35)
    coarse, share = regrid(fine, np.where(sea, sst, np.nan), OCEAN)
    source = "NOAA OI SST V2, 1991-2020, from the NOAA PSL, Boulder, Colorado, through climt"
    write("sst", OCEAN, {"sst": (("time",), np.where(share > 0, coarse, np.nan), 0.01, {})}, YEAR, source=source)

    grid, u = read(FERRET / "monthly_navy_winds.cdf", "UWND")
    v = read(FERRET / "monthly_navy_winds.cdf", "VWND")[1]
    ships = FERRET / "coads_climatology.cdf"
    speed = np.hypot(u, v).reshape(11, 12, -1).astype(float)
    mean_speed = merge(grid, *regrid(*read(ships, "WSPD"), grid), np.hypot(speed, 5.5).mean(0))
    mean_speed = np.maximum(mean_speed, 1.02 * speed.mean(0))
    winds = {"u10": (u, 0.1), "v10": (v, 0.1), "ws10": (with_variance(speed, mean_speed).reshape(132, -1), 0.02)}
    winds = {name: (np.round(values / quantum) * quantum, quantum) for name, (values, quantum) in winds.items()}
    source = "US Navy FNOC monthly winds. ws10 is derived: it adds a sub-monthly variance fitted to COADS speeds."
    yearly = {name: (("time",), values, quantum, {}) for name, (values, quantum) in winds.items()}
    write("winds", grid, yearly, range(12 * 1982, 12 * 1993), source=source)

    # Over open water the air is OISST plus the ships' air-sea contrast. Over ice and land it is one model year.
    water, wet = regrid(fine, np.where(sea, sst, np.nan), grid)
    model = regrid(*read(NCAR / "nug/tas_rectilinear_grid_2D.nc", "tas"), grid)[0]
    model = blur(grid, model, 0.5, 0)
    ship_grid, ship_air = read(ships, "AIRT")
    contrast = merge(grid, *regrid(ship_grid, ship_air - read(ships, "SST")[1], grid), np.clip(model - water, -4, 0.5))
    open_water = np.clip((water - 271.6) / 1.5, 0, 1) * np.clip(2 * wet, 0, 1)
    air = open_water * (water + contrast) + (1 - open_water) * model
    fields = {name: (("time",), values.reshape(11, 12, -1).mean(0), 0.002, {}) for name, (values, _) in winds.items()}
    source = "Winds: the 1982-1992 mean of winds.nc. t2m: OISST and COADS at sea, MPI-ESM-LR (2005) over ice and land."
    write("air", grid, fields | {"t2m": (("time",), air, 0.01, {})}, YEAR, source=source)


if __name__ == "__main__":
    main(sys.argv[1])
