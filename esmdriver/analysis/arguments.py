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


def source(given: Any, option: str = "--truth") -> Any:
    """Returns a source as a namelist gives it. A path stands for `{path: PATH}`."""
    given = _parsed(given, option)
    return given if isinstance(given, Mapping) or given == "climatology" else {"path": given}


def regions(given: Regions) -> dict[str, Any]:
    """Returns regions by their labels. Each entry is a name, a mask file, or `LABEL=REGION`."""
    if isinstance(given, Mapping):
        return dict(given)
    found = {}
    for number, entry in enumerate([given] if isinstance(given, str) else given, 1):
        label, region = _split_label(entry)
        if region in REGIONS:
            found[label or region] = region
        elif os.path.exists(region):
            found[label or f"mask{number}"] = {"mask": region}
        else:
            found[label or f"region{number}"] = _parsed(region, "--region")
    return found


def validated(schema: type[S], given: Mapping[str, Any], calendar: str = "standard") -> S:
    """Returns the arguments as settings, or raises the `InputError` that a namelist with them would."""
    parsed = {key: _parsed(value, f"--{key}") for key, value in given.items()}
    return validate(schema, text.from_mapping(parsed, "the arguments"), calendar)


def _parsed(value: Any, label: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return text.parse(value, label, Path.cwd(), lines=False)
    return value


def _split_label(entry: str) -> tuple[str, Any]:
    """Returns the label, which may be empty, and the region. An `=` in braces or in a file's name ends no label."""
    before_braces, _, _ = entry.partition("{")
    if "=" not in before_braces or os.path.exists(entry):
        return "", entry
    label, _, region = entry.partition("=")
    return label, region
