"""Refuses a threshold whose answer would not be the one that was meant."""

import json
from pathlib import Path
from typing import Any

from esmdriver.clock import DAY
from esmdriver.errors import InputError
from esmdriver.fields import FIELDS, Field, conversion
from esmdriver.files import is_url
from esmdriver.namelist.output import Diagnostic
from esmdriver.namelist.values import SourceSettings
from esmdriver.rundir import ownership

SHORTEST_MONTH = 28 * DAY


def possible_range(field: Field) -> tuple[float, float]:
    """Returns the least and the greatest value that a field can have, in its own units."""
    known = FIELDS.get(field.name, field)
    low = max(known.bounds[0], known.physical_range[0])
    high = min(known.bounds[1], known.physical_range[1])
    scale, offset = conversion(known.units, field.units, field.name)
    return low * scale + offset, high * scale + offset


def require_within(label: str, diagnostic: Diagnostic, field: Field, low: float, high: float) -> None:
    """Refuses a limit that every value from `low` to `high` passes, or that none does."""
    idle = None
    if diagnostic.at_least is not None and not low < diagnostic.at_least <= high:
        idle = f"at_least: {diagnostic.at_least:g}"
    if diagnostic.at_least == low and diagnostic.below is not None:  # The lowest of a set of classes.
        idle = None
    if diagnostic.above is not None and not low <= diagnostic.above < high:
        idle = f"above: {diagnostic.above:g}"
    if diagnostic.below is not None and not low < diagnostic.below <= high:
        idle = f"below: {diagnostic.below:g}"
    if idle:
        units = "as a fraction" if field.units == "1" else f"in {field.units}"
        raise InputError(
            f"{label}: '{idle}' has the same answer for every value, since the {field.long_name} lies between "
            f"{low:g} and {high:g}. Give the threshold {units}."
        )


def require_quantile_of_frames(label: str, source: SourceSettings, frame_length: int) -> None:
    """Refuses a quantile of monthly means as the threshold of shorter frames, which vary more and pass it too often."""
    if frame_length >= SHORTEST_MONTH:
        return
    for path in getattr(source, "path", None) or ():
        prepare = _how_prepared(path)
        if prepare.get("climatology") == "monthly" and prepare.get("quantile"):
            raise InputError(
                f"{label}: {path} is a quantile of monthly means. The threshold is applied to each of the model's "
                "frames, which vary more than months do, so it would be passed too often. "
                "Prepare the quantile with 'climatology: daily'."
            )


def require_heatwave_sources(label: str, diagnostic: Diagnostic) -> None:
    """Refuses a prepared mean as a heatwave's threshold, and a prepared quantile as its climatology."""
    for key, source, is_quantile in (("heatwave", diagnostic.heatwave, True), ("anomaly", diagnostic.anomaly, False)):
        for path in getattr(source, "path", None) or ():
            prepare = _how_prepared(path)
            if prepare.get("climatology") and bool(prepare.get("quantile")) != is_quantile:
                raise InputError(
                    f"{label}.{key}: {path} is a {'mean' if is_quantile else 'quantile'}. "
                    "'heatwave' takes the store that was prepared with a 'quantile', and 'anomaly' the one without."
                )


def _how_prepared(path: str) -> dict[str, Any]:
    """Returns the section `prepare` that a store was made with. It is empty for any other data."""
    is_store = path.rstrip("/").endswith(".zarr") if is_url(path) else Path(path, "zarr.json").is_file()
    attrs = ownership.attributes_of(path) if is_store else None
    return json.loads(attrs["esmdriver_namelist"])["prepare"] if attrs and "esmdriver_namelist" in attrs else {}
