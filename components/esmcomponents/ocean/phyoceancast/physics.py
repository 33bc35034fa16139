"""PWTC: wavelet scales with the Coriolis force, attention over depth, a ConvGRU, and advection and diffusion."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.emulation.latlon import patches, unpatched
from esmcomponents.ocean.phyoceancast.recipe import Physics
from esmcomponents.ocean.phyoceancast.wavelets import Wavelet, in_time
from esmdriver.grids.shapes import Grid
from esmkernels.attention import attend_columns
from esmkernels.axial import Axial
from esmkernels.layers import Dense


class Scales(nn.Module):
    """A learned filter in wavenumber, and then a network of its own for each scale of the wavelet transform."""

    def __init__(self, shape: Sequence[int], width: int, count: int) -> None:
        super().__init__()
        rows, columns = shape
        self.north = nn.Parameter(torch.zeros(width, rows, 1))
        self.east = nn.Parameter(torch.zeros(width, 1, columns // 2 + 1))
        self._wavelets = [Wavelet(rows >> k, columns >> k) for k in range(count)]
        self.networks = nn.ModuleList(Dense(8 * width, 2 * width, 8 * width) for _ in range(count))

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        spectrum = torch.fft.rfft2(frames.float().movedim(-1, 2).contiguous()) * (1 + self.north + self.east)
        first, second = torch.fft.irfft2(spectrum).unbind(1)
        bands = torch.cat(in_time(first, second), 1).movedim(1, -1).contiguous()
        return in_time(*self._refined(bands, 0).chunk(2, -1))

    def _refined(self, x: Tensor, level: int) -> Tensor:
        if level == len(self.networks):
            return x
        bands, width = self._wavelets[level].split(x), x.shape[-1]
        bands = self.networks[level](bands, skip=bands)
        coarse = self._refined(bands[..., :width], level + 1)
        return self._wavelets[level].merge(torch.cat([coarse, bands[..., width:]], -1))


class DepthAttention(nn.Module):
    """The levels of each column attend to each other."""

    decay: Tensor

    def __init__(self, settings: Physics, depth: Sequence[float], variables: int) -> None:
        super().__init__()
        self.heads, self.neighbours = settings.depth_heads, Dense(3 * variables, settings.depth_width)
        self.levels = nn.Parameter(0.1 * torch.randn(len(depth), settings.depth_width))
        self.strength = nn.Parameter(torch.tensor(0.5))  # Gamma.
        self.out = Dense(len(depth) * settings.depth_width, settings.width)
        reaches = torch.logspace(1, 3.3, settings.depth_width)
        self.register_buffer("decay", torch.exp(-torch.tensor(depth)[:, None] / reaches), False)

    def forward(self, columns: Tensor, skip: Tensor) -> Tensor:
        """From `(batch, row, column, level, variable)`."""
        padded = functional.pad(columns, (0, 0, 1, 1))
        mixed = self.neighbours(torch.cat([padded[..., :-2, :], columns, padded[..., 2:, :]], -1))
        return self.out(
            attend_columns(mixed, self.levels + self.decay, self.strength, self.heads).flatten(-2), skip=skip
        )


class ConvGru(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.near_input, self.near_memory, self.near_kept = (Axial(width, 3) for _ in range(3))
        self.update, self.reset, self.candidate = (Dense(2 * width, width) for _ in range(3))

    def forward(self, frames: Sequence[Tensor]) -> list[Tensor]:
        memory, out = torch.zeros_like(frames[0]), []
        for frame in frames:
            given, near = self.near_input(frame), self.near_memory(memory)
            kept = self.near_kept(self.reset(given, near).sigmoid() * memory)
            candidate, update = self.candidate(given, kept).float().tanh(), self.update(given, near).float().sigmoid()
            out.append(memory := torch.lerp(memory, candidate, update))
        return out


class AdvectionDiffusion(nn.Module):
    """One step of -u . grad + k Laplacian + S, whose terms each cell weighs. Stencils start as central differences."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.north, self.east, self.laplacian = (Axial(width, 3) for _ in range(3))
        slope, bend, none = [-0.5, 0, 0.5], [0.25, -0.5, 0.25], [0, 0, 0]
        for layer, taps in ((self.north, [slope, none]), (self.east, [none, slope]), (self.laplacian, [bend, bend])):
            layer.weight.data[:] = torch.tensor(taps)[..., None]
        self.source, self.region = Dense(width, width, width), Dense(width, 5)

    def forward(self, x: Tensor) -> Tensor:
        u, v, *weights = self.region(x).float().movedim(-1, 0).contiguous()[..., None]
        advection, diffusion, source = torch.stack(weights).softmax(0)
        x_next = torch.addcmul(x, self.east(x), -advection * u.tanh()).addcmul_(self.north(x), -advection * v.tanh())
        return x_next.addcmul_(self.laplacian(x), diffusion).addcmul_(self.source(x), source)


class PhysicsModule(nn.Module):
    coriolis: Tensor

    def __init__(self, settings: Physics, grid: Grid, fields: Sequence[Variable], features: int) -> None:
        super().__init__()
        width, self._levels = settings.width, [field.levels for field in fields]
        depth = next((field.depth for field in fields if field.depth), None)
        self._layered = [k for k, field in enumerate(fields) if depth and field.depth == depth]
        self._currents = [k for k, field in enumerate(fields) if field.name in ("uo", "vo")]
        self.enter, self.enter_features = Dense(sum(self._levels), width), Dense(features, width)
        self.scales = Scales(grid.shape, width, settings.scales)
        self.turn = Dense(sum(self._levels[k] for k in self._currents), width) if self._currents else None
        self.turn_weight = nn.Parameter(torch.tensor(1.0))  # Beta, times twice the Earth's rate of rotation.
        self.depth = DepthAttention(settings, depth, len(self._layered)) if depth else None
        self.times = nn.Parameter(0.1 * torch.randn(2, width))
        self.memory = nn.ModuleList(ConvGru(width) for _ in range(settings.memory))
        self.evolve = nn.ModuleList(AdvectionDiffusion(width) for _ in range(settings.scales + 1))
        self.pool = nn.ModuleList(Dense(4 * width, width) for _ in range(settings.scales))
        self.spread = nn.ModuleList(Dense(width, 4 * width) for _ in range(settings.scales))
        self.leave = Dense(width, features)
        self.register_buffer("coriolis", torch.tensor(grid.xyz[:, 2], dtype=torch.float32).view(*grid.shape, 1), False)

    def forward(self, frames: Tensor, features: Tensor) -> Tensor:
        """Adds to `features` what it makes of `(batch, 2, row, column, channel)`."""
        hidden, combined = self.enter(frames) + self.enter_features(features)[:, None], []
        for frame, x, time in zip(frames.unbind(1), self.scales(hidden), self.times):
            x, variables = x + time, frame.split(self._levels, -1)
            if self.turn:
                currents = self.turn(torch.cat([variables[k] for k in self._currents], -1))
                x = torch.addcmul(x, currents, self.turn_weight * self.coriolis)
            combined.append(self.depth(torch.stack([variables[k] for k in self._layered], -1), x) if self.depth else x)
        for layer in self.memory:
            combined = layer(combined)
        return self.leave(self._pyramid(combined[-1], 0), skip=features)

    def _pyramid(self, x: Tensor, level: int) -> Tensor:
        evolved = self.evolve[level](x)
        if level == len(self.pool):
            return evolved
        coarse = self._pyramid(self.pool[level](patches(x, 2)).float(), level + 1)
        return evolved + unpatched(self.spread[level](coarse), 2)
