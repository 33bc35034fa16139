"""What `prepare` makes: variables on one grid, each of which can compute any block of its records."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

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
    probe: Callable[[], None]  # Refuses a source whose last record has holes, before all others are read.
    read_with: str  # The same name for a vector's two components, which are made from the same records.
    source_times: np.ndarray | None  # The end of each of the source's records, if it depends on those alone.


@dataclass(frozen=True)
class Product:
    """The content of one prepared store."""

    kind: str  # `climatology`, `cache` or `training`.
    comment: str
    calendar: Calendar
    grid: Grid
    variables: list[Variable]
    inputs: dict[str, str]  # The fingerprint of each file that it is made from.

    @property
    def counts(self) -> dict[str, int]:
        """The number of records of each variable."""
        return {variable.field.name: len(variable.bounds) for variable in self.variables}

    @property
    def start(self) -> int:
        """The time at which its first record begins."""
        return min(int(variable.bounds[0, 0]) for variable in self.variables)

    @property
    def end(self) -> int:
        """The time at which its last record ends."""
        return max(int(variable.bounds[-1, 1]) for variable in self.variables)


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
    land = torch.tensor(land_of(regridded) if is_state else False)
    is_plain = not any(part.editor or part.sequel for part in regridded.source_fields)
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
        probe=partial(regridded.probe, *windows[-1]),
        read_with=regridded.source_fields[0].field.name,
        source_times=source_field.series.bounds[:, 1] if is_plain else None,
    )


def land_of(regridded: RegriddedField) -> np.ndarray:
    """Returns where a state has no value, as `([depth,] cell)`."""
    return regridded.remapping.wet_share < 0.5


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
