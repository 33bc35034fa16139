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

from esmdriver.component import Spec, Tensors, wet_of
from esmdriver.errors import InputError
from esmdriver.grids.cf import space_arrays
from esmdriver.grids.shapes import named_grid
from esmdriver.rundir import restart


def describe_fields(spec: Spec, state: Tensors, edges: list[int]) -> dict[str, Any]:
    """What a manifest says of a model's state. `edges` bound the frames of its last two steps."""
    fields = {}
    for export in spec.exports:
        wet, tensor = wet_of(export, spec), state.get(export.name)
        if tensor is not None and tensor.shape[2:] == wet.shape and tensor.shape[1] < len(edges):
            mask = base64.b64encode(zlib.compress(np.packbits(wet).tobytes(), 1)).decode()
            about = {"units": export.units, "mean": export.mean, "depth": export.depth, "wet": mask}
            fields[export.name] = about | {"edges": edges[-tensor.shape[1] - 1 :]}
    return {"grid": spec.grid.name, "fields": fields}


def open_restart(path: Path) -> xr.Dataset:
    try:
        manifest = restart.read_manifest(path)
        models = {name: model for name, model in manifest["facts"]["models"].items() if model["fields"]}
        members = max(entry["members"][1] for entry in manifest["files"].values())
        tensors = restart.load(path, range(members), torch.device("cpu"), "state/").tensors
    except restart.Damaged as error:
        raise InputError(f"The restart {path} is damaged: {error}.") from None
    if not models:
        raise InputError(f"The restart {path} holds no state that is also a field.")
    name = "ocean" if "ocean" in models else next(iter(models))
    grid = named_grid(models[name]["grid"])
    coords = space_arrays(grid)
    space = ("cell",) if "cell" in coords else ("lat", "lon")
    dataset = xr.Dataset(coords={key: (array.dims, array.values, array.attrs) for key, array in coords.items()})
    for key, about in models[name]["fields"].items():
        values, edges, time = tensors[f"state/{name}/{key}"].numpy(), about["edges"], f"time_of_{key}"
        wet = np.unpackbits(
            np.frombuffer(zlib.decompress(base64.b64decode(about["wet"])), np.uint8), count=values[0, 0].size
        )
        values = np.where(wet.reshape(values.shape[2:]), values, np.nan).reshape(*values.shape[:-1], *grid.shape)
        timing = {"units": "seconds since 1970-01-01", "calendar": manifest["calendar"], "bounds": f"{time}_bnds"}
        dataset.coords[time], dataset[f"{time}_bnds"] = (
            (time, edges[1:], timing),
            ((time, "bnds"), np.c_[edges[:-1], edges[1:]]),
        )
        depth = [f"depth_of_{key}"] if about["depth"] else []
        for dim in depth:
            dataset.coords[dim] = dim, about["depth"], {"units": "m", "positive": "down"}
        attrs = {"units": about["units"], "cell_methods": f"time: {'mean' if about['mean'] else 'point'}"}
        dataset[key] = ("member", time, *depth, *space), values, attrs
    return dataset
