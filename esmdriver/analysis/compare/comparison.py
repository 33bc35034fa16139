"""`compare`: what differs between twin runs, as maps and series with confidence intervals."""

import os
from collections.abc import Mapping, Sequence

import xarray as xr

from esmdriver.analysis import arguments, twins
from esmdriver.analysis.compare.contrast import Contrast, Request
from esmdriver.analysis.compare.event import event_probabilities
from esmdriver.errors import InputError
from esmdriver.namelist.values import date_of
from esmdriver.rundir.joining import along_axes
from esmdriver.rundir.results import Results, Run, Sweep
from esmkernels.threads import single_threaded

FOREVER = 1 << 60
COVERS = (
    "The intervals cover the ocean's sampling noise, given this atmosphere and this model. "
    "They do not cover errors of the model or of the forcing, or another history of the weather."
)


def compare(
    *runs: str | os.PathLike[str],
    begin: str | None = None,
    until: str | None = None,
    regions: arguments.Regions = (),
    event: str | None = None,
    level: float = 0.95,
) -> xr.DataTree:
    """Measures the effect of a change: the second run minus the first, with confidence intervals.

    The runs are usually a control and its twin, which has the same seed and some `edits`. Each member is compared with
    the same member of the other run, so that their shared noise cancels. Nothing is written to disk: only the command
    `esmdriver compare` saves the result and draws its page.

    Args:
        *runs: The directories of two runs, of two campaigns, which are compared by lead, or of a control and a sweep,
            which gives the result the sweep's axes. Further pairs, with other seeds, add to the samples.
        begin: The date at which the period of the maps and means begins, or a time from the start such as `"+10d"`.
            By default, that of the first edit that the two runs do not share.
        until: The date at which it ends. By default, the end of the records that all runs have.
        regions: A list of regions over whose sea each variable is averaged, for its series and its mean. By default,
            all of the sea. Maps and indices do not depend on it.
            Each is a name such as `"nino34"`, the path of a mask file, or a text such as
            `"gulf={lat: [18, 30], lon: [-98, -81]}"`. A dictionary from labels to regions also works.
        event: A condition on each member's mean over the period, such as `"nino34 > 301"`. The result then says how
            much likelier it is in the second run.
        level: The confidence level of the intervals, from 0.5 to below 1. The default, 0.95, gives 95% intervals.

    Returns:
        A tree with a group for each stream. A group holds `NAME_map` for each variable, and `NAME_series` and
        `NAME_mean` for each variable and index. Their axis `statistic` has each run's value (`first`, `second`), the
        `difference`, the ends of its interval (`low`, `high`), `p`, `significant` and `pairing`. With an `event`, the
        root holds its `probability` in each run and the `probability_ratio`. The root's attribute `changes` lists all
        that differs between the runs, and `notes` says what the intervals cover.

    Raises:
        InputError: If the runs share no stream or no record, or reduce a stream in different ways.
    """
    pairs = twins.open_pairs(runs)
    first, second = pairs[0]
    given = {"from": begin, "until": until, "regions": arguments.regions(regions), "level": level}
    request = arguments.validated(Request, given, first.calendar.name)
    points = twins.pairs_of_points(pairs)
    starts = {name: twins.common_starts(own) for name, own in points.items()}
    by_lead = not isinstance(next(iter(points.values()))[0][0], Run)
    if by_lead and event:
        raise InputError("An event is of one period, so it cannot be compared by lead. Compare the runs of one start.")
    period = _period(request, list(starts.values()), by_lead)

    trees = {name: _compare_point(points[name][0], starts[name], period, request, event) for name in points}
    tree = _joined(trees, second) if isinstance(second, Sweep) else trees[""]
    tree.attrs |= {
        "esmdriver_kind": "comparison",
        "title": f"{second.directory.name} minus {first.directory.name}",
        "first": first.directory.name,
        "second": second.directory.name,
        "pairs": len(pairs),
        "level": request.level,
    }
    return tree


def _period(request: Request, points: Sequence[list[list[Run]]], by_lead: bool) -> tuple[int, int]:
    """Returns the begin and the end of the period, which is the same for all points. Leads go by the first start."""
    first_runs = [(sides[0][0], sides[1][0]) for sides in points]
    calendar = first_runs[0][0].calendar
    start = first_runs[0][1].namelist["run"]["start"]
    if by_lead and any(moment and not moment.startswith("+") for moment in (request.begin, request.until)):
        raise InputError("Campaigns are compared by lead, so --from and --until take times such as +10d.")
    parting = start if by_lead else min(twins.first_difference(*pair) for pair in first_runs)
    until = date_of(request.until, start, calendar)
    return calendar.parse(date_of(request.begin, start, calendar) or parting), calendar.parse(
        until
    ) if until else FOREVER


def _compare_point(
    pair: tuple[Results, Results], starts: list[list[Run]], period: tuple[int, int], request: Request, event: str | None
) -> xr.DataTree:
    """Compares two runs or two campaigns, and their replicates. `starts` are as from `twins.common_starts`."""
    first = starts[0][0]
    second = starts[1][0]
    by_lead = not isinstance(pair[0], Run)
    coupled = any(leg.get("coupled") for run in (first, second) for leg in run.provenance["legs"])
    streams = [
        Contrast(starts, name, period, request, coupled, by_lead) for name in twins.shared_streams(first, second)
    ]
    streams = [stream for stream in streams if stream.in_period.any()]
    if not streams:
        dates = " to ".join(first.calendar.text(time) for time in period if time < FOREVER)
        raise InputError(f"{first.directory} and {second.directory} share no complete record from {dates}.")
    with single_threaded():
        groups = {stream.name: stream.dataset() for stream in streams}
    for label in request.regions:
        if not any(label in stream.regions_with_sea for stream in streams):
            hint = next((stream.sea_hints[label] for stream in streams if stream.sea_hints), "")
            raise InputError(f"The region {label} covers no sea on the grid of any stream's maps.{hint}")

    notes = _notes(first, second, coupled, _count_samples(streams, groups))
    if by_lead:
        notes.append(f"A sample is one member's mean over the {len(starts[0])} starts, so it is of these starts alone.")
    attrs = {
        "comment": "\n".join(dict.fromkeys(words for run in pair for words in run.provenance["about"].values())),
        "notes": "\n".join(notes),
        "changes": "\n".join(twins.changes(*pair)),
    }
    root = event_probabilities(event, streams, request.level, coupled) if event else xr.Dataset()
    return xr.DataTree.from_dict({"/": root.assign_attrs(attrs), **groups})


def _joined(trees: Mapping[str, xr.DataTree], sweep: Sweep) -> xr.DataTree:
    """Returns the comparisons of a sweep's points as one, along its axes."""
    groups = {}
    for stream in dict.fromkeys(stream for tree in trees.values() for stream in tree.children):
        parts = {
            name: tree.children[stream].to_dataset(inherit=False)
            for name, tree in trees.items()
            if stream in tree.children
        }
        groups[stream] = along_axes(parts, sweep.labels, f"The stream '{stream}'")
    root = along_axes({name: tree.to_dataset() for name, tree in trees.items()}, sweep.labels, "The event")
    for key in ("comment", "notes"):
        root.attrs[key] = "\n".join(
            dict.fromkeys(line for tree in trees.values() for line in tree.attrs[key].splitlines())
        )
    root.attrs["changes"] = "\n".join(
        f"{name}: {line}" for name, tree in trees.items() for line in tree.attrs["changes"].splitlines()
    )
    return xr.DataTree.from_dict({"/": root, **groups})


def _count_samples(streams: Sequence[Contrast], groups: Mapping[str, xr.Dataset]) -> dict[int, int]:
    """Sets the attribute `samples` of every result and group. Returns how many are distinct, by how many were given.

    Samples are copies only if no result tells them apart. One result alone can be the same in all of them, as ice is in
    the tropics.
    """
    distinct: dict[int, int] = {}
    for stream in streams:
        for result, given in stream.given_samples.items():
            distinct[given] = max(distinct.get(given, 0), groups[stream.name][result].attrs["samples"])
    for stream in streams:
        group = groups[stream.name]
        for result, given in stream.given_samples.items():
            group[result].attrs["samples"] = distinct[given]
        group.attrs["samples"] = min((distinct[given] for given in stream.given_samples.values()), default=0)
    return distinct


def _notes(first: Run, second: Run, coupled: bool, distinct: Mapping[int, int]) -> list[str]:
    """Returns what a reader must know before believing the intervals."""
    notes = [COVERS]
    if len({(run.namelist["ensemble"]["seed"], run.namelist["run"]["start"]) for run in (first, second)}) > 1:
        notes.append(
            "The runs differ in their seed or start, so they do not share their noise, and pairing gains nothing."
        )
    if coupled:
        models = " and ".join(second.namelist["components"][name]["type"] for name in second.provenance["numerics"])
        notes.append(f"With {models}, members are coupled, and so are not independent samples. The samples are seeds.")
    if any(count < given for given, count in distinct.items()):
        notes.append(
            "Members that are identical count as one sample, and one sample gives no interval. "
            "Members differ through a model's noise, or through 'ensemble.perturb'."
        )
    if 1 in distinct:
        cure = "'members: true' and several members, or several pairs of runs"
        if coupled:
            cure = "several pairs of runs with other seeds"
        notes.append(f"Where there is one sample, there is no interval. One needs {cure}.")
    return notes
