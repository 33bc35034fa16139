"""Marine heatwaves and their threshold, against the package mhw-detect, a port of Hobday et al.'s own code."""

import inspect
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import pytest

import esmdriver
from helpers import dataset, days
from history.test_heatwaves import monthly, red_noise, replayed

try:
    version("mhw-detect")
except PackageNotFoundError:
    pytest.skip("needs the package mhw-detect", allow_module_level=True)

DATES = days(3652, "1993-01-01")


def prepared(output, **keys):
    period = {"start": "1993-01-01", "stop": "2003-01-01", "forcing": {"path": "all.nc", "stamp": "start"}}
    prepare = {"output": output, "climatology": "daily", "smooth": True, "fields": ["sst"], **period, **keys}
    esmdriver.prepare({"prepare": prepare, "compute": {"processes": 1}})
    return {"type": "climatology", "path": output}


def published_detect():
    """Its function `detect`, with two spellings changed that numpy 2 no longer takes."""
    from src.mhw_detect.detection import marineHeatWavesOpt

    source = inspect.getsource(marineHeatWavesOpt).replace("np.NaN", "np.nan").replace("doy[tt] =", "(doy[tt],) =")
    module = {}
    exec(source, module)
    return module["detect"]


def test_thresholds_days_and_intensities_agree():
    detect = published_detect()
    season = 3 * np.sin(2 * np.pi * np.arange(len(DATES)) / 365.25)[:, None, None]
    sst = (290 + season + 0.3 * red_noise(len(DATES), memory=0.93)).astype("f4")
    dataset(DATES, sst=sst).to_netcdf("all.nc")
    namelist = replayed(sst, prepared("q90.zarr", quantile=0.9), prepared("mean.zarr"), start="1993-01-01")
    out = esmdriver.run(namelist)["out"].isel(member=0).load()

    ordinals = np.array([date.toordinal() for date in DATES])
    within = np.zeros((len(DATES), 1, 12), bool)
    peaks = []
    for column in range(12):
        events, _, _ = detect(ordinals, sst[:, 2, column].copy(), climatologyPeriod=[1993, 2002])
        for first, last in zip(events["time_start"], events["time_end"]):
            within[:, 0, column] |= (ordinals >= first) & (ordinals <= last)
        peaks.append((events["intensity_max"].max(), events["intensity_cumulative"].sum()))

    # Its year has 366 days and ours 365, so thresholds differ a little, and a day that ties may decide an event.
    ours = out.isel(lat=2)
    theirs = monthly(within, "1993-01-01").sum()[:, 0].values
    assert (ours.mhw_days.round() == theirs).mean() > 0.99
    assert ours.mhw_days.sum() == pytest.approx(theirs.sum(), rel=0.01)
    np.testing.assert_allclose(ours.mhw_intensity.max("time"), np.array(peaks)[:, 0], atol=0.02)
    np.testing.assert_allclose(ours.mhw_cumulative.sum("time"), np.array(peaks)[:, 1], rtol=0.04)
