"""Tests whether a reduced precision changes an ensemble's climate by more than sampling noise.

    python run/precision.py NAMELIST PRECISION [KEY=VALUE]...

It runs the case three times with different seeds: twice in float32, and once in PRECISION. The two float32 runs show
how far the yearly mean and spread differ by sampling alone. A fourth run, with the first one's seed, isolates the
rounding. On a CPU, float16 is emulated by rounding the operands of every matrix product, as the GPU kernels do.
"""

import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import esmdriver
from esmkernels.layers import Conv3x3, Pointwise


def rounding(product):
    return lambda x, weight, *rest, **options: product(x.half().float(), weight.half().float(), *rest, **options)


def ensemble(namelist: str, overrides: list[str], seed: int, precision: str):
    stream = "history={check: {variables: [sst, sic], every: 1y, statistics: [mean, std]}}"
    with tempfile.TemporaryDirectory() as folder:
        given = [
            *overrides,
            f"run.directory={folder}",
            stream,
            f"ensemble.seed={seed}",
            f"compute.precision={precision}",
        ]
        if precision != "float16" or torch.cuda.is_available():
            return esmdriver.run(namelist, given)["check"].load()
        emulated = SimpleNamespace(**vars(functional) | {"conv2d": rounding(functional.conv2d)})
        with (
            mock.patch("esmkernels.layers.functional", emulated),
            mock.patch.object(Conv3x3, "forward", Conv3x3.reference),
            mock.patch.object(Pointwise, "forward", Pointwise.reference),
        ):
            return esmdriver.run(namelist, given)["check"].load()


if __name__ == "__main__":
    namelist, precision, *overrides = sys.argv[1:]
    control, other, reduced, twin = (
        ensemble(namelist, overrides, *run) for run in [(0, "float32"), (1, "float32"), (1, precision), (0, precision)]
    )
    sound = True
    print(
        f"RMS differences from the float32 run of seed 0\n"
        f"{'':<10}{'float32, seed 1':>18}{precision + ', seed 1':>20}{precision + ', seed 0':>20}"
    )
    for name in ("sst_mean", "sst_std", "sic_mean", "sic_std"):
        noise, apart, paired = (
            float(np.sqrt(((run[name] - control[name]) ** 2).mean())) for run in (other, reduced, twin)
        )
        print(f"{name:<10}{noise:>18.2e}{apart:>20.2e}{paired:>20.2e}")
        sound &= apart < 1.1 * noise and paired < noise
    print("Within sampling noise." if sound else "NOT within sampling noise.")
    sys.exit(not sound)
