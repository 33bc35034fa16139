"""`score`: the skill of runs or a campaign against a reference, beside persistence and climatology."""

import json
import logging
import math
import os
import threading
import uuid
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from esmdriver import cluster, regions
from esmdriver.analysis import arguments, structure
from esmdriver.analysis.measures import AXES, MEASURES, Pool
from esmdriver.analysis.results import Run, open_run
from esmdriver.analysis.stored import Stored, written
from esmdriver.analysis.terms import FORECASTS, Scored, score_level
from esmdriver.analysis.truth import Truth
from esmdriver.clock import DAY, Duration
from esmdriver.component import Setup
from esmdriver.coupler.reader import Reader
from esmdriver.errors import InputError, suggest
from esmdriver.fields import FIELDS, field_of
from esmdriver.namelist.regions import Region, named_region
from esmdriver.namelist.schema import ComputeSettings
from esmdriver.namelist.values import AnySource, Named, Settings, Several
from esmdriver.progress import progress
from esmdriver.sources.archive import releasing_files
from esmkernels.threads import parallel, single_threaded

CACHE_BYTES = 1 << 30  # Of the truth, in each worker.
WORTH_WORKERS = 1 << 31  # Bytes of forecasts, below which other processes would start too late to help.

log = logging.getLogger("esmdriver")

Path = str | os.PathLike[str]


class Request(Settings):
    truth: AnySource
    climatology: tuple[int, int] | None = None
    regions: Named[Region] = {}
    variables: Several[str] | None = None
    measures: Several[Literal[*MEASURES]] = list(MEASURES)  # type: ignore[valid-type]
    compute: ComputeSettings = ComputeSettings()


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
    streams = _streams([runs] if isinstance(runs, str | os.PathLike) else runs, stream)
    first, last = streams[0], max(int(own.bounds[-1, 1]) for own in streams)
    longest = max(streams, key=lambda own: len(own.bounds))
    plan = {"request": request.resolved(), "run": str(first.run.directory), "stream": first.name, "last": last}
    plan |= {"leads": len(longest.bounds)}
    text, pool = json.dumps(plan | {"id": uuid.uuid4().hex}), Pool()
    with single_threaded(), torch.no_grad(), releasing_files():
        scorer = Scorer(text)
        size = (
            4 * first.attrs["members"] * first.grid.cells * len(scorer.labels) * sum(len(own.bounds) for own in streams)
        )
        if request.compute.scheduler or (request.compute.processes or 1 + (size > WORTH_WORKERS)) > 1:
            each = cluster.spread(_score_start, [(text, str(own.run.directory)) for own in streams], request.compute)
        else:
            each = map(scorer.start, streams)
        with progress(0, len(streams), lambda done, _: f"start {done} of {len(streams)}") as bar:
            for done, terms in enumerate(each, 1):
                pool.add(terms)
                bar(done)
    _scorer.cache_clear()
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
    return sorted(streams, key=lambda own: own.start)


class Scorer:
    """What all starts share: the truth of each variable, and the regions' weights."""

    def __init__(self, text: str) -> None:
        plan = json.loads(text)
        self.request = request = arguments.validated(Request, plan["request"])
        first, self._leads = Stored(Run(plan["run"]), plan["stream"]), plan["leads"]
        calendar, held = first.run.calendar, first.settings["variables"]
        if unknown := [name for name in request.variables or [] if name not in held]:
            raise InputError(f"The stream '{first.name}' has no variable '{unknown[0]}'. {suggest(unknown[0], held)}")
        years = request.climatology
        if years and not 0 < years[0] <= years[1] < 9999:
            raise InputError("--climatology takes the first and the last year, in that order.")
        reach = [calendar.time(year, 1, 1) for year in (years[0], years[1] + 1)] if years else []
        reader = Reader(
            request.truth,
            Setup(calendar, min([first.start, *reach]), max([plan["last"], *reach]), first_need=first.start),
        )
        reader.require_known({*FIELDS, *held})
        self.arrays = {name: array for name in request.variables or held if (array := first.centre(name))}
        self.units = {name: first.about(array)["units"] for name, array in self.arrays.items()}
        feeds = {name: feed for name, units in self.units.items() if (feed := reader.feed(field_of(name, units)))}
        if not feeds or (request.variables and len(feeds) < len(request.variables)):
            lacking = [name for name in request.variables or held if name not in feeds]
            raise InputError(
                f"The truth has no {' or '.join(lacking)}, or the stream has neither members nor a mean of it."
            )
        self.depths = {name: first.depth(self.arrays[name]) for name in feeds}
        self.labels = [(name, level) for name, depth in self.depths.items() for level in depth or [math.nan]]
        self.truths = {}
        for name, feed in feeds.items():
            ends = feed.series.bounds[:, 1]
            window = feed.series.bounds[min(int(np.searchsorted(ends, first.start, "right")), len(ends) - 1)].tolist()
            budget = CACHE_BYTES * len(self.depths[name] or [0]) // len(self.labels)
            self.truths[name] = Truth(feed, first.grid, self.depths[name], self.units[name], window, years, budget)

        def weights(region: Region) -> Tensor:
            return torch.tensor(regions.area_within(region, first.grid) * first.sea, dtype=torch.float32)

        self._areas = torch.stack([weights(region) for region in request.regions.values() or [Region()]])
        if empty := [name for name, area in zip(request.regions, self._areas) if not area.any()]:
            raise InputError(f"The region {empty[0]} holds no sea of the stream '{first.name}'.")
        self._nino = weights(named_region("nino34")) if "nino34" in request.measures else None
        self._image = structure.image_of(first.grid)

    def start(self, stream: Stored) -> dict[str, np.ndarray]:
        """Each term, along the axes in `AXES`. A record that is not scored is NaN."""
        every, calendar = Duration.parse(stream.settings["every"]), stream.run.calendar
        before = calendar.add(stream.start, every, -(stream.settings["time"] == "mean")), stream.start
        run = before[0], int(stream.bounds[-1, 1])
        initial = {name: truth.initial(stream.start, before) for name, truth in self.truths.items()}
        spreads = {name: f"{name}_std" for name in self.truths if not stream.has(name) and stream.has(f"{name}_std")}
        arrays, found = [*(self.arrays[name] for name in self.truths), *spreads.values()], {}

        def put(name: str, field: int, lead: int, values: Any) -> None:
            fields = [len(self.labels)] * ("field" in AXES.get(name, ["field"]))
            if name not in found:
                found[name] = np.full((*fields, self._leads, *np.shape(values)), np.nan, np.float32)
            found[name][(*[field] * len(fields), lead)] = np.asarray(values)

        for lead, (window, maps) in enumerate(
            zip(stream.bounds.tolist(), stream.maps(arrays, range(len(stream.bounds))))
        ):
            put("lead_days", 0, lead, (window[1] - stream.start) / DAY)
            field = 0
            surface: dict[str, Scored] = {}
            for name, truth in self.truths.items():
                members, spread = maps[self.arrays[name]], maps.get(spreads.get(name, ""))
                reference = truth.reference(initial[name], stream.start, run, tuple(window))
                levels = self._levels(name, members, spread, stream.attrs["members"], reference) if reference else []
                for level, scored in enumerate(levels):
                    surface.setdefault(name, scored)
                    for term, values in scored.terms.items():
                        put(term, field + level, lead, values)
                field += members.shape[1]
            if self._image and "geostrophy_error" in self.request.measures and {"ssh", "uo", "vo"} <= set(surface):
                put(
                    "geostrophy_error",
                    0,
                    lead,
                    self._geostrophy([surface[name].anomalies() for name in ("ssh", "uo", "vo")]),
                )
        if "deviation" in found:
            with np.errstate(invalid="ignore", divide="ignore"):
                found["tendency_error"] = abs(
                    np.diff(found.pop("anomaly_error"), axis=1, prepend=np.float32("nan"))
                ) / found.pop("deviation")
        return found

    def _levels(self, name: str, members: Tensor, spread: Tensor | None, size: int, reference: Any) -> list[Scored]:
        scored: dict[int, Scored] = {}
        shared = self._areas, self._nino if name == "sst" else None, self._image, self.request.measures

        def work(level: int) -> None:
            own = None if spread is None else spread[0, level]
            scored[level] = score_level(members[:, level], own, size, reference, level, *shared)

        parallel(work, members.shape[1])
        return [scored[level] for level in sorted(scored)]

    def _geostrophy(self, fields: list[Tensor]) -> Tensor:
        assert self._image
        there = torch.stack(fields).isfinite().any(2).all(0)
        correlations = torch.full((len(there), 2, len(self._areas)), torch.nan)
        if there.any():
            height, east, north = (field[there] for field in fields)
            correlations[there] = structure.geostrophy(self._image, height, east, north, self._areas)
        return (correlations[:-1] - correlations[-1]).abs().mean(1)


@lru_cache(2)
def _scorer(plan: str, _thread: int) -> Scorer:
    return Scorer(plan)


def _score_start(plan: str, directory: str) -> dict[str, np.ndarray]:
    return _scorer(plan, threading.get_ident()).start(Stored(Run(directory), json.loads(plan)["stream"]))


def _assemble(pool: Pool, scorer: Scorer, streams: list[Stored]) -> xr.Dataset:
    request, first, truth = scorer.request, streams[0], next(iter(scorer.truths.values()))
    if not pool.starts.any():
        problem = (
            truth.feed.lack(first.start, int(first.bounds[-1, 1])) or "it has no value after the initial state, at sea"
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
        "truth": truth.feed.series.origin,
        "climatology": "nothing, since the truth has no other years" if unknown else years,
        "stream": first.name,
        "runs": len(streams),
        "members": first.attrs["members"],
        "block": block,
    }
    return scores if request.regions or "region" not in scores.dims else scores.squeeze("region", drop=True)
