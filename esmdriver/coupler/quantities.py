"""Which fields an edit changes, given that several of them describe one physical quantity.

The wind is a vector, `u10` and `v10`, with gusts that make its mean speed `ws10` more than the vector's length.
`sst` is the top level of `thetao`. Every other field is a quantity by itself, but one that a source derives, such as
`hfds`, follows its ingredients.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.namelist.edits import EditSettings
from esmkernels.elementwise import speed

VECTOR = frozenset({"u10", "v10"})
WIND = VECTOR | {"ws10"}
SEA_TEMPERATURE = frozenset({"sst", "thetao"})


def quantity_of(name: str) -> frozenset[str]:
    """Returns all the fields that describe the same quantity as this one."""
    for names in (WIND, SEA_TEMPERATURE):
        if name in names:
            return names
    return frozenset({name})


def require_meaning(edit: EditSettings, label: str) -> None:
    """Refuses an edit that asks for one thing of the wind's vector and for another of its speed."""
    named = WIND.intersection(edit.fields)
    if "ws10" not in named:
        return
    if edit.add is not None and named & VECTOR:
        raise InputError(
            f"{label} adds to both the wind's components and its speed, and each decides the other. "
            "List ws10 alone to change the speed, or only the components to add a wind from one direction."
        )
    if len(named) == 2:
        raise InputError(
            f"{label} changes the wind's speed and only one of its components, which cannot both hold. "
            "List ws10 alone to change the whole wind, or the component alone, and the speed will follow."
        )
    if isinstance(edit.scale, float) and 1 + edit.weight * (edit.scale - 1) < 0:
        raise InputError(f"{label} would make the wind's speed negative. To reverse the wind, list only u10 and v10.")


def direct_fields(edit: EditSettings) -> frozenset[str]:
    """Returns the fields to which the edit's `add`, `scale` or `replace` is applied, once each."""
    names = frozenset(edit.fields)
    if edit.add is None and ("ws10" in names or names >= VECTOR):
        names |= WIND
    if names & SEA_TEMPERATURE:
        names |= SEA_TEMPERATURE
    return names


def following_fields(edit: EditSettings) -> frozenset[str]:
    """Returns the parts of the wind that are worked out from the edited ones: the speed, or else the vector."""
    direct = direct_fields(edit)
    if "ws10" in direct:
        return VECTOR - direct
    if direct & VECTOR:
        return frozenset({"ws10"})
    return frozenset()


def follow(name: str, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> Tensor:
    """Returns a part of the wind after the others were edited. Cells in which they are unchanged keep their bits."""
    return _speed_with_same_gusts(before, after) if name == "ws10" else _in_same_direction(name, before, after)


def follow_ingredients(
    name: str,
    parts: Sequence[str],
    derive: Callable[..., Tensor],
    before: Mapping[str, Tensor],
    after: Mapping[str, Tensor],
) -> Tensor:
    """Returns a derived field after its `parts` were edited. It keeps what earlier edits of itself have done."""
    old = derive(*(before[part] for part in parts))
    new = derive(*(after[part] for part in parts))
    return torch.where(new == old, before[name], new + (before[name] - old))


def _speed_with_same_gusts(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> Tensor:
    old_length = speed(before["u10"], before["v10"]).double()
    new_length = speed(after["u10"], after["v10"]).double()
    gust_variance = before["ws10"].double().square() - old_length.square()
    new_speed = (new_length.square() + gust_variance).clamp(min=0).sqrt().float()
    return torch.where(new_length == old_length, before["ws10"], new_speed)


def _in_same_direction(component: str, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> Tensor:
    # Packing can leave a stored speed below the vector's length. A calm has no direction, and stays as it is.
    old_speed = before["ws10"].maximum(speed(before["u10"], before["v10"]))
    factor = 1 + (after["ws10"] - before["ws10"]) / old_speed
    return torch.where(old_speed == 0, before[component], before[component] * factor)
