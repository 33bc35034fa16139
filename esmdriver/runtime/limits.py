"""Refuses work that cannot fit in memory, before it has tried to."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from esmdriver.component import Spec
from esmdriver.errors import InputError
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.output import StreamSettings
from esmdriver.namelist.schema import CaseSettings
from esmkernels import machine
from esmkernels.threads import CORES

SETUP_BYTES = 1000  # For each cell of a model's grid: its geometry, and the matrices that regrid onto it.
DOUBT = 1.5  # An estimate may be this many times too high.
HOST = torch.device("cpu")


def require_memory(need: float, device: torch.device, what: str, cure: str) -> None:
    """Refuses `what` if it needs far more bytes than the device, or the job's limit, has."""
    if device.type == "cuda":
        limit = torch.cuda.get_device_properties(device).total_memory
        whose = "the GPU"
    else:
        limit, whose = machine.memory()
    if need > DOUBT * limit:
        raise InputError(
            f"{what} needs about {need / 1e9:,.1f} GB of memory, and {whose} has {limit / 1e9:,.1f}. {cure}"
        )


def require_room_for_grids(settings: CaseSettings) -> None:
    """Refuses a model whose grid alone is too large, before it is built."""
    for name in settings.models:
        grid = getattr(settings.components[name], "grid", None)
        if isinstance(grid, str):
            need = SETUP_BYTES * named_grid(grid).cells
            require_memory(need, HOST, f"components.{name} on {grid}", "Use a coarser grid.")


def require_room_for_run(need: int, device: torch.device) -> None:
    """Refuses a run whose tensors, by the estimate of `tensor_bytes`, do not fit."""
    cure = "Use fewer members or a coarser grid, or share the members among more machines or GPUs."
    require_memory(need, device, "The run", cure)


def tensor_bytes(
    specs: Mapping[str, Spec], streams: Iterable[StreamSettings], members: int, device: torch.device
) -> int:
    """Estimates the bytes of a run's tensors: old and new states, one being saved, working space, and sums."""
    total = 0
    for spec in specs.values():
        levels = sum(len(export.depth or [0]) for export in spec.exports)
        batches = 1 if device.type == "cuda" else min(CORES, math.ceil(members / spec.batch))
        total += 3 * 4 * members * spec.frames * levels * spec.grid.cells + batches * spec.batch * spec.member_bytes
    for stream in streams:
        if (own := specs.get(stream.component)) and not (stream.region or stream.average):
            cells = own.grid.cells if stream.grid == "native" else named_grid(stream.grid).cells
            depths = {export.name: len(export.depth or [0]) for export in own.exports if not stream.depth}
            total += 24 * members * cells * sum(depths.get(name, 1) for name in stream.variables)
    return total


class AllocationLimit(TorchFunctionMode):
    """Raises `InputError` before new tensors would take more than so many bytes in all."""

    def __init__(self, size: int, complaint: str) -> None:
        super().__init__()
        self._left = size
        self._complaint = complaint

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn) and args:
            shape = args if isinstance(args[0], int) else args[0]
            self._left -= math.prod(shape) * ((kwargs or {}).get("dtype") or torch.float32).itemsize
            if self._left < 0:
                raise InputError(self._complaint)
        return function(*args, **kwargs or {})
