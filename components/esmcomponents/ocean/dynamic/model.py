"""`dynamic`: the slab and the tropical dynamics as one component."""

from dataclasses import replace

import torch
from torch import Tensor

from esmcomponents.normals import Normals
from esmcomponents.ocean.dynamic import bursts
from esmcomponents.ocean.dynamic.currents import Currents
from esmcomponents.ocean.dynamic.stress import WINDS, stress_of
from esmcomponents.ocean.dynamic.surface import Gains
from esmcomponents.ocean.dynamic.waves import Mode
from esmcomponents.ocean.slab import physics
from esmcomponents.ocean.slab.model import Part, Slab
from esmcomponents.ocean.slab.weather import red_noise
from esmcomponents.seasons import seasonal
from esmdriver.clock import YEAR
from esmdriver.component import Export, Import, Setup, Tensors
from esmdriver.step import Step
from esmkernels.transfer import to_device

FLOWING = ("ssh", "uo", "vo")
ABOUT = (
    "The slab ocean with linear wind-driven dynamics within 30 degrees of the equator, fitted to 1982-1992. "
    "Its El Nino is a response to the winds that it is given, and no forecast. "
    "Its ensemble spread comes from synthetic weather."
)


class Dynamic(Slab):
    """The slab with tropical waves, currents and upwelling, so that real winds give it El Nino. It needs no weights."""

    # run/calibrate_dynamic.py fits the mode's depth and the gains.
    MODE = Mode(speed=2.3, depth=85, memory=1.5 * YEAR)
    GAINS = Gains(thermocline=4.32, advection=0.84, upwelling=0.79)
    INSTANTS = Slab.INSTANTS | set(FLOWING)

    def __init__(self, settings: Slab.Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        slab = self.spec
        self._currents = Currents(slab.grid, slab.wet, self.MODE, self.GAINS, setup.device)
        self._normal_winds = Normals(WINDS, slab.grid, slab.wet, setup)
        self._normal_sst = Normals(["sst"], slab.grid, slab.wet, setup)
        self._bursts = bursts.Bursts(self._currents.basins, settings.weather)
        tropics = self._currents.wet
        self.spec = replace(
            slab,
            imports=[Import("u10", "m s-1"), Import("v10", "m s-1"), *slab.imports],
            exports=[
                *slab.exports,
                Export("ssh", "m", wet=tropics),
                *(Export(name, "m s-1", depth=physics.DEPTH[:1], wet=tropics[None]) for name in ("uo", "vo")),
            ],
            about=ABOUT,
            member_bytes=slab.member_bytes + 50 * self._currents.size,
        )

    def _first_state(self, step: Step) -> Tensors:
        """The waves start as they are in the climatology."""
        members = len(step.members)
        return {
            **super()._first_state(step),
            "bursts": step.noise("bursts", *bursts.Bursts.shape),
            "waves": torch.zeros(members, self._currents.size, device=step.device),
            "stress": torch.zeros(members, 2 * self._currents.basins.cells, device=step.device),
        }

    def _drivers(self, inputs: Tensors, step: Step, parts: list[Part]) -> Tensors:
        stress = torch.stack(torch.broadcast_tensors(*stress_of({name: inputs[name][:, 0] for name in WINDS})), 1)
        normal = to_device(torch.stack(stress_of(self._normal_winds.read(step.start, step.end)), 1), step.device)
        normal_sst = torch.stack([self._normal_sst.read(part.start, part.start)["sst"] for part in parts], 1)
        return {
            **super()._drivers(inputs, step, parts),
            "stress": self._currents.onto_basins(stress - normal),
            "normal_sst": to_device(normal_sst, step.device),
            "burst_noise": step.noise("bursts", len(parts), *bursts.Bursts.shape),
        }

    def _transported(self, state: Tensors, drivers: Tensors, part: Part) -> tuple[Tensors, list[Tensor]]:
        currents = self._currents
        gusts = red_noise(state["bursts"], drivers["burst_noise"][:, part.number], part.seconds / bursts.MEMORY)
        stress = self._bursts.stress(gusts) + drivers["stress"].T
        before = state["waves"].T[None].contiguous()
        after = currents.advance(before, stress, part.seconds)
        anomaly = state["thetao"][:, 0, 0].float() - drivers["normal_sst"][:, part.number]
        heating = currents.heating(before, after, stress, anomaly, part.seconds)
        return {"bursts": gusts, "waves": after[0].T, "stress": stress[0].T}, heating

    def _instants(self, state: Tensors, wanted: frozenset[str], step: Step) -> dict[str, Tensor]:
        frames = super()._instants(state, wanted, step)
        if wanted & set(FLOWING):
            departures = self._currents.fields(state["waves"].T[None], state["stress"].T[None])
            ssh, uo, vo = (departures + seasonal(self._currents.normal_fields, step.calendar.phase(step.end))).split(
                1, 1
            )
            frames |= {name: x for name, x in zip(FLOWING, (ssh, uo[:, None], vo[:, None])) if name in wanted}
        return frames
