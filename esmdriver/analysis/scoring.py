"""`score`: a run's skill against a reference, by lead, beside persistence and climatology.

Each record gives area means, which are pooled over runs. Roots and ratios are taken last.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from esmdriver import files
from esmdriver.analysis.results import Run
from esmdriver.clock import DAY, Duration, Schedule
from esmdriver.component import Setup
from esmdriver.coupler.delivery import Delivery
from esmdriver.coupler.reader import Reader
from esmdriver.errors import InputError
from esmdriver.fields import field_of
from esmdriver.namelist import text
from esmdriver.namelist.values import AnySource, Settings, validate
from esmdriver.sources.archive import Archive
from esmdriver.sources.settings import FileSettings
from esmkernels.statistics import statistics

FORECASTS = ("model", "persistence", "climatology")
MEANS = ("square_error", "error", "variance", "crps")


class _Truth(Settings):
    truth: AnySource


def score(
    runs: Sequence[str | os.PathLike[str]],
    truth: str | Mapping[str, Any],
    stream: str | None = None,
    climatology: tuple[int, int] | None = None,
) -> xr.Dataset:
    """`truth` is a path or a source as in a namelist. `climatology` gives the truth's years to make one from;
    by default they are all the years that it covers outside the run's."""
    if isinstance(truth, str) and truth.lstrip().startswith("{"):
        tree = text.parse(f"truth: {truth}", "--truth", Path.cwd(), lines=False)
    else:
        tree = text.from_mapping(
            {"truth": {"path": truth} if isinstance(truth, str) and truth != "climatology" else truth}, "--truth"
        )
    source = validate(_Truth, tree).truth
    opened = [Run(run) for run in runs]
    stream = stream or _stream_with_members(opened[0])
    for run in opened:
        run.location(stream)
        if run.namelist["history"][stream] | {"path": None} != opened[0].namelist["history"][stream] | {"path": None}:
            raise InputError(f"The stream '{stream}' differs between {opened[0].directory} and {run.directory}.")
    each = [_means(run, stream, source, climatology) for run in opened]
    pooled = xr.concat(each, "run", join="outer", data_vars="all", coords="minimal", compat="override").mean(
        "run", keep_attrs=True
    )
    scores = xr.Dataset(
        {"rmse": pooled.square_error**0.5, "bias": pooled.error, "crps": pooled.crps, "spread": pooled.variance**0.5}
    )
    scores["spread_skill"] = scores.spread / scores.rmse
    scores["lead_days"] = pooled.lead_days.assign_attrs(long_name="days from the start to the record's end")
    return scores.set_coords("lead_days").assign_attrs(each[0].attrs, runs=len(runs), stream=stream)


def _stream_with_members(run: Run) -> str:
    for name, stream in run.namelist["history"].items():
        if stream["members"] and stream["variables"]:
            return name
    raise InputError(f"{run.directory} has no stream of variables with 'members: true', which scores need.")


def _means(run: Run, stream: str, source: Any, years: tuple[int, int] | None) -> xr.Dataset:
    settings, calendar = run.namelist["history"][stream], run.calendar
    if not settings["members"] or settings["time"] not in ("mean", "instant"):
        raise InputError(f"The stream '{stream}' must hold means or instants, with 'members: true', to be scored.")
    start, stop = (calendar.parse(run.namelist["run"][key]) for key in ("start", "stop"))
    reach = [calendar.time(year, 1, 1) for year in (years[0], years[1] + 1)] if years else []
    reader = Reader(source, Setup(calendar, min([start, *reach]), max([stop, *reach])))
    archive = Archive(FileSettings(type="replay", path=[run.location(stream)]))
    before = Schedule(calendar, start, Duration.parse(settings["every"])).tick(-(settings["time"] == "mean"))
    results, leads, said = {}, [], ""
    for name in settings["variables"]:
        field = field_of(name, archive.headers[0].variables[name].text("units"))
        if (feed := reader.feed(field)) is None:
            continue
        if feed.series.members > 1:
            raise InputError(f"{feed.series.origin} has several members. Pick one: --truth '{{path: ..., member: 0}}'.")
        records = archive.records(field)
        assert records
        grid, depth, bounds = records.layouts[0].space.grid, records.layouts[0].depth, records.timeline.bounds.tolist()
        if problem := feed.lack(before, bounds[-1][1]):
            raise InputError(f"The truth must cover the run, and the record before it for persistence: {problem}.")
        delivery = Delivery(feed, grid, np.zeros(grid.cells, bool), depth, before, start)
        # Cells where the truth has no data of its own are not scored.
        area = run.open(stream, decode_times=False).wet_area.values.ravel() * (delivery.placement.wet_share > 0)
        offsets, said = _other_years(delivery, calendar.date(start).year, (start, bounds[-1][1]), years)
        persistence, rows = delivery.read(before, start, smooth=False), []
        for k, (t0, t1) in enumerate(bounds):
            past = [
                delivery.read(calendar.add(t0, Duration(12 * n)), calendar.add(t1, Duration(12 * n))) for n in offsets
            ]
            forecasts = records.load(k), persistence, torch.cat(past) if past else persistence * torch.nan
            mean = _area_mean(torch.tensor(area) * forecasts[0][0].isfinite())
            observed = delivery.read(t0, t1)[0]
            rows.append([[mean(values) for values in _pointwise(forecast, observed)] for forecast in forecasts])
        for level, label in enumerate([f"{name}@{z:g}" for z in depth] if depth else [name]):
            results[label] = np.array(rows)[..., level]
        leads = [(t1 - start) / DAY for _, t1 in bounds]
    if not results:
        raise InputError(f"The truth holds none of {', '.join(settings['variables'])}.")
    table, dims = np.stack(list(results.values())), ("field", "lead", "forecast")
    coords = {"field": list(results), "lead": np.arange(1, len(leads) + 1), "forecast": list(FORECASTS)}
    variables = {name: (dims, table[..., k]) for k, name in enumerate(MEANS)} | {"lead_days": ("lead", leads)}
    return xr.Dataset(variables, coords, {"climatology": said, "comment": archive.headers[0].attrs["comment"]})


def _other_years(
    truth: Delivery, year: int, period: tuple[int, int], years: tuple[int, int] | None
) -> tuple[list[int], str]:
    """The shifts, in years, that make the climatology's members. None of them overlaps the run."""
    calendar, stamps = truth.feed.calendar, truth.feed.series.bounds
    first, last = years or (calendar.date(stamps[0, 0]).year, calendar.date(stamps[-1, 1]).year)
    offsets = []
    for offset in range(first - year, last - year + 1):
        t0, t1 = (calendar.add(time, Duration(12), offset) for time in period)
        if (t1 <= period[0] or t0 >= period[1]) and t1 <= calendar.time(last + 1, 1, 1) and not truth.feed.lack(t0, t1):
            offsets.append(offset)
    if years and not offsets:
        raise InputError(f"The truth has no stretch like the run's, and apart from it, within {first} to {last}.")
    return offsets, f"{len(offsets)} years of the truth within {first} to {last}"


def _pointwise(members: Tensor, truth: Tensor) -> Iterator[Tensor]:
    """The terms of MEANS. The variance is widened by (M + 1) / M, so that a reliable ensemble's ratio is 1."""
    count = len(members)
    stats = statistics(members, ["mean", "std", "fair_crps" if count > 1 else "crps"], truth)
    mean, std, crps = stats.values()
    yield from ((mean - truth).square(), mean - truth, std.square() * (count + 1) / count, crps)


def _area_mean(area: Tensor) -> Callable[[Tensor], np.ndarray]:
    return lambda values: np.atleast_1d(((values * area).where(area > 0, 0).sum(-1) / area.sum(-1)).numpy())


def table(scores: xr.Dataset) -> tuple[list[str], list[list[str]]]:
    """Heads and rows for a few leads."""
    heads = [
        "field",
        "lead (d)",
        "RMSE",
        "persistence",
        "climatology",
        "CRPS",
        "persistence",
        "climatology",
        "spread/skill",
    ]
    rows = []
    for field in scores.field.values:
        for lead in np.unique(np.geomspace(1, scores.sizes["lead"], 7).round().astype(int)):
            at = scores.sel(field=field, lead=lead)
            numbers = *at.rmse.values, *at.crps.values, at.spread_skill.values[0]
            rows.append(
                [str(field), f"{float(at.lead_days):.4g}", *("-" if np.isnan(x) else f"{x:.3g}" for x in numbers)]
            )
    return heads, rows


def save(scores: xr.Dataset, path: Path) -> Path:
    try:
        with files.replacing(path) as aside:
            scores.to_netcdf(aside)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return path
