"""Writes a product to Zarr in tasks on dask. A record is one chunk, so whatever a killed build wrote is whole."""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import zarr

from esmdriver import files
from esmdriver.errors import InputError, Stopped
from esmdriver.history.store import Store
from esmdriver.namelist import schema, text
from esmdriver.namelist.relocation import relocated, texts_in
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.training import TrainingSettings
from esmdriver.namelist.values import validate
from esmdriver.preparation.climatology import climatology
from esmdriver.preparation.destination import NOTHING_COMPLETE, work_directory
from esmdriver.preparation.for_model import cache_of_run, for_recipe
from esmdriver.preparation.layout import layout
from esmdriver.preparation.product import Product
from esmdriver.rundir import fingerprints, ownership
from esmdriver.rundir.completeness import Contents, files_of
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.experiment import require_same
from esmdriver.rundir.lifecycle import recording_the_end
from esmdriver.runtime.kernels import choice_for, giving_way
from esmdriver.runtime.stopping import Stopper
from esmdriver.runtime.tasks import run_tasks
from esmdriver.sources.archive import releasing_files
from esmdriver.sources.files import find
from esmdriver.training.calibration import store_calibration
from esmdriver.utils.progress import progress
from esmkernels.threads import single_threaded

# The keys that may differ when a store is taken up again.
FREE_KEYS = ("compute", "train", "history", "restart", "run.directory", "run.description", "ensemble", "prepare.output")

AnySettings = CaseSettings | TrainingSettings
T = TypeVar("T")

log = logging.getLogger("esmdriver")


class Task(NamedTuple):
    """Some consecutive records of one variable."""

    variable: int  # Its place in the product.
    block: range


@dataclass(frozen=True)
class _Workers:
    """Runs the tasks of one leg, tells `status` how far they are, and stops between them if asked."""

    settings: AnySettings
    directory: RunDirectory
    stopper: Stopper

    def run(self, work: Callable[[str, str, Task], T], tasks: Collection[Task], done_before: int = 0) -> list[T]:
        """Returns the result of `work` for each task, in the order of time."""
        namelist = json.dumps(self.settings.resolved())
        build_id = uuid.uuid4().hex  # A lasting worker must not reuse the readers of an earlier build.
        ordered = sorted(tasks, key=lambda task: (task.block.start, task.variable))
        total = done_before + len(ordered)
        results: list[T] = []
        began = time.monotonic()

        def news() -> dict[str, float | None]:
            seconds_left = (
                (time.monotonic() - began) / len(results) * (len(ordered) - len(results)) if results else None
            )
            return {"progress": (done_before + len(results)) / max(total, 1), "seconds_left": seconds_left}

        self.directory.news = news
        self.stopper.start()
        with (
            closing(
                run_tasks(work, [(namelist, build_id, task) for task in ordered], self.settings.compute)
            ) as running,
            progress(done_before, total, lambda done, _: f"task {done} of {total}") as bar,
        ):
            for result in running:
                results.append(result)
                done = done_before + len(results)
                bar(done)
                if done < total and (reason := self.stopper.reason()):
                    message = f"Stopped by {reason} after task {done} of {total}. Run the same command to continue."
                    raise Stopped(message, reason)
        return results


def prepare(namelist: schema.Namelist, overrides: Iterable[str] = ()) -> Path:
    """Builds the climatology, forcing cache or training set that a namelist's section `prepare` describes.

    It writes one Zarr store, at `prepare.output`, and keeps its log in a hidden folder beside that. After an
    interruption the same call goes on, and until it is done the store reads as empty. The records of a finished store
    are not written again. No run is started, and no run's directory is made.

    Args:
        namelist: The path of a YAML file, or a mapping with the same keys.
        overrides: Changes to the namelist, each as `"KEY=VALUE"`, as the option `--set` takes them.

    Returns:
        The path of the store.

    Raises:
        InputError: If the namelist or a source is wrong, or if the output exists and was made from something else.
        Stopped: At a signal, at `compute.walltime`, or near the end of a Slurm job.
    """
    began = time.monotonic()
    settings = _load(text.read(namelist, overrides))
    if settings.prepare is None:
        raise InputError(
            "The namelist has no section 'prepare'. For a run's forcing cache, add 'prepare: {output: PATH}'."
        )
    path = Path(settings.prepare.output)
    stopper = Stopper(settings.compute.walltime, began)
    with single_threaded(), torch.no_grad(), releasing_files(), giving_way(choice_for(settings.compute.kernels)):
        product = _product_of(settings)
        directory = work_directory(path)
        with files.writing(path), directory.claimed(f"preparing {path}"):
            earlier = _earlier_attributes(path, settings)
            if not earlier:  # Any legs are those of a store that has been removed.
                directory.provenance = {}
            directory.begin_leg(settings.resolved(), torch.device("cpu"), {})
            stopper.mind_slurm()
            with recording_the_end(directory, facts=lambda: directory.news()):
                with stopper.listening():
                    _fill(path, product, earlier, _Workers(settings, directory, stopper))
                if isinstance(settings, TrainingSettings) and product.kind == "training":
                    store_calibration(settings, path)
    return path


def _load(tree: text.Section) -> AnySettings:
    if "components" not in tree:
        return validate(TrainingSettings, tree, schema.calendar_in(tree, "prepare"))
    settings = schema.load(tree)
    if not isinstance(settings, CaseSettings):
        raise InputError(
            "A forcing cache serves one start, and those a whole number of steps later. Give one start, and no sweep."
        )
    return settings


def _product_of(settings: AnySettings) -> Product:
    if isinstance(settings, CaseSettings):
        return cache_of_run(settings)
    assert settings.prepare
    if settings.prepare.climatology:
        return climatology(settings.prepare)
    if settings.model is None:
        raise InputError(
            "prepare needs a 'model' to make a training set or cache for, or 'climatology: daily' or 'monthly'."
        )
    return for_recipe(settings.prepare, settings.model)


def _fill(path: Path, product: Product, earlier: Mapping[str, Any], workers: _Workers) -> None:
    """Writes the records that the store lacks, once it is known that those it has would come out the same today."""
    settings = workers.settings
    inputs = _fingerprint_of_inputs(product, settings)
    counts = {variable.field.name: len(variable.bounds) for variable in product.variables}
    tasks = [Task(number, block) for number, variable in enumerate(product.variables) for block in variable.blocks]
    lost = Contents(str(path)).lost_records(counts, listed=False) if earlier else {}
    left = _tasks_with(lost, tasks, product) if earlier else tasks
    if earlier and earlier["esmdriver_inputs"] != inputs:
        log.info("The inputs of %s have been copied or written since, so its records are compared with them.", path)
        if not all(workers.run(_is_unchanged, set(tasks) - set(left))):
            raise InputError(
                f"The data that {path} is made from have changed, or an earlier release read them differently. "
                "Remove it, or use a new output."
            )

    log.info("Preparing a %s in %s: %d of %d tasks are left.", product.kind, path, len(left), len(tasks))
    attrs = {
        "comment": product.comment,
        "esmdriver_kind": product.kind,
        "esmdriver_inputs": inputs,
        "esmdriver_namelist": json.dumps(settings.resolved()),
        "complete_until": NOTHING_COMPLETE if left else earlier["complete_until"],
    }
    store = Store(str(path), layout(product))
    store.open(attrs, None)
    store.discard(lost)
    store.commit(attrs["complete_until"], {})
    workers.run(_write, left, done_before=len(tasks) - len(left))
    end = max(variable.bounds[-1, 1] for variable in product.variables)
    store.commit(product.calendar.text(end), counts, finished=True)


def _tasks_with(records: Mapping[str, list[int]], tasks: list[Task], product: Product) -> list[Task]:
    """Returns the tasks that hold any of some records of each variable."""
    wanted = [set(records.get(variable.field.name, ())) for variable in product.variables]
    return [task for task in tasks if not wanted[task.variable].isdisjoint(task.block)]


def _earlier_attributes(path: Path, settings: AnySettings) -> dict[str, Any]:
    """Returns those of the store, if it has been begun. It must then be ours, and from the same namelist."""
    if not ownership.require_ours(path, "prepared store", "Use a new output."):
        return {}
    attrs = ownership.attributes_of(str(path)) or {}
    resolved = settings.resolved()
    namelist = json.loads(attrs["esmdriver_namelist"])
    namelist = relocated(namelist, namelist["prepare"]["output"], str(path), set(texts_in(resolved)))
    require_same(path, _load(text.from_mapping(namelist)).resolved(), resolved, FREE_KEYS)
    return attrs


def _fingerprint_of_inputs(product: Product, settings: AnySettings) -> str:
    """Returns one fingerprint for the sources and for the masks of the edits."""
    assert settings.prepare
    edits = settings.edits if isinstance(settings, CaseSettings) else settings.prepare.edits
    masks = find([edit.region.mask for edit in edits if edit.region and edit.region.mask])
    return fingerprints.summary(product.inputs | {file.location: file.fingerprint() for file in masks})


@lru_cache(4)
def _product_for_thread(namelist: str, _build_id: str, _thread: int) -> tuple[Path, Product]:
    """Returns the store's path and the product. Each thread of a worker builds its own readers, once."""
    settings = _load(text.from_mapping(json.loads(namelist)))
    assert settings.prepare
    return Path(settings.prepare.output), _product_of(settings)


def _compute(namelist: str, build_id: str, task: Task) -> tuple[Path, np.ndarray]:
    """Returns the path of a task's array, and its records as the inputs give them."""
    path, product = _product_for_thread(namelist, build_id, threading.get_ident())
    variable = product.variables[task.variable]
    return path / variable.field.name, torch.stack(list(variable.compute(task.block))).numpy()


def _write(namelist: str, build_id: str, task: Task) -> None:
    path, values = _compute(namelist, build_id, task)
    array = zarr.open_array(path, mode="r+").with_config({"write_empty_chunks": True})
    array[task.block.start : task.block.stop] = values.reshape(-1, *array.shape[1:])
    files.sync_all(path / file for record in task.block for file in files_of(array, record))


def _is_unchanged(namelist: str, build_id: str, task: Task) -> bool:
    """Returns whether the stored records are what the inputs give, to within the rounding of another processor."""
    path, values = _compute(namelist, build_id, task)
    stored = np.asarray(zarr.open_array(path, mode="r")[task.block.start : task.block.stop]).ravel()
    rounding = 1e-6 * np.nanmax(abs(stored), initial=0)
    return stored.size == values.size and np.allclose(stored, values.ravel(), rtol=0, atol=rounding, equal_nan=True)
