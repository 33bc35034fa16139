"""Each backward pass against torch's own for the reference, and against finite differences."""

import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from esmkernels import attention, axial, backends, factors, layers, selftest, threads
from esmkernels.precision import torch_precision
from kernels import test_kernels

triton_device = test_kernels.triton_device  # A fixture.

TOLERANCE = 2e-5  # Of the largest value. Winograd's transforms round to about a fifth of this.


def conv(nside, parts, outputs, dilation=1, scheme="isolatitude", activated=True, skip=False):
    layer = layers.Conv3x3(sum(parts), outputs, dilation, scheme, activated)
    return layer, [(2, 12 * nside**2, channels) for channels in parts], (2, 12 * nside**2, outputs) if skip else None


def function(operation, *shapes):
    return operation, shapes, None


# Each makes an operation, the shapes of its inputs, and the shape of its skip.
CASES = {
    "conv on one cell a face": lambda: conv(1, [3], 5),
    "conv in parts": lambda: conv(4, [17, 9], 34, dilation=2, skip=True),
    "conv with a wide halo": lambda: conv(2, [5], 50, dilation=2, activated=False, skip=True),
    "conv with ragged tiles": lambda: conv(8, [5], 3, dilation=3, scheme="karlbauer"),
    "linear in parts": lambda: (layers.Dense(26, 67), [(2, 5, 13, 17), (2, 5, 13, 9)], (1, 5, 13, 67)),
    "activated": lambda: (layers.Activated(5, 19), [(2, 61, 5)], None),
    "pair": lambda: (layers.Pointwise(34, 137, 19), [(2, 61, 34)], (2, 61, 19)),
    "perceptron in parts": lambda: (layers.Dense(17, 20, 70), [(1, 101, 9), (1, 101, 8)], (1, 101, 70)),
    "axial": lambda: (axial.Axial(19, 5, dilation=2, activated=True), [(2, 9, 7, 19)], None),
    "norm": lambda: function(layers.noise_norm, (2, 301, 19), (2, 19), (1, 19)),
    "gated mix": lambda: function(factors.gated_mix, (2, 7, 51), (2, 7, 3), (3, 3)),
    "attention": lambda: function(lambda *x: attention.attend_columns(*x, heads=3), (3, 7, 5, 9), (5, 9), ()),
}


class Case:
    """An operation with random inputs and weights, all of which need gradients."""

    def __init__(self, make, device="cpu"):
        torch.manual_seed(0)
        self.operation, shapes, skip_shape = make()
        self.inputs = [(2 * torch.randn(shape)).to(device).requires_grad_() for shape in shapes]
        self.has_skip = skip_shape is not None
        if self.has_skip:
            self.inputs.append(torch.randn(skip_shape).to(device).requires_grad_())
        self.parameters = []
        if isinstance(self.operation, layers.Layer):
            for parameter in self.operation.parameters():
                if parameter.ndim == 1:
                    parameter.data.normal_()
            self.parameters = list(self.operation.to(device).parameters())

    def __call__(self):
        if self.has_skip:
            return self.operation(*self.inputs[:-1], skip=self.inputs[-1])
        return self.operation(*self.inputs)

    def gradients(self, call=None):
        """Returns the result, and the gradients of a random weighted sum of it."""
        result = (call or self)().float()
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.device)
        leaves = [tensor for tensor in (*self.inputs, *self.parameters) if tensor.requires_grad]
        return result.detach(), *torch.autograd.grad(result, leaves, weights)

    def expected(self):
        with backends.references_only(), torch_precision("float32", self.inputs[0].device):
            return self.gradients()


def assert_all_close(got, expected, tolerance=TOLERANCE):
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * float(theirs.abs().max()))


@pytest.fixture(params=["numba", pytest.param("triton", marks=pytest.mark.triton)])
def device(request):
    device = torch.device("cpu") if request.param == "numba" else request.getfixturevalue("triton_device")
    with torch_precision("float32", device):
        yield device


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_the_references(device, name):
    case = Case(CASES[name], device)
    assert_all_close(case.gradients(), case.expected())


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("conv on one cell a face", "bfloat16"),
        ("pair", "bfloat16"),
        ("pair", "tf32"),
        ("conv on one cell a face", "float16"),
    ],
)
def test_small_gradients_survive_a_lower_precision(triton_device, name, precision):
    case = Case(CASES[name], triton_device)
    expected = case.expected()
    layers.set_precision(case.operation, precision, torch.device("cuda"))
    got = [1e9 * tensor for tensor in case.gradients(lambda: 1e-9 * case())]
    assert_all_close(got, expected, selftest.LAYER_TOLERANCE[precision] / 2)


@pytest.mark.parametrize("name", ["conv in parts", "linear in parts", "pair", "norm"])
def test_mixed_precision_on_a_cpu(name):
    case = Case(CASES[name])
    expected = case.expected()
    case.inputs[0] = case.inputs[0].detach().bfloat16().requires_grad_()
    got = case.gradients(torch.autocast("cpu", torch.bfloat16)(case.__call__))
    assert_all_close([tensor.float() for tensor in got], expected, selftest.LAYER_TOLERANCE["bfloat16"] / 2)


def test_autocast_rounds_only_calls_that_need_gradients():
    case = Case(CASES["pair"])
    exact = case()
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(case(), exact)
        with torch.no_grad():
            assert torch.equal(case(), exact)


@pytest.mark.triton
def test_a_gpu_sums_over_several_pieces_and_tiles(triton_device, monkeypatch):
    monkeypatch.setattr("esmkernels.gpu.sums.PIECE", 32)
    case = Case(lambda: (layers.Dense(200, 70), [(2, 37, 200)], None), triton_device)
    with torch_precision("float32", triton_device):
        assert_all_close(case.gradients(), case.expected())


@pytest.mark.triton
def test_self_tests_pass_and_notice_a_wrong_gradient(triton_device, monkeypatch):
    from esmkernels.gpu import pair_backward, pointwise_backward, sums

    for operation in ("activation", "norm_backward", "factors_backward", "attention_backward"):
        selftest.try_kernel(operation, triton_device)
    x = torch.zeros(1, 20, 5, device=triton_device)
    tests = [
        lambda: selftest.require_weight_gradient(layers.Dense(5, 5).to(x.device), pointwise_backward, [x], x),
        lambda: selftest.require_pair_gradients(layers.Dense(5, 9, 5).to(x.device), pair_backward, x, x, learns=True),
    ]
    for module, test in zip((pointwise_backward, pair_backward), tests):
        with torch.no_grad():
            test()
            monkeypatch.setattr(selftest, "_passed", set())
            monkeypatch.setattr(module, "sum_over_cells", lambda *given: sums.sum_over_cells(*given).flip(0))
            with pytest.raises(selftest.Mismatch):
                test()


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_finite_differences(name):
    case = Case(CASES[name])
    result, *gradients = case.gradients()
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).double()
    for leaf, gradient in zip((*case.inputs, *case.parameters), gradients):
        step = 3e-3 * leaf.detach().abs().mean() * gradient.sign()  # Along the gradient, so that no terms cancel.
        with torch.no_grad():
            leaf += step
            above = case().double()
            leaf -= 2 * step
            below = case().double()
            leaf += step
        difference = ((above - below) * weights).sum() / 2
        assert float(difference) == pytest.approx(float((gradient * step).sum()), rel=2e-3)


@pytest.mark.parametrize("name", CASES)
def test_recording_does_not_change_the_result(name):
    case = Case(CASES[name])
    with torch.no_grad():
        plain = case()
    assert torch.equal(case(), plain)
    for leaf in (*case.inputs, *case.parameters):
        leaf.requires_grad_(False)
    assert torch.equal(case(), plain) and not case().requires_grad


@pytest.mark.parametrize("name", ["conv in parts", "linear in parts", "pair", "axial"])
def test_frozen_weights_get_no_gradient(name, monkeypatch):
    case = Case(CASES[name])
    case.operation.requires_grad_(False)
    case.inputs[0].requires_grad_(len(case.inputs) < 3)  # Of two parts, only the second.
    expected = case.expected()
    monkeypatch.setattr("esmkernels.cpu.sums.parallel", None)
    assert_all_close(case.gradients(), expected)


def test_the_activations_slope_over_its_whole_range(device):
    layer = layers.Activated(1, 1).to(device).requires_grad_(False)
    layer.weights[0].fill_(1)
    x = torch.cat([torch.linspace(-12, 12, 2000), torch.tensor([0, -1e30, 1e30, torch.nan])])[None, :, None]
    exact = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(layers.capped_gelu(exact).sum(), exact)
    x = x.to(device).requires_grad_()
    (got,) = torch.autograd.grad(layer(x).sum(), x)
    torch.testing.assert_close(got.cpu(), expected.float(), rtol=0, atol=5e-6, equal_nan=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: conv(32, [9], 5),
        lambda: (layers.Dense(9, 5), [(2, 9000, 9)], None),
        lambda: (layers.Pointwise(9, 20, 5), [(2, 9000, 9)], None),
        lambda: (axial.Axial(64), [(2, 90, 60, 64)], None),
        lambda: function(layers.noise_norm, (2, 9000, 64), (2, 64), (1, 64)),
        lambda: function(lambda *x: attention.attend_columns(*x, heads=2), (900, 20, 8), (20, 8), ()),
    ],
)
def test_long_sums_are_right_and_do_not_depend_on_the_cores(make, monkeypatch):
    case = Case(make)
    results = []
    for cores in (1, 5):
        monkeypatch.setattr(threads, "CORES", cores)
        monkeypatch.setattr(threads, "_idle", threading.Semaphore(cores - 1))
        results.append(case.gradients())
    assert all(map(torch.equal, *results))
    assert_all_close(results[0], case.expected())


@pytest.mark.parametrize(
    ("name", "launcher"),
    [
        ("conv in parts", "conv.conv3x3"),
        ("conv in parts", "conv_backward.weight_gradient"),
        ("conv in parts", "activation.input_gradient"),
        ("linear in parts", "pointwise_backward.weight_gradient"),
        ("perceptron in parts", "pair_backward.gradients"),
        ("axial", "axial_backward.weight_gradient"),
        ("norm", "norm_backward.gradients"),
    ],
)
def test_a_kernel_that_fails_gives_way_even_under_checkpointing(name, launcher, monkeypatch):
    case = Case(CASES[name])
    monkeypatch.setattr(f"esmkernels.cpu.{launcher}", lambda *given: 1 / 0)
    with pytest.raises(backends.KernelError):
        case.gradients()
    choice = backends.KernelChoice(may_fall_back=True)
    with backends.using(choice):
        got = case.gradients(lambda: checkpoint(case, use_reentrant=False))
    assert choice.disabled == {f"cpu.{launcher.partition('.')[0]}"}
    assert_all_close(got, case.expected())


def test_the_backward_pass_keeps_the_choice_of_the_forward_pass(monkeypatch):
    case = Case(CASES["pair"])
    monkeypatch.setattr("esmkernels.cpu.pair_backward.gradients", lambda *given: 1 / 0)
    with backends.using(backends.KernelChoice({"cpu.pair_backward"})):
        result = case()
    assert_all_close(case.gradients(lambda: result), case.expected())


def test_a_frozen_convolution_keeps_no_input_and_its_result_may_change_in_place():
    layer = layers.Conv3x3(24, 24).requires_grad_(False)
    source = torch.randn(1, 768, 24, requires_grad=True)
    x = 2 * source
    storage = weakref.ref(x.untyped_storage())
    y = layer(x).mul_(2)
    del x
    assert storage() is None
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
