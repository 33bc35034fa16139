"""`score`: the skill of runs or a campaign against a reference, beside persistence and climatology."""

import itertools
import json
import logging
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from esmdriver.analysis import arguments, twins
from esmdriver.analysis.score.measures import Pool
from esmdriver.analysis.score.scorer import Request, Scorer, score_start, scorer_for
from esmdriver.analysis.score.terms import FORECASTS
from esmdriver.analysis.stored import Stored, written
from esmdriver.errors import InputError, suggest
from esmdriver.rundir.results import open_run
from esmdriver.runtime.kernels import choice_for, giving_way
from esmdriver.runtime.tasks import run_tasks
from esmdriver.sources.archive import releasing_files
from esmdriver.utils.progress import progress
from esmkernels.threads import single_threaded

WORTH_WORKERS = 1 << 31  # Bytes of forecasts, below which other processes would start too late to help.

log = logging.getLogger("esmdriver")

Path = str | os.PathLike[str]


def score(
    runs: Path | Sequence[Path],
    truth: Path | Mapping[str, Any],
    stream: str | None = None,
    climatology: tuple[int, int] | None = None,
    regions: arguments.Regions = (),
    variables: Sequence[str] | None = None,
    measures: Sequence[str] | None = None,
    compute: str | Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Pools the starts of runs and campaigns by lead. `truth` is a path, or a source as in a namelist.

    `climatology` gives the first and last of the truth's years to make one from. By default it is made from all that
    the truth holds outside each run. `compute` is as in a namelist.
    """
    given = {"truth": arguments.source(truth), "climatology": climatology, "regions": arguments.regions(regions)}
    given |= {"variables": variables or None, "measures": measures or None, "compute": compute}
    request = arguments.validated(Request, given)
    if request.compute.device.startswith("cuda"):
        log.warning("Scores are computed on the CPU, whatever compute.device says.")
    streams = _streams([runs] if isinstance(runs, str | os.PathLike) else runs, stream)
    first, last = streams[0], max(int(own.bounds[-1, 1]) for own in streams)
    longest = max(streams, key=lambda own: len(own.bounds))
    plan = {"request": request.resolved(), "run": str(first.run.directory), "stream": first.name, "last": last}
    plan |= {"leads": len(longest.bounds)}
    text, pool = json.dumps(plan | {"id": uuid.uuid4().hex}), Pool()
    with single_threaded(), torch.no_grad(), releasing_files(), giving_way(choice_for(request.compute.kernels)):
        scorer = Scorer(text)
        records = sum(len(own.bounds) for own in streams)
        size = 4 * first.attrs["members"] * first.grid.cells * len(scorer.labels) * records
        if request.compute.scheduler or (request.compute.processes or 1 + (size > WORTH_WORKERS)) > 1:
            each = run_tasks(score_start, [(text, str(own.run.directory)) for own in streams], request.compute)
        else:
            each = map(scorer.start, streams)
        with progress(0, len(streams), lambda done, _: f"start {done} of {len(streams)}") as bar:
            for done, terms in enumerate(each, 1):
                pool.add(terms)
                bar(done)
    scorer_for.cache_clear()
    return _assemble(pool, scorer, streams)


def _streams(paths: Sequence[Path], name: str | None) -> list[Stored]:
    """The stream of each start that has a record, in the order of time."""
    opened, streams = [open_run(path) for path in paths], []
    mapped = {key: settings for key, settings in opened[0].namelist["history"].items() if settings["variables"]}
    fit = [key for key, settings in mapped.items() if settings["time"] in ("mean", "instant")]
    name = name or next(iter(sorted(fit, key=lambda key: not mapped[key]["members"])), None)
    if name is None or (opened[0].settings(name) and name not in fit):
        raise InputError(f"Scores need a stream of 'variables' as means or instants. {suggest(name or '', fit)}")
    for results in opened:
        if (
            results.settings(name) | {"path": None} != mapped[name] | {"path": None}
            or results.calendar != opened[0].calendar
        ):
            raise InputError(f"The stream '{name}' differs between {opened[0].directory} and {results.directory}.")
        pooled = ("run.start", "ensemble.seed", "ensemble.members", *twins.HARMLESS)
        changes = list(twins.changes(opened[0], results)) if results is not opened[0] else []
        if unlike := [line for line in changes if not line.startswith(pooled)]:
            raise InputError(
                f"{opened[0].directory} and {results.directory} are different experiments, so they are not pooled. "
                f"They differ in {unlike[0]}. Score each by itself."
            )
        for line in changes:
            if line.startswith("perhaps"):
                log.warning("%s and %s differ in %s.", opened[0].directory, results.directory, line)
        if not results.finished:
            log.warning("%s has not finished. Only its complete records are scored.", results.directory)
        streams += written(results, name)
    if not streams:
        raise InputError(f"The stream '{name}' has no complete record yet.")
    if odd := [
        own for own in streams if (own.grid, own.attrs["members"]) != (streams[0].grid, streams[0].attrs["members"])
    ]:
        raise InputError(
            f"{streams[0].run.directory} and {odd[0].run.directory} differ in their grid or their members."
        )
    streams.sort(key=lambda own: own.start)
    for one, other in itertools.pairwise(streams):
        if one.start == other.start:
            raise InputError(
                f"{one.run.directory} and {other.run.directory} have the same start, which would count twice. "
                "Score each by itself."
            )
    return streams


def _assemble(pool: Pool, scorer: Scorer, streams: list[Stored]) -> xr.Dataset:
    request, first, truth = scorer.request, streams[0], next(iter(scorer.truths.values()))
    if not pool.starts.any():
        problem = (
            truth.source_field.lack(first.start, int(first.bounds[-1, 1]))
            or "it has no value after the initial state, at sea"
        )
        raise InputError(f"The truth must cover the run, and {problem}.")
    if (missed := sum(len(own.bounds) for own in streams) - pool.starts.sum(1).min()) > 0:
        log.warning(
            "%d records are not scored: the truth lacks them, or its value there overlaps the initial state.", missed
        )
    # Starts whose runs overlap share their errors, so a block spans at least one run.
    starts = np.array([own.start for own in streams])
    together = int(np.median(np.searchsorted(starts, [own.bounds[-1, 1] for own in streams]) - np.arange(len(starts))))
    block = max(1, min(max(together, math.ceil(len(starts) ** (1 / 3))), len(starts) // 4))
    scores = pool.measures(request.measures, block)
    unknown = np.isnan(pool.mean("square_error")[:, :, FORECASTS.index("climatology")]).all()
    if request.climatology and unknown:
        raise InputError(
            f"The truth has nothing on the run's dates in other years of {truth.years[0]} to {truth.years[1]}."
        )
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
    years = "the truth's years {} to {}".format(*truth.years) + ("" if request.climatology else ", outside each run")
    scores.attrs = {
        "esmdriver_kind": "score",
        "title": ", ".join(
            dict.fromkeys(
                own.run.directory.parts[-3 if own.run.directory.parent.name == "starts" else -1] for own in streams
            )
        ),
        "comment": first.attrs["comment"],
        "truth": truth.source_field.origin,
        "climatology": "nothing, since the truth has no other years" if unknown else years,
        "stream": first.name,
        "runs": len(streams),
        "members": first.attrs["members"],
        "block": block,
    }
    return scores if request.regions or "region" not in scores.dims else scores.squeeze("region", drop=True)
