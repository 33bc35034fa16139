"""Writes a product to Zarr in tasks on dask. A record is one chunk, so whatever a killed build wrote is whole."""

import json
import logging
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import zarr

from esmdriver import files
from esmdriver.errors import InputError
from esmdriver.history.store import Store
from esmdriver.namelist import schema, text
from esmdriver.namelist.relocation import relocated, texts_in
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.training import TrainingSettings
from esmdriver.namelist.values import validate
from esmdriver.preparation.layout import layout
from esmdriver.preparation.products import Product, build
from esmdriver.rundir import fingerprints, ownership
from esmdriver.rundir.completeness import Contents, files_of
from esmdriver.rundir.experiment import require_same
from esmdriver.rundir.lock import locked
from esmdriver.runtime.kernels import choice_for, giving_way
from esmdriver.runtime.tasks import run_tasks
from esmdriver.sources.archive import releasing_files
from esmdriver.sources.files import find
from esmdriver.training.calibration import store_calibration
from esmdriver.utils.progress import progress
from esmkernels.threads import single_threaded

FREE = ("compute", "train", "history", "restart", "run.directory", "run.description", "ensemble", "prepare.output")

NOTHING = "0001-01-01"  # How far a store is complete until its last task is done.

AnySettings = CaseSettings | TrainingSettings
T = TypeVar("T")
log = logging.getLogger("esmdriver")


def prepare(namelist: schema.Namelist, overrides: Iterable[str] = ()) -> Path:
    """Builds what the namelist's section `prepare` describes, or goes on with it, and returns the store's path."""
    settings = _load(text.read(namelist, overrides))
    if settings.prepare is None:
        raise InputError(
            "The namelist has no section 'prepare'. For a run's forcing cache, add 'prepare: {output: PATH}'."
        )
    path = Path(settings.prepare.output)
    with single_threaded(), torch.no_grad(), releasing_files(), giving_way(choice_for(settings.compute.kernels)):
        product = build(settings)
        # Zarr would take a lock inside the store for a broken array.
        with files.writing(path), locked(path.with_name(f".{path.name}.lock"), dict, f"preparing {path}"):
            _fill(path, product, settings)
            if isinstance(settings, TrainingSettings) and product.kind == "training":
                store_calibration(settings, path)
    return path


def _fill(path: Path, product: Product, settings: AnySettings) -> None:
    """Writes the records that the store lacks, once it is known that those it has would come out the same today."""
    before, inputs = _earlier_attributes(path, settings), _inputs_of(product, settings)
    counts = {column.field.name: len(column.bounds) for column in product.columns}
    lost = Contents(str(path)).lost_records(counts, listed=False) if before else {}
    tasks = [(k, block) for k, column in enumerate(product.columns) for block in column.blocks]
    lacking = {name: set(records) for name, records in lost.items()}
    missing = [
        (k, block) for k, block in tasks if not before or lacking.get(product.columns[k].field.name, set()) & set(block)
    ]
    if before and before["esmdriver_inputs"] != inputs:
        log.info("The inputs of %s have been copied or written since, so its records are compared with them.", path)
        if not all(_spread(_is_same, set(tasks) - set(missing), settings)):
            raise InputError(
                f"The data that {path} is made from have changed, or an earlier release read them differently. "
                "Remove it, or use a new output."
            )

    log.info("Preparing a %s in %s: %d of %d tasks are left.", product.kind, path, len(missing), len(tasks))
    attrs = {"comment": product.comment, "esmdriver_kind": product.kind, "esmdriver_inputs": inputs}
    attrs["esmdriver_namelist"] = json.dumps(settings.resolved())
    attrs["complete_until"] = NOTHING if missing else before["complete_until"]
    store = Store(str(path), layout(product))
    store.open(attrs, None)
    store.discard(lost)
    store.commit(attrs["complete_until"], {})
    list(_spread(_write, missing, settings))
    store.commit(product.calendar.text(max(column.bounds[-1, 1] for column in product.columns)), counts, finished=True)


def _spread(work: Callable[..., T], tasks: Collection[tuple[int, range]], settings: AnySettings) -> Iterator[T]:
    """Does some work on blocks of records, in the order of time."""
    shared = json.dumps(settings.resolved()), uuid.uuid4().hex  # A lasting worker must not reuse earlier readers.
    ordered = [(*shared, *task) for task in sorted(tasks, key=lambda task: (task[1].start, task[0]))]
    with progress(0, len(ordered), lambda done, _: f"task {done} of {len(ordered)}") as bar:
        for done, result in enumerate(run_tasks(work, ordered, settings.compute), 1):
            bar(done)
            yield result


def _load(tree: text.Section) -> AnySettings:
    if "components" in tree:
        if not isinstance(settings := schema.load(tree), CaseSettings):
            raise InputError(
                "A forcing cache serves one start, and those a whole number of steps later. Give one start."
            )
        return settings
    return validate(TrainingSettings, tree, schema.calendar_in(tree, "prepare"))


def _earlier_attributes(path: Path, settings: AnySettings) -> dict[str, Any]:
    """Those of the store, if it has been begun. It must then be ours, and from the same namelist."""
    if not ownership.require_ours(path, "prepared store", "Use a new output."):
        return {}
    before, resolved = ownership.attributes_of(str(path)) or {}, settings.resolved()
    namelist = json.loads(before["esmdriver_namelist"])
    namelist = relocated(namelist, namelist["prepare"]["output"], str(path), set(texts_in(resolved)))
    require_same(path, _load(text.from_mapping(namelist)).resolved(), resolved, FREE)
    return before


def _inputs_of(product: Product, settings: AnySettings) -> str:
    """One mark for the sources and for the masks of the edits."""
    edits = settings.edits if isinstance(settings, CaseSettings) else settings.prepare.edits if settings.prepare else []
    masks = find([edit.region.mask for edit in edits if edit.region and edit.region.mask])
    return fingerprints.summary(product.inputs | {file.location: file.fingerprint() for file in masks})


@lru_cache(4)
def _product(namelist: str, _build: str, _thread: int) -> tuple[Path, Product]:
    """A worker's thread builds its readers once."""
    settings = _load(text.from_mapping(json.loads(namelist)))
    assert settings.prepare
    return Path(settings.prepare.output), build(settings)


def _records(namelist: str, build_id: str, number: int, block: range) -> tuple[Path, np.ndarray]:
    """A block of a column's records as the inputs give them, and the place of its array."""
    path, product = _product(namelist, build_id, threading.get_ident())
    column = product.columns[number]
    return path / column.field.name, torch.stack(list(column.make(block))).numpy()


def _write(namelist: str, build_id: str, number: int, block: range) -> None:
    place, values = _records(namelist, build_id, number, block)
    array = zarr.open_array(place, mode="r+").with_config({"write_empty_chunks": True})
    array[block.start : block.stop] = values.reshape(-1, *array.shape[1:])
    files.sync_all(place / file for record in block for file in files_of(array, record))


def _is_same(namelist: str, build_id: str, number: int, block: range) -> bool:
    """Another processor may round differently."""
    place, values = _records(namelist, build_id, number, block)
    stored = np.asarray(zarr.open_array(place, mode="r")[block.start : block.stop]).ravel()
    rounding = 1e-6 * np.nanmax(abs(stored), initial=0)
    return stored.size == values.size and np.allclose(stored, values.ravel(), 0, rounding, equal_nan=True)
