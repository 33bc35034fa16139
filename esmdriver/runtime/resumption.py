"""Decides where a leg begins: at the latest restart whose history is all there, or nowhere if the run is complete."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from esmdriver.component import Setup
from esmdriver.errors import GoingBackWarning, InputError
from esmdriver.history.recorder import has_stream
from esmdriver.history.stream import Stream
from esmdriver.namelist.schema import CaseSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.rundir import ownership, restart
from esmdriver.rundir.completeness import first_lost_record
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import ended_in_order
from esmdriver.rundir.restart_reader import load_restart
from esmdriver.rundir.results import LostRecords, Run
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.runtime.additions import added_keys

log = logging.getLogger("esmdriver")


@dataclass(frozen=True)
class Departure:
    """The restart that a leg begins from. `stores` hold the records that it has yet to copy from another run."""

    snapshot: Snapshot
    stores: dict[str, str]  # By stream.
    is_own: bool = True  # Whether the run's folder `restart` holds it just so.


def is_complete(settings: CaseSettings) -> bool:
    """Returns whether the run has finished at this stop, and still has all its records. Its restarts do not matter."""
    if not RunDirectory(settings.run.directory).provenance:
        return False
    run = Run(settings.run.directory)
    if not run.finished or run.namelist["run"]["stop"] != settings.run.stop:
        return False
    if added_keys(run.namelist, settings.resolved()):
        return False
    try:
        for name in run:
            run.group(name)
    except LostRecords:
        return False
    return True


def find_restart(
    directory: RunDirectory, streams: Sequence[Stream], stores: Mapping[str, str], ensemble: Ensemble, setup: Setup
) -> tuple[Path, Snapshot] | None:
    """Returns the restart to go on from, or None for a run that has yet to save one. Any later one is set aside."""
    communicator = ensemble.communicator
    problems = {}
    for path in reversed(communicator.broadcast(restart.listed(directory.path / "restart"))):
        problem = None
        with communicator.together():
            try:
                snapshot = load_restart(path, ensemble.members, setup.device)
                if communicator.is_root:
                    _require_own_restart(directory, path, snapshot.facts)
                    problem = _lost_history(directory, streams, stores, path, snapshot.facts)
            except restart.Damaged as error:
                problem = f"The restart {path} is damaged: {error}."
        if problem := communicator.first_not_none(problem):
            problems[path] = problem
            continue
        with communicator.together():
            if communicator.is_root:
                _go_back(directory, path, problems)
        return path, snapshot

    if problems:
        _, of_earliest = problems.popitem()
        raise InputError(f"{of_earliest} No earlier restart is left. Put back what is lost, or start a new run.")
    legs = directory.provenance.get("legs", [])
    _refuse_to_start_over(directory, [leg["end"] for leg in legs if ended_in_order(leg)])
    return None


def require_nothing_written(directory: RunDirectory, stores: Mapping[str, str], communicator: Communicator) -> None:
    """Refuses to start over a run whose history shows that it had a restart. A killed leg says nothing else."""
    with communicator.together():
        if communicator.is_root and directory.provenance:
            attributes = [ownership.attributes_of(location) or {} for location in stores.values()]
            begun = [attrs for attrs in attributes if attrs.get("complete_until", "") > attrs.get("start", "")]
            _refuse_to_start_over(directory, [attrs["complete_until"] for attrs in begun])


def _refuse_to_start_over(directory: RunDirectory, dates_reached: list[str]) -> None:
    if dates_reached:
        raise InputError(
            f"The run in {directory.path} has reached {max(dates_reached)}, and its folder 'restart' has no restart to "
            "go on from. Put one back, or start a new run."
        )


def _require_own_restart(directory: RunDirectory, path: Path, facts: Mapping[str, Any]) -> None:
    if facts.get("run_id", directory.identity) != directory.identity:
        raise InputError(f"The restart {path} is another run's. Move it away.")
    if not directory.has_leg(facts.get("leg_id")):
        raise InputError(f"The restart {path} belongs to another copy of this run. {directory.CURE_FOR_A_COPY}")


def _lost_history(
    directory: RunDirectory, streams: Sequence[Stream], stores: Mapping[str, str], path: Path, facts: Mapping[str, Any]
) -> str | None:
    """Returns a sentence on the records that a restart counts on and a store lacks, if there are any."""
    for stream in streams:
        if not has_stream(facts, stream) or restart.members_in(path) < stream.ensemble.size:  # A replay writes it.
            continue
        counts = {
            array: facts[f"history/{stream.name}/{track.field.name}"]["record"]
            for track in stream.tracks
            for array in track.arrays
        }
        lost = first_lost_record(stores[stream.name], counts, directory.has_leg)
        if lost is not None:
            since = stream.setup.calendar.text(int(stream.bounds[lost, 0]))
            return f"{stores[stream.name]} has lost records, from {since} on, that the restart {path} counts on."
    return None


def _go_back(directory: RunDirectory, path: Path, problems: Mapping[Path, str]) -> None:
    """Sets aside the later restarts that have `problems`, and says so if the run is to repeat some steps."""
    for later in problems:
        restart.set_aside(later)
    cause = next(iter(problems.values()), None)
    last_leg = directory.provenance["legs"][-1]
    if not cause and ended_in_order(last_leg) and restart.read_manifest(path)["time"] < last_leg["end"]:
        cause = f"The restart of {last_leg['end']} is gone from {path.parent}."
    if cause:
        words = f"{cause} Going back to {path.name}, and writing all that follows again."
        log.warning("%s", words)
        warnings.warn(words, GoingBackWarning, stacklevel=1)
