"""Timing and printing."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from esmkernels.threads import single_threaded

RUN = Path(__file__).parents[1]


@dataclass(frozen=True)
class Options:
    device: torch.device
    quick: bool
    tiny: bool = False  # Sizes at which only the benchmark's own code is tested.

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    def sizes(self, paper: Sequence, others: Sequence) -> list:
        return [*paper, *([] if self.quick else others)]


@dataclass(frozen=True)
class Timing:
    seconds: float
    first: float  # With compilation and packing.
    result: object


def timed(work: Callable[[], object], ours: bool = False, budget: float = 1.5, runs: int = 3) -> Timing:
    """Our side runs as in the driver: one thread for each operation, and the cores share out whole pieces."""
    times, result = [], None
    with single_threaded() if ours else nullcontext():
        while len(times) < runs or (sum(times[1:]) < budget and len(times) < 200):
            del result
            begin = time.perf_counter()
            result = work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append(time.perf_counter() - begin)
    return Timing(min(times[1:]), times[0], result)


def show(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def row(case: str, ours: float, others: dict[str, float], note: str = "") -> None:
    versus = "; ".join(f"{name} {show(seconds)} = {seconds / ours:.2f}x" for name, seconds in others.items())
    print(f"  {case:<44}{show(ours):>9} | {'; '.join(filter(None, [versus, note]))}", flush=True)


def have(*peers: str) -> bool:
    if missing := [name for name in peers if not find_spec(name)]:
        print(f"  ({', '.join(missing)} is not installed)")
    return not missing


def process(*words: object, folder: str | Path = ".") -> tuple[float, float]:
    """Runs Python as a user would, with the default allocator. Returns the seconds and the peak resident gigabytes."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(RUN), *filter(None, [environment.get("PYTHONPATH")])])
    # A child's peak counts its parent's memory at the fork, so a small process stands between.
    meter = (
        "import resource as r, subprocess as s, sys, time; t = time.time(); s.run(sys.argv[1:], check=True, stdout=2); "
    )
    meter += "print(time.time() - t, r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    done = subprocess.run(
        [sys.executable, "-c", meter, sys.executable, *map(str, words)],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    seconds, peak = map(float, done.stdout.split())
    return seconds, peak / (1e9 if sys.platform == "darwin" else 1e6)
