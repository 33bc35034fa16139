"""Joins tuned kernels to torch's autograd.

A call takes one of three paths. If nothing needs a gradient, it runs the forward kernel and keeps nothing. Otherwise it
runs the forward kernel and records a tuned backward pass, unless only references are wanted: then torch differentiates
the reference. Only that last path has second derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from esmkernels.backends import current_choice, dispatch, using
from esmkernels.names import EVERY_KERNEL

Gradients = Sequence[Tensor | None]

# A backward pass takes the result's gradient, the saved tensors, and whether each input needs a gradient. It returns
# each input's gradient, and may return None for one that is not needed.
Backward = Callable[[Tensor, Sequence[Tensor], Sequence[bool]], Gradients]


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Returns whether autograd must record an operation on these tensors."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def differentiates_references() -> bool:
    """Returns whether gradients are left to torch, which differentiates the references.

    One failed kernel does not count: gradient checkpointing needs a call to save the same tensors when it is repeated.
    """
    return current_choice().is_disabled(EVERY_KERNEL)


def record(
    forward: Callable[[], Tensor], backward: Backward, inputs: Sequence[Tensor | None], saved: Sequence[Tensor]
) -> Tensor:
    """Returns `forward()` in float32, which is a function of `inputs`, and records its backward pass.

    `saved` are those of the inputs that `backward` reads. It must hold none itself, or checkpointing cannot free them.
    """
    return _Recorded.apply(forward, backward, saved, *inputs)


class _Recorded(torch.autograd.Function):
    """The node that `record` adds to autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[[], Tensor], backward: Backward, saved: Sequence[Tensor], *inputs: Tensor | None
    ) -> Tensor:
        ctx.backward_pass = backward
        ctx.choice = current_choice()
        ctx.save_for_backward(*saved)
        result = forward().float()  # Its gradient gets the same type, and would underflow in float16.
        return result.detach()  # A recycled buffer is a view, which autograd would not let a caller change in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        with using(ctx.choice):  # On a GPU this runs on a thread of torch's.
            saved = [tensor.detach() for tensor in ctx.saved_tensors]
            gradients = ctx.backward_pass(grad.detach().float().contiguous(), saved, needed)
        # Autograd adds gradients in place only if they are not views.
        return (
            None,
            None,
            None,
            *(gradient.detach() if is_needed else None for gradient, is_needed in zip(gradients, needed)),
        )


def reference_gradients(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor, parameters: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    """Returns the gradients of a reference's inputs and then of its parameters, by running it under autograd."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    # A self-test may run within gradient checkpointing, whose own hooks must not see what the reference saves.
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        return torch.autograd.grad(reference(*leaves), [*leaves, *parameters], grad)


def differentiable(
    operation: str, function: str, reference: Callable[..., Tensor], inputs: Sequence[Tensor], *options: int
) -> Tensor:
    """Returns the result of an operation whose backward pass is one kernel, for contiguous inputs.

    The operation's module has `function(*inputs, *options)`, as `reference` is called. The module
    `<operation>_backward` has `gradients(*inputs, grad, *options)`, which returns the gradient of each input.
    """
    device = inputs[0].device

    def plain(*tensors: Tensor) -> Tensor:
        return reference(*tensors, *options)

    def forward() -> Tensor:
        detached = [tensor.detach() for tensor in inputs]
        return dispatch(
            operation,
            device,
            tuned=lambda module: getattr(module, function)(*detached, *options),
            reference=lambda: plain(*detached),
        )

    def backward(grad: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
        return dispatch(
            f"{operation}_backward",
            device,
            tuned=lambda module: module.gradients(*saved, grad, *options),
            reference=lambda: reference_gradients(plain, saved, grad),
        )

    if not needs_gradient(*inputs):
        return forward()
    if differentiates_references():
        return plain(*inputs)
    return record(forward, backward, inputs, saved=inputs)
