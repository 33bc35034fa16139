"""One entry under `history`: which variables it holds, reduced how, on what grid and time axis."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY, Schedule
from esmdriver.component import Depth, Setup
from esmdriver.coupler.exported_field import ExportedField
from esmdriver.coupler.links import Link
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.wiring import Wiring
from esmdriver.errors import InputError, suggest
from esmdriver.fields import VECTORS, Field
from esmdriver.history import thresholds
from esmdriver.history.heatwaves import SHORTEST, HeatwaveQuantity, HeatwaveReduction
from esmdriver.history.indices import INDICES
from esmdriver.history.quantity import Quantity
from esmdriver.history.reduction import Reduction
from esmdriver.history.view import Projection, View
from esmdriver.namelist.output import Diagnostic, StreamSettings, listed_diagnostics
from esmdriver.parallel.ensemble import Ensemble
from esmkernels.memory import empty
from esmkernels.threads import rowwise

MAX_RECORDS = 10_000_000
AXES = ("time", "member", "depth", "lat", "lon", "cell", "crs", "wet_area")

# A run keeps the rules that it began with. Under the first, those of version 0.2, means of an atmospheric import
# include land, and a threshold is not checked against its field's range or its quantile's records.
FIRST_RULES = 1
LATEST_RULES = 2

log = logging.getLogger("esmdriver")


def rules_of(provenance: Mapping[str, Any]) -> int:
    """Returns the version of the rules that a run's streams follow. A new run has no provenance yet."""
    return provenance.get("stream_rules", FIRST_RULES) if provenance else LATEST_RULES


@dataclass(frozen=True)
class Track:
    """One variable or index of a stream, from the model's frames to the records in the store."""

    field: Field
    source: ExportedField | Link  # An export, or an import as the model received it.
    transform: Quantity  # Applied to each frame.
    projection: Projection | None  # Onto the stream's grid. None for an index.
    members: bool  # Whether each member is stored.
    statistics: tuple[str, ...]
    reduction: Reduction | HeatwaveReduction
    imports: tuple[str, ...]  # What it takes of a step's inputs, if its source is an import: one field, or a vector.
    ice: ExportedField | None  # The ice cover, for a threshold that holds only in open water.

    @property
    def depth(self) -> Depth:
        """The levels of its records, if they have any."""
        return self.transform.depth

    @property
    def arrays(self) -> dict[str, str | None]:
        """The name of each array in the store, with its statistic. That of the members has none."""
        arrays: dict[str, str | None] = {self.field.name: None} if self.members else {}
        for statistic in self.statistics:
            arrays[f"{self.field.name}_{statistic}"] = statistic
        return arrays

    @cached_property
    def _land(self) -> dict[torch.device, Tensor]:
        """For each device, NaN on land and -0 at sea: adding that is several times faster than a masked fill."""
        return {}

    def masked(self, values: Tensor) -> Tensor:
        """Returns a record with NaN in the cells that have no value."""
        if self.projection is None or self.projection.has_value.all():
            return values
        if values.device not in self._land:
            mask = np.where(self.projection.has_value, -0.0, np.nan)
            self._land[values.device] = torch.tensor(mask, dtype=torch.float32, device=values.device)
        land = self._land[values.device]
        out = empty(*values.shape, device=values.device)
        rowwise(lambda out_part, part: torch.add(part, land, out=out_part), out, values)
        return out


class Stream:
    """The plan of one store: its time axis, its grid, and a track for each variable and index."""

    def __init__(
        self,
        name: str,
        settings: StreamSettings,
        diagnostics: Mapping[str, Diagnostic],
        wiring: Wiring,
        setup: Setup,
        ensemble: Ensemble,
        rules: int = LATEST_RULES,
    ) -> None:
        self.name = name
        self.settings = settings
        self.setup = setup
        self.ensemble = ensemble
        self._wiring = wiring
        self._listed = listed_diagnostics(diagnostics)
        self._diagnostics = {name: diagnostics[own] for name, own in self._listed.items()}
        for key in {*settings.variables, *settings.indices} & diagnostics.keys() - self._listed.keys():
            measures = [listed for listed, own in self._listed.items() if own == key]
            raise InputError(f"history.{name}: {key} is a heatwave. List any of {', '.join(measures)}.")
        self._rules = rules

        model = settings.component
        if model not in wiring.specs:
            raise InputError(f"history.{name}.component: '{model}' is not a model. {suggest(model, wiring.specs)}")
        self.spec = wiring.specs[model]
        self._view = View(f"history.{name}", settings, self.spec.grid)
        self.grid = self._view.grid

        self.windows = Schedule(setup.calendar, setup.start, settings.every)
        if settings.time == "instant":
            self.records = self.windows.index(setup.stop)
        else:
            self.windows = self.windows.on_calendar()
            self.records = self.windows.count(setup.stop)
        if self.records > MAX_RECORDS:
            raise InputError(f"history.{name} would have {self.records:,} records. The limit is {MAX_RECORDS:,}.")

        self.tracks = [self._variable_track(variable) for variable in settings.variables]
        self.tracks += [self._index_track(index) for index in settings.indices]
        self._check_tracks()

    @property
    def readers(self) -> list[Reader]:
        """The readers of the sources that its anomalies are taken from."""
        return [baseline.reader for track in self.tracks for baseline in track.transform.baselines.values()]

    @property
    def diagnostics(self) -> set[str]:
        """The names of the namelist's diagnostics that it holds."""
        return {
            self._listed[name] for name in (*self.settings.variables, *self.settings.indices) if name in self._listed
        }

    @cached_property
    def bounds(self) -> np.ndarray:
        """Each record's true interval, as `(record, 2)`."""
        ticks = [self.windows.tick(k) for k in range(self.records + 1)]
        edges = np.clip(ticks, self.setup.start, self.setup.stop)
        starts = edges[1:] if self.settings.time == "instant" else edges[:-1]
        return np.stack([starts, edges[1:]], 1)

    def statistics(self, track: Track, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields each statistic of one record, under its array's name, with land as NaN."""
        if not track.statistics:
            return
        reduced = self.ensemble.statistics(values, track.statistics)
        names = [f"{track.field.name}_{statistic}" for statistic in track.statistics]
        yield from zip(names, track.masked(reduced))

    def _check_tracks(self) -> None:
        if self.settings.depth and not any(track.depth for track in self.tracks):
            raise InputError(f"history.{self.name}.depth: nothing in the stream has a depth axis.")
        arrays = [*AXES, *(array for track in self.tracks for array in track.arrays)]
        if taken := [array for array in arrays if arrays.count(array) > 1]:
            raise InputError(f"history.{self.name} would have two arrays named {taken[0]}. Rename the diagnostic.")
        if self._rules == FIRST_RULES and (names := self._means_of_imports()):
            log.warning(
                "history.%s goes on as version 0.2 began it, so its means of %s include land. "
                "In a new run they are over the sea.",
                self.name,
                ", ".join(names),
            )

    def _means_of_imports(self) -> list[str]:
        """Returns the tracks that are means in space of a field that also has values on land."""
        return [
            track.field.name
            for track in self.tracks
            if isinstance(track.source, Link)
            and not track.source.field.marine
            and (track.projection is None or self._view.regrids)
        ]

    def _variable_track(self, name: str) -> Track:
        diagnostic = self._diagnostics.get(name)
        source, quantity = self._quantity(name, "variables", diagnostic)
        imports: tuple[str, ...] = (source.field.name,)
        component = None
        if isinstance(source, ExportedField):
            component = source.component
        elif self._view.turns_vectors and self._imports_whole_vector(name):
            imports = VECTORS[name]
            component = imports.index(name)
        if diagnostic and diagnostic.region:
            quantity.confine(diagnostic.region)
        projection = self._view.projection(quantity.defined, quantity.sea, component)
        quantity.then(projection.apply)
        return Track(
            field=quantity.field,
            source=source,
            transform=quantity,
            projection=projection,
            members=self.settings.members,
            statistics=tuple(self.settings.statistics or ()),
            reduction=self._reduction(quantity),
            imports=imports,
            ice=self._ice(name, diagnostic),
        )

    def _index_track(self, name: str) -> Track:
        known = INDICES | self._diagnostics
        if name not in known:
            raise InputError(f"history.{self.name}.indices: there is no index '{name}'. {suggest(name, known)}")
        diagnostic = Diagnostic.model_validate(known[name])
        source, quantity = self._quantity(name, "indices", diagnostic)
        quantity.to_index(diagnostic.region, diagnostic.total)
        field = quantity.field
        if name not in self._diagnostics and diagnostic.total:  # The ice's extent or area, in one hemisphere.
            field = replace(field, standard_name=f"sea_{name.rpartition('_')[0]}")
        return Track(
            field=field,
            source=source,
            transform=quantity,
            projection=None,
            members=True,
            statistics=(),
            reduction=self._reduction(quantity),
            imports=(diagnostic.field,),
            ice=self._ice(name, diagnostic),
        )

    def _imports_whole_vector(self, name: str) -> bool:
        return name in VECTORS and set(VECTORS[name]) <= {need.name for need in self.spec.imports}

    def _quantity(self, name: str, key: str, diagnostic: Diagnostic | None) -> tuple[ExportedField | Link, Quantity]:
        """Returns the source of a name that is listed under `key`, and what is made of it on the model's grid."""
        label = f"diagnostics.{self._listed[name]}" if name in self._listed else f"history.{self.name}.{key}"
        source = self._source(diagnostic.field if diagnostic else name, label)
        kind = HeatwaveQuantity if diagnostic and diagnostic.heatwave else Quantity
        if isinstance(source, ExportedField):
            if self._view.turns_vectors and not diagnostic:
                source = source.for_regridding(self.spec)
            quantity = kind(label, source.field, self.spec.grid, source.depth, source.wet)
        else:
            quantity = self._quantity_of_import(kind, source, label)
        if diagnostic and isinstance(quantity, HeatwaveQuantity):
            self._diagnose_heatwaves(quantity, name, diagnostic)
        elif diagnostic:
            self._diagnose(quantity, source, name, diagnostic)
        if self.settings.depth and quantity.depth:
            quantity.to_levels(self.settings.depth)
        return source, quantity

    def _quantity_of_import(self, kind: type[Quantity], link: Link, label: str) -> Quantity:
        grid = self.spec.grid
        depth = link.need.depth
        defined = self.spec.wet if link.field.marine else np.ones(grid.cells, bool)
        if depth:
            defined = np.broadcast_to(defined, (len(depth), grid.cells))
        sea = True if self._rules == FIRST_RULES else self.spec.wet
        return kind(label, replace(link.field, units=link.need.units), grid, depth, defined, sea)

    def _diagnose(self, quantity: Quantity, source: ExportedField | Link, name: str, diagnostic: Diagnostic) -> None:
        of_instants = isinstance(source, ExportedField) and not source.exports[0].mean
        strict = self._rules != FIRST_RULES
        quantity.diagnose(
            name,
            diagnostic,
            self.setup,
            mean_of_instants=of_instants and self.settings.time == "mean",
            with_ice=self._ice(name, diagnostic) is not None,
            strict=strict,
        )
        if strict and diagnostic.anomaly and diagnostic.has_threshold:
            frame_length = self.spec.step.nominal // self.spec.frames
            thresholds.require_quantile_of_frames(quantity.label, diagnostic.anomaly, frame_length)

    def _diagnose_heatwaves(self, quantity: HeatwaveQuantity, name: str, diagnostic: Diagnostic) -> None:
        assert diagnostic.heatwave
        frame_length = self.spec.step.nominal // self.spec.frames
        if frame_length > SHORTEST * DAY:
            raise InputError(f"{quantity.label}: a heatwave lasts {SHORTEST} days, and the model's frames are longer.")
        if self.settings.time != "mean" or self.settings.every.seconds % DAY:
            raise InputError(f"history.{self.name} holds heatwaves, so its 'every' must be whole days, with no 'time'.")
        thresholds.require_quantile_of_frames(quantity.label, diagnostic.heatwave, DAY)
        thresholds.require_heatwave_sources(quantity.label, diagnostic)
        quantity.diagnose_heatwaves(name, name.rpartition("_")[2], diagnostic, self.setup)

    def _reduction(self, quantity: Quantity) -> Reduction | HeatwaveReduction:
        if isinstance(quantity, HeatwaveQuantity):
            return HeatwaveReduction(quantity, self.windows, self.setup.start)
        return Reduction(self.settings.time, self.windows, self.setup.start)

    def _source(self, name: str, label: str) -> ExportedField | Link:
        model = self.settings.component
        choices: dict[str, ExportedField | Link] = {link.need.name: link for link in self._wiring.links[model]}
        choices.update(self._wiring.exported_fields[model])
        if name not in choices:
            raise InputError(f"{label}: {model} has no field '{name}'. {suggest(name, [*choices, *self._diagnostics])}")
        if clash := set(choices) & set(self._diagnostics):
            raise InputError(f"diagnostics.{clash.pop()} has the name of a field of {model}. Give it another.")
        return choices[name]

    def _ice(self, name: str, diagnostic: Diagnostic | None) -> ExportedField | None:
        """Returns the model's ice cover, if a diagnostic leaves out the water under it."""
        if diagnostic is None or diagnostic.open_water is False:
            return None
        exported = self._wiring.exported_fields[self.settings.component]
        if "sic" in exported and diagnostic.field in exported:
            return exported["sic"] if diagnostic.open_water or diagnostic.is_marine_heatwave else None
        if diagnostic.open_water:
            raise InputError(
                f"diagnostics.{name}: 'open_water' needs a model that exports both {diagnostic.field} and sic. "
                "Leave it out, and give a 'region' that has no ice."
            )
        return None
