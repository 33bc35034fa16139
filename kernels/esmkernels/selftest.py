"""Compares tuned kernels with their references, on the machine that is about to use them.

The inputs and weights are made up, and of order one. So a test is as strict for a layer whose real weights are all
zero, or enormous, as for any other. The tests find wrong indices and compiler faults; the test suite bounds rounding.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from types import ModuleType

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from esmkernels import attention, axial, backends, elementwise, factors, layers, noise, sparse, statistics
from esmkernels.precision import torch_precision

# As a share of the largest value. Each is over five times the largest rounding error that the tests have seen.
LAYER_TOLERANCE = {"float32": 1e-3, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
TOLERANCE = 1e-4

Pairs = list[tuple[Tensor, Tensor]]  # A kernel's results, each with the reference's.

_passed: set[Hashable] = set()


class Mismatch(Exception):
    """A kernel's result is not its reference's."""


def require_close(got: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((got.float() - expected.to(got.device)).abs().max())
    size = float(expected.abs().max())
    if not error <= tolerance * size:
        raise Mismatch(f"in its self-test it is off by {error:.3g}, in values up to {size:.3g}")


def try_kernel(operation: str, device: torch.device) -> None:
    """Compiles and tests a kernel now, so that it gives way or fails before anything depends on it."""

    def test(module: ModuleType) -> None:
        require_operation(operation, module, device)

    backends.dispatch(operation, device, test, lambda: None)


@cache
def require_operation(operation: str, module: ModuleType, device: torch.device) -> None:
    """Tests a kernel on small and awkward sizes."""
    with backends.references_only(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        for got, expected in _TESTS[operation](module, device):
            require_close(got, expected, TOLERANCE)


def require_layer(layer: layers.Layer, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> None:
    """Tests the GPU kernel that a layer needs for inputs like these. Triton compiles one for each shape and type."""
    given = [*parts, *([] if skip is None else [skip])]
    signature = (
        module,
        layer.signature(),
        len(parts),
        *((tensor.shape[1:], tensor.dtype, tensor.device) for tensor in given),
    )
    if signature in _passed:
        return
    random = torch.Generator(parts[0].device).manual_seed(0)

    def made_up(like: Tensor) -> Tensor:
        return torch.randn(min(2, len(like)), *like.shape[1:], generator=random, device=like.device).to(like.dtype)

    twin = _with_random_weights(copy.deepcopy(layer), random)
    got, expected = _both(twin, module, [made_up(part) for part in parts], None if skip is None else made_up(skip))
    require_close(got, expected, LAYER_TOLERANCE[layer.precision])
    _passed.add(signature)


def _with_random_weights(layer: layers.Layer, random: torch.Generator) -> layers.Layer:
    for parameter in layer.parameters():
        terms = parameter.numel() // parameter.shape[-1 if isinstance(layer, axial.Axial) else 0]  # Of each output.
        parameter.copy_(torch.randn(parameter.shape, generator=random, device=random.device) / terms**0.5)
    return layer


def _both(
    layer: layers.Layer, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A layer's result from its kernel, and from its reference in float32. The layer is left in float32."""
    got = layer.tuned(module, parts, skip)
    layer.precision = "float32"
    with backends.references_only(), torch_precision("float32", got.device):
        return got, layer.reference(*parts, skip=skip)


def _values(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _on(device: torch.device, *tensors: Tensor) -> list[Tensor]:
    return [tensor.to(device) for tensor in tensors]


def _sparse(module: ModuleType, device: torch.device) -> Pairs:
    matrix = sparse.Sparse(scipy.sparse.csr_array(np.triu(np.tril(_values(77, 301).numpy(), 9))))
    cases = [(module.mix, _values(7, 301, 12)), (module.apply, _values(7, 301))]
    return [(kernel(x.to(device), matrix), sparse.reference(x, matrix)) for kernel, x in cases]


def _statistics(module: ModuleType, device: torch.device) -> Pairs:
    members, truth = _values(7, 601), _values(601)
    names = [*statistics.MOMENTS, *statistics.SCORES, "q25"]
    out = torch.empty(len(names), len(truth), device=device)
    module.reduce(*_on(device, members, truth), list(range(len(names))), [1.5], out)
    return list(zip(out, statistics.reference(members, names, truth).values()))


def _norm(module: ModuleType, device: torch.device) -> Pairs:
    given = _values(7, 301, 12), _values(7, 12), _values(7, 12).flip(0)
    return [(module.noise_norm(*_on(device, *given)), layers.noise_norm_reference(*given))]


def _linear(module: ModuleType, device: torch.device) -> Pairs:
    given = _values(3, 70), _values(19, 70), _values(19)
    return [(module.linear(*_on(device, *given)), torch.nn.functional.linear(*given))]


def _factors(module: ModuleType, device: torch.device) -> Pairs:
    given = _values(7, 301, 12), _values(7, 301, 3).softmax(-1), _values(3, 3)
    return [(module.gated_mix(*_on(device, *given)), factors.reference(*given))]


def _attention(module: ModuleType, device: torch.device) -> Pairs:
    given = _values(2, 5, 7, 12), _values(7, 12), _values(1)
    return [(module.attend_columns(*_on(device, *given), 2), attention.reference(*given, 2))]


def _noise(module: ModuleType, device: torch.device) -> Pairs:
    draw = noise.Draw(("self-test",), (0, 3), -5, 2500)
    return [(module.normal(draw, device), noise.reference(draw))]


def _streams(module: ModuleType, device: torch.device) -> Pairs:
    u, v = _values(301), _values(302)[1:]
    speed, total = torch.empty(301), u.double()
    module.speed(u.numpy(), v.numpy(), speed.numpy())
    module.add_scaled(total.numpy(), v.numpy(), 0.5)
    return [(speed, elementwise.speed(u, v)), (total, u + 0.5 * v)]


def _layer(make: Callable[[], layers.Layer], *shape: int) -> Callable[[ModuleType, torch.device], Pairs]:
    def test(module: ModuleType, device: torch.device) -> Pairs:
        with torch.random.fork_rng([]):  # Making a layer draws its first weights.
            layer = _with_random_weights(make(), torch.Generator().manual_seed(0))
        return [_both(layer.to(device), module, _on(device, _values(*shape)), None)]

    return test


_TESTS: dict[str, Callable[[ModuleType, torch.device], Pairs]] = {
    "sparse": _sparse,
    "statistics": _statistics,
    "norm": _norm,
    "linear": _linear,
    "factors": _factors,
    "attention": _attention,
    "noise": _noise,
    "streams": _streams,
    "conv": _layer(lambda: layers.Conv3x3(5, 19), 2, 48, 5),
    "pointwise": _layer(lambda: layers.Pointwise(5, 21, 19), 2, 48, 5),
    "axial": _layer(lambda: axial.Axial(19, activated=True), 2, 5, 9, 19),
}
