"""What earlier releases stored must open in this one. Add a folder to tests/stored for each new format version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import esmdriver
from esmdriver import InputError, weights
from helpers import ROOT, Probe, case, stream

STORED = sorted((ROOT / "tests/stored").glob("format-*"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request):
    """A run of three `flock` members that stopped after 3 days, inside its second 2-day window, and tiny weights."""
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return ["run/namelist.yaml", ["run.directory=run", "run.stop=2001-01-07"]]


def test_a_stored_run_opens_and_continues(stored):
    distance = np.array(
        [0.75, 0.5 * 0.75, 0.25 * 0.75, 0.125 * 0.75, 0.0625 * 0.75, 0.03125 * 0.75]
    )  # Each day's mean.
    assert esmdriver.open_run("run")["out"].place[:, 2, 0].values.tolist() == [1 + distance[:2].mean(), 1 + distance[2]]
    out = esmdriver.run(*stored)["out"]
    np.testing.assert_allclose(out.place[:, 2, 0], 1 + distance.reshape(3, 2).mean(1), rtol=1e-6)
    assert (out.place_mean == 1).all() and esmdriver.status("run")["legs"][-1]["start"] == "2001-01-04"


def test_stored_weights_give_what_they_gave(stored):
    ocean = {"type": "dlesym", "weights": "weights.safetensors", "initial": {"path": "start.nc"}}
    out = esmdriver.run(
        case(
            ocean,
            {"path": "start.nc"},
            "new",
            start="2001-01-09",
            history={"out": stream("sst", every="4d")},
        )
    )["out"]
    np.testing.assert_allclose(out.sst, np.load("sst.npy"), atol=1e-4)


@pytest.mark.parametrize("part", ["provenance", "restart", "history", "weights"])
def test_a_newer_format_is_refused(stored, part):
    def raise_version(path, holder, key):
        content = json.loads(path.read_text())
        (content[holder] if holder else content)[key] = 99
        path.write_text(json.dumps(content))

    if part == "weights":
        tensors, card, _ = weights.read("weights.safetensors")
        weights.write(Path("weights.safetensors"), tensors, card | {"format": 99})
        uses = [lambda: weights.load("weights.safetensors", "dlesym")]
    elif part == "history":
        raise_version(Path("run/history/out.zarr/zarr.json"), "attributes", "esmdriver_format")
        uses = [
            lambda: esmdriver.open_run("run")["out"],
            lambda: Probe({"path": "run/history/out.zarr"}),
            lambda: esmdriver.run(*stored),
        ]
    else:
        raise_version(
            Path("run/provenance.json") if part == "provenance" else max(Path("run").rglob("manifest.json")),
            None,
            "format",
        )
        uses = [lambda: esmdriver.run(*stored)]
    for use in uses:
        with pytest.raises(InputError, match=r"format version 99.*Upgrade esmdriver"):
            use()
