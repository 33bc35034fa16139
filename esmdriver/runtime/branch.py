"""A branch is the twin that a run from its control's start would be. The control's restarts only save it time."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from esmdriver.component import Tensors
from esmdriver.errors import InputError
from esmdriver.namelist.schema import CaseSettings, Edit, load
from esmdriver.rundir import restart
from esmdriver.rundir.directory import RunDirectory, describe_platform
from esmdriver.rundir.experiment import differences, experiment_of
from esmdriver.rundir.results import Run
from esmdriver.rundir.snapshot import Snapshot

if TYPE_CHECKING:
    from esmdriver.runtime.case import Case

log = logging.getLogger("esmdriver")


class Control:
    """The run that a new branch leaves. Nothing here writes to it."""

    def __init__(self, branch: CaseSettings) -> None:
        assert branch.run.branch
        path, self.at = branch.run.branch.control, branch.run.branch.at
        self.directory = RunDirectory(path, branch.resolved())
        if not self.directory.provenance:
            raise InputError(f"run.branch.from: there is no run in {path}. Run the control first.")
        settings = load(self.directory.run_namelist())
        if not isinstance(settings, CaseSettings):
            raise InputError(f"run.branch.from: {path} is a campaign. Name one of the runs in its folder 'starts'.")
        self.settings = settings
        if self.at > (settings.run.stop or ""):
            raise InputError(f"run.branch.at is {self.at}, and the control stops at {settings.run.stop}. Extend it.")
        theirs, ours = (_inherited(own) for own in (settings, branch))
        for key, old, new in differences(theirs, ours):
            raise InputError(
                f"{key} is {old!r} in the control {path} and {new!r} in the branch, which must inherit it. Let the "
                "branch's namelist extend the control's, and make any change of forcing with 'edits'."
            )
        self._require_same_past(branch.edits)

    def _require_same_past(self, edits: list[Edit]) -> None:
        def past(edit: Edit) -> bool:
            return edit.target == "initial" or (edit.begin or self.settings.run.start) < self.at

        theirs = [edit.resolved() for edit in self.settings.edits if past(edit)]
        for number, edit in enumerate(edits):
            if past(edit) and edit.resolved() not in theirs[:1]:
                cure = "Leave 'branch' out" if edit.target == "initial" else f"Give it 'from: {self.at}' or later"
                raise InputError(f"edits.{number} begins before the branch leaves its control, at {self.at}. {cure}.")
            theirs = theirs[past(edit) :]
        if theirs:
            raise InputError(
                f"The control has an edit of {theirs[0]['fields'][0]} that begins before {self.at}, and the branch "
                "lacks it. A list replaces the inherited one, so repeat the control's edits ahead of the new ones."
            )

    def location(self, stream: str) -> str:
        """That of one of its stores, which must be its own and have all its records."""
        control = Run(self.directory.path)
        control.complete_until(stream)
        return control.location(stream)

    def departure(self, case: "Case") -> Snapshot | None:
        """The last whole restart that no forcing from `at` on has entered, if it serves the branch's streams."""
        if self.directory.provenance["legs"][-1]["platform"] != describe_platform(case.setup.device):
            log.warning("The control ran on other hardware or software, so the branch will not match it bit for bit.")
        if any(_stream(case.settings, name) != _stream(self.settings, name) for name in case.settings.history):
            log.info("The branch has output that its control lacks, so it runs from the start.")
            return None
        at = case.setup.calendar.parse(self.at)
        instants = any(a == b for spec in case.wiring.specs.values() for need in spec.imports for a, b in need.when)

        def before(manifest: dict[str, Any]) -> bool:
            return (
                manifest["facts"]["forcing_until"] <= at - instants
                and case.setup.calendar.parse(manifest["time"]) <= at
            )

        return self._latest(case, before)

    def require_same_start(self, case: "Case", states: dict[str, Tensors]) -> None:
        first = self._latest(case, lambda manifest: not any(manifest["facts"]["steps"].values()))
        with case.communicator.together():
            for name, state in states.items():
                for key, theirs in (first.under(f"state/{name}/") if first else {}).items():
                    if not torch.allclose(state[key], theirs, 1e-5, 1e-6):
                        raise InputError(f"The initial {key} of {name} has changed since the control started from it.")

    def _latest(self, case: "Case", usable: Callable[[dict[str, Any]], bool]) -> Snapshot | None:
        for path in reversed(case.communicator.broadcast(restart.listed(self.directory.path / "restart"))):
            snapshot = None
            try:
                if usable(restart.read_manifest(path)):
                    snapshot = restart.load(path, case.ensemble.members, case.setup.device)
            except restart.Damaged:  # Or just pruned, if the control is running.
                pass
            if all(case.communicator.all_gather(snapshot is not None)):
                return snapshot
        return None


def _inherited(settings: CaseSettings) -> dict[str, Any]:
    """All that decides a run's states, but for its edits."""
    compute = {"precision": settings.compute.precision, "kernels": settings.compute.kernels}
    return experiment_of(settings.resolved(), settings.models) | {"edits": None, "compute": compute}


def _stream(settings: CaseSettings, name: str) -> Any:
    """All that decides a stream's values, given the states."""
    if not (stream := settings.history.get(name)):
        return None
    own = [settings.diagnostics.get(key) for key in (*stream.variables, *stream.indices)]
    return stream.resolved() | {"path": None}, [diagnostic and diagnostic.resolved() for diagnostic in own]
