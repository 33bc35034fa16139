"""PWTC: wavelet scales with the Coriolis force, attention over depth, a ConvGRU, and advection and diffusion."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.emulation.latlon import patchify, unpatchify
from esmcomponents.ocean.phyoceancast.recipe import Physics
from esmcomponents.ocean.phyoceancast.wavelets import Wavelet, in_time
from esmdriver.grids.shapes import Grid
from esmkernels.attention import attend_columns
from esmkernels.axial import Axial
from esmkernels.layers import Dense


class WaveletScales(nn.Module):
    """PWTC's separation of scales: a learned filter in wavenumber, and then a network for each wavelet scale."""

    def __init__(self, shape: Sequence[int], width: int, count: int) -> None:
        super().__init__()
        rows, columns = shape
        self.north = nn.Parameter(torch.zeros(width, rows, 1))
        self.east = nn.Parameter(torch.zeros(width, 1, columns // 2 + 1))
        self._wavelets = [Wavelet(rows // 2**k, columns // 2**k) for k in range(count)]
        self.networks = nn.ModuleList(Dense(8 * width, 2 * width, 8 * width) for _ in range(count))

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each of the two frames of `(batch, 2, row, column, channel)`, refined."""
        spectrum = torch.fft.rfft2(frames.float().movedim(-1, 2).contiguous()) * (1 + self.north + self.east)
        first, second = torch.fft.irfft2(spectrum).unbind(1)
        bands = torch.cat(in_time(first, second), 1).movedim(1, -1).contiguous()
        total, difference = self._refine(bands, level=0).chunk(2, -1)
        return in_time(total, difference)

    def _refine(self, x: Tensor, level: int) -> Tensor:
        """Splits `x` into bands, updates them, does the same to the coarse band, and merges them again."""
        if level == len(self.networks):
            return x
        width = x.shape[-1]
        bands = self._wavelets[level].split(x)
        bands = self.networks[level](bands, skip=bands)
        coarse = self._refine(bands[..., :width], level + 1)
        return self._wavelets[level].merge(torch.cat([coarse, bands[..., width:]], -1))


class DepthAttention(nn.Module):
    """PWTC's coupling in the vertical: the levels of each column attend to each other."""

    decay: Tensor  # An encoding of each level's depth, by exponentials with scales from 10 m to 2 km.

    def __init__(self, settings: Physics, depth: Sequence[float], variables: int) -> None:
        super().__init__()
        self.heads = settings.depth_heads
        self.neighbours = Dense(3 * variables, settings.depth_width)
        self.levels = nn.Parameter(0.1 * torch.randn(len(depth), settings.depth_width))
        self.strength = nn.Parameter(torch.tensor(0.5))  # Gamma.
        self.out = Dense(len(depth) * settings.depth_width, settings.width)
        scales = torch.logspace(1, 3.3, settings.depth_width)
        self.register_buffer("decay", torch.exp(-torch.tensor(depth)[:, None] / scales), persistent=False)

    def forward(self, columns: Tensor, skip: Tensor) -> Tensor:
        """Adds to `skip` what it makes of `(batch, row, column, level, variable)`."""
        padded = functional.pad(columns, (0, 0, 1, 1))
        above = padded[..., :-2, :]
        below = padded[..., 2:, :]
        mixed = self.neighbours(torch.cat([above, columns, below], -1))
        attended = attend_columns(mixed, self.levels + self.decay, self.strength, self.heads)
        return self.out(attended.flatten(-2), skip=skip)


class ConvGru(nn.Module):
    """PWTC's coupling in time: a gated recurrent unit whose inputs pass through small convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.near_input = Axial(width, 3)
        self.near_memory = Axial(width, 3)
        self.near_kept = Axial(width, 3)
        self.update = Dense(2 * width, width)
        self.reset = Dense(2 * width, width)
        self.candidate = Dense(2 * width, width)

    def forward(self, frames: Sequence[Tensor]) -> list[Tensor]:
        """Returns the memory after each frame."""
        memory = torch.zeros_like(frames[0])
        memories = []
        for frame in frames:
            given = self.near_input(frame)
            recalled = self.near_memory(memory)
            kept = self.near_kept(self.reset(given, recalled).sigmoid() * memory)
            candidate = self.candidate(given, kept).float().tanh()
            update = self.update(given, recalled).float().sigmoid()
            memory = torch.lerp(memory, candidate, update)
            memories.append(memory)
        return memories


class AdvectionDiffusion(nn.Module):
    """PWTC's physical step: -u . grad + k Laplacian + S, with a weight for each term in each cell.

    The stencils are learned, and start as central differences.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        slope = [-0.5, 0, 0.5]
        curvature = [0.25, -0.5, 0.25]
        zeros = [0.0, 0.0, 0.0]
        self.north = _stencil(width, north=slope, east=zeros)
        self.east = _stencil(width, north=zeros, east=slope)
        self.laplacian = _stencil(width, north=curvature, east=curvature)
        self.source = Dense(width, width, width)
        self.region = Dense(width, 5)  # Each cell's velocity, and the logits of its three weights.

    def forward(self, x: Tensor) -> Tensor:
        """Returns `x` after one step."""
        u, v, *logits = self.region(x).float().movedim(-1, 0).contiguous()[..., None]
        advection, diffusion, source = torch.stack(logits).softmax(0)
        stepped = torch.addcmul(x, self.east(x), -advection * u.tanh())
        stepped.addcmul_(self.north(x), -advection * v.tanh())
        stepped.addcmul_(self.laplacian(x), diffusion)
        stepped.addcmul_(self.source(x), source)
        return stepped


def _stencil(width: int, north: list[float], east: list[float]) -> Axial:
    layer = Axial(width, 3)
    layer.weight.data[:] = torch.tensor([north, east])[..., None]
    return layer


class PhysicsModule(nn.Module):
    """The paper's PWTC, which joins the parts above and adds a Coriolis term."""

    coriolis: Tensor  # The sine of the latitude.

    def __init__(self, settings: Physics, grid: Grid, fields: Sequence[Variable], features: int) -> None:
        super().__init__()
        width = settings.width
        depth = next((field.depth for field in fields if field.depth), None)
        self._levels = [field.levels for field in fields]
        self._layered = [k for k, field in enumerate(fields) if depth and field.depth == depth]
        self._currents = [k for k, field in enumerate(fields) if field.name in ("uo", "vo")]

        self.enter = Dense(sum(self._levels), width)
        self.enter_features = Dense(features, width)
        self.scales = WaveletScales(grid.shape, width, settings.scales)
        self.turn = Dense(sum(self._levels[k] for k in self._currents), width) if self._currents else None
        self.turn_weight = nn.Parameter(torch.tensor(1.0))  # Beta, times twice the Earth's rate of rotation.
        self.depth = DepthAttention(settings, depth, len(self._layered)) if depth else None
        self.times = nn.Parameter(0.1 * torch.randn(2, width))  # An embedding for each of the two frames.
        self.memory = nn.ModuleList(ConvGru(width) for _ in range(settings.memory))
        self.evolve = nn.ModuleList(AdvectionDiffusion(width) for _ in range(settings.scales + 1))
        self.pool = nn.ModuleList(Dense(4 * width, width) for _ in range(settings.scales))
        self.spread = nn.ModuleList(Dense(width, 4 * width) for _ in range(settings.scales))
        self.leave = Dense(width, features)
        sin_latitude = torch.tensor(grid.xyz[:, 2], dtype=torch.float32).view(*grid.shape, 1)
        self.register_buffer("coriolis", sin_latitude, persistent=False)

    def forward(self, frames: Tensor, features: Tensor) -> Tensor:
        """Adds to `features` what it makes of `(batch, 2, row, column, channel)`."""
        hidden = self.enter(frames) + self.enter_features(features)[:, None]
        sequence = []
        for frame, x, time in zip(frames.unbind(1), self.scales(hidden), self.times):
            x = x + time
            variables = frame.split(self._levels, -1)
            if self.turn:
                currents = self.turn(torch.cat([variables[k] for k in self._currents], -1))
                x = torch.addcmul(x, currents, self.turn_weight * self.coriolis)
            if self.depth:
                x = self.depth(torch.stack([variables[k] for k in self._layered], -1), skip=x)
            sequence.append(x)
        for layer in self.memory:
            sequence = layer(sequence)
        return self.leave(self._pyramid(sequence[-1], level=0), skip=features)

    def _pyramid(self, x: Tensor, level: int) -> Tensor:
        """The sum of a physical step at this resolution and at each coarser one."""
        evolved = self.evolve[level](x)
        if level == len(self.pool):
            return evolved
        coarse = self._pyramid(self.pool[level](patchify(x, 2)).float(), level + 1)
        return evolved + unpatchify(self.spread[level](coarse), 2)
