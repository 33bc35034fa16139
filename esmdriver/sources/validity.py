"""Which of a file's values are data: CF's valid ranges and flags, and the field's physical range."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.fields import Field
from esmdriver.sources.header import Variable
from esmkernels.elementwise import any_outside

MOST_CODES = 8
_LIMITS = ("valid_range", "valid_min", "valid_max")


@dataclass(frozen=True)
class _Packing:
    """How a variable's values are stored, and the type that xarray unpacked them to."""

    stored: np.dtype
    unpacked: np.dtype
    scale: float
    offset: float
    is_unsigned: bool

    @property
    def tolerance(self) -> float:
        """By how much unpacking may have moved a value."""
        return 0 if self.stored.kind == "f" else abs(self.scale) / 2

    def unpack(self, attrs: Mapping[Any, Any], key: str) -> np.ndarray:
        """Returns an attribute's numbers in the units of the unpacked values."""
        numbers = np.atleast_1d(attrs[key])
        is_packed = self.stored.kind != "f" and (numbers.dtype.kind != "f" or key == "flag_values")
        if not is_packed:
            return numbers.astype(self.unpacked)
        if self.is_unsigned:
            numbers = numbers.astype(int) % (1 << 8 * self.stored.itemsize)
        return numbers * self.scale + self.offset


def not_data(
    values: np.ndarray,
    attrs: Mapping[Any, Any],
    encoding: Mapping[Any, Any],
    use_ranges: bool,
    count: Callable[[], np.ndarray] | None = None,
) -> np.ndarray | None:
    """Returns where unpacked values are flags or lie outside the valid range, or None if nothing declares either.

    xarray has masked the fill values, and leaves these alone. If the values are a table, `count` tells how often each
    of them occurs in the data.
    """
    packing = _Packing(
        stored=np.dtype(encoding.get("dtype", values.dtype)),
        unpacked=values.dtype,
        scale=float(encoding.get("scale_factor", 1)),
        offset=float(encoding.get("add_offset", 0)),
        is_unsigned=str(encoding.get("_Unsigned")).lower() == "true",
    )
    masks = []
    limits = [key for key in _LIMITS if _is_number(attrs.get(key))] if use_ranges else []
    if limits:
        outside = np.zeros(values.shape, bool)
        for key in limits:
            numbers = packing.unpack(attrs, key)
            if key != "valid_max":
                outside |= values < numbers.min() - packing.tolerance
            if key != "valid_min":
                outside |= values > numbers.max() + packing.tolerance
        if _are_codes_or_outliers(values, outside, count() if count else None):
            masks.append(outside)
    if _is_number(attrs.get("flag_values")):
        masks += [abs(values - flag) <= packing.tolerance for flag in packing.unpack(attrs, "flag_values")]
    # xarray misses a code that was given in float64.
    if packing.stored == np.float32 and _is_number(encoding.get("missing_value")):
        codes = np.atleast_1d(encoding["missing_value"]).astype(np.float32)
        masks += [values == code for code in codes if code != encoding.get("_FillValue")]
    return np.any(masks, 0) if masks else None


def _is_number(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "iuf"


def _are_codes_or_outliers(values: np.ndarray, outside: np.ndarray, counts: np.ndarray | None) -> bool:
    """Where much of a record is invalid, in many different values, the range is from before a change of units."""
    if counts is None:
        is_rare = np.count_nonzero(outside) < 0.01 * values.size
    else:
        is_rare = counts[outside].sum() < 0.01 * counts.sum()
        outside = outside & (counts > 0)
    return bool(is_rare) or len(np.unique(values[outside])) <= MOST_CODES


def has_stale_ranges(time: Variable | None) -> bool:
    """Returns whether the time axis leaves its own valid range.

    Then, as in joined GLORYS files, all ranges are those of one day.
    """
    if time is None or time.values is None or not time.values.size:
        return False
    low = float(time.attrs.get("valid_min", "-inf"))
    high = float(time.attrs.get("valid_max", "inf"))
    return bool(time.flat.min() < low or time.flat.max() > high)


def require_physical(values: Tensor, field: Field, where: Callable[[int], str], name: str) -> None:
    """Refuses a record of the variable `name` that the field cannot have. `where` describes one of its values."""
    low, high = field.physical_range
    if not any_outside(values, low, high):
        return
    flat = values.numpy().reshape(-1)
    excess = np.fmax(low - flat, flat - high)
    worst = int(np.nanargmax(excess))
    impossible = flat[excess > 0]
    is_one_code = impossible.min() == impossible.max() and len(impossible) < np.count_nonzero(~np.isnan(flat))
    if is_one_code:
        cure = f"If that marks missing data, give 'variables: {{{field.name}: {{name: {name}, missing: VALUE}}}}'."
    else:
        cure = "Repair that record. If the values are on land, give the source a 'mask'."
    raise InputError(
        f"{where(worst)}. That makes {field.name} {flat[worst]:.6g} {field.units}, "
        f"where only {low:g} to {high:g} is possible. {cure}"
    )
