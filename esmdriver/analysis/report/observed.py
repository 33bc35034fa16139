"""The observed series that a run's page draws over the plumes of its indices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from esmdriver.analysis import arguments
from esmdriver.analysis.score.indices import IndexStream
from esmdriver.analysis.score.table import Table, TableSettings, is_table
from esmdriver.analysis.score.table_truth import index_in_table, no_column
from esmdriver.analysis.stored import StoredStream, streams_with_records
from esmdriver.errors import InputError, suggest
from esmdriver.fields import conversion
from esmdriver.rundir.results import Results


@dataclass(frozen=True)
class Observed:
    """The rows of a table that lie within a run, in an index's units. A value of NaN stands for each gap."""

    times: np.ndarray
    values: np.ndarray
    note: str  # How the table was understood.


def observed_indices(results: Results, truth: Any) -> dict[tuple[str, str], Observed]:
    """Returns what the table of `--truth` has for the indices of a run or a campaign, by stream and index."""
    source = arguments.source(truth)
    if not is_table(source):
        raise InputError("A report's --truth is a CSV file of indices. For maps, use `score` and report its file.")
    table = Table(arguments.validated(TableSettings, source))
    names = list(dict.fromkeys(name for stream in results for name in results.settings(stream)["indices"]))
    if not names:
        raise InputError(f"{results.directory} has no stream with 'indices', over which {table.origin} could be drawn.")
    for name in table.variables:
        if name not in names:
            raise InputError(f"{results.directory} has no index '{name}'. {suggest(name, names)}")

    found = {}
    for stream in results:
        starts = streams_with_records(results, stream, IndexStream)
        for name in starts[0].settings["indices"] if starts else []:
            if observed := _within(table, starts, name):
                found[stream, name] = observed
    if not found:
        raise no_column(table, names)
    return found


def _within(table: Table, starts: list[Any], name: str) -> Observed | None:
    first = starts[0]
    source_field = index_in_table(table, first, name)
    if source_field is None:
        return None
    series = source_field.series
    middles = series.bounds.mean(1)
    rows = np.flatnonzero((middles >= first.start) & (middles <= max(start.end for start in starts)))
    if not len(rows):
        raise InputError(f"{table.origin} has no value of {name} within the dates of the run.")
    scale, _ = conversion(source_field.field.units, StoredStream.attributes(first, name)["units"], name)
    values = np.array([scale * float(series.load(row)) for row in rows.tolist()])
    gaps = 1 + np.flatnonzero(series.bounds[rows[1:], 0] > series.bounds[rows[:-1], 1])
    return Observed(
        np.insert(middles[rows], gaps, np.nan), np.insert(values, gaps, np.nan), f"in {table.origin}, {series.notes[0]}"
    )
