"""From paths, globs and URLs to open datasets."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fsspec
import xarray as xr

from esmdriver import registry
from esmdriver.errors import InputError


@dataclass(frozen=True)
class File:
    location: str
    mark: str  # Changes when the content does.
    zarr: bool

    def open(self) -> xr.Dataset:
        """Lazily. Packing and fill values are decoded, and times stay numbers."""
        options: dict = {"decode_times": False, "decode_timedelta": False, "cache": False, "chunks": None}
        with self.reading():
            if self.zarr:
                return xr.open_dataset(self.location, engine="zarr", consolidated=False, **options)
            with open(self.location, "rb") as file:
                classic = file.read(4) in (b"CDF\x01", b"CDF\x02")
            # The netCDF library reads the missing end of a truncated classic file as zeros. SciPy refuses it.
            return xr.open_dataset(self.location, engine="scipy" if classic else "netcdf4", **options)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each format's library has errors of its own.
            raise InputError(
                f"Cannot read {self.location}: {str(error).strip().splitlines()[0] if str(error) else repr(error)}. "
                "It must be a whole NetCDF file or Zarr store; if it is a download, fetch it again."
            ) from error


def find(locations: Sequence[str]) -> list[File]:
    files = [file for location in locations for file in _expand(registry.locate(location))]
    return list({file.location: file for file in files}.values())


def _expand(location: str) -> list[File]:
    if "://" in location:
        filesystem, path = fsspec.url_to_fs(location)
        return [File(filesystem.unstrip_protocol(path), "", True)]
    # What exists is a name, whatever characters it has. The rest may be a pattern.
    root = next(folder for folder in (Path(location), *Path(location).parents) if os.path.exists(folder))
    pattern = glob.escape(str(root)) + location.removeprefix(str(root))
    paths = sorted(map(Path, glob.glob(pattern, recursive=True)))
    if not paths:
        raise InputError(f"No file matches {location}. Paths are relative to the namelist that holds them.")
    files = []
    for path in paths:
        if path.is_dir() and not any((path / name).exists() for name in ("zarr.json", ".zgroup")):
            raise InputError(f"{path} is a directory but not a Zarr store. For the files in it, write {path}/*.nc.")
        status = path.stat()
        files.append(File(str(path), "" if path.is_dir() else f"{status.st_size}@{status.st_mtime_ns}", path.is_dir()))
    return files
