"""The names and the folders of a sweep's points and of a campaign's starts."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

Labels = Mapping[str, Sequence[str]]  # Those of each axis.


def number_in(label: str) -> float | None:
    """Returns the number that a label spells, if any."""
    return float(label) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", label) else None


def coordinate_of(labels: Sequence[str]) -> list[Any]:
    """Returns an axis's labels as its coordinate: whole numbers or any numbers, if they all are, and otherwise text."""
    numbers = [number_in(label) for label in labels]
    if None in numbers:
        return list(labels)
    return [int(label) for label in labels] if all(label.lstrip("-").isdecimal() for label in labels) else numbers


def name_of(point: Mapping[str, str]) -> str:
    """Returns the name of the point with these labels, such as `wind=0.8/model=a`. It is also its folder's."""
    return "/".join(f"{axis}={quote(label, safe='')}" for axis, label in point.items())


def points_of(labels: Labels) -> dict[str, dict[str, str]]:
    """Returns each point's label on each axis, by its name. The last axis varies fastest."""
    points = (dict(zip(labels, combination)) for combination in itertools.product(*labels.values()))
    return {name_of(point): point for point in points}


def folder_of_point(sweep: str | Path, name: str) -> Path:
    """Returns the directory of a point's run or campaign."""
    return Path(sweep, "sweep", name)


def folder_of(campaign: str | Path, start: str) -> Path:
    """Returns the directory of a campaign's run from one start."""
    return Path(campaign, "starts", start.replace(":", ""))
