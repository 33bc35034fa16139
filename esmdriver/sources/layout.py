"""How one field lies in one file, and how to read its records from there."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import xarray as xr

from esmdriver.component import Depth
from esmdriver.errors import InputError
from esmdriver.fields import VECTORS, Field, conversion, measures
from esmdriver.grids.shapes import Mapped, Mesh
from esmdriver.namelist.sources import FileSettings, VariableSettings
from esmdriver.sources import dates, names, stores, validity
from esmdriver.sources.files import LIBRARY_LOCK
from esmdriver.sources.header import Header, Variable
from esmdriver.sources.space import space_of
from esmkernels.backends import current_choice

SLAB_BYTES = 1 << 24  # What is read at a time, unless the file's chunks are longer.
LARGE = 1 << 22  # Values in a variable, from which it is worth reading on all cores.
LARGE_CHUNK = 1 << 17  # Smaller chunks that need no inflating are read sooner by the netCDF library.
MAX_SLAB_BYTES = 1 << 30
PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


@dataclass(frozen=True)
class Slab:
    first: int
    values: np.ndarray  # (record, member, level, *space), as the file has them.


def _worth_all_cores(variable: xr.Variable) -> bool:
    chunk = variable.encoding.get("chunksizes") or variable.shape[1:][-2:]
    return variable.size >= LARGE and (variable.encoding.get("zlib") or math.prod(chunk) >= LARGE_CHUNK)


def _with_leads(header: Header, variable: Variable, time: Variable | None, what: str) -> Variable | None:
    """The time for which each record is valid, where a variable lies along starts and leads, as NCAR's ERA5 does."""
    lead = next((header.variables.get(dim) for dim in variable.dims if dim in names.LEADS), None)
    if time and not lead and time.text("standard_name") == "forecast_reference_time":
        scalars = (own for own in header.coordinates(variable) if not own.dims)
        lead = next((own for own in scalars if own.text("standard_name") == "forecast_period"), None)
    if not time or not lead or time.values is None or not dates.is_dated(time) or lead.name in time.dims:
        return time
    if not measures(lead.text("units"), "s") or time.name == "valid_time":
        return time
    calendar, starts = dates.decode(time, time.values, what)
    valid = np.add.outer(starts, np.rint(lead.flat * conversion(lead.text("units"), "s", what)[0]).astype(np.int64))
    timing = {"units": "seconds since 1970-01-01", "calendar": calendar.name}
    valid = valid.reshape((*time.shape, *lead.shape))
    return Variable("valid_time", (*time.dims, *lead.dims), valid.shape, timing, (), valid)


class Layout:
    """Records are numbered along the time axis, or along several in C order."""

    def __init__(self, header: Header, variable: Variable, field: Field, settings: FileSettings) -> None:
        self.header, self.variable = header, variable
        self.what = f"{variable.name} in {header.file.location}"
        self.space = space_of(header, variable, settings)
        self.sizes = dict(zip(variable.dims, variable.shape))
        self._picks: dict[str, int] = {}
        self.time = _with_leads(header, variable, names.coordinate(header, variable, "time"), self.what)
        self._member = self._find_members(settings.member)
        self.stamp = settings.stamp
        self._missing = settings.variables.get(field.name, VariableSettings()).missing
        self.time_dims = self.time.dims if self.time else ()
        if self.time and self.time.name == "dayofyear" and "hour" in self.sizes:  # WeatherBench's climatology.
            self.time_dims = ("dayofyear", "hour")
        if (
            isinstance(self.space.grid, Mapped | Mesh)
            and field.name in VECTORS
            and "ward" not in variable.text("standard_name")
        ):
            raise InputError(
                f"{self.what} is on a curvilinear grid, and is not marked as eastward or northward. Rotate it first."
            )
        self._level, self.depth, self._level_order = self._find_levels(field)
        self.members = self.sizes[self._member] if self._member else 1

    def _find_members(self, member: int | None) -> str | None:
        coordinate = names.coordinate(self.header, self.variable, "member")
        bare = [dim for dim in self.sizes if dim in names.ALIASES["member"].split()]
        dim = next(iter(coordinate.dims if coordinate and coordinate.dims else bare), None)
        if dim is None:
            return None
        if member is not None and member >= self.sizes[dim]:
            raise InputError(f"{self.what} has members 0 to {self.sizes[dim] - 1}, and no member {member}.")
        if self.time and self.time.values is not None and dim in self.time.dims:
            # fme's samples each have their own dates. They are members only if those are the same.
            axis = self.time.dims.index(dim)
            if member is None and np.ptp(self.time.values, axis).any():
                return None
            own = np.asarray(self.time.values.take(member or 0, axis))
            dims = tuple(other for other in self.time.dims if other != dim)
            self.time = replace(self.time, dims=dims, shape=own.shape, values=own)
        if member is None:
            return dim
        self._picks[dim] = member
        return None

    def _find_levels(self, field: Field) -> tuple[str | None, Depth, slice | np.ndarray]:
        pressure = names.coordinate(self.header, self.variable, "pressure")
        if field.name == "z1000" and pressure and pressure.dims:
            if (level := names.level_of(pressure, 1000)) is None:
                raise InputError(f"{self.what} has no level at 1000 hPa.")
            self._picks[pressure.dims[0]] = level
        depth = names.coordinate(self.header, self.variable, "depth")
        if not depth or not (field.layered or (not field.standard_name and math.prod(depth.shape) > 1)):
            if field.layered:
                raise InputError(f"{self.what} has no depth coordinate, which {field.name} needs.")
            return None, None, slice(None)
        numbered = not depth.text("units") and len(depth.flat) > 1 and (np.diff(depth.flat) == 1).all()
        if numbered or depth.text("formula_terms") or not measures(depth.text("units") or "m", "m"):
            raise InputError(f"The levels {depth.name} of {self.what} are not depths. Interpolate it to depths first.")
        metres = abs(depth.flat) * conversion(depth.text("units") or "m", "m", depth.name)[0]
        order = slice(None) if (np.diff(metres) > 0).all() else np.argsort(metres)
        return next(iter(depth.dims), None), tuple(np.round(metres[order], 4).tolist()), order

    def _load(self, dataset: Callable[[], xr.Dataset], where: dict[str, Any]) -> xr.Variable:
        """Part of the variable, with NaN for all that is not data."""
        with LIBRARY_LOCK:
            variable = dataset().variables[self.variable.name]
        picks = tuple(
            slice(*pick.indices(size)) if isinstance(pick := where.get(str(dim), slice(None)), slice) else pick
            for dim, size in variable.sizes.items()
        )
        part = self._unpacked(variable, picks)
        if self._watch and self._watch.was_written(picks):
            raise self.header.file.changed_while_read()
        invalid = validity.not_data(part.values, variable.attrs, variable.encoding, self._ranged)
        if self._missing is not None:
            marked = np.isclose(part.values, self._missing, rtol=1e-3 if abs(self._missing) > 1e6 else 1e-6, atol=0)
            invalid = marked if invalid is None else invalid | marked
        return part if invalid is None else xr.Variable(part.dims, np.where(invalid, np.nan, part.values))

    @cached_property
    def _ranged(self) -> bool:
        return not validity.has_stale_ranges(self.time)

    def _unpacked(self, variable: xr.Variable, picks: tuple[int | slice, ...]) -> xr.Variable:
        """Past xarray, where there is a quicker way to the stored values."""
        file, stored = self.header.file, None
        if file.hdf5 and _worth_all_cores(variable) and not current_choice().avoids("cpu.streams"):
            from esmdriver.sources import chunks

            backwards = variable.get_axis_num(self.space.backwards)
            stored = chunks.read(file.hdf5, self.variable.name, variable.shape, picks, backwards)
        elif self._direct:
            size = math.prod(pick.stop - pick.start for pick in picks if isinstance(pick, slice))
            stored = self._direct.read(picks, size * variable.dtype.itemsize)
        if stored is None:
            with nullcontext() if file.zarr else LIBRARY_LOCK:
                return variable[picks].load()
        dims = [dim for dim, pick in zip(variable.dims, picks) if isinstance(pick, slice)]
        packing = {key: value for key in PACKING if (value := variable.encoding.get(key)) is not None}
        if stored.dtype.kind == "f" and all(np.isnan(value).all() for value in packing.values()):
            return xr.Variable(dims, stored)
        return xr.decode_cf(xr.Dataset({"x": (dims, stored, packing)})).variables["x"].load()

    @cached_property
    def _watch(self) -> stores.Watch | None:
        file = self.header.file
        return stores.Watch(file.zarr, self.variable.name, file.found_at) if file.zarr else None

    @cached_property
    def _direct(self) -> stores.Direct | None:
        return stores.Direct(self.header.file.zarr, self.variable.name) if self.header.file.zarr else None

    def reader(self, dataset: Callable[[], xr.Dataset]) -> Callable[[int, int], Slab]:
        """Gives a function that reads a record, given how far on it is from the one before.

        Records that are read in a row come in slabs. A probe, or a date picked here and there, comes alone.
        """
        kept = [*self.time_dims, self._member, self._level, *self.space.dims, *self._picks, "expver"]
        for dim, size in self.sizes.items():
            if dim not in kept and size > 1:
                cure = " For forecasts, use 'type: forecast'." if dim in names.LEADS else ""
                raise InputError(
                    f"{self.what} has an axis '{dim}' of {size} that is not a time, member or depth.{cure}"
                )
        picks = {dim: 0 for dim in self.sizes if dim not in kept} | self._picks
        shape = self.members, len(self.depth or [0]), *(self.sizes[dim] for dim in self.space.dims)
        lengths = [self.sizes[dim] for dim in self.time_dims] or [1]
        chunk = self.variable.chunks[self.variable.dims.index(self.time_dims[-1])] if self.time_dims else 1
        size, file = 4 * math.prod(shape), self.header.file
        length = max(1, min(chunk * max(1, SLAB_BYTES // (size * chunk)), MAX_SLAB_BYTES // size))

        def read(record: int, stride: int) -> Slab:
            alone = not 0 < stride <= chunk
            *outer, inner = (int(index) for index in np.unravel_index(record, lengths))
            first = inner if alone else inner - inner % length
            where = picks | dict(zip(self.time_dims, [*outer, slice(first, first + (1 if alone else length))]))
            try:
                part = file.attempt(lambda: self._load(dataset, where))
            finally:
                file.attempt(lambda: file.require_unchanged(self.header.fingerprint))
            order = [dim for dim in ("expver", *self.time_dims, self._member, self._level) if dim in part.dims]
            values = part.values.transpose(part.get_axis_num([*order, *self.space.dims]))
            if "expver" in order:  # Each version of ERA5 is NaN where another holds the data.
                values = reduce(lambda first, second: np.where(np.isnan(first), second, first), values)
            return Slab(record - inner + first, values.reshape(-1, *shape)[:, :, self._level_order])

        return read
