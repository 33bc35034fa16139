"""The papers' experiments at toy size, with untrained weights, on made-up files laid out like the real ones."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import esmdriver
from esmdriver.commands import init as catalogue

PERIODS = [("1993-12-20", "1995-01-02"), ("2018-12-20", "2019-06-01"), ("2021-12-20", "2023-04-01")]
TOY = [
    "components.ocean={weights: random, grid: hpx8, widths: [4, 4], blocks: 1}",
    "ensemble.members=3",
    "compute.processes=1",
]


def variables(dims, shape, spans):
    random = np.random.default_rng(0)
    return {
        name: (dims, random.uniform(low, high, shape).astype("f4"), {"units": units})
        for name, (low, high, units) in spans.items()
    }


def write_ufs_replay(folder):
    """The ocean's store has no ice. The atmosphere's has, as 0 on land, and its `land` is 1 on land and 2 on ice."""
    times = np.concatenate([[np.datetime64("1993-12-31T18")], *(pd.date_range(*period) for period in PERIODS)])
    times = np.sort(times[times >= times[0]])
    lat = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(8)[0]))
    lon = np.arange(16) * 22.5
    depth = "z_l", [0.5, 30, 100, 250], {"units": "meters", "positive": "down"}
    coords = {"time": times, "z_l": depth, "lat": lat, "lon": lon}
    deep = {"temp": (2, 28, "degC"), "so": (33, 36, "psu"), "uo": (-1, 1, "m s-1"), "vo": (-1, 1, "m s-1")}
    flat = variables(("time", "lat", "lon"), (len(times), 8, 16), {"SSH": (-1, 1, "m")})
    ocean = xr.Dataset(variables(tuple(coords), (len(times), 4, 8, 16), deep) | flat, coords)
    land = (ocean.lat > 0) & (ocean.lon == 90)
    ocean.where(~land).to_zarr(folder / "mom6.zarr", zarr_format=2)
    spans = {"icec": (0.2, 1, "fraction"), "icetk": (0.1, 2, "m")}
    ice = xr.Dataset(variables(("time", "lat", "lon"), (len(times), 8, 16), spans), ocean.SSH.coords)
    ice = ice.where(~land & (abs(ice.lat) > 60), 0)
    ice["land"] = (land + 2 * (ice.icec > 0)).transpose(*ice.icec.dims).astype("f4")
    air = ice.isel(lat=slice(None, None, -1)).rename(lat="grid_yt", lon="grid_xt")
    air.to_zarr(folder / "fv3.zarr", zarr_format=2)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    home = tmp_path_factory.mktemp("papers")
    (home / "era5").mkdir()
    lat, lon = np.arange(90.0, -91, -10), np.arange(0.0, 360, 20)
    single = {
        "u10": (-9, 9, "m s**-1"),
        "v10": (-9, 9, "m s**-1"),
        "ttr": (-1e6, -6e5, "J m**-2"),
    }
    for first, last in PERIODS:
        times = pd.date_range(first, last, freq="12h")
        coords = {"valid_time": times, "latitude": lat, "longitude": lon}
        xr.Dataset(variables(tuple(coords), (len(times), 19, 18), single), coords).to_netcdf(
            home / f"era5/single-{first}.nc"
        )
        levels = xr.Dataset(variables(tuple(coords), (len(times), 19, 18), {"z": (0, 2000, "m**2 s**-2")}), coords)
        levels = levels.expand_dims(pressure_level=[1000.0], axis=1)
        levels.pressure_level.attrs["units"] = "hPa"
        levels.to_netcdf(home / f"era5/pressure-{first}.nc")
    write_ufs_replay(home / "ufs")
    catalogue.copy_example("five-years", home)
    for name in ("era5", "ufs"):
        small = ["prepare.stop=1995-01-01", "prepare.grid=15deg", "compute.processes=1"]
        esmdriver.prepare(home / f"{name}-climatology.yaml", small)
    return home


@pytest.mark.parametrize("name", ["five-years", "enso"])
def test_the_long_runs(archive, name):
    run = esmdriver.run(catalogue.copy_example(name, archive)[0], [*TOY, "run.length=16d"])
    assert (
        run["equator"].thetao_mean.dims == ("time", "depth", "lat", "lon")
        and run["indices"].nino34_anomaly.notnull().all()
    )


def test_the_indices_of_a_long_run_are_scored_against_ufs_replay(archive):
    settings = [*TOY, "run.length=16d", "run.directory=indices", "history={monthly: null, equator: null, zonal: null}"]
    run = esmdriver.run(catalogue.copy_example("five-years", archive)[0], settings)
    ice = {"path": str(archive / "ufs/fv3.zarr"), "mask": {"land": "land"}}
    scores = esmdriver.score(run.directory, {"path": str(archive / "ufs/mom6.zarr"), "fallback": ice}, "indices")
    truth = scores.truth_values.isel(init_time=0, lead=0)
    assert abs(truth.sel(field="global_anomaly")) < 1 and scores.climatology_values.notnull().all()
    cover = xr.open_zarr(archive / "ufs/fv3.zarr").icec.isel(time=0) > 0
    of_rows = cover.where(cover.grid_yt < 0, 0).mean("grid_xt").values
    extent = 510.06 * of_rows @ np.polynomial.legendre.leggauss(8)[1] / 2  # The globe has 510 million km2.
    assert float(truth.sel(field="ice_extent_south")) == pytest.approx(float(extent), rel=0.03)


def test_the_training_set(archive):
    small = ["model.grid=hpx8", "model.widths=[4, 4]", "prepare.stop=1994-01-17", "compute.processes=1"]
    esmdriver.prepare(catalogue.copy_example("train-paper-dlesym", archive)[0], small)
    first = xr.open_zarr(archive / "dlesym.zarr").isel(time=0)
    assert first.ssh.isnull().any() and first.sic.where(first.ssh.isnull()).isnull().all()


def test_the_hindcasts(archive):
    scores = []
    ice = {"path": str(archive / "ufs/fv3.zarr"), "mask": {"land": "land"}}
    truth = {"path": str(archive / "ufs/mom6.zarr"), "fallback": ice}
    for name in ("hindcasts", "hindcasts-climatology"):
        campaign = esmdriver.run(
            catalogue.copy_example(name, archive)[0], [*TOY, "run.start.to=2022-01-08", "run.length=8d"]
        )
        scores.append(esmdriver.score(campaign.directory, truth, climatology=(1994, 2019)))
    assert scores[0].field.values.tolist() == ["sst", "sic", "ssh", "thetao@50", "thetao@200", "so@50", "so@200"]
    assert (
        (scores[0].starts == 2).all() and scores[0].crps.notnull().all() and not scores[0].rmse.equals(scores[1].rmse)
    )


@pytest.mark.parametrize(
    ("name", "stop"), [("blob", "2019-05-20"), ("elnino", "2023-03-20"), ("antarctic-ice", "2023-01-20")]
)
def test_the_case_studies_and_their_twins(archive, name, stop):
    control, twin = (
        esmdriver.run(path, [*TOY, f"run.stop={stop}"])
        for path in [*catalogue.copy_example(name, archive)[:1], archive / f"{name}-twin.yaml"]
    )
    series = esmdriver.compare(twin.directory, control.directory)["monthly"].sst_series.sel(statistic="difference")
    assert series[0, -1] != 0 and not series[0, :-2].any()
