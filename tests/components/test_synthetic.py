"""The synthetic atmosphere: its anomalies have the stated size and memory, and belong to each member."""

import numpy as np
import pytest

import esmdriver
from esmcomponents.atmosphere import synthetic
from esmdriver.clock import DAY
from helpers import assert_same, case, stream

OCEAN = {"type": "slab", "grid": "hpx4", "step": "8d"}
AIR = {"type": "synthetic", "grid": "hpx4", "step": "8d"}
HISTORY = {"out": stream("ws10", "t2m", "sst", component="ocean", every="8d")}


def test_its_anomalies_from_the_climatology_have_their_size_and_memory():
    ours = esmdriver.run(case(OCEAN, AIR, "run", "24d", 400, history=HISTORY))["out"].load()
    normal = esmdriver.run(case(OCEAN, "climatology", "normal", "24d", history=HISTORY))["out"].isel(member=0)
    warmth = ((ours.t2m - normal.t2m) / (1 + np.sin(np.radians(ours.lat)) ** 2)).where(ours.sst.notnull()).values
    variances = np.square(synthetic.SPREADS)[:, 3]
    kept = np.exp(-8 * DAY / np.array(synthetic.MEMORIES))
    mean_square_strength = synthetic.STRONGEST**2 / 3  # Of a uniform distribution.
    assert abs(np.nanmean(warmth)) < 0.15
    assert np.nanvar(warmth) == pytest.approx(mean_square_strength * variances.sum(), rel=0.15)
    assert np.nanmean(warmth[1:] * warmth[:-1]) / np.nanvar(warmth) == pytest.approx(
        kept @ variances / variances.sum(), abs=0.03
    )
    assert ours.ws10.min() > 0


def test_it_is_exact_across_restarts_and_ensemble_sizes():
    whole = esmdriver.run(case(OCEAN, AIR, "whole", "32d", 9, history=HISTORY))["out"]
    for length in ("10d", "32d"):
        esmdriver.run(case(OCEAN, AIR, "legs", length, 9, history=HISTORY))
    assert_same("whole", "legs")
    np.testing.assert_array_equal(
        esmdriver.run(case(OCEAN, AIR, "few", "32d", 2, history=HISTORY))["out"].t2m, whole.t2m[:, :2]
    )
