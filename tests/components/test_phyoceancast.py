import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path

import esmdriver
from emulators import TOYS, built, random_ocean, step_for, typical_forcing
from esmcomponents.ocean.phyoceancast import diffusion, wavelets
from esmcomponents.ocean.phyoceancast.graph import MeshAttention
from esmcomponents.ocean.phyoceancast.learner import normal_crps
from esmcomponents.ocean.phyoceancast.mesh import mesh_of
from esmcomponents.ocean.phyoceancast.physics import AdvectionDiffusion
from esmcomponents.ocean.phyoceancast.recipe import Sampler
from esmdriver.grids.shapes import named_grid
from esmkernels.statistics import reference
from helpers import assert_same, case, cli, save, stream


def test_the_mesh_and_its_maps():
    mesh, grid = mesh_of(3), named_grid("2deg")
    assert (len(mesh.nodes), len(mesh.edges), len(mesh.faces)) == (642, 1920, 1280)
    assert np.bincount(np.bincount(mesh.edges.ravel()))[5:].tolist() == [12, 630]
    up, down = mesh.from_grid(grid), mesh.to_grid(grid)
    assert down.min() > -1e-9 and np.allclose(up.sum(1), 1) and np.allclose(down.sum(1), 1)
    np.testing.assert_allclose(up @ grid.xyz, mesh.nodes, atol=0.01)
    directions = down @ mesh.nodes  # Each cell's centre, projected onto its triangle.
    np.testing.assert_allclose(directions / np.linalg.norm(directions, axis=1, keepdims=True), grid.xyz, atol=1e-9)


@pytest.mark.parametrize("gradients", [True, False])
def test_attention_reaches_just_k_hops(gradients):
    torch.manual_seed(0)
    mesh, (q, k, v) = mesh_of(2), torch.randn(3, 2, 162, 6)
    hops = shortest_path(csr_array((np.ones(480), tuple(mesh.edges.T)), shape=(162, 162)), directed=False)
    expected = [
        (q[..., head] @ k[..., head].mT / 3**0.5).masked_fill(torch.tensor(hops > 2), -torch.inf).softmax(-1)
        @ v[..., head]
        for head in (slice(3), slice(3, 6))
    ]
    with torch.set_grad_enabled(gradients):
        torch.testing.assert_close(MeshAttention(2, 2)(q, torch.cat([k, v], -1), 2), torch.cat(expected, -1))


def test_the_wavelet_is_daubechies_and_inverts():
    published = [0.230378, 0.714847, 0.630881, -0.027984, -0.187035, 0.030841, 0.032883, -0.010597]
    np.testing.assert_allclose(wavelets.daubechies(4), published, atol=1e-6)
    details = (wavelets.analysis(32) @ np.linspace(-1, 1, 32) ** 3)[3:26:2]
    assert abs(details).max() < 1e-12  # Away from the seam, it has four vanishing moments.
    np.testing.assert_allclose(abs(wavelets.analysis(2).toarray()), 0.5**0.5)  # As `in_time` takes it.
    x, wavelet = torch.randn(2, 4, 12, 3), wavelets.Wavelet(4, 12)
    torch.testing.assert_close(wavelet.merge(wavelet.split(x)), x)
    torch.testing.assert_close(wavelet.split(torch.ones(1, 4, 12, 1))[0, 1, 2], torch.tensor([2.0, 0, 0, 0]))


@torch.no_grad()
def test_advection_and_diffusion_start_as_finite_differences():
    layer, turn = AdvectionDiffusion(1), torch.arange(64) * 2 * torch.pi / 64
    wave, step = turn.sin().expand(1, 5, 64)[..., None].contiguous(), turn[1]
    layer.region.weights[0].zero_()
    for bias, change in (([50, 0, 50, 0, 0], -step * turn.cos()), ([0, 0, 0, 50, 0], -(step**2) / 4 * turn.sin())):
        layer.region.biases[0].copy_(torch.tensor(bias))
        torch.testing.assert_close((layer(wave) - wave)[0, 2, :, 0], change, rtol=0.01, atol=1e-6)


def test_the_sampler_is_of_second_order_on_a_gaussian():
    def error(steps):
        sigmas = diffusion.levels(Sampler(steps=steps))
        drawn = diffusion.solve(lambda x, k: x * 4 / (4 + sigmas[k] ** 2), torch.ones(1).double(), sigmas)
        exact = np.hypot(1, sigmas[0]) / np.hypot(2, sigmas[0]) * 4 / np.hypot(2, sigmas[-1])
        return abs(float(drawn) / exact - 1)

    assert error(20) < 0.04 and error(80) / error(160) == pytest.approx(4, rel=0.1)


def test_the_guesss_score_is_the_crps_of_a_normal():
    members = 1.5 * torch.special.ndtri((torch.arange(400) + 0.5) / 400)[:, None].expand(400, 3)
    errors = torch.tensor([-2.0, 0, 0.7])
    expected = reference(members, ["crps"], errors)["crps"]
    torch.testing.assert_close(normal_crps(errors, torch.tensor(1.5)), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("off", [[], ["graph"], ["physics"], ["graph", "physics"]])
def test_each_module_can_be_turned_off_and_the_kernels_match_plain_torch(off):
    model = built(random_ocean("phyoceancast", **{key: TOYS["phyoceancast"][key] | {"enabled": False} for key in off}))
    emulator = model.emulator
    assert {"graph", "physics"} - {name.split(".")[0] for name in emulator.state_dict()} == set(off)
    emulator.tendency_std[:] = emulator.state_std
    torch.manual_seed(0)
    state = {name: x + torch.rand_like(x) / 4 for name, x in model.initialize({}, step_for(model, 2, 0))[0].items()}
    plain = model.advance(state, typical_forcing(model), step_for(model, 2))[1]
    with torch.no_grad():
        ahead, tuned = model.advance(state, typical_forcing(model), step_for(model, 2))
    torch.testing.assert_close(tuned, plain, rtol=0, atol=2e-3)
    assert torch.equal(ahead["uo"][:, 0], state["uo"][:, 1]) and (tuned["uo"][0] - tuned["uo"][1]).abs().max() > 1


def test_it_is_exact_across_restarts_processes_and_ensemble_sizes():
    def namelist(directory, members=7, **more):
        history = {"out": stream("sic", "uo")}
        return case(random_ocean("phyoceancast"), "climatology", directory, "4d", members, history=history, **more)

    whole = esmdriver.run(namelist("whole"))["out"]
    np.testing.assert_array_equal(esmdriver.run(namelist("few", 2))["out"].uo, whole.uo[:, :2])
    esmdriver.run(namelist("parts"), ["run.length=1d"])
    cli("run", save(namelist("parts", compute={"processes": 2})))
    assert_same("whole", "parts")


def test_a_run_can_start_from_anothers_restart():
    ocean, history = random_ocean("phyoceancast"), {"out": stream("thetao")}
    first = esmdriver.run(case(ocean, "climatology", "first", "3d", history=history))["out"].thetao
    ocean["initial"] = {"path": str(max(esmdriver.open_run("first").directory.glob("restart/*")))}
    second = esmdriver.run(case(ocean, "climatology", "second", "1d", start="2001-01-04", history=history))[
        "out"
    ].thetao
    assert abs(second[0] - first[-1]).mean() < 0.8 * abs(second[0] - 290).mean()
