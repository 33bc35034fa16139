"""A restart as a dataset, so that another run can start from it.

A state tensor that has an export's name, and its shape with some number of frames, holds that export's latest frames.
"""

import base64
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from esmdriver.clock import Calendar
from esmdriver.component import Spec, Tensors, wet_of
from esmdriver.errors import InputError
from esmdriver.grids.cf import space_arrays, space_axes
from esmdriver.grids.shapes import Grid, named_grid
from esmdriver.rundir import restart
from esmdriver.rundir.restart_reader import load_restart


def describe_fields(spec: Spec, state: Tensors, edges: list[int]) -> dict[str, Any]:
    """Returns what a restart's manifest says of a model's state. `edges` bound the frames of its last two steps."""
    fields = {}
    for export in spec.exports:
        wet = wet_of(export, spec)
        tensor = state.get(export.name)
        if tensor is None or tensor.shape[2:] != wet.shape or tensor.shape[1] >= len(edges):
            continue
        frames = tensor.shape[1]
        fields[export.name] = {
            "units": export.units,
            "mean": export.mean,
            "depth": export.depth,
            "wet": _encode_mask(wet),
            "edges": edges[-frames - 1 :],
        }
    return {"grid": spec.grid.name, "fields": fields}


def open_restart(path: Path) -> xr.Dataset:
    """Returns the fields in a restart's state: those of `ocean`, or else of the first model that has any."""
    try:
        manifest = restart.read_manifest(path)
        model = _model_with_fields(manifest)
        tensors = load_restart(path, range(restart.members_in(path)), torch.device("cpu"), "state/").tensors
    except restart.Damaged as error:
        raise InputError(f"The restart {path} is damaged: {error}.") from None
    if model is None:
        raise InputError(f"The restart {path} holds no state that is also a field.")

    described = manifest["facts"]["models"][model]
    grid = named_grid(described["grid"])
    coords = {name: (array.dims, array.values, array.attrs) for name, array in space_arrays(grid).items()}
    dataset = xr.Dataset(coords=coords)
    for name, description in described["fields"].items():
        _add_field(dataset, name, tensors[f"state/{model}/{name}"].numpy(), description, grid, manifest["calendar"])
    return dataset


def period_of(location: str, calendar: Calendar) -> tuple[int, int] | None:
    """Returns the first and last time that a restart's fields cover, on a run's calendar. It is None for other data."""
    path = Path(location)
    try:
        manifest = restart.read_manifest(path) if (path / restart.MANIFEST).is_file() else None
    except restart.Damaged:  # Opening it says so.
        return None
    if not manifest or not (model := _model_with_fields(manifest)):
        return None
    fields = manifest["facts"]["models"][model]["fields"].values()
    first = max(field["edges"][0 if field["mean"] else 1] for field in fields)
    last = min(field["edges"][-1] for field in fields)
    own = Calendar(manifest["calendar"])
    month = own.month(last)
    end = calendar.month_start(month) + last - own.month_start(month)
    return end - (last - first), end


def _model_with_fields(manifest: dict[str, Any]) -> str | None:
    models = [name for name, model in manifest["facts"]["models"].items() if model["fields"]]
    return "ocean" if "ocean" in models else next(iter(models), None)


def _add_field(
    dataset: xr.Dataset, name: str, values: np.ndarray, description: dict[str, Any], grid: Grid, calendar: str
) -> None:
    """Adds values `(member, frame, [depth,] cell)` to a dataset, with axes of time and depth of their own."""
    time = f"time_of_{name}"
    edges = description["edges"]
    time_attrs = {"units": "seconds since 1970-01-01", "calendar": calendar, "bounds": f"{time}_bnds"}
    dataset.coords[time] = time, edges[1:], time_attrs
    dataset[f"{time}_bnds"] = (time, "bnds"), np.c_[edges[:-1], edges[1:]]

    dims = ["member", time]
    if description["depth"]:
        depth = f"depth_of_{name}"
        dataset.coords[depth] = depth, description["depth"], {"units": "m", "positive": "down"}
        dims.append(depth)

    wet = _decode_mask(description["wet"], values.shape[2:])
    values = np.where(wet, values, np.nan).reshape(*values.shape[:-1], *grid.shape)
    method = "mean" if description["mean"] else "point"
    attrs = {"units": description["units"], "cell_methods": f"time: {method}"}
    dataset[name] = (*dims, *space_axes(grid)), values, attrs


def _encode_mask(wet: np.ndarray) -> str:
    compressed = zlib.compress(np.packbits(wet).tobytes(), 1)
    return base64.b64encode(compressed).decode()


def _decode_mask(text: str, shape: tuple[int, ...]) -> np.ndarray:
    packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.unpackbits(packed, count=int(np.prod(shape))).reshape(shape)
