"""Writes a product to Zarr in tasks on dask. A record is one chunk, so whatever a killed build wrote is whole."""

import gc
import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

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
from esmdriver.preparation.continuation import AnySettings, settings_to_begin, settings_to_continue
from esmdriver.preparation.destination import NOTHING_COMPLETE, work_directory
from esmdriver.preparation.for_model import cache_of_run, for_recipe
from esmdriver.preparation.layout import layout
from esmdriver.preparation.origins import are_only_added_to, note_origins
from esmdriver.preparation.product import Product
from esmdriver.preparation.tasks import Task, divided, outermost, tasks_of
from esmdriver.rundir import fingerprints, ownership
from esmdriver.rundir.completeness import Contents, files_of
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import recording_the_end
from esmdriver.runtime.kernels import choice_for, giving_way
from esmdriver.runtime.stopping import Stopper
from esmdriver.runtime.tasks import run_tasks
from esmdriver.sources.archive import releasing_files
from esmdriver.sources.files import find
from esmdriver.training.calibration import forget_calibrations, store_calibration
from esmdriver.utils.progress import progress
from esmkernels import memory
from esmkernels.threads import single_threaded

T = TypeVar("T")

log = logging.getLogger("esmdriver")

# By the id of a build, the product that its own process has made. The first thread to do a task there takes it over.
_made_already: dict[str, Product] = {}


@dataclass(frozen=True)
class _Workers:
    """Runs the tasks of one leg, tells `status` how far they are, and stops between them if asked."""

    settings: AnySettings
    directory: RunDirectory
    stopper: Stopper
    build_id: str  # A lasting worker must not reuse the readers of an earlier build.

    def run(self, work: Callable[[str, str, Task], T], tasks: Collection[Task], done_before: int = 0) -> list[T]:
        """Returns the result of `work` for each task, in the order of time."""
        namelist = json.dumps(self.settings.resolved())
        ordered = sorted(tasks, key=lambda task: (task.block.start, task.variables))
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
                run_tasks(work, [(namelist, self.build_id, task) for task in ordered], self.settings.compute)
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
    are not written again. With a later `stop`, a training set or a cache is extended. No run is started, and no run's
    directory is made.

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
        _, filling = _taken_up(path, settings)
        product = _probed(_product_of(filling))
        directory = work_directory(path)
        with files.writing(path), directory.claimed(f"preparing {path}"):
            earlier, filling_now = _taken_up(path, settings)
            if filling_now.resolved() != filling.resolved():
                raise InputError(f"Another command has just written {path}. Run this one again.")
            if not earlier:  # Any legs are those of a store that has been removed.
                directory.provenance = {}
            directory.begin_leg(settings.resolved(), torch.device("cpu"), {})
            stopper.mind_slurm()
            with recording_the_end(directory, facts=lambda: directory.news()):
                with stopper.listening(), _new_build(product) as build_id:
                    _fill(path, product, earlier, _Workers(filling, directory, stopper, build_id))
                if isinstance(settings, TrainingSettings) and product.kind == "training":
                    del product  # The readers of a large source hold gigabytes, which the calibration can use.
                    gc.collect()
                    memory.release()
                    store_calibration(settings, path)
    return path


@contextmanager
def _new_build(product: Product) -> Iterator[str]:
    """Gives a build its id, and lets go of this process's readers at its end."""
    build_id = uuid.uuid4().hex
    _made_already[build_id] = product
    try:
        yield build_id
    finally:
        _made_already.pop(build_id, None)
        _product_for_thread.cache_clear()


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


def _probed(product: Product) -> Product:
    """Returns the product, once the last record of each variable has proved to be readable."""
    for variable in product.variables:
        variable.probe()
    return product


def _fill(path: Path, product: Product, earlier: Mapping[str, Any], workers: _Workers) -> None:
    """Writes the records that the store lacks, once it is known that those it has would come out the same today."""
    inputs = _inputs_of(product, workers.settings)
    left = tasks = tasks_of(product)
    damaged: dict[str, list[int]] = {}
    if earlier:
        contents = Contents(str(path))
        lost = contents.lost_records(product.counts, listed=False)
        damaged = {name: records for name, records in lost.items() if records[0] < contents.final_records(name)}
        done, left = divided(product, lost)
        if earlier["esmdriver_inputs"] != fingerprints.summary(inputs):
            _require_unchanged(path, done, workers, only_added=are_only_added_to(path, product, inputs))

    kind = "training set" if product.kind == "training" else product.kind
    log.info("Preparing a %s in %s: %d of %d tasks are left.", kind, path, len(left), len(tasks))
    end = product.calendar.text(product.end)
    complete_until = earlier["complete_until"] if earlier and not damaged else NOTHING_COMPLETE
    earlier_end = earlier.get("esmdriver_end") or earlier.get("complete_until")
    if earlier_end not in (None, NOTHING_COMPLETE, end):
        forget_calibrations(path, from_year=product.calendar.date(product.calendar.parse(earlier_end)).year)
    attrs = {
        "comment": product.comment,
        "esmdriver_kind": product.kind,
        "esmdriver_inputs": fingerprints.summary(inputs),
        "esmdriver_namelist": json.dumps(workers.settings.resolved()),
        "esmdriver_end": end,
        "complete_until": complete_until,
    }
    store = Store(str(path), layout(product))
    store.open(attrs, None)
    store.discard(damaged)
    store.commit(complete_until, {})
    note_origins(path, product, inputs)
    workers.run(_write, left, done_before=len(tasks) - len(left))
    store.commit(end, product.counts, finished=True)


def _require_unchanged(path: Path, done: list[Task], workers: _Workers, only_added: bool) -> None:
    """Refuses inputs that give other records than the store has. If files were only added, its ends tell."""
    if not only_added:
        log.info("The inputs of %s have been copied or written since, so its records are compared with them.", path)
    if not all(workers.run(_is_unchanged, outermost(done) if only_added else done)):
        cause = "have changed, or an earlier release read them differently"
        if only_added:
            cause = "have new files that change its first or last records, as further months of monthly means do"
        raise InputError(f"The data that {path} is made from {cause}. Remove it, or use a new output.")


def _taken_up(path: Path, settings: AnySettings) -> tuple[dict[str, Any], AnySettings]:
    """Returns the store's attributes, if it has been begun, and the settings to fill it by. It must be ours."""
    if not ownership.require_ours(path, "prepared store", "Use a new output."):
        return {}, settings_to_begin(settings)
    attrs = ownership.attributes_of(str(path)) or {}
    namelist = json.loads(attrs["esmdriver_namelist"])
    namelist = relocated(namelist, namelist["prepare"]["output"], str(path), set(texts_in(settings.resolved())))
    return attrs, settings_to_continue(path, _load(text.from_mapping(namelist)), settings)


def _inputs_of(product: Product, settings: AnySettings) -> dict[str, str]:
    """Returns the fingerprints of the sources and of the masks of the edits."""
    assert settings.prepare
    edits = settings.edits if isinstance(settings, CaseSettings) else settings.prepare.edits
    masks = find([edit.region.mask for edit in edits if edit.region and edit.region.mask])
    return product.inputs | {file.location: file.fingerprint() for file in masks}


@lru_cache(4)
def _product_for_thread(namelist: str, build_id: str, _thread: int) -> tuple[Path, Product]:
    """Returns the store's path and the product. Each thread of a worker has its own readers."""
    settings = _load(text.from_mapping(json.loads(namelist)))
    assert settings.prepare
    return Path(settings.prepare.output), _made_already.pop(build_id, None) or _product_of(settings)


def _compute(namelist: str, build_id: str, task: Task) -> dict[Path, np.ndarray]:
    """Returns a task's records as the inputs give them, by the path of their array."""
    path, product = _product_for_thread(namelist, build_id, threading.get_ident())
    variables = [product.variables[number] for number in task.variables]
    # A vector's components go in step, so that the second finds what was read for the first.
    in_step = list(zip(*(variable.compute(task.block) for variable in variables)))
    return {
        path / variable.field.name: torch.stack(records).numpy() for variable, records in zip(variables, zip(*in_step))
    }


def _write(namelist: str, build_id: str, task: Task) -> None:
    for path, values in _compute(namelist, build_id, task).items():
        array = zarr.open_array(path, mode="r+").with_config({"write_empty_chunks": True})
        array[task.block.start : task.block.stop] = values.reshape(-1, *array.shape[1:])
        files.sync_all(path / file for record in task.block for file in files_of(array, record))


def _is_unchanged(namelist: str, build_id: str, task: Task) -> bool:
    """Returns whether the stored records are what the inputs give, to within the rounding of another processor."""
    for path, values in _compute(namelist, build_id, task).items():
        stored = np.asarray(zarr.open_array(path, mode="r")[task.block.start : task.block.stop]).ravel()
        rounding = 1e-6 * np.nanmax(abs(stored), initial=0)
        if stored.size != values.size or not np.allclose(stored, values.ravel(), 0, rounding, equal_nan=True):
            return False
    return True
