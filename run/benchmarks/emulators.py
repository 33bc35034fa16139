"""A step of `oceanflow` and of `phyoceancast` at their papers' sizes, with random weights."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import yaml
from torch.nn import functional

from benchmarks.common import Options, Timing, process, row, timed
from esmdriver import registry
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Setup
from esmdriver.ensemble import Ensemble
from esmdriver.fields import FIELDS
from esmdriver.step import Step
from esmdriver.team import Team
from esmkernels import graph, layers
from esmkernels.threads import CORES, limit_cores

Advance = Callable[..., dict]


def stepper(kind: str, device: torch.device, members: int) -> tuple[object, Advance]:
    """A model, and a function that takes its first step from a random state."""
    component = registry.component_class(kind)
    settings = component.Settings(type=kind, weights="random", model={"seasons": 0})
    model, random = component(settings, Setup(Calendar(), 0, DAY, device, "float32")), torch.Generator().manual_seed(0)
    spec, emulator = model.spec, model.emulator
    emulator.tendency[:] = 0.1 * emulator.scale[: emulator.channels]

    def fields(needs: list, count: int) -> dict:
        shapes = {need.name: (1, count, *[len(need.depth or [])] * bool(need.depth), spec.grid.cells) for need in needs}
        return {
            name: torch.empty(shape).uniform_(*FIELDS[name].typical, generator=random).to(device)
            for name, shape in shapes.items()
        }

    wanted, batch = frozenset(export.name for export in spec.exports), min(spec.batch, members)
    step = Step(Calendar(), 0, DAY, wanted, Ensemble(members, batch, Team()), batch, device, (0,))
    with torch.no_grad():
        state, _ = model.initialize(fields(spec.exports, model.HISTORY), replace(step, end=0))
    inputs = fields(spec.imports, model.FORCING)
    return model, lambda **changes: model.advance(state, inputs, replace(step, **changes))[1]


@contextmanager
def eager(linear: Callable) -> Iterator[None]:
    """The same modules as plain torch, one operation at a time on all cores. Nothing asks for gradients."""
    limit_cores(1)
    direct = patch.object(graph.Graphed, "__call__", lambda self, *given: self._function(*given))
    with torch.enable_grad(), patch.object(layers, "linear", linear), direct:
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
    model, advance = stepper(kind, options.device, members)
    with eager(functional.linear):
        others = {"eager": measure(advance)}
    if not options.gpu and not options.quick:
        with eager(layers.linear):
            others["eager through oneDNN"] = measure(advance)
    seconds = {name: timing.seconds / members for name, timing in others.items()}
    for precision in ["float32", "float16" if options.gpu else "bfloat16"]:
        model, advance = stepper(kind, options.device, members)
        if layers.set_precision(model.emulator, precision, options.device) != precision:
            continue
        with torch.no_grad():
            ours = measure(advance, ours=True)
            difference = _differ(ours, others["eager"])
            row(f"{members} members, {precision}", ours.seconds / members, seconds, f"differs by {difference:.0e}")
            assert difference < (1e-3 if precision == "float32" else 0.05), difference
            if kind == "oceanflow" and precision == "float32":
                unread = measure(partial(advance, wanted=frozenset()), ours=True)
                row("a day that no stream reads", unread.seconds / members, seconds)


def oceanflow(options: Options) -> None:
    """a step with its flow, for each member, against the same modules in eager float32"""
    _steps("oceanflow", options)


def phyoceancast(options: Options) -> None:
    """a step, for each member, against the same modules in eager float32, which also condition only once"""
    _steps("phyoceancast", options)


METERED = """
import sys, torch, esmdriver
esmdriver.run(sys.argv[1])
if torch.cuda.is_initialized():
    open("card", "w").write(f"; {torch.cuda.max_memory_reserved() / 1e9:.1f} GB on the card")
"""


def twenty(options: Options) -> None:
    """a whole run of one day with 20 members, from start to exit"""
    for kind in ("oceanflow", "phyoceancast"):
        ocean = {"type": kind, "weights": "random", "model": {"forcing": ["ws10", "t2m"]}}  # What the climatology has.
        case = {
            "run": {"directory": "run", "start": "2001-01-01", "length": "1d"},
            "ensemble": {"members": 20},
            "components": {"atmosphere": "climatology", "ocean": ocean},
            "history": {"daily": {"variables": ["sst", "ssh"], "every": "1d", "statistics": ["mean", "std"]}},
            "compute": {"device": str(options.device)},
        }
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "case.yaml").write_text(yaml.safe_dump(case))
            seconds, peak = process("-c", METERED, "case.yaml", folder=folder)
            card = "".join(path.read_text() for path in Path(folder).glob("card"))
        row(kind, seconds, {}, f"peak {peak:.1f} GB{card}")
