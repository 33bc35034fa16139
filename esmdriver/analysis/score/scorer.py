"""Scores one start, record by record. Each worker builds a `Scorer` once."""

import json
import math
import threading
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from esmdriver.analysis import arguments
from esmdriver.analysis.score import structure
from esmdriver.analysis.score.measures import AXES, MEASURES
from esmdriver.analysis.score.terms import Scored, score_level
from esmdriver.analysis.score.truth import Reference, Truth
from esmdriver.analysis.stored import Stored
from esmdriver.clock import DAY, Duration
from esmdriver.component import Setup
from esmdriver.coupler.reader import Reader
from esmdriver.errors import InputError, suggest
from esmdriver.fields import FIELDS, field_of
from esmdriver.namelist.regions import Region, named_region
from esmdriver.namelist.schema import ComputeSettings
from esmdriver.namelist.values import AnySource, Named, Settings, Several
from esmdriver.rundir.results import Run
from esmdriver.sources import regions
from esmkernels.threads import parallel

CACHE_BYTES = 1 << 30  # Of the truth, in each worker.
BALANCED = ("ssh", "uo", "vo")


class Request(Settings):
    truth: AnySource
    climatology: tuple[int, int] | None = None
    regions: Named[Region] = {}
    variables: Several[str] | None = None
    measures: Several[Literal[*MEASURES]] = list(MEASURES)  # type: ignore[valid-type]
    compute: ComputeSettings = ComputeSettings()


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
            Setup(
                calendar,
                min([first.start, *reach]),
                max([plan["last"], *reach]),
                first_need=first.start,
                observed_only=True,
            ),
        )
        reader.require_known({*FIELDS, *held})
        self.arrays = {name: array for name in request.variables or held if (array := first.centre(name))}
        self.units = {name: first.about(array)["units"] for name, array in self.arrays.items()}
        source_fields = {
            name: source_field
            for name, units in self.units.items()
            if (source_field := reader.source_field(field_of(name, units)))
        }
        if not source_fields or (request.variables and len(source_fields) < len(request.variables)):
            lacking = [name for name in request.variables or held if name not in source_fields]
            raise InputError(
                f"The truth has no {' or '.join(lacking)}, or the stream has neither members nor a mean of it."
            )
        reader.require_used("The truth")
        self.depths = {name: first.depth(self.arrays[name]) for name in source_fields}
        self.labels = [(name, level) for name, depth in self.depths.items() for level in depth or [math.nan]]
        self.truths = {}
        for name, source_field in source_fields.items():
            ends = source_field.series.bounds[:, 1]
            window = source_field.series.bounds[
                min(int(np.searchsorted(ends, first.start, "right")), len(ends) - 1)
            ].tolist()
            budget = CACHE_BYTES * len(self.depths[name] or [0]) // len(self.labels)
            self.truths[name] = Truth(
                source_field, first.grid, self.depths[name], self.units[name], window, years, budget
            )

        def weights(region: Region) -> Tensor:
            return torch.tensor(regions.area_within(region, first.grid) * first.sea, dtype=torch.float32)

        self._areas = torch.stack([weights(region) for region in request.regions.values() or [Region()]])
        if empty := [name for name, area in zip(request.regions, self._areas) if not area.any()]:
            hint = regions.nearest_sea_hint(request.regions[empty[0]], first.grid, first.sea)
            raise InputError(f"The region {empty[0]} holds no sea of the stream '{first.name}'.{hint}")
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

        records = stream.maps(arrays, range(len(stream.bounds)))
        for lead, (window, maps) in enumerate(zip(stream.bounds.tolist(), records)):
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
            if self._image and "geostrophy_error" in self.request.measures and set(BALANCED) <= set(surface):
                put("geostrophy_error", 0, lead, self._geostrophy([surface[name].anomalies() for name in BALANCED]))
        if "deviation" in found:
            change = np.diff(found.pop("anomaly_error"), axis=1, prepend=np.float32("nan"))
            with np.errstate(invalid="ignore", divide="ignore"):
                found["tendency_error"] = abs(change) / found.pop("deviation")
        return found

    def _levels(
        self, name: str, members: Tensor, spread: Tensor | None, size: int, reference: Reference
    ) -> list[Scored]:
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
def scorer_for(plan: str, _thread: int) -> Scorer:
    return Scorer(plan)


def score_start(plan: str, directory: str) -> dict[str, np.ndarray]:
    return scorer_for(plan, threading.get_ident()).start(Stored(Run(directory), json.loads(plan)["stream"]))
