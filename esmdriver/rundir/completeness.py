"""Finds the records that a store has lost. Zarr would read them as NaN, or as they once were, and say nothing.

Each array has an inventory, `inventory.json`, with the size of every file that is final.
So one listing shows a file that is gone, cut short or an older copy of itself.
A store of version 0.2 has no inventory, and shows only what is gone.
"""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from esmdriver.files import is_url, retry, zarr_store

STORE_FORMAT = 1  # The version of history stores and prepared stores.
INVENTORY = "inventory.json"
COORDINATES = re.compile(r"(time|lat|lon)(_bnds)?|cell|member|depth(_[0-9]+)?|wet_area")
# The folder of a prepared store for files that are not arrays. Zarr warns of any that lie outside an array's folder.
NOTES = "time"

IsOwnLeg = Callable[[str | None], bool]


def record_bounds(group: zarr.Group) -> np.ndarray:
    """Returns each record's interval as `[record, 2]`, in seconds from the start."""
    axis = group.get("time_bnds", group.get("time"))
    assert isinstance(axis, zarr.Array)
    times = np.asarray(axis[...]).reshape(axis.shape[0], 1 + (axis.ndim > 1))
    return times[:, [0, -1]].astype(np.int64)


def files_of(array: zarr.Array, record: int) -> list[str]:
    """Returns the files that hold a record, by their names within the array."""
    if not (unit := array.shards or array.chunks):
        return [array.metadata.encode_chunk_key(())]
    others = itertools.product(*(range(-(-size // step)) for size, step in zip(array.shape[1:], unit[1:])))
    return [array.metadata.encode_chunk_key((record // unit[0], *rest)) for rest in others]


class Contents:
    """The files of a store as they are now, beside its inventories."""

    def __init__(self, location: str, group: zarr.Group | None = None, is_own_leg: IsOwnLeg = lambda _: True) -> None:
        """Raises `FileNotFoundError` if no store is there. An open `group` saves reading its metadata again.

        An array whose inventory was taken in a leg that is not the run's own has been copied in, and counts as lost.
        """
        self._location = location
        self._is_own_leg = is_own_leg
        opener = partial(zarr.open_group, zarr_store(location), mode="r", use_consolidated=False)
        self._group = retry(location, opener) if group is None else group

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return retry(self._location, lambda: dict(_listing(self._location)))

    def _bytes(self, key: str, part: SuffixByteRequest | None = None) -> bytes | None:
        found = retry(self._location, lambda: sync(self._group.store.get(key, default_buffer_prototype(), part)))
        return None if found is None else found.to_bytes()

    def _inventory(self, name: str) -> dict[str, Any] | None:
        empty = {"records": 0, "sizes": {}, "endings": {}}
        try:
            inventory = json.loads(self._bytes(f"{name}/{INVENTORY}") or b"null")
        except ValueError:
            return empty
        return empty if inventory and not self._is_own_leg(inventory.get("leg_id")) else inventory

    def final_records(self, name: str) -> int:
        """Returns how many records of an array its inventory lists."""
        inventory = self._inventory(name)
        return inventory["records"] if inventory else 0

    def _ending(self, key: str) -> str:
        """A file's last bytes are Zarr's checksum of it."""
        return (self._bytes(key, SuffixByteRequest(4)) or b"").hex()

    def lost_coordinates(self) -> list[str]:
        """Returns the arrays that describe the records, such as `lat`, and have lost any of their values."""
        arrays = {name: array for name, array in self._group.arrays() if COORDINATES.fullmatch(name)}
        return [name for name, array in arrays.items() if not retry(self._location, partial(_is_whole, array))]

    def lost_records(self, counts: Mapping[str, int], listed: bool = True) -> dict[str, list[int]]:
        """Returns, for each array that lacks any of its first `counts` records, those records.

        With `listed=False` they have just been written, and so need not be in the inventory yet.
        """
        # These come first, so that they hold nothing that a live run has written since the listing.
        inventories = {name: self._inventory(name) for name, count in counts.items() if count}
        lost = {
            name: retry(self._location, partial(self._lost, name, counts[name], inventory, listed))
            for name, inventory in inventories.items()
        }
        return {name: records for name, records in lost.items() if records}

    def _lost(self, name: str, count: int, inventory: dict[str, Any] | None, listed: bool) -> list[int]:
        array = self._group.get(name) if f"{name}/zarr.json" in self._sizes else None
        if not isinstance(array, zarr.Array):
            return list(range(count))
        sizes = inventory["sizes"] if inventory else {}
        endings = inventory["endings"] if inventory else {}
        changed = {file for file, ending in endings.items() if self._ending(f"{name}/{file}") != ending}

        def is_whole(file: str) -> bool:
            size = self._sizes.get(f"{name}/{file}")
            return bool(size) and size == sizes.get(file, size) and file not in changed

        known = min(array.shape[0], inventory["records"] if inventory and listed else count)
        step = array.chunks[0]
        broken = {first for first in range(0, count, step) if not all(map(is_whole, files_of(array, first)))}
        lost = [record for record in range(count) if record >= known or record - record % step in broken]
        if lost or files_of(array, count - 1)[0] in sizes:
            return lost
        return _lost_of_last_chunk(array, count)

    def missing_files(self) -> list[str]:
        """Returns the files of any inventory that are gone.

        Their sizes do not count, since a store that serves as an input may have been edited on purpose.
        """
        names = [key.rpartition("/")[0] for key in self._sizes if key.endswith(f"/{INVENTORY}")]
        keys = (f"{name}/{file}" for name in names for file in (self._inventory(name) or {"sizes": {}})["sizes"])
        return sorted(key for key in keys if key not in self._sizes)

    def take_inventory(self, name: str, count: int, finished: bool) -> None:
        """Lists the files of an array's first records. Until the run is finished, a chunk with room left may change."""
        array = self._group[name]
        assert isinstance(array, zarr.Array)
        step = array.chunks[0]
        firsts = range(0, count if finished else count - count % step, step)
        sizes = {file: self._sizes[f"{name}/{file}"] for first in firsts for file in files_of(array, first)}
        # An extension writes the last record again, and its file may well keep its size.
        last: Iterable[str] = files_of(array, count - 1) if finished and count else []
        endings = {file: self._ending(f"{name}/{file}") for file in last}
        owner = {key: self._group.attrs.get(key) for key in ("run_id", "leg_id")}
        text = json.dumps({**owner, "records": count, "sizes": sizes, "endings": endings})
        content = default_buffer_prototype().buffer.from_bytes(text.encode())
        retry(self._location, lambda: sync(self._group.store.set(f"{name}/{INVENTORY}", content)))


def first_lost_record(location: str, counts: Mapping[str, int], is_own_leg: IsOwnLeg) -> int | None:
    """Returns the first record that a store lacks, of so many in each array, or None if it has them all."""
    try:
        lost = Contents(location, is_own_leg=is_own_leg).lost_records(counts)
    except FileNotFoundError:
        return 0 if any(counts.values()) else None
    return min((records[0] for records in lost.values()), default=None)


def _is_whole(coordinate: zarr.Array) -> bool:
    """A lost or older chunk reads as the fill value, and a damaged one fails its checksum."""
    try:
        values = np.asarray(coordinate[...])
    except ValueError:
        return False
    return bool((np.isfinite(values) if values.dtype.kind == "f" else values != coordinate.fill_value).all())


def _lost_of_last_chunk(array: zarr.Array, count: int) -> list[int]:
    """A chunk that has yet to fill up may be an older copy of itself. The spread of one member is NaN by right."""
    step = array.chunks[0]
    if step == 1 or array.basename.endswith("_std"):
        return []
    first = (count - 1) // step * step
    try:
        empty = np.isnan(np.asarray(array[first:count])).reshape(count - first, -1).all(1)
    except ValueError:  # It fails its checksum.
        return list(range(first, count))
    return (first + np.flatnonzero(empty)).tolist()


def _listing(location: str) -> Iterator[tuple[str, int]]:
    """The name and the size of every file in a store."""
    if is_url(location):
        import fsspec

        filesystem, root = fsspec.url_to_fs(location, skip_instance_cache=True)
        for path, about in filesystem.find(root, detail=True).items():
            yield path.removeprefix(root).lstrip("/"), about["size"]
        return
    folders = [""]
    for folder in folders:
        try:
            for entry in os.scandir(os.path.join(location, folder)):
                if entry.is_dir():
                    folders.append(f"{folder}{entry.name}/")
                elif not entry.name.endswith(".partial"):
                    yield folder + entry.name, entry.stat().st_size
        except FileNotFoundError:  # A leg that begins clears what a killed one wrote.
            continue
