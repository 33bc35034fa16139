"""xarray's datasets as the sources of a namelist that is a Python mapping.

Each is saved in the run's folder `inputs`, under a checksum of its content. From there on it is an ordinary file, which
every process can read, and which is still there when the run is continued.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from esmdriver import files
from esmdriver.errors import InputError, one_line
from esmdriver.namelist import text

FOLDER = "inputs"
BLOCK_BYTES = 1 << 26  # What is in memory at a time, of a lazy dataset.


def with_saved_datasets(namelist: Any, overrides: Iterable[str] = ()) -> Any:
    """Returns a namelist with the path of a file in the place of each dataset."""
    found: list[Any] = []
    outline = _replaced(namelist, lambda dataset: found.append(dataset) or "dataset")  # type: ignore[func-returns-value]
    if not found:
        return namelist
    run = text.read(outline, overrides).get("run")
    directory = run.get("directory") if isinstance(run, Mapping) else None
    if not isinstance(directory, text.Text):
        raise InputError("run.directory: this key is required.")
    folder = directory.origin.folder / os.path.expanduser(directory) / FOLDER
    return _replaced(namelist, partial(_save, folder=folder))


def _replaced(value: Any, path_of: Callable[[Any], str], key: str = "") -> Any:
    """A dataset stands for a whole source, or for what is under a source's `path` or a region's `mask`."""
    if hasattr(value, "to_netcdf"):
        return path_of(value) if key in ("path", "mask") else {"type": "replay", "path": path_of(value)}
    if isinstance(value, Mapping) and not isinstance(value, text.Section):
        return {name: _replaced(item, path_of, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, path_of, key) for item in value]
    return value


def _save(given: Any, folder: Path) -> str:
    """Values are saved as they are now. The packing of a file that they came from may no longer fit them."""
    dataset = given if hasattr(given, "data_vars") else given.to_dataset(name=given.name or "values")
    dataset = dataset.drop_encoding()
    path = folder / f"{_checksum(dataset)}.nc"
    if not path.exists():
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with files.replacing(path) as aside:
                    dataset.to_netcdf(aside, engine="netcdf4")
            except (TypeError, ValueError, NotImplementedError) as error:
                raise InputError(f"A dataset in the namelist cannot be saved as NetCDF: {one_line(error)}") from None
    return str(path)


def _checksum(dataset: Any) -> str:
    digest = hashlib.sha256()
    for name, variable in sorted(dataset.variables.items(), key=lambda item: str(item[0])):
        digest.update(repr([name, variable.dims, variable.shape, sorted(variable.attrs.items())]).encode())
        rows = variable if variable.ndim else variable.set_dims("row")
        step = max(1, BLOCK_BYTES * len(rows) // max(rows.nbytes, 1))
        for first in range(0, len(rows), step):
            values = rows[first : first + step].values
            digest.update(
                repr(values.tolist()).encode() if values.dtype == object else np.ascontiguousarray(values).tobytes()
            )
    return digest.hexdigest()[:20]
