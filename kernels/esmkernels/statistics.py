"""Statistics over the members of an ensemble, all from one pass through memory."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from esmkernels.backends import backend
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
    out = empty(len(names), flat.shape[1], device=x.device)
    # The row of `out` for each statistic, or -1 where it is not wanted.
    rows = [names.index(name) if name in names else -1 for name in (*MOMENTS, *SCORES, *quantiles)]
    places = [q * (len(x) - 1) for q in quantiles.values()]
    backend("statistics", x).reduce(flat, truth, rows, places, out)
    return {name: out[names.index(name)].view(x.shape[1:]) for name in names}


def reference(x: Tensor, names: Sequence[str], truth: Tensor | None = None) -> dict[str, Tensor]:
    """`statistics` with plain torch, from the definitions."""
    x, count = x.double(), len(x)
    mean = x.mean(0)
    out = {"mean": mean, "std": ((x - mean).square().sum(0) / (count - 1)).sqrt(), "min": x.amin(0), "max": x.amax(0)}
    out |= {name: x.quantile(q, 0) for name in names if (q := quantile_of(name)) is not None}
    if truth is not None:
        error = (x - truth).abs().mean(0)
        pairs = torch.stack([(x - member).abs().sum(0) for member in x]).sum(0)
        out["crps"] = error - pairs / (2 * count**2)
        out["fair_crps"] = error - pairs / (2 * count * (count - 1))
        out["rank"] = (x < truth).sum(0) + 0 * error
        out["ties"] = (x == truth).sum(0) + 0 * error
    return {name: out[name].float() for name in names}
