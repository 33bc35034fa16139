"""The network call and a training step, against fme's HEALPixUNet with the same weights."""

import copy
import logging
from functools import partial

import torch
from torch import nn

from benchmarks.common import Options, have, row, show, timed
from esmcomponents.ocean.dlesym.network import UNet
from esmkernels import layers
from esmkernels.graph import Graphed
from esmkernels.threads import CORES, parallel
from peer import peer_network, to_faces

PAPER = (136, 64, 34)
TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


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
    with torch.autocast(x.device.type, getattr(torch, precision), enabled=precision != "float32"):
        return function(x)


@torch.no_grad()
def calls(options: Options) -> None:
    """seconds for each member and call; the floor is the network's operations at the rate of a bare 3x3 convolution"""
    device, half = options.device, "float16" if options.gpu else "bfloat16"
    torch.backends.cudnn.benchmark = True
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
    for number, (nside, widths, members) in enumerate(
        options.sizes([(64, PAPER, 10 if options.gpu else CORES)], others)
    ):
        network, x = _build(nside, widths, device), torch.randn(members, 12 * nside**2, 56, device=device)
        batches = x.split(len(x) if options.gpu else max(1, min(5, 2**14 // x.shape[1])))
        shipped, faces = peer_network(network, nside).to(device) if have("fme") else None, to_faces(x)
        baseline = timed(partial(shipped, faces)) if shipped else None
        for precision in ["float32", half]:
            if layers.set_precision(network, precision, device) != precision:
                continue
            call, results = Graphed(lambda given, network=network: {"y": network(given["x"], None)}), {}

            def work(k: int, call: Graphed = call, batches: tuple = batches, results: dict = results) -> None:
                results[k] = call({"x": batches[k]})["y"]

            ours, peers = timed(partial(parallel, work, len(batches)), ours=True), {}
            note = f"first call {show(ours.first)}"
            if baseline:
                got = to_faces(torch.cat([results[k] for k in range(len(batches))]))
                torch.testing.assert_close(
                    got, baseline.result, rtol=0, atol=TOLERANCE[precision] * float(baseline.result.abs().max())
                )
                variants = {"channels-last": _channels_last(shipped)} | (
                    {"autocast": shipped} if precision != "float32" else {}
                )
                if number == 0:
                    torch.compiler.reset()
                    variants["channels-last, compiled"] = torch.compile(_channels_last(shipped))
                tried = {name: timed(partial(_autocast, peer, faces, precision)) for name, peer in variants.items()}
                tried |= {"as shipped": baseline} if precision == "float32" else {}
                best = min(tried, key=lambda name: tried[name].seconds)
                peers = {
                    "fme as shipped": baseline.seconds / members,
                    f"its best ({best})": tried[best].seconds / members,
                }
                note += f" (the peer's {show(tried[best].first)})"
            if number == 0:
                kind = {"device": device, "dtype": getattr(torch, precision)}
                bare = nn.Conv2d(144, 144, 3, **kind).to(memory_format=torch.channels_last)
                given = torch.randn(12 * members, 144, 66, 66, **kind).contiguous(memory_format=torch.channels_last)
                floor = (
                    timed(partial(bare, given)).seconds
                    * _operations(network, nside)
                    / (2 * bare.weight.numel() * 12 * 64**2)
                )
                note += f"; floor {show(floor / members)}, reached {floor / ours.seconds:.0%}"
            row(
                f"nside {nside}, {'/'.join(map(str, widths))}, {members} members, {precision}",
                ours.seconds / members,
                peers,
                note,
            )


def training_step(options: Options) -> None:
    """forward and backward through the network, for each member, in float32"""
    for nside, widths, members in options.sizes([(64, PAPER, 2)], [(16, (32, 24, 24), 8), (32, (96, 48, 24), 2)]):
        network = _build(nside, widths, options.device)
        x = torch.randn(members, 12 * nside**2, 56, device=options.device)
        parts, results = x.chunk(1 if options.gpu else CORES), {}

        def gradients(module: nn.Module, *given: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
            return torch.autograd.grad(module(*given).square().sum(), list(module.parameters()))

        def work(k: int, network: UNet = network, parts: tuple = parts, results: dict = results) -> None:
            results[k] = gradients(network, parts[k], None)

        ours, peers = timed(partial(parallel, work, len(parts)), ours=True), {}
        if have("fme"):
            shipped = peer_network(network, nside).to(options.device)
            for name, peer in {"fme as shipped": shipped, "channels-last": _channels_last(shipped)}.items():
                theirs = timed(partial(gradients, peer, to_faces(x)))
                first = sum(result[0] for result in results.values())
                assert any(
                    g.shape == first.shape and (g - first).abs().max() < 1e-2 * first.abs().max() for g in theirs.result
                )
                peers[name] = theirs.seconds / members
        row(f"nside {nside}, {'/'.join(map(str, widths))}, {members} members", ours.seconds / members, peers)
