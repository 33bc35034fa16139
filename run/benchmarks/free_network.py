"""The `esmdriver` command with dlesym's work on the device taken out: each step returns the state that it was given."""

import torch

from esmcomponents.ocean.dlesym.model import Dlesym
from esmdriver.cli import main

initialize = Dlesym.initialize


def noisy(self, initial, step):
    """Constant fields would compress to nothing."""
    state = {
        name: x + 0.01 * x.abs().mean().clamp(min=1) * torch.randn_like(x)
        for name, x in initialize(self, initial, step)[0].items()
    }
    return state, {name: frames[:, 1:] for name, frames in state.items()}


def advance(self, state, inputs, step):
    self.emulator.season(step.calendar, step.start)
    step.noise("z", 32)
    return state, state


if __name__ == "__main__":
    Dlesym.initialize, Dlesym.advance = noisy, advance
    main()
