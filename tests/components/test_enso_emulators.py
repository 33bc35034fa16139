"""The shipped emulators of the dynamic ocean, against that ocean under real winds, which their training never saw."""

import pytest
import torch
import xarray as xr

import esmdriver
from esmcomponents.ocean.emulation.half_precision import Trial, try_float16
from esmdriver import registry
from esmdriver.clock import Calendar
from esmdriver.component import Setup
from helpers import case

WINDS = {"path": "builtin:winds", "fallback": "climatology"}
BURST = {"fields": "u10", "add": 4, "region": {"lat": 0, "lon": 175, "sigma": [5, 15]}, "until": "+32d"}
NORMAL = {"type": "climatology", "path": "builtin:slab-state"}
GRIDS = {"dlesym": "hpx16", "oceanflow": "5deg"}


def emulator_and_teacher(kind):
    return {"type": kind, "weights": f"builtin:{kind}-enso"}, {"type": "dynamic", "grid": GRIDS[kind], "step": "4d"}


def nino34_anomaly(ocean, name, length, **more):
    namelist = case(ocean, WINDS, ocean["type"] + name, length, 4, "1990-03-01", **more)
    namelist["diagnostics"] = {"warmth": {"field": "sst", "anomaly": NORMAL, "region": "nino34"}}
    namelist["history"] = {"out": {"indices": ["warmth"], "every": "32d"}}
    return esmdriver.run(namelist)["out"].warmth.mean("member")


@pytest.mark.parametrize("kind", GRIDS)
def test_a_westerly_burst_warms_it_as_much_as_its_teacher(kind):
    ours, theirs = (
        nino34_anomaly(ocean, "burst", "128d", edits=[BURST]) - nino34_anomaly(ocean, "calm", "128d")
        for ocean in emulator_and_teacher(kind)
    )
    assert float(ours.mean()) == pytest.approx(float(theirs.mean()), rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", GRIDS)
def test_it_follows_its_teacher_into_an_el_nino(kind):
    ours, theirs = (nino34_anomaly(ocean, "", "768d") for ocean in emulator_and_teacher(kind))
    assert xr.corr(ours, theirs) > 0.95 and 0.75 < ours.std() / theirs.std() < 1.25


@pytest.mark.parametrize("kind", GRIDS)
def test_it_is_safe_in_float16(kind):
    component = registry.component_class(kind)
    settings = component.Settings(**emulator_and_teacher(kind)[0])
    model = component(settings, Setup(Calendar(), 0, 0, torch.device("cpu"), "float32"))
    with torch.no_grad():
        assert try_float16(model.emulator, model.sample_step) == Trial(accurate=True, has_headroom=True)
