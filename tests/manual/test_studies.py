"""The recipes for sweeps, patterns, pacemakers, stepping and gradients, run as the manual gives them."""

import contextlib
import io
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver.cli import app
from helpers import ROOT
from manual.test_docs import blocks

SECTIONS = {text.partition("\n")[0]: text for text in (ROOT / "docs/studies.md").read_text().split("\n## ")}
CONTROL = next(iter(SECTIONS))


def follow(title):
    """Saves a section's namelists, and runs its commands and its Python. Returns the variables of the last script."""
    variables = {}
    for before, language, code in re.findall(r"(.*?)```(\w+)\n(.*?)```", SECTIONS[title], re.DOTALL):
        if language == "yaml":
            Path(re.findall(r"`([\w-]+\.yaml)`", before)[-1]).write_text(code)
        elif language == "sh":
            for line in code.splitlines():
                one_process = ["--set", "compute.processes=1"] if " run " in line else []  # Workers are slow to start.
                assert not app([*shlex.split(line)[1:], *one_process], standalone_mode=False)
        else:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(code, variables)
            assert all(f"# {line}\n" in code for line in printed.getvalue().splitlines()), printed.getvalue()
    return variables


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("studies")
    with contextlib.chdir(path):
        follow(CONTROL)
    return path


@pytest.fixture(autouse=True)
def _beside_the_control(_in_tmp_path, folder):
    os.chdir(folder)


def change(name):
    """A run's monthly stream minus the control's, as an ensemble mean."""
    ours, base = (
        esmdriver.open_run(f"runs/{run}")["monthly"][["sst", "global_sst", "nino34"]] for run in (name, "base")
    )
    return (ours - base).mean("member").load()


def test_a_wind_sweep():
    follow("A wind sweep")
    response = xr.open_dataset("runs/winds/compare.nc", group="monthly").global_sst_mean.sel(statistic="difference")
    assert (np.diff(response) < 0).all() and response.sel(wind=0.9) > 0 > response.sel(wind=1.1)


def test_a_warming_pattern():
    follow("A warming pattern")
    by_latitude = change("pattern").sst[-1].mean("lon")
    assert by_latitude.sel(lat=-45) > 1.3 * by_latitude.sel(lat=5) > 0


def test_detrending():
    follow("Detrending")
    assert -0.21 < change("detrended").global_sst[-1] < -0.05


def test_a_westerly_wind_burst():
    follow("A westerly wind burst")
    felt = abs(change("burst").sst[0])
    assert felt.sel(lat=slice(-10, 10), lon=slice(150, 190)).max() == felt.max() > 0.01
    assert felt.where(abs(felt.lat) > 30).max() == 0


def test_patches():
    assert (follow("Green's-function patches")["response"] > 0).all()


def test_a_pacemaker():
    follow("A pacemaker")
    paced, free = (esmdriver.open_run(f"runs/{run}")["monthly"].nino34[-1].std() for run in ("pacemaker", "base"))
    assert paced < 0.3 * free
    assert abs(esmdriver.open_run("runs/pacemaker")["nudging"].sst_increment_mean).max() > 1e-3


def test_spin_up_and_history():
    follow("Spin-up, and then history")
    spun_up, fresh = (esmdriver.open_run(f"runs/{run}")["monthly"].nino34[0].std() for run in ("history", "base"))
    assert spun_up > 1.5 * fresh


def test_several_models():
    assert follow("Several models in one ensemble")["nino34"].notnull().all()


def test_the_kalman_filter():
    title = "An ensemble Kalman filter"
    assert len(re.search("```python\n(.*?)```", SECTIONS[title], re.DOTALL)[1].splitlines()) <= 30
    esmdriver.run("base.yaml", [*follow(title)["settings"], "run.directory=runs/free"])
    filtered, free = (esmdriver.open_run(f"runs/{run}")["monthly"].sst[-1] for run in ("filter", "free"))
    errors = [float(((sst[1:].mean("member") - sst[0]) ** 2).mean() ** 0.5) for sst in (filtered, free)]
    assert errors[0] < 0.5 * errors[1], errors


def test_a_sensitivity_map():
    follow("A sensitivity map")
    assert Path("runs/base/sensitivity.html").exists()


def test_stepping():
    exec(blocks("docs/stepping.md", "python")[0], {})
    daily = esmdriver.open_run("runs/stepped")["daily"].nino34.mean("member").diff("time")
    assert daily[31:33].sum() == pytest.approx(0.5, abs=0.05)
