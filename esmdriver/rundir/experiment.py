"""What makes an experiment, and the one way in which two pieces of work are compared."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from esmdriver.errors import InputError


def experiment_of(namelist: Mapping[str, Any], models: Collection[str]) -> dict[str, Any]:
    """Returns all in a resolved namelist that decides a run's states. `models` are the names of its models."""
    return {
        "run": {key: namelist["run"][key] for key in ("start", "calendar")},
        "edits": dict(enumerate(namelist["edits"])),
        "ensemble": namelist["ensemble"],
        "components": namelist["components"],
        "the order of the models": [name for name in namelist["components"] if name in models],
    }


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields each key under which two nested settings differ, with its two values."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and old and isinstance(old[0], Mapping):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new


def require_same(place: object, before: Mapping[str, Any], now: Mapping[str, Any], free: Iterable[str]) -> None:
    """Refuses a namelist that differs from the stored one in any key but the `free` ones."""
    prefixes = tuple(f"{key}." for key in free)
    changed = [(key, old, new) for key, old, new in differences(before, now) if not f"{key}.".startswith(prefixes)]
    if changed:
        keys = "; ".join(f"{key} was {json.dumps(old)} and is now {json.dumps(new)}" for key, old, new in changed)
        raise InputError(f"{place} was started with another namelist: {keys}. Undo that, or write somewhere else.")
