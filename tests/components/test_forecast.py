from dataclasses import replace

import h5py
import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError
from esmdriver.coupler.reader import Reader
from esmdriver.fields import FIELDS
from helpers import LAT, LON, Probe, case, days, stream

KEYS = {"starts": {"from": "2001-01-01", "every": "2d"}, "grid": "30deg"}


def predicted(channels, starts=3, leads=13):
    """The speed is 10 x start + lead, and the temperature is 280 K plus the row."""
    values = np.zeros((starts, leads, channels, 6, 12), "f4")
    speed = (10 * np.arange(starts)[:, None] + np.arange(leads))[..., None, None]
    values[:, :, 65], values[:, :, 66], values[:, :, 67] = 0.6 * speed, 0.8 * speed, 280 + np.arange(6)[:, None]
    values[:, :, 12], values[:, :, 68] = 900, 101000
    with h5py.File("out.h5", "w") as file:
        file["predicted"] = values
    return {"type": "forecast", "path": "out.h5"}


@pytest.mark.parametrize(("channels", "leads_a_day"), [(69, 4), (162, 1), (166, 1)])
@pytest.mark.parametrize("leads", [13, 3, 6])
def test_oneforecast_and_pnp(channels, leads_a_day, leads):
    probe = Probe(predicted(channels, leads=leads) | KEYS, start="2001-01-03T06")
    assert probe.value("ws10", "2001-01-03T12") == pytest.approx(10 + leads_a_day / 2)
    assert probe.read("t2m", "2001-01-03T06").reshape(6, 12)[:, 0].tolist() == [285, 284, 283, 282, 281, 280]
    assert [probe.value(name, "2001-01-03T06") for name in ("z1000", "msl")] == [900, 101000] and probe.source_field(
        "olr"
    ) is None


def test_the_first_lead_decides_which_forecast_covers_the_start():
    source = (
        predicted(69)
        | KEYS
        | {"first_lead": "6h", "grid": {"lat": [90, -60]}, "starts": ["2001-01-01", "2001-01-03", "2001-01-05"]}
    )
    assert Probe(source, start="2001-01-03").value("ws10", "2001-01-03") == pytest.approx(7)
    notes = esmdriver.check(case({"type": "bucket"}, source, start="2001-01-03", length="1d")).wiring[0][2]
    assert "the forecast of 2001-01-01, whose first lead is 6h, with rows from 90 to -60" in notes
    with pytest.raises(InputError, match=r"No forecast .* covers 2001-01-01"):
        Probe(source)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({}, "'starts'.*'grid'"), (KEYS | {"starts": ["2001-01-01"]}, "must give 3 dates")],
)
def test_what_a_file_cannot_say_is_asked_for(keys, message):
    with pytest.raises(InputError, match=message):
        Probe(predicted(69) | keys)


def test_no_forecast_from_after_the_start_is_taken():
    probe = Probe(predicted(69) | KEYS, start="2001-01-02")
    later = probe.calendar.parse("2001-01-03T06")
    reader = Reader(probe.reader.settings, replace(probe.reader.setup, first_need=later))
    assert reader.source_field(FIELDS["ws10"]).read(later, later).mean() == pytest.approx(9)  # Lead 9 of the first.
    assert all("digest:" in mark for mark in reader.inputs.values())
    with pytest.raises(InputError, match="issued by the run's start, 2001-01-02"):
        Reader(probe.reader.settings, replace(probe.reader.setup, first_need=probe.calendar.parse("2001-01-05")))


def test_past_the_last_lead():
    namelist = case(
        {"type": "bucket", "step": "2d", "grid": "30deg"},
        predicted(69) | KEYS,
        length="6d",
        history={"out": stream("ws10", every="2d")},
    )
    with pytest.raises(InputError, match=r"after 2001-01-04.*beyond: climatology"):
        esmdriver.run(namelist)
    got = esmdriver.run(namelist, ["components.atmosphere.beyond=climatology"])["out"].ws10[:, 0]
    history = {"out": stream("ws10")}
    climate = (
        esmdriver.run(case({"type": "bucket", "grid": "30deg"}, "climatology", "climate", "6d", history=history))["out"]
        .ws10[:, 0]
        .values
    )
    np.testing.assert_allclose(got[0], 4, rtol=1e-6)
    np.testing.assert_allclose(
        got[1:].mean(("lat", "lon")), [(10 + climate[3].mean()) / 2, climate[4:].mean()], rtol=0.02
    )


def test_each_ocean_member_gets_its_atmosphere_member():
    coords = {
        "time": days(2),
        "number": [1, 2, 3],
        "prediction_timedelta": np.array([0, 12, 24, 72], "m8[h]"),
        "longitude": LON,
        "latitude": LAT,
    }
    values = (10 * np.arange(2)[:, None] + np.arange(3))[..., None, None, None] + np.zeros((4, 12, 6))
    xr.Dataset({"10m_wind_speed": (list(coords), values)}, coords).to_zarr("ens.zarr", zarr_format=2)
    namelist = case(
        {"type": "bucket"},
        {"type": "forecast", "path": "ens.zarr"},
        start="2001-01-02",
        length="3d",
        members=3,
        history={"out": stream("ws10")},
    )
    assert esmdriver.run(namelist)["out"].ws10[-1, :, 0].values.tolist() == [10, 11, 12]
    larger = esmdriver.run(namelist, ["ensemble.members=4", "run.directory=other"])
    assert larger["out"].ws10[-1, :, 0].values.tolist() == [10, 11, 12, 10]
    with pytest.raises(InputError, match="type: forecast"):
        Probe({"path": "ens.zarr"}).source_field("ws10")
