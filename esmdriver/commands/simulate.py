"""`simulate`: a run that a Python script steps, looks at and changes."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

import numpy as np
import xarray as xr

from esmdriver.clock import Duration
from esmdriver.coupler.exported_field import ExportedField
from esmdriver.errors import InputError, RunError
from esmdriver.fields import conversion
from esmdriver.grids import cf
from esmdriver.grids.shapes import EARTH_RADIUS
from esmdriver.namelist.datasets import with_saved_datasets
from esmdriver.namelist.schema import CaseSettings, Namelist, load, load_case, overrides_the_stop
from esmdriver.parallel.communicator import CommunicationError, Communicator
from esmdriver.parallel.launch import communicator_for
from esmdriver.runtime.access import Access
from esmdriver.runtime.case import CaseOptions
from esmdriver.runtime.leg import Leg, open_leg
from esmdriver.runtime.stopping import Stopper


def simulate(namelist: Namelist, overrides: Iterable[str] = ()) -> "Simulation":
    """Opens a run for a script to step. Use it in a `with` block, at whose end the run is saved.

    It starts or continues the run as `run` does, and writes the same history and restarts. `namelist` and `overrides`
    are as for `run`. Raises `InputError` for a wrong namelist or input, and for a campaign or a sweep.
    """
    overrides = list(overrides)
    namelist = with_saved_datasets(namelist, overrides)
    settings = load(namelist, overrides)
    if not isinstance(settings, CaseSettings):
        raise InputError("`simulate` steps one run, and this namelist has several. Give it one start and no 'sweep'.")
    return Simulation(settings, partial=overrides_the_stop(namelist, overrides))


class Simulation:
    """A run that is open, between two steps. `simulate` makes one."""

    def __init__(self, settings: CaseSettings, partial: bool) -> None:
        self._stopper = Stopper(settings.compute.walltime, time.monotonic())
        processes = min(settings.compute.processes or 1, settings.ensemble.members)
        options = CaseOptions(partial=partial, is_stepped=True)
        with ExitStack() as stack:
            self._communicator = stack.enter_context(communicator_for(settings, processes, _assist))
            self._leg = stack.enter_context(open_leg(settings, self._communicator, self._stopper, options))
            self._leg.loop.coupler.wait()
            self._stack: ExitStack | None = stack.pop_all()
        self._access = Access(self._leg)
        self._setup = self._leg.case.setup

    @property
    def time(self) -> str:
        """The date that the run has reached, such as `1990-02-02`."""
        return self._setup.calendar.text(self._leg.reached)

    @property
    def finished(self) -> bool:
        """Whether the run has reached its stop."""
        return self._leg.reached == self._setup.stop

    def advance(self, until: str | None = None) -> None:
        """Steps for a duration such as `32d`, until a date, or by default to the run's stop.

        It takes whole steps, so it ends at the first step's end that is not earlier, and never goes beyond the stop.
        Raises `Stopped` at a signal or at the wall time, with a restart, and `RunError` if a model fails.
        """
        target = self._setup.stop if until is None else self._time_of(until)
        with self._stopper.listening():
            self._order("advance", min(target, self._setup.stop))

    def get(self, name: str, component: str | None = None) -> xr.DataArray:
        """Returns one of a model's exports for every member, now, in the field table's units and with NaN on land.

        It has the axes of a history stream on the model's grid, without `time`. `component` says which model is meant,
        if several export the field.
        """
        model = self._access.owner_of(name, component)
        return self._labelled(model, name, self._order("get", model, name))

    def set(self, name: str, values: xr.DataArray | np.ndarray | float, component: str | None = None) -> None:
        """Changes a field in a model's state. `values` are like those from `get`, or one map for all members.

        Any earlier frames that the model keeps get the same change. What the model has already passed on, to the
        history or to another model, stays as it was. Ice is held to its natural bounds. Raises `InputError` for values
        that are missing at sea, out of the field's physical range or on another grid, and then changes nothing.
        """
        model = self._access.owner_of(name, component)
        exported = self._access.fields[model].exported[name]
        now = self.get(name, model)
        flat = _like(values, now).reshape(len(now), *exported.wet.shape)
        self._order("set", model, name, _within_range(flat, now.values.reshape(flat.shape), exported))

    def close(self) -> None:
        """Saves a restart and ends the leg, as the end of a `with` block does."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """After an error nothing is saved, since the script may have been halfway through its changes."""
        stack = self._stack
        if stack is None:
            return
        self._stack = None
        if error is None:
            with stack:
                self._communicator.broadcast(None)
        else:
            stack.__exit__(kind, error, trace)

    def _order(self, *order: Any) -> Any:
        """Has every process do the same."""
        if self._stack is None:
            raise InputError("The simulation is closed. Open it again with `simulate`.")
        return _obey(self._communicator.broadcast(order), self._leg, self._access)

    def _time_of(self, until: str) -> int:
        calendar = self._setup.calendar
        now = self._leg.reached
        if self.finished:
            raise InputError(f"The run has reached its stop, {self.time}. Give it a later stop, or a new directory.")
        text = str(until).strip().removeprefix("+")
        try:
            is_date = text[:4].isdecimal() and text[4:5] in ("-", "/")
            target = calendar.parse(text) if is_date else calendar.add(now, Duration.parse(text))
        except ValueError as error:
            raise InputError(f"advance: {error}.") from None
        if target < now:
            raise InputError(f"advance: {calendar.text(target)} is over, since the run has reached {self.time}.")
        return target

    def _labelled(self, model: str, name: str, values: np.ndarray) -> xr.DataArray:
        exported = self._access.fields[model].exported[name]
        grid = self._access.fields[model].spec.grid
        space = cf.space_axes(grid)
        arrays = {key: array for key, array in cf.space_arrays(grid).items() if set(array.dims) <= set(space)}
        arrays["member"] = cf.member_array(len(values))
        sizes = {"member": len(values)}
        if exported.depth:
            arrays["depth"] = cf.depth_array("depth", exported.depth)
            sizes["depth"] = len(exported.depth)
        sea_area = exported.wet.reshape(-1, grid.cells)[0] * grid.area * EARTH_RADIUS**2
        arrays["wet_area"] = cf.fixed(tuple(space), sea_area.reshape(grid.shape), units="m2")
        coords = {key: (array.dims, array.values, array.attrs) for key, array in arrays.items()}
        attrs = {"units": exported.field.units, "long_name": exported.field.long_name}
        attrs["time"] = self._setup.calendar.text(self._access.time_of(model))
        sizes |= space
        return xr.DataArray(values.reshape(*sizes.values()), coords, tuple(sizes), name, attrs)


def _like(values: xr.DataArray | np.ndarray | float, now: xr.DataArray) -> np.ndarray:
    """Returns values with the axes and the units of a field from `get`."""
    scale, offset = 1.0, 0.0
    if isinstance(values, xr.Dataset):
        raise InputError(f"set takes one field, and got a Dataset. Give it dataset[{now.name!r}].")
    for axis, index in getattr(values, "indexes", {}).items():
        if axis in now.indexes and len(index) == now.sizes[axis] and not index.equals(now.indexes[axis]):
            first, last = now[axis].values[[0, -1]]
            raise InputError(f"set: {axis} must be as `get` gives it, from {first:g} to {last:g}.")
    try:
        if isinstance(values, xr.DataArray):
            scale, offset = conversion(values.attrs.get("units", now.units), now.units, f"The new {now.name}")
            values, _ = xr.align(values, now, join="exact", copy=False)
            values = values.broadcast_like(now).transpose(*now.dims)
        return (np.broadcast_to(np.asarray(values, float), now.shape) * scale + offset).astype(np.float32)
    except (ValueError, TypeError):
        shape = dict(values.sizes) if isinstance(values, xr.DataArray) else np.shape(values)
        raise InputError(
            f"set: {now.name} needs the axes and coordinates that `get` gives it, {dict(now.sizes)}, and got {shape}."
        ) from None


def _within_range(values: np.ndarray, now: np.ndarray, exported: ExportedField) -> np.ndarray:
    """Holds changed values to their field's bounds, and refuses any that are missing or not physical."""
    field = exported.field
    is_changed = exported.wet & (values != now)
    bounded = np.where(is_changed & np.isfinite(values), values.clip(*field.bounds), values)
    low, high = field.physical_range
    wrong = is_changed & ~(np.isfinite(bounded) & (bounded >= low) & (bounded <= high))
    if wrong.any():
        member = np.argwhere(wrong)[0][0]
        raise InputError(
            f"set: {field.name} would be {values[wrong][0]:g} at sea, in member {member}, and its physical range is "
            f"{low:g} to {high:g} {field.units}."
        )
    return np.where(exported.wet, bounded, 0).astype(np.float32)


def _obey(order: tuple[Any, ...], leg: Leg, access: Access) -> Any:
    action, *arguments = order
    if action != "advance":
        return getattr(access, action)(*arguments)
    (target,) = arguments
    leg.loop.shown_from = target
    leg.advance(lambda: leg.loop.time >= target, shows_progress=target == leg.case.setup.stop)
    leg.loop.coupler.wait()
    return None


def _assist(namelist: Namelist, communicator: Communicator, stopper: Stopper) -> None:
    """What each process but the root does. The root's script gets any error, and decides how to go on."""
    with open_leg(load_case(namelist), communicator, stopper, CaseOptions(partial=True, is_stepped=True)) as leg:
        access = Access(leg)
        while order := communicator.broadcast(None):
            try:
                _obey(order, leg, access)
            except CommunicationError:
                raise
            except RunError:
                continue
