"""`export`: a run's streams as NetCDF files that follow CF and that cdo reads."""

import os
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

from esmdriver import files
from esmdriver.analysis.stored import streams_with_records
from esmdriver.errors import InputError, RunError
from esmdriver.rundir import ownership
from esmdriver.rundir.results import Run, open_run

BLOCK_BYTES = 1 << 26  # What is copied at a time.


def export(
    run: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, streams: Sequence[str] = ()
) -> list[Path]:
    """Writes `NAME.nc` for each stream into `output`, by default the run's folder `export`, and returns the paths.

    cdo cannot read members that have depth or lie on HEALPix, so those get a file each, `NAME.member000.nc`. Each
    start of a campaign gets a folder.
    """
    results = open_run(run)
    folder, paths = Path(output or results.directory / "export"), []
    for name in streams or results:
        results.settings(name)
        for own in (stream.run for stream in streams_with_records(results, name)):
            dataset = own.open(name, decode_times=False, chunks=None)
            home = folder if own is results else folder / own.directory.name
            for suffix, part in _parts(_conventional(dataset, own)):
                paths.append(_write(part, home / f"{name}{suffix}.nc"))
    if not paths:
        raise InputError(f"{results.directory} has no complete record to export.")
    return paths


def _conventional(stored: xr.Dataset, run: Run) -> xr.Dataset:
    """HEALPix becomes cells with corners, which tools that predate its grid mapping can regrid and weight."""
    dataset = stored.reset_coords([name for name in ["wet_area"] if name in stored.coords]).copy()
    dataset.attrs |= {
        "Conventions": "CF-1.11",
        "history": f"Exported by esmdriver {version('esmdriver')} from {run.directory.name}.",
    }
    if "crs" in dataset:
        import hpgeom

        nside = int(dataset.crs.healpix_nside)
        lon, lat = (corners.reshape(-1, 4) for corners in hpgeom.boundaries(nside, dataset.cell.values))
        lon = (
            np.where(abs(lat) > 89.9999, 0, (lon - dataset.lon.values[:, None] + 180) % 360 - 180)
            + dataset.lon.values[:, None]
        )
        dataset = dataset.drop_vars(["crs", "cell"]).assign(
            lat_bnds=(("cell", "corner"), lat),
            lon_bnds=(("cell", "corner"), lon),
            healpix_index=("cell", stored.cell.values, {"long_name": f"nested HEALPix index at nside {nside}"}),
        )
        for axis in ("lat", "lon"):
            dataset[axis].attrs["bounds"] = f"{axis}_bnds"
        # CF wants any axis other than time, depth, latitude and longitude to come before depth.
        dataset = dataset.transpose("time", "member", "cell", ..., missing_dims="ignore")
    for name, array in dataset.variables.items():
        array.attrs.pop("grid_mapping", None)
        if "cell" in array.dims and name not in ("lat", "lon", "lat_bnds", "lon_bnds"):
            array.attrs["coordinates"] = "lat lon"
        if "realization: " in (methods := array.attrs.get("cell_methods", "")):
            array.attrs["cell_methods"] = methods.replace(" realization: ", " (then over members, ") + ")"
        if array.attrs.get("units") == "K":
            array.attrs.setdefault(
                "units_metadata", f"temperature: {'difference' if str(name).endswith('_std') else 'on_scale'}"
            )
    if run.calendar.name in ("standard", "proleptic_gregorian", "julian"):
        dataset.time.attrs["units_metadata"] = "leap_seconds: none"
    return dataset


def _parts(dataset: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    def without_idle_axes(part: xr.Dataset) -> xr.Dataset:
        used = {dim for array in part.data_vars.values() for dim in array.dims}
        return part.drop_dims(set(part.dims) - used)

    timed = [name for name, array in dataset.data_vars.items() if "time" in array.dims and name != "time_bnds"]
    axes = {name: [str(dim) for dim in dataset[name].dims] for name in timed}
    deep = [name for name, dims in axes.items() if dims[1:2] == ["member"] and dims[2:3] not in ([], ["lat"])]
    if len(deep) < len(timed):
        yield "", without_idle_axes(dataset.drop_vars(deep))
    for member in range(dataset.sizes["member"] if deep else 0):
        own = dataset.drop_vars(set(timed) - set(deep)).isel(member=member, drop=True)
        yield f".member{member:03d}", without_idle_axes(own).assign_attrs(realization=np.int32(member))


def _write(dataset: xr.Dataset, path: Path) -> Path:
    ownership.require_ours(path, "export", "Name another --output.", dataset.attrs["run_id"])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as aside, netCDF4.Dataset(aside, "w") as file:
            _fill(file, dataset)
            file.setncatts(ownership.seal_of(file))
    except ValueError as error:  # A chunk fails its checksum.
        raise InputError(
            f"Cannot read the stream {path.stem} for {path}: {error}. `esmdriver report` names the damaged record."
        ) from None
    except (OSError, RuntimeError) as error:
        raise RunError(f"Exporting to {path} failed: {error}.") from None
    return path


def _fill(file: netCDF4.Dataset, dataset: xr.Dataset) -> None:
    file.setncatts(dataset.attrs)
    for dim, size in dataset.sizes.items():
        file.createDimension(str(dim), None if dim == "time" else size)
    for name, array in dataset.variables.items():
        field = array.dtype == np.float32
        # A chunk is one map, which is what cdo reads at a time.
        space = [
            size if dim in ("lat", "lon") or "cell" in array.dims[1 : k + 1] else 1
            for k, (dim, size) in enumerate(array.sizes.items())
        ]
        chunks = space if field and np.prod(space) > 1024 else [min(size, 1024) for size in array.shape]
        stored = file.createVariable(
            str(name),
            array.dtype.name,
            tuple(map(str, array.dims)),
            chunksizes=chunks or None,
            fill_value=np.nan if field else False,
        )
        stored.setncatts(array.attrs)
        stored.set_auto_mask(False)
        step = max(1, BLOCK_BYTES * len(array) // array.nbytes)
        for first in range(0, len(array), step):
            stored[first : min(first + step, len(array))] = array[first : first + step].values
