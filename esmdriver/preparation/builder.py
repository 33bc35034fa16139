"""Writes a product to Zarr in tasks on dask. A record is one chunk, so whatever a killed build wrote is whole."""

import json
import logging
import threading
import uuid
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import torch
import zarr

from esmdriver import cluster, files, fingerprints, ownership
from esmdriver.errors import InputError
from esmdriver.grids import cf
from esmdriver.history.store import Store
from esmdriver.kernels import choice_for, giving_way
from esmdriver.lock import locked
from esmdriver.namelist import schema, text
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.values import validate
from esmdriver.preparation.products import Product, build
from esmdriver.progress import progress
from esmdriver.relocation import relocated, texts_in
from esmdriver.rundir import require_same
from esmdriver.sources.archive import releasing_files
from esmdriver.training.calibration import store_calibration
from esmdriver.training.schema import TrainingSettings
from esmkernels.threads import single_threaded

FREE = ("compute", "train", "history", "restart", "run.directory", "run.description", "ensemble", "prepare.output")

log = logging.getLogger("esmdriver")


def prepare(namelist: schema.Namelist, overrides: Iterable[str] = ()) -> Path:
    """Builds what the namelist's section `prepare` describes, or goes on with it, and returns the store's path."""
    settings = _load(text.read(namelist, overrides))
    if settings.prepare is None:
        raise InputError(
            "The namelist has no section 'prepare'. For a run's forcing cache, add 'prepare: {output: PATH}'."
        )
    path, resolved = Path(settings.prepare.output), settings.resolved()
    with single_threaded(), torch.no_grad(), releasing_files(), giving_way(choice_for(settings.compute.kernels)):
        product = build(settings)
        # Zarr would take a lock inside the store for a broken array.
        with files.writing(path), locked(path.with_name(f".{path.name}.lock"), dict, f"preparing {path}"):
            store = _open(path, product, resolved)
            tasks = [(k, block) for k, column in enumerate(product.columns) for block in column.blocks]
            missing = [
                (k, block)
                for k, block in tasks
                if not all(_chunk(path, product, k, record).exists() for record in block)
            ]
            log.info("Preparing a %s in %s: %d of %d tasks are left.", product.kind, path, len(missing), len(tasks))
            with progress(0, len(missing), lambda done, _: f"task {done} of {len(missing)}") as bar:
                # A lasting worker must not reuse the readers of an earlier build.
                shared = json.dumps(resolved), uuid.uuid4().hex
                work = [(*shared, *task) for task in sorted(missing, key=lambda task: task[1].start)]
                for done, _ in enumerate(cluster.spread(_work, work, settings.compute), 1):
                    bar(done)
            store.commit(product.calendar.text(max(column.bounds[-1, 1] for column in product.columns)), {})
            if isinstance(settings, TrainingSettings) and product.kind == "training":
                store_calibration(settings, path)
    return path


def _load(tree: text.Section) -> CaseSettings | TrainingSettings:
    if "components" in tree:
        if not isinstance(settings := schema.load(tree), CaseSettings):
            raise InputError(
                "A forcing cache serves one start, and those a whole number of steps later. Give one start."
            )
        return settings
    return validate(TrainingSettings, tree, schema.calendar_in(tree, "prepare"))


def _open(path: Path, product: Product, resolved: dict) -> Store:
    ownership.require_ours(path, "prepared store", "Use a new output.")
    path.mkdir(exist_ok=True)
    before, sources = (
        ownership.attributes_of(str(path)) or {},
        files.checksum_of(fingerprints.digests_of(product.inputs)),
    )
    if "esmdriver_namelist" in before:
        namelist = json.loads(before["esmdriver_namelist"])
        namelist = relocated(namelist, namelist["prepare"]["output"], str(path), set(texts_in(resolved)))
        stored = _load(text.from_mapping(namelist))
        require_same(path, stored.resolved(), resolved, FREE)
        by_stamps = files.checksum_of(fingerprints.stamps_of(product.inputs))  # All that the first releases stored.
        if before["esmdriver_inputs"] not in (sources, by_stamps):
            raise InputError(f"The files that {path} is made from have changed. Remove it, or use a new output.")
    origin, arrays = min(int(column.bounds[0, 0]) for column in product.columns), cf.space_arrays(product.grid)
    times = cf.axis_names("time", (column.bounds.tobytes() for column in product.columns))
    depths = cf.axis_names("depth", (column.depth for column in product.columns if column.depth))
    for column in product.columns:
        field, time, bounds = column.field, times[column.bounds.tobytes()], column.bounds
        # Instants and means can share an axis that is stamped at the ends.
        stamps = bounds.sum(1) // 2 if product.kind == "climatology" else bounds[:, 1]
        arrays |= cf.time_arrays(
            time, product.calendar, origin, stamps, bounds if bounds[0, 0] < bounds[0, 1] else None
        )
        sizes = {time: len(bounds)}
        if column.members > 1:
            sizes["member"], arrays["member"] = column.members, cf.member_array(column.members)
        if column.depth:
            sizes[depths[column.depth]] = len(column.depth)
            arrays[depths[column.depth]] = cf.depth_array(depths[column.depth], column.depth)
        sizes |= cf.space_axes(product.grid)
        attrs = {
            "units": field.units,
            "long_name": field.long_name,
            "cell_methods": f"time: {'mean' if column.mean else 'point'}",
        }
        attrs |= cf.space_attributes(product.grid) | (
            {"standard_name": field.standard_name} if field.standard_name else {}
        )
        shape = tuple(sizes.values())
        arrays[field.name] = cf.Array(tuple(sizes), shape, attrs, None, (1, *shape[1:]))
    attrs = {"comment": product.comment, "esmdriver_kind": product.kind, "esmdriver_inputs": sources}
    attrs |= {"esmdriver_namelist": json.dumps(resolved), "complete_until": before.get("complete_until", "0001-01-01")}
    store = Store(str(path), arrays)
    store.open(attrs, None)
    store.commit(attrs["complete_until"], {})
    return store


def _chunk(path: Path, product: Product, number: int, record: int) -> Path:
    column = product.columns[number]
    axes = (column.members > 1) + bool(column.depth) + len(product.grid.shape)
    return path.joinpath(column.field.name, "c", str(record), *"0" * axes)


@lru_cache(4)
def _product(namelist: str, _build: str, _thread: int) -> tuple[Path, Product]:
    """A worker's thread builds its readers once."""
    settings = _load(text.from_mapping(json.loads(namelist)))
    assert settings.prepare
    return Path(settings.prepare.output), build(settings)


def _work(namelist: str, build_id: str, number: int, block: range) -> None:
    path, product = _product(namelist, build_id, threading.get_ident())
    column = product.columns[number]
    array = zarr.open_array(path / column.field.name, mode="r+").with_config({"write_empty_chunks": True})
    array[block.start : block.stop] = torch.stack(list(column.make(block))).numpy().reshape(-1, *array.shape[1:])
    files.sync_all(_chunk(path, product, number, record) for record in block)
