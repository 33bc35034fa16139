"""Notices input files that have changed between two legs of a run."""

import zlib
from typing import Any

from esmdriver.case import Case
from esmdriver.coupler.links import SourceLink, intervals
from esmdriver.errors import InputError


def _links(case: Case) -> dict[str, tuple[SourceLink, int]]:
    counts = case.wiring.counts
    return {
        f"{name}.{link.need.name}": (link, counts[name]) for name in counts for link in case.wiring.source_links(name)
    }


def _checksum(link: SourceLink, t0: int, t1: int) -> int:
    return zlib.crc32(link.feed.record(link.feed.records(t0, t1)[-1]).nan_to_num(0).contiguous().numpy().data)


def sample_forcing(case: Case) -> dict[str, Any]:
    """A checksum of each import's stored record at the run's start and at its stop, which `probe` has just read."""
    samples = {}
    for key, (link, count) in _links(case).items():
        ends = min(intervals(link.need, link.steps, 0)), max(intervals(link.need, link.steps, count - 1))
        samples[key] = [[*times, _checksum(link, *times)] for times in ends]
    return samples


def changed_inputs(case: Case, before: dict[str, Any], consumed: int) -> list[str]:
    """The files whose size or date differs from the provenance `before`.

    It is an error if forcing that has entered the state is seen to differ. Anything else may be a repair, a copy or a
    longer download, so the run goes on and says so.
    """
    links = _links(case)
    changed = [path for path, mark in before.get("inputs", {}).items() if case.inputs.get(path) != mark]
    for key, samples in before.get("samples", {}).items():
        link, count = links[key]
        for t0, t1, checksum in samples:
            if t1 > link.extent(count - 1)[1] or _checksum(link, t0, t1) == checksum:
                continue
            if t1 <= consumed:
                raise InputError(
                    f"{link.need.name} in {link.feed.series.origin} at {case.setup.calendar.text(t0)} has changed "
                    "since the run read it. Put the old data back, or use a new directory."
                )
            changed.append(link.feed.series.origin)
    return list(dict.fromkeys(changed))
