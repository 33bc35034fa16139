import numpy as np
import pytest

import esmdriver
from esmdriver import InputError
from helpers import case, daily_wind, dataset, days, stream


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
    "edit", [{"fields": "u10"}, {"fields": "ws10", "target": "initial"}, {"fields": "ws10", "until": "2000-01-01"}]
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
    with pytest.raises(InputError, match="holds no sea"):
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
