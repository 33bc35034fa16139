"""The time loop, stepped from Python."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from coupler.test_state_edits import OCEANS, SLAB
from esmdriver import InputError
from helpers import assert_same, case, dataset, days, stream


def slab(directory="run", **more):
    history = {"out": stream("sst", "sic", time="instant"), "means": stream("thetao", "hfds", every="3d")}
    return case(SLAB, "climatology", directory, members=3, history=history, **more)


def test_without_set_it_has_the_bits_of_run():
    expected = esmdriver.run(slab("whole"))["out"]
    with esmdriver.simulate(slab()) as simulation:
        assert simulation.time == "2001-01-01" and simulation.get("thetao").dims == ("member", "depth", "cell")
        simulation.advance("2d")
        for name in ("sst", "sic"):
            np.testing.assert_array_equal(simulation.get(name), expected[name][1])
        assert simulation.get("hfds").units == "W m-2"
        simulation.advance("2001-01-05")
    assert esmdriver.status("run")["state"] == "stopped"
    with esmdriver.simulate(slab()) as simulation:
        assert simulation.time == "2001-01-05" and not simulation.finished
        simulation.advance()
        assert simulation.finished
    assert_same("whole", "run")
    with esmdriver.simulate(slab()) as simulation:
        np.testing.assert_array_equal(simulation.get("sst"), expected.sst[-1])
        with pytest.raises(InputError, match="is complete"):
            simulation.set("sst", 290)


@pytest.mark.parametrize("kind", OCEANS)
def test_set_does_what_an_edit_of_the_state_does(kind):
    history = {"out": stream("sst", every="8d", time="instant")}
    namelist = case(OCEANS[kind], "climatology", length="16d", members=2, history=history)
    edit = {"target": "state", "fields": "sst", "add": 0.5, "at": "+8d"}
    edited = esmdriver.run(namelist | {"edits": [edit]}, ["run.directory=edited"])["out"].sst
    with esmdriver.simulate(namelist) as simulation:
        simulation.advance("8d")
        warmer = simulation.get("sst") + 0.5
        simulation.set("sst", warmer)
        np.testing.assert_allclose(simulation.get("sst"), warmer, atol=1e-4)
        simulation.advance()
    np.testing.assert_allclose(esmdriver.open_run("run")["out"].sst[1], edited[1], atol=2e-3)


def test_setting_what_it_got_changes_nothing():
    esmdriver.run(slab("whole"))
    with esmdriver.simulate(slab()) as simulation:
        simulation.advance("3d")
        for name in ("sst", "thetao", "sit"):
            simulation.set(name, simulation.get(name))
        simulation.advance()
    assert_same("whole", "run")


def test_ice_that_is_set_below_zero_is_exactly_gone():
    with esmdriver.simulate(slab()) as simulation:
        simulation.advance("2d")
        simulation.set("sit", -1)
        assert abs(simulation.get("sit")).max() == 0


def assimilate(directory, processes, pause):
    namelist = slab(directory, compute={"processes": processes})
    with esmdriver.simulate(namelist) as simulation:
        simulation.advance("3d")
        sst = simulation.get("sst")
        simulation.set("sst", sst + 0.1 * sst.member)
        if not pause:
            simulation.advance()
    esmdriver.run(namelist, ["compute.processes=1"])


def test_set_is_exact_across_restarts_and_processes_and_is_recorded():
    assimilate("one", 1, pause=False)
    assimilate("two", 2, pause=True)
    assert_same("one", "two")
    legs = json.loads(Path("one/provenance.json").read_text())["legs"]
    assert legs[-1]["forcing_read"]["set_from_python"] == {"ocean.sst": ["2001-01-04", "2001-01-04"]}
    with pytest.raises(InputError, match="A script has set"):
        esmdriver.run(slab("one"), ["ensemble.members=4"])
    with pytest.raises(InputError, match="A script has set"):
        esmdriver.run(slab("twin", run={"branch": {"from": "one", "at": "2001-01-06"}}))


def test_set_takes_other_units_and_orders_and_refuses_bad_values():
    with esmdriver.simulate(case({"type": "slab", "grid": "30deg"}, "climatology", members=2)) as simulation:
        sst = simulation.get("sst")
        simulation.set("sst", (sst - 272.15).assign_attrs(units="degC").transpose("lon", "member", "lat"))
        sst = sst + 1
        np.testing.assert_allclose(simulation.get("sst"), sst, atol=1e-4)
        for name, values, message in [
            ("sst", sst - 273.15, "physical range"),
            ("sst", sst.where(sst.lat > 0), "would be nan"),
            ("sst", sst.isel(lat=slice(1, None)), "needs the axes"),
            ("sst", sst.sortby("lat", ascending=False), "lat must be as `get` gives it, from -75 to 75"),
            ("sst", sst.to_dataset(), "got a Dataset"),
            ("sts", sst, "Did you mean 'sst'"),
            ("hfds", 0, "does not hold hfds"),
        ]:
            with pytest.raises(InputError, match=message):
                simulation.set(name, values)
        np.testing.assert_allclose(simulation.get("sst"), sst, atol=1e-4)
        with pytest.raises(InputError, match="is over"):
            simulation.advance("2000-01-01")
        simulation.advance("1d")
    with pytest.raises(InputError, match="is closed"):
        simulation.get("sst")


def test_an_error_in_the_script_saves_none_of_its_changes():
    esmdriver.run(slab("whole"))
    with pytest.raises(ZeroDivisionError), esmdriver.simulate(slab()) as simulation:
        simulation.advance("4d")
        simulation.set("sst", simulation.get("sst") + 1)
        _ = 1 / 0
    esmdriver.run(slab())
    assert_same("whole", "run")


def test_sources_and_amounts_may_be_datasets():
    wind = dataset(days(9), ws10=[2] * 9)
    pattern = xr.ones_like(wind.ws10.isel(time=0, drop=True))
    namelist = case("bucket", wind, edits=[{"fields": "ws10", "add": pattern}])
    with esmdriver.simulate(namelist) as simulation:
        simulation.advance("4d")
        np.testing.assert_allclose(simulation.get("level"), 12, rtol=1e-6)
    assert esmdriver.run("run/namelist.yaml").finished
    namelist["components"]["atmosphere"] = dataset(days(9), ws10=[3] * 9)
    with pytest.raises(InputError, match="atmosphere"):
        esmdriver.simulate(namelist)
