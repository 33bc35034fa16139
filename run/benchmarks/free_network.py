"""The `esmdriver` command with dlesym's work on the device taken out: each step returns the state that it was given.

With METER=FILE, no thread helps another, and the processor seconds of the stepping thread and of all the others are
written there.
"""

import json
import os
import time
from pathlib import Path

import torch

from esmcomponents.ocean.dlesym.model import Dlesym
from esmdriver.cli import main
from esmdriver.runtime import leg
from esmkernels.threads import limit_cores

initialize, start, end = Dlesym.initialize, leg.Leg.start, leg.Leg.end
began = {}


def noisy(self, initial, step):
    """Constant fields would compress to nothing."""
    state = {
        name: x + 0.01 * x.abs().mean().clamp(min=1) * torch.randn_like(x)
        for name, x in initialize(self, initial, step)[0].items()
    }
    return state, {name: frames[:, 1:] for name, frames in state.items()}


def advance(self, state, inputs, step):
    self.emulator.season(step.calendar, step.start)
    noise = {"z": step.noise("z", 32)}
    if self.emulator.grid.cells < 1000:  # Where the values cost nothing, make the calls that move them on a GPU.
        state = step.map(lambda own, *_: {name: x.clone() for name, x in own.items()}, state, inputs, noise)
    return state, state


def started(*given):
    limit_cores(1)
    began.update(process=time.process_time(), thread=time.thread_time())
    start(*given)


def metered(self):
    end(self)
    stepping = time.thread_time() - began["thread"]
    seconds = {"stepping": stepping, "others": time.process_time() - began["process"] - stepping}
    Path(os.environ["METER"]).write_text(json.dumps(seconds))


if __name__ == "__main__":
    Dlesym.initialize, Dlesym.advance = noisy, advance
    leg.Leg.start = started if "METER" in os.environ else start
    leg.Leg.end = metered if "METER" in os.environ else end
    main()
