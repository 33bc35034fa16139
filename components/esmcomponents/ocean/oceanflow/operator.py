"""The Factorized Dynamics Operator (the paper's equations 51 to 55)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmcomponents.ocean.emulation.latlon import patchify, unpatchify
from esmcomponents.ocean.oceanflow.recipe import Recipe, Shape
from esmkernels.axial import Axial
from esmkernels.factors import gated_mix
from esmkernels.layers import Dense, noise_norm

COUPLING = 0.1  # Beta: how far the matrix that mixes the factors may be from the identity.


class Block(nn.Module):
    """One block of the operator: a factorized spatial update and then a channel update, each modulated by a context.

    The spatial update splits the channels into factors, evolves each, mixes them, and gates them in each cell. If the
    block is not `factorized`, that update is a plain convolution.
    """

    def __init__(self, recipe: Recipe, width: int, factorized: bool = True) -> None:
        super().__init__()
        self.factorized = factorized
        self.modulation = nn.Linear(recipe.context, 4 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        self.spatial = Axial(width, recipe.kernel, activated=not factorized)
        if factorized:
            self.induce = Dense(width, width)
            self.evolve = Axial(width, recipe.kernel, activated=True)
            self.coupling = nn.Parameter(torch.zeros(recipe.factors, recipe.factors))
            self.gate = Dense(width, recipe.factors)
        self.integrate = Dense(width, width)
        self.channel = Dense(width, recipe.expansion * width, width)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        """Adds both updates to `hidden`."""
        gain, shift, channel_gain, channel_shift = self.modulation(context).chunk(4, -1)
        modulated = noise_norm(hidden, gain, shift)
        update = self._mixed_factors(modulated) if self.factorized else self.spatial(modulated)
        hidden = self.integrate(update, skip=hidden)
        return self.channel(noise_norm(hidden, channel_gain, channel_shift), skip=hidden)

    def _mixed_factors(self, modulated: Tensor) -> Tensor:
        factors = self.evolve(self.induce(self.spatial(modulated)))
        mixing = torch.eye(len(self.coupling), device=modulated.device) + COUPLING * self.coupling.tanh()
        return gated_mix(factors, _softmax(self.gate(modulated)), mixing)


def _softmax(x: Tensor) -> Tensor:
    """The softmax over a short last axis, for which torch's own is slow."""
    return x.flatten(0, -2).T.contiguous().softmax(0).T.reshape(x.shape)


class Operator(nn.Module):
    """The Factorized Dynamics Operator: an encoding and a decoding stream on patches, and then a state response.

    The input comes in two parts: each member's `own` channels, of which the first match the outputs, and `shared` ones.
    Both enter through linear maps, so `prepare` does the shared part's work once for all members.
    `response` is the initial weight of the state response, the paper's gamma. With None there is no such response.
    """

    def __init__(
        self,
        recipe: Recipe,
        shape: Shape,
        *,
        own: int,
        shared: int,
        outputs: int,
        response: float | None,
        factorized: bool = True,
    ) -> None:
        super().__init__()
        encoding_width, decoding_width = shape.widths
        encoding_blocks, decoding_blocks = shape.blocks
        patch_cells = recipe.patch**2
        self.patch = recipe.patch
        self.encode = Dense(patch_cells * own, encoding_width)
        self.encode_shared = Dense(patch_cells * shared, encoding_width)
        self.encoding = nn.ModuleList(Block(recipe, encoding_width, factorized) for _ in range(encoding_blocks))
        self.widen = Dense(encoding_width, decoding_width)
        self.decoding = nn.ModuleList(Block(recipe, decoding_width, factorized) for _ in range(decoding_blocks))
        self.norm = nn.Parameter(torch.zeros(2, 1, decoding_width))  # The last layer norm's gain and shift.
        self.restore = Dense(decoding_width, patch_cells * outputs, zero=True)

        self.responds = response is not None
        if not self.responds:
            return
        self.sense = Dense(outputs + own, recipe.response)
        self.sense_shared = Dense(shared, recipe.response)
        # The response starts at zero: through this layer, or else through its weight.
        self.respond = Dense(recipe.response, recipe.response, 2 * outputs, zero=response != 0)
        self.response = nn.Parameter(torch.tensor(response))

    def prepare(self, shared: Tensor, context: Tensor) -> dict[str, Tensor]:
        """Returns the arguments of `forward` that all members share."""
        prepared = {"encoded": self.encode_shared(patchify(shared, self.patch)), "context": context}
        return prepared | {"sensed": self.sense_shared(shared)} if self.responds else prepared

    def forward(self, own: Tensor, encoded: Tensor, context: Tensor, sensed: Tensor | None = None) -> Tensor:
        """Returns the decoded field plus the state response, which is affine in the member's own field."""
        hidden = self.encode(patchify(own, self.patch), skip=encoded).float()
        for block in self.encoding:
            hidden = block(hidden, context)
        hidden = self.widen(hidden).float()
        for block in self.decoding:
            hidden = block(hidden, context)
        decoded = unpatchify(self.restore(noise_norm(hidden, *self.norm)), self.patch).float()
        if not self.responds:
            return decoded

        gain, shift = self.respond(functional.gelu(self.sense(decoded, own, skip=sensed))).float().chunk(2, -1)
        state_response = torch.addcmul(shift, gain, own[..., : decoded.shape[-1]])
        return torch.addcmul(decoded, state_response, self.response)
