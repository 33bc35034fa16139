"""Follows a piece of work that has been moved or copied, together with the files around it."""

import glob
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any


def directory_in(namelist: Mapping[str, Any]) -> str | None:
    """Returns where a stored namelist says that its work is."""
    sections = (namelist.get(name) for name in ("run", "train"))
    return next((section.get("directory") for section in sections if isinstance(section, Mapping)), None)


def relocated(stored: Any, old: str, new: str, named: Collection[str] = ()) -> Any:
    """Returns stored data, with each path as it is now that the directory `old` is at `new`.

    A path has come along if something is now at the same place relative to the directory. Where `named`, the paths in
    today's namelist, has either the old or the new path, that one is meant.
    """

    def moved(path: str) -> str:
        candidate = os.path.normpath(os.path.join(new, os.path.relpath(path, old)))
        if path == old or candidate in named:
            return candidate
        exists = os.path.lexists(candidate) or next(glob.iglob(candidate, recursive=True), None)
        return candidate if exists and path not in named else path

    def visit(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {visit(key): visit(item) for key, item in value.items()}
        if isinstance(value, list):
            return [visit(item) for item in value]
        is_path = isinstance(value, str) and os.path.isabs(value) and "\n" not in value
        return moved(value) if is_path else value

    return stored if old == new else visit(stored)


def texts_in(value: Any) -> Iterator[str]:
    """Yields every text among the values of nested mappings and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
