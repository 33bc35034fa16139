"""From paths, globs and URLs to files that open as datasets: NetCDF, Zarr, GRIB, those in a ZIP, and restarts."""

import glob
import os
import shutil
import threading
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
import xarray as xr

from esmdriver import hub, registry
from esmdriver.errors import InputError
from esmdriver.files import attempt, is_url, replacing, zarr_store
from esmdriver.rundir import fingerprints, ownership
from esmdriver.utils.cache import keep_within_limit, place

# Packing and fill values are decoded, and times stay numbers.
_OPEN_OPTIONS: dict[str, Any] = {"decode_times": False, "decode_timedelta": False, "cache": False}
_STORE_MARKERS = ("zarr.json", ".zgroup", ".zmetadata")
_VERSION_KEYS = ("ETag", "etag", "LastModified", "mtime", "Last-Modified")  # In what servers say of a file.

# The netCDF and HDF5 libraries are not safe for threads, and xarray's own lock covers only the reading of values.
LIBRARY_LOCK = threading.RLock()

T = TypeVar("T")


@dataclass(frozen=True)
class File:
    """One dataset that can be opened: a file, a store, a member of a ZIP, or one parameter of a GRIB file."""

    location: str  # Names it in messages.
    version: str  # Changes when the content does, and perhaps at other times. Empty where nothing cheap would.
    open: Callable[[], xr.Dataset] = field(compare=False)
    fingerprint: Callable[[], str] = field(compare=False)
    hdf5: Path | None = None  # Where it is, if it is a NetCDF-4 file on this machine.
    zarr: Path | None = None  # Likewise for a Zarr store.
    local: Path | None = None  # Likewise for any plain file.
    found_at: int = field(default_factory=time.time_ns, compare=False)

    def require_unchanged(self, fingerprint: str) -> None:
        """Refuses a file that has been replaced while in use. It would be read by its old description."""
        if self.local and fingerprints.stamp_of(self.local) != self.version:
            touched_only = fingerprints.same(fingerprint, fingerprints.of_file(self.local))
            if not touched_only:
                raise self.changed_while_read()

    def changed_while_read(self) -> InputError:
        """Returns the error for a file that has been written since it was found."""
        return InputError(f"{self.location} has changed while it was being read. Run the same command again.")

    def attempt(self, read: Callable[[], T]) -> T:
        """Returns the result of `read`, whose failure becomes an error that names this file."""
        return attempt(self.location, read)


def find(locations: Sequence[str], options: Mapping[str, Any] | None = None) -> list[File]:
    """Returns the distinct files at some paths, globs, names on the hub and URLs. `options` are fsspec's, for URLs."""
    files = []
    for given in locations:
        location = registry.locate(given)
        if hub.is_on_hub(location):
            found = [file for name in hub.matches(location) for file in _on_hub(name)]
        elif is_url(location):
            found = attempt(location, partial(_remote, location, options or {}))
        else:
            found = _local(location)
        if not found:
            raise InputError(f"No file matches {location}. Paths are relative to the namelist that holds them.")
        if given != location:  # Built-in data keep their name, which is the same on every machine.
            found = [replace(file, location=given) for file in found]
        files += found
    return list({file.location: file for file in files}.values())


def _local(location: str) -> list[File]:
    # What exists is a name, whatever characters it has. The rest may be a pattern.
    root = next(folder for folder in (Path(location), *Path(location).parents) if os.path.exists(folder))
    pattern = glob.escape(str(root)) + location.removeprefix(str(root))
    paths = sorted(glob.glob(pattern, recursive=True))
    return [file for path in paths for file in attempt(path, partial(_files_at, Path(path)))]


def _on_hub(name: str) -> list[File]:
    """A file or a store is downloaded whole. It keeps its name, which is the same on every machine."""
    markers = (*_STORE_MARKERS, "manifest.json")  # The last is a restart's.
    if hub.is_folder(name) and not any(hub.exists(hub.join(name, marker)) for marker in markers):
        raise InputError(f"{name} is a folder but not a Zarr store. For the files in it, write {name}/*.nc.")
    path = hub.local_path(name)
    found = attempt(str(path), partial(_files_at, path))
    return [replace(file, location=name + file.location.removeprefix(str(path))) for file in found]


def _files_at(path: Path) -> list[File]:
    if path.is_dir():
        return [_directory(path)]
    version = fingerprints.stamp_of(path)
    found = _by_content(str(path), version, path)
    # The members of a ZIP have versions of their own, and are read from copies.
    return [replace(file, local=path) if file.version == version else file for file in found]


def _directory(path: Path) -> File:
    """Returns the Zarr store or the restart that a directory is."""
    fingerprint = partial(fingerprints.of_store, path)
    if any((path / name).exists() for name in _STORE_MARKERS):
        return File(str(path), version="", open=partial(_open_store, path), fingerprint=fingerprint, zarr=path)
    from esmdriver.rundir import restart
    from esmdriver.sources.restarts import open_restart

    if (path / restart.MANIFEST).exists():
        return File(str(path), version="", open=partial(open_restart, path), fingerprint=fingerprint)
    if saved := restart.listed(path / "restart"):
        history = sorted(path.glob("history/*.zarr"))
        examples = " or ".join(map(str, [*history[:1], saved[-1]]))
        raise InputError(f"{path} is a run. Name one of its history stores or restarts, such as {examples}.")
    raise InputError(f"{path} is a directory but not a Zarr store. For the files in it, write {path}/*.nc.")


def _open_store(path: Path) -> xr.Dataset:
    """Goes by each array's own metadata, since the consolidated copy may be out of date.

    While a prepared store is being lengthened, its arrays disagree. That copy then describes the part that is complete.
    """
    opener = partial(xr.open_dataset, zarr_store(str(path)), engine="zarr", **_OPEN_OPTIONS)
    try:
        return opener(consolidated=False)
    except ValueError:
        if "esmdriver_end" not in (ownership.attributes_of(str(path)) or {}):
            raise
        return opener(consolidated=True)


def _by_content(location: str, version: str, path: Path) -> Iterator[File]:
    """Goes by a file's first bytes, because the CDS delivers ZIPs under the name asked for, such as data.nc."""
    with path.open("rb") as stream:
        magic = stream.read(4)
    if magic == b"PK\x03\x04":
        yield from _zip_members(location, path)
    elif magic == b"GRIB":
        yield from _grib(location, version, path)
    else:
        yield File(
            location,
            version,
            open=partial(_open_netcdf, path, magic),
            fingerprint=partial(fingerprints.of_file, path, version),
            hdf5=path if magic == b"\x89HDF" else None,
        )


def _open_netcdf(path: Path, magic: bytes) -> xr.Dataset:
    """Opens a file with the netCDF library, unless it is of a kind that this library gets wrong."""
    if magic in (b"CDF\x01", b"CDF\x02"):  # It reads the missing end of a truncated classic file as zeros.
        return xr.open_dataset(path, engine="scipy", **_OPEN_OPTIONS)
    if magic == b"\x89HDF" and _needs_h5py(path):
        return xr.open_dataset(path, engine="h5netcdf", phony_dims="sort", **_OPEN_OPTIONS)
    return xr.open_dataset(path, engine="netcdf4", **_OPEN_OPTIONS)


def _needs_h5py(path: Path) -> bool:
    """Returns whether a NetCDF-4 file has a variable of strings, as the CDS's `expver` is, and h5py can read it all.

    The netCDF library can crash on such a file once it has been open twice at a time, as it is if a notebook holds it.
    """
    import h5py

    with h5py.File(path, "r") as file:
        arrays = [item for item in file.values() if isinstance(item, h5py.Dataset)]
        if not any(array.dtype == object for array in arrays):
            return False
        pipelines = [array.id.get_create_plist() for array in arrays]
        filters = {pipeline.get_filter(k)[0] for pipeline in pipelines for k in range(pipeline.get_nfilters())}
    return all(map(h5py.h5z.filter_avail, filters))


def _zip_members(location: str, path: Path) -> Iterator[File]:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            name = Path(entry.filename)
            if name.name.startswith(".") or not name.suffix.startswith((".nc", ".grib", ".grb", ".h5")):
                continue
            member = f"{location}/{entry.filename}"
            version = f"{entry.file_size}#{entry.CRC}"
            copy = _local_copy(member + version, partial(archive.open, entry))
            yield from _by_content(member, version, copy)


def _local_copy(key: str, source: Callable[[], IO[bytes]], reuse: bool = True) -> Path:
    """Returns a copy in the cache, for the libraries that read only plain files."""
    path = place("unpacked", key)
    if not (reuse and path.exists()):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot unpack into {path.parent}: {error.strerror}. Set ESMDRIVER_CACHE.") from None
        with replacing(path) as aside, source() as stream, aside.open("wb") as copy:
            shutil.copyfileobj(stream, copy, 1 << 22)
    keep_within_limit(path)
    return path


def _grib(location: str, version: str, path: Path) -> Iterator[File]:
    """Yields one dataset for each parameter, since analyses and accumulations do not share axes."""
    try:
        from cfgrib import dataset, messages
    except ImportError:
        raise InputError(f"{location} is GRIB, which needs the extra 'grib': pip install cfgrib eccodes.") from None
    stem = place("grib-index", f"{path}{version}")
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        index = str(stem).replace("{", "{{").replace("}", "}}") + ".{short_hash}"
    except OSError:
        index = ""
    keys = dataset.open_fileindex(messages.FileStream(str(path), errors="raise"), index, ["shortName", "typeOfLevel"])
    for name, level in sorted(dict(keys.field_ids_index)):
        wanted = {"indexpath": index, "errors": "raise", "filter_by_keys": {"shortName": name, "typeOfLevel": level}}
        opener = partial(xr.open_dataset, path, engine="cfgrib", backend_kwargs=wanted, **_OPEN_OPTIONS)
        yield File(f"{location} ({name}, {level})", version, opener, partial(fingerprints.of_file, path, version))


def _remote(url: str, options: Mapping[str, Any]) -> list[File]:
    filesystem, pattern = fsspec.url_to_fs(url, **options)
    is_glob = "*" in pattern or "[" in pattern
    paths = sorted(filesystem.glob(pattern)) if is_glob else [pattern.rstrip("/")]
    files = []
    for path in paths:
        location = url.replace(pattern, path) if "::" in url else filesystem.unstrip_protocol(path)
        if ".zarr" in path.rpartition("/")[2] or any(filesystem.exists(f"{path}/{name}") for name in _STORE_MARKERS):
            opener = partial(_open_remote_store, location, options)
            files.append(File(location, "", open=opener, fingerprint=partial(_fingerprint_remote_store, opener)))
        else:
            files += _remote_file(filesystem, path, location)
    return files


def _remote_file(filesystem: fsspec.AbstractFileSystem, path: str, location: str) -> list[File]:
    """NetCDF-4 is read from the server in ranges. Anything else is downloaded."""
    info = filesystem.info(path)
    tag = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    version = f"{info['size']}@{tag}" if tag else ""
    open_stream = partial(filesystem.open, path)
    if filesystem.cat_file(path, 0, 4)[:4] == b"\x89HDF":
        open_uncached = partial(open_stream, cache_type="none")
        fingerprint = partial(fingerprints.of_remote_file, location, version, info["size"], open_uncached)
        return [File(location, version, open=partial(_open_remote_hdf5, open_stream), fingerprint=fingerprint)]
    # Without a version, nothing says that an earlier copy is still the server's file.
    copy = _local_copy(f"{location}{version}", open_stream, reuse=bool(version))
    return list(_by_content(location, version, copy))


def _open_remote_hdf5(open_stream: Callable[[], Any]) -> xr.Dataset:
    return xr.open_dataset(open_stream(), engine="h5netcdf", phony_dims="sort", **_OPEN_OPTIONS)


def _fingerprint_remote_store(opener: Callable[[], xr.Dataset]) -> str:
    with opener() as dataset:
        variables = {str(name): (array.dims, array.shape, array.attrs) for name, array in dataset.variables.items()}
        axes = {str(name): index.values[[0, -1]].tolist() for name, index in dataset.indexes.items() if len(index)}
        return fingerprints.of_description([dataset.attrs, sorted(variables.items()), sorted(axes.items())])


def _open_remote_store(url: str, options: Mapping[str, Any]) -> xr.Dataset:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to open Zarr store with consolidated metadata")
        return xr.open_dataset(url, engine="zarr", storage_options=dict(options) or None, **_OPEN_OPTIONS)
