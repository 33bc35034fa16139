"""`list`: the names that a namelist can use."""

import sys
from collections.abc import Callable
from pathlib import Path

from esmdriver import registry
from esmdriver.errors import InputError, suggest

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
        component = registry.component_class(name)
        if issubclass(component.Settings, SourceSettings):
            kind = "source"
        else:
            kind = "trainable model" if hasattr(component, "Learner") else "model"
        description = component.__doc__ or sys.modules[component.__module__].__doc__ or ""
        rows.append([name, kind, description.partition("\n")[0].removeprefix(f"`{name}`: ")])
    return ["component type", "kind", "what it is"], rows


def _fields() -> Table:
    from esmdriver.fields import FIELDS

    rows = []
    for field in FIELDS.values():
        low, high = field.physical_range
        description = f"{field.long_name}, by depth" if field.layered else field.long_name
        rows.append([field.name, field.units, description, field.standard_name, f"{low:g} to {high:g}"])
    return ["field", "units", "what it is", "CF standard name", "possible values"], rows


def _regions() -> Table:
    from esmdriver.namelist.regions import REGIONS, named_region

    boxes = {name: named_region(name) for name in REGIONS}
    rows = [[name, "{:g} to {:g}".format(*box.lat), "{:g} to {:g}".format(*box.lon)] for name, box in boxes.items()]
    return ["region", "latitudes", "longitudes"], rows


def _indices() -> Table:
    from esmdriver.history.indices import INDICES

    return ["index", "what it is"], [[name, str(index["long_name"])] for name, index in INDICES.items()]


def _data() -> Table:
    files = sorted(registry.builtin_files().items())
    return ["built-in data", "what it is"], [[registry.BUILTIN + name, _describe(path)] for name, path in files]


def _describe(path: Path) -> str:
    """Returns what a file of weights or of data says of itself."""
    import netCDF4

    from esmdriver import weights

    if path.suffix == ".safetensors":
        _, card, _ = weights.read(str(path))
        return f"Weights for {card['type']}. {card['about']}"
    with netCDF4.Dataset(path) as file:
        maps = [name for name, variable in file.variables.items() if variable.ndim > 1 and "bnds" not in name]
        return f"Holds {', '.join(maps)}. Source: {getattr(file, 'source', 'not stated')}"


TOPICS: dict[str, Callable[[], Table]] = {
    "components": _components,
    "fields": _fields,
    "regions": _regions,
    "indices": _indices,
    "data": _data,
}
