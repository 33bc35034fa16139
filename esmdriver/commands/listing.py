"""`list`: the names that a namelist can use."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from esmdriver import registry
from esmdriver.errors import InputError, suggest

if TYPE_CHECKING:
    import netCDF4

Table = tuple[list[str], list[list[str]]]  # Its heads and its rows.


def tables(topic: str | None) -> list[Table]:
    """Returns the table of one topic, or those of all."""
    if topic is not None and topic not in TOPICS:
        raise InputError(f"There is no list of '{topic}'. {suggest(topic, TOPICS)}")
    return [make() for name, make in TOPICS.items() if topic in (None, name)]


def _components() -> Table:
    from esmdriver.namelist.values import SourceSettings

    rows = []
    for name in registry.component_types():
        try:
            component = registry.component_class(name)
        except ValueError as error:
            problem = str(error)
            rows.append([name, "broken", problem[0].upper() + problem[1:]])
            continue
        if issubclass(component.Settings, SourceSettings):
            kind = "source"
        else:
            kind = "trainable model" if hasattr(component, "Learner") else "model"
        description = component.__doc__ or sys.modules[component.__module__].__doc__ or ""
        rows.append([name, kind, description.strip().partition("\n")[0]])
    return ["component type", "kind", "what it is"], rows


def _fields() -> Table:
    from esmdriver.fields import FIELDS, FURTHER_FIELDS, ON_LEVELS, table_field

    rows = []
    on_levels = [table_field(f"{letter}500") for letter in ON_LEVELS]
    for field in [*FIELDS.values(), *FURTHER_FIELDS.values(), *on_levels]:
        low, high = field.physical_range
        description = f"{field.long_name}, by depth" if field.layered else field.long_name
        if field in on_levels:
            description += ", or at any other level"
        rows.append([field.name, field.units, description, field.standard_name, f"{low:g} to {high:g}"])
    return ["field", "units", "what it is", "CF standard name", "possible values"], rows


def _regions() -> Table:
    from esmdriver.namelist.regions import REGIONS

    rows = []
    for name, (south, north, west, east) in REGIONS.items():
        latitudes = f"{_degrees(south, 'N', 'S')} to {_degrees(north, 'N', 'S')}"
        longitudes = f"{_degrees(west, 'E', 'W')} to {_degrees(east, 'E', 'W')}"
        rows.append([name, "all" if north - south == 180 else latitudes, "all" if east - west == 360 else longitudes])
    return ["region", "latitudes", "longitudes"], rows


def _degrees(value: float, positive: str, negative: str) -> str:
    """Returns a latitude or a longitude as in `20S` or `120E`."""
    if value == 0:
        return "0"
    return f"{abs(value):g}{positive if value > 0 else negative}"


def _indices() -> Table:
    from esmdriver.history.indices import INDICES

    return ["index", "what it is"], [[name, str(index["long_name"])] for name, index in INDICES.items()]


def _data() -> Table:
    rows = []
    for name, path in sorted(registry.builtin_files().items()):
        describe = {".safetensors": _describe_weights, ".csv": _describe_table, ".nc": _describe_data}[path.suffix]
        rows.append([registry.BUILTIN + name, *describe(path)])
    return ["built-in data", "grid", "records", "what it is"], rows


def _describe_weights(path: Path) -> list[str]:
    """Returns the grid, the records (none) and the description of a file of weights."""
    from esmdriver import weights

    _, card, _ = weights.read(str(path))
    recipe = card.get("model", {}).get("recipe", {})
    return [str(recipe.get("grid", "-")), "-", f"Weights for {card['type']}. {card['about']}"]


def _describe_table(path: Path) -> list[str]:
    """Returns the grid (none), the records and the description of a table, whose first line is a comment."""
    comment, _, *rows = path.read_text().splitlines()
    return ["-", f"{len(rows)} rows", comment.lstrip("# ")]


def _describe_data(path: Path) -> list[str]:
    """Returns the grid, the records and the description of a NetCDF file."""
    import netCDF4

    with netCDF4.Dataset(path) as file:
        maps = [name for name, variable in file.variables.items() if variable.ndim > 1 and "bnds" not in name]
        source = getattr(file, "source", "not stated")
        for name, other in registry.builtin_files().items():  # A user knows these files only by their built-in names.
            source = re.sub(rf"(?<![\w-]){re.escape(other.name)}", registry.BUILTIN + name, source)
        return [_grid_of(file), _records_of(file), f"Holds {', '.join(maps)}. Source: {source}"]


def _grid_of(file: "netCDF4.Dataset") -> str:
    """Returns the spacing of a file's longitudes."""
    longitudes = file.variables.get("lon")
    if longitudes is None or longitudes.ndim != 1 or len(longitudes) < 2:
        return "-"
    return f"{abs(longitudes[1] - longitudes[0]):g}deg"


def _records_of(file: "netCDF4.Dataset") -> str:
    """Returns how frequent a file's records are, and the dates that they cover."""
    import cftime

    time = file.variables.get("time")
    if time is None or time.size < 2:
        return "-"
    edges = file[time.bounds][:].ravel() if hasattr(time, "bounds") else time[:]
    calendar = getattr(time, "calendar", "standard")
    first, second, begins, ends = cftime.num2date([time[0], time[1], edges[0], edges[-1]], time.units, calendar)
    hours = (second - first).total_seconds() / 3600
    frequency = "monthly" if 28 * 24 <= hours <= 31 * 24 else f"every {hours:g}h"
    records = f"{frequency}, {begins.strftime('%Y-%m-%d')} to {ends.strftime('%Y-%m-%d')}"
    if (ends.year - begins.year, ends.month, ends.day) == (1, begins.month, begins.day):
        records += "; `type: climatology` repeats it every year"
    return records


TOPICS: dict[str, Callable[[], Table]] = {
    "components": _components,
    "fields": _fields,
    "regions": _regions,
    "indices": _indices,
    "data": _data,
}
