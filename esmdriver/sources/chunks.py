"""Inflates a NetCDF-4 variable's chunks on all cores. The netCDF library does one at a time, under a global lock."""

import itertools
from pathlib import Path

import deflate
import h5py
import numpy as np

from esmkernels.cpu.streams import unshuffle
from esmkernels.threads import parallel

SHUFFLE, DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE


def read(path: Path, name: str, whole: tuple[int, ...], picks: tuple[int | slice, ...]) -> np.ndarray | None:
    """Part of a variable whose shape is `whole`, undecoded. None if it is not stored as plain deflated chunks."""
    spans = [range(pick, pick + 1) if isinstance(pick, int) else range(size)[pick] for pick, size in zip(picks, whole)]
    with h5py.File(path, "r") as file:
        stored = file.get(name)
        if not isinstance(stored, h5py.Dataset) or stored.shape != whole or not stored.chunks:
            return None
        properties, shape, dtype = stored.id.get_create_plist(), stored.chunks, stored.dtype
        filters = [properties.get_filter(k)[0] for k in range(properties.get_nfilters())]
        corners = list(itertools.product(*(range(s.start - s.start % n, s.stop, n) for s, n in zip(spans, shape))))
        if filters not in ([DEFLATE], [SHUFFLE, DEFLATE]) or not dtype.isnative:
            return None
        try:
            chunks = [stored.id.read_direct_chunk(corner) for corner in corners]
        except (OSError, RuntimeError):  # A chunk that was never written.
            return None
    if any(skipped for skipped, _ in chunks):
        return None
    out = np.empty([len(span) for span in spans], dtype)

    def inflate(k: int) -> None:
        raw = np.frombuffer(deflate.zlib_decompress(chunks[k][1], dtype.itemsize * int(np.prod(shape))), np.uint8)
        values = (unshuffle(raw, dtype.itemsize) if SHUFFLE in filters else raw).view(dtype).reshape(shape)
        shared = [(max(s.start, c), min(s.stop, c + n)) for s, c, n in zip(spans, corners[k], shape)]
        inside = tuple(slice(a - c, b - c) for (a, b), c in zip(shared, corners[k]))
        out[tuple(slice(a - s.start, b - s.start) for (a, b), s in zip(shared, spans))] = values[inside]

    parallel(inflate, len(corners))
    return out[tuple(0 if isinstance(pick, int) else slice(None) for pick in picks)]
