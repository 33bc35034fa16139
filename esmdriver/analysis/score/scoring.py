"""`score`: the skill of runs or a campaign against a reference, beside persistence and climatology."""

import itertools
import logging
import math
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from esmdriver.analysis import arguments, twins
from esmdriver.analysis.score.measures import FORECASTS
from esmdriver.analysis.score.pool import Pool
from esmdriver.analysis.score.scorer import Plan, Request, Scorer, score_start, scorer_for
from esmdriver.analysis.stored import StoredStream, streams_with_records
from esmdriver.clock import DAY
from esmdriver.errors import InputError, suggest
from esmdriver.rundir.joining import along_axes
from esmdriver.rundir.results import Results, Sweep, open_run
from esmdriver.runtime.kernels import choice_for, giving_way
from esmdriver.runtime.tasks import run_tasks
from esmdriver.sources.archive import releasing_files
from esmdriver.utils.progress import progress
from esmkernels.threads import single_threaded

WORTH_WORKERS = 1 << 31  # Bytes of forecasts, below which other processes would start too late to help.

log = logging.getLogger("esmdriver")

AnyPath = str | os.PathLike[str]


def score(
    runs: AnyPath | Sequence[AnyPath],
    truth: AnyPath | Mapping[str, Any],
    stream: str | None = None,
    climatology: tuple[int, int] | None = None,
    regions: arguments.Regions = (),
    variables: Sequence[str] | None = None,
    measures: Sequence[str] | None = None,
    compute: str | Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Measures the skill of forecasts: how close they come to a data set that you take as the truth.

    It computes RMSE, CRPS and other measures for each lead, over all the starts. Three simple forecasts are scored too,
    on the same starts and cells, as baselines to beat: persistence, damped persistence and climatology. Nothing is
    written to disk: only the command `esmdriver score` saves the result, as `score.nc`.

    Args:
        runs: The directory of a run or a campaign, or a list of several that differ only in their starts and seeds.
            A sweep's points are scored apart, and give the result its axes.
        truth: A path, `"climatology"`, or any source as a namelist gives it, such as
            `{"path": "truth.zarr", "member": 0}`. It is regridded to the stream.
        stream: The name of the history stream to score. It must hold means or instants. By default, the first
            that has members.
        climatology: The first and the last of the truth's years to make the baselines and anomalies from. By default,
            all that the truth holds outside each run.
        regions: A list of regions to score separately, along an axis `region`. By default the scores are global.
            Each is a name such as `"nino34"`, the path of a mask file, or a text such as
            `"gulf={lat: [18, 30], lon: [-98, -81]}"`. A dictionary from labels to regions also works.
        variables: The variables to score. By default, all of the stream's that the truth has.
        measures: The measures to compute, such as `["rmse", "crps"]`. By default, all.
        compute: The section `compute` of a namelist, which says on how many processes or on which cluster to work.

    Returns:
        A dataset with a variable for each measure, along the axes `field`, `lead` and `forecast`. `lead` numbers the
        records after the start, and `forecast` is the model or a baseline. `starts` counts the starts that were scored,
        and `available_starts` those for which each forecast exists.

    Raises:
        InputError: If the runs are different experiments, or the truth does not cover them or is too coarse in time.
    """
    given = {
        "truth": arguments.source(truth),
        "climatology": climatology,
        "regions": arguments.regions(regions),
        "variables": variables or None,
        "measures": measures or None,
        "compute": compute,
    }
    request = arguments.validated(Request, given)
    if request.compute.device.startswith("cuda"):
        log.warning("Scores are computed on the CPU, whatever compute.device says.")
    opened = [open_run(path) for path in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    sweep = next((results for results in opened if isinstance(results, Sweep)), None)
    if sweep is None:
        return _score_starts(opened, stream, request)
    if len(opened) > 1:
        raise InputError(f"{sweep.directory} is a sweep, whose points are different experiments. Score it by itself.")
    sweep.require_every_start()
    parts = {name: _score_starts([point], stream, request) for name, point in sweep.points.items()}
    if not parts:
        raise InputError(f"No point of {sweep.directory} has begun.")
    comment = " ".join(dict.fromkeys(part.comment for part in parts.values()))
    return along_axes(parts, sweep.labels, "The score").assign_attrs(title=sweep.directory.name, comment=comment)


def _score_starts(opened: Sequence[Results], stream: str | None, request: Request) -> xr.Dataset:
    """Returns the scores of the runs or campaigns of one experiment, pooled by lead."""
    streams = _open_starts(opened, stream)
    plan = Plan(
        request=request.resolved(),
        first_run=str(streams[0].run.directory),
        stream=streams[0].name,
        end=max(start.end for start in streams),
        leads=max(len(start.bounds) for start in streams),
        id=uuid.uuid4().hex,
    )
    pool = Pool()
    with single_threaded(), torch.no_grad(), releasing_files(), giving_way(choice_for(request.compute.kernels)):
        scorer = Scorer(plan)
        _require_fine_enough(scorer, streams)
        each_start = _terms_of_starts(scorer, streams)
        with progress(0, len(streams), lambda done, _: f"start {done} of {len(streams)}") as bar:
            for done, terms in enumerate(each_start, 1):
                pool.add(terms)
                bar(done)
    scorer_for.cache_clear()
    _report_what_is_missing(pool, scorer, streams)
    return _labelled(pool.measures(request.measures, _block_length(streams)), scorer, streams)


def _open_starts(opened: Sequence[Results], name: str | None) -> list[StoredStream]:
    """Returns the stream of each start that has a record, in the order of time."""
    name = _stream_to_score(opened[0], name)
    streams = []
    for results in opened:
        if results is not opened[0]:
            _require_same_experiment(opened[0], results, name)
        if not results.finished:
            log.warning("%s has not finished. Only its complete records are scored.", results.directory)
        streams += streams_with_records(results, name)
    if not streams:
        raise InputError(f"The stream '{name}' has no complete record yet.")
    first = streams[0]
    for other in streams:
        if other.grid != first.grid or other.members != first.members:
            raise InputError(f"{first.run.directory} and {other.run.directory} differ in their grid or their members.")
    streams.sort(key=lambda stream: stream.start)
    for one, other in itertools.pairwise(streams):
        if one.start == other.start:
            raise InputError(
                f"{one.run.directory} and {other.run.directory} have the same start, which would count twice. "
                "Score each by itself."
            )
    return streams


def _stream_to_score(results: Results, name: str | None) -> str:
    history = results.namelist["history"]
    fit = [key for key, stream in history.items() if stream["variables"] and stream["time"] in ("mean", "instant")]
    if name:
        results.settings(name)  # It refuses a name that the run does not have.
    elif fit:
        name = next((key for key in fit if history[key]["members"]), fit[0])
    if not name or name not in fit:
        raise InputError(f"Scores need a stream of 'variables' as means or instants. {suggest(name or '', fit)}")
    return name


def _require_same_experiment(first: Results, other: Results, stream: str) -> None:
    anywhere = {"path": None}
    if other.settings(stream) | anywhere != first.settings(stream) | anywhere or other.calendar != first.calendar:
        raise InputError(f"The stream '{stream}' differs between {first.directory} and {other.directory}.")
    changes = list(twins.changes(first, other))
    may_differ = ("run.start", "ensemble.seed", "ensemble.members", *twins.HARMLESS)
    if unlike := [line for line in changes if not line.startswith(may_differ)]:
        raise InputError(
            f"{first.directory} and {other.directory} are different experiments, so they are not pooled. "
            f"They differ in {unlike[0]}. Score each by itself."
        )
    for line in changes:
        if line.startswith("perhaps"):
            log.warning("%s and %s differ in %s.", first.directory, other.directory, line)


def _require_fine_enough(scorer: Scorer, streams: Sequence[StoredStream]) -> None:
    """Refuses a truth that covers some records, but is too coarse in time to say what any of them was."""
    for name, truth in scorer.truths.items():
        records = ((t0, t1) for stream in streams for t0, t1 in stream.bounds.tolist())
        covered = (record for record in records if not truth.source_field.lack(*record))
        first = next(covered, None)
        if first is None or truth.resolves(first) or any(map(truth.resolves, covered)):
            continue
        begins, ends = truth.source_field.series.bounds[0]
        kind = "mean" if begins < ends else "instant"
        every = "1mo" if truth.spacing(first) // DAY in range(28, 32) else f"{truth.spacing(first) / DAY:g}d"
        settings = streams[0].settings
        raise InputError(
            f"{truth.source_field.origin} holds {name} as {kind}s every {every}, which do not say what the "
            f"{settings['time']}s every {settings['every']} of the stream '{streams[0].name}' were, so even a perfect "
            f"forecast would get errors. Score a stream with 'every: {every}' and 'time: {kind}' whose records match "
            "the truth's, use a finer truth, or choose other variables with --variable."
        )


def _terms_of_starts(scorer: Scorer, streams: Sequence[StoredStream]) -> Iterable[dict[str, np.ndarray]]:
    """Returns the terms of each start in turn, from workers if they are asked for or worth starting."""
    compute = scorer.request.compute
    records = sum(len(stream.bounds) for stream in streams)
    size = 4 * streams[0].members * streams[0].grid.cells * len(scorer.labels) * records
    needs_workers = compute.processes > 1 if compute.processes else size > WORTH_WORKERS
    if not compute.scheduler and not needs_workers:
        return map(scorer.terms_of, streams)
    plan = scorer.plan.to_json()
    return run_tasks(score_start, [(plan, str(stream.run.directory)) for stream in streams], compute)


def _report_what_is_missing(pool: Pool, scorer: Scorer, streams: Sequence[StoredStream]) -> None:
    """Warns of records and baselines that are left out, and refuses a score that has nothing."""
    truth = next(iter(scorer.truths.values()))
    if pool.is_empty:
        problem = truth.source_field.lack(streams[0].start, streams[0].end)
        problem = problem or "it has no value after the initial state, at sea"
        raise InputError(f"The truth must cover the run, and {problem}.")

    available = pool.available_starts
    of_model = available[..., FORECASTS.index("model")]
    missed = sum(len(stream.bounds) for stream in streams) - of_model.sum(1).min()
    if missed > 0:
        log.warning(
            "%d records are not scored: the truth lacks them or is too coarse in time for them, "
            "or its value there overlaps the initial state.",
            missed,
        )
    for name, counts in zip(FORECASTS, np.moveaxis(available, -1, 0)):
        lacking = np.where(counts > 0, of_model - counts, 0).max()
        if lacking:
            log.warning(
                "The truth gives no %s for up to %d of the %d starts. Those are left out for every forecast, or if "
                "they are more than half, the baseline is. See 'starts' and 'available_starts'.",
                name.replace("_", " "),
                lacking,
                len(streams),
            )
    if scorer.request.climatology and not available[..., FORECASTS.index("climatology")].any():
        raise InputError(
            f"The truth has nothing on the run's dates in other years of {truth.years[0]} to {truth.years[1]}."
        )


def _block_length(streams: Sequence[StoredStream]) -> int:
    """Returns the starts in a block of the bootstrap. Starts whose runs overlap share their errors."""
    starts = np.array([stream.start for stream in streams])
    overlapping = np.searchsorted(starts, [stream.end for stream in streams]) - np.arange(len(starts))
    wanted = max(int(np.median(overlapping)), math.ceil(len(starts) ** (1 / 3)))
    return max(1, min(wanted, len(starts) // 4))


def _labelled(scores: xr.Dataset, scorer: Scorer, streams: Sequence[StoredStream]) -> xr.Dataset:
    """Returns the scores with their coordinates and attributes."""
    request = scorer.request
    names, depths = zip(*scorer.labels)
    coords = {
        "field": [name if math.isnan(depth) else f"{name}@{depth:g}" for name, depth in scorer.labels],
        "lead": np.arange(1, scores.sizes["lead"] + 1),
        "forecast": list(FORECASTS),
        "region": list(request.regions) or ["global"],
        "rank": np.arange(scores.sizes.get("rank", 0)),
        "wavenumber": np.arange(scores.sizes.get("wavenumber", 0)),
        "of": ["members", "mean", "truth"],
        "bound": ["low", "high"],
    }
    scores = scores.assign_coords({axis: values for axis, values in coords.items() if axis in scores.dims})
    scores = scores.assign_coords(
        quantity=("field", list(names)),
        depth=("field", list(depths), {"units": "m"}),
        field_units=("field", [scorer.units[name] for name in names]),
    )
    scores.lead_days.attrs["long_name"] = "days from the start to the record's end"

    truth = next(iter(scorer.truths.values()))
    climatology = f"the truth's years {truth.years[0]} to {truth.years[1]}"
    if not scores.available_starts.sel(forecast="climatology").any():
        climatology = "nothing, since the truth has no other years"
    elif not request.climatology:
        climatology += ", outside each run"
    scores.attrs = {
        "esmdriver_kind": "score",
        "title": ", ".join(dict.fromkeys(map(_experiment_name, streams))),
        "comment": streams[0].attrs["comment"],
        "truth": truth.source_field.origin,
        "climatology": climatology,
        "stream": streams[0].name,
        "runs": len(streams),
        "members": streams[0].members,
        "block": _block_length(streams),
    }
    if "region" in scores.dims and not request.regions:
        return scores.squeeze("region", drop=True)
    return scores


def _experiment_name(stream: StoredStream) -> str:
    """Returns the name of a start's campaign, or of a run by itself."""
    directory = stream.run.directory
    return directory.parent.parent.name if directory.parent.name == "starts" else directory.name
