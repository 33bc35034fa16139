"""Gives a run the streams or the members that were added to its namelist after it began.

Its steps so far are taken again, as an ordinary run in a hidden folder. The run itself is touched only once that has
ended in the same state: it then copies the new records, as a branch does its control's.
"""

import logging
import shutil
from pathlib import Path

import torch

from esmdriver import files
from esmdriver.errors import InputError
from esmdriver.history.recorder import has_stream
from esmdriver.namelist.schema import CaseSettings, load_case
from esmdriver.rundir import restart
from esmdriver.rundir.directory import REPLAY_FOLDER, RunDirectory
from esmdriver.rundir.restart_reader import load_restart
from esmdriver.rundir.results import Run
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.runtime.case import Case, CaseOptions
from esmdriver.runtime.resumption import Departure

log = logging.getLogger("esmdriver")


class Replay:
    """What a run needs in order to go on from a restart that lacks some of its streams or members."""

    def __init__(self, case: Case, path: Path, snapshot: Snapshot) -> None:
        self._case = case
        self._snapshot = snapshot
        self._adds_members = restart.members_in(path) < case.ensemble.size
        lacking = [stream.name for stream in case.streams if not has_stream(snapshot.facts, stream)]
        self._streams = list(case.settings.history) if self._adds_members else lacking
        self.is_needed = self._adds_members or bool(lacking)
        self.options = CaseOptions(partial=True, like=str(case.directory.path), build=case.same_model)

    @property
    def _directory(self) -> Path:
        """One for each set of additions, so that a stopped replay goes on only if it is still needed."""
        namelist = self._case.settings.resolved()
        decisive = [namelist[key] for key in ("ensemble", "history", "diagnostics")]
        mark = files.checksum_of([*decisive, self._streams, namelist["run"]["stop"], self._snapshot.facts["steps"]])
        return self._case.directory.path / f"{REPLAY_FOLDER}{mark[:12]}"

    def begin(self) -> CaseSettings:
        """Returns the settings of the run that repeats the steps, and removes any that is no longer needed."""
        case = self._case
        what = "members" if self._adds_members else "streams"
        log.info("Repeating the run from its start, for the %s that were added.", what)
        with case.ensemble.communicator.together():
            if case.ensemble.communicator.is_root:
                remove_replays(case.directory, but=self._directory)
        namelist = case.settings.resolved()
        history = {name: namelist["history"][name] | {"path": None} for name in self._streams}
        listed = {name for stream in case.streams if stream.name in history for name in stream.diagnostics}
        namelist["run"] |= {"directory": str(self._directory), "branch": None}
        namelist["diagnostics"] = {name: namelist["diagnostics"][name] for name in listed}
        return load_case(namelist | {"history": history})

    def departure(self) -> Departure:
        """Returns the run's restart with what the finished replay adds to it, and the stores to copy from."""
        case = self._case
        communicator = case.ensemble.communicator
        path = communicator.broadcast(restart.listed(self._directory / "restart")[-1:])[0]
        replayed = load_restart(path, case.ensemble.members, case.setup.device)
        if not all(communicator.all_gather(self._has_same_states(replayed))):
            if communicator.is_root:
                remove_replays(case.directory)
            raise InputError(
                f"Repeating the run in {case.directory.path} does not give the state that it had reached, so nothing "
                "can be added to it. Its hardware, software or initial state differed. Take the additions out again, "
                "or run the namelist in a new directory."
            )
        stores = communicator.broadcast({name: Run(self._directory).location(name) for name in self._streams})
        return Departure(replayed if self._adds_members else self._with_streams_of(replayed), stores, is_own=False)

    def _has_same_states(self, replayed: Snapshot) -> bool:
        """Compares those of this process's members that the run already had."""
        states = replayed.under("state/")
        return all(torch.equal(states[key][: len(old)], old) for key, old in self._snapshot.under("state/").items())

    def _with_streams_of(self, replayed: Snapshot) -> Snapshot:
        own = self._snapshot
        facts = own.facts | {key: value for key, value in replayed.facts.items() if key.startswith("history/")}
        facts["anomaly_checksums"] = own.facts.get("anomaly_checksums", {}) | replayed.facts["anomaly_checksums"]
        of_history = {key: tensor for key, tensor in replayed.tensors.items() if key.startswith("history/")}
        return Snapshot(own.tensors | of_history, facts)


def remove_replays(directory: RunDirectory, but: Path | None = None) -> None:
    """Removes a run's hidden folders of repeated steps."""
    for folder in directory.path.glob(f"{REPLAY_FOLDER}*"):
        if folder != but:
            shutil.rmtree(folder)
