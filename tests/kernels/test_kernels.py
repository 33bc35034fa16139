"""Each back end against the plain reference, and the references against something independent."""

import copy
import itertools
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.sparse
import torch

from esmkernels import (
    attention,
    axial,
    backends,
    elementwise,
    factors,
    gru,
    halo,
    healpix,
    layers,
    noise,
    normed,
    selftest,
    sparse,
    statistics,
    threads,
)
from esmkernels.memory import empty
from esmkernels.precision import torch_precision
from helpers import ROOT
from stand_in.interpreter import patch_interpreter

GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CARD = torch.device("cuda")
TOLERANCE = {"float32": 1e-5, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 3e-2}  # A few units of rounding.
ALL = [*statistics.MOMENTS, *statistics.SCORES, "q0", "q10", "q50", "q97.5", "q100"]


@pytest.fixture
def triton_device(monkeypatch):
    """Without a GPU, the public operations are pointed at the Triton kernels, which run in the interpreter."""
    pytest.importorskip("triton")
    if GPU.type == "cpu":
        from triton.runtime import interpreter

        patch_interpreter(interpreter)
        monkeypatch.setattr(backends, "kernel_name", lambda operation, device: f"gpu.{operation}")
    return GPU


@pytest.fixture(params=["numba", "reference", pytest.param("triton", marks=pytest.mark.triton)])
def device(request):
    torch.manual_seed(0)
    if request.param == "numba":
        yield torch.device("cpu")
    elif request.param == "triton":
        yield request.getfixturevalue("triton_device")
    else:
        with backends.references_only(), torch_precision("float32", GPU):
            yield GPU


def numbered(n):
    return halo.flatten(torch.arange(12.0 * n * n).view(1, 12, n, n, 1))


@pytest.mark.parametrize("n", [1, 2, 16])
def test_geometry_is_healpys(n):
    healpy = pytest.importorskip("healpy")
    face, row, column = np.indices((12, n, n))
    assert (healpix.faces(n) == healpy.xyf2pix(n, n - 1 - row, n - 1 - column, face, nest=True)).all()
    lon, _ = healpy.pix2ang(n, np.arange(12 * n * n), nest=True, lonlat=True)
    np.testing.assert_allclose(healpix.rings(n)[1] * 360, lon, atol=1e-9)


@pytest.mark.parametrize(
    ("scheme", "top", "corners"),
    [("isolatitude", [32, 16, 16, 20, 24, 28], [29, 162]), ("karlbauer", [32, 16, 20, 24, 28, 28], [31.5, 159.5])],
)
def test_halo_check_values(scheme, top, corners):
    padded = halo.pad(numbered(4), 1, scheme)[0, ..., 0]
    assert padded[0, 0].tolist() == top
    assert [padded[4, 0, 0], padded[4, -1, -1]] == corners


def test_halos_equal_the_published_arrays(shared):
    for key, expected in np.load(shared / "healpix-halos.npz").items():
        scheme, n, width = key.split("_")
        assert (halo.pad(numbered(int(n[1:])), int(width[1:]), scheme)[0, ..., 0].numpy() == expected).all(), key


@pytest.mark.parametrize(("n", "width", "channels"), [(1, 1, 3), (4, 2, 17), (4, 4, 8), (2, 0, 34)])
@pytest.mark.parametrize("scheme", ["isolatitude", "karlbauer"])
def test_halo_and_its_gradient(device, n, width, channels, scheme):
    x = torch.randn(2, 12 * n * n, channels, device=device, requires_grad=True)
    got, expected = halo.pad(x, width, scheme), halo.reference(x, width, scheme)
    assert torch.equal(got, expected)
    weight = torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weight)[0] for y in (got, expected)))


@pytest.mark.parametrize("density", [0.01, 0.9])
def test_sparse_apply_never_reads_unweighted_cells(device, density):
    matrix = scipy.sparse.random_array((13, 301), density=density, rng=0).toarray()
    matrix[:, 7] = matrix[5] = 0
    x = torch.randn(2, 3, 301)
    expected = x.double().numpy() @ matrix.T
    x[..., 7] = torch.nan
    got = sparse.Sparse(scipy.sparse.csr_array(matrix)).apply(x.to(device))
    np.testing.assert_allclose(got.cpu(), expected, rtol=1e-7, atol=1e-12)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("members", [1, 2, 7, 50, 300])
def test_statistics(device, members):
    x, truth = torch.randn(members, 3, 11), torch.randn(3, 11)
    x[:, 1], truth[1] = x[:, 1].clamp(min=0), truth[1].clamp(min=0)  # Ties, as in ice.
    x[-1, 0, 2] = truth[0, 4] = torch.nan
    got, expected = statistics.statistics(x.to(device), ALL, truth.to(device)), statistics.reference(x, ALL, truth)
    for name in ALL:
        torch.testing.assert_close(got[name].cpu(), expected[name], equal_nan=True, rtol=1e-5, atol=3e-6, msg=name)


def test_statistics_are_numpys_and_crps_is_its_integral():
    random = np.random.default_rng(0)
    x = (290 + 0.01 * random.standard_normal((50, 20_011))).astype(np.float32)
    got = statistics.statistics(torch.tensor(x), ["std", "q10", "crps"], torch.tensor(290.0))
    np.testing.assert_allclose(got["std"], x.astype(float).std(0, ddof=1), rtol=1e-5)
    np.testing.assert_allclose(got["q10"], np.quantile(x.astype(float), 0.1, 0), rtol=1e-7)
    z = np.linspace(289.9, 290.1, 200_001)
    integral = np.trapezoid(((x[:, :1] <= z).mean(0) - (z >= 290)) ** 2, z)
    assert float(got["crps"][0]) == pytest.approx(integral, rel=1e-3)


def test_sorting_network_for_every_small_size():
    for members in range(2, 70):
        x = torch.randn(members, 200)
        torch.testing.assert_close(statistics.statistics(x, ["crps"], x[0]), statistics.reference(x, ["crps"], x[0]))


def with_biases(layer, device):
    for parameter in layer.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_()
    return layer.to(device)


@pytest.mark.parametrize(
    ("n", "parts", "outputs", "dilation", "skip"),
    [
        (1, [3], 5, 1, False),
        (4, [17, 9], 34, 2, True),
        (2, [136], 136, 1, True),
        (8, [5], 16, 3, False),
        (1, [70], 200, 1, True),
    ],
)
@torch.no_grad()
def test_conv(device, n, parts, outputs, dilation, skip):
    layer = with_biases(layers.Conv3x3(sum(parts), outputs, dilation, "karlbauer" if n == 8 else "isolatitude"), device)
    x = [4 * torch.randn(2, 12 * n * n, channels, device=device) for channels in parts]
    added = torch.randn(2, 12 * n * n, outputs, device=device) if skip else None
    expected = layer.cpu().reference(*(part.cpu() for part in x), skip=added.cpu() if skip else None)
    torch.testing.assert_close(layer.to(device)(*x, skip=added).cpu(), expected, rtol=0, atol=5e-5)  # Values reach 10.


@pytest.mark.parametrize(
    ("parts", "widths"), [([3], [5]), ([136, 136], [136]), ([34], [137, 34]), ([9, 8], [20, 200]), ([136], [544, 136])]
)
@pytest.mark.parametrize("precision", TOLERANCE)
@torch.no_grad()
def test_pointwise(device, request, parts, widths, precision):
    layer = with_biases(layers.Pointwise(sum(parts), *widths), "cpu")
    x = [torch.randn(2, 61, channels) for channels in parts]
    expected = layer.reference(*x)
    layers.set_precision(layer.to(device), precision, CARD if request.node.get_closest_marker("triton") else device)
    got = layer(*(part.to(device) for part in x)).float().cpu()
    torch.testing.assert_close(got, expected, rtol=0, atol=TOLERANCE[layer.precision])


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("avoided", [set(), {backends.EVERY_KERNEL}])
@pytest.mark.parametrize(
    "make", [lambda: layers.Conv3x3(3, 4), lambda: layers.Pointwise(3, 8, 4), lambda: layers.Dense(3, 4)]
)
@torch.no_grad()
def test_an_overflow_is_never_a_number(triton_device, make, avoided):
    """The weights are so small that the true result is of order one. Infinity would come out as the cap, 10."""
    layer, x = make().to(GPU), torch.ones(2, 12, 3, device=GPU)
    next(layer.parameters()).fill_(1e-5)
    x[1, 5, 0] = 7e4
    with backends.using(backends.KernelChoice(avoided)):
        layers.set_precision(layer, "tf32", CARD)
        assert layer(x).abs().max() < 5
        layers.set_precision(layer, "float16", CARD)
        got = layer(x)
    assert got[0].isfinite().all() and got[1, 5].isnan().all()


@pytest.mark.parametrize(("widths", "batch"), [([5, 19], 1), ([7, 40, 33], 2), ([3, 20, 200], 1)])
@torch.no_grad()
def test_dense(device, widths, batch):
    layer, x, skip = (
        with_biases(layers.Dense(*widths), "cpu"),
        torch.randn(2, 3, 5, widths[0]),
        torch.randn(batch, 3, 5, widths[-1]),
    )
    y = x @ layer.weights[0].T + layer.biases[0]
    y = layers.capped_gelu(y) @ layer.weights[1].T + layer.biases[1] if len(widths) == 3 else y
    torch.testing.assert_close(layer.to(device)(x.to(device), skip=skip.to(device)).cpu(), y + skip, rtol=0, atol=1e-5)


@torch.no_grad()
def test_layers_with_and_without_the_activation(device):
    x = torch.randn(2, 12, 5)
    conv = with_biases(layers.Conv3x3(5, 19, activated=False), "cpu")
    plain = conv.to(device)(x.to(device)).cpu()
    conv.activated = True
    assert plain.min() < -1
    torch.testing.assert_close(layers.capped_gelu(plain), conv.cpu().reference(x), rtol=0, atol=1e-5)
    layer = with_biases(layers.Activated(5, 19), "cpu")
    expected = layers.capped_gelu(x @ layer.weights[0].T + layer.biases[0])
    torch.testing.assert_close(layer.to(device)(x.to(device)).cpu(), expected)


@pytest.mark.parametrize(("channels", "hidden", "precision"), [(3, 16, "float32"), (45, 181, "bfloat16")])
@torch.no_grad()
def test_a_normed_pair_with_centred_weights_has_layer_norms(device, request, channels, hidden, precision):
    layer = with_biases(normed.NormedPair(channels, hidden), "cpu")
    x = torch.randn(2, 29, channels)
    modulation = [torch.randn(2, 1, width) for width in (channels, channels, hidden, hidden, channels, channels)]
    expected = x
    for linear, scale, shift in zip((torch.nn.Identity(), layer.up, layer.down), modulation[::2], modulation[1::2]):
        expected = linear(expected)
        expected = layers.capped_gelu(torch.nn.functional.layer_norm(expected, expected.shape[-1:]) * scale + shift)
    for parameter in layer.parameters():
        parameter.copy_(normed.centred(parameter))
    layers.set_precision(layer.to(device), precision, CARD if request.node.get_closest_marker("triton") else device)
    got = layer((x - x.mean(-1, keepdim=True)).to(device), torch.cat(modulation, 2).to(device)).float().cpu()
    torch.testing.assert_close(got, expected, rtol=0, atol=3 * TOLERANCE[layer.precision])  # Values reach 10.


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("channels", "precision"), [(32, "float32"), (19, "float32"), (19, "bfloat16")])
@torch.no_grad()
def test_gru(device, request, channels, precision):
    layer = with_biases(gru.GRU(channels), "cpu")
    exact = copy.deepcopy(layer).double()
    layers.set_precision(layer.to(device), precision, CARD if request.node.get_closest_marker("triton") else device)
    state, expected = None, torch.zeros(2, 29, channels).double()
    for x in torch.randn(2, 2, 29, channels):
        x[0, 0, 0] = 1e6  # It saturates every gate.
        joined = torch.cat([x, expected], -1)
        update = exact.update(joined).sigmoid()
        candidate = exact.candidate(torch.cat([x, exact.reset(joined).sigmoid() * expected], -1)).tanh()
        expected = (1 - update) * expected + update * candidate
        out, state = layer(x.to(device), state)
        torch.testing.assert_close(state.cpu(), expected.float(), rtol=0, atol=TOLERANCE[layer.precision])
        assert torch.equal(out.cpu(), x + state.cpu())
    assert layer(torch.full_like(state, torch.nan), state).isnan().all()


@pytest.mark.parametrize(("shape", "size", "dilation"), [((5, 7, 19), 7, 1), ((2, 3, 4), 3, 4), ((9, 38, 70), 5, 2)])
def test_axial_and_its_gradients(device, shape, size, dilation):
    layer, x = (
        with_biases(axial.Axial(shape[2], size, dilation, True), "cpu"),
        torch.randn(2, *shape, requires_grad=True),
    )
    total, reach = layer.bias, size // 2 * dilation
    for k in range(size):
        north = torch.nn.functional.pad(x, (0, 0, 0, 0, reach, reach))[:, k * dilation :][:, : shape[0]]
        total = total + layer.weight[0, k] * north + layer.weight[1, k] * x.roll(reach - k * dilation, 2)
    results = layers.capped_gelu(total), layer.reference(x)
    expected, plain = (torch.autograd.grad(y.square().mean(), [x, *layer.parameters()]) for y in results)
    torch.testing.assert_close(plain, expected)
    with torch.no_grad():
        torch.testing.assert_close(layer.to(device)(x.to(device)).cpu(), results[0])
    if device.type == "cpu":
        torch.testing.assert_close(torch.autograd.grad(layer(x).square().mean(), [x, *layer.parameters()]), expected)


@pytest.mark.parametrize(("groups", "width"), [(1, 3), (3, 17), (4, 32)])
@torch.no_grad()
def test_norm_and_gated_mix(device, groups, width):
    x, gate, mixing = 5 + torch.randn(2, 7, groups * width), torch.rand(2, 7, groups), torch.randn(groups, groups)
    expected = x @ torch.kron(mixing, torch.eye(width)).T * gate.repeat_interleave(width, -1)
    torch.testing.assert_close(factors.reference(x, gate, mixing), expected)
    torch.testing.assert_close(factors.gated_mix(*(y.to(device) for y in (x, gate, mixing))).cpu(), expected)
    given = x, torch.randn(2, groups * width), torch.randn(1, groups * width)
    normal = layers.noise_norm(*(y.to(device) for y in given)).cpu()
    torch.testing.assert_close(normal, layers.noise_norm_reference(*given), rtol=0, atol=2e-5)


@pytest.mark.parametrize(("levels", "channels", "heads"), [(1, 4, 1), (36, 16, 2), (5, 9, 3)])
@torch.no_grad()
def test_attention_over_columns(device, levels, channels, heads):
    x, places, strength = 2 * torch.randn(3, 7, levels, channels), torch.randn(levels, channels), torch.tensor(0.7)
    keys, values = ((y.unflatten(-1, (heads, -1)).transpose(-2, -3)).double() for y in (x + places, x))
    attended = (keys @ keys.mT / keys.shape[-1] ** 0.5).softmax(-1) @ values
    expected = x + 0.7 * attended.transpose(-2, -3).flatten(-2).float()
    torch.testing.assert_close(attention.reference(x, places, strength, heads), expected)
    got = attention.attend_columns(*(y.to(device) for y in (x, places, strength)), heads)
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=2e-5)  # Scores reach 50.


@torch.no_grad()
def test_activation_over_its_whole_range(device):
    layer = layers.Pointwise(1, 1, 1).to(device)
    for weight in layer.weights:
        weight.fill_(1)
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e30, 1e30, torch.nan])])[None, :, None]
    expected = layers.capped_gelu(layers.capped_gelu(x.double())).float()
    torch.testing.assert_close(layer(x.to(device)).cpu(), expected, rtol=5e-7, atol=4e-7, equal_nan=True)


@torch.no_grad()
def test_layers_notice_new_weights_and_wrong_shapes():
    layer, x = layers.Conv3x3(3, 4), torch.randn(1, 48, 3)
    layer(x)
    layer.weight.mul_(2)
    torch.testing.assert_close(layer(x), layer.reference(x))
    with pytest.raises(ValueError, match="3 channels"):
        layer(x, x)


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", ["sparse", "statistics", "norm", "linear", "factors", "attention", "noise", "normed", "gru"]
)
def test_self_tests_pass(triton_device, name):
    selftest.try_kernel(name, triton_device)
    with pytest.raises(selftest.Mismatch):
        selftest.require_close(torch.tensor([1.0, torch.nan]), torch.ones(2), 1e-3)


@pytest.mark.triton
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("factor", [1e-7, 1e4])
@torch.no_grad()
def test_a_layers_self_test_does_not_depend_on_its_weights(triton_device, monkeypatch, precision, factor):
    """A layer that training has all but switched off gives values as small as the error of the GELU's polynomial."""
    from esmkernels.gpu import conv, gemm

    layer, x = layers.Conv3x3(24, 24).to(GPU), torch.randn(1, 48, 24, device=GPU)
    layer.weight.mul_(factor)
    layers.set_precision(layer, precision, CARD)
    monkeypatch.setattr(selftest, "_passed", set())
    selftest.require_layer(layer, conv, [x], None)
    monkeypatch.setattr(selftest, "_passed", set())
    monkeypatch.setattr(
        conv, "_pack", lambda own, count: gemm.pack(own.weight.flatten(2).permute(2, 1, 0), own.bias, precision, count)
    )
    with pytest.raises(selftest.Mismatch):
        selftest.require_layer(layer, conv, [x], None)


@pytest.mark.triton
def test_a_gpu_draws_numpys_noise(triton_device, monkeypatch):
    from numba.np.random import _constants as tables  # numba's copy of numpy's.

    from esmkernels.gpu import noise as on_gpu

    for ours, theirs in zip(on_gpu.ziggurat(), (tables.ki_float, tables.wi_float, tables.fi_float)):
        np.testing.assert_array_equal(ours, theirs)
    monkeypatch.setattr(on_gpu, "MAX_WORDS", 30_000)
    for draw in (noise.Draw((7, "a"), [49, 0, 3], -(2**40), 12_001), noise.Draw((8,), range(2), 5, 1)):
        got, expected = on_gpu.normal(draw, triton_device).cpu(), noise.reference(draw)
        in_tail = expected.abs() > on_gpu.EDGE  # There a logarithm may round the other way.
        assert torch.equal(got[~in_tail], expected[~in_tail]) and (draw.count == 1 or in_tail.sum() > 3)
        torch.testing.assert_close(got, expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("capability", "kilobytes", "options", "kernels"),
    [
        (90, 227, ["--precision", "float16", "--precision", "tf32"], 14),
        (90, 227, ["--precision", "bfloat16", "--backward"], 15),
        pytest.param(
            89, 99, ["--precision", "float16", "--precision", "tf32", "--layers-only"], 2, marks=pytest.mark.slow
        ),
        pytest.param(
            80, 163, ["--precision", "float16", "--precision", "tf32", "--layers-only"], 2, marks=pytest.mark.slow
        ),
    ],
)
def test_kernels_compile_for_each_kind_of_card(capability, kilobytes, options, kernels):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = [sys.executable, ROOT / "run/compile_report.py", "--json", "--quick", "--capability", str(capability)]
    done = subprocess.run([*script, *options], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    rows = json.loads(done.stdout)
    products = {"_multiply", "_pair", "_attend", "_sum_over_cells", "_pair_backward", "_attend_backward"}
    assert len({row["kernel"] for row in rows}) == kernels
    for row in rows:
        assert row["shared"] <= kilobytes * 1024, row
        assert row["spilled"] <= (0 if capability == 90 else 32), row
        assert row["tensor_cores"] == ("wgmma" if capability == 90 else "mma") * (row["kernel"] in products), row


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it names x86 features")
@pytest.mark.slow
def test_cpu_kernels_on_avx2():
    flags = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+avx"}
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "numba"]
    done = subprocess.run(tests, env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_noise_depends_on_each_part_of_its_key_and_nothing_else():
    draw = noise.normal((1, "a"), range(50), -5, (4000,))
    assert torch.equal(draw[7:9], noise.normal((1, "a"), [7, 8], -5, (4000,)))
    others = [
        noise.normal(key, [0], time, (4000,))[0]
        for key, time in [((1 + 2**32, "a"), -5), ((1, "b"), -5), ((1, "a"), -4)]
    ]
    assert abs(np.corrcoef([*draw, *others]) - np.eye(53)).max() < 0.08  # Five standard errors.
    assert abs(draw.mean()) < 0.01 and abs(draw.std() - 1) < 0.01


def test_nested_parallel_work_runs_once_and_errors_surface():
    seen = []
    threads.parallel(lambda i: threads.parallel(lambda j: seen.append((i, j)), 9), 7)
    assert sorted(seen) == list(itertools.product(range(7), range(9)))
    with pytest.raises(ZeroDivisionError):
        threads.parallel(lambda k: 1 / (k - 5), 9)


def test_a_buffer_is_recycled_only_when_no_view_of_it_is_left():
    first = empty(123_457)
    address, view = first.data_ptr(), first[5:9].numpy()
    del first
    second = empty(123_457)
    assert second.data_ptr() != address
    del view
    assert empty(123_457).data_ptr() == address


def test_nested_parallel_work_does_not_wait_for_a_pool_that_it_fills(monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from esmkernels import threads

    monkeypatch.setattr(threads, "_pool", ThreadPoolExecutor(1))
    monkeypatch.setattr(threads, "_idle", threading.Semaphore(2))
    both, done = threading.Barrier(2), []

    def outer(k):
        both.wait(20)
        threads.parallel(done.append, 2)

    caller = threading.Thread(target=threads.parallel, args=(outer, 2), daemon=True)
    caller.start()
    caller.join(20)
    assert sorted(done) == [0, 0, 1, 1] and not caller.is_alive()


@pytest.mark.parametrize("size", [5, 20_001])
def test_one_value_outside_a_range_is_found_wherever_it_lies(size):
    values = torch.rand(size)
    values[::2] = torch.nan
    values[1] = 1.003  # The limit itself, as float32 rounds it.
    assert not elementwise.any_outside(values, 0, 1.003)
    for place in (0, size // 2, size - 1):
        for bad in (-1e-30, 1.0031, torch.inf):
            assert elementwise.any_outside(values.index_fill(0, torch.tensor(place), bad), 0, 1.003)
