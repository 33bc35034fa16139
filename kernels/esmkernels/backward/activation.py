"""The capped GELU as an operation of its own, since its backward pass needs the values that enter it."""

from collections.abc import Sequence

from torch import Tensor

from esmkernels.autograd import Gradients, record, reference_gradients
from esmkernels.backends import dispatch
from esmkernels.layers import capped_gelu


def recorded(x: Tensor, skip: Tensor | None) -> Tensor:
    """Returns `activate(x, skip)`, with a backward pass."""

    def backward(grad: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
        return input_gradient(saved[0], grad) if needed[0] else None, grad

    x = x.contiguous()
    return record(lambda: activate(x, skip), backward, inputs=[x, skip], saved=[x])


def activate(x: Tensor, skip: Tensor | None = None) -> Tensor:
    """Returns `skip + capped_gelu(x)`, for contiguous float32 tensors of one shape."""
    return dispatch(
        "activation",
        x.device,
        tuned=lambda module: module.activated(x, skip),
        reference=lambda: reference(x, skip),
    )


def input_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Returns `grad` times the activation's slope at `x`."""
    return dispatch(
        "activation",
        x.device,
        tuned=lambda module: module.input_gradient(x, grad),
        reference=lambda: reference_gradients(reference, [x], grad)[0],
    )


def reference(x: Tensor, skip: Tensor | None = None) -> Tensor:
    """Returns `activate` with plain torch."""
    y = capped_gelu(x)
    return y if skip is None else y + skip
