"""A campaign: one ordinary run for each start, in `starts/` under its directory, on dask."""

import gc
import json
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from esmdriver import registry
from esmdriver.clock import Duration
from esmdriver.component import Model, Setup
from esmdriver.errors import InputError, RunError, Stopped
from esmdriver.namelist.schema import CampaignSettings, load, load_case
from esmdriver.namelist.values import ComponentSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir import fingerprints
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import earlier_settings, recording_the_end
from esmdriver.rundir.results import open_run
from esmdriver.runtime import input_checks
from esmdriver.runtime.case import FREE, Case, checked
from esmdriver.runtime.leg import run_leg
from esmdriver.runtime.resumption import is_complete
from esmdriver.runtime.stopping import Stopper
from esmdriver.runtime.tasks import run_tasks
from esmdriver.utils.progress import progress
from esmkernels.backends import EVERY_KERNEL

STOP = ".stop"  # While this file is there, workers stop after their step, for the reason that it holds.

log = logging.getLogger("esmdriver")


class _Watched(Setup):
    """Notices whether a model looks at its run's dates, for then it cannot serve another start."""

    looked = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("start", "stop"):
            object.__setattr__(self, "looked", True)
        return super().__getattribute__(name)


class ModelCache:
    """The models that this process has loaded for one leg of a campaign. One start at a time may use them."""

    def __init__(self) -> None:
        self.lock, self._leg = threading.Lock(), ""
        self._models: dict[str, tuple[Model, _Watched]] = {}

    def serve(self, leg: str) -> None:
        if leg != self._leg:
            self._leg, self._models = leg, {}

    def model(self, settings: ComponentSettings, setup: Setup) -> Model:
        key = json.dumps([settings.resolved(), str(setup.device), setup.precision])
        if key not in self._models or self._models[key][1].looked:
            watched = _Watched(*(getattr(setup, field.name) for field in fields(setup)))
            self._models[key] = registry.build(settings, watched), watched
        return self._models[key][0]


_model_cache = ModelCache()


def check_starts(
    settings: CampaignSettings, starts: Sequence[str], model_cache: ModelCache, elsewhere: bool = False
) -> Case:
    """Checks the campaign's directory, its edits and some of its starts. Returns the first of those."""
    directory, run = RunDirectory(settings.run.directory, settings.resolved()), settings.run
    before = earlier_settings(directory, settings, load, (*FREE, "run.start", "run.length"))
    if before and (dropped := sorted(set(before.run.starts) - set(run.starts))):
        raise InputError(f"The campaign in {directory.path} has the start {dropped[0]}. Starts can only be added.")
    for number, edit in enumerate(settings.edits):
        if not any((edit.until or "a") > start and (edit.begin or "") < run.stop_after(start) for start in run.starts):
            raise InputError(f"edits.{number} would change nothing: its window meets none of the campaign's runs.")

    elsewhere = elsewhere or bool(settings.compute.scheduler)
    like = _first_start(directory.path) if before else None

    def case_of(start: str) -> Case:
        own = settings.case(start)
        if settings.compute.scheduler:  # The workers may have a GPU where this process has none.
            own = own.model_copy(update={"compute": own.compute.model_copy(update={"device": "cpu"})})
        try:
            return checked(own, model_cache.model, whole=False, existing=False, elsewhere=elsewhere, like=like)
        except InputError as error:
            raise InputError(f"For the start {start}: {error}") from None

    cases: list[Case] = []
    for start in starts:
        cases[1:] = [case_of(start)]
    directory.require_weights(cases[0].weights)
    inputs = directory.provenance.get("inputs")  # The first releases did not record a campaign's.
    if before and (inputs is None or fingerprints.suspect(inputs, cases[0].inputs)):
        for start, begun in open_run(directory.path).runs.items():
            input_checks.require_same_past(case_of(start), begun.directory)
    return cases[0]


def run_campaign(settings: CampaignSettings, stopper: Stopper, began: float) -> None:
    directory, starts, compute = (
        RunDirectory(settings.run.directory, settings.resolved()),
        settings.run.starts,
        settings.compute,
    )
    leg = f"{directory.path} {time.time()}"
    try:
        with _model_cache.lock:
            _model_cache.serve(leg)
            case = check_starts(settings, list(dict.fromkeys([starts[0], starts[-1]])), _model_cache)
        with directory.claimed():
            (directory.path / STOP).unlink(missing_ok=True)
            left = [own for own in map(settings.case, starts) if not is_complete(own)]
            if not left and directory.provenance.get("legs", [{}])[-1].get("outcome") == "finished":
                log.info("The campaign in %s is already complete.", directory.path)
                return
            about = {name: model.spec.about for name, model in case.models.items()}
            marks = {"weights": case.weights, "inputs": case.inputs}
            directory.begin_leg(settings.resolved(), case.setup.device, {}, about=about, **marks)
            log.info("Running %d of %d starts, with %d members each.", len(left), len(starts), case.ensemble.size)
            for name, words in about.items():
                log.info("%s: %s", name, words)
            deadline = compute.walltime and time.time() + began + compute.walltime.nominal - time.monotonic()
            like = _first_start(directory.path)
            tasks = [(own.resolved(), leg, str(directory.path / STOP), deadline, like) for own in left]
            gpus = 0 if case.setup.device.type == "cpu" else 1 if ":" in compute.device else torch.cuda.device_count()
            stopper.mind_slurm()
            try:
                with recording_the_end(directory):
                    _run_starts(tasks, settings, gpus, stopper, directory.path / STOP)
            finally:
                _log_failed_kernels(directory.path)
            log.info("All %d starts are done, after %.1f s.", len(starts), time.monotonic() - began)
    finally:
        _model_cache.serve("")


def _first_start(directory: Path) -> str | None:
    """The folder of the first start that has begun. Those that begin later keep its precision and its kernels."""
    return next((str(path.parent) for path in sorted(directory.glob("starts/*/provenance.json"))), None)


def _log_failed_kernels(directory: Path) -> None:
    """A worker's warning reaches only its start's own log."""
    avoided = {start: run.provenance.get("reference_kernels", []) for start, run in open_run(directory).runs.items()}
    if failed := {start: own for start, own in avoided.items() if own and EVERY_KERNEL not in own}:
        start, kernels = next(iter(failed.items()))
        log.warning("%d starts do without kernels that failed, such as %s for %s.", len(failed), kernels[0], start)


def _run_starts(tasks: list[Any], settings: CampaignSettings, gpus: int, stopper: Stopper, stop: Path) -> None:
    """A start that fails does not hold up the others."""

    def listen() -> None:
        stopper.start()
        if (reason := stopper.reason()) and not stop.exists():
            stop.write_text(reason)

    errors: dict[str, RunError] = {}
    with progress(0, len(tasks), lambda done, _: f"start {done} of {len(tasks)}") as bar:
        for done, error in enumerate(run_tasks(_run_start, tasks, settings.compute, gpus, listen)):
            errors |= {tasks[done][0]["run"]["start"]: error} if error else {}
            bar(done + 1)
    for start, error in errors.items():
        if not isinstance(error, Stopped):
            raise type(error)(f"{len(errors)} of the starts did not finish. For the start {start}: {error}")
    if errors:
        cause = stop.read_text() if stop.exists() else "the time limit"
        raise Stopped(f"Stopped by {cause}, with {len(errors)} starts left. Run the same command to continue.", cause)


class _Follower(Stopper):
    def __init__(self, stop: str, deadline: float | None) -> None:
        super().__init__(Duration(seconds=int(deadline - time.time()) or -1) if deadline else None, time.monotonic())
        self._stop = Path(stop)

    def reason(self, reserve: float = 0) -> str | None:
        return "the campaign's leader" if self._stop.exists() else super().reason(reserve)


def _run_start(
    namelist: dict[str, Any], leg: str, stop: str, deadline: float | None, like: str | None
) -> RunError | None:
    with _model_cache.lock:
        _model_cache.serve(leg)
        stopper = _Follower(stop, deadline)
        stopper.mind_slurm()
        gc.freeze()  # The collection below then looks only at what this start made.
        try:
            if reason := stopper.reason():
                raise Stopped(reason)
            run_leg(load_case(namelist), Communicator(), stopper, _model_cache.model, whole=False, like=like)
        except RunError as error:
            return error.with_traceback(None)
        finally:
            gc.collect()  # A run's readers are in cycles, and hold their records.
            gc.unfreeze()
    return None
