"""The arrays of a store, with their CF metadata and their chunks."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from esmdriver.grids.shapes import EARTH_RADIUS, Grid, Healpix, LatLon
from esmdriver.history.stream import Stream, Track

CHUNK_BYTES = 1 << 18  # Records smaller than this share a chunk.
SHARD_BYTES = 1 << 26

_TIME_METHODS = {"mean": "mean", "instant": "point", "min": "minimum", "max": "maximum"}
_MEMBER_METHODS = {"mean": "mean", "std": "standard_deviation", "min": "minimum", "max": "maximum"}


@dataclass(frozen=True)
class Array:
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    values: np.ndarray | None = None  # Coordinates have them from the start.
    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.shape)


def _fixed(dims: tuple[str, ...], values: Any, **attrs: Any) -> Array:
    return Array(dims, np.shape(values), attrs, np.asarray(values))


def space_arrays(grid: Grid) -> dict[str, Array]:
    north = {"standard_name": "latitude", "units": "degrees_north"}
    east = {"standard_name": "longitude", "units": "degrees_east"}
    if isinstance(grid, LatLon):
        return {
            "lat": _fixed(("lat",), grid.rows.centres, **north, axis="Y", bounds="lat_bnds"),
            "lon": _fixed(("lon",), grid.columns.centres, **east, axis="X", bounds="lon_bnds"),
            "lat_bnds": _fixed(("lat", "bnds"), grid.rows.bounds),
            "lon_bnds": _fixed(("lon", "bnds"), grid.columns.bounds),
        }
    assert isinstance(grid, Healpix)
    mapping = {
        "indexing_scheme": "nested",
        "refinement_level": grid.nside.bit_length() - 1,
        "earth_radius": EARTH_RADIUS,
    }
    for_cdo = {"healpix_order": "nested", "healpix_nside": grid.nside}
    return {
        "cell": _fixed(("cell",), np.arange(grid.cells, dtype=np.int32), standard_name="healpix_index", units="1"),
        "lat": _fixed(("cell",), grid.lat, **north),
        "lon": _fixed(("cell",), grid.lon, **east),
        "crs": _fixed((), np.int32(0), grid_mapping_name="healpix", **mapping, **for_cdo),
    }


def layout(stream: Stream) -> dict[str, Array]:
    calendar, start = stream.setup.calendar, stream.setup.start
    seconds = (stream.bounds - start).astype(float)
    timing = {"units": f"seconds since {calendar.date(start).isoformat(' ')}", "calendar": calendar.name}
    bounded = {} if stream.settings.time == "instant" else {"bounds": "time_bnds"}
    arrays = {"time": _fixed(("time",), seconds.sum(1) // 2, standard_name="time", axis="T", **timing, **bounded)}
    if bounded:
        arrays["time_bnds"] = _fixed(("time", "bnds"), seconds)
    if any(track.members for track in stream.tracks):
        members = np.arange(stream.ensemble.size, dtype=np.int32)
        arrays["member"] = _fixed(("member",), members, standard_name="realization", units="1")
    space = ("lat", "lon") if isinstance(stream.grid, LatLon) else ("cell",)
    depths = list(dict.fromkeys(track.depth for track in stream.tracks if track.depth))
    names = {depth: f"depth_{k + 1}" if k else "depth" for k, depth in enumerate(depths)}
    for depth, name in names.items():
        arrays[name] = _fixed(
            (name,), np.array(depth, float), standard_name="depth", units="m", positive="down", axis="Z"
        )
    areas = [track.wet_area.reshape(-1, stream.grid.cells)[0] for track in stream.tracks if track.wet_area is not None]
    if areas:
        sea = min(areas, key=np.sum).reshape(stream.grid.shape) * EARTH_RADIUS**2
        arrays |= space_arrays(stream.grid) | {
            "wet_area": _fixed(space, sea, long_name="sea area in the cell", units="m2")
        }
    for track in stream.tracks:
        axes = {names[track.depth]: len(track.depth)} if track.depth else {}
        axes |= {} if track.wet_area is None else dict(zip(space, stream.grid.shape))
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
    if about.standard_name and statistic in (None, "mean"):
        attrs["standard_name"] = about.standard_name
    if track.wet_area is not None:
        healpix = isinstance(stream.grid, Healpix)
        attrs |= {"grid_mapping": "crs", "coordinates": "lat lon wet_area"} if healpix else {"coordinates": "wet_area"}
    return attrs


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
