"""Reads a variable's values from one file, in blocks of consecutive records."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import groupby

import numpy as np
import xarray as xr

from esmdriver.errors import InputError
from esmdriver.grids.shapes import Mesh
from esmdriver.sources import names, stores, validity
from esmdriver.sources.files import LIBRARY_LOCK, File
from esmdriver.sources.layout import Layout
from esmkernels.backends import current_choice
from esmkernels.codes import CODES, count_codes

BLOCK_BYTES = 1 << 24  # What is read at a time, unless the file's chunks are longer.
MAX_BLOCK_BYTES = 1 << 30
LARGE_RECORD_BYTES = 1 << 28  # A larger record is read a few levels at a time.
MAX_SLAB_BYTES = 5 << 27  # Of those levels.
LARGE = 1 << 22  # Values in a variable, from which it is worth reading on all cores.
LARGE_CHUNK = 1 << 17  # Smaller chunks that need no inflating are read sooner by the netCDF library.
PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
TABLE = "esmdriver_table"

OpenDataset = Callable[[File], xr.Dataset]  # Gives a file's dataset, which the caller does not close.


@dataclass(frozen=True)
class Block:
    """Consecutive records of one file, from the record `first`."""

    first: int
    values: np.ndarray  # (record, member, level, *space), as the file has them.
    table: np.ndarray | None = None  # If the values are uint16 codes, what each code stands for.


class BlockReader:
    """Reads the variable that a layout describes. Its values are unpacked, with NaN for all that is not data."""

    def __init__(self, layout: Layout, open_dataset: OpenDataset) -> None:
        self._layout = layout
        self._file = layout.header.file
        self._name = layout.variable.name
        self._open_dataset = open_dataset
        self._fixed_indices = dict.fromkeys(_spare_dims(layout), 0) | layout.fixed_indices

        levels = len(layout.depth) if layout.depth else 1
        self._record_shape = (layout.members, levels, *(layout.sizes[dim] for dim in layout.space.dims))
        self._time_shape = [layout.sizes[dim] for dim in layout.time_dims] or [1]
        self._chunk_length = 1
        if layout.time_dims:
            self._chunk_length = layout.variable.chunks[layout.variable.dims.index(layout.time_dims[-1])]
        record_bytes = 4 * math.prod(self._record_shape)
        chunks_per_block = max(1, BLOCK_BYTES // (record_bytes * self._chunk_length))
        self._block_length = max(1, min(self._chunk_length * chunks_per_block, MAX_BLOCK_BYTES // record_bytes))

    @property
    def slabs(self) -> list[list[int]]:
        """For a large record with levels, the groups of them that lie in the same chunks. Otherwise it is empty."""
        layout = self._layout
        _, levels, *_ = self._record_shape
        record_bytes = 4 * math.prod(self._record_shape)
        if not layout.level_dim or record_bytes <= LARGE_RECORD_BYTES or self._block_length > 1:
            return []
        in_chunk = layout.variable.chunks[layout.variable.dims.index(layout.level_dim)]
        in_slab = max(1, min(in_chunk, MAX_SLAB_BYTES * levels // record_bytes))
        places = np.arange(levels)[layout.level_order]
        return [list(slab) for _, slab in groupby(range(levels), key=lambda level: places[level] // in_slab)]

    def read(self, record: int, stride: int) -> Block:
        """Returns a block that holds a record. `stride` is how far on that is from the record that was read before.

        Records that are read in a row come in long blocks. A probe, or a date picked here and there, comes alone.
        """
        length = self._block_length if 0 < stride <= self._chunk_length else 1
        return self._block(record, length, slice(None), self._layout.level_order, as_codes=False)

    def read_levels(self, record: int, levels: Sequence[int]) -> Block:
        """Returns some neighbouring levels of one record, counted from the top. Packed values may stay codes."""
        layout = self._layout
        places = np.arange(self._record_shape[1])[layout.level_order][list(levels)]
        span = slice(int(places.min()), int(places.max()) + 1)
        is_whole_span = np.array_equal(places, np.arange(span.start, span.stop))
        order = slice(None) if is_whole_span else places - span.start
        needs_nan = "expver" in layout.sizes or isinstance(layout.space.grid, Mesh)  # To merge copies of a value.
        return self._block(record, 1, span, order, as_codes=not needs_nan)

    def _block(self, record: int, length: int, span: slice, level_order: slice | np.ndarray, as_codes: bool) -> Block:
        """Reads a span of the file's levels, and returns those that `level_order` takes from it."""
        layout = self._layout
        *outer, inner = (int(index) for index in np.unravel_index(record, self._time_shape))
        first = inner - inner % length
        time_indices: list[int | slice] = [*outer, slice(first, first + length)]
        indices = self._fixed_indices | dict(zip(layout.time_dims, time_indices))
        if layout.level_dim:
            indices[layout.level_dim] = span
        try:
            part = self._file.attempt(lambda: self._load(indices, as_codes))
        finally:
            self._file.attempt(lambda: self._file.require_unchanged(layout.header.fingerprint))

        order = [dim for dim in ("expver", *layout.time_dims, layout.member_dim, layout.level_dim) if dim in part.dims]
        values = part.values.transpose(part.get_axis_num([*order, *layout.space.dims]))
        if "expver" in order:  # Each version of ERA5 is NaN where another holds the data.
            values = reduce(lambda merged, version: np.where(np.isnan(merged), version, merged), values)
        members, levels, *space = self._record_shape
        values = values.reshape(-1, members, len(range(levels)[span]), *space)[:, :, level_order]
        return Block(record - inner + first, values, part.attrs.get(TABLE))

    def _load(self, indices: dict[str, int | slice], as_codes: bool) -> xr.Variable:
        """Returns part of the variable, with NaN for all that is not data.

        With `as_codes`, 16-bit integers stay as they are, and have their values in a table among the attributes.
        """
        with LIBRARY_LOCK:
            variable = self._open_dataset(self._file).variables[self._name]
        key = tuple(_within(indices.get(str(dim), slice(None)), size) for dim, size in variable.sizes.items())
        dims = [dim for dim, index in zip(variable.dims, key) if isinstance(index, slice)]
        stored = self._read_past_xarray(variable, key)
        if stored is None:
            with nullcontext() if self._file.zarr else LIBRARY_LOCK:
                values = variable[key].values
        if self._watch and self._watch.was_written(key):
            raise self._file.changed_while_read()

        if stored is None:
            return xr.Variable(dims, self._only_data(values, variable))
        if as_codes and stored.dtype in (np.int16, np.uint16):
            codes = stored.view(np.uint16)
            every_code = np.arange(CODES, dtype=np.uint16).view(stored.dtype)
            table = self._only_data(_unpacked(every_code, variable), variable, count=lambda: count_codes(codes))
            return xr.Variable(dims, codes, {TABLE: table})
        return xr.Variable(dims, self._only_data(_unpacked(stored, variable), variable))

    def _only_data(
        self, values: np.ndarray, variable: xr.Variable, count: Callable[[], np.ndarray] | None = None
    ) -> np.ndarray:
        """Returns unpacked values with NaN for all that is not data. `count` is as for `validity.not_data`."""
        invalid = validity.not_data(values, variable.attrs, variable.encoding, self._has_usable_ranges, count)
        missing_value = self._layout.missing_value
        if missing_value is not None:
            tolerance = 1e-3 if abs(missing_value) > 1e6 else 1e-6
            marked = np.isclose(values, missing_value, rtol=tolerance, atol=0)
            invalid = marked if invalid is None else invalid | marked
        return values if invalid is None else np.where(invalid, np.nan, values)

    def _read_past_xarray(self, variable: xr.Variable, key: tuple[int | slice, ...]) -> np.ndarray | None:
        """Returns the values as they are stored, or None where there is no quicker way to them than xarray's."""
        if self._file.hdf5 and _is_worth_all_cores(variable) and not current_choice().is_disabled("cpu.streams"):
            from esmdriver.sources import chunks

            backwards = variable.get_axis_num(self._layout.space.backwards)
            return chunks.read(self._file.hdf5, self._name, variable.shape, key, backwards)
        if self._direct:
            count = math.prod(index.stop - index.start for index in key if isinstance(index, slice))
            return self._direct.read(key, count * variable.dtype.itemsize)
        return None

    @cached_property
    def _has_usable_ranges(self) -> bool:
        return not validity.has_stale_ranges(self._layout.time)

    @cached_property
    def _watch(self) -> stores.Watch | None:
        return stores.Watch(self._file.zarr, self._name, self._file.found_at) if self._file.zarr else None

    @cached_property
    def _direct(self) -> stores.Direct | None:
        return stores.Direct(self._file.zarr, self._name) if self._file.zarr else None


def _unpacked(stored: np.ndarray, variable: xr.Variable) -> np.ndarray:
    """Returns stored values of a variable as xarray decodes them."""
    packing = {name: variable.encoding[name] for name in PACKING if variable.encoding.get(name) is not None}
    if stored.dtype.kind == "f" and all(np.isnan(value).all() for value in packing.values()):
        return stored
    dims = [f"axis{k}" for k in range(stored.ndim)]
    return xr.decode_cf(xr.Dataset({"x": (dims, stored, packing)})).variables["x"].values


def _spare_dims(layout: Layout) -> list[str]:
    """Returns the axes that have no meaning here. Refuses any that is longer than 1."""
    known = {
        *layout.time_dims,
        layout.member_dim,
        layout.level_dim,
        *layout.space.dims,
        *layout.fixed_indices,
        "expver",
    }
    spare = [dim for dim in layout.sizes if dim not in known]
    for dim in spare:
        if layout.sizes[dim] > 1:
            cure = " For forecasts, use 'type: forecast'." if dim in names.LEADS else ""
            raise InputError(
                f"{layout.what} has an axis '{dim}' of {layout.sizes[dim]} that is not a time, member or depth.{cure}"
            )
    return spare


def _within(index: int | slice, size: int) -> int | slice:
    """Gives a slice a start and a stop that lie within its axis."""
    return slice(*index.indices(size)) if isinstance(index, slice) else index


def _is_worth_all_cores(variable: xr.Variable) -> bool:
    chunk = variable.encoding.get("chunksizes") or variable.shape[1:][-2:]
    return variable.size >= LARGE and (variable.encoding.get("zlib") or math.prod(chunk) >= LARGE_CHUNK)
