import itertools
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import esmdriver
from esmcomponents.ocean.dlesym.loss import PatchEnergyScore
from esmcomponents.ocean.dlesym.network import UNet
from esmcomponents.ocean.dlesym.noise_maps import noise_maps, values_needed
from esmcomponents.ocean.landfill import zonal_fill
from esmdriver import InputError, Stopped, registry, weights
from esmdriver.grids.shapes import named_grid
from esmdriver.training.optimiser import clipped
from esmkernels import healpix
from helpers import ROOT, case, cli, save, stream
from kernels.test_kernels import device, triton_device  # noqa: F401
from runtime.test_restart import Bomb

sys.path.append(str(ROOT / "run"))


def seeded_network(halo="isolatitude", nside=8):
    """With weights that keep activations near 1, and that do not depend on torch's generator."""
    network, random = UNet(5, 3, (10, 7, 4), (1, 2, 1), halo=halo, noise=0), np.random.RandomState(0)
    for _, parameter in sorted(network.named_parameters()):
        parameter.data = torch.tensor(
            random.randn(*parameter.shape) / parameter[0].numel() ** 0.5 * 0.7, dtype=torch.float32
        )
    return network, torch.tensor(random.randn(1, 12 * nside**2, 5), dtype=torch.float32)


def test_the_papers_size():
    assert sum(parameter.numel() for parameter in UNet(56, 46, noise=0).parameters()) == 3_070_036


@torch.no_grad()
def test_the_network_gives_what_fme_gave(device):  # noqa: F811
    """The stored array is fme 2026.10's output for `seeded_network()`, in nested order."""
    network, x = seeded_network()
    np.testing.assert_allclose(
        network.to(device)(x.to(device), None).cpu(), np.load(ROOT / "tests/stored/fme-output.npy"), atol=1e-4
    )


@pytest.mark.parametrize("halo", ["isolatitude", "karlbauer"])
def test_the_network_agrees_with_fme(halo):
    pytest.importorskip("fme")
    from benchmarks.peer import peer_network, to_faces

    network, x = seeded_network(halo, 16)
    expected = peer_network(network, 16)(to_faces(x))
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients):
            torch.testing.assert_close(to_faces(network(x, None)), expected, rtol=0, atol=1e-4)


def test_the_loss_follows_its_formula():
    torch.manual_seed(0)
    members, truth, wet = torch.randn(3, 1, 192), torch.randn(1, 192), torch.rand(1, 192) < 0.3
    scores = []
    for face, row, column in itertools.product(healpix.faces(4), range(2), range(2)):
        cells = [cell for cell in face[row : row + 3, column : column + 3].ravel() if wet[0, cell]]
        if cells:
            d = lambda u, w: float(9 / len(cells) * ((u - w)[0, cells] ** 2).sum()) ** 0.5  # noqa: B023, E731
            pairs = sum(d(a, b) for a, b in itertools.permutations(members, 2))
            scores.append(np.mean([d(x, truth) for x in members]) - (1 - 0.05 / 3) / (2 * 3 * 2) * pairs)
    assert float(PatchEnergyScore(wet, 4, 0.95)(members, truth)) == pytest.approx(np.mean(scores), rel=1e-5)
    same = truth.repeat(2, 1, 1).requires_grad_()
    assert torch.autograd.grad(PatchEnergyScore(wet, 4, 0.95)(same, truth), same)[0].isfinite().all()


def test_the_score_of_areas_sees_noise_that_is_too_uniform():
    """Both ensembles have the truth's spread in each cell and patch, but one varies together over the whole globe."""
    random = torch.Generator().manual_seed(0)
    wet = torch.ones(1, 768, dtype=torch.bool)
    truth, *right = torch.randn(3, 400, 1, 12, generator=random).repeat_interleave(64, -1)
    uniform = torch.randn(2, 400, 1, 1, generator=random).expand(-1, -1, -1, 768)
    patches, areas = (PatchEnergyScore(wet, 8, 1, weight) for weight in (0, 1))
    gains = [float(score(uniform, truth) - score(torch.stack(right), truth)) for score in (patches, areas)]
    # The CRPS of a unit normal forecast of one with a twelfth of that variance, less that of the right forecast.
    expected = np.sqrt(2 / np.pi * 13 / 12) - (1 + np.sqrt(1 / 12)) / np.sqrt(np.pi)
    assert abs(gains[0]) < 0.1 and gains[1] - gains[0] * 2 == pytest.approx(expected, abs=0.05)


def test_land_is_filled_along_circles_of_latitude():
    grid = named_grid("hpx4")
    wet = (grid.lat > -60) & (abs(grid.lon - 180) < 120)
    values = np.where(wet, grid.lat + np.cos(np.radians(grid.lon) / 2), np.nan)
    filled = zonal_fill(grid, wet[None]).apply(torch.tensor(values, dtype=torch.float32)).numpy()
    for lat in np.unique(grid.lat[wet]):
        ring, sea = grid.lat == lat, (grid.lat == lat) & wet
        np.testing.assert_allclose(
            filled[ring], np.interp(grid.lon[ring], grid.lon[sea], values[sea], period=360), atol=1e-5
        )
    assert np.isfinite(filled).all()


def test_adaptive_clipping():
    weight, gradient = torch.tensor([[3.0, 4], [3, 4], [0, 0]]), torch.tensor([[0.0, 10], [0.1, 0], [1, 0]])
    torch.testing.assert_close(clipped(gradient, weight, 0.05), torch.tensor([[0, 0.25], [0.1, 0], [5e-5, 0]]))
    assert torch.equal(clipped(gradient[0], weight[0], 0.05), gradient[0])


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    history = {"out": stream("sic", "thetao", "ws10", "t2m", every="4d")}
    directory = tmp_path_factory.mktemp("data")
    store = esmdriver.run(
        case({"type": "slab", "grid": "hpx4", "step": "4d"}, "climatology", directory, "3y", 2, history=history)
    ).location("out")
    model = {
        "type": "dlesym",
        "grid": "hpx4",
        "widths": [16, 8],
        "blocks": 1,
        "fields": ["thetao", "sic"],
        "depth": [25, 75],
        "forcing": ["ws10", "t2m"],
    }
    stages = [{"epochs": 3, "rate": 0.003}, {"epochs": 2, "calls": 2, "rate": 0.002}]
    train = {
        "directory": "train",
        "data": store,
        "years": {"train": [2001, 2002], "validate": [2003, 2003]},
        "stages": stages,
    }
    return {
        "model": model,
        "train": train | {"batch": 2, "samples": 40, "validation_samples": 8, "balance_after": 3, "ema": 0.5},
    }


def test_training_learns_continues_exactly_and_gives_usable_weights(training):
    path = esmdriver.train(training)
    curve = json.loads(Path("train/losses.json").read_text())
    assert curve[2]["validate"] < 0.85 * curve[0]["validate"] and curve[2]["train"] < curve[0]["train"]
    assert 2e-4 < curve[-1]["validate"] < 5e-3  # Each term now weighs about 0.001.
    stored = weights.load(str(path), "dlesym")
    assert "slab ocean" in stored.about and stored.model["recipe"]["widths"] == [16, 8]
    again = ["train.directory=again"]
    for _ in range(3):
        with pytest.raises(Stopped):
            esmdriver.train(training, [*again, "compute.walltime=1s"])
    cli("train", save(training), "--set", *again)
    assert Path("again/weights.safetensors").read_bytes() == path.read_bytes()

    ocean = {"type": "dlesym", "weights": str(path)}
    with pytest.raises(InputError, match="no key 'initial'"):
        esmdriver.check(case(ocean, "climatology"))
    ocean["initial"] = {"path": training["train"]["data"], "member": 0}
    out = esmdriver.run(
        case(
            ocean,
            "climatology",
            start="2003-01-03",
            length="16d",
            members=2,
            history={"out": stream("sst", "sic", every="4d")},
        )
    )["out"]
    assert 265 < out.sst.min() < out.sst.max() < 310 and 0 <= out.sic.min() < out.sic.max() <= 1


def test_noise_maps_are_smooth_and_vary_on_the_scale_of_their_grid():
    nsides = [4, 1]
    normal = torch.randn(400, values_needed(nsides), generator=torch.Generator().manual_seed(0))
    maps = noise_maps(normal, nsides, 16, "isolatitude")
    assert maps.shape == (400, 2, 3072)
    # A mean over N independent cells has a variance of 1 / N, and interpolation keeps the mean.
    assert maps.mean(-1).var(0).tolist() == pytest.approx([1 / 12, 1 / 192], rel=0.2)
    between_neighbours = maps[..., 0::4] - maps[..., 1::4]
    assert between_neighbours.std() < 0.6 * maps.std()


def test_noise_maps_alone_give_a_spread_and_must_fit_the_grid(training):
    model = ["model.noise=0", "train.samples=8", "train.stages=[{epochs: 1, rate: 0.01}]"]
    with pytest.raises(InputError, match=r"noise_maps.*\[4, 2, 1\]"):
        esmdriver.train(training, [*model, "model.noise_maps=[8]"])
    path = esmdriver.train(training, [*model, "model.noise_maps=[4, 1]"])
    ocean = {"type": "dlesym", "weights": str(path), "initial": {"path": training["train"]["data"], "member": 0}}
    history = {"out": stream("sst", every="8d")}
    out = esmdriver.run(case(ocean, "climatology", start="2003-01-03", length="8d", members=2, history=history))["out"]
    assert out.sst.std("member").mean() > 0


def test_recomputing_does_not_change_the_gradients(training):
    stages = ["train.samples=4", "train.stages=[{epochs: 1, calls: 3}]"]
    first = weights.load(str(esmdriver.train(training, stages)), "dlesym")
    second = weights.load(
        str(esmdriver.train(training, [*stages, "train.stages.0.recompute=false", "train.directory=b"])), "dlesym"
    )
    torch.testing.assert_close(first.tensors, second.tensors)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.grid=hpx8", "on the grid hpx4"),
        ("model.frame=2d", "every 2d"),
        ("model.fields=[ssh]", "has no ssh"),
        ("train.years.validate=[2010, 2011]", "2010 to 2011"),
        ("train.years.validate=[2002, 2003]", "must not overlap"),
    ],
)
def test_a_training_that_cannot_work_is_refused(training, override, message):
    with pytest.raises(InputError, match=message):
        esmdriver.train(training, [override])
    assert not Path("train").exists()


def test_weights_that_are_not_ours_are_refused_and_run_no_code():
    Path("bomb.pt").write_bytes(pickle.dumps(Bomb()))
    safetensors.torch.save_file({"x": torch.ones(1)}, "plain.safetensors")
    for path, message in [
        ("bomb.pt", "never loaded"),
        ("plain.safetensors", "no description"),
        ("absent", "Cannot read"),
        ("builtin:dlesym", "Did you mean"),
    ]:
        with pytest.raises(InputError, match=message):
            esmdriver.check(case({"type": "dlesym", "weights": path}, "climatology"))
    assert not Path("marker").exists()


def test_changed_weights_are_noticed():
    shutil.copy(registry.locate("builtin:dlesym-demo"), "mine.safetensors")
    namelist = case({"type": "dlesym", "weights": "mine.safetensors", "initial": "climatology"}, "climatology")
    esmdriver.run(namelist)
    tensors, card, _ = weights.read("mine.safetensors")
    weights.write(Path("mine.safetensors"), tensors | {"scale": 2 * tensors["scale"]}, card)
    with pytest.raises(InputError, match="has changed since the run started"):
        esmdriver.run(namelist, ["run.length=16d"])


def test_random_weights_are_marked_everywhere():
    ocean = {"type": "dlesym", "weights": "random", "grid": "hpx4", "widths": [8, 8], "forcing": ["ws10"]}
    out = esmdriver.run(
        case(ocean, "climatology", members=2, history={"out": stream("so", "sst", every="8d", statistics=["std"])})
    )["out"]
    cli("report", "run")
    assert all(
        "UNTRAINED" in text
        for text in (out.comment, Path("run/run.log").read_text(), Path("run/report.html").read_text())
    )
    assert out.sst_std.max() > 0


@pytest.mark.slow
def test_the_demo_emulator_answers_warming_as_the_slab_does():
    def mean(ocean, add):
        history = {"out": {"indices": ["global_sst"], "every": "1y"}}
        edits = [{"fields": "t2m", "add": add}]
        run = esmdriver.run(case(ocean, "climatology", f"{ocean['type']}{add}", "1y", 3, edits=edits, history=history))
        return float(run["out"].global_sst.mean())

    slab, ours = (
        [mean(ocean, add) for add in (0, 2)]
        for ocean in ({"type": "slab"}, {"type": "dlesym", "weights": "builtin:dlesym-demo"})
    )
    assert ours[0] == pytest.approx(slab[0], abs=0.1)
    assert ours[1] - ours[0] == pytest.approx(slab[1] - slab[0], rel=0.3)
