"""Indices, against maps and against CSV files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import esmdriver
from analysis.test_report import titles
from esmdriver import InputError, score
from esmdriver.analysis import tables
from esmdriver.analysis.score.table import Table, TableSettings
from helpers import case, dataset, days

LAT, LON = np.arange(-85.0, 90, 10), np.arange(5.0, 360, 10)
MONTHS = days(72, "2000-01-01", "MS")
NINO = 27 + np.random.default_rng(0).normal(0, 1, 72).round(2)  # In degrees Celsius.
STARTS = [f"{year}-03-01" for year in (2003, 2004, 2005)]
MARCHES = np.array([38, 50, 62])
CAP = 2 * np.pi * 6.371**2 * (1 - np.sin(np.radians([80, 70])))  # Million km2 north of each latitude.


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Hindcasts of 3 members, which are 0, 1 and 2 K too warm. Their ice ends at 80N, and the truth's in odd years."""
    home = tmp_path_factory.mktemp("indices")
    edge = np.where(MONTHS.year % 2, 80, 70)[:, None, None]
    truth = dataset(MONTHS, LAT, LON, sst=NINO + 273.15, sic=0.5 * (LAT[:, None] > edge))
    truth.to_netcdf(home / "truth.nc")
    dataset(MONTHS[:12], LAT, LON, sst=[300.15] * 12).to_netcdf(home / "normal.nc")
    daily = truth.resample(time="1D").ffill().sel(time=slice("2003", None))
    members = [
        daily.assign(sst=daily.sst.copy(data=daily.sst + error), sic=daily.sic.where(daily.lat > 80, 0))
        for error in range(3)
    ]
    forecast = xr.concat(members, "member")
    forecast.isel(time=np.isin(forecast.time.dt.month, [2, 3, 4, 5])).to_netcdf(home / "forecast.nc")
    normal = {"type": "climatology", "path": str(home / "normal.nc")}
    namelist = case(
        {"type": "echo", "grid": "10deg", "imports": "sst sic"},
        {"path": str(home / "forecast.nc"), "stamp": "start"},
        str(home / "run"),
        "2mo",
        3,
        STARTS,
        diagnostics={"nino34_anomaly": {"field": "sst", "region": "nino34", "anomaly": normal}},
        history={"out": {"indices": ["nino34", "nino34_anomaly", "ice_extent_north"], "every": "1mo"}},
        compute={"processes": 1},
    )
    esmdriver.run(namelist)
    return home


def write_csv(path="enso.csv", **columns):
    pd.DataFrame({"date": MONTHS, **columns}).to_csv(path, index=False)
    return path


def test_indices_against_maps_and_their_page(home):
    rules = pytest.importorskip("scoringrules")
    scores = score(home / "run", home / "truth.nc", climatology=(2000, 2002))
    stored = esmdriver.open_run(home / "run")["out"]
    observed = NINO[MARCHES[:, None] + [0, 1]]
    for name, zero in (("nino34", -273.15), ("nino34_anomaly", 27)):
        got = scores.sel(field=name, forecast="model")
        members = stored[name].values.astype(float) + zero
        np.testing.assert_allclose(got.truth_values + zero, observed, atol=1e-4)
        np.testing.assert_allclose(got.rmse, np.mean((members.mean(2) - observed) ** 2, 0) ** 0.5, atol=1e-4)
        fair = rules.crps_ensemble(observed, members, estimator="fair", backend="numpy")
        np.testing.assert_allclose(got.crps, fair.mean(0), atol=1e-4)
        correlations = [np.corrcoef(members.mean(2)[:, lead], observed[:, lead])[0, 1] for lead in (0, 1)]
        np.testing.assert_allclose(got.correlation, correlations, atol=1e-4)
    persisted = scores.bias_by_start.sel(field="nino34", forecast="persistence")
    np.testing.assert_allclose(persisted, NINO[MARCHES - 1, None] - observed, atol=1e-4)
    assert scores.correlation.sel(forecast="climatology").isnull().all()

    ice = scores.sel(field="ice_extent_north", lead=2)
    assert ice.field_units == "1e6 km2"
    np.testing.assert_allclose(ice.truth_values, CAP[[0, 1, 0]], rtol=1e-3)
    np.testing.assert_allclose(ice.climatology_values, CAP[[1, 0, 1]].mean(), rtol=1e-3)
    np.testing.assert_allclose(ice.member_values, CAP[0], rtol=1e-3)
    assert "Plumes and the truth" in titles(esmdriver.report(tables.save(scores.isel(field=[2]), Path("score.nc"))))


def test_a_truth_that_covers_a_part_of_an_index_is_refused(home):
    truth = xr.load_dataset(home / "truth.nc")
    truth.where(truth.lon < 210).to_netcdf("west.nc")
    with pytest.raises(InputError, match="only 40% of the sea that nino34"):
        score(home / "run", "west.nc", variables=["nino34"])


def test_a_table_gives_the_scores_that_maps_give(home):
    extent = CAP[1 - MONTHS.year % 2]
    write_csv(**{"Niño 3.4": NINO, "Nino34anom": NINO - 27, "extent": 1e6 * extent})
    of_table = score(home / "run", {"path": "enso.csv", "variables": {"ice_extent_north": "extent"}})
    of_maps = score(home / "run", home / "truth.nc")
    xr.testing.assert_allclose(of_table[["rmse", "crps"]], of_maps[["rmse", "crps"]], rtol=1e-3, atol=1e-3)
    assert "'Niño 3.4', as monthly means in degC" in of_table.truth and "in km2" in of_table.truth
    corrected = score(home / "run", "enso.csv", variables=["nino34"], remove_drift=True).sel(forecast="model")
    assert (abs(corrected.bias) < 1e-3).all() and (of_table.bias.sel(field="nino34", forecast="model", lead=2) > 0.9)


def test_anomalies_and_absolute_values_are_never_confused(home):
    def scored(index, values, **column):
        write_csv(value=values)
        truth = {"path": "enso.csv", "variables": {index: {"name": "value", **column}}}
        return score(home / "run", truth, variables=[index], measures=["rmse"]).rmse

    with pytest.raises(InputError, match="holds anomalies, and nino34 is absolute"):
        scored("nino34", NINO - 27)
    with pytest.raises(InputError, match="holds absolute values, and nino34_anomaly is an anomaly"):
        scored("nino34_anomaly", NINO)
    with pytest.raises(InputError, match="is about 1"):  # Anomalies of a warm period, which are all positive.
        scored("nino34", 1 + abs(NINO - 27) / 10, units="degC")
    with pytest.raises(InputError, match="is about 2"):
        scored("nino34_anomaly", NINO, anomaly=True)
    np.testing.assert_allclose(scored("nino34_anomaly", NINO - 27), scored("nino34", NINO + 273.15), atol=1e-3)
    with pytest.raises(InputError, match=r"no column for nino34 or .* Its columns are date, value"):
        score(home / "run", "enso.csv")


def read(text, column="x", encoding="utf-8", **settings):
    Path("series.csv").write_bytes(text.encode(encoding))
    table = Table(TableSettings.model_construct(path=["series.csv"], **settings))
    return {f"{date:%Y-%m-%d}": value for date, value in table.numbers(column).items()}, table.is_monthly


@pytest.mark.parametrize(
    "text",
    [
        "datetime,x\n1982-01-01,26.5\n1982-02-01,\n1982-03-01,-0.25\n",
        "\ufeffYear;Month;x\r\n1982;1;26,5\r\n1982;2;-99,99\r\n1982;3;-0,25\r\n;;\r\n",
        'Nino 3.4, from NOAA\n\nDate,x,\n15.03.1982,"-0,25",\n15.02.1982,NaN,\n15.01.1982,"26,5",\n',
        "year, mo,  x\n1982,  1,  26.5\n1982,  2, -9999\n1982,  3, -.25\n",
        "YR\tMON\tx\n1982\tJan\t26.5\n1982\tMar\t\N{MINUS SIGN}0.25\n",
        "time,x\n1982-01,26.5\n1982-02,-999.0\n1982-03,-2.5e-1",
        "date,x\n1/31/1982,26.5\n2/28/1982,NA\n3/31/1982,-0.25\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert read(text) == ({"1982-01-01": 26.5, "1982-03-01": -0.25}, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("months", [2, 72])
def test_tables_in_the_encodings_of_spreadsheets(encoding, months):
    rows = "".join(f"{date:%Y-%m}\t{value}\r\n" for date, value in zip(MONTHS[:months], NINO))
    values, _ = read("date\tNiño 3.4 (°C)\r\n" + rows, "Niño 3.4 (°C)", encoding)
    assert list(values.values()) == list(NINO[:months])


def test_a_repeated_heading_belongs_to_the_one_before_it():
    text = "YR,MON,NINO3,ANOM,NINO3.4,ANOM\n1982,1,25.9,0.2,26.7,0.1\n1982,2,26.3,0.0,26.6,-0.2\n"
    assert read(text, "NINO3.4 ANOM")[0] == {"1982-01-01": 0.1, "1982-02-01": -0.2}


def test_days_and_dates_with_slashes():
    assert read("year,month,day,x\n1982,1,31,1\n1982,2,1,2\n") == ({"1982-01-31": 1, "1982-02-01": 2}, False)
    for form in ("%d/%m/%Y", "%m/%d/%Y"):
        values, is_monthly = read("date,x\n" + "".join(f"{date:{form}},{date.month}\n" for date in MONTHS))
        assert is_monthly and values["2001-02-01"] == 2


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("date,x\n01/02/1982,1\n01/03/1982,2\n", "day or month comes first"),
        ("date,x\n1982-01-01,1\n1982-02-01,2\n1982-02-01,3\n", "several rows for 1982-02-01"),
        ("date,x\n1982-01-01,1\n1982-01-08,2\n", "neither a row for each month"),
        ("date,x\n1982-01-01,1\n1983-01-01,2\n", "neither a row for each month"),
        ("date,x\n1982-01-01,1\n1982-02-01,2 K\n", "row 2 below the headings: '2 K'"),
        ("date,x\n1982-01-01,1\n1982-13-01,2\n", "'1982-13-01' in the column 'date' is not a date"),
        ("date,x\n1982-01-01,1,5\n1982-02-01,2,5\n", "Expected 2 fields"),
        ("year,Jan,x\n1982,1,2\n", "needs a column 'date'"),
        ("date,x\n", "no rows"),
        ("1982-01-01,1\n", "no line of headings"),
    ],
)
def test_tables_that_cannot_be_understood(text, problem):
    with pytest.raises(InputError, match=problem):
        read(text)


def test_an_unknown_marker_of_missing_data_must_be_named():
    text = "date,x\n" + "".join(f"{date:%Y-%m},{value}\n" for date, value in zip(MONTHS, [-88.8, *NINO[1:]]))
    with pytest.raises(InputError, match=r"'-88.8' .* far from all the others"):
        read(text)
    assert len(read(text, missing="-88.80")[0]) == 71
    assert len(read(text.replace("-88.8", "n.d."), missing="n.d.")[0]) == 71
    for code in (0, -1):
        often = np.where(MONTHS.month < 4, code, NINO)
        with pytest.raises(InputError, match="far from all the others"):
            read("date,x\n" + "".join(f"{date:%Y-%m},{value}\n" for date, value in zip(MONTHS, often)))
    pressures, _ = read("date,x\n1982-01,990\n1982-02,999\n1982-03,1010\n1982-04,-999\n")
    assert list(pressures.values()) == [990, 999, 1010]


def test_published_series(home, shared):
    observations = shared / "data/observations"
    enso = score(home / "run", observations / "enso_data.csv").isel(lead=0)
    rows = pd.read_csv(observations / "enso_data.csv", index_col=0).loc[STARTS]
    np.testing.assert_allclose(enso.truth_values, rows[["Nino34", "Nino34anom"]] + [273.15, 0], atol=1e-4)
    files = {"path": observations / "sea_ice_index/N_*.csv", "variables": {"ice_extent_north": "extent"}}
    march = pd.read_csv(observations / "sea_ice_index/N_03_extent_v3.0.csv", index_col=0, skipinitialspace=True)
    np.testing.assert_allclose(score(home / "run", files).truth_values[:, 0, 0], march.extent.loc[2003:2005], atol=1e-4)
