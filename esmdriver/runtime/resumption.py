"""Decides where a leg begins: at the latest restart whose history is all there, or nowhere if the run is complete."""

import logging
import warnings
from pathlib import Path
from typing import Any

from esmdriver.errors import GoingBackWarning, InputError
from esmdriver.history.store import lacking_in
from esmdriver.namelist.schema import CaseSettings
from esmdriver.rundir import ownership, restart
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import ended_in_order
from esmdriver.rundir.results import LostRecords, Run
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.runtime.case import Case

log = logging.getLogger("esmdriver")


def is_complete(settings: CaseSettings) -> bool:
    """Whether the run has finished at this stop, and still has all its records. Its restarts do not matter."""
    if not RunDirectory(settings.run.directory).provenance:
        return False
    run = Run(settings.run.directory)
    if not run.finished or run.namelist["run"]["stop"] != settings.run.stop:
        return False
    try:
        for name in run:
            run.group(name)
    except LostRecords:
        return False
    return True


def find_restart(case: Case) -> tuple[Path, Snapshot] | None:
    """The restart to go on from, or None for a run that has yet to save one. Any later one is set aside."""
    communicator, problems = case.communicator, {}
    for path in reversed(communicator.broadcast(restart.listed(case.directory.path / "restart"))):
        problem = None
        with communicator.together():
            try:
                snapshot = restart.load(path, case.ensemble.members, case.setup.device)
                problem = _objection(case, path, snapshot.facts) if communicator.is_root else None
            except restart.Damaged as error:
                problem = f"The restart {path} is damaged: {error}."
        if problem := communicator.first_not_none(problem):
            problems[path] = problem
            continue
        with communicator.together():
            if communicator.is_root:
                _go_back(case, path, problems)
        return path, snapshot
    if problems:
        raise InputError(
            f"{problems.popitem()[1]} No earlier restart is left. Put back what is lost, or start a new run."
        )
    with communicator.together():
        if communicator.is_root and (reached := _reached(case)):
            raise InputError(
                f"The run in {case.directory.path} has reached {reached}, and its folder 'restart' has no restart to "
                "go on from. Put one back, or start a new run."
            )
    return None


def _objection(case: Case, path: Path, facts: dict[str, Any]) -> str | None:
    if facts.get("run_id", case.directory.identity) != case.directory.identity:
        raise InputError(f"The restart {path} is another run's. Move it away.")
    if not case.directory.has_leg(facts.get("leg_id")):
        raise InputError(f"The restart {path} belongs to another copy of this run. Move it away.")
    for stream in case.streams:
        counts = {
            name: facts[f"history/{stream.name}/{track.field.name}"]["record"]
            for track in stream.tracks
            for name in track.arrays
        }
        if lacking := lacking_in(case.stores[stream.name], counts):
            since = case.setup.calendar.text(int(stream.bounds[min(lacking), 0]))
            return f"{case.stores[stream.name]} has lost records, from {since} on, that the restart {path} counts on."
    return None


def _reached(case: Case) -> str | None:
    """The latest date to which the run is known to have had a restart."""
    legs = case.directory.provenance.get("legs", [])
    dates = [leg["end"] for leg in legs if ended_in_order(leg)]
    if not dates and not case.control:  # A killed leg says nothing, but its history does. A branch inherits some.
        stores = (ownership.attributes_of(location) or {} for location in case.stores.values()) if legs else ()
        dates = [
            attrs["complete_until"] for attrs in stores if attrs.get("complete_until", "") > attrs.get("start", "")
        ]
    return max(dates, default=None)


def _go_back(case: Case, path: Path, problems: dict[Path, str]) -> None:
    for later in problems:
        restart.set_aside(later)
    cause = next(iter(problems.values()), None)
    last = case.directory.provenance["legs"][-1]
    if not cause and ended_in_order(last) and restart.read_manifest(path)["time"] < last["end"]:
        cause = f"The restart of {last['end']} is gone from {path.parent}."
    if cause:
        words = f"{cause} Going back to {path.name}, and writing all that follows again."
        log.warning("%s", words)
        warnings.warn(words, GoingBackWarning, stacklevel=1)
