"""A branch is the twin that a run from its control's start would be. The control's restarts only save it time."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from esmdriver.component import Setup, Tensors
from esmdriver.errors import InputError
from esmdriver.history.recorder import has_stream
from esmdriver.history.stream import Stream
from esmdriver.namelist.edits import EditSettings
from esmdriver.namelist.output import listed_diagnostics
from esmdriver.namelist.schema import CaseSettings, load
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.rundir import restart
from esmdriver.rundir.directory import RunDirectory, describe_platform
from esmdriver.rundir.experiment import differences, experiment_of
from esmdriver.rundir.restart_reader import load_restart
from esmdriver.rundir.results import Run
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.runtime.additions import require_not_set
from esmdriver.runtime.forcing import Forcing

log = logging.getLogger("esmdriver")


class Control:
    """The run that a new branch leaves. Nothing here writes to it."""

    def __init__(self, branch: CaseSettings) -> None:
        assert branch.run.branch
        self._branch = branch
        self.at = branch.run.branch.at
        path = branch.run.branch.control
        self.directory = RunDirectory(path, branch.resolved())
        if not self.directory.provenance:
            raise InputError(f"run.branch.from: there is no run in {path}. Run the control first.")
        settings = load(self.directory.run_namelist())
        if not isinstance(settings, CaseSettings):
            raise InputError(f"run.branch.from: {path} holds several runs. Name one of those in its folders.")
        self.settings = settings
        if self.at > (settings.run.stop or ""):
            raise InputError(f"run.branch.at is {self.at}, and the control stops at {settings.run.stop}. Extend it.")
        for key, old, new in differences(_inherited(settings), _inherited(branch)):
            raise InputError(
                f"{key} is {old!r} in the control {path} and {new!r} in the branch, which must inherit it. Let the "
                "branch's namelist extend the control's, and make any change of forcing with 'edits'."
            )
        self._require_same_earlier_edits()
        require_not_set(self.directory, "it can have no branch")

    def location(self, stream: str) -> str:
        """Returns where one of its stores is, once that is known to be its own and to have all its records."""
        control = Run(self.directory.path)
        control.group(stream)
        return control.location(stream)

    def departure(
        self, setup: Setup, forcing: Forcing, streams: Sequence[Stream], ensemble: Ensemble
    ) -> Snapshot | None:
        """Returns the control's latest restart that is unaffected by forcing at or after `at`.

        There is none to take if the branch has output that the control lacks.
        """
        if self.directory.provenance["legs"][-1]["platform"] != describe_platform(setup.device):
            log.warning("The control ran on other hardware or software, so the branch will not match it bit for bit.")
        if any(_stream(self._branch, name) != _stream(self.settings, name) for name in self._branch.history):
            log.info("The branch has output that its control lacks, so it runs from the start.")
            return None

        at = setup.calendar.parse(self.at)
        wiring = forcing.wiring
        needs = [need for spec in wiring.specs.values() for need in spec.imports]
        reads_instants = any(a == b for need in needs for a, b in need.when)
        last_shared = at - 1 if reads_instants else at  # An instant at `at` is already the branch's own.
        later_edits = [edit for edit in (*self._branch.edits, *self.settings.edits) if not self._is_earlier(edit)]
        last_clock = at - 1 if any(edit.at == self.at for edit in later_edits) else last_shared
        # Edits of states, and of what models pass on, go by each model's own clock.
        are_coupled = any(wiring.model_links(model) for model in wiring.specs)
        clocks_matter = are_coupled or any(edit.target == "state" for edit in later_edits)

        def is_unaffected(manifest: dict[str, Any]) -> bool:
            facts = manifest["facts"]
            clocks = [wiring.steps[model].tick(done) for model, done in facts["steps"].items()]
            return (
                facts["forcing_until"] <= last_shared
                and min(clocks) <= at
                and not (clocks_matter and max(clocks) > last_clock)
                and all(key in facts for key in wiring.keepers_of_frames)
                and all(has_stream(facts, stream) for stream in streams)
            )

        return self._latest_restart(is_unaffected, ensemble, setup.device)

    def require_same_start(self, states: Mapping[str, Tensors], ensemble: Ensemble, device: torch.device) -> None:
        """Refuses first states that differ from those in the control's first restart, if that is still there."""
        if any(edit.at == self.at == self.settings.run.start for edit in (*self._branch.edits, *self.settings.edits)):
            return
        first = self._latest_restart(lambda manifest: not any(manifest["facts"]["steps"].values()), ensemble, device)
        if first is None:
            return
        with ensemble.communicator.together():
            for name, state in states.items():
                for key, theirs in first.under(f"state/{name}/").items():
                    if not torch.allclose(state[key], theirs, rtol=1e-5, atol=1e-6):
                        raise InputError(f"The initial {key} of {name} has changed since the control started from it.")

    def _require_same_earlier_edits(self) -> None:
        """The edits that begin before the branch leaves must be the control's, in the same order."""
        inherited = [edit.resolved() for edit in self.settings.edits if self._is_earlier(edit)]
        for number, edit in enumerate(self._branch.edits):
            if not self._is_earlier(edit):
                continue
            if not inherited or edit.resolved() != inherited.pop(0):
                cure = "Leave 'branch' out" if edit.target == "initial" else f"Let it begin at {self.at} or later"
                raise InputError(f"edits.{number} begins before the branch leaves its control, at {self.at}. {cure}.")
        if inherited:
            raise InputError(
                f"The control has an edit of {inherited[0]['fields'][0]} that begins before {self.at}, and the branch "
                "lacks it. A list replaces the inherited one, so repeat the control's edits ahead of the new ones."
            )

    def _is_earlier(self, edit: EditSettings) -> bool:
        return edit.target == "initial" or (edit.at or edit.begin or self.settings.run.start) < self.at

    def _latest_restart(
        self, is_usable: Callable[[dict[str, Any]], bool], ensemble: Ensemble, device: torch.device
    ) -> Snapshot | None:
        """Returns the latest restart whose manifest is usable, and which every process can load."""
        communicator = ensemble.communicator
        for path in reversed(communicator.broadcast(restart.listed(self.directory.path / "restart"))):
            snapshot = None
            try:
                if restart.members_in(path) >= ensemble.size and is_usable(restart.read_manifest(path)):
                    snapshot = load_restart(path, ensemble.members, device)
            except restart.Damaged:  # Or just pruned, if the control is running.
                pass
            if all(communicator.all_gather(snapshot is not None)):
                return snapshot
        return None


def _inherited(settings: CaseSettings) -> dict[str, Any]:
    """Returns all that decides a run's states, but for its edits."""
    compute = {"precision": settings.compute.precision, "kernels": settings.compute.kernels}
    return experiment_of(settings.resolved(), settings.models) | {"edits": None, "compute": compute}


def _stream(settings: CaseSettings, name: str) -> Any:
    """Returns all that decides a stream's values, given the states."""
    stream = settings.history.get(name)
    if stream is None:
        return None
    listed = listed_diagnostics(settings.diagnostics)
    diagnostics = [settings.diagnostics[listed[key]] for key in (*stream.variables, *stream.indices) if key in listed]
    return stream.resolved() | {"path": None}, [diagnostic.resolved() for diagnostic in diagnostics]
