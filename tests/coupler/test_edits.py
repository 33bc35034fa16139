import json
from pathlib import Path

import numpy as np
import pytest

import esmdriver
from esmdriver import InputError
from esmdriver.coupler.edits import Edit
from esmdriver.fields import FIELDS
from esmdriver.namelist.schema import load_case
from helpers import LAT, Probe, case, daily_wind, dataset, days, stream

WIND = ["u10", "v10", "ws10"]
SPELLINGS = [["u10", "v10"], ["ws10"], WIND]
BUCKET = {"type": "bucket", "grid": "30deg"}


def received(atmosphere, *edits, directory="run", length="10d"):
    ocean = {"type": "bucket", "grid": "30deg"}
    run = esmdriver.run(case(ocean, atmosphere, directory, length, edits=list(edits), history={"out": stream("ws10")}))
    return run["out"].ws10[:, 0].load()


def test_edits_apply_in_order_within_a_ramped_window():
    window = {"from": "2001-01-03", "until": "2001-01-09", "ramp": "2d"}
    got = received(
        daily_wind([4] * 10), {"fields": "ws10", "add": 2, **window}, {"fields": "ws10", "scale": 2, "weight": 0.5}
    )
    np.testing.assert_allclose(got[:, 0, 0], 1.5 * (4 + 2 * np.array([0, 0, 0.25, 0.75, 1, 1, 0.75, 0.25, 0, 0])))


def test_outside_its_region_and_window_forcing_keeps_its_bits():
    control = received("climatology", directory="control")
    edit = {
        "fields": "ws10",
        "add": 3,
        "region": {"lat": [0, 60], "lon": [150, -150], "taper": 5},
        "from": "2001-01-04T12:00",
    }
    changed = received("climatology", edit) != control
    assert not changed[:3].any() and (changed[3:].sum(("lat", "lon")) == 4).all()
    assert changed[3:].sel(lat=[15, 45], lon=[165, 195]).all()
    assert received("climatology", edit | {"add": 0}, directory="zero").equals(control)


def test_an_edit_of_a_component_reaches_the_speed():
    dataset(days(11), u10=[0] * 11, v10=[4] * 11).to_netcdf("in.nc")
    assert (received({"path": "in.nc"}, {"fields": "u10", "add": 3}) == 5).all()


def test_replace_in_part():
    other = daily_wind([8] * 10, "other.nc")
    assert (received(daily_wind([4] * 10), {"fields": "ws10", "replace": other, "weight": 0.25}) == 5).all()


def test_an_initial_edit_applies_once():
    runs = []
    for edits in ([], [{"fields": "sst", "add": 2, "target": "initial"}]):
        history = {"out": {"indices": ["global_sst"], "every": "1d", "time": "instant"}}
        runs.append(
            esmdriver.run(
                case(
                    {"type": "slab", "grid": "hpx2"},
                    "climatology",
                    f"run{len(edits)}",
                    "30d",
                    edits=edits,
                    history=history,
                )
            )
        )
    difference = (runs[1]["out"].global_sst - runs[0]["out"].global_sst).values[:, 0]
    assert 1.8 < difference[0] < 2 and (np.diff(difference) < 0).all()


@pytest.mark.parametrize(
    "edit", [{"fields": "t2m"}, {"fields": "ws10", "target": "initial"}, {"fields": "ws10", "until": "2000-01-01"}]
)
def test_an_edit_that_reaches_nothing_is_an_error(edit):
    with pytest.raises(InputError, match="would change nothing"):
        received("climatology", edit | {"add": 1})


def test_an_edit_that_begins_after_the_stop_or_lies_on_land_is_an_error():
    with pytest.raises(InputError, match="begins after the run stops"):
        received("climatology", {"fields": "ws10", "add": 1, "from": "2010-01-01"})
    late = case(
        {"type": "bucket"}, "climatology", length="1y", edits=[{"fields": "ws10", "add": 1, "from": "2001-06-01"}]
    )
    assert esmdriver.run(late, ["run.length=2d", "run.directory=trial"]).finished
    sahara = {"fields": "ws10", "add": 1, "region": {"lat": [18, 26], "lon": [0, 20]}}
    with pytest.raises(InputError, match="covers no sea"):
        esmdriver.check(case({"type": "slab"}, "climatology", edits=[sahara]))


def test_another_year_runs_on_across_the_new_year():
    source = daily_wind(np.arange(1100.0) / 20, start="1998-01-01") | {"fallback": "climatology"}
    edit = {"fields": "ws10", "replace": {"year": 1998}, "from": "2000-12-30"}
    ocean = {"type": "bucket"}
    run = esmdriver.run(
        case(ocean, source, start="2000-12-29", length="5d", edits=[edit], history={"out": stream("ws10")})
    )
    np.testing.assert_allclose(run["out"].ws10[:, 0, 0] * 20, [1093, 363, 364, 365, 366], rtol=1e-6)
    with pytest.raises(InputError, match=r"edits.0: .*from 1998-01-01 to"):
        esmdriver.check(
            case(ocean, source, "other", "5d", start="2000-12-29", edits=[edit | {"replace": {"year": 1990}}])
        )
    with pytest.raises(InputError, match="no other years"):
        received("climatology", edit, directory="other")


def test_a_named_region_is_its_box():
    edit = {"fields": "ws10", "add": 3}
    named = received("climatology", edit | {"region": {"name": "north_pacific", "taper": 5}})
    box = {"lat": [20, 60], "lon": [120, 255], "taper": 5}
    assert named.equals(received("climatology", edit | {"region": box}, directory="box"))
    with pytest.raises(InputError, match="Did you mean 'nino34'"):
        received("climatology", edit | {"region": "nino3.4"})


def test_a_mask_file_on_a_grid_of_its_own():
    lat, lon = np.arange(55.0, 0, -10), np.arange(-55.0, 30, 10)  # Regional, from the north, across longitude 0.
    basins = np.where(lat[:, None] > 30, np.where(lon < -10, 2, 1), np.nan)
    dataset([0], lat, lon, basin=basins[None]).to_netcdf("basins.nc")
    edit = {"fields": "ws10", "add": 3, "region": {"mask": "basins.nc", "codes": 2}}
    got = received(daily_wind([4] * 10), edit)[0]
    np.testing.assert_allclose(got.sel(lat=45, lon=[315, 345]), [7, 6], rtol=1e-6)
    assert (got != 4).sum() == 2
    with pytest.raises(InputError, match="basin numbers"):
        received("climatology", edit | {"region": {"mask": "basins.nc"}}, directory="other")


def edited(source, edits, names, t0="2001-01-02", t1=None):
    """Some fields of a source with edits, as `(field, [depth,] cell)`."""
    probe = Probe(source, start=t0, stop=t1 or t0)
    settings = load_case(case(BUCKET, source, edits=edits))
    changes = [Edit(k, edit, probe.reader.setup) for k, edit in enumerate(settings.edits)]
    times = probe.calendar.parse(t0), probe.calendar.parse(t1 or t0)
    return np.array([probe.reader.source_field(FIELDS[name], changes).read(*times)[0].numpy() for name in names])


def steady(path="in.nc", **fields):
    """A source of 6-hourly instants that never change."""
    dataset(days(17, freq="6h"), **{name: [value] * 17 for name, value in fields.items()}).to_netcdf(path)
    return {"path": path}


def monthly(path, start="2001-01-01", **fields):
    dataset(days(len(next(iter(fields.values()))), start, "MS"), **fields).to_netcdf(path)
    return {"path": path}


def normal_winds():
    return monthly("normal.nc", u10=[1] * 12, v10=[-2] * 12, ws10=[7] * 12) | {"type": "climatology"}


@pytest.mark.parametrize("stored", [{}, {"ws10": 6}])
def test_each_way_to_scale_or_replace_the_wind_gives_the_same(stored):
    source = steady(u10=3, v10=4, **stored)
    control = np.array([3, 4, stored.get("ws10", 5)])[:, None]
    part = {"weight": 0.5, "region": "north", "from": "2001-01-01T12", "ramp": "2d"}
    share = 0.5 * 0.5 * np.repeat(LAT > 0, 12)  # On 2 January the ramp is half-way up.
    for action, target in [({"scale": 0.8}, 0.8 * control), ({"replace": normal_winds()}, [[1], [-2], [7]])]:
        first, *others = (
            edited(source, [{"fields": fields} | action | part], WIND, "2001-01-02", "2001-01-03")
            for fields in SPELLINGS
        )
        np.testing.assert_allclose(first, control + share * (target - control), rtol=1e-6)
        assert all((other == first).all() for other in others)
        assert (first[:, share == 0] == control).all()


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([{"fields": "u10", "add": 9}], [12, 4, 304**0.5]),
        ([{"fields": "v10", "scale": 0}], [3, 0, 153**0.5]),
        ([{"fields": ["u10", "v10"], "scale": -1}], [-3, -4, 13]),
        ([{"fields": "ws10", "add": 13}], [6, 8, 26]),
        ([{"fields": "ws10", "add": -20}], [0, 0, 0]),
        ([{"fields": "u10", "add": -3}, {"fields": "ws10", "add": 160**0.5}], [0, 8, 2 * 160**0.5]),
    ],
)
def test_the_rest_of_the_wind_follows_and_keeps_its_gusts(edits, expected):
    source = steady(u10=3, v10=4, ws10=13)  # The gusts are 12 m s-1.
    np.testing.assert_allclose(edited(source, edits, WIND)[:, 0], expected, atol=1e-5)


def test_an_edit_of_the_wind_with_no_meaning_is_refused():
    source = steady(u10=3, v10=4)
    for edit, message in [
        ({"fields": WIND, "add": 1}, "each decides the other"),
        ({"fields": ["u10", "ws10"], "scale": 2}, "only one of its components"),
        ({"fields": "ws10", "scale": -1}, "speed negative"),
        ({"fields": "u10", "replace": normal_winds()}, "Replace both"),
        ({"fields": "ws10", "replace": steady("speed.nc", ws10=5)}, "has no u10, which is part of the same"),
    ]:
        with pytest.raises(InputError, match=f"edits.0.*{message}"):
            edited(source, [edit], WIND)
    with pytest.raises(InputError, match=r"edits\.0: its effect on ws10 depends on u10"):
        edited({"path": "speed.nc"}, [{"fields": "u10", "add": 1}], ["ws10"])


def test_a_replacement_of_which_nothing_is_taken_is_refused():
    edit = {"fields": "ws10", "replace": steady("air.nc", t2m=280) | {"fallback": "climatology"}}
    with pytest.raises(InputError, match=r"edits\.0 takes nothing from .*air\.nc"):
        esmdriver.check(case(BUCKET, steady(ws10=4), length="1d", edits=[edit]))


def column(depth):
    data = dataset(days(3), thetao=[290] * 3).expand_dims(depth=depth, axis=1)
    data.depth.attrs = {"units": "m", "positive": "down"}
    data.to_netcdf("sea.nc")
    return {"path": "sea.nc"}


def test_sst_is_the_top_of_thetao():
    source = column([5.0, 50.0, 500.0])
    for fields, warming in [(["sst"], [2, 0, 0]), (["thetao"], [2, 2, 2]), (["sst", "thetao"], [2, 2, 2])]:
        edits = [{"fields": fields, "add": 2}]
        assert (edited(source, edits, ["thetao"])[0, :, 0] - 290).tolist() == warming
        assert (edited(source, edits, ["sst"]) == 292).all()
    assert (edited(steady(sst=290), [{"fields": "thetao", "add": 2}], ["sst"]) == 292).all()


def test_an_edit_of_sst_must_reach_the_models_top_level():
    ocean = {"type": "column", "grid": "30deg", "initial": column([1.0, 5.0, 500.0])}
    with pytest.raises(InputError, match=r"cannot reach its amount.*at 5 m, takes 0%"):
        esmdriver.check(case(ocean, edits=[{"fields": "sst", "add": 2, "target": "initial"}]))
    with pytest.raises(InputError, match=r"edits\.0 takes thetao from 290 to 390 K at 2001-01-01"):
        esmdriver.check(case(ocean, edits=[{"fields": "thetao", "add": 100, "target": "initial"}]))


@pytest.mark.parametrize(
    "keys", [{"shift": "10y"}, {"shift": "3600d"}, {"cycle": [1992, 1994]}, {"shift": "9y", "beyond": "climatology"}]
)
def test_another_year_is_one_of_the_runs_clock(keys):
    source = daily_wind(np.arange(1461.0) / 20, start="1991-01-01") | keys
    edit = {"fields": "ws10", "replace": {"year": 2002}}
    got = edited(source, [edit], ["ws10"], "2004-03-01", "2004-04-01")
    np.testing.assert_allclose(got, edited(source, [], ["ws10"], "2002-03-01", "2002-04-01"), rtol=1e-6)


def test_check_tells_what_each_edit_does():
    edits = [
        {"fields": "ws10", "add": 2, "region": {"lat": [0, 30]}, "from": "2001-01-02"},
        {"fields": ["u10", "v10"], "scale": 0.5},
    ]
    said = "\n".join(esmdriver.check(case(BUCKET, steady(ws10=4), length="3d", edits=edits)).notes)
    assert (
        "edits.0 changes ocean.ws10 by up to +2 m s-1, and by +2 m s-1 on average, over 128 million km2 "
        "(25% of the model's area), from 2001-01-02 to 2001-01-04." in said
    )
    assert "edits.1 changes ocean.ws10 by up to -3 m s-1, and by -2.17 m s-1" in said  # 2 + 1/4 x 2/3.


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"add": 275.15}, "takes t2m from 310 to 585.15 K at 2001-01-01"),
        ({"scale": 1.1}, "takes t2m from 310 to 341 K"),
        ({"scale": 1e39}, "takes t2m from 310 to inf K"),
        ({"add": 2, "region": {"lat": [5, 25], "lon": [5, 25], "taper": 40}}, "cannot reach.*at most 10"),
        ({"add": 2, "region": {"lat": [13, 43], "taper": 15}}, "cannot reach.*on the field's grid"),
    ],
)
def test_check_refuses_an_edit_that_is_too_strong_or_too_weak(edit, message):
    ocean = BUCKET | {"imports": "t2m", "units": "K"}
    with pytest.raises(InputError, match=f"edits.0 {message}"):
        esmdriver.check(case(ocean, steady(t2m=310), length="3d", edits=[{"fields": "t2m"} | edit]))


def test_monthly_records_that_have_been_used_may_not_change():
    own = [4, 5, 6, 7, 8, 9]
    edits = [{"fields": "ws10", "replace": monthly("other.nc", ws10=own[:4]), "weight": 0.5}]
    namelist = case(BUCKET, monthly("own.nc", ws10=own[:4]), start="2001-03-01", length="2d", edits=edits)
    esmdriver.run(namelist)
    assert "edits.0 does not change ocean.ws10" in Path("run/run.log").read_text()
    for path, month in [("own.nc", 0), ("own.nc", 3), ("other.nc", 2), ("other.nc", 3)]:
        monthly(path, ws10=own + np.eye(6)[month])
        with pytest.raises(InputError, match=f"{path} has changed since the run read it"):
            esmdriver.check(namelist, ["run.length=4d"])
        monthly(path, ws10=own)  # With two more months, of which the run would have used the first.
    esmdriver.check(namelist, ["run.length=4d"])


def test_a_month_with_missing_values_can_be_repaired_after_it_was_a_neighbour():
    values = np.full((3, 6, 12), 4.0)
    values[1, 0, 0] = np.nan
    namelist = case(BUCKET, monthly("own.nc", ws10=values), length="1d")
    esmdriver.run(namelist)
    monthly("own.nc", ws10=[4, 4, 4])
    esmdriver.check(namelist, ["run.length=2mo"])


def test_a_run_of_version_0_2_goes_on_only_if_its_edits_so_far_mean_the_same():
    edits = [{"fields": "u10", "add": 1}, {"fields": WIND, "scale": 0.8, "from": "2001-01-02"}]
    namelist = case(BUCKET, steady(u10=3, v10=4), length="3d", edits=edits, history={"out": stream("ws10")})

    def pretend_it_is_old():
        provenance = json.loads(Path("run/provenance.json").read_text())
        del provenance["old_edits_until"]
        Path("run/provenance.json").write_text(json.dumps(provenance))

    esmdriver.run(namelist, ["run.length=1d"])
    pretend_it_is_old()
    esmdriver.run(namelist, ["run.length=2d"])
    esmdriver.check(namelist, ["run.length=3d"])
    pretend_it_is_old()
    branch = ["run.directory=twin", "run.branch={from: run, at: 2001-01-03}"]
    for overrides in ([], branch):
        with pytest.raises(InputError, match=r"edits\.1 had another effect on ws10"):
            esmdriver.check(namelist, ["run.length=3d", *overrides])
    assert esmdriver.open_run("run")["out"].ws10.shape[0] == 2
