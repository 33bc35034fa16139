import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import xarray as xr

import esmdriver
from emulators import slab_data, training
from esmdriver.commands import init as catalogue
from esmdriver.commands import listing
from esmdriver.commands.status import lines, table_rows
from helpers import ROOT, case, cli, save


def test_help_imports_nothing_heavy():
    probe = "import sys, esmdriver.cli; assert not {'torch', 'numpy', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", probe], check=True)
    assert all(word in cli("--help").stdout for word in ("demo", "init", "check", "run", "train", "score", "report"))


def test_init_lists_copies_and_never_overwrites():
    assert "benchmark" in cli("init").stdout
    cli("init", "slab", "cases")
    assert "ready to run" in cli("check", "cases/slab.yaml").stdout and not Path("cases/runs").exists()
    Path("cases/slab.yaml").write_text("mine")
    assert "differs" in cli("init", "slab", "cases", code=2).stderr and Path("cases/slab.yaml").read_text() == "mine"
    assert "Did you mean 'slab'" in cli("init", "slap", code=2).stderr


@pytest.mark.parametrize("name", ["benchmark", "demo", "slab", "training-data"])
def test_each_example_runs(name):
    small = ["run.directory=run", "run.length=8d", "ensemble.members=2"]
    run = esmdriver.run(catalogue.example_path(name), small)
    assert all(dataset.sizes["time"] for dataset in run.values())


def test_a_wrong_namelist_gives_one_line_and_writes_nothing():
    done = cli("run", save(case({"type": "slab"}, {"path": "era5/*.nc"})), code=2)
    assert done.stderr.count("\n") == 1 and "No file matches" in done.stderr and not Path("run").exists()
    assert "not the directory of a run" in cli("report", ".", code=2).stderr


def test_the_demo_from_a_wheel_outside_the_checkout():
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "runs")
    for name in ("kernels", "esmdriver", "components", "namelists", "run"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    site = {"PYTHONPATH": os.path.abspath("site")}
    where = "import esmdriver.examples as e, esmcomponents.data as d, esmkernels as k; print(e, d, k)"
    assert (
        subprocess.check_output([sys.executable, "-c", where], env=os.environ | site, text=True).count(
            site["PYTHONPATH"]
        )
        == 3
    )

    cli("demo", "my <demo>: 1", "--set", "run.length=3mo", env=site)
    page = Path("my <demo>: 1/report.html").read_text()
    assert (
        page.count('src="data:image/png') == 6
        and not re.search(r'(src|href)="(?!data:)', page)
        and "<demo>" not in page
    )
    assert all(
        words in page
        for words in ("emulates the slab", "Only the winds vary", "no ocean dynamics", "synthetic weather")
    )
    indices = xr.open_zarr("my <demo>: 1/history/indices.zarr")
    assert indices.global_sst.shape == (3, 50) and 290 < indices.global_sst.mean() < 293


def test_the_version():
    assert cli("--version").stdout == f"esmdriver {esmdriver.__version__}\n" and esmdriver.__version__[0].isdigit()


def test_list_names_all_that_a_namelist_can_use():
    said = cli("list").stdout
    for words in ("dlesym", "trainable model", "sea_surface_temperature", "nino34", "builtin:winds", "Weights for"):
        assert words in said
    assert "120E to 80W" in said and "winds.nc" not in said
    ((_, rows),) = listing.tables("data")
    assert ["builtin:winds", "2.5deg", "monthly, 1982-01-01 to 1993-01-01"] in [row[:3] for row in rows]
    with pytest.raises(esmdriver.InputError, match="Did you mean 'fields'"):
        listing.tables("field")


def test_dir_gives_the_public_names():
    assert set(dir(esmdriver)) == {*esmdriver.__all__, "__version__"}


def test_the_status_of_a_folder_of_runs_and_trainings():
    namelist = case({"type": "slab", "grid": "hpx1"}, "climatology", "runs/a", edits=[{"fields": "t2m", "add": 1}])
    with pytest.raises(esmdriver.Stopped):
        esmdriver.run(namelist, ["compute.walltime=1s"])
    learning = training("phyoceancast", slab_data("data"), [{"epochs": 1}])
    esmdriver.train(learning, ["train.directory=runs/more/t", "train.samples=2"])
    run, trained = esmdriver.status("runs")["work"]
    assert run["seconds_left"] == pytest.approx(7 / 365.25 / run["years_per_day"] * 86400)
    assert "Time left: about" in (said := "\n".join(lines(run))) and "ocean is slab" in said and "edits.0" in said
    assert "Epoch 1 of 1 (100%)" in lines(trained)[1] and "in validation" in lines(trained)[-1]
    rows = table_rows(esmdriver.status("runs"))
    assert [row[:6] for row in rows] == [
        ["a", "run", "slab", "1", "stopped", "12%"],
        ["more/t", "training", "phyoceancast", "", "finished", "100%"],
    ]
