"""The gradient of an emulator's step with respect to its state, with frozen weights, against the step alone."""

from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.common import Options, row, show, timed
from benchmarks.emulators import built, first_step, with_random_weights
from esmkernels import backends
from esmkernels.threads import CORES, limit_cores

# Changes to the papers' recipes. All 20 calls of PhyOceanCast's denoiser would keep over 15 GB for the backward pass.
CHANGES = {"dlesym": {}, "oceanflow": {}, "phyoceancast": {"sampler": {"steps": 4}}}


def passes(model: object) -> tuple[Callable[[], object], Callable[[], tuple[torch.Tensor, ...]]]:
    """One micro-batch's step without gradients, and the same step with a backward pass."""
    state, inputs, step = first_step(model, model.spec.batch)
    step = replace(step, wanted=frozenset())  # OceanFlow then leaves out its flow, which couples the members.

    def advance(given: dict) -> list[torch.Tensor]:
        with model.graphs.bypassed():
            return list(model.advance(given, inputs, step)[0].values())

    def forward() -> object:
        with torch.no_grad():
            return advance(state)

    def forward_and_backward() -> tuple[torch.Tensor, ...]:
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in state.items()}
        results = [tensor for tensor in advance(leaves) if tensor.requires_grad]
        weights = [torch.ones_like(tensor) for tensor in results]
        return torch.autograd.grad(results, list(leaves.values()), weights, materialize_grads=True)

    return forward, forward_and_backward


def _compare(label: str, model: object, with_references: bool) -> None:
    forward, forward_and_backward = passes(model)
    alone = timed(forward, ours=True)
    ours = timed(forward_and_backward, ours=True)
    others = {}
    if with_references:
        with backends.references_only():
            others["references"] = timed(forward_and_backward, ours=True, runs=2).seconds
    note = f"{ours.seconds / alone.seconds:.2f} times the step alone, {show(alone.seconds)}"
    row(label, ours.seconds, others, note)


def of_a_step(options: Options) -> None:
    """a micro-batch's step and its backward pass to the state, with frozen weights, on one core"""
    limit_cores(1)
    for kind, changes in CHANGES.items():
        if not options.tiny:
            _compare(f"{kind}, demo", built(kind, options, weights=f"builtin:{kind}-demo"), with_references=True)
        model = with_random_weights(kind, options, **changes)
        fits = options.tiny or kind == "dlesym"  # The references keep several times as much.
        _compare(f"{kind}, paper size", model, with_references=fits)
    limit_cores(CORES)
