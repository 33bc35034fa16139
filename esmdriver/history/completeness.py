"""Finds the records that a history store has lost. Zarr would read them as NaN, and say nothing."""

import itertools
from collections.abc import Mapping
from functools import partial

import numpy as np
import zarr
from zarr.core.sync import sync

from esmdriver.files import persist


def timed_arrays(group: zarr.Group) -> list[str]:
    """The arrays that hold records."""
    timed = (name for name, array in group.arrays() if _axes(array)[:1] == ("time",))
    return [name for name in timed if name not in ("time", "time_bnds")]


def record_bounds(group: zarr.Group) -> np.ndarray:
    """`[record, 2]`, in seconds from the start. Raises `LookupError` if the time axis itself is lost."""
    axis = group.get("time_bnds", group.get("time"))
    assert isinstance(axis, zarr.Array)
    times = np.asarray(axis[...]).reshape(axis.shape[0], 1 + (axis.ndim > 1))
    if not (times >= 0).all():
        raise LookupError("its time axis")
    return times[:, [0, -1]].astype(np.int64)


def lost_coordinates(group: zarr.Group, keys: set[str]) -> list[str]:
    """The arrays that describe the records, such as `lat`, and have no chunk left."""
    timed = timed_arrays(group)
    described = {name: array for name, array in group.arrays() if name not in timed and array.size and array.ndim}
    return [
        name
        for name, array in described.items()
        if f"{name}/{array.metadata.encode_chunk_key((0,) * array.ndim)}" not in keys
    ]


def stored_keys(group: zarr.Group) -> set[str]:
    """The names of all the files in a store."""

    async def listing() -> set[str]:
        return {key async for key in group.store.list()}

    return persist(str(group.store), lambda: sync(listing()))


def _axes(array: zarr.Array) -> tuple[str, ...]:
    return tuple(getattr(array.metadata, "dimension_names", None) or ())


def lost_records(group: zarr.Group, counts: Mapping[str, int], keys: set[str]) -> dict[str, list[int]]:
    """For each array that lacks any of its first records, those records."""
    lost = {name: persist(str(group.store), partial(_lost, group, name, count, keys)) for name, count in counts.items()}
    return {name: records for name, records in lost.items() if records}


def _lost(group: zarr.Group, name: str, count: int, keys: set[str]) -> list[int]:
    if not count:
        return []
    array = group[name] if f"{name}/zarr.json" in keys else None
    if not isinstance(array, zarr.Array):
        return list(range(count))
    unit = array.shards or array.chunks
    others = list(itertools.product(*(range(-(-size // step)) for size, step in zip(array.shape[1:], unit[1:]))))

    def is_there(record: int) -> bool:
        files = (f"{name}/{array.metadata.encode_chunk_key((record // unit[0], *rest))}" for rest in others)
        return record < array.shape[0] and all(file in keys for file in files)

    lost = [record for record in range(count) if not is_there(record)]
    # A chunk of several records may be an older copy of itself. The spread of one member is NaN by right.
    if not lost and unit[0] > 1 and not name.endswith("_std"):
        first = (count - 1) // unit[0] * unit[0]
        empty = np.isnan(np.asarray(array[first:count])).reshape(count - first, -1).all(1)
        lost = (first + np.flatnonzero(empty)).tolist()
    return lost
