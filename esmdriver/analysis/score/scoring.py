"""`score`: the skill of runs or campaigns against a reference, beside each other and beside simple forecasts."""

import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from esmdriver.analysis import arguments
from esmdriver.analysis.score import bootstrap, table
from esmdriver.analysis.score.dataset import labelled
from esmdriver.analysis.score.drift import require_other_years
from esmdriver.analysis.score.gathering import terms_of_starts
from esmdriver.analysis.score.indices import IndexStream
from esmdriver.analysis.score.lineup import Start, line_up
from esmdriver.analysis.score.pool import Pool
from esmdriver.analysis.score.request import MapChoice, Plan, Request
from esmdriver.analysis.score.scorer import Scorer, scorer_for
from esmdriver.analysis.score.summary import summarise
from esmdriver.analysis.stored import StoredStream
from esmdriver.clock import DAY
from esmdriver.errors import InputError, suggest
from esmdriver.rundir.joining import SPACE, along_axes
from esmdriver.rundir.results import Results, Sweep, open_run
from esmdriver.runtime.kernels import choice_for, giving_way
from esmdriver.sources.archive import releasing_files
from esmkernels.threads import single_threaded

MOST_MODELS = 60  # A set of forecasts is kept as the bits of one integer.

log = logging.getLogger("esmdriver")

AnyPath = str | os.PathLike[str]


def score(
    runs: AnyPath | Sequence[AnyPath],
    truth: AnyPath | Mapping[str, Any],
    stream: str | None = None,
    climatology: tuple[int, int] | AnyPath | Mapping[str, Any] | None = None,
    regions: arguments.Regions = (),
    variables: Sequence[str] | None = None,
    measures: Sequence[str] | None = None,
    compute: str | Mapping[str, Any] | None = None,
    *,
    baselines: Sequence[str] | None = None,
    map_leads: Sequence[str] = (),
    map_depths: Sequence[float] = (),
    remove_drift: bool = False,
) -> xr.Dataset:
    """Measures the skill of forecasts: how close they come to a data set that you take as the truth.

    It computes RMSE, CRPS and other measures for each lead, over all the starts. Three simple forecasts are scored too,
    on the same starts and cells, as baselines to beat: persistence, damped persistence and climatology. Nothing is
    written to disk: only the command `esmdriver score` saves the result, as `score.nc`.

    Args:
        runs: The directory of a run or a campaign, or a list of several. Different starts of one experiment are
            pooled, and all others are set side by side. A sweep's points are scored apart, along its axes.
        truth: A path, `"climatology"`, or any source as a namelist gives it, such as
            `{"path": "truth.zarr", "member": 0}`. It is regridded to the stream. For indices it may be a CSV file.
        stream: The name of the history stream to score. It must hold means or instants. By default, the first
            that has members.
        climatology: The first and the last of the truth's years to make the baselines and anomalies from, or the path
            of a prepared climatology. By default, all the years that the truth holds outside each run.
        regions: A list of regions to score separately, along an axis `region`. By default the scores are global.
            Each is a name such as `"nino34"`, the path of a mask file, or a text such as
            `"gulf={lat: [18, 30], lon: [-98, -81]}"`. A dictionary from labels to regions also works.
        variables: The variables, or else the indices, to score. By default, all of the stream's that the truth has.
        measures: The measures to compute, such as `["rmse", "crps"]`. By default, all.
        compute: The section `compute` of a namelist, which says on how many processes or on which cluster to work.
        baselines: Some of `"persistence"`, `"climatology"` and `"damped_persistence"`, or `[]`. By default, all.
        map_leads: The leads to make maps for, such as `["30d", "90d"]`. By default, the last.
        map_depths: The depths to make maps for, in metres. Each means the nearest level. By default, the top.
        remove_drift: Whether to subtract from each forecast the mean error at its lead, of the starts in the same
            month of other years.

    Returns:
        A dataset with a variable for each measure, along the axes `field`, `lead` and `forecast`. `lead` numbers the
        records after the start. `forecast` is a baseline, `"model"`, or with several models the name of each one's
        directory. `starts` counts the starts that were scored, and `available_starts` those that each forecast has.

    Raises:
        InputError: If the runs cannot be compared, or the truth does not cover them or is too coarse in time.
    """
    given = {
        **_truth_argument(truth),
        **_climatology_argument(climatology),
        "baselines": None if baselines is None else baselines or "none",
        "regions": arguments.regions(regions),
        "variables": variables or None,
        "measures": measures or None,
        "map_leads": map_leads or None,
        "map_depths": map_depths or None,
        "remove_drift": remove_drift,
        "compute": compute,
    }
    request = arguments.validated(Request, given)
    if request.compute.device.startswith("cuda"):
        log.warning("Scores are computed on the CPU, whatever compute.device says.")
    opened = [open_run(path) for path in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not opened:
        raise InputError("score needs a run or a campaign.")
    sweep = next((results for results in opened if isinstance(results, Sweep)), None)
    if sweep is None:
        return _score_models(opened, stream, request)
    if len(opened) > 1:
        raise InputError(
            f"{sweep.directory} is a sweep. Score it by itself, or name the folders of some of its points."
        )
    return _score_sweep(sweep, stream, request)


def _truth_argument(truth: Any) -> dict[str, Any]:
    source = arguments.source(truth)
    return {"table" if table.is_table(source) else "truth": source}


def _climatology_argument(climatology: Any) -> dict[str, Any]:
    if not isinstance(climatology, str | os.PathLike | Mapping):
        return {"climatology": climatology}
    source = arguments.source(climatology, "--prepared-climatology")
    return {"prepared_climatology": {"type": "climatology", **source} if isinstance(source, Mapping) else source}


def _score_sweep(sweep: Sweep, stream: str | None, request: Request) -> xr.Dataset:
    sweep.require_every_start()
    parts = {name: _score_models([point], stream, request) for name, point in sweep.points.items()}
    if not parts:
        raise InputError(f"No point of {sweep.directory} has begun.")
    if (
        len(
            {
                tuple(part.coords[axis].values.tobytes() for axis in SPACE if axis in part.coords)
                for part in parts.values()
            }
        )
        > 1
    ):
        log.warning("The sweep's points are on different grids, so the score has no maps.")
        parts = {name: _without_maps(part) for name, part in parts.items()}
    comment = " ".join(dict.fromkeys(part.comment for part in parts.values()))
    return along_axes(parts, sweep.labels, "The score").assign_attrs(title=sweep.directory.name, comment=comment)


def _without_maps(scores: xr.Dataset) -> xr.Dataset:
    axes = [*SPACE, "map_field", "map_lead", "map_member"]
    return scores.drop_dims(axes, errors="ignore").drop_vars("crs", errors="ignore")


def _score_models(opened: Sequence[Results], stream: str | None, request: Request) -> xr.Dataset:
    """Returns the scores of the models among some runs and campaigns, by lead."""
    stream = _stream_to_score(opened[0], stream, request)
    of_indices = _scores_indices(opened[0].settings(stream), stream, request)
    lineup = line_up(opened, stream, IndexStream if of_indices else StoredStream)
    starts = lineup.starts
    models = len(lineup.names)
    if models > MOST_MODELS:
        raise InputError(f"These are {models} experiments, and a score sets at most {MOST_MODELS} side by side.")
    if request.remove_drift:
        require_other_years(starts)
    plan = Plan(
        request=request.resolved(),
        first_runs=starts[0].directories,
        stream=stream,
        of_indices=of_indices,
        end=max(start.end for start in starts),
        leads=max(len(start.bounds) for start in starts),
        id=uuid.uuid4().hex,
    )
    pool = Pool(len(starts), models, models + len(request.baseline_names))
    numbers = {start: number for number, start in enumerate(starts)}
    with single_threaded(), torch.no_grad(), releasing_files(), giving_way(choice_for(request.compute.kernels)):
        scorer = Scorer(plan, starts[0])
        _require_fine_enough(scorer, starts)
        maps = _choose_maps(scorer, starts)
        for start, terms in terms_of_starts(scorer, starts, maps):
            pool.add(numbers[start], terms)
    scorer_for.cache_clear()

    _report_what_is_missing(pool, scorer, starts)
    has_normal = bool(np.isfinite(pool.of_each_start("truth_anomaly")).any())
    baselines = next(iter(scorer.baselines.values()))
    if request.climatology and baselines.has_climatology and not has_normal:
        first, last = request.climatology
        raise InputError(f"The truth has nothing on the run's dates in other years of {first} to {last}.")
    has_weather = baselines.truth.series.dated  # Without it there are no anomalies to normalise by.
    measures = [name for name in scorer.measures if has_weather or name != "overall"]
    variables = summarise(pool, measures, bootstrap.block_length(starts), of_indices)
    return labelled(variables, scorer, lineup, maps, has_normal)


def _stream_to_score(results: Results, name: str | None, request: Request) -> str:
    """Returns the stream that is named, or else the likeliest: it has what is asked for, and maps of members."""
    history = results.namelist["history"]
    fit = [key for key, stream in history.items() if stream["time"] in ("mean", "instant")]

    def drawbacks(key: str) -> tuple[bool, ...]:
        stream = history[key]
        held = stream["indices"] if request.table else stream["variables"] + stream["indices"]
        lacks_some = not held or not set(request.variables or ()) <= set(held)
        return lacks_some, not stream["variables"], not stream["members"]

    if name:
        results.settings(name)  # It refuses a name that the run does not have.
    elif fit:
        name = min(fit, key=drawbacks)
    if not name or name not in fit:
        raise InputError(f"Scores need a stream of means or instants. {suggest(name or '', fit)}")
    return name


def _scores_indices(settings: Mapping[str, Any], stream: str, request: Request) -> bool:
    """Returns whether a stream's indices are scored, or else its maps."""
    asked = set(request.variables or ())
    indices = asked & set(settings["indices"])
    maps = asked & set(settings["variables"])
    if request.table and (maps or not settings["indices"]):
        raise InputError(f"A CSV file is a truth only for indices, and this would score the maps of '{stream}'.")
    if indices and maps:
        raise InputError(f"{min(indices)} is an index and {min(maps)} is a map. Score them separately.")
    return bool(indices or request.table or not settings["variables"])


def _require_fine_enough(scorer: Scorer, starts: Sequence[Start]) -> None:
    """Refuses a truth that covers some records, but is too coarse in time to say what any of them was."""
    for name, truth in scorer.truths.items():
        records = ((t0, t1) for start in starts for t0, t1 in start.bounds.tolist())
        covered = (record for record in records if not truth.source_field.lack(*record))
        first = next(covered, None)
        if first is None or truth.resolves(first) or any(map(truth.resolves, covered)):
            continue
        begins, ends = truth.source_field.series.bounds[0]
        kind = "mean" if begins < ends else "instant"
        every = "1mo" if truth.spacing(first) // DAY in range(28, 32) else f"{truth.spacing(first) / DAY:g}d"
        stream = starts[0].streams[0]
        settings = stream.settings
        raise InputError(
            f"{truth.source_field.origin} holds {name} as {kind}s every {every}, which do not say what the "
            f"{settings['time']}s every {settings['every']} of the stream '{stream.name}' were, so even a perfect "
            f"forecast would get errors. Score a stream with 'every: {every}' and 'time: {kind}' whose records match "
            "the truth's, use a finer truth, or choose other variables with --variable."
        )


def _choose_maps(scorer: Scorer, starts: Sequence[Start]) -> MapChoice:
    """Returns the leads that get maps, and the earliest start at which the truth has them all."""
    if "maps" not in scorer.measures:
        return MapChoice()
    truth = next(iter(scorer.truths.values()))
    asked = scorer.request.map_leads
    for start in starts:
        records = enumerate(start.bounds.tolist())
        scored = [lead for lead, (t0, t1) in records if truth.window_to_score((t0, t1), start.time)]
        times = [truth.calendar.add(start.time, lead) for lead in asked]
        leads = sorted(set(np.searchsorted(start.bounds[:, 1], times).tolist())) or scored[-1:]
        if leads and set(leads) <= set(scored):
            return MapChoice(leads, start.time)
    if asked:
        days = max(start.end - start.time for start in starts) / DAY
        raise InputError(
            f"No start can be scored at {' and '.join(map(str, asked))}, for its maps. The runs last {days:g} days, "
            "and the truth must cover the lead."
        )
    return MapChoice()


def _report_what_is_missing(pool: Pool, scorer: Scorer, starts: Sequence[Start]) -> None:
    """Warns of records and baselines that are left out, and refuses a score that has nothing."""
    truth = next(iter(scorer.truths.values()))
    if not pool.has("square_error"):
        problem = truth.source_field.lack(starts[0].time, starts[0].end)
        problem = problem or "it has no value after the initial state, at sea"
        in_two_years = " in two years, for its drift" if scorer.request.remove_drift else ""
        raise InputError(f"The truth must cover the run{in_two_years}, and {problem}.")

    asked = scorer.request.variables or starts[0].streams[0].quantities
    if unscored := [name for name in asked if name not in scorer.truths]:
        log.info("Not scored, since the truth or a model cannot supply it: %s.", ", ".join(unscored))
    available = pool.available_starts
    of_models = available[..., 0]
    missed = sum(len(start.bounds) for start in starts) - of_models.sum(1).min()
    if missed > 0:
        log.warning(
            "%d records are not scored: the truth lacks them or is too coarse in time for them, "
            "or its value there overlaps the initial state.",
            missed,
        )
    for name, counts in zip(scorer.request.baseline_names, np.moveaxis(available[..., pool.models :], -1, 0)):
        lacking = np.where(counts > 0, of_models - counts, 0).max()
        if lacking:
            log.warning(
                "The truth gives no %s for up to %d of the %d starts. Those are left out for every forecast, or if "
                "they are more than half, the baseline is. See 'starts' and 'available_starts'.",
                name.replace("_", " "),
                lacking,
                len(starts),
            )
