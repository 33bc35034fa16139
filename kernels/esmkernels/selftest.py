"""Compares tuned kernels with their references, on the machine that is about to use them.

The inputs and weights are random, and of order one. So a test is as strict for a layer whose real weights are all
zero, or enormous, as for any other. The tests find wrong indices and compiler faults; the test suite bounds rounding.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from esmkernels import attention, axial, backends, elementwise, factors, gru, layers, noise, normed, sparse, statistics
from esmkernels.autograd import reference_gradients
from esmkernels.backward import activation, weights
from esmkernels.precision import torch_precision

# As a share of the largest value. Each is over five times the largest rounding error that the tests have seen.
LAYER_TOLERANCE = {"float32": 1e-3, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
TOLERANCE = 1e-4

_passed: set[Hashable] = set()  # The layers and inputs that `_require_once` has tested.


class Mismatch(Exception):
    """A kernel's result differs from its reference's."""


class _Comparison(NamedTuple):
    """A kernel's result, and its reference's."""

    got: Tensor
    expected: Tensor


_Test = Callable[[ModuleType, torch.device], list[_Comparison]]
_LayerTest = Callable[[layers.Layer, Sequence[Tensor]], list[_Comparison]]


def require_close(got: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raises `Mismatch` unless the error is within that share of the largest expected value. A NaN is a mismatch."""
    error = float((got.float() - expected.to(got.device)).abs().max())
    size = float(expected.abs().max())
    if not error <= tolerance * size:
        raise Mismatch(f"in its self-test it is off by {error:.3g}, in values up to {size:.3g}")


def try_kernel(operation: str, device: torch.device) -> None:
    """Compiles and tests a kernel now, so that it is replaced or fails before anything depends on it."""

    def test(module: ModuleType) -> None:
        require_operation(operation, module, device)

    backends.dispatch(operation, device, tuned=test, reference=lambda: None)


@cache
def require_operation(operation: str, module: ModuleType, device: torch.device) -> None:
    """Tests a kernel on small and awkward sizes."""
    with backends.references_only(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        for got, expected in _TESTS[operation](module, device):
            require_close(got, expected, TOLERANCE)


def require_layer(layer: layers.Layer, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> None:
    """Tests the GPU kernel that a layer needs for inputs like these. Triton compiles one for each shape and type."""

    def compare(test_layer: layers.Layer, inputs: Sequence[Tensor]) -> list[_Comparison]:
        return [_compare_layer(test_layer, module, inputs[: len(parts)], None if skip is None else inputs[-1])]

    _require_once((module, len(parts)), compare, layer, parts if skip is None else [*parts, skip])


def require_weight_gradient(layer: layers.Layer, module: ModuleType, parts: Sequence[Tensor], grad: Tensor) -> None:
    """Tests the GPU kernel for the gradient of a linear layer's weight, for inputs like these."""

    def compare(test_layer: layers.Layer, inputs: Sequence[Tensor]) -> list[_Comparison]:
        *test_parts, test_grad = inputs
        got = module.weight_gradient(test_layer, test_parts, test_grad)
        with _in_plain_float32(test_layer, grad.device):
            return [_Comparison(got, weights.reference(test_layer, test_parts, test_grad)[len(parts)])]

    _require_once(module, compare, layer, [*parts, grad])


def require_pair_gradients(layer: layers.Layer, module: ModuleType, x: Tensor, grad: Tensor, learns: bool) -> None:
    """Tests the GPU kernels for the backward pass of a pair of 1x1 convolutions, for inputs like these."""

    def compare(test_layer: layers.Layer, inputs: Sequence[Tensor]) -> list[_Comparison]:
        test_x, test_grad = inputs
        got = module.gradients(test_layer, test_x, test_grad, learns)
        with _in_plain_float32(test_layer, grad.device):
            expected = weights.reference(test_layer, [test_x], test_grad)
        return [_Comparison(ours, theirs) for ours, theirs in zip(got, expected) if ours is not None]

    _require_once((module, learns), compare, layer, [x, grad])


def _require_once(kernel: Hashable, compare: _LayerTest, layer: layers.Layer, inputs: Sequence[Tensor]) -> None:
    """Runs a test on a random layer and random inputs like these, unless this kernel has passed on such before."""
    layouts = tuple((tensor.shape[1:], tensor.dtype, tensor.device) for tensor in inputs)
    signature = (kernel, layer.signature(), layouts)
    if signature in _passed:
        return
    generator = torch.Generator(inputs[0].device).manual_seed(0)

    def random_like(tensor: Tensor) -> Tensor:
        batch = min(2, len(tensor))
        return torch.randn(batch, *tensor.shape[1:], generator=generator, device=tensor.device).to(tensor.dtype)

    test_layer = copy.deepcopy(layer)
    _randomise_weights(test_layer, generator)
    for got, expected in compare(test_layer, [random_like(tensor) for tensor in inputs]):
        require_close(got, expected, LAYER_TOLERANCE[layer.precision])
    _passed.add(signature)


@torch.no_grad()
def _randomise_weights(layer: layers.Layer, generator: torch.Generator) -> None:
    """Gives a layer weights that keep its results of order one."""
    output_axis = -1 if isinstance(layer, axial.Axial) else 0
    for parameter in layer.parameters():
        fan_in = parameter.numel() // parameter.shape[output_axis]
        parameter.copy_(torch.randn(parameter.shape, generator=generator, device=generator.device) / fan_in**0.5)


def _compare_layer(
    layer: layers.Layer, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None
) -> _Comparison:
    """Runs a layer's kernel, and its reference in float32. The layer is left in float32."""
    got = layer.tuned(module, parts, skip)
    with _in_plain_float32(layer, got.device):
        return _Comparison(got, layer.reference(*parts, skip=skip))


@contextmanager
def _in_plain_float32(layer: layers.Layer, device: torch.device) -> Iterator[None]:
    """Makes a layer's reference exact to float32 in this context. The layer is left in float32."""
    layer.precision = "float32"
    with backends.references_only(), torch_precision("float32", device), torch.autocast(device.type, enabled=False):
        yield


def _random(*shape: int) -> Tensor:
    """Returns normal values that depend only on the shape."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _on(device: torch.device, *tensors: Tensor) -> list[Tensor]:
    return [tensor.to(device) for tensor in tensors]


def _test_sparse(module: ModuleType, device: torch.device) -> list[_Comparison]:
    banded = np.triu(np.tril(_random(77, 301).numpy(), 9))
    matrix = sparse.Sparse(scipy.sparse.csr_array(banded))
    cases = [(module.apply_channels_last, _random(7, 301, 12)), (module.apply, _random(7, 301))]
    return [_Comparison(kernel(x.to(device), matrix), sparse.reference(x, matrix)) for kernel, x in cases]


def _test_statistics(module: ModuleType, device: torch.device) -> list[_Comparison]:
    members = _random(7, 601)
    truth = _random(601)
    names = [*statistics.MOMENTS, *statistics.SCORES, "q25"]
    rows = list(range(len(names)))
    positions = [0.25 * (len(members) - 1)]
    out = torch.empty(len(names), len(truth), device=device)
    module.reduce(members.to(device), truth.to(device), rows, positions, out)
    expected = statistics.reference(members, names, truth)
    return [_Comparison(got, expected[name]) for got, name in zip(out, names)]


def _test_norm(module: ModuleType, device: torch.device) -> list[_Comparison]:
    x = _random(7, 301, 12)
    gain = _random(7, 12)
    shift = gain.flip(0)
    got = module.noise_norm(*_on(device, x, gain, shift))
    return [_Comparison(got, layers.noise_norm_reference(x, gain, shift))]


def _test_linear(module: ModuleType, device: torch.device) -> list[_Comparison]:
    x = _random(3, 70)
    weight = _random(19, 70)
    bias = _random(19)
    got = module.linear(*_on(device, x, weight, bias))
    return [_Comparison(got, torch.nn.functional.linear(x, weight, bias))]


def _test_factors(module: ModuleType, device: torch.device) -> list[_Comparison]:
    x = _random(7, 301, 12)
    gate = _random(7, 301, 3).softmax(-1)
    mixing = _random(3, 3)
    got = module.gated_mix(*_on(device, x, gate, mixing))
    return [_Comparison(got, factors.reference(x, gate, mixing))]


def _test_attention(module: ModuleType, device: torch.device) -> list[_Comparison]:
    x = _random(2, 5, 7, 12)
    positions = _random(7, 12)
    strength = _random(1)
    heads = 2
    got = module.attend_columns(*_on(device, x, positions, strength), heads)
    return [_Comparison(got, attention.reference(x, positions, strength, heads))]


def _test_noise(module: ModuleType, device: torch.device) -> list[_Comparison]:
    draw = noise.Draw(key=("self-test",), members=(0, 3), time=-5, count=2500)
    return [_Comparison(module.normal(draw, device), noise.reference(draw))]


def _test_streams(module: ModuleType, device: torch.device) -> list[_Comparison]:
    u = _random(301)
    v = _random(302)[1:]
    speed = torch.empty(301)
    module.speed(u.numpy(), v.numpy(), speed.numpy())
    total = u.double()
    module.add_scaled(total.numpy(), v.numpy(), 0.5)
    return [_Comparison(speed, elementwise.speed(u, v)), _Comparison(total, u + 0.5 * v)]


def _test_activation(module: ModuleType, device: torch.device) -> list[_Comparison]:
    x, other = 4 * _random(2, 7, 301)
    (x_grad,) = reference_gradients(activation.reference, [x], other)
    return [
        _Comparison(module.activated(x.to(device), None), activation.reference(x)),
        _Comparison(module.activated(*_on(device, x, other)), activation.reference(x, other)),
        _Comparison(module.input_gradient(*_on(device, x, other)), x_grad),
    ]


def _backward_test(reference: Callable[..., Tensor], shapes: Sequence[tuple[int, ...]], *options: int) -> _Test:
    """Returns a test for `gradients` of an operation whose result has the shape of its first input."""

    def test(module: ModuleType, device: torch.device) -> list[_Comparison]:
        *inputs, grad = (_random(*shape).roll(k) for k, shape in enumerate([*shapes, shapes[0]]))
        got = module.gradients(*_on(device, *inputs, grad), *options)
        expected = reference_gradients(lambda *leaves: reference(*leaves, *options), inputs, grad)
        return [_Comparison(ours, theirs) for ours, theirs in zip(got, expected, strict=True)]

    return test


def _layer_test(make_layer: Callable[[], layers.Layer], *part_shapes: tuple[int, ...]) -> _Test:
    def test(module: ModuleType, device: torch.device) -> list[_Comparison]:
        with torch.random.fork_rng([]):  # Making a layer draws its first weights.
            layer = make_layer()
        _randomise_weights(layer, torch.Generator().manual_seed(0))
        parts = [_random(*shape).roll(k).to(device) for k, shape in enumerate(part_shapes)]
        return [_compare_layer(layer.to(device), module, parts, skip=None)]

    return test


_TESTS: dict[str, _Test] = {
    "sparse": _test_sparse,
    "statistics": _test_statistics,
    "norm": _test_norm,
    "linear": _test_linear,
    "factors": _test_factors,
    "attention": _test_attention,
    "noise": _test_noise,
    "streams": _test_streams,
    "activation": _test_activation,
    "norm_backward": _backward_test(layers.noise_norm_reference, [(3, 301, 12), (3, 12), (3, 12)]),
    "factors_backward": _backward_test(factors.reference, [(3, 301, 12), (3, 301, 3), (3, 3)]),
    "attention_backward": _backward_test(attention.reference, [(2, 5, 7, 12), (7, 12), (1,)], 2),
    "conv": _layer_test(lambda: layers.Conv3x3(5, 19), (2, 48, 5)),
    "pointwise": _layer_test(lambda: layers.Pointwise(5, 21, 19), (2, 48, 5)),
    "normed": _layer_test(lambda: normed.NormedPair(19, 37), (2, 50, 19), (2, 1, 150)),
    "gru": _layer_test(lambda: gru.GRU(19), (2, 50, 19), (2, 50, 19)),
    "axial": _layer_test(lambda: axial.Axial(19, activated=True), (2, 5, 9, 19)),
}
