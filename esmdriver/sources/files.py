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

from esmdriver import registry
from esmdriver.errors import InputError
from esmdriver.files import attempt, replacing, zarr_store
from esmdriver.rundir import fingerprints
from esmdriver.utils.cache import keep_within_limit, place

# Packing and fill values are decoded, and times stay numbers.
_LAZILY: dict[str, Any] = {"decode_times": False, "decode_timedelta": False, "cache": False}
_STORE_MARKERS = ("zarr.json", ".zgroup", ".zmetadata")

# The netCDF and HDF5 libraries are not safe for threads, and xarray's own lock covers only the reading of values.
LIBRARY_LOCK = threading.RLock()

T = TypeVar("T")


@dataclass(frozen=True)
class File:
    location: str  # Names it in messages.
    mark: str  # Changes when the content does, and perhaps at other times. Empty where nothing cheap would.
    open: Callable[[], xr.Dataset] = field(compare=False)
    fingerprint: Callable[[], str] = field(compare=False)
    hdf5: Path | None = None  # Where it is, if it is a NetCDF-4 file on this machine.
    zarr: Path | None = None  # Likewise for a Zarr store.
    local: Path | None = None  # Likewise for any plain file.
    found_at: int = field(default_factory=time.time_ns, compare=False)

    def require_unchanged(self, fingerprint: str) -> None:
        """A file that is replaced while it is in use would be read by its old description."""
        if self.local and fingerprints.stamp_of(self.local) != self.mark:
            touched_only = fingerprints.same(fingerprint, fingerprints.of_file(self.local))
            if not touched_only:
                raise self.changed_while_read()

    def changed_while_read(self) -> InputError:
        """Returns the error for a file that has been written since it was found."""
        return InputError(f"{self.location} has changed while it was being read. Run the same command again.")

    def attempt(self, read: Callable[[], T]) -> T:
        return attempt(self.location, read)


def find(locations: Sequence[str], options: Mapping[str, Any] | None = None) -> list[File]:
    """`options` are fsspec's, for URLs."""
    files = []
    for given in locations:
        location = registry.locate(given)
        found = attempt(location, partial(_remote, location, options or {})) if "://" in location else _local(location)
        if not found:
            raise InputError(f"No file matches {location}. Paths are relative to the namelist that holds them.")
        files += found if given == location else [replace(file, location=given) for file in found]
    return list({file.location: file for file in files}.values())


def _local(location: str) -> list[File]:
    # What exists is a name, whatever characters it has. The rest may be a pattern.
    root = next(folder for folder in (Path(location), *Path(location).parents) if os.path.exists(folder))
    paths = sorted(glob.glob(glob.escape(str(root)) + location.removeprefix(str(root)), recursive=True))
    return [file for path in paths for file in attempt(path, partial(_at, Path(path)))]


def _at(path: Path) -> list[File]:
    if not path.is_dir():
        found = _by_content(str(path), fingerprints.stamp_of(path), path)
        return [replace(file, local=path) if file.mark == fingerprints.stamp_of(path) else file for file in found]
    of_store = partial(fingerprints.of_store, path)
    if any((path / name).exists() for name in _STORE_MARKERS):
        opener = partial(xr.open_dataset, zarr_store(str(path)), engine="zarr", consolidated=False, **_LAZILY)
        return [File(str(path), "", opener, of_store, zarr=path)]
    from esmdriver.rundir import restart
    from esmdriver.sources.restarts import open_restart

    if (path / restart.MANIFEST).exists():
        return [File(str(path), "", partial(open_restart, path), of_store)]
    if saved := restart.listed(path / "restart"):
        examples = " or ".join(map(str, [*sorted(path.glob("history/*.zarr"))[:1], saved[-1]]))
        raise InputError(f"{path} is a run. Name one of its history stores or restarts, such as {examples}.")
    raise InputError(f"{path} is a directory but not a Zarr store. For the files in it, write {path}/*.nc.")


def _by_content(location: str, mark: str, path: Path) -> Iterator[File]:
    """Goes by the first bytes, because the CDS delivers ZIPs under the name that was asked for, such as data.nc."""
    with path.open("rb") as stream:
        magic = stream.read(4)
    if magic == b"PK\x03\x04":
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                name = Path(entry.filename)
                if name.suffix.startswith((".nc", ".grib", ".grb", ".h5")) and not name.name.startswith("."):
                    inner, stamp = f"{location}/{entry.filename}", f"{entry.file_size}#{entry.CRC}"
                    yield from _by_content(inner, stamp, _copy(inner + stamp, partial(archive.open, entry)))
    elif magic == b"GRIB":
        yield from _grib(location, mark, path)
    else:
        # The netCDF library reads the missing end of a truncated classic file as zeros. SciPy refuses it.
        engine = "scipy" if magic in (b"CDF\x01", b"CDF\x02") else "netcdf4"
        yield File(
            location,
            mark,
            partial(xr.open_dataset, path, engine=engine, **_LAZILY),
            partial(fingerprints.of_file, path, mark),
            path if magic == b"\x89HDF" else None,
        )


def _copy(key: str, source: Callable[[], IO[bytes]], reuse: bool = True) -> Path:
    """A local copy in the cache, for the libraries that read only plain files."""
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


def _grib(location: str, mark: str, path: Path) -> Iterator[File]:
    """One dataset for each parameter, since analyses and accumulations do not share axes."""
    try:
        from cfgrib import dataset, messages
    except ImportError:
        raise InputError(f"{location} is GRIB, which needs the extra 'grib': pip install cfgrib eccodes.") from None
    stem = place("grib-index", f"{path}{mark}")
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        index = str(stem).replace("{", "{{").replace("}", "}}") + ".{short_hash}"
    except OSError:
        index = ""
    keys = dataset.open_fileindex(messages.FileStream(str(path), errors="raise"), index, ["shortName", "typeOfLevel"])
    for name, level in sorted(dict(keys.field_ids_index)):
        wanted = {"indexpath": index, "errors": "raise", "filter_by_keys": {"shortName": name, "typeOfLevel": level}}
        opener = partial(xr.open_dataset, path, engine="cfgrib", backend_kwargs=wanted, **_LAZILY)
        yield File(f"{location} ({name}, {level})", mark, opener, partial(fingerprints.of_file, path, mark))


def _remote(url: str, options: Mapping[str, Any]) -> list[File]:
    filesystem, pattern = fsspec.url_to_fs(url, **options)
    files = []
    for path in sorted(filesystem.glob(pattern)) if "*" in pattern or "[" in pattern else [pattern.rstrip("/")]:
        location = url.replace(pattern, path) if "::" in url else filesystem.unstrip_protocol(path)
        if ".zarr" in path.rpartition("/")[2] or any(filesystem.exists(f"{path}/{name}") for name in _STORE_MARKERS):
            store = partial(_open_remote_store, location, options)
            files.append(File(location, "", store, partial(_of_remote_store, store)))
            continue
        info = filesystem.info(path)
        version = next(
            (info[key] for key in ("ETag", "etag", "LastModified", "mtime", "Last-Modified") if info.get(key)), ""
        )
        mark, stream = f"{info['size']}@{version}" if version else "", partial(filesystem.open, path)
        magic = filesystem.cat_file(path, 0, 4)[:4]
        if magic == b"\x89HDF":  # This can be read in ranges. The rest is downloaded.
            opener = partial(
                lambda stream: xr.open_dataset(stream(), engine="h5netcdf", phony_dims="sort", **_LAZILY), stream
            )
            ranges = partial(stream, cache_type="none")
            sampled = partial(fingerprints.of_remote_file, location, mark, info["size"], ranges)
            files.append(File(location, mark, opener, sampled))
        else:
            # Without a version, nothing says that an earlier copy is still the server's file.
            copy = _copy(f"{location}{mark}", stream, reuse=bool(mark))
            files += _by_content(location, mark, copy)
    return files


def _of_remote_store(opener: Callable[[], xr.Dataset]) -> str:
    with opener() as dataset:
        variables = {str(name): (own.dims, own.shape, own.attrs) for name, own in dataset.variables.items()}
        axes = {str(name): index.values[[0, -1]].tolist() for name, index in dataset.indexes.items() if len(index)}
        return fingerprints.of_description([dataset.attrs, sorted(variables.items()), sorted(axes.items())])


def _open_remote_store(url: str, options: Mapping[str, Any]) -> xr.Dataset:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to open Zarr store with consolidated metadata")
        return xr.open_dataset(url, engine="zarr", storage_options=dict(options) or None, **_LAZILY)
