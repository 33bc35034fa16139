import json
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
from esmdriver.commands.status import time_left
from esmdriver.commands.status.text import lines, problems, table_rows
from helpers import ROOT, case, cli, save, stream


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
        page.count('src="data:image/png') == 9
        and not re.search(r'(src|href)="(?!data:|#)', page)
        and "<demo>" not in page
    )
    assert all(
        words in page
        for words in ("emulates the dynamic", "Only the winds vary", "is no test", "synthetic weather", "Observed: ")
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

    provenance = json.loads(Path("runs/a/provenance.json").read_text())
    provenance["legs"].append({key: provenance["legs"][0][key] for key in ("id", "began", "start", "platform")})
    provenance["legs"][-1]["outcome"] = None
    Path("runs/a/provenance.json").write_text(json.dumps(provenance))
    killed = esmdriver.status("runs/a")
    assert (killed["state"], killed["seconds_left"]) == ("killed", run["seconds_left"])

    Path("runs/more/t/losses.json").write_text("[{")
    shutil.copytree("runs/a", "runs/b", ignore=shutil.ignore_patterns("provenance.json"))
    folder = esmdriver.status("runs")
    assert [row[4] for row in table_rows(folder)] == ["killed", "unreadable", "unreadable"]
    assert "no provenance.json" in problems(folder)[0] and "losses.json cannot be read" in problems(folder)[1]
    with pytest.raises(esmdriver.InputError, match="does not exist"):
        esmdriver.status("rnus")


def test_status_notices_lost_output_and_damaged_restarts():
    history = {"out": {"variables": ["sst"], "every": "1d"}}
    esmdriver.run(case({"type": "slab", "grid": "hpx1"}, "climatology", history=history))
    assert esmdriver.status("run")["state"] == "finished"
    last = max(Path("run/restart").glob("*/*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    shutil.rmtree("run/history")
    facts = esmdriver.status("run")
    assert facts["state"] == "incomplete" and "is gone" in facts["outcome"]
    assert facts["damaged_restarts"] == [last.parent.name] and len(facts["restarts"]) == 1


def test_the_time_left_counts_calls_and_survives_kills(tmp_path):
    def leg(began, ended=None, **facts):
        end = {"ended": f"2027-01-01T00:{ended:02}:00+00:00"} if ended else {}
        return {"began": f"2027-01-01T00:{began:02}:00+00:00", **end, **facts}

    shares = time_left.shares_of_work({"stages": [{"epochs": 4, "calls": 1}, {"epochs": 4, "calls": 10}]})
    legs = [leg(0), leg(10, 12, epochs_before=2)]  # The first was killed, and the second took a minute for each call.
    assert time_left.of_training(legs, shares, 4, tmp_path) == pytest.approx(40 * 60)

    starts = [{"state": "finished", "legs": legs} for legs in ([leg(0, 2)], [leg(1, 3)], [leg(4), leg(30, 31)])]
    assert time_left.of_campaign(starts, 0.25) == pytest.approx(3 * 4 * 60)


def test_status_and_export_do_not_wait_for_torch():
    history = {"out": stream("sst", every="2d")}
    esmdriver.run(case({"type": "slab", "grid": "hpx2"}, "climatology", length="2d", history=history))
    probe = """
import sys, esmdriver
from esmdriver.commands.status.text import lines
assert "Reached 2001-01-03" in lines(esmdriver.status("run"))[1]
assert not {"torch", "xarray", "pydantic"} & set(sys.modules)
assert esmdriver.export("run") and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", probe], check=True)
