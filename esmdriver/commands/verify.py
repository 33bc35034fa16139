"""`verify`: runs a short stretch of a case unbroken, restarted and on another number of processes, and compares."""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml

from esmdriver import plugins
from esmdriver.errors import InputError, RunError
from esmdriver.namelist.schema import CaseSettings, Namelist, load
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.results import Run
from esmdriver.runtime.case import Case, CaseOptions, build_case

STEPS = 3  # Of the slowest model.


class _Leg(NamedTuple):
    stop: str
    processes: int


def verify(namelist: Namelist, overrides: Iterable[str] = ()) -> Iterator[tuple[str, str | None]]:
    """Yields each test's description with its first difference, or None. Each leg is a new process."""
    settings = load(namelist, overrides)
    if isinstance(settings, CaseSettings):
        yield from _verify(settings)
        return
    tested = []  # Of a campaign or a sweep, the first run with each choice of models is tested.
    for name, run in settings.runs():
        types = [run.components[model].type for model in run.models]
        if types not in tested:
            tested.append(types)
            yield from ((f"{name}: {test}", difference) for test, difference in _verify(run))


def _verify(settings: CaseSettings) -> Iterator[tuple[str, str | None]]:
    case = build_case(settings, Communicator(), CaseOptions(ignore_directory=True, partial=True))
    setup = case.setup
    slowest = max(case.forcing.wiring.steps.values(), key=lambda schedule: schedule.every.nominal)
    length = min(slowest.tick(STEPS), setup.stop) - setup.start
    stop = setup.calendar.text(setup.start + length)
    middle = setup.calendar.text(setup.start + max(1, length * 4 // 9))  # Inside a step and inside most windows.
    members = min(case.ensemble.size, 2 * case.models.largest_batch + 1)
    short = _shortened(case, members, middle)

    on_gpu = setup.device.type == "cuda"
    processes = min(max(2, case.settings.compute.processes or 1), members)
    if on_gpu:
        processes = min(processes, torch.cuda.device_count())
    tests = {f"restarted at {middle}": [_Leg(middle, 1), _Leg(stop, 1)]}
    if processes > 1:
        tests[f"on {processes} processes"] = [_Leg(stop, processes)]

    # On a CPU the runs go side by side, since each spends most of its time starting.
    with (
        tempfile.TemporaryDirectory(prefix="esmdriver-verify-") as folder,
        ThreadPoolExecutor(1 if on_gpu else 2) as pool,
    ):
        unbroken, *others = (
            pool.submit(_run, copy.deepcopy(short), Path(folder, str(number)), legs)
            for number, legs in enumerate([[_Leg(stop, 1)], *tests.values()])
        )
        for label, other in zip(tests, others):
            yield f"{members} members to {stop}, {label}", first_difference(unbroken.result(), other.result())


def first_difference(one: Run, other: Run) -> str | None:
    """Returns a sentence on where two runs' histories first differ in any bit, or None if they do not."""
    found = []
    for stream in one:
        ours = one.open(stream, decode_times=False)
        theirs = other.open(stream, decode_times=False)
        if dict(ours.sizes) != dict(theirs.sizes) or not np.array_equal(ours.time, theirs.time):
            return f"the stream {stream} has other records"
        for name, array in ours.data_vars.items():
            if array.dims[:1] != ("time",):
                continue
            a = array.values
            b = theirs[name].values
            unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
            if not unequal.any():
                continue
            place = np.unravel_index(unequal.argmax(), a.shape)
            record_end = int(ours.get("time_bnds", ours.time)[place[0]].values.max())
            time = one.calendar.parse(ours.attrs["start"]) + record_end
            member = f", member {place[1]}" if "member" in array.dims else ""
            where = f"{name} in the stream {stream} at {one.calendar.text(time)}{member}"
            found.append((time, f"{where}: {a[place]:.9g} against {b[place]:.9g}"))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _shortened(case: Case, members: int, middle: str) -> dict[str, Any]:
    """Returns the case's namelist for a few members, with a stream of every export, and with no output elsewhere."""
    short: dict[str, Any] = case.settings.resolved() | {"prepare": None}
    short["ensemble"]["members"] = members
    short["run"]["branch"] = None
    short["edits"] = [edit for edit in short["edits"] if (edit.get("at") or edit.get("from", "")) < middle]
    for stream in short["history"].values():
        stream.pop("path", None)
    for name, spec in case.models.specs.items():
        short["history"][f"every-export-of-{name}"] = {
            "component": name,
            "variables": [export.name for export in spec.exports],
            "every": str(spec.step),
            "time": "instant",
            "members": True,
        }
    return short


def _run(namelist: dict[str, Any], directory: Path, legs: list[_Leg]) -> Run:
    path = directory.with_suffix(".yaml")
    command = [sys.executable, "-m", "esmdriver", "run", str(path), *plugins.options_for(namelist)]
    for leg in legs:
        namelist["run"] |= {"directory": str(directory), "stop": leg.stop}
        namelist["compute"] |= {"processes": leg.processes, "walltime": None}
        path.write_text(yaml.safe_dump(namelist, sort_keys=False), "utf-8")
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
            error = InputError if done.returncode == InputError.exit_code else RunError
            raise error(f"A test run failed: {cause}")
    return Run(directory)
