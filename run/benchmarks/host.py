"""The host's share of the headline case, in processor seconds. Beside 10 s of stepping, 8 cores have 80."""

import json
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import torch

import esmdriver
from benchmarks import era5
from benchmarks.common import Options, row
from benchmarks.whole_run import ours
from esmdriver.commands.init import example_path
from esmdriver.coupler.exchange import Coupler
from esmdriver.namelist.schema import load_case
from esmdriver.parallel.communicator import Communicator
from esmdriver.runtime.case import CaseOptions, build_case
from esmdriver.sources.archive import releasing_files
from esmdriver.utils.timing import Timers
from esmkernels.threads import single_threaded

STEPS, TIMED_STEPS = 229, 10
TIMED = ["run.start=2019-01-02", f"run.length={8 * TIMED_STEPS}d", "compute.device=cpu"]


def _metered(*overrides: str) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as file, patch.dict(os.environ, METER=file.name):
        ours(*overrides, "compute.device=cpu", module="benchmarks.free_network")
        return json.loads(Path(file.name).read_text())


@torch.no_grad()
@releasing_files()
def _reading(path: str) -> float:
    """The best of three passes over some steps' forcing, scaled to the whole run."""
    case = build_case(
        load_case(example_path("benchmark"), [*TIMED, *era5.as_forcing(path)]),
        Communicator(),
        CaseOptions(ignore_directory=True),
    )
    seconds = []
    for _ in range(3):
        began = time.process_time()
        with (
            single_threaded(),
            closing(Coupler(case.forcing.wiring, case.setup.device, case.ensemble.communicator, Timers())) as coupler,
        ):
            for step in range(TIMED_STEPS):
                coupler.collect("ocean", step)
        seconds.append(time.process_time() - began)
    return min(seconds) * STEPS / TIMED_STEPS


def work(options: Options) -> None:
    """processor time for the headline's 5 years and 50 members, with a free network"""
    row("writing history and restarts", _metered("components.ocean.forcing=[t2m]")["others"], {})
    row("the stepping thread's calls, on a tiny grid", _metered("components.ocean.grid=hpx4")["stepping"], {})
    with tempfile.TemporaryDirectory() as folder:
        for compressed in (True, False):
            files = era5.write_months(Path(folder, "era5"), "2019-01", 3, compressed=compressed)
            row(f"forcing from {'compressed' if compressed else 'uncompressed'} files", _reading(files), {})
        cache = Path(folder, "cache.zarr")
        esmdriver.prepare(example_path("benchmark"), [*TIMED, *era5.as_forcing(files), f"prepare.output={cache}"])
        row("forcing from a cache", _reading(str(cache)), {})
