"""Derivatives through a run, against known answers and against the differences of real twins."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import esmdriver
from components.test_torch_module import _own_plugins, card  # noqa: F401
from coupler.test_models import tanks
from coupler.test_state_edits import OCEANS, SLAB
from esmdriver import InputError
from esmdriver.runtime import adjoint
from helpers import case, cli, daily_wind, dataset, days, save


def derivatives(namelist, index, **options):
    return xr.load_dataset(esmdriver.sensitivity(namelist, index, **options))


def twins_response(namelist, edit, amount, index="nino34", length="8d"):
    """The centred difference of the index's mean over the last `length`, for each unit that the edit adds."""
    means = []
    for sign in (1, -1):
        edits = [*namelist.get("edits", []), edit | {"add": sign * amount}]
        history = {"out": {"indices": [index], "every": length, "component": "ocean"}}
        directory = f"twin{len(list(Path().glob('twin*')))}"
        run = esmdriver.run(namelist | {"edits": edits, "history": history}, [f"run.directory={directory}"])
        means.append(run["out"][index][-1].values.astype(float).mean())
    return (means[0] - means[1]) / (2 * amount)


def test_a_bucket_has_its_known_answer():
    namelist = case({"type": "bucket", "grid": "30deg", "noise": 1}, daily_wind([4] * 8), length="4d", members=3)
    namelist["diagnostics"] = {"north": {"field": "level", "region": "north"}}
    found = derivatives(namelist, "north", begin="+2d")
    share = (found.wet_area * (found.lat > 0)) / found.wet_area.where(found.lat > 0).sum()
    # The level is linear within a day, so the mean over days 3 and 4 holds 3/4 of the third's wind.
    np.testing.assert_allclose(found.ws10, np.array([1, 1, 0.75, 0.25])[:, None, None] * share.values, atol=1e-7)
    assert found.ws10.units == "1/(m s-1)"


def test_the_value_of_an_anomaly_is_the_runs():
    namelist = case(SLAB, "climatology", history={"out": {"indices": ["warmth"], "every": "8d"}})
    namelist["diagnostics"] = {"warmth": {"field": "sst", "anomaly": "climatology", "region": "north"}}
    expected = esmdriver.run(namelist)["out"].warmth.values.item()
    assert derivatives(namelist, "warmth").index_value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", OCEANS)
def test_each_ocean_agrees_with_its_twins(kind):
    namelist = case(OCEANS[kind], "climatology", length="16d", members=2)
    found = derivatives(namelist, "nino34", begin="2001-01-09")
    for name in ("t2m", "ws10"):
        assert found[name].sum() == pytest.approx(twins_response(namelist, {"fields": name}, 0.25), rel=0.02)
    # Water under pack ice is at its freezing point, where the derivative holds only for far smaller changes.
    expected = twins_response(namelist, {"fields": "sst", "target": "initial"}, 0.02)
    assert found.initial_sst.where(abs(found.lat) < 70).sum() == pytest.approx(expected, rel=0.01)


def test_a_patch_in_a_window_agrees_with_its_twin():
    lat, lon = np.arange(-85.0, 90, 10), np.arange(5.0, 360, 10)
    dataset(days(17), lat, lon, t2m=[299] * 17, ws10=[6] * 17).to_netcdf("air.nc")
    namelist = case({"type": "slab", "grid": "10deg"}, {"path": "air.nc"}, length="16d", members=2)
    found = derivatives(namelist, "nino34", begin="+8d")
    edit = {"fields": "t2m", "region": {"lat": [-10, 0], "lon": [200, 220]}, "from": "+3d", "until": "+11d"}
    inside = found.t2m.sel(lat=slice(-10, 0), lon=slice(200, 220), time=slice("2001-01-04", "2001-01-11"))
    assert inside.sum() == pytest.approx(twins_response(namelist, edit, 3), rel=0.02)
    assert found.index_value == pytest.approx(esmdriver.open_run("twin0")["out"].nino34.values[-1].mean(), abs=0.1)


def test_it_passes_through_coupled_models_and_pacemakers():
    pacemaker = {"target": "state", "fields": "sst", "replace": "climatology", "timescale": "20d", "region": "nino3"}
    namelist = case(SLAB | {"step": "2d"}, {"type": "ebm", "grid": "hpx2"}, length="16d", edits=[pacemaker])
    found = derivatives(namelist, "nino34", begin="+8d")
    expected = twins_response(namelist, {"fields": "sst", "target": "initial"}, 0.2)
    assert found.initial_sst.sum() == pytest.approx(expected, rel=0.01)
    assert found.hfsea.sum() == pytest.approx(twins_response(namelist, {"fields": "hfsea"}, 20), rel=0.01)
    assert "sst" in xr.load_dataset("run/sensitivity.nc", group="atmosphere")


def test_two_tanks_agree_with_their_twins():
    namelist = tanks(length="9d") | {"diagnostics": {"heat": {"field": "sea"}}}
    found = derivatives(namelist, "heat", begin="+6d")
    assert found.flow.sum() == pytest.approx(twins_response(namelist, {"fields": "flow"}, 1, "heat", "3d"), rel=1e-4)


def test_a_torch_module_with_a_card():
    torch.manual_seed(0)
    namelist = case(card(), length="4d", members=2)
    expected = twins_response(namelist, {"fields": "sst", "target": "initial"}, 0.5, "global_sst", "4d")
    assert derivatives(namelist, "global_sst").initial_sst.sum() == pytest.approx(expected, rel=1e-3)


def test_repeating_steps_from_few_kept_states_gives_the_same_bits(monkeypatch):
    namelist = case(SLAB, {"type": "ebm", "grid": "hpx2", "step": "12h"}, length="12d", members=3)
    expected = derivatives(namelist, "global_sst", begin="+5d", output="all.nc")
    monkeypatch.setattr(adjoint, "SPARE_BYTES", 0)
    xr.testing.assert_equal(derivatives(namelist, "global_sst", begin="+5d"), expected)


def test_the_command_leaves_a_run_as_it_is_and_report_draws_it():
    path = save(case(SLAB, "climatology", history={"out": {"indices": ["nino34"], "every": "4d"}}))
    run = esmdriver.run(path)
    before = Path("run/provenance.json").read_text()
    cli("sensitivity", path, "--index", "nino34", "--from", "2001-01-05", "--until", "2001-01-09")
    assert xr.load_dataset("run/sensitivity.nc").index_value == pytest.approx(run["out"].nino34.values[-1, 0], abs=1e-4)
    assert Path("run/provenance.json").read_text() == before
    assert "nino34" in Path(esmdriver.report("run/sensitivity.nc")).read_text()
    with pytest.raises(InputError, match=r"ensemble\.seed"):
        esmdriver.sensitivity(path, "nino34", overrides=["ensemble.seed=5"])


def test_a_run_can_follow_its_sensitivity():
    namelist = case(SLAB, "climatology", length="2d")
    esmdriver.sensitivity(namelist, "nino34")
    assert esmdriver.run(namelist).finished and Path("run/sensitivity.nc").exists()


@pytest.mark.parametrize(
    ("index", "options", "message"),
    [
        ("nino43", {}, "Did you mean"),
        ("ice_extent_north", {}, "threshold"),
        ("nino34", {"until": "2002-01-01"}, "must lie within the run"),
    ],
)
def test_what_has_no_derivative_is_refused(index, options, message):
    with pytest.raises(InputError, match=message):
        esmdriver.sensitivity(case(SLAB, "climatology"), index, **options)
