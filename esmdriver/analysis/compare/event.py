"""How much more likely an event, such as `nino34 > 301`, is in the second run than in the first."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from esmdriver.analysis.compare import paired
from esmdriver.analysis.compare.contrast import Contrast
from esmdriver.errors import InputError, suggest
from esmdriver.fields import FIELDS, Field
from esmdriver.history.thresholds import possible_range

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_EVENT = re.compile(rf"\s*(?P<name>[\w.-]+)\s*(?P<operator>[<>]=?)\s*(?P<threshold>{_NUMBER})\s*")
_OPERATORS = {">": np.greater, ">=": np.greater_equal, "<": np.less, "<=": np.less_equal}


def event_probabilities(event: str, streams: Sequence[Contrast], level: float, coupled: bool) -> xr.Dataset:
    """Returns each member's value, the event's probability on each side, and their ratio with its interval."""
    match = _EVENT.fullmatch(event)
    if not match:
        raise InputError(f"'{event}' is not an event such as 'nino34 > 301' or 'ice_extent_south < 1.7e13'.")
    name = match["name"]
    threshold = float(match["threshold"])
    passes = _OPERATORS[match["operator"]]
    stream = next((stream for stream in streams if name in stream.member_means), None)
    if stream is None:
        known = [key for stream in streams for key in stream.member_means]
        raise InputError(f"The event needs '{name}' for each member, and no stream has that. {suggest(name, known)}")
    values = np.array(stream.member_means[name])  # `(run, member)`
    _require_plausible(name, threshold, values, stream.attributes[name])

    if coupled:
        first = passes(values[::2], threshold)
        second = passes(values[1::2], threshold)
        ratio, low, high = paired.ratio_of_seeds(first.mean(1), second.mean(1), level)
    else:
        first, second = (passes(side, threshold) for side in stream.samples(stream.member_means[name]))
        ratio, low, high = paired.ratio_of_members(first, second, level)

    described = {"event": f"{name} {match['operator']} {threshold:g}", "threshold": threshold, "period": stream.period}
    by_side = [values[::2].ravel(), values[1::2].ravel()]
    variables = {
        "event_values": (("side", "sample"), by_side, stream.attributes[name] | described),
        "probability": ("side", [first.mean(), second.mean()]),
        "probability_ratio": ratio,
        "probability_ratio_low": low,
        "probability_ratio_high": high,
    }
    return xr.Dataset(variables, {"side": ["first", "second"]})


def _require_plausible(name: str, threshold: float, values: np.ndarray, attrs: Mapping[str, str]) -> None:
    """Refuses a threshold that must have been meant in other units."""
    units = attrs["units"]
    if units == "K" and values.min() > 200 > threshold:
        raise InputError(f"{name} is in K and is not an anomaly. Give the event's threshold in K.")
    if name in FIELDS:
        low, high = possible_range(Field(name, units))
        if not low <= threshold <= high:
            raise InputError(f"{name} lies between {low:g} and {high:g}. Give the event's threshold in that range.")
