"""Finds component types, installed or registered, and the files that `builtin:NAME` stands for."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any

from esmdriver.errors import InputError, RunError, suggest
from esmdriver.utils import user_code

BUILTIN = "builtin:"

log = logging.getLogger("esmdriver")


@dataclass(frozen=True)
class PluginFile:
    """A file of `--plugin`, as it was read."""

    path: str
    source: bytes


@dataclass(frozen=True)
class Plugin:
    """A component type that `register` has added."""

    given: Any  # What the user registered.
    component: type  # The same, or the class that runs it if that is a torch module.
    file: PluginFile | None  # None if it is from a script or a notebook.

    def checksum(self) -> str:
        """Returns the checksum of its code as that is now."""
        from esmdriver.utils.code_checksum import checksum_of_code

        return checksum_of_code(self.given)


plugins: dict[str, Plugin] = {}
running_file: PluginFile | None = None  # The file of `--plugin` that is being run just now.


@cache
def _group(name: str) -> EntryPoints:
    return entry_points(group=f"esmdriver.{name}")


def installed_types() -> set[str]:
    """Returns the component types that packages offer."""
    return _group("components").names


def component_types() -> list[str]:
    """Returns the names that a namelist can give as a component's `type`."""
    return sorted({*installed_types(), *plugins})


def component_class(name: str) -> Any:
    """Imports and returns the class of a component's `type`, or raises a `ValueError` that says why it cannot."""
    if name in plugins:
        return plugins[name].component
    found = {entry.value: entry for entry in _group("components").select(name=name)}
    if not found:
        raise ValueError(
            f"there is no component of type '{name}'. {suggest(name, component_types())} "
            "For one of your own, give its file with --plugin."
        )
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


def adapter(kind: str) -> Any:
    """Returns the function that makes a component's class of a name and another kind of model, such as `torch`."""
    for entry in _group("adapters").select(name=kind):
        return entry.load()
    raise InputError(f"No installed package can run a {kind} model. Install esmdriver again.")


def build(settings: Any, setup: Any) -> Any:
    """Returns the source or model that a component's settings describe."""
    require_no_running_file()
    if settings.type in plugins:
        return _build_plugin(plugins[settings.type], settings, setup)
    return component_class(settings.type)(settings, setup)


def _build_plugin(plugin: Plugin, settings: Any, setup: Any) -> Any:
    """Its code counts among its inputs, so that a run treats changed code as it does changed weights or data."""
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    code = {f"the plug-in '{settings.type}' ({python})": plugin.checksum()}
    with blaming_plugins(InputError):
        built = plugin.component(settings, setup)
    try:
        if hasattr(built, "series"):
            built.inputs = code | dict(built.inputs)
        else:
            built.spec = replace(built.spec, inputs=code | dict(built.spec.inputs))
    except (AttributeError, TypeError):
        raise InputError(
            f"'{settings.type}' must set self.spec to a Spec in __init__, or self.inputs if it is a source."
        ) from None
    return built


@contextmanager
def blaming_plugins(kind: type[RunError]) -> Iterator[None]:
    """Turns an exception from a plug-in's code in this block into an error of this kind, with the file and the line."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if plugins and (words := user_code.describe(error)):
            raise kind(words) from error
        raise


def require_no_running_file() -> None:
    """Refuses work that a file of `--plugin` starts, since each process of that work would start it again."""
    if running_file:
        raise InputError("a plug-in may not start a run. Put this under 'if __name__ == \"__main__\"'.")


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
    return {path.stem: path for path in paths if path.suffix in (".nc", ".csv", ".safetensors")}


def locate(location: str) -> str:
    """Returns the path behind `builtin:NAME`. Any other location stays as it is."""
    if not location.startswith(BUILTIN):
        return location
    files = builtin_files()
    name = location.removeprefix(BUILTIN)
    if name not in files:
        raise InputError(f"There is no {location}. {suggest(name, files)}")
    return str(files[name])
