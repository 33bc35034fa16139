"""The arguments of `score` and `compare`. Text in braces is read as it would be in a namelist."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from esmdriver.namelist import text
from esmdriver.namelist.regions import REGIONS
from esmdriver.namelist.values import Settings, validate

S = TypeVar("S", bound=Settings)

Regions = str | Sequence[str] | Mapping[str, Any]


def _read(value: Any, label: str) -> Any:
    braced = isinstance(value, str) and value.lstrip().startswith("{")
    return text.parse(value, label, Path.cwd(), lines=False) if braced else value


def source(given: Any) -> Any:
    """A path stands for `{path: PATH}`."""
    given = _read(given, "--truth")
    return given if isinstance(given, Mapping) or given == "climatology" else {"path": given}


def regions(given: Regions) -> dict[str, Any]:
    """Each is a name, a mask file, or `LABEL=REGION`."""
    if isinstance(given, Mapping):
        return dict(given)
    found = {}
    for number, entry in enumerate([given] if isinstance(given, str) else given, 1):
        label, _, region = (
            entry.partition("=") if "=" in entry.partition("{")[0] and not os.path.exists(entry) else ("", "", entry)
        )
        if region not in REGIONS and os.path.exists(region):
            found[label or f"mask{number}"] = {"mask": region}
        else:
            found[label or (region if region in REGIONS else f"region{number}")] = _read(region, "--region")
    return found


def validated(schema: type[S], given: Mapping[str, Any], calendar: str = "standard") -> S:
    tree = text.from_mapping({key: _read(value, f"--{key}") for key, value in given.items()}, "the arguments")
    return validate(schema, tree, calendar)
