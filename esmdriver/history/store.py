"""A stream's Zarr store. It adds what Zarr leaves out: checksums, syncing, and forgetting what a killed leg wrote."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from esmdriver import files
from esmdriver.errors import RunError, require_format
from esmdriver.grids.cf import Array
from esmdriver.rundir.completeness import INVENTORY, STORE_FORMAT, Contents, files_of

CODECS = BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"), Crc32cCodec()
TIMES_IN_CHUNK = 1 << 14  # Of a time coordinate.

T = TypeVar("T")


class Store:
    """A writer of one Zarr store. An array's records must be written in order, and only one thread may use it."""

    def __init__(self, location: str, arrays: Mapping[str, Array]) -> None:
        self.location = location
        self._is_local = not files.is_url(location)
        self._layout = arrays
        self._arrays: dict[str, zarr.Array] = {}
        self._pending: dict[str, tuple[int, list[np.ndarray]]] = {}  # Records that await their chunk, from the first.
        self._unsynced: set[str] = set()  # Files, relative to the store.

    def open(self, attrs: Mapping[str, Any], kept: Mapping[str, int] | None) -> None:
        """Lays the store out. With `kept`, clears all but that many first records of each array.

        Readers go by the consolidated metadata, which changes in one step, at the end.
        """
        if self._is_local:
            for leftover in Path(self.location).glob("*.partial"):  # Zarr's, from a kill.
                leftover.unlink()
        root = self._retry(zarr.open_group, files.zarr_store(self.location), mode="a", zarr_format=3)
        require_format(root.attrs.get("esmdriver_format", 0), STORE_FORMAT, self.location)
        self._retry(root.update_attributes, {**attrs, "Conventions": "CF-1.13", "esmdriver_format": STORE_FORMAT})
        self._group = self._retry(zarr.open_group, files.zarr_store(self.location), mode="r+", use_consolidated=False)
        if kept is not None:  # What follows these records is about to change.
            self._take_inventory(Contents(self.location, self._group), kept, finished=False)
        for name, plan in self._layout.items():
            self._arrays[name] = self._retry(self._lay_out, name, plan, None if kept is None else kept.get(name, 0))
            self._unsynced.add(f"{name}/zarr.json")
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        self._group = self._retry(zarr.consolidate_metadata, self._group.store)

    def attach(self) -> None:
        """Opens the sharded arrays, in a process that writes shards of a store that another has opened."""
        for name in self._layout:
            if self.members_in_shard(name):
                self._arrays[name] = self._retry(zarr.open_array, files.zarr_store(self.location), path=name, mode="r+")

    def members_in_shard(self, name: str) -> int | None:
        """Returns how many members each of an array's shards holds, if it has shards."""
        shards = self._layout[name].shards
        return shards[1] if shards else None

    def write(self, name: str, record: int, member: int, values: np.ndarray) -> None:
        """Takes a whole record, or the shard of one that begins at `member`."""
        array = self._arrays[name]
        if array.shards:
            members = slice(member, member + len(values))
            self._put(name, record, (record, members), values.reshape(-1, *array.shape[2:]))
            return
        _, records = self._pending.setdefault(name, (record, []))
        records.append(values.reshape(array.shape[1:]))
        if (record + 1) % array.chunks[0] == 0:
            self._write_pending(name)

    def copy(self, location: str, counts: Mapping[str, int]) -> None:
        """Takes the first records of some arrays from a store of the same layout."""
        for name, count in counts.items():
            source = files.retry(location, partial(zarr.open_array, files.zarr_store(location), path=name, mode="r"))
            in_chunk = self._arrays[name].chunks[0]
            for first in range(0, count, in_chunk):
                chunk = files.retry(location, partial(source.__getitem__, slice(first, min(first + in_chunk, count))))
                for record, values in enumerate(np.asarray(chunk), first):
                    self._write_whole_record(name, record, values)

    def discard(self, lost: Mapping[str, list[int]]) -> None:
        """Removes what is left of lost records from a local store, and then their inventory."""
        for name, records in lost.items():
            chunks = [file for record in records for file in files_of(self._arrays[name], record)]
            for file in [*chunks, INVENTORY]:
                Path(self.location, name, file).unlink(missing_ok=True)

    def flush(self) -> None:
        """Makes all that this process has written durable."""
        for name in list(self._pending):
            self._write_pending(name)
        self._sync()

    def commit(self, complete_until: str, counts: Mapping[str, int], finished: bool = False) -> None:
        """Says how far the store is complete, with so many records in each array. Every process must have flushed."""
        self.flush()
        contents = Contents(self.location, self._group)
        if contents.lost_records(counts, listed=False):
            self._update_attributes({})  # If the store was moved away, this marks what is now in its place as ours.
            raise RunError(
                f"{self.location} has lost records while it was being written. The same command writes them again."
            )
        self._take_inventory(contents, counts, finished)
        self._update_attributes({"complete_until": complete_until})

    def _retry(self, action: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return files.retry(self.location, partial(action, *args, **kwargs))

    def _lay_out(self, name: str, plan: Array, kept: int | None) -> zarr.Array:
        array = self._group.get(name)
        has_new_members = isinstance(array, zarr.Array) and kept == 0 and array.shape[1:] != plan.shape[1:]
        if not isinstance(array, zarr.Array) or has_new_members:
            array = self._create(name, plan)
        elif kept is not None and plan.values is None:
            self._clear_after(name, array, kept, plan)
        if array.shape != plan.shape:
            array.resize(plan.shape)
        if plan.values is not None and plan.values.size:
            array[...] = plan.values
            for first in range(0, len(plan.values), array.chunks[0]) if plan.dims else [0]:
                self._mark_unsynced(name, array, first)
        return array

    def _create(self, name: str, plan: Array) -> zarr.Array:
        dtype = np.dtype(np.float32) if plan.values is None else plan.values.dtype
        one_chunk = tuple(TIMES_IN_CHUNK if dim == "time" else size for dim, size in zip(plan.dims, plan.shape))
        return self._group.create_array(
            name,
            shape=plan.shape,
            dtype=dtype,
            chunks=plan.chunks or one_chunk,
            shards=plan.shards,
            compressors=CODECS,
            fill_value=np.nan if dtype.kind == "f" else -1,
            attributes=plan.attrs,
            dimension_names=plan.dims,
            overwrite=True,
        )

    def _clear_after(self, name: str, array: zarr.Array, kept: int, plan: Array) -> None:
        """Deletes the chunks after the `kept` records, and fills the rest of their last chunk with NaN."""
        in_chunk = array.chunks[0]
        in_kept_chunks = min(array.shape[0], math.ceil(kept / in_chunk) * in_chunk)
        array.resize((in_kept_chunks, *plan.shape[1:]))
        if kept < in_kept_chunks:
            array[kept:] = np.nan
            self._mark_unsynced(name, array, kept)

    def _write_whole_record(self, name: str, record: int, values: np.ndarray) -> None:
        in_shard = self.members_in_shard(name)
        if not in_shard:
            self.write(name, record, 0, values)
            return
        for member in range(0, len(values), in_shard):
            self.write(name, record, member, values[member : member + in_shard])

    def _write_pending(self, name: str) -> None:
        first, records = self._pending.pop(name)
        values = np.stack(records) if len(records) > 1 else records[0][None]  # One record needs no copy.
        self._put(name, first, slice(first, first + len(records)), values)

    def _put(self, name: str, record: int, where: Any, values: np.ndarray) -> None:
        # Without this Zarr would compare every value with the fill value, to see whether it can skip the chunk.
        array = self._arrays[name].with_config({"write_empty_chunks": True})
        self._retry(array.__setitem__, where, values)
        self._mark_unsynced(name, array, record)

    def _mark_unsynced(self, name: str, array: zarr.Array, record: int) -> None:
        self._unsynced.update(f"{name}/{file}" for file in files_of(array, record))

    def _take_inventory(self, contents: Contents, counts: Mapping[str, int], finished: bool) -> None:
        for name, count in counts.items():
            if name in self._group:
                contents.take_inventory(name, count, finished)
                self._unsynced.add(f"{name}/{INVENTORY}")
        self._sync()

    def _update_attributes(self, attrs: dict[str, Any]) -> None:
        self._retry(self._group.update_attributes, attrs)
        self._unsynced.add("zarr.json")
        self._sync()

    def _sync(self) -> None:
        if self._unsynced and self._is_local:  # An object store has a value for good once it has accepted it.
            root = Path(self.location)
            paths = {root.parent}
            for file in map(Path, self._unsynced):
                paths.update(root / part for part in (file, *file.parents))
            files.sync_all(filter(Path.exists, paths))
        self._unsynced.clear()
