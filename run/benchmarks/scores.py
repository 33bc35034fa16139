"""`score` on a campaign, against the same scores from xskillscore and from scoringrules."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import esmdriver
from benchmarks.common import Options, have, process, row, timed
from esmkernels.threads import CORES

YEARS = (1994, 2018)
FEW = ["rmse", "crps"]
SHARED = [
    *FEW,
    "mae",
    "bias",
    "pearson",
    "acc",
    "empirical_crps",
    "spread_skill",
    "rank_histogram",
    "calibration_error",
]
CENTRAL = np.arange(1, 10) / 10


def make(folder: Path, grid: str, starts: int, days: int) -> None:
    """Weekly starts of 50 members, and a truth of noise on their first state, for the same days of 26 years."""
    last = pd.Timestamp("2019-01-02") + pd.Timedelta(days=7 * (starts - 1))
    campaign = esmdriver.run(
        {
            "run": {
                "directory": folder / "run",
                "start": {"from": "2019-01-02", "to": last.date(), "every": "7d"},
                "length": f"{days}d",
            },
            "ensemble": {"members": 50},
            "components": {"air": "climatology", "ocean": {"type": "slab", "grid": grid}},
            "history": {"out": {"variables": ["sst"], "every": "1d", "time": "instant", "members": True}},
        }
    )
    first = next(iter(campaign.runs.values()))["out"].isel(time=0, member=0, drop=True).load()
    times = np.concatenate(
        [pd.date_range(f"{year}-01-01", periods=7 * starts + days) for year in range(YEARS[0], 2020)]
    )
    noise = np.random.default_rng(0).standard_normal((len(times), *first.sst.shape), np.float32)
    values = (first.sst + 0.1 * xr.DataArray(noise, {"time": times}, ("time", *first.sst.dims))).transpose("time", ...)
    truth = first.assign(sst=values.assign_attrs(first.sst.attrs)).drop_encoding().drop_attrs(deep=False)
    truth.to_zarr(folder / "truth.zarr", encoding={"sst": {"chunks": (1, *first.sst.shape)}}, zarr_format=2)


def _with_xskillscore(x: xr.DataArray, y: xr.DataArray, normal: xr.DataArray, area: xr.DataArray, whole: bool) -> dict:
    import xskillscore as xs

    mean, size, options = x.mean("member"), x.sizes["member"], {"dim": "cell", "weights": area}
    crps = xs.crps_ensemble(y, x, **options)
    # It has only the empirical CRPS, from which the fair one follows.
    fair = crps - (abs(x - y).mean("member").weighted(area).mean("cell") - crps) / max(size - 1, 1)
    scores = {"square": xs.mse(mean, y, **options), "crps": fair}
    if whole:
        scores |= {name: getattr(xs, name)(mean, y, **options) for name in ("mae", "me", "pearson_r")}
        scores["acc"] = xs.pearson_r(mean - normal, y - normal, **options)
        scores["variance"] = x.var("member").weighted(area).mean("cell")
    if whole and size == 50:
        scores["ranks"] = xs.rank_histogram(y, x, dim="cell")
        low, high = x.quantile(np.r_[1 - CENTRAL, 1 + CENTRAL] / 2, "member", skipna=False).values.reshape(
            2, 9, *y.shape
        )
        scores["coverage"] = ((low <= y.values) & (y.values <= high)) @ area.values
    return scores


@np.errstate(invalid="ignore")
def _with_scoringrules(x: xr.DataArray, y: xr.DataArray, normal: xr.DataArray, area: xr.DataArray, whole: bool) -> dict:
    """It has the CRPS, whose quickest estimator is this one, and numpy does the rest."""
    import scoringrules

    x, y, normal, weights = x.values, y.values, normal.values, (area / area.sum()).values.astype(np.float32)
    mean, size = x.mean(1), x.shape[1]
    crps = partial(scoringrules.crps_ensemble, y, x, 1, backend="numba")
    scores = {
        "square": (mean - y) ** 2 @ weights,
        "crps": (crps(estimator="pwm") if size > 1 else abs(mean - y)) @ weights,
    }
    if whole:
        scores |= {"mae": abs(mean - y) @ weights, "bias": (mean - y) @ weights, "variance": x.var(1) @ weights}
        scores["empirical"] = crps(estimator="qd") @ weights
        for name, (a, b) in {"pearson": (mean, y), "acc": (mean - normal, y - normal)}.items():
            a, b = a - (a @ weights)[:, None], b - (b @ weights)[:, None]
            scores[name] = (a * b) @ weights / np.sqrt((a * a) @ weights * ((b * b) @ weights))
    if whole and size == 50:
        scores["ranks"] = [np.bincount(rank, weights, 51) for rank in (x < y[:, None]).sum(1)]
        low, high = np.quantile(x, np.r_[1 - CENTRAL, 1 + CENTRAL] / 2, 1).reshape(2, 9, *y.shape)
        scores["coverage"] = ((low <= y) & (y <= high)) @ weights
    return scores


def _peer(folder: Path, scores: Callable[..., dict], whole: bool) -> np.ndarray:
    """A start at a time on each core, over the sea alone. Returns the RMSE and CRPS of the model and two baselines."""
    truth = xr.open_zarr(folder / "truth.zarr", chunks=None).sst

    def one(path: Path) -> np.ndarray:
        stored = xr.open_zarr(path / "history/out.zarr", chunks=None)
        sea = stored.wet_area.values.ravel() > 0

        def at_sea(array: xr.DataArray, *dims: str) -> xr.DataArray:
            return xr.DataArray(array.values.reshape(*array.shape[: len(dims)], -1)[..., sea], dims=(*dims, "cell"))

        times = pd.DatetimeIndex(stored.time.values)
        y, area = at_sea(truth.sel(time=times), "time"), at_sea(stored.wet_area)
        years = [times - pd.DateOffset(years=2019 - year) for year in range(YEARS[0], YEARS[1] + 1)]
        past = xr.concat([at_sea(truth.sel(time=dates), "time") for dates in years], "member").transpose("time", ...)
        held = at_sea(truth.sel(time=[stored.start]), "member").expand_dims(time=len(times))
        normal = past.mean("member")
        found = [scores(x, y, normal, area, whole) for x in (at_sea(stored.sst, "time", "member"), held, past)]
        return np.array([[own["square"], own["crps"]] for own in found])

    with ThreadPoolExecutor(CORES) as pool:
        means = np.mean(list(pool.map(one, sorted((folder / "run/starts").iterdir()))), 0)
    return np.stack([means[:, 0].T ** 0.5, means[:, 1].T])


def campaign(options: Options) -> None:
    """a 50-member campaign from its stores, beside persistence and a 25-year climatology"""
    if not have("xskillscore", "scoringrules"):
        return
    sample = xr.DataArray(np.random.default_rng(0).random((2, 3, 4), np.float32), dims=("time", "member", "cell"))
    for scores in (_with_xskillscore, _with_scoringrules):  # They are slow, so after this warm-up each is timed once.
        scores(sample, sample[:, 0], sample[:, 1], sample[0, 0], True)
    for grid, starts, days in options.sizes([("hpx64", 4, 14)], [("hpx16", 7, 7), ("2deg", 3, 21)]):
        with tempfile.TemporaryDirectory() as scratch:
            make(folder := Path(scratch), grid, starts, days)
            ours = partial(esmdriver.score, folder / "run", folder / "truth.zarr", climatology=YEARS)
            for label, measures in {"RMSE and CRPS": FEW, "the peers' measures": SHARED}.items():
                own, others = timed(partial(ours, measures=measures), budget=0), {}
                for name, scores in {"xskillscore": _with_xskillscore, "scoringrules": _with_scoringrules}.items():
                    began = time.perf_counter()
                    expected = _peer(folder, scores, measures is SHARED)
                    others[name] = time.perf_counter() - began
                    np.testing.assert_allclose(own.result[FEW].to_array()[:, 0, :, :3], expected, rtol=2e-3)
                row(f"{grid}, {starts} x {days} records: {label}", own.seconds, others)
            words = "score", "run", "--truth", "truth.zarr", "--climatology", *YEARS
            seconds, peak = process("-m", "esmdriver", *words, folder=folder)
            row(
                "  every measure",
                timed(ours, budget=0).seconds,
                {},
                f"the command takes {seconds:.1f} s and {peak:.2f} GB",
            )
