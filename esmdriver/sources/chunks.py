"""Inflates a NetCDF-4 variable's chunks on all cores. The netCDF library does one at a time, under a global lock."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import deflate
import h5py
import numpy as np
import xarray as xr

from esmkernels.cpu.streams import unshuffle
from esmkernels.threads import parallel

SHUFFLE, DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


def read(path: Path, name: str, variable: xr.Variable, where: Mapping[str, int | slice]) -> xr.Variable | None:
    """`variable.isel(where)`, loaded. None if it is stored in any way but plain deflated chunks."""
    picks = [where.get(str(dim), slice(None)) for dim in variable.dims]
    spans = [
        range(pick, pick + 1) if isinstance(pick, int) else range(size)[pick]
        for pick, size in zip(picks, variable.shape)
    ]
    with h5py.File(path, "r") as file:
        stored = file.get(name)
        if not isinstance(stored, h5py.Dataset) or stored.shape != variable.shape or not stored.chunks:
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
    packing = {key: variable.encoding[key] for key in PACKING if key in variable.encoding}
    decoded = xr.decode_cf(xr.Dataset({name: (variable.dims, out, packing)})).variables[name]
    return decoded.isel({dim: 0 for dim, pick in where.items() if isinstance(pick, int)}).load()
