"""Which of a file's values are data: CF's valid ranges and flags, and the field's physical range."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.fields import Field
from esmdriver.sources.header import Variable

MOST_CODES = 8
_LIMITS = ("valid_range", "valid_min", "valid_max")


def not_data(
    values: np.ndarray, attrs: Mapping[Any, Any], encoding: Mapping[Any, Any], ranged: bool
) -> np.ndarray | None:
    """Where unpacked values are flags, or with `ranged` lie outside the valid range. None if nothing declares either.

    xarray has masked the fill values, and leaves these alone.
    """
    scale, offset = float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))
    stored = np.dtype(encoding.get("dtype", values.dtype))

    def unpacked(key: str) -> tuple[np.ndarray, float]:
        """An attribute's numbers in the units of the values, and by how much unpacking may have moved those."""
        numbers = np.atleast_1d(attrs[key])
        if stored.kind == "f" or (numbers.dtype.kind == "f" and key != "flag_values"):  # Then they are not packed.
            return numbers.astype(values.dtype), abs(scale) / 2 if stored.kind != "f" else 0
        if str(encoding.get("_Unsigned")).lower() == "true":
            numbers = numbers.astype(int) % (1 << 8 * stored.itemsize)
        return numbers * scale + offset, abs(scale) / 2

    masks = []
    if ranged and (limits := [key for key in _LIMITS if _is_number(attrs.get(key))]):
        outside = np.zeros(values.shape, bool)
        for key in limits:
            numbers, room = unpacked(key)
            if key != "valid_max":
                outside |= values < numbers.min() - room
            if key != "valid_min":
                outside |= values > numbers.max() + room
        if _are_codes_or_outliers(values[outside], values.size):
            masks.append(outside)
    if _is_number(attrs.get("flag_values")):
        flags, room = unpacked("flag_values")
        masks += [abs(values - flag) <= room for flag in flags]
    code: Any = encoding.get("missing_value")
    if stored == np.float32 and _is_number(code):  # xarray misses a code that was given in float64.
        masks += [values == own for own in np.atleast_1d(code).astype(np.float32) if own != encoding.get("_FillValue")]
    return np.any(masks, 0) if masks else None


def _is_number(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "iuf"


def _are_codes_or_outliers(invalid: np.ndarray, size: int) -> bool:
    """Where much of a record is invalid, in many different values, the range is from before a change of units."""
    return invalid.size < 0.01 * size or len(np.unique(invalid)) <= MOST_CODES


def has_stale_ranges(time: Variable | None) -> bool:
    """Whether the time axis leaves its own valid range. Then, as in joined GLORYS files, all ranges are one day's."""
    if time is None or time.values is None or not time.values.size:
        return False
    low, high = (float(time.attrs.get(key, limit)) for key, limit in (("valid_min", "-inf"), ("valid_max", "inf")))
    return bool(time.flat.min() < low or time.flat.max() > high)


def require_physical(values: Tensor, field: Field, where: Callable[[int], str], name: str) -> None:
    """Refuses a record of the variable `name` that the field cannot have. `where` describes one of its values."""
    low, high = field.physical_range
    flat = values.numpy().reshape(-1)
    if not (np.fmin.reduce(flat) < low or np.fmax.reduce(flat) > high):
        return
    beyond = np.fmax(low - flat, flat - high)
    worst = int(np.nanargmax(beyond))
    odd = flat[beyond > 0]
    if odd.min() == odd.max() and len(odd) < np.count_nonzero(~np.isnan(flat)):
        cure = f"If that marks missing data, give 'variables: {{{field.name}: {{name: {name}, missing: VALUE}}}}'."
    else:
        cure = "Repair that record. If the values are on land, give the source a 'mask'."
    raise InputError(
        f"{where(worst)}. That makes {field.name} {flat[worst]:.6g} {field.units}, "
        f"where only {low:g} to {high:g} is possible. {cure}"
    )
