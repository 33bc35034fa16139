"""Reads and inflates a NetCDF-4 variable's chunks on all cores. The netCDF library takes one at a time."""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import deflate
import h5py
import numpy as np
import torch

from esmdriver.sources.files import LIBRARY_LOCK
from esmkernels.cpu.streams import unshuffle
from esmkernels.memory import empty
from esmkernels.threads import parallel

SHUFFLE = h5py.h5z.FILTER_SHUFFLE
DEFLATE = h5py.h5z.FILTER_DEFLATE

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Chunk:
    corner: Shape  # The index of its first value.
    offset: int  # In the file.
    size: int  # In bytes, as stored.


@dataclass(frozen=True)
class _Plan:
    """The chunks that a read needs, and how they are stored."""

    chunks: list[_Chunk]
    shape: Shape
    dtype: np.dtype
    filters: list[int]


def read(
    path: Path, name: str, full_shape: Shape, key: tuple[int | slice, ...], backwards: Sequence[int] = ()
) -> np.ndarray | None:
    """Returns part of a variable, undecoded, or None if it is stored neither plain nor just deflated.

    The axes in `backwards` are laid out in reverse in memory, so that reversing them later needs no copy.
    """
    spans = [
        range(index, index + 1) if isinstance(index, int) else range(size)[index]
        for index, size in zip(key, full_shape)
    ]
    with path.open("rb") as file:
        with LIBRARY_LOCK, h5py.File(path, "r") as contents:
            plan = _plan(contents.get(name), full_shape, spans)
        if plan is None:
            return None
        out = np.flip(_recycled([len(span) for span in spans], plan.dtype), tuple(backwards))

        def read_chunk(k: int) -> None:
            chunk = plan.chunks[k]
            _place(_values(file.fileno(), plan, chunk), chunk, spans, out)

        parallel(read_chunk, len(plan.chunks))
    return out[tuple(0 if isinstance(index, int) else slice(None) for index in key)]


def _plan(stored: object, full_shape: Shape, spans: list[range]) -> _Plan | None:
    if not isinstance(stored, h5py.Dataset) or stored.shape != full_shape or not stored.dtype.isnative:
        return None
    properties = stored.id.get_create_plist()
    filters = [properties.get_filter(k)[0] for k in range(properties.get_nfilters())]
    if filters not in ([], [DEFLATE], [SHUFFLE, DEFLATE]):
        return None
    # A variable with no chunks is read as if each of its maps were one.
    leading_axes = len(full_shape) - min(2, len(full_shape) - 1)
    shape = stored.chunks or (1,) * leading_axes + full_shape[leading_axes:]
    chunk_starts = [range(span.start - span.start % length, span.stop, length) for span, length in zip(spans, shape)]
    chunks = []
    for corner in itertools.product(*chunk_starts):
        if stored.chunks:
            _, skipped_filters, offset, size = stored.id.get_chunk_info_by_coord(corner)
        else:
            skipped_filters = 0
            size = math.prod(shape) * stored.dtype.itemsize
            offset = stored.id.get_offset()
            if offset:
                offset += int(np.ravel_multi_index(corner, full_shape)) * stored.dtype.itemsize
        if offset is None or skipped_filters:  # With no offset, it was never written.
            return None
        chunks.append(_Chunk(corner, offset, size))
    return _Plan(chunks, shape, stored.dtype, filters)


def _recycled(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialised array. Fresh memory would cost more to fault in than to fill."""
    return empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8).numpy().view(dtype).reshape(shape)


def _values(descriptor: int, plan: _Plan, chunk: _Chunk) -> np.ndarray:
    size = math.prod(plan.shape) * plan.dtype.itemsize
    raw = _recycled([max(size, chunk.size)], np.dtype("u1"))[: chunk.size]
    if os.preadv(descriptor, [raw.data], chunk.offset) != chunk.size:
        raise EOFError("the file ends within its data")
    if DEFLATE in plan.filters:
        raw = np.frombuffer(deflate.zlib_decompress(raw.data, size), np.uint8)
    if SHUFFLE in plan.filters:
        raw = unshuffle(raw, plan.dtype.itemsize)
    return raw.view(plan.dtype).reshape(plan.shape)


def _place(values: np.ndarray, chunk: _Chunk, spans: list[range], out: np.ndarray) -> None:
    """Copies the part of a chunk that lies within the spans."""
    source = []
    target = []
    for span, first, size in zip(spans, chunk.corner, values.shape):
        begin = max(span.start, first)
        end = min(span.stop, first + size)
        source.append(slice(begin - first, end - first))
        target.append(slice(begin - span.start, end - span.start))
    out[tuple(target)] = values[tuple(source)]
