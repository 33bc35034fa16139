"""The section `sweep`. Each combination of its axes' values is a point, and each point an ordinary namelist."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from pydantic import Field, field_validator

from esmdriver.errors import InputError
from esmdriver.namelist import text
from esmdriver.namelist.points import number_in, points_of
from esmdriver.namelist.values import Named, Settings, validate

MAX_POINTS = 10_000
MAX_LABEL = 100  # Characters, once it is a folder's name.

# What all points share, and the plain names that output, comparisons and scores already use.
_SHARED_KEYS = re.compile(
    r"run|run\.(directory|calendar)|(run\.start|sweep|extends|prepare)(\..*)?|compute(?!\.(precision|kernels)$).*"
)
_TAKEN = re.compile(
    r"(init_|lead_)?time|member|depth(_\d+)?|lat|lon|cell|crs|bnds|wet_area|statistic|region|side|sample"
    r"|field|lead|forecast|rank|wavenumber|of|bound|quantity|starts|probability|rmse|mae|bias|acc|pearson|ssim|crps"
    r"|spread|spectrum"
)


class SweepAxis(Settings):
    """One key of the namelist, with the values that it takes in turn."""

    key: str = Field(min_length=1, description="as for `--set`, such as `edits.0.scale`")
    values: Any = Field(description="a list, a mapping from labels to values, or a range with `from`, `to` and `every`")

    @field_validator("key")
    @classmethod
    def _check_key(cls, key: str) -> str:
        if _SHARED_KEYS.fullmatch(key):
            raise ValueError(f"{key} is the same for a whole sweep. For several starts, give 'run.start' a list")
        return key

    @field_validator("values")
    @classmethod
    def _label_values(cls, values: Any) -> dict[str, Any]:
        """A list's single values are their own labels. Otherwise they are numbered from 0."""
        if not isinstance(values, list | Mapping) or not values:
            raise ValueError("this takes a list of values, or a mapping from labels to values")
        if isinstance(values, Mapping) and {"from", "to"} <= values.keys():
            values = _numbers_in_range(values)
        if isinstance(values, Mapping):
            labels = [_as_label(label) for label in values]
            values = list(values.values())
        elif all(isinstance(value, str) for value in values):
            labels = [_as_label(value) for value in values]
        else:
            labels = [str(number) for number in range(len(values))]
        for label in labels:
            if labels.count(label) > 1:
                raise ValueError(f"'{label}' is listed twice")
            if not 0 < len(quote(label, safe="")) <= MAX_LABEL:
                raise ValueError(
                    f"'{label}' is too long or too short for a label. Give 'values' as a mapping of labels"
                )
        return dict(zip(labels, values))


class _Sweep(Settings):
    sweep: Named[SweepAxis] = {}


def _numbers_in_range(given: Mapping[str, Any]) -> list[str]:
    """Returns the numbers from one to another, in decimal arithmetic, so that 0.1 and 0.2 make 0.3."""
    if given.keys() != {"from", "to", "every"} or any(number_in(str(value)) is None for value in given.values()):
        raise ValueError("a range takes three numbers: 'from', 'to' and 'every'")
    first, last, every = (Decimal(given[key]) for key in ("from", "to", "every"))
    if every <= 0 or not 0 <= (last - first) / every < MAX_POINTS:
        raise ValueError(f"a range goes up by 'every', and holds from 1 to {MAX_POINTS:,} values")
    return [_as_label(str(first + k * every)) for k in range(int((last - first) / every) + 1)]


def _as_label(value: str) -> str:
    """A number has one spelling, so that 1 and 1.0 are the same point."""
    number = number_in(value)
    return str(value) if number is None else f"{number:.15g}"


def take_axes(tree: text.Section) -> dict[str, SweepAxis]:
    """Takes the section `sweep` out of a namelist's tree, and returns its axes."""
    section = text.copy_of(tree, only="sweep")
    tree.pop("sweep", None)
    axes = validate(_Sweep, section).sweep
    where = section.origin.label
    for name in axes:
        if _TAKEN.fullmatch(name) or not name.isidentifier():
            raise InputError(
                f"{where}: sweep.{name}: an axis needs a plain name that output does not use, such as my_{name}."
            )
    keys = [axis.key for axis in axes.values()]
    for earlier, later in itertools.combinations(keys, 2):
        if f"{earlier}.".startswith(f"{later}."):
            raise InputError(
                f"{where}: sweep: the axis of {later} would undo that of {earlier}. Put it first, or drop one."
            )
    if math.prod(len(axis.values) for axis in axes.values()) > MAX_POINTS:
        raise InputError(f"{where}: a sweep may have at most {MAX_POINTS:,} points.")
    return axes


def require_not_swept(overrides: Iterable[str], axes: Mapping[str, SweepAxis]) -> None:
    """Refuses a `--set` of a key to which an axis would then give other values."""
    for key in (override.partition("=")[0].strip() for override in overrides):
        for name, axis in axes.items():
            if key == axis.key:
                raise InputError(f"--set {key}: the axis '{name}' gives that its values. Set sweep.{name}.values.")


def trees_of_points(tree: text.Section, axes: Mapping[str, SweepAxis]) -> Iterator[tuple[str, text.Section]]:
    """Yields the name and the namelist of each point."""
    for name, point in points_of({axis: list(own.values) for axis, own in axes.items()}).items():
        own_tree = text.copy_of(tree)
        for axis, label in point.items():
            origin = text.Origin(f"{tree.origin.label}: sweep.{axis}", tree.origin.folder)
            text.set_key(own_tree, axes[axis].key, text.copy_of(axes[axis].values[label]), origin)
        yield name, own_tree
