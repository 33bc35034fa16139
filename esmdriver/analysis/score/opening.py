"""Opens the truth of each variable or index that is scored, and any prepared climatology."""

import json

from esmdriver.analysis.score.baselines import Baselines
from esmdriver.analysis.score.indices import IndexStream, index_from_maps
from esmdriver.analysis.score.request import Request
from esmdriver.analysis.score.table_truth import indices_in_table
from esmdriver.analysis.score.truth import Truth
from esmdriver.analysis.stored import StoredStream
from esmdriver.clock import Duration
from esmdriver.component import Setup
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import FIELDS, field_of
from esmdriver.rundir import ownership


def open_truth(
    request: Request, first: StoredStream, units: dict[str, str], end: int, with_anomalies: bool
) -> dict[str, Baselines]:
    """Returns the truth and the baselines of each quantity in `units` that the truth has.

    `first` is the stream of the earliest start, and `end` the end of the latest record.
    """
    calendar = first.run.calendar
    start = first.start
    if years := request.climatology:
        start = min(start, calendar.time(years[0], 1, 1))
        end = max(end, calendar.time(years[1] + 1, 1, 1))
    # An index needs the whole sea, so the ice in a satellite's pole hole is filled in for it.
    setup = Setup(calendar, start, end, first_need=first.start, observed_only=not isinstance(first, IndexStream))
    observed = _observed(request, first, units, setup)
    prepared = _prepared(request, first, {name: units[name] for name in observed}, setup)

    def on_stream(name: str, source_field: SourceField) -> Truth:
        depth = first.depth(first.members_or_mean(name) or name)
        every = Duration.parse(first.settings["every"]).nominal
        return Truth(source_field, grid=first.grid, depth=depth, units=units[name], start=first.start, every=every)

    return {
        name: Baselines(
            on_stream(name, source_field),
            request.baseline_names,
            years=years,
            prepared=on_stream(name, prepared[name]) if prepared else None,
            with_anomalies=with_anomalies,
        )
        for name, source_field in observed.items()
    }


def _observed(request: Request, first: StoredStream, units: dict[str, str], setup: Setup) -> dict[str, SourceField]:
    if request.table:
        assert isinstance(first, IndexStream)
        found = indices_in_table(request.table, first, list(units))
        _require_asked(request, first, found)
        return found

    assert request.truth
    reader = Reader(request.truth, setup)
    reader.require_known({*FIELDS, *first.settings["variables"]})
    if isinstance(first, IndexStream):
        fields = {name: index_from_maps(reader, first, name) for name in units}
    else:
        fields = {name: reader.source_field(field_of(name, own)) for name, own in units.items()}
    found = {name: source_field for name, source_field in fields.items() if source_field}
    _require_asked(request, first, found)
    reader.require_used("The truth")
    return found


def _require_asked(request: Request, first: StoredStream, found: dict[str, SourceField]) -> None:
    lacking = [name for name in request.variables or first.quantities if name not in found]
    if not found or (request.variables and lacking):
        other_cause = "the stream has neither members nor a mean of it"
        if isinstance(first, IndexStream):
            other_cause = "it counts heatwaves, which only a run can compute"
        raise InputError(f"The truth has no {' or '.join(lacking)}, or {other_cause}.")


def _prepared(request: Request, first: StoredStream, units: dict[str, str], setup: Setup) -> dict[str, SourceField]:
    source = request.prepared_climatology
    if source is None:
        return {}
    if isinstance(first, IndexStream):
        raise InputError(
            "Indices take their climatology from the truth's own years, since the extent of a mean ice cover is not "
            "the mean extent. Give --climatology FIRST LAST in place of a prepared one."
        )
    for path in getattr(source, "path", ()):
        made_by = (ownership.attributes_of(path) or {}).get("esmdriver_namelist", "{}") if ".zarr" in path else "{}"
        if json.loads(made_by).get("prepare", {}).get("quantile"):
            raise InputError(f"{path} holds a quantile, and a score needs the climatology's mean.")

    reader = Reader(source, setup)
    found = {}
    for name, own in units.items():
        source_field = reader.source_field(field_of(name, own))
        if source_field is None:
            raise InputError(f"The prepared climatology has no {name}. Add it, or choose others with --variable.")
        found[name] = source_field
    return found
