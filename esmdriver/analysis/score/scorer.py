"""Scores one start, record by record. Each worker builds a `Scorer` once."""

import json
import math
import threading
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from esmdriver.analysis import arguments
from esmdriver.analysis.score import structure
from esmdriver.analysis.score.measures import AXES, MEASURES
from esmdriver.analysis.score.terms import Scope, Scored, score_level
from esmdriver.analysis.score.truth import Reference, Truth
from esmdriver.analysis.stored import StoredStream
from esmdriver.clock import DAY, Duration
from esmdriver.component import Setup
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError, suggest
from esmdriver.fields import FIELDS, field_of
from esmdriver.grids.shapes import LatLon
from esmdriver.namelist.regions import Region, named_region
from esmdriver.namelist.schema import ComputeSettings
from esmdriver.namelist.values import AnySource, Named, Settings, Several
from esmdriver.rundir.results import Run
from esmdriver.sources import regions
from esmkernels.threads import parallel

CACHE_BYTES = 1 << 30  # Of the truth, in each worker.
GEOSTROPHIC_FIELDS = ("ssh", "uo", "vo")


class Request(Settings):
    """The arguments of `score`, validated as the keys of a namelist are."""

    truth: AnySource
    climatology: tuple[int, int] | None = None
    regions: Named[Region] = {}
    variables: Several[str] | None = None
    measures: Several[Literal[*MEASURES]] = list(MEASURES)  # type: ignore[valid-type]
    compute: ComputeSettings = ComputeSettings()


@dataclass(frozen=True)
class Plan:
    """All that a worker needs to build its `Scorer`."""

    request: dict[str, Any]  # A `Request`, resolved.
    first_run: str  # The directory of the earliest start.
    stream: str
    end: int  # Of the latest record of any start.
    leads: int
    id: str  # It keeps a lasting worker from reusing the readers of an earlier score.

    def to_json(self) -> str:
        """Returns the text that `score_start` takes."""
        return json.dumps(asdict(self))


class Scorer:
    """What all starts share: the truth of each variable, and the regions' weights."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.request = arguments.validated(Request, plan.request)
        first = StoredStream(Run(plan.first_run), plan.stream)
        self._arrays = _arrays_to_score(first, self.request.variables)
        self.units = {name: first.attributes(array)["units"] for name, array in self._arrays.items()}
        source_fields = self._open_truth(first)

        depths = {name: first.depth(self._arrays[name]) for name in source_fields}
        # The variable and the depth of each place along the axis `field`.
        self.labels = [(name, level) for name, depth in depths.items() for level in depth or [math.nan]]
        self.truths = {
            name: Truth(
                source_field,
                grid=first.grid,
                depth=depths[name],
                units=self.units[name],
                start=first.start,
                every=Duration.parse(first.settings["every"]).nominal,
                years=self.request.climatology,
                cache_bytes=CACHE_BYTES * len(depths[name] or [0]) // len(self.labels),
            )
            for name, source_field in source_fields.items()
        }
        self._scope = Scope(
            measures=self.request.measures,
            areas=self._region_weights(first),
            nino_box=self._nino_weights(first),
            image=structure.image_of(first.grid),
        )

    def terms_of(self, stream: StoredStream) -> dict[str, np.ndarray]:
        """Returns each term of one start, along the axes in `AXES`. A record that is not scored is NaN."""
        before = (stream.start, stream.start)
        if stream.settings["time"] == "mean":
            every = Duration.parse(stream.settings["every"])
            before = (stream.run.calendar.add(stream.start, every, -1), stream.start)
        whole_run = (before[0], stream.end)
        initial = {name: truth.initial_window(stream.start, before) for name, truth in self.truths.items()}

        spreads = {name: f"{name}_std" for name in self.truths if not stream.has(name) and stream.has(f"{name}_std")}
        arrays = [*(self._arrays[name] for name in self.truths), *spreads.values()]
        records = stream.maps(arrays, range(len(stream.bounds)))
        terms: dict[str, np.ndarray] = {}
        for lead, ((t0, t1), maps) in enumerate(zip(stream.bounds.tolist(), records)):
            self._put(terms, "lead_days", lead, (t1 - stream.start) / DAY)
            first_field = 0
            surface: dict[str, Scored] = {}
            for name, truth in self.truths.items():
                members = maps[self._arrays[name]]
                if reference := truth.reference(initial[name], stream.start, whole_run, (t0, t1)):
                    spread = maps[spreads[name]] if name in spreads else None
                    levels = self._score_levels(name, members, spread, stream.members, reference)
                    surface[name] = levels[0]
                    for field, scored in enumerate(levels, first_field):
                        for term, values in scored.terms.items():
                            self._put(terms, term, lead, values, field)
                first_field += members.shape[1]
            has_balance = self._scope.image and set(GEOSTROPHIC_FIELDS) <= set(surface)
            if has_balance and "geostrophy_error" in self.request.measures:
                self._put(terms, "geostrophy_error", lead, self._geostrophy_error(surface))
        if "deviation" in terms:
            terms["tendency_error"] = _tendency_error(terms.pop("anomaly_error"), terms.pop("deviation"))
        return terms

    def _open_truth(self, first: StoredStream) -> dict[str, SourceField]:
        """Returns the truth's field for each variable that it has."""
        calendar = first.run.calendar
        start = first.start
        stop = self.plan.end
        if years := self.request.climatology:
            if not 0 < years[0] <= years[1] < 9999:
                raise InputError("--climatology takes the first and the last year, in that order.")
            start = min(start, calendar.time(years[0], 1, 1))
            stop = max(stop, calendar.time(years[1] + 1, 1, 1))
        reader = Reader(self.request.truth, Setup(calendar, start, stop, first_need=first.start, observed_only=True))
        reader.require_known({*FIELDS, *first.settings["variables"]})

        found = {}
        for name, units in self.units.items():
            if source_field := reader.source_field(field_of(name, units)):
                found[name] = source_field
        asked = self.request.variables
        if not found or (asked and len(found) < len(asked)):
            lacking = [name for name in asked or first.settings["variables"] if name not in found]
            raise InputError(
                f"The truth has no {' or '.join(lacking)}, or the stream has neither members nor a mean of it."
            )
        reader.require_used("The truth")
        return found

    def _region_weights(self, stream: StoredStream) -> Tensor:
        areas = torch.stack([_sea_area(region, stream) for region in self.request.regions.values() or [Region()]])
        if empty := [name for name, area in zip(self.request.regions, areas) if not area.any()]:
            hint = regions.nearest_sea_hint(self.request.regions[empty[0]], stream.grid, stream.sea_share)
            raise InputError(f"The region {empty[0]} covers no sea on the grid of the stream '{stream.name}'.{hint}")
        return areas

    def _nino_weights(self, stream: StoredStream) -> Tensor | None:
        if "nino34" not in self.request.measures:
            return None
        box = named_region("nino34")
        if _gives_mean_of(box, stream):
            return _sea_area(box, stream)
        if set(self.request.measures) != set(MEASURES):  # It was asked for by name.
            raise InputError(
                f"The measure nino34 needs the whole Nino 3.4 box, which the stream '{stream.name}' does not hold. "
                "Score a stream with no 'region' or 'average', or leave the measure out."
            )
        return None

    def _put(self, terms: dict[str, np.ndarray], name: str, lead: int, values: Any, field: int = 0) -> None:
        """Stores a term's values at one lead, and for one field if it has that axis."""
        has_fields = name not in AXES or "field" in AXES[name]
        if name not in terms:
            leading = (len(self.labels), self.plan.leads) if has_fields else (self.plan.leads,)
            terms[name] = np.full((*leading, *np.shape(values)), np.nan, np.float32)
        by_lead = terms[name][field] if has_fields else terms[name]
        by_lead[lead] = np.asarray(values)

    def _score_levels(
        self, name: str, members: Tensor, spread: Tensor | None, size: int, reference: Reference
    ) -> list[Scored]:
        scored: dict[int, Scored] = {}

        def work(level: int) -> None:
            std = None if spread is None else spread[0, level]
            scored[level] = score_level(members[:, level], std, size, reference, level, self._scope, name == "sst")

        parallel(work, members.shape[1])
        return [scored[level] for level in sorted(scored)]

    def _geostrophy_error(self, surface: dict[str, Scored]) -> Tensor:
        """Returns, as `(forecast, region)`, how far each forecast's balance is from the truth's."""
        assert self._scope.image
        areas = self._scope.areas
        anomalies = [surface[name].anomalies() for name in GEOSTROPHIC_FIELDS]
        exists = torch.stack(anomalies).isfinite().any(2).all(0)
        correlations = torch.full((len(exists), 2, len(areas)), torch.nan)
        if exists.any():
            height, east, north = (field[exists] for field in anomalies)
            correlations[exists] = structure.geostrophy(self._scope.image, height, east, north, areas)
        return (correlations[:-1] - correlations[-1]).abs().mean(1)


def _arrays_to_score(stream: StoredStream, asked: list[str] | None) -> dict[str, str]:
    """Returns the array of each variable that has members or a mean."""
    held = stream.settings["variables"]
    if unknown := [name for name in asked or [] if name not in held]:
        raise InputError(f"The stream '{stream.name}' has no variable '{unknown[0]}'. {suggest(unknown[0], held)}")
    arrays = {name: stream.members_or_mean(name) for name in asked or held}
    return {name: array for name, array in arrays.items() if array}


def _sea_area(region: Region, stream: StoredStream) -> Tensor:
    return torch.tensor(regions.area_within(region, stream.grid) * stream.sea_share, dtype=torch.float32)


def _gives_mean_of(box: Region, stream: StoredStream) -> bool:
    """Returns whether a stream holds all of a box of open ocean, and has not averaged it with what lies outside."""
    average = stream.settings.get("average")
    if not stream.settings.get("region") and not average:
        return True
    whole = LatLon.box(*box.lat, *box.lon)
    if average:
        assert isinstance(stream.grid, LatLon)
        own, wanted = (grid.columns if average == "lon" else grid.rows for grid in (stream.grid, whole))
        if not np.allclose(own.bounds, wanted.bounds):
            return False
    held = regions.area_within(box, stream.grid)[stream.sea_share > 0].sum()
    return bool(np.isclose(held, whole.area.sum(), rtol=1e-3))


@np.errstate(invalid="ignore", divide="ignore")
def _tendency_error(anomaly_error: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    change = np.diff(anomaly_error, axis=1, prepend=np.float32("nan"))
    return abs(change) / deviation


@lru_cache(2)
def scorer_for(plan: str, _thread: int) -> Scorer:
    """Returns a thread's own scorer for a `Plan` in JSON."""
    return Scorer(Plan(**json.loads(plan)))


def score_start(plan: str, directory: str) -> dict[str, np.ndarray]:
    """Returns the terms of the start in a directory. This is the task that a worker runs."""
    scorer = scorer_for(plan, threading.get_ident())
    return scorer.terms_of(StoredStream(Run(directory), scorer.plan.stream))
