"""What the three paper-size recipes should need: counted on a coarser grid, and scaled by the number of cells."""

import tempfile
import time
import weakref
from types import SimpleNamespace

import numpy as np
import torch
import xarray as xr
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.common import Options, row
from esmdriver import registry
from esmdriver.clock import DAY, YEAR, Calendar, Duration
from esmdriver.commands import init as catalogue
from esmdriver.fields import FIELDS
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist import training as schema
from esmdriver.training.data import Batch, Stored, TrainingSet
from esmdriver.training.loader import Loader
from esmkernels import backends, noise

COARSER = {
    "dlesym": ["model.grid=hpx16"],
    "oceanflow": ["model.grid=3deg", "model.seasons=0"],
    "phyoceancast": ["model.grid=3.75deg", "model.graph.mesh=3"],
}
RATE = 50e12  # The operations a second that we assume of an A100 in bfloat16, a sixth of its peak.


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made within it hold at once, and the operations of its products."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.bytes = self.operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if function.overloadpacket is torch.ops.aten.convolution_backward:  # torch's count ignores the groups.
            self.operations += 4 * args[0].numel() * args[2][0].numel()
        elif count := flop_registry.get(function.overloadpacket):
            self.operations += count(*args, **(kwargs or {}), out_val=out)
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(out) if isinstance(x, torch.Tensor)):
            if (place := storage.data_ptr()) not in given and place not in self.live:
                self.live[place] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, place)
                self.bytes = max(self.bytes, sum(self.live.values()))
        return out


def _learner(recipe):
    def select(names, grid, frame, depth, middles):
        return {
            name: Stored(FIELDS[name].units, True, tuple(depth) if FIELDS[name].layered else None) for name in names
        }

    return registry.component_class(recipe.type).Learner(recipe, SimpleNamespace(select=select, calendar=Calendar()))


def _one_sample(learner, stage: schema.Stage) -> tuple[int, int]:
    """The operations and the peak bytes of a forward and backward pass in mixed precision.

    They are those of the references, since torch cannot count within a kernel. The tuned kernels keep fewer tensors.
    """
    module, length = learner.module, learner.window(stage)
    values = {
        v.name: torch.rand(1, length, *[v.levels] * bool(v.depth), module.grid.cells)
        for v in (*module.fields, *module.forcing)
    }
    with backends.references_only(), Peak() as peak:
        with torch.autocast("cpu", torch.bfloat16):
            terms = learner.loss(Batch(values, [0]), stage, lambda label, *shape: noise.normal([label], [0], 0, shape))
        torch.autograd.grad(sum(terms.values()), list(module.parameters()), allow_unused=True)
    return peak.operations, peak.bytes


def needs(options: Options) -> None:
    """estimates for each process of the examples `train-paper-*`; nothing here is timed"""
    for kind, changes in COARSER.items():
        whole, small = (schema.load(catalogue.example_path(f"train-paper-{kind}"), own) for own in ([], changes))
        learner, train, cells = _learner(small.model), whole.train, named_grid(whole.model.grid).cells
        factor, parameters = cells / learner.module.grid.cells, sum(p.numel() for p in learner.module.parameters())
        samples = (train.years.train[1] + 1 - train.years.train[0]) * YEAR / whole.model.frame.seconds
        operations = memory = 0.0
        for stage in train.stages:
            count, peak = _one_sample(learner, stage)
            operations += count * factor * samples * stage.epochs
            memory = max(memory, peak * factor)
        seasons = whole.model.seasons * sum(name in (whole.model.anomalies or []) for name in learner.module.names)
        memory += 4 * (8 * parameters + seasons * cells)  # With Adam's moments, the average and the gradients.
        print(
            f"  {kind}: {parameters / 1e6:.2f} M parameters; {memory / 1e9:.0f} GB; {operations / 1e18:.2g} EFLOP, "
            f"so {operations / RATE / 3600:.0f} GPU hours at {RATE / 1e12:.0f} TFLOP/s",
            flush=True,
        )


def loading(options: Options) -> None:
    """one sample of two records of 93 channels at 1 degree, from a compressed store, with no cache"""
    count, grid, names = 12, named_grid("1deg"), ["thetao", "so", "uo", "vo", "ssh"]
    coords = {
        "time": np.datetime64("2001-01-02") + np.arange(count),
        "lat": grid.rows.centres,
        "lon": grid.columns.centres,
    }
    out = xr.Dataset(coords=coords | {"depth": ("depth", np.arange(1.0, 24), {"units": "m", "positive": "down"})})
    for name in names:
        dims = ("time", *["depth"] * FIELDS[name].layered, "lat", "lon")
        values = np.random.default_rng(0).uniform(*FIELDS[name].typical, [out.sizes[dim] for dim in dims])
        out[name] = dims, values.astype(np.float32), {"units": FIELDS[name].units, "cell_methods": "time: point"}
    with tempfile.TemporaryDirectory(suffix=".zarr") as folder:
        out.chunk(time=1).to_zarr(folder, mode="w", consolidated=False)
        data = TrainingSet([folder], (2001, 2001), 0)
        data.select(names, "1deg", Duration(seconds=DAY), None)
        windows, loader = data.windows(2, data.years), Loader(data, options.device)
        order = np.random.default_rng(0).integers(len(windows), size=24)
        for pause in (0, 0.25):
            stream, waits = loader.stream(([windows[[k]]] for k in order), 2), []
            for _ in order:
                began = time.perf_counter()
                next(stream)
                waits.append(time.perf_counter() - began)
                time.sleep(pause)
            row(f"the wait, where a step takes {pause} s", float(np.mean(waits[1:])), {})
        loader.close()
