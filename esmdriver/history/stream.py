"""One entry under `history`: which variables, reduced how, on what grid and time axis."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.component import Depth, Setup
from esmdriver.coupler.exported_field import ExportedField
from esmdriver.coupler.links import Link
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.wiring import Wiring
from esmdriver.errors import InputError, suggest
from esmdriver.fields import VECTORS, Field
from esmdriver.history.quantity import INDICES, Quantity
from esmdriver.history.reduction import Reduction
from esmdriver.history.view import View
from esmdriver.namelist.output import Diagnostic, StreamSettings
from esmdriver.parallel.ensemble import Ensemble
from esmkernels.memory import empty
from esmkernels.threads import rowwise

MAX_RECORDS = 10_000_000
AXES = ("time", "member", "depth", "lat", "lon", "cell", "crs", "wet_area")


@dataclass(frozen=True)
class Track:
    """One variable or index of a stream."""

    field: Field
    source: ExportedField | Link  # An export, or an import as the model received it.
    depth: Depth
    wet_area: np.ndarray | None  # On the stream's grid. None for an index.
    transform: Quantity  # Applied to each frame.
    members: bool
    statistics: tuple[str, ...]
    reduction: Reduction
    imports: tuple[str, ...]  # What it takes of a step's inputs, if its source is an import: one field, or a vector.
    ice: ExportedField | None  # The ice cover, for a threshold that holds only in open water.

    @property
    def arrays(self) -> dict[str, str | None]:
        """The name of each array in the store, with its statistic."""
        name = self.field.name
        return ({name: None} if self.members else {}) | {
            f"{name}_{statistic}": statistic for statistic in self.statistics
        }

    @cached_property
    def _land(self) -> dict[torch.device, Tensor]:
        """For each device, NaN on land and -0 at sea: adding that is several times faster than a masked fill."""
        return {}

    def masked(self, values: Tensor) -> Tensor:
        if self.wet_area is None or self.wet_area.all():
            return values
        if values.device not in self._land:
            self._land[values.device] = torch.tensor(
                np.where(self.wet_area > 0, -0.0, np.nan), dtype=torch.float32, device=values.device
            )
        land, out = self._land[values.device], empty(*values.shape, device=values.device)
        rowwise(lambda part, x: torch.add(x, land, out=part), out, values)
        return out


class Stream:
    def __init__(
        self,
        name: str,
        settings: StreamSettings,
        diagnostics: Mapping[str, Diagnostic],
        wiring: Wiring,
        setup: Setup,
        ensemble: Ensemble,
    ) -> None:
        self.name, self.settings, self.setup, self.ensemble = name, settings, setup, ensemble
        self._wiring, self._diagnostics = wiring, dict(diagnostics)
        self.readers: list[Reader] = []
        if (model := settings.component) not in wiring.specs:
            raise InputError(f"history.{name}.component: '{model}' is not a model. {suggest(model, wiring.specs)}")
        self.spec = wiring.specs[model]
        self._view = View(f"history.{name}", settings, self.spec.grid)
        self.grid = self._view.grid
        ticks = Schedule(setup.calendar, setup.start, settings.every)
        self.windows = ticks if settings.time == "instant" else ticks.on_calendar()
        self.records = self.windows.index(setup.stop) if settings.time == "instant" else self.windows.count(setup.stop)
        if self.records > MAX_RECORDS:
            raise InputError(f"history.{name} would have {self.records:,} records. The limit is {MAX_RECORDS:,}.")
        self.tracks = [self._variable(key) for key in settings.variables] + [
            self._index(key) for key in settings.indices
        ]
        if settings.depth and not any(track.depth for track in self.tracks):
            raise InputError(f"history.{name}.depth: nothing in the stream has a depth axis.")
        arrays = [*AXES, *(array for track in self.tracks for array in track.arrays)]
        if taken := [array for array in arrays if arrays.count(array) > 1]:
            raise InputError(f"history.{name} would have two arrays named {taken[0]}. Rename the diagnostic.")

    def _source(self, name: str, label: str) -> ExportedField | Link:
        model = self.settings.component
        choices: dict[str, ExportedField | Link] = {
            **{link.need.name: link for link in self._wiring.links[model]},
            **self._wiring.exported_fields[model],
        }
        if name not in choices:
            raise InputError(f"{label}: {model} has no field '{name}'. {suggest(name, [*choices, *self._diagnostics])}")
        if clash := set(choices) & set(self._diagnostics):
            raise InputError(f"diagnostics.{clash.pop()} has the name of a field of {model}. Give it another.")
        return choices[name]

    def _ice(self, name: str, diagnostic: Diagnostic | None) -> ExportedField | None:
        """The model's ice cover, if a diagnostic leaves out the water under it."""
        if diagnostic is None or diagnostic.open_water is False:
            return None
        exported_fields = self._wiring.exported_fields[self.settings.component]
        possible = "sic" in exported_fields and diagnostic.field in exported_fields
        if diagnostic.open_water and not possible:
            raise InputError(
                f"diagnostics.{name}: 'open_water' needs a model that exports both {diagnostic.field} and sic. "
                "Leave it out, and give a 'region' that has no ice."
            )
        return exported_fields["sic"] if possible and (diagnostic.open_water or diagnostic.is_marine_heatwave) else None

    def _quantity(self, name: str, key: str, diagnostic: Diagnostic | None) -> tuple[ExportedField | Link, Quantity]:
        label = f"diagnostics.{name}" if name in self._diagnostics else f"history.{self.name}.{key}"
        source = self._source(diagnostic.field if diagnostic else name, label)
        if isinstance(source, ExportedField):
            source = source.for_regridding(self.spec) if self._view.turns_vectors and not diagnostic else source
            quantity = Quantity(label, source.field, self.spec.grid, source.depth, source.wet)
        else:
            depth, everywhere = source.need.depth, not source.field.marine
            wet = np.broadcast_to(self.spec.wet | everywhere, (*([len(depth)] if depth else []), self.spec.grid.cells))
            quantity = Quantity(label, replace(source.field, units=source.need.units), self.spec.grid, depth, wet)
        if diagnostic:
            instants = isinstance(source, ExportedField) and not source.exports[0].mean
            with_ice = self._ice(name, diagnostic) is not None
            quantity.diagnose(name, diagnostic, self.setup, instants and self.settings.time == "mean", with_ice)
        if self.settings.depth and quantity.depth:
            quantity.to_levels(self.settings.depth)
        self.readers += quantity.readers
        return source, quantity

    def _variable(self, name: str) -> Track:
        settings, diagnostic = self.settings, self._diagnostics.get(name)
        source, quantity = self._quantity(name, "variables", diagnostic)
        imports: tuple[str, ...] = (source.field.name,)
        component = source.component if isinstance(source, ExportedField) else None
        paired = name in VECTORS and set(VECTORS[name]) <= {need.name for need in self.spec.imports}
        if isinstance(source, Link) and self._view.turns_vectors and paired:
            imports, component = VECTORS[name], VECTORS[name].index(name)
        if diagnostic and diagnostic.region:
            quantity.confine(diagnostic.region)
        place, area = self._view.of(quantity.wet, component)
        quantity.then(place)
        wanted = tuple(settings.statistics or ())
        reduction = self._reduction()
        ice = self._ice(name, diagnostic)
        return Track(
            quantity.field, source, quantity.depth, area, quantity, settings.members, wanted, reduction, imports, ice
        )

    def _index(self, name: str) -> Track:
        if name not in (known := INDICES | self._diagnostics):
            raise InputError(f"history.{self.name}.indices: there is no index '{name}'. {suggest(name, known)}")
        diagnostic = Diagnostic.model_validate(known[name])
        source, quantity = self._quantity(name, "indices", diagnostic)
        quantity.reduce(diagnostic.region, diagnostic.total)
        field = quantity.field
        if name not in self._diagnostics and diagnostic.total:
            field = replace(field, standard_name=f"sea_{name.rpartition('_')[0]}")
        reduction = self._reduction()
        ice = self._ice(name, diagnostic)
        return Track(field, source, quantity.depth, None, quantity, True, (), reduction, (diagnostic.field,), ice)

    def _reduction(self) -> Reduction:
        return Reduction(self.settings.time, self.windows, self.setup.start)

    @cached_property
    def bounds(self) -> np.ndarray:
        """[record, 2]: each record's true interval."""
        edges = np.clip([self.windows.tick(k) for k in range(self.records + 1)], self.setup.start, self.setup.stop)
        return np.stack([edges[1:] if self.settings.time == "instant" else edges[:-1], edges[1:]], 1)

    def statistics(self, track: Track, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each statistic of one record, under its array's name, with land as NaN."""
        if names := track.statistics:
            reduced = self.ensemble.statistics(values, names)
            yield from zip((f"{track.field.name}_{name}" for name in names), track.masked(reduced))
