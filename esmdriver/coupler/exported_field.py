"""A field that a model exports, or that derives from its exports, in the field table's units."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Depth, Export, Spec, Tensors, wet_of
from esmdriver.fields import DERIVED, VECTORS, Field, conversion, convert, field_of
from esmdriver.timerule import Frame


@dataclass(frozen=True)
class ExportedField:
    field: Field
    exports: tuple[Export, ...]
    conversions: tuple[tuple[float, float], ...]
    depth: Depth
    wet: np.ndarray
    component: int | None = None  # Where the frames hold both parts of a vector, the one that is the field.

    @property
    def derived(self) -> bool:
        return self.field.name not in [export.name for export in self.exports]

    def for_regridding(self, spec: Spec) -> "ExportedField":
        """A vector's component is regridded together with the other one."""
        name, others = self.field.name, exported_fields(spec)
        if name not in VECTORS or not set(VECTORS[name]) <= set(others):
            return self
        east, north = (others[part] for part in VECTORS[name])
        exports, conversions = east.exports + north.exports, east.conversions + north.conversions
        return ExportedField(
            self.field, exports, conversions, self.depth, east.wet & north.wet, VECTORS[name].index(name)
        )

    def frames(self, exported: Tensors, edges: list[int]) -> list[Frame]:
        """The frames between the times in `edges`."""
        parts = [convert(exported[export.name], *units) for export, units in zip(self.exports, self.conversions)]
        values: Tensor = DERIVED[self.field.name].compute(*parts) if self.derived else parts[0]
        values = values if self.component is None else torch.stack(parts, 2)
        starts = edges[:-1] if self.exports[0].mean else edges[1:]
        return [Frame(*frame) for frame in zip(starts, edges[1:], values.unbind(1))]


def exported_fields(spec: Spec) -> dict[str, ExportedField]:
    """Every field that can be had from a model."""
    exports = {export.name: export for export in spec.exports}

    def units(export: Export) -> tuple[float, float]:
        return conversion(export.units, field_of(export.name, export.units).units, f"The export {export.name}")

    found = {
        name: ExportedField(
            field_of(name, export.units), (export,), (units(export),), export.depth, wet_of(export, spec)
        )
        for name, export in exports.items()
    }
    for name, derivation in DERIVED.items():
        if name not in exports and set(derivation.inputs) <= set(exports):
            parts = tuple(exports[part] for part in derivation.inputs)
            wet = wet_of(parts[0], spec).reshape(-1, spec.grid.cells)[0]
            found[name] = ExportedField(field_of(name), parts, tuple(map(units, parts)), None, wet)
    return found
