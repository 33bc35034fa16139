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
        return str(self.attrs.get(key, "")).strip()


@dataclass(frozen=True)
class Header:
    file: File
    attrs: dict[str, Any]
    variables: dict[str, Variable]
    fingerprint: str

    def coordinates(self, variable: Variable) -> list[Variable]:
        """The coordinates that can describe a variable, scalar ones too."""
        return [c for c in self.variables.values() if c.values is not None and set(c.dims) <= set(variable.dims)]

    def bounds(self, coordinate: Variable) -> np.ndarray | None:
        bounds = self.variables.get(coordinate.text("bounds"))
        return bounds.values if bounds and bounds.shape == (*coordinate.shape, 2) else None

    def time_bounds(self, time: Variable) -> Variable | None:
        """Those that a time axis names, or else those that are named after it: tools often lose the link."""
        names = [time.text("bounds"), *(f"{stem}_{end}" for stem in (time.name, "time") for end in BOUNDS)]
        found = (self.variables[name] for name in names if name in self.variables)
        return next((own for own in found if set(time.dims) < set(own.dims) and 2 in own.shape), None)


def read_header(file: File) -> Header:
    scan = partial(file.attempt, partial(_scan, file))
    arrays = cached("header-4", f"{file.location} {file.mark}", scan) if file.mark else scan()
    arrays = {name: _shared(values) for name, values in arrays.items()}
    attrs, entries = json.loads(arrays["text"].tobytes())
    variables = {
        name: Variable(name, tuple(dims), tuple(shape), attributes, tuple(chunks), arrays.get(f"values{k}"))
        for k, (name, dims, shape, attributes, chunks) in enumerate(entries)
    }
    return Header(file, attrs, variables, file.attempt(file.fingerprint))


def _shared(values: np.ndarray) -> np.ndarray:
    """Each file of an archive repeats the coordinates of every cell. Memory holds them once."""
    if values.size < 10_000:
        return values
    return _large_arrays.setdefault((values.shape, values.dtype, digest(values)), values)


def _is_place(variable: xr.Variable) -> bool:
    return bool(re.fullmatch(r"degrees?_?(n|e|north|east)", str(variable.attrs.get("units", "")).lower()))


def _scan(file: File) -> Arrays:
    arrays, entries = {}, []
    with LIBRARY_LOCK, file.open() as dataset:
        bounds = {own.attrs.get(key) for own in dataset.variables.values() for key in ("bounds", "climatology")}
        for k, (name, variable) in enumerate(dataset.variables.items()):
            small = variable.ndim <= 1 or (
                variable.ndim == 2
                and (
                    name in bounds
                    or str(name).endswith(BOUNDS)
                    or name == "valid_time"
                    or name in dataset.coords
                    or _is_place(variable)
                )
            )
            if small and variable.dtype.kind in "iuf":
                arrays[f"values{k}"] = variable.values
            chunks = variable.encoding.get("chunksizes") or variable.encoding.get("chunks") or [1] * variable.ndim
            linked = {key: variable.encoding[key] for key in ["coordinates"] if variable.encoding.get(key)}
            entries.append([name, variable.dims, variable.shape, variable.attrs | linked, chunks])
        text = json.dumps([dataset.attrs, entries], default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return {"text": np.frombuffer(text.encode(), np.uint8), **arrays}
