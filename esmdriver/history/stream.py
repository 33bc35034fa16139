"""One entry under `history`: which variables, reduced how, on what grid and time axis."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.component import Depth, Setup
from esmdriver.coupler.links import Link
from esmdriver.coupler.outlet import Outlet
from esmdriver.coupler.wiring import Wiring
from esmdriver.ensemble import Ensemble
from esmdriver.errors import InputError, suggest
from esmdriver.fields import VECTORS, Field
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import named_grid
from esmdriver.history.indices import INDICES
from esmdriver.history.reduction import Reduction
from esmdriver.namelist.schema import StreamSettings
from esmkernels.memory import empty
from esmkernels.threads import rowwise

MAX_RECORDS = 10_000_000


@dataclass(frozen=True)
class Track:
    """One variable or index of a stream."""

    field: Field
    source: Outlet | Link  # An export, or an import as the model received it.
    depth: Depth
    wet_area: np.ndarray | None  # On the stream's grid. None for an index.
    transform: Callable[[Tensor], Tensor]  # Applied to each frame.
    members: bool
    statistics: tuple[str, ...]
    reduction: Reduction
    imports: tuple[str, ...]  # What it takes of a step's inputs, if its source is an import: one field, or a vector.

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
    def __init__(self, name: str, settings: StreamSettings, wiring: Wiring, setup: Setup, ensemble: Ensemble) -> None:
        self.name, self.settings, self.setup, self.ensemble = name, settings, setup, ensemble
        self._wiring = wiring
        if (model := settings.component) not in wiring.specs:
            raise InputError(f"history.{name}.component: '{model}' is not a model. {suggest(model, wiring.specs)}")
        self.spec = wiring.specs[model]
        self.grid = self.spec.grid if settings.grid == "native" else named_grid(settings.grid)
        ticks = Schedule(setup.calendar, setup.start, settings.every)
        self.windows = ticks if settings.time == "instant" else ticks.on_calendar()
        self.records = self.windows.index(setup.stop) if settings.time == "instant" else self.windows.count(setup.stop)
        if self.records > MAX_RECORDS:
            raise InputError(f"history.{name} would have {self.records:,} records. The limit is {MAX_RECORDS:,}.")
        self.tracks = [self._variable(key) for key in settings.variables] + [
            self._index(key) for key in settings.indices
        ]

    def _source(self, name: str, key: str) -> Outlet | Link:
        model = self.settings.component
        choices: dict[str, Outlet | Link] = {
            **{link.need.name: link for link in self._wiring.links[model]},
            **self._wiring.outlets[model],
        }
        if name not in choices:
            raise InputError(f"history.{self.name}.{key}: {model} has no field '{name}'. {suggest(name, choices)}")
        return choices[name]

    def _describe(self, source: Outlet | Link) -> tuple[Field, Depth, np.ndarray]:
        if isinstance(source, Outlet):
            return source.field, source.depth, source.wet
        depth, everywhere = source.need.depth, not source.field.marine
        wet = np.broadcast_to(self.spec.wet | everywhere, (*([len(depth)] if depth else []), self.spec.grid.cells))
        return replace(source.field, units=source.need.units), depth, wet

    def _variable(self, name: str) -> Track:
        source, settings = self._source(name, "variables"), self.settings
        native, component = self.grid == self.spec.grid, None
        imports: tuple[str, ...] = (name,)
        if isinstance(source, Outlet) and not native:
            source = source.for_regridding(self.spec)
            component = source.component
        elif not native and name in VECTORS and set(VECTORS[name]) <= {need.name for need in self.spec.imports}:
            imports, component = VECTORS[name], VECTORS[name].index(name)
        field, depth, wet = self._describe(source)
        regridder = None if native else Regridder(self.spec.grid, wet, self.grid, component=component)
        area, transform = regridder.wet_area if regridder else wet * self.grid.area, regridder or torch.as_tensor
        wanted = tuple(settings.statistics or ())
        return Track(field, source, depth, area, transform, settings.members, wanted, self._reduction(), imports)

    def _index(self, name: str) -> Track:
        if name not in INDICES:
            raise InputError(f"history.{self.name}.indices: there is no index '{name}'. {suggest(name, INDICES)}")
        index = INDICES[name]
        source = self._source(index.source, "indices")
        field, _, wet = self._describe(source)
        units = field.units if index.threshold is None else index.field.units
        operator = index.operator(self.spec.grid, wet)
        return Track(
            replace(index.field, units=units),
            source,
            None,
            None,
            operator,
            True,
            (),
            self._reduction(),
            (index.source,),
        )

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
