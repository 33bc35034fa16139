"""The arrays of a store, with their CF metadata and their chunks."""

import math
from typing import Any

import numpy as np

from esmdriver.coupler.exported_field import ExportedField
from esmdriver.grids import cf
from esmdriver.grids.cf import Array
from esmdriver.grids.shapes import EARTH_RADIUS
from esmdriver.history.stream import Stream, Track

CHUNK_BYTES = 1 << 18  # Records smaller than this share a chunk.
SHARD_BYTES = 1 << 26

_TIME_METHODS = {"mean": "mean", "instant": "point", "min": "minimum", "max": "maximum"}
_MEMBER_METHODS = {"mean": "mean", "std": "standard_deviation", "min": "minimum", "max": "maximum"}


def layout(stream: Stream) -> dict[str, Array]:
    bounds, space = stream.bounds, cf.space_axes(stream.grid)
    instants = stream.settings.time == "instant"
    arrays = cf.time_arrays(
        "time", stream.setup.calendar, stream.setup.start, bounds.sum(1) // 2, None if instants else bounds
    )
    if any(track.members for track in stream.tracks):
        arrays["member"] = cf.member_array(stream.ensemble.size)
    depths = cf.axis_names("depth", (track.depth for track in stream.tracks if track.depth))
    arrays |= {name: cf.depth_array(name, depth) for depth, name in depths.items()}
    maps = [(track, track.wet_area) for track in stream.tracks if track.wet_area is not None]
    marine = [area for track, area in maps if isinstance(track.source, ExportedField) or track.field.marine]
    if areas := [area.reshape(-1, stream.grid.cells)[0] for area in marine or [area for _, area in maps]]:
        sea = np.max(areas, 0).reshape(stream.grid.shape) * EARTH_RADIUS**2
        arrays |= cf.space_arrays(stream.grid)
        arrays["wet_area"] = cf.fixed(tuple(space), sea, long_name="sea area in the cell", units="m2")
    for track in stream.tracks:
        axes = ({depths[track.depth]: len(track.depth)} if track.depth else {}) | (
            {} if track.wet_area is None else space
        )
        for name, statistic in track.arrays.items():
            sizes = {"time": stream.records, **({} if statistic else {"member": stream.ensemble.size}), **axes}
            attrs = _attributes(stream, track, statistic)
            arrays[name] = Array(tuple(sizes), tuple(sizes.values()), attrs, None, *_chunking(sizes))
    return arrays


def _attributes(stream: Stream, track: Track, statistic: str | None) -> dict[str, Any]:
    about = track.field
    attrs = {"long_name": about.long_name + (f", ensemble {statistic}" if statistic else ""), "units": about.units}
    attrs["cell_methods"] = f"time: {_TIME_METHODS[stream.settings.time]}"
    if statistic in _MEMBER_METHODS:
        attrs["cell_methods"] += f" realization: {_MEMBER_METHODS[statistic]}"
    if about.units == "K":
        difference = track.transform.anomalous or statistic == "std"
        attrs["units_metadata"] = f"temperature: {'difference' if difference else 'on_scale'}"
    if about.standard_name and statistic in (None, "mean"):
        attrs["standard_name"] = about.standard_name
    return attrs | ({} if track.wet_area is None else cf.space_attributes(stream.grid, "wet_area"))


def _chunking(sizes: dict[str, int]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """Chunks and shards. They depend on nothing that may change between legs.

    A shard is one record of a fixed block of members, so that it is written whole, once, by one process.
    """
    record = tuple(sizes.values())[1:]
    size = 4 * math.prod(record)
    if size < CHUNK_BYTES or "member" not in sizes:
        return (min(max(1, CHUNK_BYTES // size), 256), *record), None
    members, *field_shape = record
    each = size // members
    chunk = min(members, max(1, CHUNK_BYTES // each))
    block = chunk * min(-(-members // chunk), max(1, SHARD_BYTES // (chunk * each)))
    return (1, chunk, *field_shape), (1, block, *field_shape)
