"""`compare`: what differs between twin runs, as maps and series with confidence intervals."""

import os
import re

import numpy as np
import xarray as xr

from esmdriver.analysis import arguments, twins
from esmdriver.analysis.compare import paired
from esmdriver.analysis.compare.contrast import Contrast, Request
from esmdriver.errors import InputError, suggest
from esmkernels.threads import single_threaded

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
    """The second run minus the first, with a group for each stream. More pairs, with other seeds, are replicates.

    Maps and `event`, such as `'nino34 > 301'`, are of the mean from `begin` to `until`. By default that is from the
    first edit that the two do not share, to their end.
    """
    pairs = twins.pairs(runs)
    first, second = pairs[0]
    given = {"from": begin, "until": until, "regions": arguments.regions(regions), "level": level}
    request, parse = arguments.validated(Request, given, first.calendar.name), first.calendar.parse
    period = parse(request.begin or twins.parting(first, second)), parse(request.until) if request.until else 1 << 60
    coupled = any(leg.get("coupled") for run in pairs[0] for leg in run.provenance["legs"])
    streams = [Contrast(pairs, name, period, request, coupled) for name in twins.shared(first, second)]
    if not (streams := [stream for stream in streams if stream.inside.any()]):
        raise InputError(
            f"The runs share no complete record from {first.calendar.text(period[0])}{f' to {until}' * bool(until)}."
        )
    with single_threaded():
        groups = {stream.name: stream.dataset() for stream in streams}
    if idle := [label for label in request.regions if not any(label in stream.reached for stream in streams)]:
        hint = next((stream.sea_hints[idle[0]] for stream in streams if stream.sea_hints), "")
        raise InputError(f"The region {idle[0]} holds no sea of any stream's maps.{hint}")
    notes = [COVERS]
    if len({(run.namelist["ensemble"]["seed"], run.namelist["run"]["start"]) for run in pairs[0]}) > 1:
        notes.append(
            "The runs differ in their seed or start, so they do not share their noise, and pairing gains nothing."
        )
    if coupled:
        notes.append("This model's members are coupled, and so are not independent samples. The samples are seeds.")
    if any(stream.has_copies for stream in streams):
        notes.append(
            "Members that are identical count as one sample, and one sample gives no interval. "
            "Members differ through a model's noise, or through 'ensemble.perturb'."
        )
    if any(stream.has_one_sample for stream in streams):
        cure = (
            "several pairs of runs with other seeds"
            if coupled
            else "'members: true' and several members, or several pairs of runs"
        )
        notes.append(f"Where there is one sample, there is no interval. One needs {cure}.")
    attrs = {
        "esmdriver_kind": "comparison",
        "title": f"{second.directory.name} minus {first.directory.name}",
        "first": first.directory.name,
        "second": second.directory.name,
        "pairs": len(pairs),
        "level": request.level,
        "comment": "\n".join(dict.fromkeys(words for run in pairs[0] for words in run.provenance["about"].values())),
        "notes": "\n".join(notes),
        "changes": "\n".join(twins.changes(first, second)),
    }
    root = _event(event, streams, request.level, coupled) if event else xr.Dataset()
    return xr.DataTree.from_dict({"/": root.assign_attrs(attrs), **groups})


def _event(event: str, streams: list[Contrast], level: float, coupled: bool) -> xr.Dataset:
    match = re.fullmatch(r"\s*([\w.-]+)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*", event)
    if not match:
        raise InputError(f"'{event}' is not an event such as 'nino34 > 301' or 'ice_extent_south < 1.7e13'.")
    name, threshold = match[1], float(match[3])
    if not (stream := next((stream for stream in streams if name in stream.means), None)):
        known = [key for stream in streams for key in stream.means]
        raise InputError(f"The event needs '{name}' for each member, and no stream has that. {suggest(name, known)}")
    values, about = np.array(stream.means[name]), stream.about[name]
    if about["units"] == "K" and values.min() > 200 > threshold:
        raise InputError(f"{name} is in K and is not an anomaly. Give the event's threshold in K.")
    test = {">": np.greater, ">=": np.greater_equal, "<": np.less, "<=": np.less_equal}[match[2]]
    first, second = (test(side, threshold) for side in (values[::2], values[1::2]))
    if coupled:
        ratio = paired.ratio_of_seeds(first.mean(1), second.mean(1), level)
    else:
        first, second = (test(side, threshold) for side in stream.samples(stream.means[name]))
        ratio = paired.ratio_of_members(first, second, level)
    described = {"event": f"{name} {match[2]} {threshold:g}", "threshold": threshold, "period": stream.period}
    return xr.Dataset(
        {
            "event_values": (("side", "sample"), [values[::2].ravel(), values[1::2].ravel()], about | described),
            "probability": ("side", [first.mean(), second.mean()]),
            **{f"probability_ratio{end}": value for end, value in zip(("", "_low", "_high"), ratio)},
        },
        {"side": ["first", "second"]},
    )
