"""A set of files as one dataset. Their time axes are indexed once, and slabs are read as a run needs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import get_ident

import numpy as np
import xarray as xr
from torch import Tensor

from esmdriver.clock import Calendar
from esmdriver.component import Series
from esmdriver.errors import InputError, require_format, suggest
from esmdriver.fields import FIELDS, Field
from esmdriver.namelist.sources import FileSettings, MaskSettings, VariableSettings
from esmdriver.rundir.completeness import STORE_FORMAT, Contents
from esmdriver.sources import files, names
from esmdriver.sources.header import read_header
from esmdriver.sources.ice import MissingIce, is_floe_thickness, shows_open_water
from esmdriver.sources.layout import Layout
from esmdriver.sources.records import Records, Times, dated_times
from esmdriver.sources.space import space_of_mask
from esmdriver.sources.timeline import Timeline

# The archives that have files open. The garbage collector must never be the one to close a file: it would do so on any
# thread, while another is inside the netCDF library or holds one of xarray's locks.
_holding: set["Archive"] = set()


@contextmanager
def releasing_files() -> Iterator[None]:
    """Closes what this thread's archives hold open, so that a notebook can rewrite a file after a run or an error."""
    try:
        yield
    finally:
        with files.LIBRARY_LOCK:
            for archive in [archive for archive in _holding if archive.thread == get_ident()]:
                _holding.remove(archive)
                while archive.opened:
                    archive.opened.popitem()[1].close()


def _require_every_file(location: str, store: str) -> None:
    """Of a store of ours. Zarr would read a lost chunk as missing data."""
    if lost := Contents(store).missing_files():
        raise InputError(
            f"{location} has lost {len(lost)} of its files, such as {lost[0]}. "
            "Put a copy back, or give the command that made it again."
        )


def _is_ice_code(land: np.ndarray) -> np.ndarray:
    """The land masks of NOAA's models are 0 on open water, 1 on land and 2 on sea ice."""
    return (land == 2) & (np.nanmax(land) == 2)


class Archive:
    def __init__(self, settings: FileSettings, found: Sequence[files.File] | None = None, fill: bool = True) -> None:
        """With `fill`, sea ice that was not observed takes the values beside it."""
        self.settings, self._fill = settings, fill
        self._asked: dict[Field, bool] = {}  # Each field that was looked for, and whether it is here.
        self.origin = settings.path[0] + (f" and {len(settings.path) - 1} more" if len(settings.path) > 1 else "")
        self.headers = [read_header(file) for file in found or files.find(settings.path, settings.storage)]
        self.inputs = {header.file.location: header.fingerprint for header in self.headers}
        beside = [settings.mask and settings.mask.path, settings.weights, settings.grid_file]
        for file in files.find([location for location in beside if location], settings.storage):
            self.inputs[file.location] = file.attempt(file.fingerprint)
        self.opened: dict[files.File, xr.Dataset] = {}
        self.thread = get_ident()  # The one that made it.
        for header in self.headers:
            require_format(header.attrs.get("esmdriver_format", 0), STORE_FORMAT, header.file.location)
            if "esmdriver_format" in header.attrs and header.file.zarr:
                _require_every_file(header.file.location, str(header.file.zarr))
        held = {name for header in self.headers for name in header.variables}
        for field, given in settings.variables.items():
            if (given.name or field) not in held and (given.name or field not in FIELDS):
                raise InputError(
                    f"{self.origin} has no variable '{given.name or field}'. {suggest(given.name or field, held)}"
                )

    def dataset(self, file: files.File) -> xr.Dataset:
        """Keeps the latest few open."""
        with files.LIBRARY_LOCK:
            _holding.add(self)
            self.opened[file] = self.opened.pop(file) if file in self.opened else file.open()
            if len(self.opened) > 8:
                self.opened.pop(next(iter(self.opened))).close()
            return self.opened[file]

    def layouts(self, field: Field) -> list[Layout]:
        """The field in each file that has it."""
        name = self.settings.variables.get(field.name, VariableSettings()).name
        found = ((h, h.variables.get(name) if name else names.identify(h, field)) for h in self.headers)
        return [Layout(header, variable, field, self.settings) for header, variable in found if variable]

    def describe_mismatch(self) -> str:
        """For a source of which nothing is used: what it holds, and which variable may be a field that it lacks."""
        header = self.headers[0]
        held = [name for name, variable in header.variables.items() if variable.values is None]
        words = f"{header.file.location} holds {', '.join(held[:20]) or 'no maps'}{', ...' * (len(held) > 20)}."
        matches = {field: names.likely_match(header, field) for field, here in self._asked.items() if not here}
        taken: dict[str, str] = {}
        for field, variable in matches.items():
            if variable:
                taken.setdefault(variable.name, field.name)
        guesses = ", ".join(f"{field}: {name}" for name, field in taken.items())
        return words + (f" If that is what they are, give the source 'variables: {{{guesses}}}'." if guesses else "")

    def describe_overlooked(self, field: Field) -> str:
        """For a field that is to come from a fallback: how to take it from these files, if they seem to hold it."""
        if variable := names.overlooked(self.headers[0], field):
            return f"To use its {variable.name}, give the source 'variables: {{{field.name}: {variable.name}}}'."
        lacking = [name for name in ("u10", "v10") if not self.layouts(FIELDS[name])]
        if field.name in ("u10", "v10", "ws10") and len(lacking) == 1:
            return f"It has one component of the wind. Add the files of {lacking[0]} to its 'path'."
        return ""

    def sea(self, layout: Layout, mask: MaskSettings | None = None) -> np.ndarray | None:
        """The cells that a separate mask calls sea: where a sea fraction is above half, or a land fraction is not."""
        if not (mask := mask or self.settings.mask):
            return None
        name = mask.sea or mask.land or ""
        headers = (
            [read_header(file) for file in files.find([mask.path], self.settings.storage)]
            if mask.path
            else self.headers
        )
        header = next((header for header in headers if name in header.variables), None)
        if header is None:
            raise InputError(f"{mask.path or self.origin} has no variable '{name}' for the mask.")
        variable = header.variables[name]
        space = space_of_mask(header, variable, self.settings, layout.space)
        if space.grid != layout.space.grid:
            raise InputError(f"The mask {name} is not on the grid of {layout.what}.")
        first = {dim: 0 for dim in variable.dims if dim not in space.dims}
        stored = header.file.attempt(lambda: self.dataset(header.file).variables[name].isel(first).load())
        values = space.arrange(stored.transpose(*space.dims).values)
        marked = values > (50 if variable.text("units") in ("%", "percent") else 0.5)
        return marked if mask.sea else ~marked | _is_ice_code(values)

    def records(self, field: Field, times: Callable[[Layout], Times] = dated_times) -> Records | None:
        """The field across all the files that have it."""
        self._asked[field] = bool(layouts := self.layouts(field))
        if not layouts:
            return None
        sea, ice = self.sea(layouts[0]), field.name in ("sic", "sit")
        ours = "complete_until" in layouts[0].header.attrs  # There, each field is missing just where it has no value.
        if sea is None and ice and not ours:
            sea = self._sea_of_others(layouts[0])
        stamps = [times(layout) for layout in layouts]
        records = Records(self.origin, self.settings, field, layouts, stamps, self.dataset, sea)
        if ice:
            settle = (lambda values: values) if sea is None else MissingIce(layouts[0].space.grid, sea, self._fill)
            per_area = self._per_area(layouts[0], times) if field.name == "sit" else lambda values, _: values
            records.finish = lambda values, stamp: settle(per_area(values, stamp))
        return records

    def _per_area(self, thickness: Layout, times: Callable[[Layout], Times]) -> Callable[[Tensor, int], Tensor]:
        """From a file's thickness to `sit`, which is the ice's volume for each unit of the sea's area."""
        if not is_floe_thickness(thickness.variable):
            return lambda values, _: values
        cover = self.records(FIELDS["sic"], times)
        problem = (
            f"{thickness.what} is the thickness of the floes. To make sit of it, the same source needs the ice's "
            "concentration, on the same grid and at the same times. Add that to its 'path'."
        )
        if cover is None or cover.layouts[0].space.grid != thickness.space.grid:
            raise InputError(problem)

        def volume(values: Tensor, stamp: int) -> Tensor:
            if stamp not in cover.stamps:
                raise InputError(problem)
            share = cover.load(int(np.searchsorted(cover.stamps, stamp)))
            return (values * share).where(share != 0, 0)

        return volume

    def constant(self, field: Field) -> Series | None:
        """A field that has no time axis, such as the height of the land, from the first file that has it."""
        if not (layouts := self.layouts(field)) or layouts[0].time:
            return None
        always = Timeline(Calendar(), np.array([[-1 << 50, 1 << 50]]), np.zeros(1, int), "constant")
        times: list[Times] = [(always.calendar, np.zeros(1, int), None)]
        return Records(self.origin, self.settings, field, layouts[:1], times, self.dataset, None).series(
            always, dated=False
        )

    def _sea_of_others(self, ice: Layout) -> np.ndarray | None:
        """Many files leave ice missing over open water. Another field then tells that from land."""
        for name in ("sst", "ssh", "thetao"):
            if (layouts := self.layouts(FIELDS[name])) and layouts[0].space.grid == ice.space.grid:
                sea = np.isfinite(self._first_map(layouts[0]))
                if sea.any():
                    return sea
        for name in ("land", "slmsk"):
            if name in ice.header.variables:
                return self.sea(ice, MaskSettings(land=name))
        own = self._first_map(ice)
        if shows_open_water(own, ice.space.grid):
            return None
        covers = [layout for layout in self.layouts(FIELDS["sic"])[:1] if layout.space.grid == ice.space.grid]
        if covers and shows_open_water(cover := self._first_map(covers[0]), ice.space.grid):
            return np.isfinite(cover)
        raise InputError(
            f"{ice.what} is missing over open water as well as on land, and nothing tells the two apart. Add files "
            "with the same product's sst to the source's 'path', or give the source a 'mask'."
        )

    def _first_map(self, layout: Layout) -> np.ndarray:
        """Returns a variable's first record, at its top level and in the file's units."""
        slab = layout.reader(partial(self.dataset, layout.header.file))(0, 0)
        return layout.space.arrange(slab.values[0, 0, 0])
