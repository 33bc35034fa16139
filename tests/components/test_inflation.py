"""`inflation` changes the spread that a step adds, and not its mean."""

import numpy as np
import pytest
import torch

import esmdriver
from emulators import built, random_ocean, step_for, typical_forcing
from esmcomponents.ocean.emulation.inflation import inflated
from helpers import case, stream


def one_step(ocean, members, prepare):
    model = built(ocean)
    with torch.no_grad():
        prepare(model.emulator)
        state, _ = model.initialize({}, step_for(model, members, 0))
        frames = model.advance(state, typical_forcing(model), step_for(model, members))[1]
    return frames["uo"][:, 0, 0, model.spec.wet].double()


@pytest.mark.parametrize("inflation", [0.5, 2])
def test_a_drift_inside_the_diffusion_is_not_inflated(inflation):
    def drifting(emulator):
        """The exact denoiser of changes that are normal, with a mean of 3 and a spread of 1."""
        emulator.denoise = lambda noisy, sigma, *_: 3 + (noisy - 3) / (1 + sigma**2)

    ocean = random_ocean("phyoceancast", graph={"enabled": False}, physics={"enabled": False})
    plain, changed = (one_step(ocean | {"inflation": x}, 20, drifting) for x in (1, inflation))
    assert plain.mean() > 2 * plain.std()
    assert float(changed.mean() / plain.mean()) == pytest.approx(1, abs=0.05)
    assert float(changed.std() / plain.std()) == pytest.approx(inflation, rel=0.07)


def test_a_skewed_draw_keeps_its_mean_and_its_bounds():
    draws = list(torch.randn(2, 200_000, generator=torch.Generator().manual_seed(0)).clamp(min=0))
    free = inflated(draws, 2, torch.tensor(-torch.inf), torch.tensor(torch.inf))
    bounded = inflated(draws, 2, torch.tensor(0.0), torch.tensor(torch.inf))
    mean, variance = (2 * np.pi) ** -0.5, 0.5 - 1 / (2 * np.pi)
    np.testing.assert_allclose([free.mean(), bounded.mean(), free.var()], [mean, mean, 4 * variance], rtol=0.02)
    assert bounded.min() == 0 and bounded.var() > 1.1 * variance


def test_oceanflows_anchor_is_not_inflated():
    def correcting(emulator):
        emulator.log_amplitude.fill_(-3)  # The reference members are then all the same.

    ocean = random_ocean("oceanflow")
    reference = one_step(ocean | {"variant": "deterministic"}, 1, correcting)[0]
    plain, wide = (one_step(ocean | {"inflation": x}, 4, correcting) for x in (1, 2))
    correction = (plain.mean(0) - reference).abs().mean()
    assert (wide.mean(0) - plain.mean(0)).abs().mean() < 0.01 * correction
    assert float(wide.std(0).mean() / plain.std(0).mean()) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    "ocean",
    [
        random_ocean("phyoceancast"),
        {"type": "dlesym", "weights": "random", "grid": "hpx4", "widths": [4, 4], "blocks": 1}
        | {"fields": ["sic", "uo"], "forcing": ["ws10"]},
    ],
    ids=["phyoceancast", "dlesym"],
)
def test_inflated_members_are_independent_and_exact_across_restarts(ocean):
    step = 8 if ocean["type"] == "dlesym" else 1

    def run(directory, members, steps):
        history = {"out": stream("uo", every=f"{step}d")}
        namelist = case(ocean | {"inflation": 2}, "climatology", directory, f"{step * steps}d", members)
        return esmdriver.run(namelist | {"history": history})["out"].uo

    np.testing.assert_array_equal(run("parts", 2, 1), run("whole", 3, 2)[:1, :2])
    np.testing.assert_array_equal(run("parts", 2, 2), esmdriver.open_run("whole")["out"].uo[:, :2])
