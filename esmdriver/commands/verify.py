"""`verify`: runs a short stretch of a case unbroken, restarted and on another number of processes, and compares."""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from esmdriver.errors import InputError, RunError
from esmdriver.namelist.schema import Namelist, load_case
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.results import Run
from esmdriver.runtime.case import CaseOptions, build_case

STEPS = 3  # Of the slowest model.


def verify(namelist: Namelist, overrides: Iterable[str] = ()) -> Iterator[tuple[str, str | None]]:
    """Yields each test's description with its first difference, or None. Each leg is a new process."""
    case = build_case(load_case(namelist, overrides), Communicator(), CaseOptions(ignore_directory=True, partial=True))
    setup, text = case.setup, case.setup.calendar.text
    steps = max(case.forcing.wiring.steps.values(), key=lambda schedule: schedule.every.nominal)
    stop = min(steps.tick(STEPS), setup.stop)
    members = min(case.ensemble.size, 2 * case.models.largest_batch + 1)
    middle = setup.start + max(1, (stop - setup.start) * 4 // 9)  # Inside a step and inside most windows.
    short: dict[str, Any] = case.settings.resolved() | {"prepare": None}
    short["ensemble"]["members"], short["run"]["branch"] = members, None
    short["edits"] = [edit for edit in short["edits"] if edit.get("from", "") < text(middle)]
    for stream in short["history"].values():
        stream.pop("path", None)
    for name, spec in case.forcing.wiring.specs.items():
        everything = {"variables": [export.name for export in spec.exports], "every": str(spec.step), "time": "instant"}
        short["history"][f"every-export-of-{name}"] = {"component": name, "members": True, **everything}
    most = min(members, torch.cuda.device_count() if setup.device.type == "cuda" else members)
    processes = min(max(2, case.settings.compute.processes or 1), most)
    tests = {f"restarted at {text(middle)}": [(middle, 1), (stop, 1)]}
    if processes > 1:
        tests[f"on {processes} processes"] = [(stop, processes)]
    # On a CPU the runs go side by side, since each spends most of its time starting.
    with (
        tempfile.TemporaryDirectory(prefix="esmdriver-verify-") as folder,
        ThreadPoolExecutor(1 if setup.device.type == "cuda" else 2) as pool,
    ):
        control, *others = (
            pool.submit(
                _run, copy.deepcopy(short), Path(folder, str(number)), [(text(time), count) for time, count in legs]
            )
            for number, legs in enumerate([[(stop, 1)], *tests.values()])
        )
        for label, other in zip(tests, others):
            yield f"{members} members to {text(stop)}, {label}", first_difference(control.result(), other.result())


def _run(namelist: dict[str, Any], directory: Path, legs: list[tuple[str, int]]) -> Run:
    path = directory.with_suffix(".yaml")
    for stop, processes in legs:
        namelist["run"] |= {"directory": str(directory), "stop": stop}
        namelist["compute"] |= {"processes": processes, "walltime": None}
        path.write_text(yaml.safe_dump(namelist, sort_keys=False), "utf-8")
        done = subprocess.run([sys.executable, "-m", "esmdriver", "run", path], capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
            raise (InputError if done.returncode == InputError.exit_code else RunError)(f"A test run failed: {cause}")
    return Run(directory)


def first_difference(one: Run, other: Run) -> str | None:
    """Where two runs' histories first differ in any bit."""
    found = []
    for stream in one:
        ours, theirs = (run.open(stream, decode_times=False) for run in (one, other))
        if dict(ours.sizes) != dict(theirs.sizes) or not np.array_equal(ours.time, theirs.time):
            return f"the stream {stream} has other records"
        for name, array in ours.data_vars.items():
            if array.dims[:1] == ("time",):
                a, b = array.values, theirs[name].values
                unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
                if unequal.any():
                    at = np.unravel_index(unequal.argmax(), a.shape)
                    time = one.calendar.parse(ours.attrs["start"]) + int(
                        ours.get("time_bnds", ours.time)[at[0]].values.max()
                    )
                    member = f", member {at[1]}" if "member" in array.dims else ""
                    words = f"{name} in the stream {stream} at {one.calendar.text(time)}{member}"
                    found.append((time, f"{words}: {a[at]:.9g} against {b[at]:.9g}"))
    return min(found, key=lambda pair: pair[0])[1] if found else None
