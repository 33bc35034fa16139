"""Scores records against the truth. Each worker builds a `Scorer` once."""

import itertools
import json
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esmdriver.analysis import arguments
from esmdriver.analysis.score import order, structure
from esmdriver.analysis.score.baselines import Dates
from esmdriver.analysis.score.drift import Drift
from esmdriver.analysis.score.indices import IndexStream
from esmdriver.analysis.score.lineup import Start
from esmdriver.analysis.score.measures import AXES, MEASURES, NEED_ANOMALIES, ONLY_OF_INDICES, ONLY_OF_MAPS
from esmdriver.analysis.score.opening import open_truth
from esmdriver.analysis.score.order import Record
from esmdriver.analysis.score.request import MapChoice, Plan, Request
from esmdriver.analysis.score.terms import Ensemble, Scope, Scored, padded, score_level
from esmdriver.analysis.stored import StoredStream, one_ahead
from esmdriver.clock import DAY
from esmdriver.errors import InputError, suggest
from esmdriver.grids.shapes import LatLon
from esmdriver.namelist.regions import Region, named_region
from esmdriver.rundir.results import Run
from esmdriver.sources import regions
from esmkernels.threads import parallel

GEOSTROPHIC_FIELDS = ("ssh", "uo", "vo")
TEMPERATURES = ("sst", "thetao")  # Nino 3.4 is of the first of these that is scored, at its top level.
DEEPEST_SURFACE = 10  # Metres. A top level below this is no SST.

Terms = dict[str, np.ndarray]  # Along the axes in `AXES`, of which a single record's lack the lead.
Forecasts = dict[str, list[Ensemble]]  # Each model's forecast of each variable, at one record.


class Scorer:
    """What all starts share: the truth of each variable, and the regions' weights."""

    def __init__(self, plan: Plan, first: Start | None = None) -> None:
        self.plan = plan
        self.request = arguments.validated(Request, plan.request)
        streams = (first or self.open_start(plan.first_runs)).streams
        stream = streams[0]
        self.measures = _measures_to_compute(self.request, plan.of_indices)
        arrays = _arrays_to_score(streams, self.request.variables)
        self.attrs = {name: stream.attributes(array) for name, array in arrays.items()}
        units = {name: attrs["units"] for name, attrs in self.attrs.items()}
        self._scope = Scope(
            measures=self.measures,
            baselines=self.request.baseline_names,
            areas=self._region_weights(streams),
            nino_box=self._nino_weights(streams),
            image=structure.image_of(stream.grid),
        )
        self.baselines = open_truth(self.request, stream, units, plan.end, self._scope.wants(*NEED_ANOMALIES))
        self.truths = {name: baselines.truth for name, baselines in self.baselines.items()}

        # The variable and the depth of each place along the axis `field`.
        self.labels = [(name, level) for name in self.truths for level in stream.depth(arrays[name]) or [math.nan]]
        self._fields = {name: [k for k, (own, _) in enumerate(self.labels) if own == name] for name in self.truths}
        self.mapped_fields = self._fields_to_map()
        self._cells = stream.grid.cells
        self._sst_field = self._find_sst()

    def open_start(self, directories: Sequence[str]) -> Start:
        """Returns the start that some models' runs share."""
        kind = IndexStream if self.plan.of_indices else StoredStream
        return Start([kind(Run(directory), self.plan.stream) for directory in directories])

    def start_bytes(self, maps: MapChoice) -> int:
        """Returns about how much memory each start of a batch takes: for its initial state, its maps and its terms."""
        models = len(self.plan.first_runs)
        kept_maps = sum(self.baselines[name].maps_of_a_start for name, _ in self.labels)
        kept_maps += 3 * models * len(self.mapped_fields) * len(maps.leads)
        numbers = 100 * len(self._scope.areas) + 3 * math.isqrt(self._cells) * self._scope.wants("spectrum")
        return 4 * (kept_maps * self._cells + numbers * models * len(self.labels) * self.plan.leads)

    def terms_of(self, records: Sequence[Record], maps: MapChoice) -> Iterator[Terms]:
        """Yields the terms of each record in turn. They must be in the order that `order.in_turn` gives."""
        records_left = Counter(record.start for record in records)
        read = self._without_drift if self.request.remove_drift else self._read
        for record, dates, forecasts in read(records):
            yield self._score(record, dates, forecasts, maps)
            start = record.start
            records_left[start] -= 1
            for baselines in () if records_left[start] else self.baselines.values():
                baselines.forget(baselines.truth.initial_window(start.time, start.before))

    def _read(self, records: Sequence[Record]) -> Iterator[tuple[Record, dict[str, Dates], Forecasts]]:
        """Yields each record with its forecasts, and the dates of the variables that the truth can score."""
        forecasts = one_ahead(self._forecasts, records)
        date_bytes = 4 * self._cells * sum(self.baselines[name].maps_of_a_date for name, _ in self.labels)
        for stretch in order.stretches(records, date_bytes):
            dates = [self._dates(record) for record in stretch]
            for name, baselines in self.baselines.items():
                baselines.read_ahead(own[name] for own in dates if name in own)
            yield from zip(stretch, dates, forecasts)

    def _without_drift(self, records: Sequence[Record]) -> Iterator[tuple[Record, dict[str, Dates], Forecasts]]:
        """Yields what `_read` does, a lead at a time, less the mean error of the starts in other years."""
        for _, group in itertools.groupby(records, lambda record: record.lead):
            at_lead = list(group)
            drifts: dict[str, Drift] = defaultdict(Drift)
            for record, dates, forecasts in self._read(at_lead):
                for name, own in dates.items():
                    if (observed := self.truths[name].read(*own.window)) is not None:
                        means = torch.stack([model.members.mean(0) for model in forecasts[name]])
                        drifts[name].add(record.start.month // 12, means - observed)
            for record, dates, forecasts in self._read(at_lead):
                corrected = {}
                for name, models in forecasts.items():
                    if (drift := drifts[name].without(record.start.month // 12)) is not None:
                        corrected[name] = [
                            replace(model, members=(model.members - own).clamp_(*self.truths[name].bounds))
                            for model, own in zip(models, drift)
                        ]
                yield record, dates, corrected

    def _forecasts(self, record: Record) -> Forecasts:
        return {name: [_ensemble(own, name, record.lead) for own in record.start.streams] for name in self.truths}

    def _dates(self, record: Record) -> dict[str, Dates]:
        start = record.start
        found = {}
        for name, truth in self.truths.items():
            if window := truth.window_to_score(record.bounds, start.time):
                initial = truth.initial_window(start.time, start.before)
                found[name] = Dates(window, initial, run=(start.before[0], start.end), record=record.bounds)
        return found

    def _score(self, record: Record, dates: dict[str, Dates], forecasts: Forecasts, maps: MapChoice) -> Terms:
        start, lead = record
        begin, end = record.bounds
        terms: Terms = {}
        self._put(terms, {"lead_days": (end - start.time) / DAY})
        surface: dict[str, Scored] = {}
        for name, models in forecasts.items():
            fields = self._fields[name]
            if self._scope.wants("plumes"):
                self._put(terms, {"middle_days": ((begin + end) / 2 - start.time) / DAY})
                for level, field in enumerate(fields):
                    self._put(terms, {"members": padded([model.members[:, level, 0] for model in models])}, field)
            levels = self._score_levels(name, models, dates[name]) if name in dates else {}
            for level, scored in levels.items():
                self._put(terms, scored.terms, fields[level])
                if lead in maps.leads and fields[level] in self.mapped_fields:
                    own_maps = scored.own_maps() if start.time == maps.example else {}
                    self._put(terms, scored.error_maps() | own_maps, fields[level])
            if 0 in levels:
                surface[name] = levels[0]
        if self._scope.image and set(GEOSTROPHIC_FIELDS) <= set(surface) and self._scope.wants("geostrophy_error"):
            self._put(terms, {"geostrophy_error": self._geostrophy_error(surface)})
        return terms

    def _score_levels(self, name: str, models: Sequence[Ensemble], dates: Dates) -> dict[int, Scored]:
        reference = self.baselines[name].reference(dates)
        found: dict[int, Scored] = {}

        def work(level: int) -> None:
            is_sst = self._fields[name][level] == self._sst_field
            if reference and (scored := score_level(models, reference, level, self._scope, is_sst)):
                found[level] = scored

        parallel(work, len(self._fields[name]))
        return found

    def _put(self, terms: Terms, values: dict[str, Any], field: int = 0) -> None:
        """Stores some terms of a record, for one field if they have such an axis."""
        for name, own in values.items():
            own = own.numpy() if isinstance(own, Tensor) else own
            if AXES[name][0] == "lead":
                terms[name] = np.array(own, np.float32)
                continue
            fields = self.mapped_fields if AXES[name][0] == "map_field" else range(len(self.labels))
            if name not in terms:
                terms[name] = np.full((len(fields), *own.shape), np.nan, np.float32)
            terms[name][fields.index(field)] = own

    def _fields_to_map(self) -> list[int]:
        """Returns each variable's level that is nearest to each of the chosen depths, or else its top one."""
        chosen = set()
        for fields in self._fields.values():
            depths = np.nan_to_num([self.labels[field][1] for field in fields])
            chosen |= {fields[abs(depths - depth).argmin()] for depth in self.request.map_depths or [0]}
        return sorted(chosen)

    def _find_sst(self) -> int | None:
        """Returns the field from which Nino 3.4 is taken, if there is one."""
        for name in TEMPERATURES:
            for field in self._fields.get(name, [])[:1]:
                _, depth = self.labels[field]
                if math.isnan(depth) or depth <= DEEPEST_SURFACE:
                    return field
        if "nino34" in (self.request.measures or ()):
            raise InputError(
                f"The measure nino34 needs sst, or thetao within {DEEPEST_SURFACE} m of the surface, in both the "
                "stream and the truth."
            )
        return None

    def _region_weights(self, streams: Sequence[StoredStream]) -> Tensor:
        stream = streams[0]
        areas = torch.stack([_sea_area(region, streams) for region in self.request.regions.values() or [Region()]])
        if empty := [name for name, area in zip(self.request.regions, areas) if not area.any()]:
            hint = regions.nearest_sea_hint(self.request.regions[empty[0]], stream.grid, stream.sea_share)
            raise InputError(f"The region {empty[0]} covers no sea on the grid of the stream '{stream.name}'.{hint}")
        return areas

    def _nino_weights(self, streams: Sequence[StoredStream]) -> Tensor | None:
        stream = streams[0]
        if "nino34" not in self.measures:
            return None
        box = named_region("nino34")
        if _gives_mean_of(box, stream):
            return _sea_area(box, streams)
        if self.request.measures:  # It was asked for by name.
            raise InputError(
                f"The measure nino34 needs the whole Nino 3.4 box, which the stream '{stream.name}' does not hold. "
                "Score a stream with no 'region' or 'average', or leave the measure out."
            )
        return None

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


def _ensemble(stream: StoredStream, name: str, lead: int) -> Ensemble:
    """Reads a variable's members, or else their mean and any spread."""
    array = stream.members_or_mean(name)
    assert array
    std = f"{name}_std"
    maps = stream.record([array, std] if array != name and stream.has(std) else [array], lead)
    return Ensemble(maps[array], stream.members, maps[std][0] if std in maps else None)


def _measures_to_compute(request: Request, of_indices: bool) -> list[str]:
    """Returns the measures that are asked for, which by default are all that apply."""
    unfit = ONLY_OF_MAPS if of_indices else ONLY_OF_INDICES
    measures = list(request.measures or [name for name in MEASURES if name not in unfit])
    if (request.map_leads or request.map_depths) and "maps" not in measures:
        measures.append("maps")
    if wrong := [name for name in measures if name in unfit]:
        raise InputError(f"The measure {wrong[0]} is for {'maps, not indices' if of_indices else 'indices, not maps'}.")
    if of_indices and request.regions:
        raise InputError("An index has its own region. Leave out --region.")
    return measures


def _arrays_to_score(streams: Sequence[StoredStream], asked: list[str] | None) -> dict[str, str]:
    """Returns the first model's array of each variable of which every model has members or a mean."""
    first = streams[0]
    for stream in streams:
        held = stream.quantities
        if unknown := [name for name in asked or [] if name not in held]:
            raise InputError(
                f"The stream '{stream.name}' of {stream.run.directory} has no variable '{unknown[0]}'. "
                f"{suggest(unknown[0], held)}"
            )
    arrays = {}
    for name in asked or first.quantities:
        held = [stream.members_or_mean(name) or "" for stream in streams]
        if not all(held):
            continue
        arrays[name] = held[0]
        kinds = [_kind(stream, name, array) for stream, array in zip(streams, held)]
        for stream, kind in zip(streams, kinds):
            if kind != kinds[0]:
                raise InputError(
                    f"{name} has other levels, units or another definition in {stream.run.directory} than in "
                    f"{first.run.directory}. Make them the same, or choose other variables with --variable."
                )
    if not arrays and len(streams) > 1:
        raise InputError(f"The models' streams '{first.name}' have members or a mean of no variable in common.")
    return arrays


def _kind(stream: StoredStream, name: str, array: str) -> tuple:
    """Returns what must be the same in every model's array of a variable."""
    diagnostic = stream.run.namelist.get("diagnostics", {}).get(name, {}) | {"long_name": None}
    return stream.depth(array), stream.attributes(array)["units"], diagnostic


def _sea_area(region: Region, streams: Sequence[StoredStream]) -> Tensor:
    """Returns each cell's area that is in a region, and is sea in every model."""
    sea_share = np.min([stream.sea_share for stream in streams], 0)
    return torch.tensor(regions.area_within(region, streams[0].grid) * sea_share, dtype=torch.float32)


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


@lru_cache(2)
def scorer_for(plan: str, _thread: int) -> Scorer:
    """Returns a thread's own scorer for a `Plan` in JSON."""
    return Scorer(Plan(**json.loads(plan)))


def score_records(plan: str, maps: MapChoice, records: list[tuple[tuple[str, ...], int]]) -> list[Terms]:
    """Returns the terms of some records, each given by its models' directories and its lead. A worker runs this."""
    scorer = scorer_for(plan, threading.get_ident())
    open_start = cache(scorer.open_start)
    return list(scorer.terms_of([Record(open_start(directories), lead) for directories, lead in records], maps))
