"""A prepared store is extended to a later stop, and serves other models, runs and scores."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import esmdriver
from emulators import TOYS
from esmdriver import InputError, Stopped, weights
from esmdriver.preparation import builder
from esmdriver.rundir import fingerprints
from helpers import ROOT, Probe, case, dataset, days, stream

FLOW = TOYS["oceanflow"] | {"type": "oceanflow", "grid": "30deg", "seasons": 0, "forcing_time": "middle"}
DATA = {"fields": ["sst", "ssh"], "depth": None, "forcing": ["u10", "v10"]}


def write_days(first, count, step="12h", name=""):
    """Adds a file of daily mean states, and one of winds. The values depend on the date alone."""
    start = np.datetime64("2000-12-25") + first

    def waves(times, cycles):
        day = (times.values - np.datetime64("2000-12-25")) / np.timedelta64(1, "D")
        return np.sin(day[:, None, None] * cycles + np.arange(72).reshape(6, 12))

    daily = days(count, start)
    sea = dataset(daily, sst=290 + waves(daily, 0.3), ssh=0.1 + waves(daily, 0.2))
    sea.where(sea.lon > 30).to_netcdf(f"sea{first}{name}.nc")
    times = days(2 * count, start, step)
    dataset(times, u10=5 * waves(times, 1), v10=4 * waves(times, 2)).to_netcdf(f"air{first}{name}.nc")


def namelist(stop="2001-01-04", output="set.zarr", **model):
    prepare = {"output": output, "start": "2000-12-25", "stop": stop, "time": "mean"}
    prepare |= {"states": {"path": "sea*.nc", "stamp": "start"}, "forcing": {"path": "air*.nc"}}
    train = {"directory": "train", "data": output, "years": {"train": [2001, 2001], "validate": [2000, 2000]}}
    train |= {"stages": [{"epochs": 1, "part": "reference"}], "samples": 1, "batch": 1, "validation_samples": 1}
    return {"model": FLOW | DATA | model, "prepare": prepare, "train": train, "compute": {"processes": 1}}


def content(store):
    """Every file's bytes, but for the root's metadata, which names the store."""
    files = {str(file.relative_to(store)): file for file in Path(store).rglob("*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if name != "zarr.json"}


@pytest.fixture
def computed(monkeypatch):
    """The records that tasks compute."""
    records = set()
    real = builder._compute
    monkeypatch.setattr(builder, "_compute", lambda *args: records.update(args[2].block) or real(*args))
    return records


def test_an_extended_store_is_the_one_made_in_one_go(computed):
    write_days(0, 10)
    esmdriver.prepare(namelist())
    old_chunk = Path("set.zarr/sst/c/9/0/0").stat().st_mtime_ns
    write_days(10, 10)
    computed.clear()
    esmdriver.prepare(namelist("2001-01-14"))
    assert computed == {0, *range(9, 20)}  # The first and the last old record are only compared.
    assert Path("set.zarr/sst/c/9/0/0").stat().st_mtime_ns == old_chunk
    esmdriver.prepare(namelist("2001-01-14", "whole.zarr"))
    assert content("set.zarr") == content("whole.zarr")
    with pytest.raises(InputError, match=r"prepare\.stop was"):
        esmdriver.prepare(namelist())


@pytest.mark.parametrize("change", ["rewritten", "inserted"])
def test_new_data_for_old_dates_are_noticed(change):
    write_days(0, 10)
    mean_forcing = {"forcing_time": "mean"}
    Path("air0.nc").unlink()
    dataset(days(23, "2000-12-25", "12h"), u10=np.ones(23), v10=np.ones(23)).to_netcdf("air0.nc")
    esmdriver.prepare(namelist("2001-01-03", **mean_forcing))
    if change == "inserted":
        dataset(days(1, "2000-12-27T06"), u10=[9], v10=[9]).to_netcdf("air1.nc")
    else:
        data = xr.load_dataset("sea0.nc")
        data.sst[3] += 1
        data.to_netcdf("sea0.nc")
    before = content("set.zarr")
    with pytest.raises(InputError, match="have changed"):
        esmdriver.prepare(namelist(**mean_forcing))
    assert content("set.zarr") == before


def test_the_old_part_is_usable_wherever_an_extension_is_killed(monkeypatch):
    """A copy of the store before each of Zarr's writes is what a kill would leave."""
    write_days(0, 11)
    old = xr.open_zarr(esmdriver.prepare(namelist())).load()
    real = zarr.storage.LocalStore.set
    copies = []

    async def set_after_copy(store, key, value):
        if key.endswith("zarr.json") and "normalisation" not in f"{store.root}/{key}":
            ignore = shutil.ignore_patterns("*.partial")
            copies.append(shutil.copytree("set.zarr", f"killed{len(copies)}.zarr", ignore=ignore))
        await real(store, key, value)

    with monkeypatch.context() as patch:
        patch.setattr(zarr.storage.LocalStore, "set", set_after_copy)
        esmdriver.prepare(namelist("2001-01-05"))
    assert len(copies) > 8
    for copy in copies[:-1]:
        xr.testing.assert_equal(xr.open_zarr(copy).isel(time=slice(10), time_2=slice(10)), old)
        probe = Probe({"path": copy})
        np.testing.assert_array_equal(probe.read("sst", "2001-01-03", "2001-01-04"), old.sst[-1].values.ravel())
        with pytest.raises(InputError, match="no sst after 2001-01-04"):
            probe.read("sst", "2001-01-04", "2001-01-05")
    midway = copies[len(copies) // 2]
    esmdriver.prepare(namelist("2001-01-05", midway))
    assert content(midway) == content("set.zarr")


def test_a_stopped_extension_is_not_called_finished(monkeypatch):
    write_days(0, 12)
    esmdriver.prepare(namelist())
    monkeypatch.setenv("SLURM_JOB_END_TIME", "0")
    with pytest.raises(Stopped):
        esmdriver.prepare(namelist("2001-01-06"))
    assert esmdriver.status("set.zarr")["state"] == "stopped"


def test_a_cache_is_extended_with_its_run():
    write_days(0, 12)
    ocean = {"type": "slab", "grid": "hpx1", "step": "1d"}
    air = {"path": "air0.nc", "fallback": "climatology"}
    for output, length in ("cache.zarr", "2d"), ("cache.zarr", "4d"), ("whole.zarr", "4d"):
        esmdriver.prepare(case(ocean, air, length=length, prepare={"output": output}, compute={"processes": 1}))
    assert content("cache.zarr") == content("whole.zarr")


def test_a_store_serves_other_models(computed, monkeypatch):
    write_days(0, 12)
    esmdriver.prepare(namelist())
    fingerprint = fingerprints.of_store(Path("set.zarr"), whole=True)
    other = namelist()
    other["model"] = TOYS["phyoceancast"] | DATA | {"type": "phyoceancast", "grid": "30deg", "forcing_time": "middle"}
    other["model"] |= {"fields": ["ssh"], "forcing": ["v10"], "widths": [8]}
    other["train"]["stages"] = [{"epochs": 1}]
    computed.clear()
    esmdriver.prepare(other)
    assert not computed and fingerprints.same(fingerprints.of_store(Path("set.zarr"), whole=True), fingerprint)

    with monkeypatch.context() as patch:
        patch.delattr("esmcomponents.ocean.emulation.learner.calibrate")
        mean = weights.read(str(esmdriver.train(other)))[0]["centre"]
    ssh = xr.open_zarr("set.zarr").ssh
    np.testing.assert_allclose(mean[0, 0, 0], ssh[-3:].mean(), rtol=1e-5)

    extended = esmdriver.prepare(other, ["prepare.stop=2001-01-06"])
    assert xr.open_zarr(extended).sst[-1].notnull().any()
    assert not list(extended.glob("*/*.safetensors"))  # The training year has more records now.
    for key, value in {"grid": "15deg", "fields": ["sic"], "forcing_time": "mean", "frame": "2d"}.items():
        with pytest.raises(InputError, match=f"was prepared for model.{key}"):
            esmdriver.prepare(namelist("2001-01-06", **{key: value}))
    with pytest.raises(InputError, match="forcing_time: middle"):
        esmdriver.train(other, ["model.forcing_time=mean", "train.directory=mean"])


def test_a_store_is_the_initial_state_the_forcing_and_the_truth():
    write_days(0, 12)
    esmdriver.prepare(namelist("2001-01-06"))
    ocean = {"type": "oceanflow", "weights": str(esmdriver.train(namelist())), "variant": "deterministic"}
    scores = []
    for name, sea, air in (
        ("store", {"path": "set.zarr"}, "set.zarr"),
        ("files", namelist()["prepare"]["states"], "air0.nc"),
    ):
        history = {"out": stream("sst")}
        esmdriver.run(case(ocean | {"initial": sea}, {"path": air}, name, "2d", start="2001-01-04", history=history))
        scores.append(esmdriver.score(name, sea).rmse)
    assert (scores[0].sel(forecast="model") > 0).all()
    xr.testing.assert_equal(*scores)


def test_a_store_from_before_extensions_existed_is_extended():
    shutil.copytree(ROOT / "tests/stored/prepared-1", ".", dirs_exist_ok=True)
    old = xr.open_zarr("set.zarr").load()
    write_days(0, 10)
    write_days(10, 2)
    for output in "set.zarr", "whole.zarr":
        esmdriver.prepare(namelist("2001-01-06", output), ["prepare.start=2001-01-02"])
    new = xr.open_zarr("set.zarr")
    xr.testing.assert_equal(new.isel(time=slice(2), time_2=slice(2)), old)
    xr.testing.assert_allclose(new, xr.open_zarr("whole.zarr"))
