"""The Factorized Dynamics Operator (the paper's equations 51 to 55)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmcomponents.ocean.emulation.latlon import patches, unpatched
from esmcomponents.ocean.oceanflow.recipe import Recipe, Shape
from esmkernels.axial import Axial
from esmkernels.factors import gated_mix
from esmkernels.layers import Dense, noise_norm

COUPLING = 0.1  # Beta: how far the matrix that mixes the factors may be from the identity.


class Block(nn.Module):
    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(recipe.context, 4 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        self.spatial, self.induce = Axial(width, recipe.kernel), Dense(width, width)
        self.evolve = Axial(width, recipe.kernel, activated=True)
        self.coupling = nn.Parameter(torch.zeros(recipe.factors, recipe.factors))
        self.gate, self.integrate = Dense(width, recipe.factors), Dense(width, width)
        self.channel = Dense(width, recipe.expansion * width, width)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        gain, shift, channel_gain, channel_shift = self.modulation(context).chunk(4, -1)
        modulated = noise_norm(hidden, gain, shift)
        factors = self.evolve(self.induce(self.spatial(modulated)))
        mixing = torch.eye(len(self.coupling), device=hidden.device) + COUPLING * self.coupling.tanh()
        hidden = self.integrate(gated_mix(factors, softmax(self.gate(modulated)), mixing), skip=hidden)
        return self.channel(noise_norm(hidden, channel_gain, channel_shift), skip=hidden)


def softmax(x: Tensor) -> Tensor:
    """Over a short last axis, for which torch's own is slow."""
    return x.flatten(0, -2).T.contiguous().softmax(0).T.reshape(x.shape)


class Operator(nn.Module):
    """The input comes in two parts: each member's own, whose first channels match the outputs, and a shared one.

    Both enter through linear maps, so `prepare` does the shared part's work once for all members.
    """

    def __init__(self, recipe: Recipe, shape: Shape, own: int, shared: int, outputs: int, response: float) -> None:
        super().__init__()
        (first, second), area = shape.widths, recipe.patch**2
        self.patch = recipe.patch
        self.encode, self.encode_shared = Dense(area * own, first), Dense(area * shared, first)
        self.encoding = nn.ModuleList(Block(recipe, first) for _ in range(shape.blocks[0]))
        self.widen = Dense(first, second)
        self.decoding = nn.ModuleList(Block(recipe, second) for _ in range(shape.blocks[1]))
        self.norm = nn.Parameter(torch.zeros(2, 1, second))
        self.restore = Dense(second, area * outputs, zero=True)
        self.sense, self.sense_shared = Dense(outputs + own, recipe.response), Dense(shared, recipe.response)
        self.respond = Dense(recipe.response, recipe.response, 2 * outputs, zero=response != 0)
        self.response = nn.Parameter(torch.tensor(response))  # Gamma.

    def prepare(self, shared: Tensor, context: Tensor) -> dict[str, Tensor]:
        encoded = self.encode_shared(patches(shared, self.patch))
        return {"encoded": encoded, "sensed": self.sense_shared(shared), "context": context}

    def forward(self, own: Tensor, encoded: Tensor, sensed: Tensor, context: Tensor) -> Tensor:
        hidden = self.encode(patches(own, self.patch), skip=encoded).float()
        for block in self.encoding:
            hidden = block(hidden, context)
        hidden = self.widen(hidden).float()
        for block in self.decoding:
            hidden = block(hidden, context)
        decoded = unpatched(self.restore(noise_norm(hidden, *self.norm)), self.patch).float()
        gain, shift = self.respond(functional.gelu(self.sense(decoded, own, skip=sensed))).float().chunk(2, -1)
        return torch.addcmul(decoded, torch.addcmul(shift, gain, own[..., : decoded.shape[-1]]), self.response)
