"""Kills runs at seeded random moments, and checks that each continues to the result of an unbroken one.

    python run/kill_campaign.py [KILLS [SEED]]

The case saves a restart every other step and writes at every step, so most kills land in a write. Legs are forked from
this process to spare them the imports. Every tenth runs on two processes.
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import esmcomponents.ocean.slab.model  # noqa: F401
from esmdriver.commands import run as running
from esmdriver.commands.verify import first_difference
from esmdriver.rundir.results import Run

FORK = multiprocessing.get_context("fork")


def case(directory: Path, processes: int) -> dict:
    history = {
        "shards": {"variables": ["thetao"], "every": "3d", "members": True, "statistics": ["mean", "q10"]},
        "daily": {"variables": ["sst", "ws10"], "every": "1d", "time": "instant", "indices": ["global_sst"]},
        "monthly": {"variables": ["sic"], "every": "1mo", "statistics": ["std"], "grid": "10deg"},
    }
    return {
        "run": {"directory": directory, "start": "2001-01-20", "length": "40d"},
        "ensemble": {"members": 23},
        "components": {"atmosphere": "climatology", "ocean": {"type": "slab", "grid": "hpx8"}},
        "history": history,
        "restart": {"every": "2d"},
        "compute": {"processes": processes, "device": "cpu"},
    }


def attempt(directory: Path, processes: int, delay: float | None) -> float | None:
    """Kills the leg `delay` seconds after it takes its lock. If it finishes first, returns how long it took."""
    lock = directory / ".lock"
    lock.unlink(missing_ok=True)
    child = FORK.Process(target=running.run, args=[case(directory, processes)])
    child.start()
    while child.is_alive() and not lock.exists():
        time.sleep(0.002)
    began = time.monotonic()
    child.join(delay)
    child.kill()
    child.join()
    if child.exitcode not in (0, -9):
        sys.exit(f"A leg in {directory} failed with {child.exitcode}.")
    return time.monotonic() - began if child.exitcode == 0 else None


def compare(one: Path, other: Path) -> None:
    sys.exit(first_difference(Run(one), Run(other)))


if __name__ == "__main__":
    wanted, chance = int(sys.argv[1]) if sys.argv[1:] else 200, random.Random(int(sys.argv[2]) if sys.argv[2:] else 0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        attempt(Path(folder, "warm"), 1, None)
        seconds, kills, runs = attempt(Path(folder, "unbroken"), 1, None), 0, 0
        while kills < wanted:
            runs += 1
            directory = Path(folder, str(runs))
            while not attempt(
                directory, 1 + (kills % 10 == 3), chance.uniform(0, seconds / 2) if kills < wanted else None
            ):
                kills += 1
            check = FORK.Process(target=compare, args=[Path(folder, "unbroken"), directory])
            check.start()
            check.join()
            if check.exitcode:
                sys.exit(f"Run {runs} differs from the unbroken one.")
    print(f"{kills} kills in {runs} runs: every run equals the unbroken one, bit for bit.")
