import numpy as np
import pytest
import torch

import esmdriver
from emulators import TOYS, built, random_ocean, step_for, typical_forcing
from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.oceanflow.emulator import Emulator
from esmcomponents.ocean.oceanflow.loss import crps, relative_error
from esmcomponents.ocean.oceanflow.model import OceanFlow, ShardedMembers
from esmcomponents.ocean.oceanflow.operator import COUPLING, Block
from esmcomponents.ocean.oceanflow.patterns import Perlin, ValueNoise, smoothing
from esmcomponents.ocean.oceanflow.recipe import Recipe
from esmcomponents.ocean.oceanflow.transport import Transport
from esmdriver import InputError
from esmdriver.clock import Calendar
from esmdriver.grids.shapes import named_grid
from esmkernels.layers import capped_gelu
from esmkernels.statistics import reference
from helpers import assert_same, case, cli, save, stream


def test_the_papers_size():
    recipe = Recipe(grid="30deg")  # No parameter depends on the grid.
    fields = [Variable(name, "1", True, None if name == "ssh" else OceanFlow.RANDOM_DEPTH) for name in recipe.fields]
    emulator = Emulator(recipe, fields, [Variable(name, "1", False) for name in recipe.forcing])
    assert (emulator.channels, emulator.mean.shape[:2]) == (93, (24, 47))
    assert sum(parameter.numel() for parameter in emulator.parameters()) == pytest.approx(37.45e6, rel=0.1)


@torch.no_grad()
def test_a_block_follows_the_papers_equations():
    torch.manual_seed(0)
    shapes = {"factors": 3, "context": 2} | {
        key: {"widths": [3, 3], "blocks": [0, 0]} for key in ("reference", "velocity")
    }
    block, h, context = Block(Recipe(**TOYS["oceanflow"] | shapes), 12), torch.randn(2, 4, 8, 12), torch.randn(1, 2)
    for parameter in block.parameters():
        parameter.normal_(0, 0.3)
    a, b, c, d = block.modulation(context).chunk(4, -1)
    u = (1 + a) * torch.layer_norm(h, [12]) + b
    g = block.evolve.reference(block.induce.reference(block.spatial.reference(u))).chunk(3, -1)
    mixing, gate = torch.eye(3) + COUPLING * block.coupling.tanh(), block.gate.reference(u).softmax(-1)
    parts = [gate[..., k : k + 1] * sum(mixing[k, j] * g[j] for j in range(3)) for k in range(3)]
    middle = h + block.integrate.reference(torch.cat(parts, -1))
    (up, down), (rise, fall) = block.channel.weights, block.channel.biases
    expected = middle + capped_gelu(((1 + c) * torch.layer_norm(middle, [12]) + d) @ up.T + rise) @ down.T + fall
    torch.testing.assert_close(block(h, context), expected, rtol=0, atol=1e-4)


def test_value_noise_has_the_same_variance_everywhere_and_spreads_the_global_mean():
    noise = ValueNoise(named_grid("5deg"), 4)
    loadings = noise(torch.eye(noise.size)[..., None], torch.ones(1, 36, 72, 1))[..., 0]  # Of each normal value.
    np.testing.assert_allclose(loadings.square().sum(0), 1, rtol=1e-5)
    assert (loadings * loadings.roll(1, 2)).sum(0).min() > 0.85  # The correlation of neighbours.
    assert 0.1 < loadings.mean((1, 2)).norm() < 0.25


def test_perlin_noise_is_smooth_centred_and_normalised():
    grid, torch_generator = named_grid("2deg"), torch.Generator().manual_seed(0)
    perlin, sea = Perlin(grid, 3), torch.ones(1, 90, 180, 2)
    sea[:, 30:50, 40:90] = 0
    field = perlin(torch.randn(20, perlin.size, 2, generator=torch_generator), sea)
    at_sea = field[:, sea[0, ..., 0] > 0]
    assert at_sea.mean(1).abs().max() < 1e-5 and (at_sea.square().mean(1) - 1).abs().max() < 1e-4
    assert not field[:, 30:50, 40:90].any()
    across, within = ((field[:, :30, a] - field[:, :30, b]).square().mean() for a, b in ((0, -1), (59, 60)))
    assert across < 0.2 and across == pytest.approx(within, rel=0.5)  # There is no seam at longitude 0.
    np.testing.assert_allclose(smoothing(grid).matrix.sum(1), 1)


@pytest.fixture
def ensemble():
    """A transport, and five reference members whose ice is often at a bound."""
    torch.manual_seed(0)
    model = built(random_ocean("oceanflow"))
    emulator = model.emulator
    emulator.tendency_std[:] = 0.3 * emulator.state_std
    emulator.velocity.response.fill_(1)
    season = emulator.season(Calendar(), 0)
    external, members = (
        emulator.external_inputs(typical_forcing(model), season),
        ShardedMembers(step_for(model, 5), model.graphs),
    )
    before = 2 * torch.randn(1, 8, 16, 7) + 0.3 * torch.randn(5, 8, 16, 7)
    before, after = (x.clamp(season["low"], season["high"]) for x in (before, before + 0.1 * torch.randn_like(before)))
    with torch.no_grad():
        yield (
            Transport(emulator, members, season, external),
            season,
            before,
            after,
            torch.randn(5, emulator.noise.size, 7),
        )


def test_the_ensemble_mean_is_the_anchor_and_members_keep_their_bounds(ensemble):
    transport, season, before, after, normal = ensemble
    members, anchor = transport(before, after, normal), transport.anchor(before, after).mean
    torch.testing.assert_close(members.mean(0, keepdim=True), anchor, rtol=0, atol=2e-6)
    assert (members >= season["low"] - 1e-6).all() and (members <= season["high"] + 1e-6).all()
    correction = (anchor - after.mean(0))[..., 1:3]  # Of the temperature, which has no bounds.
    assert 0.01 < correction.abs().max() < 0.5 and correction.sum((1, 2)).abs().max() < 1e-4
    assert (members - anchor - (after - after.mean(0))).abs().max() > 0.1


def switched(transport, **switches):
    emulator = transport._emulator
    emulator.recipe = emulator.recipe.model_copy(update=switches)
    return emulator


def test_without_the_anchor_the_mean_is_the_references_plus_the_residuals(ensemble):
    transport, _, before, after, normal = ensemble
    switched(transport, anchored=False)
    residuals = transport.residuals(transport.noise(normal), before, transport.anchor(before, after))
    shift = (transport(before, after, normal) - after).mean(0)[..., 1:3]  # Of the temperature, which has no bounds.
    torch.testing.assert_close(shift, residuals.mean(0)[..., 1:3], rtol=0, atol=1e-5)
    assert shift.abs().max() > 0.01


@pytest.mark.parametrize("learned", [True, False])
def test_only_a_learned_flow_reads_the_velocity(ensemble, learned):
    transport, _, before, after, normal = ensemble
    emulator = switched(transport, learned_flow=learned)
    first = transport(before, after, normal)
    emulator.velocity.response.fill_(3)
    assert torch.equal(transport(before, after, normal), first) != learned


@torch.no_grad()
@pytest.mark.parametrize(("response", "share"), [("fixed", 1), ("none", 0)])
def test_only_a_fixed_response_passes_the_state_round_the_network(response, share):
    model = built(random_ocean("oceanflow", state_response=response, factorized=False))
    emulator = model.emulator
    assert not [name for name, _ in emulator.reference.named_parameters() if "respon" in name or "coupling" in name]
    for parameter in emulator.reference.restore.parameters():
        parameter.zero_()
    season = emulator.season(Calendar(), 0)
    state = torch.randn(2, 8, 16, 7) * emulator.sea
    prepared = emulator.prepare_reference(emulator.external_inputs(typical_forcing(model), season))
    assert torch.equal(emulator.advance(state, season, prepared)[..., 1:3], share * state[..., 1:3])


def test_permuting_the_members_permutes_the_output_and_members_are_coupled(ensemble):
    transport, _, before, after, normal = ensemble
    order, members = [3, 0, 4, 1, 2], transport(before, after, normal)
    torch.testing.assert_close(transport(before[order], after[order], normal[order]), members[order], rtol=0, atol=1e-5)
    z, embedding, time = torch.randn(5, 8, 16, 7), transport.anchor(before, after).embedding, torch.tensor(0.25)
    others = torch.cat([z[:1], 2 * z[1:]])
    first, second = (transport.velocity(x, before, embedding, time)[0] for x in (z, others))
    assert (first - second).abs().max() > 0.01


def test_the_losses_follow_their_formulas():
    torch.manual_seed(0)
    members, truth = torch.randn(4, 3, 6, 2), torch.randn(1, 3, 6, 2)
    torch.testing.assert_close(crps(members, truth), reference(members, ["crps"], truth[0])["crps"].mean())
    torch.testing.assert_close(relative_error(1.5 * truth, truth), torch.full((2,), 0.5))


def flow_case(directory, variant="flow", members=5, every="1d", **more):
    history = {"out": stream("sic", "thetao", every=every, time="instant")}
    ocean = random_ocean("oceanflow", renew=True) | {"variant": variant}
    return case(ocean, "climatology", directory, "6d", members, history=history, **more)


def test_it_is_exact_across_restarts_and_processes():
    esmdriver.run(flow_case("whole"))
    esmdriver.run(flow_case("parts"), ["run.length=2d"])
    cli("run", save(flow_case("parts", compute={"processes": 2})))
    assert_same("whole", "parts")


def test_the_flow_is_skipped_on_days_that_no_stream_reads(monkeypatch):
    daily, calls, flow = esmdriver.run(flow_case("daily"))["out"], [], Transport.__call__
    monkeypatch.setattr(Transport, "__call__", lambda *given: calls.append(1) or flow(*given))
    esmdriver.run(flow_case("sparse", every="3d"), ["run.length=4d"])
    sparse = esmdriver.run(flow_case("sparse", every="3d"))["out"]
    assert len(calls) == 2
    np.testing.assert_array_equal(sparse.thetao, daily.thetao[2::3])


def test_the_variants():
    def run(variant, members):
        return esmdriver.run(flow_case(f"{variant}{members}", variant, members))["out"].thetao

    same, perlin, flow = (run(variant, 3) for variant in ("deterministic", "perlin", "flow"))
    assert (same - same[:, 0]).max() == 0 and perlin.std("member").max() > 0 and abs(flow - perlin).max() > 0
    np.testing.assert_array_equal(run("perlin", 2), perlin[:, :2])
    assert run("flow", 1).notnull().equals(same[:, :1].notnull())


@pytest.mark.parametrize("kind", ["oceanflow", "phyoceancast"])
@torch.no_grad()
def test_members_may_each_have_their_own_forcing(kind):
    model = built(random_ocean(kind) | ({"variant": "perlin"} if kind == "oceanflow" else {}))
    state, _ = model.initialize({}, step_for(model, 3, 0))
    forcing = typical_forcing(model, 3) | {"t2m": typical_forcing(model)["t2m"]}
    own = model.advance(state, forcing, step_for(model, 3))[1]["uo"]
    shared = model.advance(state, forcing | {"ws10": forcing["ws10"][2:]}, step_for(model, 3))[1]["uo"]
    assert torch.equal(own[2], shared[2]) and not torch.equal(own[1], shared[1])


@pytest.mark.parametrize(
    ("ocean", "message"),
    [
        (random_ocean("oceanflow", grid="hpx4"), "lat-lon grid"),
        (random_ocean("oceanflow", grid="20deg"), "9 rows"),
        (random_ocean("oceanflow", factors=5), "multiple of the 5 factors"),
        (random_ocean("oceanflow") | {"weights": "builtin:oceanflow-demo"}, "shapes random weights"),
        ({"type": "oceanflow", "weights": "builtin:dlesym-demo"}, "holds dlesym"),
    ],
)
def test_what_cannot_work_is_refused(ocean, message):
    with pytest.raises(InputError, match=message):
        esmdriver.check(case(ocean, "climatology"))
