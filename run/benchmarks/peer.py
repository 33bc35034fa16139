"""The `fme` package's HEALPixUNet, built in our network's shape and given our weights."""

import torch
from torch import nn

from esmcomponents.ocean.dlesym.network import UNet
from esmkernels import halo
from esmkernels.layers import Conv3x3, Pointwise


def peer_network(ours: UNet, nside: int) -> nn.Module:
    from fme.ace.models.healpix import healpix_blocks as blocks
    from fme.ace.models.healpix.healpix_activations import CappedGELUConfig
    from fme.ace.models.healpix.healpix_decoder import UNetDecoderConfig
    from fme.ace.models.healpix.healpix_encoder import UNetEncoderConfig
    from fme.ace.models.healpix.healpix_layers import HEALPixLayer
    from fme.ace.registry.hpx import HEALPixUNetBuilder

    widths = [len(level[0].first.bias) for level in ours.encoder]
    dilations, counts = [level[0].first.dilation for level in ours.encoder], [len(level) for level in ours.encoder]
    block = blocks.MultiSymmetricConvNeXtBlockConfig(activation=CappedGELUConfig())
    rise, head = (
        blocks.SmoothedInterpolateConvBlockConfig(activation=CappedGELUConfig()),
        blocks.BasicConvBlockConfig(kernel_size=1),
    )
    peer = HEALPixUNetBuilder(
        UNetEncoderConfig(block, blocks.AvgPoolDownsamplingBlockConfig(), widths, counts, dilations),
        UNetDecoderConfig(block, rise, head, widths[::-1], counts, dilations[::-1]),
        ours.halo,
        [nside >> level for level in range(len(widths))],
    )._build(ours.encoder[0][0].first.weight.shape[1], len(ours.head.biases[0]))

    def copy(theirs: nn.Module, *layers: Conv3x3 | Pointwise) -> None:
        pairs = [
            p for x in layers for p in ([(x.weight, x.bias)] if isinstance(x, Conv3x3) else zip(x.weights, x.biases))
        ]
        for conv, (weight, bias) in zip((m for m in theirs.modules() if isinstance(m, nn.Conv2d)), pairs, strict=True):
            conv.weight.data, conv.bias.data = weight.detach().clone().view(conv.weight.shape), bias.detach().clone()

    levels = [stage[-1] for stage in peer.encoder.encoder] + [level.conv for level in peer.decoder.decoder]
    for theirs, own in zip(levels, [*ours.encoder, *ours.decoder[::-1]]):
        for their_block, own_block in zip(theirs.blocks, own):
            copy(their_block.convblock, own_block.first, own_block.wide, own_block.last)
            # fme picks the identity skip by the latent width, which fails here. This picks it by the output's.
            del their_block.skip_module
            their_block.skip_module = nn.Identity()
            if own_block.skip:
                outputs, inputs = own_block.skip.weights[0].shape
                their_block.skip_module = HEALPixLayer(
                    nn.Conv2d, in_channels=inputs, out_channels=outputs, kernel_size=1, hpx_padding_mode="karlbauer"
                )
                copy(their_block.skip_module, own_block.skip)
    for level, own in zip(peer.decoder.decoder[1:], ours.rise[::-1]):
        copy(level.upsamp, own)
    copy(peer.decoder.output_layer, ours.head)
    return peer


def to_faces(x: torch.Tensor) -> torch.Tensor:
    """From our `[batch, cell, channel]` to fme's `[batch, face, channel, row, column]`."""
    return halo.pad(x, 0).permute(0, 1, 4, 2, 3).contiguous()
