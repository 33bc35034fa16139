"""Models whose answers are known. They are found through an entry point, like any other package's."""

import os
import signal
import time

import numpy as np
import torch

from esmdriver.clock import DAY, Duration
from esmdriver.component import Export, Import, Spec
from esmdriver.fields import FIELDS
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.values import AnySource, ComponentSettings, GridName, Several, Span


class Toy:
    class Settings(ComponentSettings):
        grid: GridName = "hpx1"
        step: Span = Duration(seconds=DAY)
        initial: Several[AnySource] = []
        noise: float = 0
        imports: str = "ws10"
        units: str = "m s-1"
        role: str = "sea"

    def __init__(self, settings, setup):
        self.settings, self.grid, self.origin = settings, named_grid(settings.grid), setup.start
        wet = np.ones(self.grid.cells, bool)
        self.spec = Spec(
            self.grid, wet, settings.step, initial_sources=settings.initial, batch=2, about="A toy.", **self.declare()
        )

    def zeros(self, step, *shape):
        return torch.zeros(len(step.members), *shape, self.grid.cells, device=step.device)


class Bucket(Toy):
    """`level` is the integral of its import, in days, plus red noise. The environment can make it misbehave."""

    def declare(self):
        return {"imports": [Import(self.settings.imports, self.settings.units)], "exports": [Export("level", "1")]}

    def initialize(self, initial, step):
        state = {"level": self.settings.noise * step.noise("start", self.grid.cells), "gust": self.zeros(step)}
        return state, {"level": state["level"][:, None]}

    def advance(self, state, inputs, step):
        gust = 0.5 * state["gust"] + self.settings.noise * step.noise("gust", self.grid.cells)
        level = state["level"] + gust + inputs[self.settings.imports][:, 0] * ((step.end - step.start) / DAY)
        action, _, day = os.environ.get("TOY", "").partition("@")
        if action == "slow":
            time.sleep(float(day))
        elif action == "remember":  # State that the driver does not know of.
            self.calls = getattr(self, "calls", 0) + 1
            level = level + self.calls
        elif day and step.start - self.origin == int(day) * DAY:
            if action == "nan":
                level[[k for k, member in enumerate(step.members) if member == 1], 3] = torch.nan
            elif 0 in step.members:
                os.kill(os.getpid(), getattr(signal, action))
        return {"level": level, "gust": gust}, {"level": level[:, None]}


class Flock(Toy):
    """Member k starts at k, and each step goes half the way to the ensemble's mean."""

    def declare(self):
        return {"imports": [], "exports": [Export("place", "1")], "coupled": True}

    def initialize(self, initial, step):
        place = self.zeros(step) + torch.tensor(step.members, device=step.device)[:, None]
        return {"place": place}, {"place": place[:, None]}

    def advance(self, state, inputs, step):
        mean = step.statistics(state["place"], ["mean"])["mean"]
        place = (state["place"] + mean) / 2 + self.settings.noise * step.noise("wander", self.grid.cells)
        return {"place": place}, {"place": place[:, None]}


class Column(Toy):
    """Level k of `thetao`, in degrees Celsius, warms by k + 1 in each of a step's two frames. Cell 0 is shallow."""

    DEPTH = (5.0, 50.0, 500.0)

    def declare(self):
        wet = np.ones((3, self.grid.cells), bool)
        wet[2, 0] = False
        initial = [Import("thetao", "degC", [(0, 0)], self.DEPTH)]
        return {
            "imports": [],
            "exports": [Export("thetao", "degC", depth=self.DEPTH, wet=wet)],
            "frames": 2,
            "initial": initial,
        }

    def initialize(self, initial, step):
        return {"thetao": initial["thetao"][:, 0]}, initial

    def advance(self, state, inputs, step):
        rate = torch.arange(1.0, 4.0, device=step.device)[:, None]
        frames = torch.stack([state["thetao"] + rate, state["thetao"] + 2 * rate], 1)
        return {"thetao": frames[:, 1]}, {"thetao": frames}


class Echo(Toy):
    """Gives back its imports at each step's end, member by member, so that a test can forecast what it likes."""

    def declare(self):
        self.names = self.settings.imports.split()
        depth = {name: Column.DEPTH if FIELDS[name].layered else None for name in self.names}
        return {
            "imports": [Import(name, FIELDS[name].units, [(1, 1)], depth[name]) for name in self.names],
            "exports": [Export(name, FIELDS[name].units, depth=depth[name]) for name in self.names],
        }

    def initialize(self, initial, step):
        return {}, {name: self.zeros(step, 1, *[3] * FIELDS[name].layered) for name in self.names}

    def advance(self, state, inputs, step):
        return {}, {name: x.expand(len(step.members), *x.shape[1:]) for name, x in inputs.items()}


class Tank(Toy):
    """One of two tanks. The air computes the flow, 0.1 a day of the difference, and the sea takes its mean."""

    def declare(self):
        if self.settings.role == "air":
            return {
                "imports": [Import("sea", "1", [(0, 0)])],
                "exports": [Export("air", "1"), Export("flow", "1", mean=True)],
            }
        return {"imports": [Import("flow", "1")], "exports": [Export("sea", "1")]}

    def initialize(self, initial, step):
        heat = self.zeros(step) + 16 * (self.settings.role == "air")
        return {"heat": heat}, {self.settings.role: heat[:, None], "flow": self.zeros(step, 1)}

    def advance(self, state, inputs, step):
        days = (step.end - step.start) / DAY
        if self.settings.role == "sea":
            heat = state["heat"] + days * inputs["flow"][:, 0]
            return {"heat": heat}, {"sea": heat[:, None]}
        flow = 0.1 * (state["heat"] - inputs["sea"][:, 0]) + self.settings.noise * step.noise("flow", self.grid.cells)
        heat = state["heat"] - days * flow
        return {"heat": heat}, {"air": heat[:, None], "flow": flow[:, None]}
