"""A sweep: an ordinary run or campaign for each point, in `sweep/` under its directory. All share the workers."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import torch

from esmdriver import hub
from esmdriver.errors import InputError, RunError
from esmdriver.namelist.schema import CampaignSettings, CaseSettings, SweepSettings
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import kind_of, recording_the_end
from esmdriver.runtime import campaign, input_checks, resumption
from esmdriver.runtime.case import Case, CaseOptions, checked_case
from esmdriver.runtime.fleet import Fleet, Task, raise_for
from esmdriver.runtime.model_cache import ModelCache
from esmdriver.runtime.stopping import Stopper
from esmdriver.sources.archive import releasing_files

log = logging.getLogger("esmdriver")


@dataclass(frozen=True)
class _Checked:
    """What is kept of a point's case, which may be large."""

    facts: campaign.Facts
    device: torch.device


def check_points(
    settings: SweepSettings, model_cache: ModelCache, options: CaseOptions, every_start: bool
) -> Iterator[tuple[str, Case]]:
    """Checks the sweep's directory, and yields each point's checked case. That of a campaign is its first start's."""
    directory = RunDirectory(settings.run.directory, settings.resolved())
    _require_same_axes(directory, settings)
    commits: hub.Commits = dict(directory.provenance.get("commits", {}))
    for name, point in settings.points.items():
        try:
            if isinstance(point, CampaignSettings):
                starts = point.run.starts if every_start else campaign.first_and_last(point)
                case = campaign.check_starts(point, starts, model_cache, options.elsewhere, commits)
            else:
                own = replace(options, commits=commits, build=model_cache.model)
                case = _checked_run(point, own, elsewhere=bool(settings.compute.scheduler))
        except InputError as error:
            raise InputError(f"For {name}: {error}") from None
        commits |= case.commits
        yield name, case


def run_sweep(settings: SweepSettings, stopper: Stopper, began: float, partial: bool) -> None:
    """Runs the points that are not complete. The wall time counts from `began`, a reading of `time.monotonic()`."""
    directory = RunDirectory(settings.run.directory, settings.resolved())
    with Fleet(directory.path, settings.compute, stopper, began) as fleet, ExitStack() as stack:
        with fleet.model_cache() as model_cache:
            cases = check_points(settings, model_cache, CaseOptions(partial=partial), every_start=False)
            checked = {name: _Checked(campaign.facts_of(case), case.setup.device) for name, case in cases}
        stack.enter_context(directory.claimed())

        tasks: list[Task] = []
        campaigns: dict[str, RunDirectory] = {}
        for name, point in settings.points.items():
            own = checked[name]
            if isinstance(point, CaseSettings):
                tasks += [] if resumption.is_complete(point) else [Task(name, point, own.facts["commits"])]
                continue
            folder = RunDirectory(point.run.directory, point.resolved())
            stack.enter_context(folder.claimed())
            if (left := campaign.begin_leg(folder, point, own.facts, own.device)) is not None:
                tasks += [replace(task, name=f"{name}, {task.name}") for task in left]
                campaigns[name] = folder
        is_finished = directory.provenance.get("legs", [{}])[-1].get("outcome") == "finished"
        if not tasks and not campaigns and is_finished and directory.provenance["labels"] == settings.labels:
            log.info("The sweep in %s is already complete.", directory.path)
            return

        device = next(iter(checked.values())).device
        commits = {key: commit for own in checked.values() for key, commit in own.facts["commits"].items()}
        directory.begin_leg(settings.resolved(), device, {}, labels=settings.labels, commits=commits)
        log.info("Running %d runs, for a sweep of %d points.", len(tasks), len(checked))
        with recording_the_end(directory):
            errors = fleet.run(tasks, device)
            for name, folder in campaigns.items():
                with suppress(RunError), recording_the_end(folder):
                    raise_for({key: error for key, error in errors.items() if key.startswith(f"{name}, ")}, "starts")
            raise_for(errors, "runs")
        log.info("All %d points are done, after %.1f s.", len(checked), time.monotonic() - began)


def _require_same_axes(directory: RunDirectory, settings: SweepSettings) -> None:
    """Each point's own directory compares the rest of its namelist."""
    directory.require_free()
    if not directory.provenance:
        return
    kind = kind_of(directory.provenance["namelist"])
    if kind != "sweep":
        raise InputError(f"{directory.path} holds a {kind}, not a sweep. Use a new directory.")
    before = directory.provenance["labels"]
    if list(before) != list(settings.labels):
        raise InputError(
            f"The sweep in {directory.path} has the axes {', '.join(before)}, in that order. "
            "Their values can change, and the axes cannot. Use a new directory."
        )


def _checked_run(settings: CaseSettings, options: CaseOptions, elsewhere: bool) -> Case:
    if elsewhere:  # The workers may have a GPU where this process has none.
        settings = settings.on_cpu()
        options = replace(options, elsewhere=True)
    case = checked_case(settings, options)
    with releasing_files():
        input_checks.changes_ahead(case)
    return case
