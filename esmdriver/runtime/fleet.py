"""Many ordinary runs side by side, on dask: those of a campaign or a sweep."""

import gc
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from esmdriver import hub
from esmdriver.clock import Duration
from esmdriver.errors import RunError, Stopped
from esmdriver.namelist.schema import CaseSettings, ComputeSettings, load_case
from esmdriver.parallel.communicator import Communicator
from esmdriver.runtime.case import CaseOptions
from esmdriver.runtime.leg import run_leg
from esmdriver.runtime.model_cache import ModelCache
from esmdriver.runtime.stopping import Stopper
from esmdriver.runtime.tasks import run_tasks
from esmdriver.utils.progress import progress

STOP_FILE = ".stop"  # While it is there, workers stop after their step, for the reason that it holds.

_model_cache = ModelCache()


@dataclass(frozen=True)
class Task:
    """One run for a worker."""

    name: str  # In messages, such as `the start 1990-01-01`.
    settings: CaseSettings
    commits: hub.Commits
    campaign_id: str | None = None
    like: str | None = None  # The directory of its campaign's first start.


@dataclass(frozen=True)
class _Orders:
    """What the workers are told, for all the runs of one leg."""

    leg: str  # Tells this leg from any other that a lasting worker has served.
    stop_file: Path
    deadline: float | None  # By `time.time()`.


class Fleet:
    """The workers of one leg of the work in a directory. The wall time counts from `began`, by `time.monotonic()`."""

    def __init__(self, directory: Path, compute: ComputeSettings, stopper: Stopper, began: float) -> None:
        self._compute = compute
        self._stopper = stopper
        deadline = time.time() + began + compute.walltime.nominal - time.monotonic() if compute.walltime else None
        self._orders = _Orders(f"{directory} {time.time()}", directory / STOP_FILE, deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _model_cache.serve("")

    @contextmanager
    def model_cache(self) -> Iterator[ModelCache]:
        """Gives this process's models, for checking the runs. A worker on one of its threads then has them loaded."""
        with _model_cache.lock:
            _model_cache.serve(self._orders.leg)
            yield _model_cache

    def run(self, tasks: Sequence[Task], device: torch.device) -> dict[str, RunError]:
        """Runs the tasks, and returns the errors by their names. One that fails does not hold up the others."""
        stop_file = self._orders.stop_file
        stop_file.unlink(missing_ok=True)
        self._stopper.mind_slurm()

        def pass_on_a_stop() -> None:
            self._stopper.start()
            reason = self._stopper.reason()
            if reason and not stop_file.exists():
                stop_file.write_text(reason)

        given = [(task.settings.resolved(), task.commits, task.campaign_id, task.like, self._orders) for task in tasks]
        errors: dict[str, RunError] = {}
        with progress(0, len(tasks), lambda done, _: f"run {done} of {len(tasks)}") as bar:
            for done, error in enumerate(run_tasks(_run, given, self._compute, self._gpus(device), pass_on_a_stop)):
                if isinstance(error, Stopped):
                    error.reason = stop_file.read_text() if stop_file.exists() else "the time limit"
                if error:
                    errors[tasks[done].name] = error
                bar(done + 1)
        return errors

    def _gpus(self, device: torch.device) -> int:
        """Returns how many GPUs the workers share."""
        if device.type == "cpu":
            return 0
        return 1 if ":" in self._compute.device else torch.cuda.device_count()


def raise_for(errors: Mapping[str, RunError], what: str) -> None:
    """Raises one error for those of some runs, which `what` calls starts or runs. A failure counts before a stop."""
    for name, error in errors.items():
        if not isinstance(error, Stopped):
            raise type(error)(f"{len(errors)} of the {what} did not finish. For {name}: {error}")
    for error in errors.values():
        assert isinstance(error, Stopped)
        words = f"Stopped by {error.reason}, with {len(errors)} {what} left. Run the same command to continue."
        raise Stopped(words, error.reason)


class _WorkerStopper(Stopper):
    """Stops a run at the deadline of all, or when their leader says so."""

    def __init__(self, orders: _Orders) -> None:
        walltime = Duration(seconds=int(orders.deadline - time.time()) or -1) if orders.deadline else None
        super().__init__(walltime, time.monotonic())
        self._stop_file = orders.stop_file

    def reason(self, reserve: float = 0) -> str | None:
        return "the campaign's leader" if self._stop_file.exists() else super().reason(reserve)


def _run(
    namelist: dict[str, Any], commits: hub.Commits, campaign_id: str | None, like: str | None, orders: _Orders
) -> RunError | None:
    """Does one run on a worker, and returns its error, if any."""
    with _model_cache.lock:
        _model_cache.serve(orders.leg)
        stopper = _WorkerStopper(orders)
        stopper.mind_slurm()
        options = CaseOptions(
            partial=True, like=like, campaign_id=campaign_id, commits=commits, build=_model_cache.model
        )
        gc.freeze()  # The collection below then looks only at what this run made.
        try:
            if reason := stopper.reason():
                raise Stopped(reason)
            run_leg(load_case(namelist), Communicator(), stopper, options)
        except RunError as error:
            return error.with_traceback(None)
        finally:
            gc.collect()  # A run's readers are in cycles, and hold their records.
            gc.unfreeze()
    return None
