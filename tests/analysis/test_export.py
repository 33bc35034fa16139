import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError
from helpers import case, cli, dataset, days, stream

HISTORY = {
    "native": {"variables": ["sst", "thetao", "sic"], "every": "1mo", "statistics": ["mean", "std", "q10"]},
    "members": stream("sst", "thetao", every="10d", time="instant", grid="10deg"),
    "region": stream("sst", "warm", every="1mo", region="north_atlantic"),
    "zonal": {"variables": ["thetao"], "every": "1mo", "average": "lon"},
    "indices": {"indices": ["nino34", "ice_area_north", "warm"], "every": "1mo"},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory, diagnostics = (
        str(tmp_path_factory.mktemp("export") / "run"),
        {"warm": {"field": "sst", "anomaly": "climatology"}},
    )
    run = esmdriver.run(
        case(
            {"type": "slab", "grid": "hpx8", "step": "5d"},
            "climatology",
            directory,
            "2mo",
            2,
            history=HISTORY,
            diagnostics=diagnostics,
        )
    )
    assert "members.member001.nc" in cli("export", directory).stdout
    return run


def test_the_files_hold_the_streams(run):
    for name in set(HISTORY) - {"region"}:
        with xr.open_dataset(run.directory / "export" / f"{name}.nc") as exported:
            for key in set(run[name].data_vars) - {"crs", *["thetao"] * (name == "members")}:
                np.testing.assert_array_equal(exported[key].transpose(*run[name][key].dims), run[name][key])
    with xr.open_dataset(run.directory / "export/members.member001.nc") as exported:
        np.testing.assert_array_equal(exported.thetao, run["members"].thetao[:, 1])
    with xr.open_dataset(run.directory / "export/region.member000.nc") as exported:
        np.testing.assert_array_equal(exported.warm, run["region"].warm[:, 0])
        np.testing.assert_array_equal(exported.healpix_index, run["region"].cell)
    Path("native.nc").write_text("mine")
    with pytest.raises(InputError, match="not this run's export"):
        esmdriver.export(run.directory, ".", ["native"])
    assert Path("native.nc").read_text() == "mine" and len(esmdriver.export(run.directory)) == 8


def test_cdo_reads_every_variable(run):
    if not shutil.which("cdo"):
        pytest.skip("needs cdo")

    def cdo(*words):
        done = subprocess.run(["cdo", "-s", *words], capture_output=True, text=True, check=True)
        assert not done.stderr
        return done.stdout.split()

    for path in (run.directory / "export").iterdir():
        with xr.open_dataset(path) as exported:
            variables = {name for name in exported if not name.endswith("bnds")}
            assert variables - {"wet_area"} == set(cdo("showname", path))  # It is the grid's area to cdo.
    mean = cdo("outputf,%.4f", "-fldmean", "-selname,sst_mean", run.directory / "export/native.nc")
    np.testing.assert_allclose(np.array(mean, float), run["native"].sst_mean.mean("cell"), atol=0.05)


def test_the_cf_checker_passes(run):
    runner = pytest.importorskip("compliance_checker.runner")
    runner.CheckSuite.load_all_available_checkers()
    for path in (run.directory / "export").iterdir():
        passed, broke = runner.ComplianceChecker.run_checker(
            str(path), ["cf:1.11"], 0, "normal", output_filename="cf.json", output_format="json"
        )
        found = json.loads(Path("cf.json").read_text())["cf:1.11"]
        assert passed and not broke, (path.name, [check["msgs"] for check in found["all_priorities"] if check["msgs"]])


def test_another_grid_keeps_the_integrals_over_the_sea(run):
    def integral(data, name):
        return (data[name].astype(float) * data.wet_area).sum(data.wet_area.dims).values

    for grid in ("4deg", "hpx4"):
        esmdriver.export(run.directory, grid, ["native", "members", "region", "zonal"], grid=grid)
        with xr.open_dataset(f"{grid}/native.nc") as exported:
            np.testing.assert_allclose(integral(exported, "sst_mean"), integral(run["native"], "sst_mean"), rtol=1e-6)
            assert (exported.sst_mean[0].notnull() == (exported.wet_area > 0)).all()
        for name, file in {"members": "members.member001", "region": "region.member001"}.items():
            path = Path(grid, f"{file if grid == 'hpx4' else name}.nc")
            with xr.open_dataset(path) as exported:
                got = integral(exported.isel(member=1, missing_dims="ignore"), "sst")
                np.testing.assert_allclose(got, integral(run[name], "sst")[:, 1], rtol=1e-6)
        with xr.open_dataset(f"{grid}/zonal.nc") as exported:
            np.testing.assert_array_equal(exported.thetao_mean, run["zonal"].thetao_mean)
    with pytest.raises(InputError, match="not a grid such as"):
        esmdriver.export(run.directory, grid="fine")


def test_another_grid_agrees_with_cdo():
    if not shutil.which("cdo"):
        pytest.skip("needs cdo")
    history = {"out": {"variables": ["thetao"], "every": "2d"}}
    esmdriver.run(case({"type": "slab", "grid": "10deg", "step": "2d"}, "climatology", length="2d", history=history))
    (native,) = esmdriver.export("run", "native")
    (ours,) = esmdriver.export("run", grid="4deg")
    subprocess.run(["cdo", "-s", f"remapcon,{ours}", "-selname,thetao_mean", native, "cdo.nc"], check=True)
    with xr.open_dataset(ours) as exported, xr.open_dataset("cdo.nc") as theirs:
        np.testing.assert_allclose(exported.thetao_mean, theirs.thetao_mean, atol=1e-3)
        weighted = exported.thetao_mean.weighted(exported.wet_area).mean(["lat", "lon"])
    means = subprocess.check_output(["cdo", "-s", "outputf,%.4f", "-fldmean", ours]).split()
    np.testing.assert_allclose(np.array(means, float)[: weighted.size], weighted.values.ravel(), atol=1e-3)


def test_a_regridded_region_is_cropped_and_has_its_own_folder():
    regions = {"box": "nino34", "across": {"lat": [-40, -30], "lon": [-10, 10]}, "point": {"lat": 50, "lon": -145}}
    history = {name: stream("sst", every="2d", region=region) for name, region in regions.items()}
    esmdriver.run(case({"type": "slab", "grid": "10deg", "step": "2d"}, "climatology", length="2d", history=history))
    paths = zip(esmdriver.export("run"), esmdriver.export("run", grid="2.5deg"), esmdriver.export("run", grid="hpx8"))
    for paths_of_stream in paths:
        assert [path.parent.name for path in paths_of_stream] == ["export", "2.5deg", "hpx8"]
        native, fine, healpix = map(xr.load_dataset, paths_of_stream)
        assert "Regridded" not in native.history and "to 2.5deg" in fine.history
        assert fine.sst.size == 16 * native.sst.size and fine.sst.notnull().all() and healpix.sst.notnull().all()
        assert healpix.wet_area.sum().item() == pytest.approx(native.wet_area.sum().item(), rel=1e-5)


def test_vectors_turn_as_they_do_in_a_regridded_stream():
    random = np.random.default_rng(0)
    dataset(days(3), u10=random.normal(size=(3, 6, 12)), v10=random.normal(size=(3, 6, 12))).to_netcdf("wind.nc")
    history = {"own": stream("u10", "v10", time="instant"), "coarse": stream("u10", time="instant", grid="60deg")}
    ocean = {"type": "echo", "grid": "30deg", "imports": "u10 v10"}
    run = esmdriver.run(case(ocean, {"path": "wind.nc"}, length="2d", history=history))
    (path,) = esmdriver.export("run", streams=["own"], grid="60deg")
    with xr.open_dataset(path) as exported:
        np.testing.assert_allclose(exported.u10, run["coarse"].u10, atol=1e-6)
