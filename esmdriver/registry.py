"""Finds what installed packages offer: component types, and the files that `builtin:NAME` stands for."""

import logging
from functools import cache
from importlib import resources
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any

from esmdriver.errors import InputError, suggest

BUILTIN = "builtin:"

log = logging.getLogger("esmdriver")


@cache
def _group(name: str) -> EntryPoints:
    return entry_points(group=f"esmdriver.{name}")


def component_types() -> list[str]:
    """Returns the names that a namelist can give as a component's `type`."""
    return sorted(_group("components").names)


def component_class(name: str) -> Any:
    """Imports and returns the class of a component's `type`, or raises a `ValueError` that says why it cannot."""
    found = {entry.value: entry for entry in _group("components").select(name=name)}
    if not found:
        raise ValueError(f"there is no component of type '{name}'. {suggest(name, component_types())}")
    if len(found) > 1:
        raise ValueError(f"two installed packages offer the type '{name}': {' and '.join(found)}")
    (entry,) = found.values()
    problem = f"the type '{name}' cannot be loaded from {entry.value}"
    try:
        component = entry.load()
    except Exception as error:  # Importing another package's module can raise anything.
        raise ValueError(f"{problem} ({type(error).__name__}: {error}). Repair or uninstall its package.") from error
    if not hasattr(component, "Settings"):
        raise ValueError(f"{problem}, which has no class 'Settings'. Repair or uninstall its package.")
    return component


def build(settings: Any, setup: Any) -> Any:
    """Returns the source or model that a component's settings describe."""
    return component_class(settings.type)(settings, setup)


@cache
def _builtin_folders() -> list[Path]:
    folders = []
    for entry in _group("builtin"):
        try:
            folders.append(Path(str(resources.files(entry.value))))
        except Exception as error:  # This imports the package.
            log.warning("The built-in data of %s are left out (%s: %s).", entry.value, type(error).__name__, error)
    return folders


def builtin_files() -> dict[str, Path]:
    """Returns the data and weights that installed packages ship, by their names after `builtin:`."""
    paths = (path for folder in _builtin_folders() for path in folder.iterdir())
    return {path.stem: path for path in paths if path.suffix in (".nc", ".safetensors")}


def locate(location: str) -> str:
    """Returns the path behind `builtin:NAME`. Any other location stays as it is."""
    if not location.startswith(BUILTIN):
        return location
    files = builtin_files()
    name = location.removeprefix(BUILTIN)
    if name not in files:
        raise InputError(f"There is no {location}. {suggest(name, files)}")
    return str(files[name])
