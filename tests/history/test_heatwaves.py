"""Marine heatwaves, against a plain reading of their definition. tests/peers has a published implementation."""

import itertools

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError
from helpers import LAT, LON, assert_same, case, dataset, days, stream

MEASURES = ["mhw_days", "mhw_intensity", "mhw_cumulative", "mhw_probability"]


def red_noise(count, memory=0.8, seed=0):
    noise = np.random.default_rng(seed).normal(size=(count, len(LAT), len(LON)))
    return np.array(list(itertools.accumulate(noise, lambda before, new: memory * before + new)))


def within_heatwaves(is_above):
    """Marks runs of five days or more, and gaps of up to two days between them."""
    within = np.zeros(len(is_above), bool)
    end_of_last = -99
    for warm, run in itertools.groupby(range(len(is_above)), lambda day: is_above[day]):
        first, *others = run
        if warm and len(others) >= 4:
            within[end_of_last if first - end_of_last <= 2 else first : others[-1] + 1] = True
            end_of_last = others[-1] + 1
    return within


def replayed(sst, threshold, normal, start="2001-01-01", **more):
    """A run whose daily means are those of `sst`."""
    dataset(days(len(sst), start), sst=sst).to_netcdf("sst.nc")
    diagnostics = {"mhw": {"field": "sst", "heatwave": threshold, "anomaly": normal}}
    history = {"out": stream(*MEASURES, every="1mo"), "index": {"indices": ["mhw_days"], "every": "1mo"}}
    ocean = {"type": "bucket", "grid": "30deg", "imports": "sst", "units": "K"}
    source = {"path": "sst.nc", "stamp": "start"}
    return case(ocean, source, length=f"{len(sst)}d", start=start, diagnostics=diagnostics, history=history, **more)


def constant(value, path):
    dataset(days(365), sst=[value] * 365).to_netcdf(path)
    return {"type": "climatology", "path": path, "stamp": "start"}


def monthly(values, start="2001-01-01"):
    return xr.DataArray(values, {"time": days(len(values), start)}, ("time", "lat", "lon")).resample(time="MS")


def test_days_intensity_and_probability_follow_the_definition_across_restarts():
    sst = (290 + red_noise(120)).astype("f4")
    namelist = replayed(sst, constant(290.3, "threshold.nc"), constant(290, "normal.nc"))
    run = esmdriver.run(namelist)
    out = run["out"].isel(member=0)
    within = np.apply_along_axis(within_heatwaves, 0, sst > 290.3)
    assert 0.1 < within.mean() < (sst > 290.3).mean() and (within & (sst <= 290.3)).any()
    np.testing.assert_allclose(out.mhw_days, monthly(within).sum(), atol=1e-5)
    np.testing.assert_array_equal(out.mhw_probability, monthly(within).max())
    np.testing.assert_allclose(out.mhw_intensity, monthly(within * (sst - 290)).max(), atol=1e-4)
    np.testing.assert_allclose(out.mhw_cumulative, monthly(within * (sst - 290)).sum(), atol=2e-3)
    area_mean = out.mhw_days.weighted(out.wet_area).mean(("lat", "lon"))
    np.testing.assert_allclose(run["index"].mhw_days[:, 0], area_mean, rtol=1e-5)

    for length in (29, 31, 33, 62, 120):  # Each stop but the last leaves days undecided.
        esmdriver.run(namelist, ["run.directory=legs", f"run.length={length}d"])
    assert_same("run", "legs")


def test_the_probability_is_over_members_and_ice_has_no_heatwaves():
    calm = esmdriver.run(
        case(
            {"type": "slab", "grid": "hpx4", "weather": 0}, "climatology", "calm", "2mo", history={"out": stream("sst")}
        )
    )
    diagnostics = {"mhw": {"field": "sst", "heatwave": {"path": calm.location("out"), "member": 0}}}
    history = {"out": stream("mhw_probability", "sic", every="1mo", statistics=["mean"])}
    namelist = case({"type": "slab", "grid": "hpx4"}, "climatology", length="1mo", members=4)
    out = esmdriver.run(namelist | {"diagnostics": diagnostics, "history": history})["out"]
    np.testing.assert_array_equal(out.mhw_probability_mean, out.mhw_probability.mean("member"))
    assert {0.25, 0.5, 0.75} <= set(np.unique(out.mhw_probability_mean))
    assert (out.sic > 0.9).any() and out.mhw_probability.where(out.sic > 0.9).max() == 0


@pytest.mark.parametrize(
    ("diagnostic", "variable", "message"),
    [
        ({"field": "sst", "heatwave": "climatology"}, "mhw_intensity", "Give that as 'anomaly'"),
        ({"field": "sst", "heatwave": "climatology"}, "mhw", "mhw_days"),
        ({"field": "thetao", "heatwave": "climatology"}, "mhw_days", "without levels"),
        ({"field": "sst", "heatwave": "climatology", "above": 1}, "mhw_days", "no other threshold"),
        ({"field": "sst", "heatwave": "climatology"}, "mhw_days", "must be a daily one"),
        ({"field": "sst", "heatwave": 301}, "mhw_days", "not a number"),
    ],
)
def test_check_refuses(diagnostic, variable, message):
    namelist = case({"type": "slab", "grid": "hpx2"}, "climatology", history={"out": stream(variable, every="1mo")})
    with pytest.raises(InputError, match=message):
        esmdriver.check(namelist | {"diagnostics": {"mhw": diagnostic}})


def test_the_threshold_and_the_climatology_cannot_be_swapped():
    dataset(days(730), sst=290 + red_noise(730)).to_netcdf("past.nc")
    prepare = {"climatology": "daily", "start": "2001-01-01", "length": "2y", "fields": ["sst"]}
    prepare["forcing"] = {"path": "past.nc", "stamp": "start"}
    mean, quantile = (
        {
            "type": "climatology",
            "path": str(esmdriver.prepare({"prepare": prepare | more, "compute": {"processes": 1}})),
        }
        for more in ({"output": "mean.zarr"}, {"output": "q90.zarr", "quantile": 0.9})
    )
    esmdriver.check(replayed(290 + red_noise(9), quantile, mean))
    with pytest.raises(InputError, match=r"heatwave: .*mean\.zarr is a mean"):
        esmdriver.check(replayed(290 + red_noise(9), mean, quantile))
    with pytest.raises(InputError, match=r"anomaly: .*q90\.zarr is a quantile"):
        esmdriver.check(replayed(290 + red_noise(9), quantile, quantile))
