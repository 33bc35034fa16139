"""`sensitivity.nc`, which is written from its last record to its first, so that no run is too long for memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from esmdriver.coupler.links import CoverLink, Link, intervals
from esmdriver.fields import conversion
from esmdriver.grids import cf
from esmdriver.grids.shapes import EARTH_RADIUS, Grid
from esmdriver.runtime.adjoint import Adjoint, Derivatives
from esmdriver.runtime.case import Case

NAME = "sensitivity.nc"
INITIAL = "initial_"


@dataclass
class _Target:
    """The array for one import or initial field."""

    variable: Any
    link: Link
    has_value: np.ndarray  # `(cell,)`: the others are NaN, unless the index depends on them all the same.
    records: dict[tuple[int, int], int]  # The number of each interval. An initial field has none.
    written: set[int] = field(default_factory=set)


class SensitivityFile:
    """The arrays in an open NetCDF file. The index's model has its root, and any other model a group."""

    def __init__(self, file: Any, case: Case, adjoint: Adjoint, model: str, units: str) -> None:
        self._case = case
        self._units = units
        self._targets: dict[tuple[str, bool, str], _Target] = {}
        for name, spec in case.models.specs.items():
            group = file if name == model else file.createGroup(name)
            group.setncatts({"component": name, "comment": spec.about})
            steps = sum(own == name and index >= 0 for own, index in adjoint.turns)
            self._lay_out(group, name, steps)

    def write(self, derivatives: Derivatives) -> None:
        """Adds the derivatives of one step. An interval that several steps read gets their sum."""
        is_initial = derivatives.index < 0
        for name, by_interval in derivatives.by_import.items():
            target = self._targets.get((derivatives.model, is_initial, name))
            if target is None:
                continue
            link = target.link
            scale, _ = conversion(link.field.units, link.need.units, name)
            values = by_interval.cpu().numpy() * scale
            if is_initial:
                target.variable[...] = self._masked(target, values.sum(0)).reshape(target.variable.shape)
                continue
            for interval, own in zip(intervals(link.need, link.steps, derivatives.index), values):
                record = target.records[interval]
                if record in target.written:
                    own = own + np.nan_to_num(target.variable[record]).reshape(own.shape)
                target.variable[record] = self._masked(target, own).reshape(target.variable.shape[1:])
                target.written.add(record)

    @staticmethod
    def _masked(target: _Target, values: np.ndarray) -> np.ndarray:
        return np.where(target.has_value | (values != 0), values, np.nan)

    def _lay_out(self, group: Any, model: str, steps: int) -> None:
        case = self._case
        spec = case.models.specs[model]
        imports = [link for link in case.forcing.wiring.links[model] if not isinstance(link, CoverLink)]
        initial = case.forcing.initial[model].links
        times = {
            link: tuple(sorted({own for index in range(steps) for own in intervals(link.need, link.steps, index)}))
            for link in imports
        }
        time_axes = cf.axis_names("time", times.values())
        depth_axes = cf.axis_names("depth", (link.need.depth for link in (*imports, *initial) if link.need.depth))

        space = cf.space_axes(spec.grid)
        sea_area = (spec.wet * spec.grid.area * EARTH_RADIUS**2).reshape(spec.grid.shape)
        arrays = cf.space_arrays(spec.grid)
        arrays["wet_area"] = cf.fixed(tuple(space), sea_area, long_name="sea area in the cell", units="m2")
        for own, axis in time_axes.items():
            bounds = np.array(own)
            are_means = (bounds[:, 0] < bounds[:, 1]).any()
            arrays |= cf.time_arrays(
                axis, case.setup.calendar, case.setup.start, bounds.sum(1) // 2, bounds if are_means else None
            )
        arrays |= {axis: cf.depth_array(axis, depth) for depth, axis in depth_axes.items()}
        _write_coordinates(group, arrays)

        for link in (*imports, *initial):
            is_initial = link not in times
            name = link.need.name
            dims = [] if is_initial else [time_axes[times[link]]]
            dims += [depth_axes[link.need.depth]] if link.need.depth else []
            variable = self._create(group, INITIAL * is_initial + name, link, [*dims, *space], spec.grid, is_initial)
            records = {interval: record for record, interval in enumerate(times.get(link, ()))}
            self._targets[model, is_initial, name] = _Target(variable, link, spec.wet, records)

    def _create(self, group: Any, name: str, link: Link, dims: list[str], grid: Grid, is_initial: bool) -> Any:
        variable = group.createVariable(name, "f4", dims, fill_value=np.nan, contiguous=True)
        field_units = link.field.units
        attrs = {
            "long_name": f"sensitivity to the {'initial ' * is_initial}{link.field.long_name}",
            "units": _ratio(self._units, field_units),
            "field_units": field_units,
            "provider": link.provider,
        }
        variable.setncatts(attrs | cf.space_attributes(grid, "wet_area"))
        variable.set_auto_mask(False)
        return variable


def _ratio(numerator: str, denominator: str) -> str:
    """Returns the units of a derivative, as UDUNITS reads them."""
    if denominator == "1":
        return numerator
    return f"{numerator}/({denominator})" if " " in denominator or "-" in denominator else f"{numerator}/{denominator}"


def _write_coordinates(group: Any, arrays: Mapping[str, cf.Array]) -> None:
    for name, array in arrays.items():
        assert array.values is not None
        for dim, size in zip(array.dims, array.shape):
            if dim not in group.dimensions:
                group.createDimension(dim, size)
        variable = group.createVariable(name, array.values.dtype, array.dims)
        variable.setncatts(array.attrs)
        variable[...] = array.values
