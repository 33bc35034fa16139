import numpy as np
import pytest
import torch
import xarray as xr
from scipy.stats import norm

import esmdriver
from esmdriver import InputError
from esmdriver.analysis.score.scoring import score
from esmdriver.analysis.score.terms import gaussian_crps
from helpers import case, cli, dataset, days, stream


def test_scores_equal_a_direct_computation():
    slab, history = {"type": "slab", "grid": "hpx2", "step": "5d"}, {"out": stream("sst", every="1mo")}
    truth = esmdriver.run(case(slab, "climatology", "truth", "4y", history=history), ["ensemble.seed=5"])
    run = esmdriver.run(case(slab, "climatology", start="2004-03-01", length="3mo", members=4, history=history))
    assert "persistence" in cli("score", "run", "--truth", truth.location("out")).stdout
    scores = xr.open_dataset("run/score.nc").sel(field="sst")
    observed, x = truth["out"].sst.values[:, 0].astype(float), run["out"].sst.values.astype(float)
    y = observed[38:41]
    past = np.stack([observed[first : first + 3] for first in (2, 14, 26)], 1)
    for name, members in {"model": x, "persistence": np.tile(observed[37], (3, 1, 1)), "climatology": past}.items():
        count = members.shape[1]
        pairs = abs(members[:, None] - members[:, :, None]).sum((1, 2)) / (2 * count * max(count - 1, 1))
        np.testing.assert_allclose(
            scores.rmse.sel(forecast=name), np.nanmean((members.mean(1) - y) ** 2, 1) ** 0.5, rtol=1e-3
        )
        np.testing.assert_allclose(
            scores.crps.sel(forecast=name), np.nanmean(abs(members - y[:, None]).mean(1) - pairs, 1), rtol=1e-3
        )
    np.testing.assert_allclose(
        scores.spread.sel(forecast="model"), np.nanmean(x.var(1, ddof=1) * 5 / 4, 1) ** 0.5, rtol=1e-4
    )
    assert scores.lead_days.values.tolist() == [31, 61, 92]
    with pytest.raises(InputError, match="several members"):
        score(["truth"], run.location("out"))
    partial = score("truth", f"{{path: {run.location('out')}, member: 1}}").sel(field="sst")
    assert partial.lead[partial.starts > 0].values.tolist() == [39, 40, 41]
    assert partial.rmse.drop_sel(forecast="model").isnull().all()
    dataset(days(3, "1950-01-01"), sst=[290] * 3).to_netcdf("old.nc")
    with pytest.raises(InputError, match="must cover the run"):
        score("run", "old.nc")


LAT, LON = np.arange(-85.0, 90, 10), np.arange(5.0, 360, 10)
AREA = xr.DataArray(np.cos(np.radians(LAT))[:, None] * np.ones(36), dims=("lat", "lon"))
SPACE, MEMBERS = ["lat", "lon"], 9


def hindcasts(truth, forecast, starts=1, length="3d"):
    """A campaign of daily starts from 2 January 2011, whose members say what `forecast` holds for each date."""
    truth.to_netcdf("truth.nc")
    forecast.to_netcdf("forecast.nc")
    ocean, names = {"type": "echo", "grid": "10deg", "imports": " ".join(forecast)}, list(forecast)
    dates = [str(date.date()) for date in days(starts, "2011-01-02")]
    history, compute = {"out": stream(*names, time="instant")}, {"processes": 1}
    return esmdriver.run(
        case(
            ocean,
            {"path": "forecast.nc"},
            "run",
            length,
            forecast.sizes["member"],
            dates,
            history=history,
            compute=compute,
        )
    )


def januaries(names=("sst",), spread=1.0, length=16, seed=0):
    """Red noise in 11 Januaries, and members of the last that know its signal but not its noise."""
    random, times = (
        np.random.default_rng(seed),
        np.concatenate([days(length, f"{year}-01-01") for year in range(2001, 2012)]),
    )
    truth, forecast = dataset(times, LAT, LON), dataset(times[-length:], LAT, LON)
    for name in names:
        layers = [3] if name in ("uo", "vo") else []
        signal = random.normal(0, 1, (11, length, *layers, 18, 36))
        for day in range(1, length):
            signal[:, day] = 0.8 * signal[:, day - 1] + 0.6 * signal[:, day]
        base, size = (285 + 10 * AREA.values, 1) if name == "sst" else (0, 0.1)
        dims, units = ("time", *["depth"] * len(layers), *SPACE), {"units": {"sst": "K", "ssh": "m"}.get(name, "m s-1")}
        observed = signal + 0.3 * random.normal(0, 1, signal.shape)
        members = signal[-1] + 0.3 * spread * random.normal(0, 1, (MEMBERS, *signal.shape[1:]))
        truth[name] = dims, (base + size * observed).reshape(-1, *signal.shape[2:]).astype("f4"), units
        forecast[name] = ("member", *dims), (base + size * members).astype("f4"), units
    depth = {"depth": ("depth", [5.0, 50, 500], {"units": "m", "positive": "down"})} if "uo" in names else {}
    return truth.assign_coords(depth), forecast.assign_coords(depth)


def test_against_scoringrules_and_xskillscore():
    rules, xs = pytest.importorskip("scoringrules"), pytest.importorskip("xskillscore")
    truth, forecast = januaries(spread=0.6)
    truth["sst"][:, 3:6, 4:9] = np.nan  # Land that the model does not have.
    x = hindcasts(truth, forecast, 4)["out"].sst.load().astype(float)
    scores = score("run", "truth.nc", climatology=(2001, 2010), regions=["global", "tropics"]).sel(field="sst")
    y = truth.sst.sel(time=x.time).astype(float)
    normal = truth.sst.astype(float).groupby("time.day").map(lambda day: day[:10].mean("time")).sel(day=x.time.dt.day)
    for region, inside in {"global": True, "tropics": abs(y.lat) < 20}.items():
        area = (AREA * y[0, 0].notnull() * inside).drop_vars(["init_time", "lead_time", "time"])
        own, mean, options = scores.sel(region=region), x.mean("member"), {"weights": area, "skipna": True}

        def average(values, area=area):
            return y.copy(data=values).weighted(area).mean(["init_time", *SPACE])

        low, high = (x.quantile(0.5 + sign * np.arange(1, 10) / 20, "member").values for sign in (-1, 1))
        coverage = xr.DataArray((low <= y.values) & (y.values <= high), dims=("p", *y.dims)).weighted(area).mean(SPACE)
        a, b = mean - normal, y - normal
        expected = {
            "rmse": xs.mse(mean, y, SPACE, **options).mean("init_time") ** 0.5,
            "mae": xs.mae(mean, y, SPACE, **options).mean("init_time"),
            "bias": xs.me(mean, y, SPACE, **options).mean("init_time"),
            "pearson": xs.pearson_r(mean, y, SPACE, **options).mean("init_time"),
            "acc": ((a * b * area).sum(SPACE) / ((a * a * area).sum(SPACE) * (b * b * area).sum(SPACE)) ** 0.5).mean(
                "init_time"
            ),
            "empirical_crps": average(xs.crps_ensemble(y, x, dim=[]).transpose(*y.dims).values),
            "crps": average(rules.crps_ensemble(y.values, x.values, 2, estimator="fair", backend="numpy")),
            "spread": average(x.var("member", ddof=1).values * 10 / 9) ** 0.5,
            "calibration_error": abs(coverage - xr.DataArray(np.arange(1, 10) / 10, dims="p")).mean(["p", "init_time"]),
            "variability_error": abs(
                np.log((x - normal).weighted(area).std(SPACE).mean("member") / b.weighted(area).std(SPACE))
            ).mean("init_time"),
            "tendency_error": (
                abs((a - b).weighted(area).mean(SPACE).diff("lead_time")) / b.weighted(area).std(SPACE)
            ).mean("init_time"),
        }
        for name, values in expected.items():
            got = own[name].sel(forecast="model") if "forecast" in own[name].dims else own[name]
            np.testing.assert_allclose(got[-len(values) :], values, rtol=2e-3, atol=1e-5, err_msg=name)
        counts = xs.rank_histogram(
            y.isel(lead_time=0), x.isel(lead_time=0), ["init_time", "lon"], random_for_tied=False
        )
        if region == "tropics":  # Which has no land.
            weighted = counts.weighted(area[:, 0]).sum("lat")
            np.testing.assert_allclose(own.rank_histogram[0], weighted / weighted.sum(), atol=3e-3)
    box = {"lat": [-5, 5], "lon": slice(190, 240)}
    index, observed = ((field - normal).sel(box).mean(SPACE) for field in (x, y))
    nino = scores.sel(forecast="model")
    np.testing.assert_allclose(nino.nino34_rmse, xs.rmse(index.mean("member"), observed, "init_time"), rtol=1e-3)
    np.testing.assert_allclose(
        nino.nino34_correlation, xs.pearson_r(index.mean("member"), observed, "init_time"), rtol=1e-3
    )
    fair = rules.crps_ensemble(observed.values, index.values, 2, estimator="fair", backend="numpy")
    np.testing.assert_allclose(nino.nino34_crps, fair.mean(0), rtol=1e-3)


def test_a_reliable_ensemble_and_the_baselines_have_their_analytic_scores():
    hindcasts(*januaries(), 12)
    scores = score("run", "truth.nc", climatology=(2001, 2010)).sel(field="sst")
    memory, total = 0.8 ** np.arange(1, 4) / 1.09, 1.09
    expected = {
        "model": [0.3 * (10 / 9) ** 0.5] * 3,
        "persistence": (2 * total * (1 - memory)) ** 0.5,
        "climatology": [(1.1 * total) ** 0.5] * 3,
        "damped_persistence": (1.1 * total * (1 - memory**2)) ** 0.5,
    }
    for name, rmse in expected.items():
        np.testing.assert_allclose(scores.rmse.sel(forecast=name), rmse, rtol=0.04, err_msg=name)
    damped = scores.sel(forecast="damped_persistence")
    np.testing.assert_allclose(damped.spread_skill, 1, atol=0.04)
    # A reliable Gaussian's CRPS is its spread over the root of pi. A spread from 10 years adds a few percent.
    np.testing.assert_allclose(damped.crps, 1.02 * expected["damped_persistence"] / np.pi**0.5, rtol=0.04)
    model = scores.sel(forecast="model")
    np.testing.assert_allclose(model.spread_skill, 1, atol=0.03)
    np.testing.assert_allclose(model.crps, 0.3 * 2**0.5 * norm.pdf(0), rtol=0.03)
    np.testing.assert_allclose(scores.rank_histogram, 0.1, atol=0.015)
    low, high = model.rmse_interval.values.T
    assert (low < model.rmse).all() and (model.rmse < high).all() and (high - low < 0.03).all()
    assert (scores.rmse_gain_interval.sel(forecast="damped_persistence", bound="low") > 0.5).all()
    on_workers = score("run", "truth.nc", climatology=(2001, 2010), compute={"processes": 2}).sel(field="sst")
    xr.testing.assert_identical(on_workers, scores)


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, np.inf), (0, 1)])
def test_the_gaussian_crps_equals_its_integral(bounds):
    mean, std, y = np.array([[0.5, 0.1, 0.6], [0, 0.3, 0], [0.9, 0.4, 0.2], [0.2, 0.2, -0.1], [0.3, 0, 0.7]]).T
    x = np.arange(-3, 4, 1e-4)[:, None] + 5e-5
    distribution = np.where(x < bounds[0], 0, np.where(x > bounds[1], 1, norm.cdf(x, mean, std + 1e-9)))
    got = gaussian_crps(*(torch.tensor(part).float() for part in (mean, std, y)), bounds)
    np.testing.assert_allclose(got, 1e-4 * ((distribution - (x >= y)) ** 2).sum(0), atol=1e-6)


def test_the_nino_index_of_a_uniform_sea_has_the_crps_of_its_cells():
    """So the index has the fair estimator too, and damped persistence's spread allows for errors that go together."""
    truth, forecast = (data.assign(sst=0 * data.sst + data.sst[..., 0, 0].variable) for data in januaries(length=5))
    hindcasts(*(data.assign(sst=data.sst.assign_attrs(units="K")) for data in (truth, forecast)))
    scores = score("run", "truth.nc", measures=["crps", "nino34"]).sel(field="sst")
    assert scores.crps.notnull().all()
    np.testing.assert_allclose(scores.nino34_crps, scores.crps, atol=2e-4)


def test_the_nino_index_is_of_the_top_level_where_there_is_no_sst():
    def layered(data):
        levels = xr.concat(
            [data.sst, *[280 + 0 * data.sst] * 2], xr.DataArray([5.0, 50, 500], dims="depth", name="depth")
        )
        levels.depth.attrs = {"units": "m", "positive": "down"}
        return data.assign(
            thetao=levels.transpose(..., "depth", *SPACE).assign_attrs(units="K"),
            sic=(0 * data.sst).drop_attrs(deep=False).assign_attrs(units="1"),
        )

    hindcasts(*map(layered, januaries(length=5)))
    of_sst, of_top = (score("run", "truth.nc", variables=[name]).nino34_rmse for name in ("sst", "thetao"))
    assert of_sst.notnull().all()
    np.testing.assert_allclose(of_top, of_sst, atol=1e-4)
    with pytest.raises(InputError, match="nino34 needs sst, or thetao"):
        score("run", "truth.nc", variables=["sic"], measures=["nino34"])


def test_days_around_29_february_meet_their_own_dates_in_other_years():
    times = days(4 * 365, "2001-01-01")
    dataset(times, LAT, LON, sst=280.0 + times.day).to_netcdf("truth.nc")
    ocean = {"type": "echo", "grid": "10deg", "imports": "sst"}
    truth = {"path": "truth.nc", "stamp": "start"}
    for year, years, bias in ((2004, (2001, 2003), [0, 0, -1, 0]), (2003, (2004, 2004), [0, 0, 0, 0])):
        esmdriver.run(case(ocean, truth, str(year), "4d", start=f"{year}-02-27", history={"out": stream("sst")}))
        scores = score(str(year), truth, climatology=years)
        np.testing.assert_allclose(scores.bias.sel(field="sst", forecast="climatology"), bias, atol=1e-3)


def test_ties_are_split():
    """Where there is no ice in the truth or in any member, every rank is as likely as any other."""
    truth = dataset(days(5, "2011-01-01"), LAT, LON, sic=[0] * 5)
    forecast = truth.expand_dims(member=3).copy(deep=True)
    forecast.sic[2, :, 9:] = 0.5
    hindcasts(truth, forecast)
    scores = score("run", "truth.nc", regions=["north", "south"]).isel(field=0, lead=0)
    np.testing.assert_allclose(scores.rank_histogram, [[1 / 3, 1 / 3, 1 / 3, 0], [0.25] * 4], atol=1e-6)
    np.testing.assert_allclose(
        scores[["rank_deviation", "calibration_error"]].sel(region="south").to_array(), 0, atol=1e-6
    )


def test_similarity_spectra_and_geostrophy():
    metrics = pytest.importorskip("skimage.metrics")
    truth, forecast = januaries(("ssh", "uo", "vo"))
    truth["uo"][-16:, 0] -= truth.ssh[-16:].differentiate("lat") * 20  # The truth's currents follow its slope.
    out = hindcasts(truth, forecast)["out"].isel(init_time=0, lead_time=0).load()
    inner = {"lat": [-60, 60], "lon": [30, 330]}
    scores = score("run", "truth.nc", climatology=(2001, 2010), regions={"all": "global", "inner": inner}).isel(lead=0)
    assert scores.field.values.tolist()[:3] == ["ssh", "uo@5", "uo@50"] and scores.depth[2] == 50
    observed, normal = truth.sel(time="2011-01-03"), truth.isel(time=slice(2, 160, 16)).mean("time")
    y = observed.ssh.values.astype(float)
    _, similar = metrics.structural_similarity(
        out.ssh.mean("member").values.astype(float), y, data_range=np.ptp(y), full=True
    )
    expected = np.average(similar[3:-3, 3:-3], weights=AREA.values[3:-3, 3:-3])
    assert float(scores.ssim.sel(field="ssh", forecast="model", region="inner")) == pytest.approx(expected, rel=1e-4)

    for kind, anomalies in {"members": out.ssh, "mean": out.ssh.mean("member"), "truth": observed.ssh}.items():
        power = abs(np.fft.fft((anomalies - normal.ssh).values) / 36).reshape(-1, 18, 36) ** 2
        power = np.average(power.mean(0), 0, AREA.values[:, 0])
        folded = np.r_[power[0], power[1:18] + power[:18:-1], power[18]]
        np.testing.assert_allclose(scores.spectrum.sel(field="ssh", of=kind), folded, rtol=1e-3)

    def correlations(state):
        state = (state - normal).isel(depth=0)
        across = state.ssh.roll(lon=-1) - state.ssh.roll(lon=1)
        weights = AREA * ((abs(state.lat) >= 10) & (abs(state.lat) <= 80))
        return np.array(
            [
                xr.corr(state.uo, -state.ssh.differentiate("lat"), weights=weights),
                xr.corr(state.vo, across, weights=weights),
            ]
        )

    error = abs(correlations(out.mean("member")) - correlations(observed)).mean()
    assert (
        float(scores.geostrophy_error.sel(forecast="model", region="all")) == pytest.approx(error, rel=1e-3)
        and error > 0.3
    )


def test_nothing_that_overlaps_the_initial_state_is_scored_or_persisted():
    months = days(36, "2000-01-01", "MS")
    dataset(months, sst=280 + np.arange(36) / 4).to_netcdf("monthly.nc")
    history = {"out": {"variables": ["sst"], "every": "1mo"}}
    esmdriver.run(
        case(
            {"type": "slab", "grid": "hpx2", "step": "5d"},
            "climatology",
            "run",
            "76d",
            2,
            "2002-01-15",
            history=history,
        )
    )
    scores = score("run", "monthly.nc").sel(field="sst")
    assert scores.starts.values.tolist() == [0, 1, 1]
    np.testing.assert_allclose(scores.bias.sel(forecast="persistence"), [np.nan, -0.5, -0.75], atol=1e-4)
    model = scores.sel(forecast="model", lead=2)  # From the stored mean and spread alone.
    assert model.rmse > 0 and model.spread > 0 and model.crps.isnull()


def test_holes_in_the_truth_are_left_out_for_every_forecast():
    truth, forecast = januaries()
    truth["sst"][18, 9:] = np.nan  # In one year of the climatology, on the date of the first lead.
    truth["sst"][34] = np.nan
    hindcasts(truth, forecast)
    scores = score("run", "truth.nc", regions=["global", "south"]).isel(field=0, lead=0)
    assert scores.rmse.notnull().all()
    np.testing.assert_allclose(scores.rmse.sel(region="global"), scores.rmse.sel(region="south"), rtol=1e-5)


def test_every_forecast_is_scored_on_the_same_starts():
    truth, forecast = januaries(length=7)
    truth["sst"][-6] = np.nan  # The first start has no persistence.
    starts = [run.directory for run in hindcasts(truth, forecast, 3).runs.values()]
    pooled, later = (score(runs, "truth.nc", climatology=(2001, 2010)) for runs in (starts, starts[1:]))
    assert pooled.available_starts[0, 0].values.tolist() == [3, 2, 3, 2] and (pooled.starts == 2).all()
    assert pooled.rmse_by_start[0].isnull().all()
    of_one_start = ["available_starts", "truth_map", "climatology_map", "mean_map", "member_map"]
    xr.testing.assert_allclose(pooled.isel(init_time=[1, 2]).drop_vars(of_one_start), later.drop_vars(of_one_start))

    truth["sst"][-4] = np.nan  # Nor has the third, so it is the baseline that is left out.
    truth.to_netcdf("sparse.nc")
    sparse = score(starts, "sparse.nc", measures=["rmse"]).isel(field=0, lead=2)
    assert sparse.starts == 3 and sparse.rmse.isnull().values.tolist() == [False, True, False, True]


def warming(history, length):
    """A run whose SST rises by 0.1 K each day, from 280 K on 1 January 2001."""
    dataset(days(70), LAT, LON, sst=280 + np.arange(70) / 10).to_netcdf("instants.nc")
    ocean = {"type": "echo", "grid": "10deg", "imports": "sst"}
    esmdriver.run(case(ocean, {"path": "instants.nc"}, length=length, history=history))


def test_a_perfect_forecast_has_no_error_or_is_refused():
    history = {
        "instants": stream("sst", every="20d", time="instant"),
        "pentads": stream("sst", every="5d"),
        "months": stream("sst", every="1mo"),
    }
    warming(history, "62d")
    dataset(days(70), sst=280.05 + np.arange(70) / 10).to_netcdf("daily.nc")
    dataset(days(3, freq="MS"), sst=[281.55, 284.5, 287.45]).to_netcdf("monthly.nc")

    def error(name, path):
        scores = score("run", {"path": path, "stamp": "start"}, name, measures=["rmse"])
        return scores.rmse.sel(field="sst", forecast="model")

    np.testing.assert_allclose(error("instants", "daily.nc"), 0, atol=1e-4)
    np.testing.assert_allclose(error("months", "monthly.nc")[1:], [0, np.nan], atol=1e-4)  # March is cut short.
    for name in ("instants", "pentads"):
        with pytest.raises(InputError, match="'every: 1mo' and 'time: mean'"):
            error(name, "monthly.nc")


def test_nino_scores_need_the_whole_box():
    history = {
        "part": stream("sst", region={"lat": [0, 60], "lon": [210, 300]}),
        "zonal": stream("sst", average="lon"),
        "whole": stream("sst", region="tropics"),
    }
    warming(history, "1d")
    assert [name for name in history if "nino34_rmse" in score("run", "instants.nc", name)] == ["whole"]
    with pytest.raises(InputError, match="needs the whole Nino"):
        score("run", "instants.nc", "part", measures=["nino34"])
