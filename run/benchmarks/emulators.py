"""A step of `oceanflow` and of `phyoceancast` at their papers' sizes, with random weights."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import yaml
from torch.nn import functional

from benchmarks.common import Options, Timing, process, row, timed
from benchmarks.whole_run import Measured
from esmdriver import registry
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Setup
from esmdriver.fields import FIELDS
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.step import Step
from esmkernels import backends, layers
from esmkernels.threads import CORES, limit_cores

Advance = Callable[..., dict]

FUSED = ("pointwise", "axial", "norm", "factors", "attention")  # The operations that eager torch takes in pieces.
SMALL = {"grid": "22.5deg", "depth": [25, 75]}
TINY = {
    "dlesym": {"grid": "hpx4", "widths": [8, 8], "blocks": 1},
    "oceanflow": SMALL | {part: {"widths": [8, 8], "blocks": [1, 1]} for part in ("reference", "velocity")},
    "phyoceancast": SMALL
    | {"widths": [8, 8], "features": 8, "graph": {"mesh": 2, "layers": 1}, "physics": {"scales": 1}},
}


def built(kind: str, options: Options, **keys: object) -> object:
    """A component with these keys of the namelist."""
    component = registry.component_class(kind)
    return component(component.Settings(type=kind, **keys), Setup(Calendar(), 0, DAY, options.device, "float32"))


def with_random_weights(kind: str, options: Options, **changes: object) -> object:
    """An emulator at its paper's size, but for these changes to its recipe."""
    shape = (TINY[kind] if options.tiny else {}) | changes
    keys = shape if kind == "dlesym" else {"model": {"seasons": 0} | shape}
    model = built(kind, options, weights="random", **keys)
    model.emulator.tendency_std[:] = 0.1 * model.emulator.state_std
    return model


def first_step(model: object, members: int) -> tuple[dict, dict, Step]:
    """The arguments of `advance`, with a random state and random forcing."""
    spec = model.spec
    device = model.device
    random = torch.Generator().manual_seed(0)

    def fields(needs: list, count: int) -> dict:
        shapes = {need.name: (1, count, *[len(need.depth or [])] * bool(need.depth), spec.grid.cells) for need in needs}
        return {
            name: torch.empty(shape).uniform_(*FIELDS[name].typical, generator=random).to(device)
            for name, shape in shapes.items()
        }

    wanted, batch = frozenset(export.name for export in spec.exports), min(spec.batch, members)
    step = Step(Calendar(), 0, DAY, wanted, Ensemble(members, batch, Communicator()), batch, device, (0,))
    with torch.no_grad():
        state, _ = model.initialize(fields(spec.exports, model.HISTORY), replace(step, end=0))
    return state, fields(spec.imports, model.FORCING), step


def stepper(kind: str, options: Options, members: int) -> tuple[object, Advance]:
    """A model, and a function that takes its first step from a random state."""
    model = with_random_weights(kind, options)
    state, inputs, step = first_step(model, members)
    return model, lambda **changes: model.advance(state, inputs, replace(step, **changes))[1]


@contextmanager
def eager(model: object, through_onednn: bool = False) -> Iterator[None]:
    """The same modules as plain torch, one operation at a time on all cores."""
    limit_cores(1)
    plain = patch.object(layers.Pointwise, "_linear", staticmethod(functional.linear))
    choice = backends.KernelChoice({backends.kernel_name(operation, model.device) for operation in FUSED})
    with torch.no_grad(), backends.using(choice), model.graphs.bypassed(), nullcontext() if through_onednn else plain:
        yield
    limit_cores(CORES)


def _differ(ours: Timing, theirs: Timing) -> float:
    """The largest difference, in units of the field's typical range."""
    return max(
        float((x - theirs.result[name]).abs().max()) / (FIELDS[name].typical[1] - FIELDS[name].typical[0])
        for name, x in ours.result.items()
    )


def _steps(kind: str, options: Options) -> None:
    members = 4 if options.gpu else CORES
    measure = partial(timed, runs=3 if options.gpu else 2)
    model, advance = stepper(kind, options, members)
    with eager(model):
        others = {"eager": measure(advance)}
    if not options.gpu and not options.quick:
        with eager(model, through_onednn=True):
            others["eager through oneDNN"] = measure(advance)
    seconds = {name: timing.seconds / members for name, timing in others.items()}
    for precision in ["float16", "tf32"] if options.gpu else ["float32", "bfloat16"]:
        model, advance = stepper(kind, options, members)
        if layers.set_precision(model.emulator, precision, options.device) != precision:
            continue
        with torch.no_grad():
            ours = measure(advance, ours=True)
            difference = _differ(ours, others["eager"])
            row(f"{members} members, {precision}", ours.seconds / members, seconds, f"differs by {difference:.0e}")
            assert difference < (1e-3 if precision == "float32" else 0.05), difference
            if kind == "oceanflow" and precision in ("float32", "float16"):
                unread = measure(partial(advance, wanted=frozenset()), ours=True)
                row("a day that no stream reads", unread.seconds / members, seconds)


def oceanflow(options: Options) -> None:
    """a step with its flow, for each member, against the same modules in eager float32"""
    _steps("oceanflow", options)


def phyoceancast(options: Options) -> None:
    """a step, for each member, against the same modules in eager float32, which also condition only once"""
    _steps("phyoceancast", options)


def twenty(options: Options) -> None:
    """a whole run of one day with 20 members, from start to exit"""
    for kind in ("oceanflow", "phyoceancast"):
        model = {"forcing": ["ws10", "t2m"]} | (TINY[kind] if options.tiny else {})  # What the climatology has.
        ocean = {"type": kind, "weights": "random", "model": model}
        case = {
            "run": {"directory": "run", "start": "2001-01-01", "length": "1d"},
            "ensemble": {"members": 20},
            "components": {"atmosphere": "climatology", "ocean": ocean},
            "history": {"daily": {"variables": ["sst", "ssh"], "every": "1d", "statistics": ["mean", "std"]}},
            "compute": {"device": str(options.device)},
        }
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "case.yaml").write_text(yaml.safe_dump(case))
            seconds, peak = process("-m", "esmdriver", "run", "case.yaml", folder=folder)
            provenance = json.loads(Path(folder, "run/provenance.json").read_text())
        row(kind, seconds, {}, Measured(seconds, peak, provenance).describe())
