"""A field that a model exports, or that derives from its exports, in the field table's units."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from esmdriver.component import Depth, Export, Spec, Tensors
from esmdriver.coupler.timerule import Frame
from esmdriver.fields import DERIVED, Field, conversion, convert, field_of


@dataclass(frozen=True)
class Outlet:
    field: Field
    exports: tuple[Export, ...]
    conversions: tuple[tuple[float, float], ...]
    depth: Depth
    wet: np.ndarray

    @property
    def derived(self) -> bool:
        return self.exports[0].name != self.field.name

    def frames(self, exported: Tensors, edges: list[int]) -> list[Frame]:
        """The frames between the times in `edges`."""
        parts = [convert(exported[export.name], *units) for export, units in zip(self.exports, self.conversions)]
        values: Tensor = DERIVED[self.field.name].compute(*parts) if self.derived else parts[0]
        starts = edges[:-1] if self.exports[0].mean else edges[1:]
        return [Frame(*frame) for frame in zip(starts, edges[1:], values.unbind(1))]


def wet_of(export: Export, spec: Spec) -> np.ndarray:
    shape = (len(export.depth), spec.grid.cells) if export.depth else (spec.grid.cells,)
    return np.broadcast_to(spec.wet if export.wet is None else export.wet, shape)


def outlets(spec: Spec) -> dict[str, Outlet]:
    """Every field that can be had from a model."""
    exports = {export.name: export for export in spec.exports}

    def units(export: Export) -> tuple[float, float]:
        return conversion(export.units, field_of(export.name, export.units).units, f"The export {export.name}")

    found = {
        name: Outlet(field_of(name, export.units), (export,), (units(export),), export.depth, wet_of(export, spec))
        for name, export in exports.items()
    }
    for name, derivation in DERIVED.items():
        if name not in exports and set(derivation.inputs) <= set(exports):
            parts = tuple(exports[part] for part in derivation.inputs)
            wet = wet_of(parts[0], spec).reshape(-1, spec.grid.cells)[0]
            found[name] = Outlet(field_of(name), parts, tuple(map(units, parts)), None, wet)
    return found
