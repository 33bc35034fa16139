"""The emulators at toy size, and data to train them on."""

import numpy as np
import torch

import esmdriver
from esmdriver import registry
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Setup
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.step import Step
from helpers import case, stream

COMMON = {"grid": "22.5deg", "fields": ["sic", "thetao", "uo", "vo"], "depth": [25, 75], "forcing": ["ws10", "t2m"]}
TOYS = {
    "oceanflow": COMMON
    | {"reference": {"widths": [8, 12], "blocks": [1, 1]}, "velocity": {"widths": [8, 8], "blocks": [1, 0]}}
    | {"factors": 2, "kernel": 3, "context": 4, "response": 8, "lattice": 2, "members": 3, "references": 4}
    | {"seasons": 4, "forcing_time": "mean"},
    "phyoceancast": COMMON
    | {"graph": {"encoder": 3, "mesh": 2, "hops": 2, "width": 8, "heads": 2, "layers": 1}, "sampler": {"steps": 4}}
    | {"physics": {"width": 4, "scales": 1, "depth_width": 4, "memory": 1}, "features": 8, "widths": [8, 8]}
    | {"blocks": 1, "kernel": 3},
}


def random_ocean(kind, **changes):
    return {"type": kind, "weights": "random", "model": TOYS[kind] | changes}


def built(ocean):
    component = registry.component_class(ocean["type"])
    return component(component.Settings(**ocean), Setup(Calendar(), 0, DAY))


def step_for(model, members, end=DAY):
    wanted = frozenset(export.name for export in model.spec.exports)
    return Step(Calendar(), 0, end, wanted, Ensemble(members, 2, Communicator()), 2, torch.device("cpu"), (0,))


def typical_forcing(model, members=1):
    random, usual = np.random.default_rng(0), {"ws10": 7, "t2m": 285}
    return {
        need.name: torch.tensor(usual[need.name] + random.normal(size=(members, len(need.when), 128))).float()
        for need in model.spec.imports
    }


def slab_data(directory, grid=COMMON["grid"], **compute):
    history = {"out": stream("sic", "thetao", "ws10", "t2m", every="8d")}
    ocean = {"type": "slab", "grid": grid, "step": "8d"}
    return esmdriver.run(case(ocean, "climatology", directory, "4y", 2, history=history, compute=compute)).location(
        "out"
    )


def training(kind, data, stages, **model):
    years = {"train": [2001, 2003], "validate": [2004, 2004]}
    train = {"directory": "train", "data": data, "years": years, "stages": stages, "batch": 4, "micro_batch": 2}
    recipe = {"type": kind} | TOYS[kind] | {"fields": ["thetao", "sic"], "frame": "8d"} | model
    return {"model": recipe, "train": train | {"samples": 24, "validation_samples": 8, "ema": 0.5}}
