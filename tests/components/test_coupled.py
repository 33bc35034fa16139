import numpy as np
import pytest

import esmdriver
from esmcomponents.atmosphere import ebm
from esmdriver.commands import init as catalogue
from esmdriver.grids.shapes import EARTH_RADIUS, named_grid
from helpers import assert_same, case, stream


def coupled(air, sea, directory="run", length="40d", members=3, **more):
    return case({"type": "slab", "weather": 0} | sea, {"type": "ebm"} | air, directory, length, members, **more)


@pytest.mark.parametrize(
    ("air", "sea", "every"),
    [
        ({"grid": "10deg", "step": "1d"}, {"grid": "hpx8", "step": "4d"}, "20d"),
        ({"grid": "hpx4", "step": "6h", "forcing": 4}, {"grid": "9deg", "step": "1mo", "weather": 1}, "1mo"),
    ],
)
def test_the_heat_budget_closes_across_grids_and_cadences(air, sea, every):
    air_stream = {"component": "atmosphere", "every": every}
    history = {
        "ohc": stream("ohc", every=every, time="instant"),
        "sea": stream("hfds", "hfcorr", every=every),
        "ahc": stream("ahc", time="instant", **air_stream),
        "air": stream("hftop", "hfsea", "sea", **air_stream),
    }
    run = esmdriver.run(coupled(air, sea, length="2mo" if every == "1mo" else "40d", history=history))

    def mean(field):
        """In W m-2 or J m-2 of the whole globe."""
        space = [dim for dim in field.dims if dim not in ("time", "member")]
        return ((field.astype(float) * field.wet_area).sum(space) / (4 * np.pi * EARTH_RADIUS**2)).values

    given, taken = mean(run["air"].hfsea * run["air"].sea), mean(run["sea"].hfds)
    seconds = float(run["sea"].time_bnds[1].diff("bnds")[0] / np.timedelta64(1, "s"))
    stored = np.diff(mean(run["ohc"].ohc) + mean(run["ahc"].ahc), axis=0)[0] / seconds
    np.testing.assert_allclose(given, taken, atol=1e-4)  # float32's rounding of fluxes of 100 W m-2 is 1e-5.
    np.testing.assert_allclose(stored, (mean(run["air"].hftop) + mean(run["sea"].hfcorr))[1], atol=1e-3)
    assert abs(taken).min() > 0.1 and np.ptp(taken[1]) > 0.01  # Each member has its own atmosphere.


def test_diffusion_damps_a_harmonic_at_its_rate():
    grid = named_grid("5deg")
    modes, degrees = ebm._harmonics(grid)
    wave = (3 * grid.xyz[:, 2] ** 2 - 1) + grid.xyz[:, 0] * grid.xyz[:, 1] * grid.xyz[:, 2]  # Degrees 2 and 3.
    power = np.bincount(degrees.astype(int), (modes @ (wave * grid.area)) ** 2)
    np.testing.assert_allclose(power / (4 * np.pi), [0, 0, 4 / 5, 1 / 105, 0, 0, 0, 0, 0], atol=2e-3)


def test_a_warm_sea_warms_its_air_and_forcing_warms_the_sea():
    history = {
        "sea": {"indices": ["global_sst"], "every": "80d"},
        "air": stream("t2m", component="atmosphere", every="80d"),
    }
    changes = {
        "control": [],
        "warm": ["edits=[{fields: sst, add: 1, target: initial}]"],
        "forced": ["components.atmosphere.forcing=10"],
    }
    namelist = coupled({"grid": "10deg", "step": "4d"}, {"grid": "hpx4", "step": "4d"}, length="160d", history=history)
    runs = {name: esmdriver.run(namelist, [f"run.directory={name}", *more]) for name, more in changes.items()}
    sea, air = (
        {name: float(run[key][field][-1].mean()) for name, run in runs.items()}
        for key, field in (("sea", "global_sst"), ("air", "t2m"))
    )
    # Under a fixed atmosphere, the sea would have lost four fifths of its kelvin by now.
    assert 0.5 < sea["warm"] - sea["control"] < 1 and 0.4 < air["warm"] - air["control"] < 1.2
    # 120 days of 10 W m-2, spread over a 50 m layer on 70% of the globe, are at most 0.72 K.
    assert 0.3 < sea["forced"] - sea["control"] < 0.72


@pytest.mark.parametrize("ocean", ["slab", "dlesym", "oceanflow", "phyoceancast"])
def test_the_example_is_exact_with_each_ocean(ocean):
    swap = [] if ocean == "slab" else [f"components.ocean={{type: {ocean}, weights: 'builtin:{ocean}-demo'}}"]
    common = [*swap, "ensemble.members=3", "components.atmosphere.grid=6deg", "history.air.members=true"]
    for directory, length, processes in [("whole", "20d", 1), ("legs", "9d", 1), ("legs", "20d", 2)]:
        own = [f"run.directory={directory}", f"run.length={length}", f"compute.processes={processes}"]
        run = esmdriver.run(catalogue.example_path("coupled"), common + own)
    assert_same("whole", "legs")
    assert abs(run["indices"].global_sst - 291.4).max() < 0.5 and run["air"].t2m.std("member").mean() > 0.1
