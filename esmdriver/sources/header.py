"""What a file holds, short of its fields' values. It is cached on disk, so that an archive is indexed only once."""

import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import xarray as xr

from esmdriver.grids.shapes import digest
from esmdriver.sources.files import LIBRARY_LOCK, File
from esmdriver.utils.cache import Arrays, cached

BOUNDS = ("bnds", "bounds", "bound")

_large_arrays: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()


@dataclass(frozen=True)
class Variable:
    """The description of one variable in a file."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: dict[str, Any]
    chunks: tuple[int, ...]
    values: np.ndarray | None  # Only for coordinates and their bounds.

    @property
    def flat(self) -> np.ndarray:
        """A coordinate's values in a row."""
        return np.asarray(self.values, float).ravel()

    def text(self, key: str) -> str:
        """Returns an attribute as text, which is empty if the variable lacks it."""
        return str(self.attrs.get(key, "")).strip()


@dataclass(frozen=True)
class Header:
    """The description of one file: its attributes, its variables and the values of its coordinates."""

    file: File
    attrs: dict[str, Any]
    variables: dict[str, Variable]
    fingerprint: str

    @property
    def maps(self) -> list[Variable]:
        """The variables that are too large to be coordinates."""
        return [variable for variable in self.variables.values() if variable.values is None]

    def coordinates(self, variable: Variable) -> list[Variable]:
        """Returns the coordinates that can describe a variable, scalar ones too."""
        dims = set(variable.dims)
        return [found for found in self.variables.values() if found.values is not None and set(found.dims) <= dims]

    def bounds(self, coordinate: Variable) -> np.ndarray | None:
        """Returns the values of the CF bounds that a coordinate names, if it has a pair for each of its own."""
        bounds = self.variables.get(coordinate.text("bounds"))
        return bounds.values if bounds and bounds.shape == (*coordinate.shape, 2) else None

    def time_bounds(self, time: Variable) -> Variable | None:
        """Returns the bounds that a time axis names, or else those named after it: tools often lose the link."""
        names = [time.text("bounds"), *(f"{stem}_{suffix}" for stem in (time.name, "time") for suffix in BOUNDS)]
        for name in names:
            bounds = self.variables.get(name)
            if bounds and set(time.dims) < set(bounds.dims) and 2 in bounds.shape:
                return bounds
        return None


def read_header(file: File) -> Header:
    """Returns a file's header, from the cache if this version of the file has been seen."""
    scan = partial(file.attempt, partial(_scan, file))
    arrays = cached("header-4", f"{file.location} {file.version}", scan) if file.version else scan()
    arrays = {name: _shared(values) for name, values in arrays.items()}
    attrs, entries = json.loads(arrays["text"].tobytes())
    variables = {
        name: Variable(name, tuple(dims), tuple(shape), attributes, tuple(chunks), arrays.get(f"values{k}"))
        for k, (name, dims, shape, attributes, chunks) in enumerate(entries)
    }
    return Header(file, attrs, variables, file.attempt(file.fingerprint))


def _shared(values: np.ndarray) -> np.ndarray:
    """Returns an equal array that is already in memory, if any. An archive's files repeat their coordinates."""
    if values.size < 1000:
        return values
    return _large_arrays.setdefault((values.shape, values.dtype, digest(values)), values)


def _scan(file: File) -> Arrays:
    """Reads a header in the form that is cached: JSON under `text`, and each coordinate's values by its number."""
    arrays = {}
    entries = []
    with LIBRARY_LOCK, file.open() as dataset:
        bounds = {array.attrs.get(key) for array in dataset.variables.values() for key in ("bounds", "climatology")}
        coordinates = bounds | {"valid_time", *dataset.coords}
        for k, (name, variable) in enumerate(dataset.variables.items()):
            is_coordinate = name in coordinates or str(name).endswith(BOUNDS) or _is_in_degrees(variable)
            if variable.dtype.kind in "iuf" and (variable.ndim <= 1 or (variable.ndim == 2 and is_coordinate)):
                arrays[f"values{k}"] = variable.values
            encoding = variable.encoding
            chunks = encoding.get("chunksizes") or encoding.get("chunks") or [1] * variable.ndim
            attrs = dict(variable.attrs)
            if encoding.get("coordinates"):  # xarray has moved this attribute.
                attrs["coordinates"] = encoding["coordinates"]
            entries.append([name, variable.dims, variable.shape, attrs, chunks])
        text = json.dumps([dataset.attrs, entries], default=_for_json)
    return {"text": np.frombuffer(text.encode(), np.uint8), **arrays}


def _is_in_degrees(variable: xr.Variable) -> bool:
    return bool(re.fullmatch(r"degrees?_?(n|e|north|east)", str(variable.attrs.get("units", "")).lower()))


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
