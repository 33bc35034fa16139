import os
import subprocess
import sys
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from safetensors.torch import save_file

import esmdriver
import toys
from esmdriver import InputError, registry
from esmdriver.commands import listing
from esmdriver.namelist import editors, schema
from esmdriver.testing import check_component
from helpers import case, cli, dataset, days
from manual.test_docs import blocks

BUILT_IN = {
    "dynamic": {"grid": "hpx4"},
    "synthetic": {"grid": "hpx4"},
    "slab": {"grid": "hpx4"},
    "ebm": {"grid": "10deg"},
    "dlesym": {"weights": "builtin:dlesym-demo"},
    "oceanflow": {"weights": "builtin:oceanflow-demo"},
    "phyoceancast": {"weights": "builtin:phyoceancast-demo"},
    "climatology": {},
    "replay": {"path": "builtin:winds"},
    "forecast": {"path": "forecast.nc"},
}


@pytest.mark.slow
def test_the_guides_package_builds_installs_and_runs():
    (module, check), (project,), (namelist,) = (blocks("docs/plugins.md", kind) for kind in ("python", "toml", "yaml"))
    Path("package").mkdir()
    Path("package/myocean.py").write_text(module.replace('esmdriver.register("myocean", MyOcean)', ""))
    Path("package/pyproject.toml").write_text(project)
    assert len([line for line in module.splitlines() if line.strip()]) <= 44
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site", "./package"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    warming = {"0.weight": torch.zeros(16, 3), "0.bias": torch.zeros(16), "2.weight": torch.zeros(1, 16)}
    save_file(warming | {"2.bias": torch.tensor([0.25])}, "mine.safetensors")
    Path("mine.yaml").write_text(namelist)
    site = {"PYTHONPATH": os.path.abspath("site")}
    cli("run", "mine.yaml", env=site)
    np.testing.assert_allclose(
        xr.open_zarr("runs/myocean/history/daily.zarr").sst_mean.diff("time").mean("lon")[:, 3:], 0.25, atol=1e-4
    )
    save_file({key: torch.randn_like(x) for key, x in warming.items()} | {"2.bias": torch.zeros(1)}, "mine.safetensors")
    Path("myocean.py").write_text(module)  # As a plug-in, this time.
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_built_in_components_pass(name):
    """`exported` and `ace` do so in their own tests."""
    leads = dataset(days(4), ws10=[1, 2, 3, 4]).rename(time="prediction_timedelta")
    leads.assign_coords(prediction_timedelta=days(4) - days(1)[0]).expand_dims(time=days(1)).to_netcdf("forecast.nc")
    check_component({"type": name, **BUILT_IN[name]})


def test_no_built_in_component_is_left_out():
    ours = {name for name in registry.component_types() if registry.component_class(name).__module__ != "toys"}
    assert ours == {*BUILT_IN, "exported", "ace", "earth2studio"}  # These three are checked in their own tests.


@pytest.mark.parametrize(("target", "why"), [("nothere:Ocean", "No module named 'nothere'"), ("os:getcwd", "Settings")])
def test_a_broken_plug_in_spoils_only_the_namelists_that_use_it(target, why, monkeypatch, caplog):
    installed = EntryPoints([*registry._group("components"), EntryPoint("broken", target, "esmdriver.components")])
    monkeypatch.setattr(registry, "_group", lambda name: installed)
    ((_, rows),) = listing.tables("components")
    assert any(row[0] == "broken" and "cannot be loaded" in row[2] and why in row[2] for row in rows)
    types = editors.json_schema()["$defs"]["component"]["anyOf"][0]["enum"]
    assert "slab" in types and "broken" not in types and why in caplog.text
    with pytest.raises(InputError, match=f"'broken' cannot be loaded.*{why}"):
        schema.load(case({"type": "broken"}, "climatology"))


def faulty(fault):
    advance = toys.Bucket.advance

    def broken(self, state, inputs, step):
        if fault == "in place":
            state["gust"] += 1
        state, _ = advance(self, state, inputs, step)
        level = state["level"]
        if fault == "counter":
            self.calls = getattr(self, "calls", 0) + 1
            level = level + self.calls
        elif fault == "memory":  # The same for the same step, and lost in a restart.
            self.first = getattr(self, "first", step.start)
            level = level + (step.start - self.first)
        elif fault == "buffer":
            self.buffer = level = getattr(self, "buffer", level.clone()).copy_(level)
        elif fault != "in place":
            level = {
                "random": lambda: level + torch.rand_like(level),
                "mean": lambda: level + level.mean(0),
                "size": lambda: level + len(level),
                "wanted": lambda: level + len(step.wanted),
                "shape": lambda: level[:, :5],
            }[fault]()
        return state | {"level": level}, {"level": level[:, None]}

    return broken


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "declared level with the shape"),
        ("in place", "changes the tensor 'gust' that it is given"),
        ("buffer", "that it has returned"),
        ("counter", "Hidden state"),
        ("random", "Hidden state"),
        ("memory", "A restart changes the result"),
        ("wanted", "which exports are wanted"),
        ("mean", "depends on the others' states"),
        ("size", "depends on the ensemble's size"),
    ],
)
def test_each_broken_promise_is_found(monkeypatch, fault, message):
    monkeypatch.setattr(toys.Bucket, "advance", faulty(fault))
    with pytest.raises(AssertionError, match=message):
        check_component({"type": "bucket", "noise": 1})


def test_declared_coupling_is_allowed():
    check_component({"type": "flock", "noise": 1})


def test_earth2studio_names_its_extra_if_that_is_missing(monkeypatch):
    from esmcomponents.external.studio import loading

    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    loading._prognostic_models.cache_clear()
    ocean = {"type": "earth2studio", "model": "DLESyMOcean", "initial": "climatology"}
    with pytest.raises(InputError, match=r"esmdriver\[earth2studio\]"):
        esmdriver.check(case(ocean, "climatology"))
