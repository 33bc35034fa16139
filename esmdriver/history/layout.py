"""The arrays of a stream's store, with their CF metadata and their chunks."""

import math
from typing import Any

import numpy as np

from esmdriver.coupler.exported_field import ExportedField
from esmdriver.coupler.links import Link
from esmdriver.grids import cf
from esmdriver.grids.cf import Array
from esmdriver.grids.shapes import EARTH_RADIUS
from esmdriver.history.stream import Stream, Track

CHUNK_BYTES = 1 << 18  # Records smaller than this share a chunk.
SHARD_BYTES = 1 << 26
MAX_RECORDS_IN_CHUNK = 256

_TIME_METHODS = {"mean": "mean", "instant": "point", "min": "minimum", "max": "maximum", "integral": "sum"}
_MEMBER_METHODS = {"mean": "mean", "std": "standard_deviation", "min": "minimum", "max": "maximum"}


def layout(stream: Stream) -> dict[str, Array]:
    """Returns every array of a stream's store by name, coordinates included."""
    stamps = stream.bounds.sum(1) // 2
    bounds = None if stream.settings.time == "instant" else stream.bounds
    arrays = cf.time_arrays("time", stream.setup.calendar, stream.setup.start, stamps, bounds)
    if any(track.members for track in stream.tracks):
        arrays["member"] = cf.member_array(stream.ensemble.size)
    depth_axes = cf.axis_names("depth", (track.depth for track in stream.tracks if track.depth))
    for depth, axis in depth_axes.items():
        arrays[axis] = cf.depth_array(axis, depth)
    if any(track.projection for track in stream.tracks):
        arrays |= cf.space_arrays(stream.grid)
        arrays["wet_area"] = _wet_area(stream)

    for track in stream.tracks:
        for name, statistic in track.arrays.items():
            sizes = {"time": stream.records}
            if not statistic:
                sizes["member"] = stream.ensemble.size
            if track.depth:
                sizes[depth_axes[track.depth]] = len(track.depth)
            if track.projection:
                sizes |= cf.space_axes(stream.grid)
            chunks, shards = _chunks_and_shards(sizes)
            attrs = _attributes(stream, track, statistic)
            arrays[name] = Array(tuple(sizes), tuple(sizes.values()), attrs, chunks=chunks, shards=shards)
    return arrays


def _wet_area(stream: Stream) -> Array:
    """Returns the sea's area in each cell at the surface, from the ocean's own fields where the stream has any."""
    of_all = []
    of_ocean = []
    for track in stream.tracks:
        if track.projection:
            surface = track.projection.wet_area.reshape(-1, stream.grid.cells)[0]
            of_all.append(surface)
            if isinstance(track.source, ExportedField) or track.field.marine:
                of_ocean.append(surface)
    area = np.max(of_ocean or of_all, 0).reshape(stream.grid.shape) * EARTH_RADIUS**2
    return cf.fixed(tuple(cf.space_axes(stream.grid)), area, long_name="sea area in the cell", units="m2")


def _attributes(stream: Stream, track: Track, statistic: str | None) -> dict[str, Any]:
    field = track.field
    attrs = {
        "long_name": f"{field.long_name}, ensemble {statistic}" if statistic else field.long_name,
        "units": field.units,
        "cell_methods": f"time: {_TIME_METHODS[track.transform.time_method or stream.settings.time]}",
    }
    if statistic in _MEMBER_METHODS:
        attrs["cell_methods"] += f" realization: {_MEMBER_METHODS[statistic]}"
    if field.units == "K":
        is_difference = track.transform.is_anomaly or statistic == "std"
        attrs["units_metadata"] = "temperature: difference" if is_difference else "temperature: on_scale"
    if field.standard_name and statistic in (None, "mean"):
        attrs["standard_name"] = field.standard_name
    if track.projection:
        attrs |= cf.space_attributes(stream.grid, "wet_area")
    comments = _describe_unread_times(track.source) if isinstance(track.source, Link) else []
    cell = track.transform.cell
    if cell is not None:
        grid = track.transform.grid
        centre = f"latitude {grid.lat[cell]:g}, longitude {grid.lon[cell]:g}"
        comments.append(f"From the cell of the model's grid, {grid}, whose centre is at {centre}.")
    if comments:
        attrs["comment"] = " ".join(comments)
    return attrs


def _describe_unread_times(link: Link) -> list[str]:
    """Returns what the records of an import hold, if the model reads means that leave out some of its step."""
    means = sorted((begin, end) for begin, end in link.need.when if end > begin)
    covered = 0.0
    for begin, end in means:
        if begin <= covered + 1e-9:
            covered = max(covered, end)
    if not means or covered >= 1 - 1e-9:
        return []
    spans = ", ".join(f"from {begin:g} to {end:g}" for begin, end in means)
    return [
        f"The model reads only the mean {spans}, in steps from the start of each step. A time that it did not read "
        "holds the next mean that it did, or the last one at the end of the run."
    ]


def _chunks_and_shards(sizes: dict[str, int]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """Returns an array's chunks, and its shards if it has any. They depend on nothing that may change between legs.

    A shard is one record of a fixed block of members, so that it is written whole, once, by one process.
    """
    record_shape = tuple(sizes.values())[1:]
    record_bytes = 4 * math.prod(record_shape)
    if record_bytes < CHUNK_BYTES or "member" not in sizes:
        records = min(max(1, CHUNK_BYTES // record_bytes), MAX_RECORDS_IN_CHUNK)
        return (records, *record_shape), None
    members, *field_shape = record_shape
    member_bytes = record_bytes // members
    members_in_chunk = min(members, max(1, CHUNK_BYTES // member_bytes))
    chunks_in_record = math.ceil(members / members_in_chunk)
    chunks_in_shard = min(chunks_in_record, max(1, SHARD_BYTES // (members_in_chunk * member_bytes)))
    return (1, members_in_chunk, *field_shape), (1, members_in_chunk * chunks_in_shard, *field_shape)
