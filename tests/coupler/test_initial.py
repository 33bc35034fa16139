import numpy as np
import pytest

import esmdriver
from esmdriver import InputError
from esmdriver.namelist.schema import load
from esmdriver.parallel.communicator import Communicator
from esmdriver.runtime.case import CaseOptions, build_case
from helpers import case, dataset, days, stream

DEMO = {"type": "dlesym", "weights": "builtin:dlesym-demo"}


def start(directory, *perturb, members=50, grid="hpx8", **ocean):
    """The SST one second after the start."""
    history = {"out": stream("sst", every="1s", time="instant")}
    namelist = case(
        {"type": "slab", "grid": grid, "step": "1s", **ocean},
        "climatology",
        directory,
        "1s",
        start="2001-01-09",
        history=history,
    )
    return esmdriver.run(namelist | {"ensemble": {"members": members, "perturb": list(perturb)}})["out"].sst[0].load()


@pytest.mark.parametrize(("kind", "smooth"), [("white", False), ("perlin", True)])
def test_noise_has_its_amplitude_and_the_same_draw_in_any_ensemble(kind, smooth):
    noise = {"type": kind, "fields": "sst", "amplitude": "1e-1", "scale": 4000}
    base, noisy = start("base", members=1, grid="hpx16")[0], start("noisy", noise, grid="hpx16")
    np.testing.assert_array_equal(start("few", noise, members=7, grid="hpx16"), noisy[:7])
    change = (noisy - base).where(base > 273).values
    np.testing.assert_allclose(np.nanmean(change**2, 1) ** 0.5, 0.1, rtol=0.1)
    assert np.nanmean(change.mean(0) ** 2) ** 0.5 < 0.02
    assert (np.nanmean(change[:, ::4] * change[:, 1::4]) / 0.01 > 0.7) == smooth  # Neighbours.


def test_lagged_starts():
    dataset(days(12), sst=280 + np.arange(12)).to_netcdf("in.nc")
    initial = [{"path": "in.nc"}, "climatology"]
    sst = start("run", {"type": "lagged", "every": "2d", "count": 3}, members=5, grid="hpx1", initial=initial)
    np.testing.assert_allclose(sst.mean("cell"), [288, 286, 284, 288, 286], atol=1e-3)
    with pytest.raises(InputError, match="initial state of ocean is incomplete"):
        start("far", {"type": "lagged", "every": "2d"}, grid="hpx1", initial=initial)
    with pytest.raises(InputError, match="no model starts from ssh"):
        start("idle", {"type": "white", "fields": "ssh", "amplitude": 1})


@pytest.mark.parametrize("ocean", [{"type": "slab", "grid": "hpx4"}, DEMO], ids=["slab", "dlesym"])
def test_another_runs_restart(ocean):
    history = {"out": stream("sst", "sit", every="4d")}
    first = esmdriver.run(case(ocean, "climatology", "first", "16d", 3, history=history))
    second = case(
        ocean | {"initial": {"path": "first/restart/2001-01-17T000000"}}, "climatology", start="2001-01-17", members=3
    )
    state = build_case(load(second), Communicator(), CaseOptions()).forcing.initial["ocean"].read()["sst"].cpu().numpy()
    if ocean is DEMO:  # Both of its frames, member by member.
        last = first["out"].sst[-2:].transpose("member", ...).values
        np.testing.assert_array_equal(state[np.isfinite(last)], last[np.isfinite(last)])
    else:
        assert np.nanmax(abs(state[:, 0] - first["out"].sst[-1].values)) < 0.5 and (state[0] != state[1]).any()
    assert esmdriver.run(second).finished
    with pytest.raises(InputError, match=r"is a run\. Name one of"):
        esmdriver.check(second, ["components.ocean.initial.path=first", "run.directory=third"])
