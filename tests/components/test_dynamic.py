"""The dynamic ocean: its waves against theory, and the whole against the slab and against twins."""

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmcomponents.ocean.dynamic.basins import GRID, ROTATION, Basins, tropics
from esmcomponents.ocean.dynamic.surface import MIXED_LAYER, UPPER_OCEAN, Surface
from esmcomponents.ocean.dynamic.waves import DENSITY, GRAVITY, Mode, Waves
from esmdriver.clock import DAY, HOUR, YEAR
from esmdriver.grids.shapes import EARTH_RADIUS
from helpers import assert_same, case, dataset, days, stream

MODE = Mode(speed=2.5, depth=100, memory=1000 * YEAR)
BETA = 2 * ROTATION / EARTH_RADIUS
METRES = np.radians(1) * EARTH_RADIUS  # In a degree.
DYNAMIC = {"type": "dynamic", "grid": "hpx8"}
BURST = {"fields": "u10", "region": {"lat": 0, "lon": 170, "sigma": [5, 15]}, "until": "+20d"}


@pytest.fixture(scope="module")
def box():
    """A sea from 20 to 220 degrees east."""
    basins = Basins(GRID, (GRID.lon > 20) & (GRID.lon < 220))
    return basins, Waves(basins, MODE)


def stepped(waves, state, count, stress=None):
    of_state, of_stress = waves.step(6 * HOUR)
    for _ in range(4 * count):
        state = of_state @ state + (0 if stress is None else of_stress @ stress)
    return state


@pytest.mark.parametrize(
    ("level", "current", "speed"),
    [(lambda y: 1, lambda y: 1, MODE.speed), (lambda y: 2 * y**2 + 1, lambda y: 2 * y**2 - 3, -MODE.speed / 3)],
    ids=["Kelvin", "first Rossby"],
)
def test_matsunos_waves_travel_at_their_speeds(box, level, current, speed):
    basins, waves = box
    y = basins.lat * METRES / np.sqrt(MODE.speed / BETA)
    envelope = 0.01 * np.exp(-(y**2) / 2 - ((basins.lon - 100) / 20) ** 2 / 2)
    eastward = basins.east.mean @ (GRAVITY / MODE.speed * current(y) * envelope)
    first = np.r_[level(y) * envelope, eastward, np.zeros(waves.sizes[2])]
    before, after = (state[: basins.cells] ** 2 for state in (first, stepped(waves, first, 25)))
    travelled = np.average(basins.lon, weights=after) - np.average(basins.lon, weights=before)
    assert travelled * METRES / (25 * DAY) == pytest.approx(speed, rel=0.03)


def test_a_steady_wind_gives_sverdrups_transport(box):
    basins, waves = box

    def eastward_stress(lat):
        return -0.05 * np.cos(np.radians(lat) * 9)

    steady = waves.periodic(np.r_[eastward_stress(basins.lat), np.zeros(basins.cells)], 0).real
    northward = basins.north.mean.T @ steady[-waves.sizes[2] :]
    lat = basins.lat
    cosine = np.cos(np.radians(lat))
    ahead, behind = (eastward_stress(lat + step) * np.cos(np.radians(lat + step)) for step in (0.01, -0.01))
    curl = -(ahead - behind) / (0.02 * METRES * cosine)
    expected = curl / (DENSITY * BETA * cosine)
    interior = (abs(basins.lon - 160) < 20) & (abs(lat) > 4) & (abs(lat) < 16)
    np.testing.assert_allclose(MODE.depth * northward[interior], expected[interior], atol=0.06 * abs(expected).max())


def test_the_surface_layer_has_ekmans_transport_and_upwells_under_the_trades(box):
    basins, waves = box
    surface = Surface(basins, waves, MODE)
    flow = np.r_[np.zeros(sum(waves.sizes)), np.full(basins.cells, -0.05), np.zeros(basins.cells)]
    transport = MIXED_LAYER * (surface.north @ flow) / (1 - MIXED_LAYER / UPPER_OCEAN)
    at_20 = basins.north.lat == 20
    np.testing.assert_allclose(transport[at_20], 0.05 / (DENSITY * 2 * ROTATION * np.sin(np.radians(20))), rtol=0.02)
    assert (surface.upwelling @ flow)[(abs(basins.lat) < 1) & (abs(basins.lon - 120) < 50)].min() > 1 / DAY


def test_each_real_basin_keeps_its_volume_and_no_wave_grows():
    basins = tropics()
    waves = Waves(basins, MODE)
    stress = np.random.default_rng(0).normal(0, 0.05, 2 * basins.cells)
    stirred = stepped(waves, np.zeros(sum(waves.sizes)), 30, stress)
    later = stepped(waves, stirred, 300)
    volume = later[: basins.cells] * basins.area
    west_coast = np.interp(basins.lat, [8, 9, 10, 12, 17, 22], [283, 281, 277, 275, 265, 258])
    is_atlantic = (basins.lon < 25) | (basins.lon > np.where(basins.lat < 8, 295, west_coast))
    for basin in (is_atlantic, ~is_atlantic):
        assert abs(volume[basin].sum()) < 1e-9 * abs(volume[basin]).sum()
    assert 0 < abs(later).max() < abs(stirred).max()


def test_under_the_climatology_it_stays_with_the_slab_and_has_the_normal_currents():
    calm = {"weather": 0, "step": "5d"}
    ours, slab = (
        esmdriver.run(
            case(ocean | calm, "climatology", ocean["type"], "6mo", history={"out": stream(*names, every="1mo")})
        )
        for ocean, names in ((DYNAMIC, ["sst", "ssh", "uo"]), (DYNAMIC | {"type": "slab"}, ["sst"]))
    )
    out = ours["out"].load()
    assert np.sqrt(((out.sst - slab["out"].sst) ** 2).mean()) < 0.03
    assert (out.ssh.notnull() <= (abs(out.lat) < 35)).all()
    west, east = (out.where((abs(out.lat) < 5) & (abs(out.lon - lon) < 15)).mean() for lon in (165, 255))
    assert 0.15 < west.ssh - east.ssh < 0.6 and -0.6 < east.uo < -0.05


def test_a_westerly_burst_sends_a_kelvin_wave_that_warms_the_east_and_the_heat_budget_closes():
    history = {
        "out": stream("sst", "ssh", "ohc", every="10d", time="instant"),
        "flux": stream("hfds", "hfcorr", every="10d"),
    }
    control, twin = (
        esmdriver.run(case(DYNAMIC | {"step": "5d"}, "climatology", name, "120d", history=history, edits=edits))
        for name, edits in {"control": [], "twin": [BURST | {"add": 6}]}.items()
    )
    response = (twin["out"][["sst", "ssh"]] - control["out"][["sst", "ssh"]]).load()
    east = response.where((abs(response.lat) < 3) & (abs(response.lon - 250) < 8)).mean(["cell", "member"])
    assert 10 * (int(east.ssh.argmax("time")) + 1) in (50, 60)  # 80 degrees take 45 days, from day 10.
    assert east.ssh.max() > 0.02 and east.sst.max() > 0.3 and abs(east.sst[0]) < 0.02
    gained = (twin["flux"].hfds + twin["flux"].hfcorr).values[1:]
    assert np.nanmax(abs(np.diff(twin["out"].ohc.astype(float), axis=0) / (10 * DAY) - gained)) < 0.01


def test_it_is_exact_across_restarts_processes_and_ensemble_sizes():
    history = {"out": stream("thetao", "ssh", "uo", "vo", every="3d")}
    winds = {"path": "builtin:winds", "fallback": "climatology"}

    def run(directory, length, members=11, **compute):
        ocean = DYNAMIC | {"step": "36h"}
        return esmdriver.run(
            case(ocean, winds, directory, length, members, "1990-01-01", history=history, compute=compute)
        )

    whole = run("whole", "6d")["out"]
    run("legs", "2d")
    run("legs", "6d", processes=2)
    assert_same("whole", "legs")
    np.testing.assert_array_equal(run("few", "6d", members=2)["out"].uo, whole.uo[:, :2])
    assert whole.ssh.std("member").max() > 1e-3


def test_the_derivative_by_the_wind_is_a_twins_response():
    def namelist(directory, extra):
        """The speed is a field of the file, and so stays the same in the twins."""
        winds = dataset(days(40), u10=[-4 + extra] * 40, v10=[0] * 40, ws10=[7] * 40)
        air = {"path": winds, "stamp": "start", "fallback": "climatology"}
        history = {"out": {"indices": ["nino34"], "every": "8d"}}
        return case(DYNAMIC | {"step": "4d"}, air, directory, "40d", history=history)

    found = xr.load_dataset(esmdriver.sensitivity(namelist("run", 0), "nino34", begin="+32d"))
    more, less = (float(esmdriver.run(namelist(f"twin{x}", x))["out"].nino34[-1, 0]) for x in (0.2, -0.2))
    assert more - less > 0.02 and 0.4 * found.u10.sum() == pytest.approx(more - less, rel=0.02)


@pytest.mark.slow
def test_the_embedded_winds_take_it_from_la_nina_to_el_nino():
    winds = {"path": "builtin:winds", "fallback": "climatology"}
    history = {"out": {"indices": ["nino34"], "every": "1mo"}}
    index = esmdriver.run(case("dynamic", winds, length="52mo", start="1988-01-01", history=history))["out"].nino34
    assert 2.5 < index.sel(time="1992-01").mean() - index.sel(time="1989-01").mean() < 5  # NOAA has 3.9 K.
