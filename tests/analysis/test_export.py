import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError
from helpers import case, cli, stream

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
            assert {name for name in exported if not name.endswith("bnds")} == set(cdo("showname", path))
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
