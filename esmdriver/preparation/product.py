"""What `prepare` makes: variables on one grid, each of which can compute any block of its records."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import Calendar
from esmdriver.component import Depth, Setup
from esmdriver.coupler.edits import Edit, require_effect
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import FIELDS, Field, field_of, own_field
from esmdriver.grids.shapes import Grid
from esmdriver.namelist.prepare import PrepareSettings

BLOCK = 16  # Records in a task.


@dataclass(frozen=True)
class Variable:
    """One field of a product."""

    field: Field
    depth: Depth
    members: int
    bounds: np.ndarray  # `(record, 2)`
    is_mean: bool  # Otherwise a record is the instant at the end of its bounds.
    compute: Callable[[range], Iterator[Tensor]]  # Yields a block's records, each as `(member, [depth,] cell)`.
    blocks: list[range]


@dataclass(frozen=True)
class Product:
    """The content of one prepared store."""

    kind: str  # `climatology`, `cache` or `training`.
    comment: str
    calendar: Calendar
    grid: Grid
    variables: list[Variable]
    inputs: dict[str, str]  # The fingerprint of each file that it is made from.


def variable_from(
    regridded: RegriddedField, depth: Depth, bounds: Sequence[Sequence[int]], *, is_mean: bool, is_state: bool = False
) -> Variable:
    """Returns the variable that reads a source at each of `bounds`, once it is known that the source covers them.

    An ocean's state has NaN on land, and is read as an initial state is, with nothing from later months.
    """
    source_field = regridded.source_field
    windows = [(start if is_mean else end, end) for start, end in bounds]
    if problem := source_field.lack(windows[0][0], windows[-1][1]):
        raise InputError(f"{problem}. Prepare only the dates that the data cover.")
    regridded.probe(*windows[-1])
    land = torch.tensor(regridded.remapping.wet_share < 0.5 if is_state else False)
    smooth = not (is_state and source_field.series.dated)

    def compute(block: range) -> Iterator[Tensor]:
        for record in block:
            yield regridded.read(*windows[record], smooth).masked_fill(land, torch.nan)

    return Variable(
        field=source_field.field,
        depth=depth,
        members=source_field.series.members,
        bounds=np.array(bounds),
        is_mean=is_mean,
        compute=compute,
        blocks=[range(first, min(first + BLOCK, len(windows))) for first in range(0, len(windows), BLOCK)],
    )


def field_named(name: str, readers: Sequence[Reader]) -> Field:
    """Returns the field that a recipe means by a name. A pure number under a further field's name is its own."""
    field = field_of(name)
    own = own_field(name)
    with suppress(InputError):  # The variable has other units.
        if field.tentative and any(reader.source_field(own) for reader in readers):
            return own
    return field


def open_forcing(
    prepare: PrepareSettings, setup: Setup, names: Sequence[str] | None
) -> tuple[Reader, list[SourceField]]:
    """Returns the reader of `prepare.forcing`, and some of its fields with their edits.

    With no `names`, those are all the standard atmospheric fields that it has.
    """
    if prepare.forcing is None:
        raise InputError("prepare.forcing: this key is required.")
    reader = Reader(prepare.forcing, setup)
    edits = [Edit(number, given, setup) for number, given in enumerate(prepare.edits)]
    of_forcing = [edit for edit in edits if edit.settings.target == "forcing"]
    wanted = names or [field.name for field in FIELDS.values() if not field.marine]
    found = {}
    for name in wanted:
        if source_field := reader.source_field(field_named(name, [reader]), of_forcing):
            found[name] = source_field
    missing = [name for name in names or () if name not in found]
    if missing or not found:
        raise InputError(
            f"prepare.forcing has no {missing[0] if missing else 'known field'}. "
            "Name it under 'variables', or give a 'fallback'."
        )
    require_effect(edits, setup.start, setup.stop)
    reader.require_known({*FIELDS, *wanted})
    reader.require_used("prepare.forcing")
    return reader, list(found.values())
