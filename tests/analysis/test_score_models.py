"""Models side by side, the climatology and the baselines, maps, and means over fields."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from analysis.test_report import titles
from analysis.test_score import AREA, SPACE, januaries
from esmdriver import InputError, score
from esmdriver.analysis import score_table, tables
from esmdriver.analysis.score import order
from esmdriver.analysis.score.truth import Truth
from helpers import case, cli, days, stream

YEARS = (2001, 2010)
STARTS = [str(date.date()) for date in days(8, "2011-01-02")]


def echo(directory, forecast, starts=STARTS, grid="10deg", **more):
    """A campaign whose members say what the file `forecast` holds for each date."""
    held = xr.load_dataset(forecast)
    ocean = {"type": "echo", "grid": grid, "imports": " ".join(held)}
    more |= {"history": {"out": stream(*held, time="instant")}, "compute": {"processes": 1}}
    return esmdriver.run(
        case(ocean, {"path": str(forecast)}, str(directory), "3d", held.sizes["member"], starts, **more)
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A reliable model of 9 members, and one of 4 that is too warm and has one start fewer."""
    home = tmp_path_factory.mktemp("models")
    truth, forecast = januaries(("sst", "uo"))
    truth["sst"][:, 3:6, 4:9] = np.nan
    truth.to_netcdf(home / "truth.nc")
    forecast.to_netcdf(home / "good.nc")
    forecast.assign(sst=forecast.sst.copy(data=forecast.sst + 0.3)).isel(member=slice(4)).to_netcdf(home / "warm.nc")
    echo(home / "good", home / "good.nc", [*STARTS, "2011-01-10"])
    echo(home / "$warm$ <b>", home / "warm.nc")
    return home


@pytest.fixture(scope="module")
def both(home):
    runs = [home / "good", home / "$warm$ <b>"]
    return score(runs, home / "truth.nc", climatology=YEARS, map_leads=["2d"], map_depths=[60])


@pytest.fixture(scope="module")
def direct(home):
    """Each model's members, and the truth and its climatology at their times."""
    models = [esmdriver.open_run(home / name)["out"].isel(init_time=slice(8)).load() for name in ("good", "$warm$ <b>")]
    truth = xr.load_dataset(home / "truth.nc").astype(float)
    normal = truth.groupby("time.day").map(lambda day: day.isel(time=slice(10)).mean("time"))
    time = models[0].time
    return [own[["sst", "uo"]].astype(float) for own in models], truth.sel(time=time), normal.sel(day=time.dt.day)


def over_sea(values):
    return values.weighted(AREA).mean(SPACE)


def test_models_are_scored_side_by_side_on_the_starts_that_both_have(both, direct):
    models, truth, _ = direct
    names = ["good", "$warm$ <b>"]
    assert both.forecast.values.tolist() == [*names, "persistence", "climatology", "damped_persistence"]
    assert (both.starts == 8).all() and both.init_time.values.tolist() == truth.init_time.values.tolist()
    sst = both.sel(field="sst")
    squares = [over_sea((own.sst.mean("member") - truth.sst) ** 2) for own in models]
    for name, own, square in zip(names, models, squares):
        got = sst.sel(forecast=name)
        np.testing.assert_allclose(got.rmse_by_start, square**0.5, rtol=1e-3)
        of_members = over_sea((own.sst - truth.sst) ** 2).mean(["member", "init_time"]) ** 0.5
        np.testing.assert_allclose(got.member_rmse, of_members, rtol=1e-3)
        low, high = own.sst.quantile([0.1, 0.9], "member")
        is_covered = ((low <= truth.sst) & (truth.sst <= high)).where(truth.sst.notnull())
        np.testing.assert_allclose(
            got.coverage.sel(nominal_coverage=0.8), over_sea(is_covered).mean("init_time"), atol=2e-3
        )
        assert (got.rank_histogram.count("rank") == own.sizes["member"] + 1).all()
    persistence = sst.sel(forecast="persistence")
    np.testing.assert_array_equal(persistence.member_rmse, persistence.rmse)

    pair = sst.sel(forecast=names[1], versus=names[0])
    good, warm = (square.mean("init_time") ** 0.5 for square in squares)
    np.testing.assert_allclose(pair.rmse_difference, warm - good, rtol=1e-3)
    starts = np.random.default_rng(1).integers(8, size=(4000, 8))  # The starts' errors are independent here.
    draws = squares[1].values[starts].mean(1) ** 0.5 - squares[0].values[starts].mean(1) ** 0.5
    width = pair.rmse_difference_interval.diff("bound")[:, 0]
    assert (abs(np.log(width / np.diff(np.percentile(draws, [2.5, 97.5], 0), axis=0)[0])) < 0.6).all()
    assert (abs(pair.rmse_difference_interval - pair.rmse_difference).max("bound") < width).all()
    assert (sst.rmse_difference_interval.sel(forecast="good", versus="good") == 0).all()


def test_the_mean_over_fields_is_of_errors_in_units_of_the_truths_anomaly(both, direct):
    (model, _), truth, normal = direct
    scale = over_sea((truth - normal) ** 2).mean(["init_time", "lead_time"]) ** 0.5
    errors = over_sea((model.mean("member") - truth) ** 2).mean("init_time") ** 0.5 / scale
    good = both.sel(forecast="good")
    np.testing.assert_allclose(good.overall_rmse, (errors.sst + errors.uo.sum("depth")) / 4, rtol=1e-3)
    np.testing.assert_allclose(good.overall_acc, good.acc.mean("field"))
    np.testing.assert_allclose(good.overall_spread_skill, 1, atol=0.03)
    np.testing.assert_allclose(good.overall_rank_deviation, 0, atol=0.01)
    low, high = good.overall_rmse_interval.values.T
    assert (low < good.overall_rmse).all() and (good.overall_rmse < high).all()


def test_maps_at_a_lead_and_a_depth(both, direct):
    models, truth, normal = direct
    assert both.map_field.values.tolist() == ["sst", "uo@50"] and both.map_lead.values.tolist() == [2]
    x, y, mean = (own.uo.isel(lead_time=1, depth=1) for own in (models[1], truth, normal))
    error = x.mean("member") - y
    rmse = (error**2).mean("init_time") ** 0.5
    expected = {
        "rmse_map": rmse,
        "bias_map": error.mean("init_time"),
        "spread_skill_map": (x.var("member", ddof=1).mean("init_time") * 5 / 4) ** 0.5 / rmse,
        "truth_map": y[0],
        "climatology_map": mean[0],
        "member_map": x[0, [0, 1, 3]],
    }
    got = both.isel(forecast=1, map_field=1, map_lead=0)
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, rtol=1e-3, atol=1e-6, err_msg=name)
    assert both.rmse_map.isel(forecast=0, map_field=0).isnull().sum() == 15


def test_the_table_and_the_page_of_two_models(both, tmp_path):
    headings, rows = score_table.table(both)
    row = dict(zip(headings[:6], next(row for row in rows if row[0] == "sst" and "$warm$ <b>" in row)))
    assert row["difference"].startswith("+0.1") and " to +0.1" in row["difference"]
    surface = both.isel(field=[0], map_field=[0]).drop_vars([name for name in both if "overall" in name])
    drawn = titles(esmdriver.report(tables.save(surface, tmp_path / "score.nc")))
    assert all(words in drawn for words in ("Differences", "Each start", "coverage", "Bias at 2 days", "$warm$ &lt;b"))


def test_only_disjoint_starts_of_one_experiment_are_pooled(home):
    truth = home / "truth.nc"
    quick = {"measures": ["rmse"], "baselines": [], "variables": ["sst"]}
    first, second = (
        home / "good/starts" / name for name in sorted(p.name for p in (home / "good/starts").iterdir())[:2]
    )
    echo("climatology", home / "good.nc", STARTS[:2], ensemble={"members": 9, "seed": 1})
    scores = score([first, "climatology", second], truth, **quick)
    assert [name.split("/")[-1] for name in scores.forecast.values] == ["good", "climatology"]
    assert "climatology" not in scores.forecast.values and (scores.starts == 2).all()
    with pytest.raises(InputError, match="count twice"):
        score([home / "good", first], truth, **quick)
    echo("coarse", home / "good.nc", STARTS[0], grid="30deg")
    with pytest.raises(InputError, match="different grids"):
        score([first, "coarse"], truth, **quick)


@pytest.fixture
def loads(monkeypatch):
    """The windows that are read of the truth."""
    windows = []
    load = Truth._load
    monkeypatch.setattr(Truth, "_load", lambda self, *window: windows.append(window) or load(self, *window))
    return windows


def test_each_date_is_read_once_however_little_is_read_ahead(home, loads, monkeypatch):
    options = {"climatology": YEARS, "variables": ["sst"], "measures": ["rmse", "crps", "acc"]}
    whole = score(home / "good", home / "truth.nc", **options)
    assert len(loads) == len(set(loads)) == 12 * 11  # 2 to 13 January, in each year.
    loads.clear()
    monkeypatch.setattr(order, "AHEAD_BYTES", 1)
    xr.testing.assert_identical(score(home / "good", home / "truth.nc", **options), whole)
    assert len(loads) == (11 + 9) * 11  # Once for all the records of a date, and once for the start on it.
    monkeypatch.setattr(order, "BATCH_BYTES", 1)
    xr.testing.assert_identical(score(home / "good", home / "truth.nc", **options), whole)

    loads.clear()
    alone = score(home / "good", home / "truth.nc", variables=["sst"], measures=["rmse"], baselines=[])
    assert alone.forecast.values.tolist() == ["model"] and len(set(loads)) == 11
    np.testing.assert_allclose(alone.rmse, whole.rmse.sel(forecast=["model"]), rtol=1e-6)


def test_a_prepared_climatology(home):
    truth = xr.load_dataset(home / "truth.nc")[["sst"]]
    normal = truth.isel(time=slice(160)).groupby("time.dayofyear").mean(keep_attrs=True)
    normal.reindex(dayofyear=np.arange(1, 366), method="nearest").to_netcdf("normal.nc")
    truth.isel(time=slice(160, None)).to_netcdf("2011.nc")
    words = ["--truth", "2011.nc", "--prepared-climatology", "normal.nc", "--baseline", "climatology"]
    assert "normal.nc" in cli("score", home / "good", *words, "--map-lead", "1d", "--output", "score.nc").stdout
    scores = xr.load_dataset("score.nc").sel(field="sst")
    assert scores.forecast.values.tolist() == ["model", "climatology"]
    # The climatology holds daily means, so at midnight it is halfway between two of them.
    at_midnight = normal.sst.rolling(dayofyear=2).mean().sel(dayofyear=slice(3, 11))
    error = at_midnight.values - truth.sst.sel(time=slice("2011-01-03", "2011-01-11"))
    baseline = scores.sel(forecast="climatology", lead=1)
    assert float(baseline.rmse) == pytest.approx(float(over_sea(error**2).mean()) ** 0.5, rel=1e-3)
    assert baseline.crps == baseline.mae and (scores.acc.sel(forecast="model") > 0.9).all()
    for wrong, problem in (({"baselines": ["damped_persistence"]}, "single years"), ({"variables": ["uo"]}, "no uo")):
        with pytest.raises(InputError, match=problem):
            score(home / "good", home / "truth.nc", climatology="normal.nc", **wrong)
    with pytest.raises(InputError, match="No start can be scored at 4d"):
        score(home / "good", "2011.nc", map_leads=["4d"])


def test_drift_is_removed_by_the_other_years_alone():
    truth, _ = januaries(length=6)
    truth.to_netcdf("truth.nc")
    recent = truth.isel(time=slice(-18, None))
    offsets = xr.DataArray(np.outer([1.0, 2, 6], np.arange(6)).ravel() / 10, dims="time")  # Each year's own drift.
    recent.assign(sst=recent.sst.copy(data=recent.sst + offsets)).expand_dims(member=1).to_netcdf("drifting.nc")
    campaign = echo("run", "drifting.nc", [f"{year}-01-02" for year in (2009, 2010, 2011)])
    scores = score("run", "truth.nc", measures=["bias", "rmse"], remove_drift=True).sel(field="sst")
    left = np.outer([1 - 4, 2 - 3.5, 6 - 1.5], [0.2, 0.3, 0.4])
    np.testing.assert_allclose(scores.bias_by_start.sel(forecast="model"), left, atol=1e-4)
    plain = score("run", "truth.nc", measures=["rmse"]).sel(field="sst")
    np.testing.assert_array_equal(scores.rmse.drop_sel(forecast="model"), plain.rmse.drop_sel(forecast="model"))
    with pytest.raises(InputError, match="2009-01-02 has none"):
        score(campaign.runs["2009-01-02"].directory, "truth.nc", remove_drift=True)


def test_a_sweep_over_grids_has_scores_but_no_maps(home):
    sweep = {"size": {"key": "components.ocean.grid", "values": ["10deg", "hpx2"]}}
    echo("run", home / "good.nc", STARTS[0], sweep=sweep)
    scores = score("run", home / "truth.nc", variables=["sst"], measures=["rmse", "maps"], baselines=[])
    assert "rmse_map" not in scores and scores.rmse.dims[0] == "size"
    assert (scores.rmse.sel(size="hpx2") < scores.rmse.sel(size="10deg")).all()  # Larger cells average noise out.
    assert "Skill by lead" in titles(esmdriver.report(tables.save(scores, Path("score.nc"))))
