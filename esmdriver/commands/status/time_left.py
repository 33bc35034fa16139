"""Estimates of the computing time that remains, in seconds. They are None until there is something to go by.

A killed leg does not record its end, so its speed comes from the date of the last file that it wrote.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from esmdriver.clock import DAY, YEAR
from esmdriver.rundir import restart
from esmdriver.rundir.results import Run

Leg = Mapping[str, Any]  # An entry under `legs` in a provenance.


def years_per_day(run: Run, legs: Sequence[Leg], latest_restart: Path | None) -> float | None:
    """Returns the speed of the last leg that has one."""
    for leg in reversed(legs):
        if leg.get("years_per_day"):
            return leg["years_per_day"]
    if latest_restart is None:
        return None
    reached = restart.read_manifest(latest_restart)["time"]
    years = (run.calendar.parse(reached) - run.calendar.parse(legs[-1]["start"])) / YEAR
    days = ((latest_restart / restart.MANIFEST).stat().st_mtime - _began(legs[-1])) / DAY
    return years / days if years > 0 and days > 0 else None


def of_campaign(starts: Iterable[Mapping[str, Any]], progress: float) -> float | None:
    """Goes by the time during which any start was running, given the status of each start that has begun."""
    spans = []
    for start in starts:
        spans += [(_began(leg), _ended(leg)) for leg in start["legs"] if "ended" in leg]
        if start["state"] == "running":
            spans.append((_began(start["legs"][-1]), time.time()))
    busy = 0.0
    counted_until = 0.0
    for began, ended in sorted(spans):
        busy += max(ended - max(began, counted_until), 0)
        counted_until = max(counted_until, ended)
    return busy * (1 - progress) / progress if spans and progress else None


def of_training(legs: Sequence[Leg], shares: Sequence[float], epochs_done: int, losses: Path) -> float | None:
    """Goes by the legs whose time and epochs are known. `shares` is the share of the work done after n epochs."""
    first_epochs = [0, *(leg.get("epochs_before") for leg in legs[1:])]
    last_epochs = [*first_epochs[1:], epochs_done]
    seconds = 0.0
    share = 0.0
    for leg, first, last in zip(legs, first_epochs, last_epochs):
        if first is None or last is None or last <= first:
            continue
        if "ended" in leg:
            seconds += _ended(leg) - _began(leg)
        elif last == epochs_done:
            seconds += max(losses.stat().st_mtime - _began(leg), 0)
        else:
            continue
        share += shares[last] - shares[first]
    return seconds / share * (1 - shares[epochs_done]) if share else None


def shares_of_work(train: Mapping[str, Any]) -> list[float]:
    """Returns the share of a training's work that is done after 0, 1, 2, ... epochs.

    An epoch's work grows with its calls, and with its samples where the namelist gives them for every stage.
    """
    samples = [stage.get("samples") or train.get("samples") for stage in train["stages"]]
    if not all(samples):
        samples = [1] * len(samples)
    done = [0]
    for stage, count in zip(train["stages"], samples):
        for _ in range(stage["epochs"]):
            done.append(done[-1] + stage["calls"] * count)
    return [work / done[-1] for work in done]


def _began(leg: Leg) -> float:
    return datetime.fromisoformat(leg["began"]).timestamp()


def _ended(leg: Leg) -> float:
    return datetime.fromisoformat(leg["ended"]).timestamp()
