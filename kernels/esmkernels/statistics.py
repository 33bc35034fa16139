"""Statistics over the members of an ensemble, all from one pass through memory."""

import re
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from esmkernels.backends import dispatch
from esmkernels.memory import empty

MOMENTS = ("mean", "std", "min", "max")
SCORES = ("crps", "fair_crps", "rank", "ties")


def quantile_of(name: str) -> float | None:
    """0.1 for `q10`, 0.025 for `q2.5`, and None for a name that is not a quantile's."""
    match = re.fullmatch(r"q(100|[0-9]{1,2}(?:\.[0-9]+)?)", name)
    return float(match[1]) / 100 if match else None


def statistics(x: Tensor, names: Sequence[str], truth: Tensor | None = None) -> dict[str, Tensor]:
    """Reduces the first axis of `x`. A cell where any member is NaN gives NaN.

    `mean`, `std` (ddof 1), `min`, `max` and `qNN` (linear, as in numpy) need no truth. `crps` and `fair_crps` are the
    empirical and the unbiased score, `rank` counts the members below the truth and `ties` those equal to it.
    """
    quantiles = {name: q for name in names if (q := quantile_of(name)) is not None}
    known = [*MOMENTS, *(SCORES if truth is not None else ()), *quantiles]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"cannot compute {unknown[0]!r}" + (" without a truth" if unknown[0] in SCORES else ""))
    flat = x.reshape(len(x), -1).float().contiguous()
    if truth is not None:
        truth = truth.expand(x.shape[1:]).reshape(-1).float().contiguous()

    def tuned(module: ModuleType) -> dict[str, Tensor]:
        out = empty(len(names), flat.shape[1], device=x.device)
        # The row of `out` for each statistic, or -1 where it is not wanted.
        rows = [names.index(name) if name in names else -1 for name in (*MOMENTS, *SCORES, *quantiles)]
        places = [q * (len(x) - 1) for q in quantiles.values()]
        module.reduce(flat, truth, rows, places, out)
        return {name: out[names.index(name)] for name in names}

    found = dispatch("statistics", x.device, tuned, lambda: reference(flat, names, truth))
    return {name: values.view(x.shape[1:]) for name, values in found.items()}


def reference(x: Tensor, names: Sequence[str], truth: Tensor | None = None) -> dict[str, Tensor]:
    """`statistics` with plain torch, from the definitions."""
    x, count = x.double(), len(x)
    mean = _total(x) / count
    out = {"mean": mean, "std": (_total((x - mean).square()) / (count - 1)).sqrt(), "min": x.amin(0), "max": x.amax(0)}
    if quantiles := {name: q for name in names if (q := quantile_of(name)) is not None}:
        ordered = x.sort(0).values
        for name, q in quantiles.items():
            below, share = divmod(q * (count - 1), 1)
            low, high = ordered[int(below)], ordered[min(int(below) + 1, count - 1)]
            out[name] = low + (high - low) * share + 0 * mean
    if truth is not None:
        error = _total((x - truth).abs()) / count
        pairs = _total(torch.stack([_total((x - member).abs()) for member in x]))
        out["crps"] = error - pairs / (2 * count**2)
        out["fair_crps"] = error - pairs / (2 * count * (count - 1))
        out["rank"] = (x < truth).sum(0) + 0 * error
        out["ties"] = (x == truth).sum(0) + 0 * error
    return {name: out[name].float() for name in names}


def _total(x: Tensor) -> Tensor:
    """The sum over the first axis. The order of torch's own sum depends on how many cells there are."""
    while len(x) > 1:
        half = len(x) // 2
        x = torch.cat([x[:half] + x[half : 2 * half], x[2 * half :]])
    return x[0]
