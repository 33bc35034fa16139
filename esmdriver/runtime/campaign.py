"""A campaign: one ordinary run for each start, in `starts/` under its directory, on dask."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from esmdriver.clock import Calendar
from esmdriver.errors import InputError
from esmdriver.namelist.schema import CampaignSettings, load
from esmdriver.rundir import fingerprints, restart
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import earlier_settings, recording_the_end
from esmdriver.rundir.results import open_run
from esmdriver.runtime import input_checks
from esmdriver.runtime.additions import added_keys, require_repeatable
from esmdriver.runtime.case import FREE_KEYS, Case, CaseOptions, checked_case
from esmdriver.runtime.fleet import Fleet, Task, raise_for
from esmdriver.runtime.model_cache import ModelCache
from esmdriver.runtime.resumption import is_complete
from esmdriver.runtime.stopping import Stopper
from esmkernels.names import EVERY_KERNEL

Facts = dict[str, Any]  # For a campaign's provenance.

log = logging.getLogger("esmdriver")


def first_and_last(settings: CampaignSettings) -> list[str]:
    """Returns the starts that `run` checks beforehand."""
    starts = settings.run.starts
    return list(dict.fromkeys([starts[0], starts[-1]]))


def check_starts(
    settings: CampaignSettings,
    starts: Sequence[str],
    model_cache: ModelCache,
    elsewhere: bool = False,
    commits: Mapping[str, str] | None = None,
) -> Case:
    """Checks the campaign's directory, its edits and some of its starts. Returns the case of the first of those."""
    directory = RunDirectory(settings.run.directory, settings.resolved())
    before = earlier_settings(directory, settings, load, (*FREE_KEYS, "run.start", "run.length"), added_keys)
    begun = open_run(directory.path).runs if before else {}
    if before and (dropped := sorted(set(before.run.starts) - set(settings.run.starts))):
        raise InputError(f"The campaign in {directory.path} has the start {dropped[0]}. Starts can only be added.")
    if before and (added := added_keys(before.resolved(), settings.resolved())):
        for run in begun.values():
            require_repeatable(RunDirectory(run.directory), added)
    _require_edits_in_some_run(settings)

    options = CaseOptions(
        ignore_directory=True,
        partial=True,
        elsewhere=elsewhere or bool(settings.compute.scheduler),
        like=_first_start(directory.path),
        commits={**(commits or {}), **directory.provenance.get("commits", {})},
        build=model_cache.model,
    )
    first = _checked_start(settings, starts[0], options)
    options = replace(options, commits=first.commits)
    for start in starts[1:]:
        first.commits.update(_checked_start(settings, start, options).commits)
    directory.require_weights(first.models.weights)

    inputs = directory.provenance.get("inputs")  # The first releases did not record a campaign's.
    if inputs is None or fingerprints.suspects(inputs, first.inputs.every):
        for start, run in begun.items():
            input_checks.require_same_past(_checked_start(settings, start, options), run.directory)
    return first


def run_campaign(settings: CampaignSettings, stopper: Stopper, began: float) -> None:
    """Runs the starts that are not complete. The wall time counts from `began`, a reading of `time.monotonic()`."""
    directory = RunDirectory(settings.run.directory, settings.resolved())
    with Fleet(directory.path, settings.compute, stopper, began) as fleet:
        with fleet.model_cache() as model_cache:
            case = check_starts(settings, first_and_last(settings), model_cache)
        with directory.claimed():
            tasks = begin_leg(directory, settings, facts_of(case), case.setup.device)
            if tasks is None:
                log.info("The campaign in %s is already complete.", directory.path)
                return
            starts = len(settings.run.starts)
            log.info("Running %d of %d starts, with %d members each.", len(tasks), starts, case.ensemble.size)
            for name, description in case.models.descriptions.items():
                log.info("%s: %s", name, description)
            try:
                with recording_the_end(directory):
                    raise_for(fleet.run(tasks, case.setup.device), "starts")
            finally:
                _log_failed_kernels(directory.path)
            log.info("All %d starts are done, after %.1f s.", starts, time.monotonic() - began)


def facts_of(case: Case) -> Facts:
    """Returns what a campaign records of its first start's case."""
    return {
        "about": case.models.descriptions,
        "weights": case.models.weights,
        "commits": case.commits,
        "inputs": case.inputs.every,
        "lacks_initial_state": case.has_restart,
    }


def begin_leg(
    directory: RunDirectory, settings: CampaignSettings, facts: Facts, device: torch.device
) -> list[Task] | None:
    """Records a leg of a claimed campaign, and returns its starts that are left. It is None if all is complete."""
    left = [run for _, run in settings.runs() if not is_complete(run)]
    if not left and directory.provenance.get("legs", [{}])[-1].get("outcome") == "finished":
        return None
    facts = dict(facts)
    if facts.pop("lacks_initial_state"):  # It must be the same if it comes back.
        facts["inputs"] = directory.provenance.get("inputs", {}) | facts["inputs"]
    directory.begin_leg(settings.resolved(), device, {}, **facts)
    like = _first_start(directory.path)
    return [Task(f"the start {run.run.start}", run, facts["commits"], directory.identity, like) for run in left]


def _require_edits_in_some_run(settings: CampaignSettings) -> None:
    run = settings.run
    calendar = Calendar(run.calendar)
    for number, given in enumerate(settings.edits):
        dated = ((start, given.dated(start, calendar)) for start in run.starts)
        if not any(edit.meets(start, run.stop_after(start)) for start, edit in dated):
            raise InputError(f"edits.{number} would change nothing: its window meets none of the campaign's runs.")


def _checked_start(settings: CampaignSettings, start: str, options: CaseOptions) -> Case:
    """Builds a start's case with its initial state, or without if it has a restart and that state is gone."""
    run = settings.case(start)
    if settings.compute.scheduler:  # The workers may have a GPU where this process has none.
        run = run.on_cpu()
    try:
        try:
            return checked_case(run, options)
        except InputError:
            if not restart.listed(Path(run.run.directory) / "restart"):
                raise
            return checked_case(run, replace(options, ignore_directory=False))
    except InputError as error:
        raise InputError(f"For the start {start}: {error}") from None


def _first_start(directory: Path) -> str | None:
    """Returns the folder of the first start that has begun. Later ones keep its precision and its kernels."""
    return next((str(path.parent) for path in sorted(directory.glob("starts/*/provenance.json"))), None)


def _log_failed_kernels(directory: Path) -> None:
    """A worker's warning reaches only its start's own log."""
    avoided = {start: run.provenance.get("reference_kernels", []) for start, run in open_run(directory).runs.items()}
    failed = {start: kernels for start, kernels in avoided.items() if kernels and EVERY_KERNEL not in kernels}
    if failed:
        start, kernels = next(iter(failed.items()))
        log.warning("%d starts do without kernels that failed, such as %s for %s.", len(failed), kernels[0], start)
