"""`export`: a run's streams as NetCDF files that follow CF and that cdo reads."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

from esmdriver import files
from esmdriver.errors import InputError, RunError
from esmdriver.rundir import output_checksums, ownership
from esmdriver.rundir.results import NotWritten, Results, Run, open_run

BLOCK_BYTES = 1 << 26  # What is copied at a time.
SMALL_CHUNK = 1024  # Values. A map that is no larger shares its chunk with others.

_OF_THE_GRID = ("lat", "lon", "lat_bnds", "lon_bnds", "wet_area")  # cdo warns if one of these has `coordinates`.


def export(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    streams: Sequence[str] = (),
    grid: str | None = None,
) -> list[Path]:
    """Writes the complete records of a run's streams as NetCDF files that follow CF and that cdo reads.

    Each stream becomes `NAME.nc`. Members that have depth or lie on HEALPix get a file each, `NAME.member000.nc`, since
    cdo cannot read them otherwise. Each run of a campaign or a sweep gets a folder. An earlier export of the same run
    is replaced, and any other file is left alone. The run's stores do not change.

    Args:
        run: The directory of a run, a campaign or a sweep.
        output: The folder to write into. By default, `export` in the run's directory, or `export/GRID` with a `grid`.
        streams: The names of the streams to write. By default, all.
        grid: A grid to put the maps on, such as `"1deg"` or `"hpx32"`. Regridding is conservative over the sea, turns
            vectors, and gives the new cells' `wet_area`. Indices, zonal means and sections stay as they are. By default
            each stream keeps its own grid.

    Returns:
        The paths of the files that were written.

    Raises:
        InputError: If there is no complete record, or a file in the way is not this run's export.
    """
    target = _grid_name(grid)
    results = open_run(run)
    default_root = results.directory / "export"
    if target:
        default_root /= target
    root = Path(output or default_root)
    paths = []
    for name in streams or results:
        results.settings(name)  # It refuses a name that the run does not have.
        for own, stored in _with_records(results, name):
            folder = root / _folder_within(own.directory.relative_to(results.directory))
            stored.attrs["history"] = f"Exported by esmdriver {version('esmdriver')} from {own.directory.name}."
            dataset = _conventional(_regridded(stored, own, name, target), own)
            for suffix, part in _split_for_cdo(dataset):
                paths.append(_write(part, folder / f"{name}{suffix}.nc"))
    if not paths:
        raise InputError(f"{results.directory} has no complete record to export.")
    return paths


def _grid_name(given: str | None) -> str | None:
    """Returns the name of the grid to put maps on, if there is one. Only then does `export` wait for torch's import."""
    if given in (None, "", "native"):
        return None
    from esmdriver.grids.shapes import named_grid

    try:
        named_grid(str(given))
    except ValueError as error:
        raise InputError(f"--grid: {error}.") from None
    return given


def _with_records(results: Results, stream: str) -> list[tuple[Run, xr.Dataset]]:
    """Returns each run that has a complete record of a stream, with those records."""
    results.require_every_start()
    opened = []
    for run in results.runs.values():
        with suppress(NotWritten):
            if stream in run.namelist["history"]:
                opened.append((run, run.open(stream, decode_times=False, chunks=None)))
    return [(run, dataset) for run, dataset in opened if dataset.sizes["time"]]


def _folder_within(relative: Path) -> Path:
    """Returns the folder for a run of a campaign or a sweep: its own, without `starts` and `sweep`."""
    return Path(*(part for part in relative.parts if part not in ("starts", "sweep")))


def _regridded(dataset: xr.Dataset, run: Run, stream: str, grid: str | None) -> xr.Dataset:
    settings = run.settings(stream)
    if grid is None or not settings["variables"] or settings.get("average"):
        return dataset
    from esmdriver.analysis.regridded import on_grid
    from esmdriver.grids.shapes import named_grid

    try:
        return on_grid(dataset, named_grid(grid), is_linear_in_time=settings["time"] in ("mean", "instant"))
    except ValueError as error:
        raise _damaged(run.location(stream), error) from None


def _damaged(what: str, error: ValueError) -> InputError:
    """Returns the error for a chunk that fails its checksum."""
    return InputError(f"Cannot read the stream {what}: {error}. `esmdriver report` names the damaged record.")


def _conventional(stored: xr.Dataset, run: Run) -> xr.Dataset:
    """Returns a stream as version 1.11 of CF describes it, which is what most tools know."""
    dataset = stored.reset_coords("wet_area").copy() if "wet_area" in stored.coords else stored.copy()
    dataset.attrs["Conventions"] = "CF-1.11"
    if "crs" in dataset:
        dataset = _healpix_as_unstructured(dataset)
    for name, array in dataset.variables.items():
        array.attrs.pop("grid_mapping", None)
        if "cell" in array.dims and name not in _OF_THE_GRID:
            array.attrs["coordinates"] = "lat lon"
        if "time" in array.dims and not {"lat", "cell"}.isdisjoint(array.dims):
            array.attrs["cell_measures"] = "area: wet_area"  # On every map, since cdo has one area for a whole file.
        methods = array.attrs.get("cell_methods", "")
        if "realization: " in methods:
            array.attrs["cell_methods"] = methods.replace(" realization: ", " (then over members, ") + ")"
        if array.attrs.get("units") == "K":
            kind = "difference" if str(name).endswith("_std") else "on_scale"
            array.attrs.setdefault("units_metadata", f"temperature: {kind}")
    if run.calendar.name in ("standard", "proleptic_gregorian", "julian"):
        dataset.time.attrs["units_metadata"] = "leap_seconds: none"
    return dataset


def _healpix_as_unstructured(dataset: xr.Dataset) -> xr.Dataset:
    """Returns HEALPix as cells with corners, which tools that predate its grid mapping can regrid and weight."""
    import hpgeom

    nside = int(dataset.crs.healpix_nside)
    cells = dataset.cell.values
    lon, lat = (corners.reshape(-1, 4) for corners in hpgeom.boundaries(nside, cells))
    centre = dataset.lon.values[:, None]
    at_pole = abs(lat) > 89.9999
    lon = np.where(at_pole, 0, (lon - centre + 180) % 360 - 180) + centre
    dataset = dataset.drop_vars(["crs", "cell"]).assign(
        lat_bnds=(("cell", "corner"), lat),
        lon_bnds=(("cell", "corner"), lon),
        healpix_index=("cell", cells, {"long_name": f"nested HEALPix index at nside {nside}"}),
    )
    for axis in ("lat", "lon"):
        dataset[axis].attrs["bounds"] = f"{axis}_bnds"
    # CF wants any axis other than time, depth, latitude and longitude to come before depth.
    return dataset.transpose("time", "member", "cell", ..., missing_dims="ignore")


def _split_for_cdo(dataset: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    """Yields the content of each file, with the suffix of its name."""
    timed = [name for name, array in dataset.data_vars.items() if "time" in array.dims and name != "time_bnds"]
    by_member = [name for name in timed if _needs_file_for_each_member(dataset[name].dims)]
    together = [name for name in timed if name not in by_member]
    if together:
        yield "", _without_unused_axes(dataset.drop_vars(by_member))
    if by_member:
        for member in range(dataset.sizes["member"]):
            own = dataset.drop_vars(together).isel(member=member, drop=True)
            yield f".member{member:03d}", _without_unused_axes(own).assign_attrs(realization=np.int32(member))


def _needs_file_for_each_member(dims: tuple) -> bool:
    """cdo takes members for levels, so it reads them only of an index or of a lat-lon map with no depth."""
    return "member" in dims and dims[2:] not in ((), ("lat", "lon"))


def _without_unused_axes(dataset: xr.Dataset) -> xr.Dataset:
    used = {dim for array in dataset.data_vars.values() for dim in array.dims}
    return dataset.drop_dims(set(dataset.dims) - used)


def _write(dataset: xr.Dataset, path: Path) -> Path:
    ownership.require_ours(path, "export", "Name another --output.", dataset.attrs["run_id"])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as aside, netCDF4.Dataset(aside, "w") as file:
            _fill(file, dataset)
            file.setncatts(output_checksums.checksum_attribute(file))
    except ValueError as error:
        raise _damaged(f"{path.stem} for {path}", error) from None
    except (OSError, RuntimeError) as error:
        raise RunError(f"Exporting to {path} failed: {error}.") from None
    return path


def _fill(file: netCDF4.Dataset, dataset: xr.Dataset) -> None:
    file.setncatts(dataset.attrs)
    for dim, size in dataset.sizes.items():
        file.createDimension(str(dim), None if dim == "time" else size)
    for name, array in dataset.variables.items():
        is_field = array.dtype == np.float32
        stored = file.createVariable(
            str(name),
            array.dtype.name,
            tuple(map(str, array.dims)),
            chunksizes=_chunk_sizes(array, is_field) or None,
            fill_value=np.nan if is_field else False,
        )
        stored.setncatts(array.attrs)
        stored.set_auto_mask(False)
        step = max(1, BLOCK_BYTES * len(array) // array.nbytes)
        for first in range(0, len(array), step):
            block = slice(first, min(first + step, len(array)))
            stored[block] = array[block].values


def _chunk_sizes(array: xr.Variable, is_field: bool) -> list[int]:
    """Returns one map as the chunk, which is what cdo reads at a time. On HEALPix that includes the levels."""
    space = [k for k, dim in enumerate(array.dims) if dim in ("lat", "lon", "cell")]
    if is_field and space:
        one_map = [1] * space[0] + list(array.shape[space[0] :])
        if math.prod(one_map) > SMALL_CHUNK:
            return one_map
    return [min(size, SMALL_CHUNK) for size in array.shape]
