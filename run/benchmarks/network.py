"""The network call and a training step, against fme's HEALPixUNet with the same weights, or our references."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.common import Options, have, process, row, show, timed
from benchmarks.peer import peer_network, to_faces
from esmcomponents.ocean.dlesym.network import UNet
from esmkernels import backends, layers
from esmkernels.graph import Graphs
from esmkernels.halo import nside_of
from esmkernels.precision import OPERANDS
from esmkernels.threads import CORES, parallel, single_threaded

PAPER = (136, 64, 34)
TOLERANCE = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}


def _build(nside: int, widths: tuple[int, ...], device: torch.device) -> UNet:
    torch.manual_seed(0)
    return UNet(56, 46, widths, [min(2**k, nside >> k + 1) for k in range(len(widths))], noise=0).to(device)


def _operations(network: UNet, nside: int) -> float:
    levels = [*enumerate(network.encoder), *enumerate(network.decoder), *enumerate(network.rise), (0, network.head)]
    return sum(2 * 12 * (nside >> k) ** 2 * p.numel() for k, level in levels for p in level.parameters() if p.ndim > 1)


def _channels_last(peer: nn.Module) -> nn.Module:
    """fme's padding returns channels-first, so each convolution's input is converted too."""
    peer = copy.deepcopy(peer).to(memory_format=torch.channels_last)
    for module in peer.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=torch.channels_last))
    return peer


def _autocast(function: nn.Module, x: torch.Tensor, precision: str) -> torch.Tensor:
    with torch.autocast(x.device.type, OPERANDS[precision], enabled=OPERANDS[precision] != torch.float32):
        return function(x)


def _plain(network: UNet, x: torch.Tensor) -> torch.Tensor:
    with backends.references_only():
        return network(x, None)


def _baselines(network: UNet, x: torch.Tensor, precision: str, compiled: bool) -> dict[str, Callable[[], torch.Tensor]]:
    """Ways for others to make the same call: fme's if it is installed, and otherwise our own reference kernels."""
    torch.compiler.reset()
    if not find_spec("fme"):
        ways = {"reference": partial(_plain, network, x)}
        if compiled:
            _plain(network, x)  # Its tables must exist before it is traced.
            ways["reference, compiled"] = partial(torch.compile(make_fx(partial(_plain, network))(x)), x)
        return ways
    shipped = peer_network(network, nside_of(x)).to(x.device)
    peers = {"fme" if OPERANDS[precision] == torch.float32 else "fme, autocast": shipped}
    peers["fme, channels-last"] = _channels_last(shipped)
    if compiled:
        peers["fme, channels-last, compiled"] = torch.compile(_channels_last(shipped))
    return {name: partial(_autocast, peer, to_faces(x), precision) for name, peer in peers.items()}


def _our_call(network: UNet, x: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
    """In the micro-batches of a run."""
    batches, graphs = x.split(len(x) if x.is_cuda else max(1, min(5, 2**14 // x.shape[1]))), Graphs()

    def call() -> list[torch.Tensor]:
        results = {}

        def work(k: int) -> None:
            results[k] = graphs.call("call", lambda given: {"y": network(given["x"], None)}, {"x": batches[k]})["y"]

        parallel(work, len(batches))
        return [results[k] for k in range(len(batches))]

    return call


def _floor(network: UNet, x: torch.Tensor, precision: str) -> float:
    """The time of the network's operations at the rate of a bare 3x3 convolution."""
    nside, kind = nside_of(x), {"device": x.device, "dtype": OPERANDS[precision]}
    bare = nn.Conv2d(144, 144, 3, **kind).to(memory_format=torch.channels_last)
    given = torch.randn(12 * len(x), 144, nside + 2, nside + 2, **kind).contiguous(memory_format=torch.channels_last)
    return timed(partial(bare, given)).seconds * _operations(network, nside) / (2 * bare.weight.numel() * x.shape[1])


def _compare(label: str, network: UNet, x: torch.Tensor, precision: str, thorough: bool) -> None:
    ours, members = timed(_our_call(network, x), ours=True), len(x)
    note, others = f"first call {show(ours.first)}", {}
    with torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=precision != "float32"):
        for name, call in _baselines(network, x, precision, thorough).items():
            try:
                others[name] = timed(call)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                note += f"; {name} does not compile: {str(error).splitlines()[0]}"
        if thorough:
            floor = _floor(network, x, precision)
            note += f"; floor {show(floor / members)}, reached {floor / ours.seconds:.0%}"
    got = torch.cat(ours.result)
    for name, timing in others.items():
        size = float(timing.result.abs().max())
        same_order = to_faces(got) if name.startswith("fme") else got
        torch.testing.assert_close(same_order, timing.result.float(), rtol=0, atol=TOLERANCE[precision] * size)
    row(label, ours.seconds / members, {name: timing.seconds / members for name, timing in others.items()}, note)


@torch.no_grad()
def calls(options: Options) -> None:
    """seconds for each member and call; the floor is the network's operations at the rate of a bare 3x3 convolution"""
    torch._dynamo.config.recompile_limit = 64  # fme has one `forward` for layers of every shape.
    torch._logging.set_logs(dynamo=logging.ERROR)
    others = [
        (64, PAPER, 1),
        (16, PAPER, 50),
        (32, PAPER, 7),
        (128, PAPER, 1),
        (32, (96, 48, 24), 7),
        (16, (32, 24, 24), 200),
        (32, (256, 128), 2),
    ]
    paper = (4, (8, 8), 2) if options.tiny else (64, PAPER, 10 if options.gpu else CORES)
    for number, (nside, widths, members) in enumerate(options.sizes([paper], others)):
        network = _build(nside, widths, options.device)
        x = torch.randn(members, 12 * nside**2, 56, device=options.device)
        for precision in ["float16", "tf32", "float32"] if options.gpu else ["float32", "bfloat16"]:
            if layers.set_precision(network, precision, options.device) == precision:
                label = f"nside {nside}, {'/'.join(map(str, widths))}, {members} members, {precision}"
                # Compiling a baseline takes a minute, and on a GPU nobody's default is float32.
                thorough = number == 0 and not options.tiny and not (options.gpu and precision == "float32")
                _compare(label, network, x, precision, thorough)


def _gradients(module: nn.Module, *given: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(module(*given).square().sum(), list(module.parameters()))


def _our_gradients(network: UNet, x: torch.Tensor) -> torch.Tensor:
    """As in `train`, each core takes a micro-batch, and the weights are new. Returns the first layer's gradient."""
    torch.autograd.graph.increment_version(list(network.parameters()))
    batches = x.chunk(1 if x.is_cuda else CORES)
    results = {}

    def work(k: int) -> None:
        results[k] = _gradients(network, batches[k], None)

    parallel(work, len(batches))
    return sum(result[0] for result in results.values())


def one_training_step(side: str, nside: int, widths: tuple[int, ...], members: int) -> None:
    """Builds both networks, and takes one step with `ours`, with the `peer`, or with `neither`."""
    network = _build(nside, widths, torch.device("cpu"))
    peer = _channels_last(peer_network(network, nside))
    x = torch.randn(members, 12 * nside**2, 56)
    faces = to_faces(x)
    if side == "ours":
        with single_threaded():
            _our_gradients(network, x)
    elif side == "peer":
        _gradients(peer, faces)


def _training_memory(nside: int, widths: tuple[int, ...], members: int) -> str:
    """What a step adds to the peak resident memory of a process, for each member."""
    peaks = {}
    for side in ("neither", "ours", "peer"):
        arguments = (side, nside, widths, members)
        _, peaks[side] = process("-c", f"from benchmarks import network; network.one_training_step{arguments}")
    ours, peer = ((peaks[side] - peaks["neither"]) / members for side in ("ours", "peer"))
    return f"{ours:.2g} GB, against {peer:.2g} GB"


def training_step(options: Options) -> None:
    """forward and backward through the network, for each member, in float32"""
    paper = (4, (8, 8), 2) if options.tiny else (64, PAPER, 2)
    for nside, widths, members in options.sizes([paper], [(16, (32, 24, 24), 8), (32, (96, 48, 24), 2)]):
        network = _build(nside, widths, options.device)
        x = torch.randn(members, 12 * nside**2, 56, device=options.device)
        ours = timed(partial(_our_gradients, network, x), ours=True, runs=5)
        note = f"first step {show(ours.first)}"
        peers = {}
        if have("fme"):
            shipped = peer_network(network, nside).to(options.device)
            for name, peer in {"fme as shipped": shipped, "channels-last": _channels_last(shipped)}.items():
                theirs = timed(partial(_gradients, peer, to_faces(x)), runs=5)
                errors = [(g - ours.result).abs().max() for g in theirs.result if g.shape == ours.result.shape]
                assert min(errors) < 1e-2 * ours.result.abs().max()
                peers[name] = theirs.seconds / members
            if widths == PAPER and not options.gpu:
                note += f"; {_training_memory(nside, widths, members)}"
        row(f"nside {nside}, {'/'.join(map(str, widths))}, {members} members", ours.seconds / members, peers, note)
