"""Words for the ways in which a run's forcing is not simply its main source's."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

_DEFAULTS = {"weight": 1.0, "ramp": "0s", "target": "forcing", "taper": 0.0, "regrid": "conservative"}


def describe_changes(fallbacks: Mapping[str, str], edits: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a line for each field that comes from a fallback, and one for each edit."""
    lines = [f"{field} comes from the fallback: {origin}." for field, origin in fallbacks.items()]
    for number, edit in enumerate(edits):
        shown = _without_defaults(edit)
        text = yaml.safe_dump(shown, default_flow_style=True, sort_keys=False, allow_unicode=True, width=1 << 20)
        lines.append(f"edits.{number}: {text.strip()}")
    return lines


def _without_defaults(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_defaults(own) for key, own in value.items() if own not in (_DEFAULTS.get(key), {}, [])}
