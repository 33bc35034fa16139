"""`check`: everything but stepping."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from rich.filesize import decimal

from esmdriver.campaign import Shelf, check_starts
from esmdriver.case import Case, checked
from esmdriver.coupler.links import Link, SourceLink
from esmdriver.history.layout import layout
from esmdriver.kernels import describe_kernels
from esmdriver.namelist.schema import CampaignSettings, Namelist, load, moves_stop
from esmkernels.threads import CORES


@dataclass(frozen=True)
class Summary:
    notes: list[str]
    wiring: list[tuple[str, str, str]]  # Each import, its provider and its conversions.
    streams: list[tuple[str, str, str, str]]  # Each stream, its records, its arrays and its size before compression.
    memory_bytes: int
    output_bytes: int


def check(namelist: Namelist, overrides: Iterable[str] = ()) -> Summary:
    """Raises `InputError` for whatever would keep `run` from starting, and writes nothing."""
    settings, notes, wiring, count = load(namelist, overrides := list(overrides)), [], [], 1
    if isinstance(settings, CampaignSettings):
        starts = settings.run.starts
        case, count = check_starts(settings, starts, Shelf()), len(starts)
        notes.append(f"A campaign of {count} starts, from {starts[0]} to {starts[-1]}. The first:")
    else:
        case = checked(settings, whole=not moves_stop(overrides))
    run = case.settings.run
    if case.control:
        notes.append(f"A branch of {case.control.directory.path} at {case.control.at}.")
    notes.append(
        f"{case.ensemble.size} members from {run.start} to {run.stop}, on {case.setup.device} "
        f"with {describe_kernels(case.kernels.avoided)}, into {run.directory}"
    )
    for name, model in case.models.items():
        spec = model.spec
        steps = f"{case.wiring.counts[name]} steps of {spec.step} on {spec.grid}"
        notes.append(f"{name}: {steps}, in {case.precisions[name]}. {spec.about}")
        wiring += [_row(f"{name}.{link.need.name}", link) for link in case.wiring.links[name]]
        wiring += [_row(f"{name}.{link.need.name}", link) for link in case.initial[name].links]
    streams, output = [], 0
    for stream in case.streams:
        arrays = {name: array for name, array in layout(stream).items() if array.values is None}
        output += (size := count * sum(array.bytes for array in arrays.values()))
        records = f"{stream.records} x {stream.settings.every} {stream.settings.time}"
        streams.append((stream.name, records, ", ".join(arrays), decimal(size)))
    if not streams:
        notes.append("There is no history stream, so only restarts will be written.")
    return Summary(notes, wiring, streams, _memory(case), output)


def _row(name: str, link: Link) -> tuple[str, str, str]:
    provider = f"{link.provider}: {link.feed.series.origin}" if isinstance(link, SourceLink) else link.provider
    return name, provider, "; ".join(link.notes)


def _memory(case: Case) -> int:
    """An estimate for the tensors: old and new states, one being saved, working space, and each stream's sums."""
    members, total = case.ensemble.size, 0
    for model in case.models.values():
        spec = model.spec
        levels = sum(len(export.depth or [0]) for export in spec.exports)
        batches = 1 if case.setup.device.type == "cuda" else min(CORES, math.ceil(members / spec.batch))
        total += 3 * 4 * members * spec.frames * levels * spec.grid.cells + batches * spec.batch * spec.member_bytes
    tracks = [track for stream in case.streams for track in stream.tracks]
    return total + sum(24 * members * track.wet_area.size for track in tracks if track.wet_area is not None)
