"""A stream's Zarr store. It adds what Zarr leaves out: checksums, syncing, and forgetting what a killed leg wrote."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from esmdriver import files
from esmdriver.errors import RunError, require_format
from esmdriver.grids.cf import Array
from esmdriver.rundir.completeness import INVENTORY, STORE_FORMAT, Contents, files_of

CODECS = BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"), Crc32cCodec()


class Store:
    """Records of an array must be written in order. Only one thread may use a store."""

    def __init__(self, location: str, arrays: Mapping[str, Array]) -> None:
        self.location, self._layout = location, arrays
        self._arrays: dict[str, zarr.Array] = {}
        self._pending: dict[str, tuple[int, list[np.ndarray]]] = {}
        self._dirty: set[str] = set()

    def open(self, attrs: Mapping[str, Any], kept: Mapping[str, int] | None) -> None:
        """Lays the store out. With `kept`, clears all but that many first records of each array.

        Readers go by the consolidated metadata, which changes in one step, at the end.
        """
        retry: Callable[[Callable[[], Any]], Any] = partial(files.retry, self.location)
        if "://" not in self.location:
            for leftover in Path(self.location).glob("*.partial"):  # Zarr's, from a kill.
                leftover.unlink()
        root = retry(partial(zarr.open_group, files.zarr_store(self.location), mode="a", zarr_format=3))
        require_format(root.attrs.get("esmdriver_format", 0), STORE_FORMAT, self.location)
        retry(partial(root.update_attributes, {**attrs, "Conventions": "CF-1.13", "esmdriver_format": STORE_FORMAT}))
        self._group = retry(
            partial(zarr.open_group, files.zarr_store(self.location), mode="r+", use_consolidated=False)
        )
        if kept is not None:  # What follows these records is about to change.
            self._take_inventory(Contents(self.location, self._group), kept, finished=False)
        for name, plan in self._layout.items():
            self._arrays[name] = retry(partial(self._lay_out, name, plan, None if kept is None else kept.get(name, 0)))
            self._dirty.add(f"{name}/zarr.json")
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        self._group = retry(partial(zarr.consolidate_metadata, self._group.store))

    def _lay_out(self, name: str, plan: Array, kept: int | None) -> zarr.Array:
        array = self._group.get(name)
        if not isinstance(array, zarr.Array):
            array = self._create(name, plan)
        elif kept is not None and plan.values is None:
            whole = min(array.shape[0], -(-kept // array.chunks[0]) * array.chunks[0])
            array.resize((whole, *plan.shape[1:]))
            if kept < whole:
                array[kept:] = np.nan
                self._touch(name, array, kept)
        if array.shape != plan.shape:
            array.resize(plan.shape)
        if plan.values is not None and plan.values.size:
            array[...] = plan.values
            for first in range(0, len(plan.values), array.chunks[0]) if plan.dims else [0]:
                self._touch(name, array, first)
        return array

    def discard(self, lost: Mapping[str, list[int]]) -> None:
        """Removes what is left of lost records from a local store, and then their inventory."""
        for name, records in lost.items():
            for file in [*(file for record in records for file in files_of(self._arrays[name], record)), INVENTORY]:
                Path(self.location, name, file).unlink(missing_ok=True)

    def attach(self) -> None:
        """For a process that writes shards of a store that another has opened."""
        for name in filter(self.block, self._layout):
            self._arrays[name] = files.retry(
                self.location, partial(zarr.open_array, files.zarr_store(self.location), path=name, mode="r+")
            )

    def block(self, name: str) -> int | None:
        """The members in each of an array's shards, if it has shards."""
        shards = self._layout[name].shards
        return shards[1] if shards else None

    def _create(self, name: str, plan: Array) -> zarr.Array:
        dtype = np.dtype(np.float32) if plan.values is None else plan.values.dtype
        whole = tuple(1 << 14 if dim == "time" else size for dim, size in zip(plan.dims, plan.shape))
        return self._group.create_array(
            name,
            shape=plan.shape,
            dtype=dtype,
            chunks=plan.chunks or whole,
            shards=plan.shards,
            compressors=CODECS,
            fill_value=np.nan if dtype.kind == "f" else -1,
            attributes=plan.attrs,
            dimension_names=plan.dims,
        )

    def write(self, name: str, record: int, member: int, values: np.ndarray) -> None:
        """Takes a whole record, or the block of a sharded one that begins at `member`."""
        array = self._arrays[name]
        if array.shards:
            self._put(name, record, (record, slice(member, member + len(values))), values.reshape(-1, *array.shape[2:]))
            return
        _, records = self._pending.setdefault(name, (record, []))
        records.append(values.reshape(array.shape[1:]))
        if (record + 1) % array.chunks[0] == 0:
            self._flush(name)

    def copy(self, location: str, counts: Mapping[str, int]) -> None:
        """Takes the first records of some arrays from a store of the same layout."""
        for name, count in counts.items():
            step, block = self._arrays[name].chunks[0], self.block(name)
            source = files.retry(location, partial(zarr.open_array, files.zarr_store(location), path=name, mode="r"))
            for first in range(0, count, step):
                where = slice(first, min(first + step, count))
                for k, values in enumerate(np.asarray(files.retry(location, partial(source.__getitem__, where)))):
                    for member in range(0, len(values), block) if block else [0]:
                        self.write(name, first + k, member, values[member : member + block] if block else values)

    def _flush(self, name: str) -> None:
        first, records = self._pending.pop(name)
        self._put(
            name, first, slice(first, first + len(records)), np.stack(records) if records[1:] else records[0][None]
        )

    def _put(self, name: str, record: int, where: Any, values: np.ndarray) -> None:
        # Without this Zarr would compare every value with the fill value, to see whether it can skip the chunk.
        array = self._arrays[name].with_config({"write_empty_chunks": True})
        files.retry(self.location, partial(array.__setitem__, where, values))
        self._touch(name, array, record)

    def _touch(self, name: str, array: zarr.Array, record: int) -> None:
        """Notes the files that hold a record."""
        self._dirty.update(f"{name}/{file}" for file in files_of(array, record))

    def flush(self) -> None:
        """Makes all that this process has written durable."""
        for name in list(self._pending):
            self._flush(name)
        self._sync()

    def commit(self, complete_until: str, counts: Mapping[str, int], finished: bool = False) -> None:
        """Says how far the store is complete, with so many records in each array. Every process must have flushed."""
        self.flush()
        contents = Contents(self.location, self._group)
        if contents.lost_records(counts, listed=False):
            self._describe({})  # If the store was moved away, this marks what has been written in its place as ours.
            raise RunError(
                f"{self.location} has lost records while it was being written. The same command writes them again."
            )
        self._take_inventory(contents, counts, finished)
        self._describe({"complete_until": complete_until})

    def _take_inventory(self, contents: Contents, counts: Mapping[str, int], finished: bool) -> None:
        for name, count in counts.items():
            if name in self._group:
                contents.take_inventory(name, count, finished)
                self._dirty.add(f"{name}/{INVENTORY}")
        self._sync()

    def _describe(self, attrs: dict[str, Any]) -> None:
        files.retry(self.location, partial(self._group.update_attributes, attrs))
        self._dirty.add("zarr.json")
        self._sync()

    def _sync(self) -> None:
        if self._dirty and "://" not in self.location:  # An object store has a value for good once it has accepted it.
            root = Path(self.location)
            paths = {root / part for key in self._dirty for part in (Path(key), *Path(key).parents)} | {root.parent}
            files.sync_all(filter(Path.exists, paths))
        self._dirty.clear()
