"""Statistics over the members of an ensemble, all from one pass through memory.

The kernels share one interface, `reduce(x, truth, rows, positions, out)`. They number the statistics in a fixed order:
the MOMENTS, the SCORES and then the quantiles. `rows` gives the row of `out` for each, or -1 where it is not wanted.
`positions` says where each quantile lies among the sorted members, from 0 to one less than their number.
"""

import re
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from esmkernels.backends import dispatch
from esmkernels.memory import empty

MOMENTS = ("mean", "std", "min", "max")
SCORES = ("crps", "fair_crps", "rank", "ties")

FIRST_SCORE = len(MOMENTS)
FIRST_QUANTILE = FIRST_SCORE + len(SCORES)


def quantile_of(name: str) -> float | None:
    """Returns 0.1 for `q10`, 0.025 for `q2.5`, and None for a name that is not a quantile's."""
    match = re.fullmatch(r"q(100|[0-9]{1,2}(?:\.[0-9]+)?)", name)
    return float(match[1]) / 100 if match else None


def statistics(x: Tensor, names: Sequence[str], truth: Tensor | None = None) -> dict[str, Tensor]:
    """Returns the named statistics over the first axis of `x`. A cell where any member is NaN gives NaN.

    `mean`, `std` (ddof 1), `min`, `max` and `qNN` (linear, as in numpy) need no truth. `crps` and `fair_crps` are the
    empirical and the unbiased score, `rank` counts the members below the truth and `ties` those equal to it.
    """
    quantiles = _quantiles(names)
    known = (*MOMENTS, *SCORES, *quantiles)
    for name in names:
        if name not in known:
            raise ValueError(f"cannot compute {name!r}")
        if name in SCORES and truth is None:
            raise ValueError(f"cannot compute {name!r} without a truth")
    flat = x.reshape(len(x), -1).float().contiguous()
    if truth is not None:
        truth = truth.expand(x.shape[1:]).reshape(-1).float().contiguous()

    def tuned(module: ModuleType) -> dict[str, Tensor]:
        out = empty(len(names), flat.shape[1], device=x.device)
        rows = [names.index(name) if name in names else -1 for name in known]
        positions = [quantile * (len(x) - 1) for quantile in quantiles.values()]
        module.reduce(flat, truth, rows, positions, out)
        return {name: out[names.index(name)] for name in names}

    results = dispatch("statistics", x.device, tuned, lambda: reference(flat, names, truth))
    return {name: values.view(x.shape[1:]) for name, values in results.items()}


def needs_sorting(rows: Sequence[int], positions: Sequence[float]) -> bool:
    """Returns whether a kernel must sort the members, which it must for a quantile or either CRPS."""
    crps_rows = rows[FIRST_SCORE : FIRST_SCORE + 2]
    return len(positions) > 0 or max(crps_rows) >= 0


def reference(x: Tensor, names: Sequence[str], truth: Tensor | None = None) -> dict[str, Tensor]:
    """Returns `statistics` with plain torch, from the definitions. Adding `0 * y` passes on the NaNs of `y`."""
    x = x.double()
    members = len(x)
    mean = _pairwise_sum(x) / members
    variance = _pairwise_sum((x - mean).square()) / (members - 1)
    out = {"mean": mean, "std": variance.sqrt(), "min": x.amin(0), "max": x.amax(0)}
    if quantiles := _quantiles(names):
        ordered = x.sort(0).values
        for name, quantile in quantiles.items():
            lower, fraction = divmod(quantile * (members - 1), 1)
            low = ordered[int(lower)]
            high = ordered[min(int(lower) + 1, members - 1)]
            out[name] = low + (high - low) * fraction + 0 * mean
    if truth is not None:
        mean_error = _pairwise_sum((x - truth).abs()) / members
        distances = _pairwise_sum(torch.stack([_pairwise_sum((x - member).abs()) for member in x]))
        out["crps"] = mean_error - distances / (2 * members**2)
        out["fair_crps"] = mean_error - distances / (2 * members * (members - 1))
        out["rank"] = (x < truth).sum(0) + 0 * mean_error
        out["ties"] = (x == truth).sum(0) + 0 * mean_error
    return {name: out[name].float() for name in names}


def _quantiles(names: Sequence[str]) -> dict[str, float]:
    """Returns the names that are quantiles', each with its quantile."""
    quantiles = {name: quantile_of(name) for name in names}
    return {name: quantile for name, quantile in quantiles.items() if quantile is not None}


def _pairwise_sum(x: Tensor) -> Tensor:
    """Returns the sum over the first axis. The order of torch's own sum depends on how many cells there are."""
    while len(x) > 1:
        half = len(x) // 2
        x = torch.cat([x[:half] + x[half : 2 * half], x[2 * half :]])
    return x[0]
