"""Edits are judged by what a model receives: in its own intervals, and in its own sea."""

import json
from pathlib import Path

import numpy as np
import pytest

import esmdriver
from coupler.test_edits import BUCKET, edited, monthly, steady
from esmdriver import InputError
from esmdriver.fields import FIELDS
from esmdriver.namelist.schema import load_case
from esmdriver.parallel.communicator import Communicator
from esmdriver.runtime.case import CaseOptions, build_case
from helpers import LAT, case, daily_wind, dataset, days, stream

SPELL = {"from": "2001-01-10", "until": "2001-01-13"}
WEATHER = [1] * 9 + [10, 14, 12] + [1] * 9  # Daily means, of which those in SPELL stand out.
SLAB = {"type": "slab", "grid": "30deg"}


def notes(namelist):
    return "\n".join(esmdriver.check(namelist).notes)


def coarse_source(kind):
    if kind == "monthly":
        return monthly("own.nc", ws10=[4, 6, 5])
    if kind == "instants":
        dataset(days(80, freq="6h"), ws10=[4] * 80).to_netcdf("own.nc")
        return {"path": "own.nc"}
    climatology = monthly("own.nc", ws10=range(3, 15)) | {"type": "climatology"}
    return daily_wind([4] * 5, "short.nc") | {"beyond": climatology} if kind == "beyond" else climatology


@pytest.mark.parametrize("kind", ["monthly", "climatology", "beyond", "instants"])
def test_a_replacement_keeps_its_own_weather(kind):
    source = coarse_source(kind)
    other_edit = {"fields": "ws10", "scale": 1.5}
    edits = [other_edit, {"fields": "ws10", "replace": daily_wind(WEATHER), "region": "north", **SPELL}]
    north = np.repeat(LAT > 0, 12)
    for day, expected in [(9, None), (10, 10), (11, 14), (12, 12), (13, None)]:
        dates = f"2001-01-{day:02}", f"2001-01-{day + 1:02}"
        (got,) = edited(source, edits, ["ws10"], *dates)
        (control,) = edited(source, [other_edit], ["ws10"], *dates)
        np.testing.assert_array_equal(got, np.where(north, expected, control) if expected else control)


def test_the_speed_follows_each_record_of_a_finer_component():
    source = monthly("own.nc", u10=[0] * 3, v10=[4] * 3, ws10=[4] * 3)
    dataset(days(20), u10=[3, -3] * 10).to_netcdf("gusts.nc")
    edit = {"fields": "u10", "replace": {"path": "gusts.nc", "stamp": "start"}}
    got = edited(source, [edit], ["u10", "ws10"], "2001-01-03", "2001-01-05")
    np.testing.assert_allclose(got[:, 0], [0, 5], atol=1e-6)


def test_a_run_with_a_finer_replacement_guards_its_past():
    edits = [{"fields": "ws10", "replace": daily_wind(WEATHER)}]
    source = coarse_source("monthly")
    namelist = case(BUCKET, source, start="2001-01-10", length="2d", edits=edits, history={"out": stream("ws10")})
    assert esmdriver.run(namelist)["out"].ws10[:, 0, 0, 0].values.tolist() == [10, 14]
    daily_wind([*WEATHER[:15], 7])  # The run has not used that day.
    esmdriver.check(namelist, ["run.length=3d"])
    daily_wind([2] * 20)
    with pytest.raises(InputError, match="has changed since the run read it"):
        esmdriver.check(namelist, ["run.length=3d"])
    daily_wind(WEATHER)
    provenance = json.loads(Path("run/provenance.json").read_text())
    del provenance["old_edits_until"]  # As version 0.2 wrote it.
    Path("run/provenance.json").write_text(json.dumps(provenance))
    with pytest.raises(InputError, match=r"edits\.0 had another effect on ws10"):
        esmdriver.check(namelist, ["run.length=3d"])


@pytest.mark.parametrize("field", ["ws10", "u10", "sst"])
def test_a_replacement_keeps_its_detail_in_space(field):
    lat, lon = np.arange(-85.0, 90, 10), np.arange(5.0, 360, 10)
    mean = 290 if field == "sst" else 8
    detail = (mean + np.random.default_rng(0).normal(size=(9, 18, 36))).astype(np.float32)
    others = {"v10": [0] * 9} if field == "u10" else {}
    dataset(days(9), lat, lon, **{field: detail}, **others).to_netcdf("fine.nc")
    source = monthly("own.nc", **{field: [mean, mean + 1]}, **{name: [1, 2] for name in others})
    window = {"from": "2001-01-02", "until": "2001-01-03", "region": "north"}
    edits = [{"fields": [field, *others], "replace": {"path": "fine.nc", "stamp": "start"}, **window}]
    ocean = {"type": "bucket", "grid": "10deg", "imports": field, "units": FIELDS[field].units}

    def received(edits):
        namelist = load_case(case(ocean, source, length="3d", edits=edits))
        (link,) = build_case(namelist, Communicator(), CaseOptions()).forcing.wiring.source_links("ocean")
        return np.array([link.gather(day).reshape(18, 36).numpy() for day in range(3)])

    expected = received([])
    expected[1, lat > 0] = detail[1, lat > 0]
    np.testing.assert_array_equal(received(edits), expected)


def test_another_year_keeps_its_detail_beyond_the_sources_end():
    detail = (8 + np.random.default_rng(0).normal(size=(370, 6, 12))).astype(np.float32)
    source = daily_wind(detail, start="2000-01-01") | {"beyond": "climatology"}
    (got,) = edited(source, [{"fields": "ws10", "replace": {"year": 2000}}], ["ws10"], "2001-01-10", "2001-01-11")
    np.testing.assert_array_equal(got, detail[9].ravel())


def test_edited_air_is_held_to_a_range_over_the_sea():
    air = np.full((6, 12), 300.0)
    air[3, 0] = 322  # The Sahara.
    air[3, 6] = 315  # A sea cell that is as hot as a desert's coast.
    dataset(days(3), t2m=[air] * 3, ws10=[5] * 3).to_netcdf("in.nc")

    def check(*edits):
        return notes(case(SLAB, {"path": "in.nc"}, length="1d", edits=[{"fields": "t2m"} | edit for edit in edits]))

    assert "by up to +8 K" in check({"add": 8})
    assert "by up to +12 K" in check({"add": 12, "region": {"lat": [0, 30], "lon": [-60, 30]}})
    with pytest.raises(InputError, match=r"edits\.0 takes t2m from 300 to 330 K.*range over the sea"):
        check({"scale": 1.1, "region": "south"})
    with pytest.raises(InputError, match=r"edits\.0 with edits\.1 takes t2m from 315 to 327 K"):
        check({"add": 6}, {"add": 6})


def test_a_taper_needs_a_box():
    dataset([0], weight=[1]).to_netcdf("mask.nc")
    edit = {"fields": "ws10", "add": 1, "region": {"mask": "mask.nc", "taper": 30}}
    with pytest.raises(InputError, match="'taper' would do nothing"):
        esmdriver.check(case(BUCKET, steady(ws10=4), length="1d", edits=[edit]))


def test_the_largest_effect_is_what_the_model_receives():
    source = monthly("own.nc", ws10=[4] * 4)
    edits = [{"fields": "ws10", "replace": monthly("other.nc", ws10=[4, 9, 4, 4])}]
    run = esmdriver.run(case(BUCKET, source, length="2mo", edits=edits, history={"out": stream("ws10")}))
    largest = float(run["out"].ws10.max()) - 4
    assert largest > 5.5 and f"by up to +{largest:.3g} m s-1" in Path("run/run.log").read_text()


def test_a_window_that_holds_none_of_the_models_instants_is_refused():
    network = {"widths": [8, 8], "blocks": [1, 1]}
    model = {"grid": "15deg", "fields": ["sst"], "forcing": ["t2m"], "forcing_time": "middle", "seasons": 0}
    model |= {"reference": network, "velocity": network, "context": 8, "response": 8}
    ocean = {"type": "oceanflow", "weights": "random", "variant": "deterministic", "model": model}
    night = {"fields": "t2m", "add": 2, "from": "2001-01-02T18", "until": "2001-01-03T06"}
    with pytest.raises(InputError, match=r"would change nothing: ocean reads t2m only at .* 2001-01-03T12"):
        esmdriver.check(case(ocean, steady(t2m=280), start="2001-01-02", length="2d", edits=[night]))
    noon = night | {"until": "2001-01-03T13"}
    assert "by +2 K on average" in notes(case(ocean, steady(t2m=280), start="2001-01-02", length="2d", edits=[noon]))


def test_a_fallback_can_supply_the_rest_of_the_wind():
    source = steady(ws10=13) | {"fallback": steady("vector.nc", u10=3, v10=4)}
    np.testing.assert_allclose(edited(source, [{"fields": "u10", "add": 9}], ["ws10"]), 304**0.5, rtol=1e-6)


def test_another_year_leaves_a_fallback_climatology_as_it_is():
    source = daily_wind([8] * 365 + [4] * 5, start="2000-01-02") | {"fallback": "climatology"}
    edits = [{"fields": ["t2m", "ws10"], "replace": {"year": 2000}}]
    said = notes(case(SLAB, source, start="2001-01-03", length="1d", edits=edits))
    assert "edits.0 changes ocean.ws10 by up to +4" in said and "edits.0 does not change ocean.t2m" in said
