"""Checksums of the values that a run has read. They tell a changed input from one that was only copied."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from esmdriver.clock import Calendar
from esmdriver.coupler.links import SourceLink, intervals
from esmdriver.coupler.records_read import RecordsRead
from esmdriver.coupler.used_records import UsedRecords
from esmdriver.history.recorder import records_read
from esmdriver.history.stream import Stream
from esmdriver.runtime.forcing import Forcing


def of_record(link: SourceLink, start: int, end: int) -> int:
    """Returns the checksum of the last stored record that an import reads for an interval."""
    source_field = link.source_field
    values = source_field.record(source_field.records(start, end)[-1])
    return zlib.crc32(values.nan_to_num(0).contiguous().numpy().data)


def sample_forcing(forcing: Forcing) -> dict[str, list[list[int]]]:
    """Returns `[start, end, checksum]` for each import's first and last interval, which a probe has just read."""
    samples = {}
    for key, (link, model) in forcing.source_links.items():
        first = min(intervals(link.need, link.steps, 0))
        last = max(intervals(link.need, link.steps, forcing.wiring.counts[model] - 1))
        samples[key] = [[*interval, of_record(link, *interval)] for interval in (first, last)]
    return samples


def of_initial_states(forcing: Forcing, calendar: Calendar) -> dict[str, int]:
    """Returns the checksum of each field that a model starts from, and of the other records that its edits use."""
    checksums = {}
    for model, state in forcing.initial.items():
        for link in state.links:
            key = f"{model}.{link.need.name}"
            checksums[key] = zlib.crc32(link.checksum(0, link.gather(0)))
            if link.source_field.edits:
                for entry in link.records_used(0):
                    checksums[f"{key} ({entry.source}, {calendar.text(entry.time)})"] = entry.checksum
    return checksums


def changed_forcing(forcing: Forcing, facts: Mapping[str, Any], calendar: Calendar) -> Iterator[str]:
    """Reads again all the forcing that has entered a state, and yields a sentence for each import that differs.

    `facts` are those of a restart.
    """
    links = forcing.source_links
    used_records = UsedRecords(facts.get("forcing_records"))
    for key, expected in facts.get("forcing_checksums", {}).items():
        link, model = links[key]
        steps = range(facts["steps"][model])
        until = calendar.text(facts["forcing_until"])
        total = 0
        for index in steps:
            total = zlib.crc32(link.checksum(index, link.gather(index)), total)
        if total != expected:
            yield f"The forcing {link.need.name}, at some date up to {until}, has changed since the run read it."
        entries = (entry for index in steps for entry in link.records_used(index))
        if origin := used_records.changed_source(key, entries):
            yield (
                f"{origin} has changed since the run read it, in a record that has shaped {link.need.name} up to "
                f"{until}. Monthly forcing also depends on the two months before and after."
            )


def changed_baselines(streams: Sequence[Stream], facts: Mapping[str, Any]) -> Iterator[str]:
    """Reads again what has been subtracted for each anomaly, and yields a sentence for each source that differs."""
    for key in _changed(records_read(streams), facts.get("anomaly_checksums", {})):
        yield f"The source of the anomaly {key.split('/')[1]} has changed since the run read it."


def changed_edit_data(forcing: Forcing, facts: Mapping[str, Any]) -> Iterator[str]:
    """Does the same for the data that edits of states, and of what models pass on, have read."""
    for key in _changed(forcing.records_read, facts.get("edit_checksums", {})):
        yield f"The data of an edit of {key.rpartition('/')[2]} have changed since the run read them."


def _changed(sources: Mapping[str, RecordsRead], stored: Mapping[str, Any]) -> Iterator[str]:
    return (key for key, records in sources.items() if key in stored and not records.still_has(*stored[key]))
