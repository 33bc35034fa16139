"""`earth2studio`: one of earth2studio's prognostic models as a component."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from pydantic import Field
from rich.filesize import decimal
from torch import Tensor

from esmcomponents import geography
from esmcomponents.external.studio import dlesym, loading, packing
from esmcomponents.external.studio.declarations import Declarations, as_tuple
from esmcomponents.external.studio.inputs import COVER, OVER_LAND, Inputs
from esmcomponents.external.studio.outputs import Outputs, key_of
from esmcomponents.external.studio.replicas import Replicas
from esmdriver import hub
from esmdriver.clock import YEAR, Duration
from esmdriver.component import Import, Setup, Spec, Tensors
from esmdriver.errors import InputError
from esmdriver.namelist.values import AnySource, ComponentSettings, ModelPath, Name, Options, Several
from esmdriver.step import Step
from esmdriver.utils.tensors import prefixed, under
from esmkernels import noise
from esmkernels.layers import set_precision

INITIAL = "initial/"  # Marks the initial fields in the state, which the first step consumes.
MEMORY = "memory/"  # Marks all else that the model keeps between its steps.
LONGEST_RUN = 290 * YEAR  # earth2studio counts lead times in nanoseconds, in 64 bits.

log = logging.getLogger("esmdriver")


class Earth2Studio:
    """A published model from NVIDIA's earth2studio, such as DLESyM. It needs the extra `esmdriver[earth2studio]`.

    earth2studio's own code steps it, one member at a time.
    """

    class Settings(ComponentSettings):
        model: Name = Field(description="the name of a class in `earth2studio.models.px`, such as `DLESyMOcean`")
        package: ModelPath | None = Field(None, description="the folder of its files; by default, the published one")
        options: Options = Field({}, description="arguments of the class's `load_model`, such as `version`")
        initial: Several[AnySource] = Field(min_length=1, description="for each variable, the first source that has it")

    @classmethod
    def fetch(cls, settings: Settings) -> list[str]:
        """Loads the model, since only its loader knows which files it needs. Returns a line about them."""
        loaded = loading.load(settings.model, settings.package, settings.options)
        line = f"{loaded.package}: {len(loaded.inputs)} files for {settings.model}, {decimal(loaded.size)}"
        return [f"{line}, commit {hub.commit_of(loaded.package)}" if hub.is_on_hub(loaded.package) else line]

    def __init__(self, settings: Settings, setup: Setup) -> None:
        if setup.calendar.name not in ("standard", "proleptic_gregorian"):
            raise InputError(f"{settings.model} knows only real dates. Give the run 'calendar: standard'.")
        self._name = settings.model
        loaded = loading.load(settings.model, settings.package, settings.options)
        model = loaded.model.to(setup.device)
        self._declared = declared = Declarations(model, settings.model)
        grid = declared.arrangement.grid

        is_dlesym = dlesym.is_dlesym(model)
        sea = dlesym.sea_of(model, declared.arrangement) if is_dlesym else geography.sea(grid)
        spacing = dlesym.SAMPLE_SPACING if is_dlesym else None
        self._initial = Inputs(declared.inputs, grid, declared.step, declared.delay, spacing, fills_land=is_dlesym)
        self._forcing = Inputs(declared.forcing, grid, declared.step, declared.delay, spacing, fills_land=is_dlesym)
        self._outputs = Outputs(declared, sea, fills_land=is_dlesym)

        self._fused = dlesym.fuse_networks(model, setup.device) if is_dlesym else []
        asked = setup.plain_precision if setup.precision == "auto" else setup.precision
        precisions = [set_precision(core, asked, setup.device) for core in self._fused]
        self._array_backend = "torch" if is_dlesym else "auto"  # On a GPU, `auto` wraps tensors as cupy's arrays.
        # Other stochastic models draw from torch's global generator, which all threads share.
        is_independent = is_dlesym or not getattr(model, "stochastic", False)
        self._replicas = Replicas(model, is_independent and setup.device.type == "cpu", shared=self._fused)

        outputs = self._outputs.variables.values()
        self._ocean_fields = [variable for variable in outputs if variable.field.marine]
        is_ocean = len(self._ocean_fields) == len(outputs)
        self._takes_sst = not is_dlesym and not is_ocean and "sst" in self._outputs.variables
        imports = self._imports(sea)
        self.spec = Spec(
            grid=grid,
            wet=sea if is_ocean else np.ones_like(sea),
            step=Duration(seconds=declared.step),
            imports=imports,
            exports=self._outputs.exports(),
            frames=declared.frames,
            initial=self._initial.imports(sea),
            initial_sources=settings.initial,
            about=(
                f"{settings.model} of earth2studio {version('earth2studio')}, from {loaded.package}. "
                "Its publisher says what it was trained on."
            ),
            inputs=loaded.inputs,
            precision=precisions[0] if precisions else None,
            differentiable=False,
            goes_first=all(end <= 0 for need in imports for _, end in need.when),
        )

    def _imports(self, sea: np.ndarray) -> list[Import]:
        """Returns the forcing, and the fields that the model takes only if another model offers them."""
        imports = self._forcing.imports(sea)
        imports += [replace(need, name=need.name + OVER_LAND, optional=True) for need in imports if need.fill]
        if self._takes_sst:
            imports.append(Import("sst", "K", [(0, 0)], optional=True))
            imports.append(Import("sst" + COVER, "1", [(0, 0)], optional=True, cover_of="sst"))
        return imports

    def try_kernels(self) -> None:
        """Makes each kernel that the networks need compile, and pass its test."""
        for core in self._fused:
            core.try_kernels(math.isqrt(self.spec.grid.cells // 12))

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the initial fields as the state. The model's own `initialize` is already its first step."""
        members = len(step.members)
        state = {}
        latest = {}
        for number, slot in enumerate(self._declared.inputs):
            values = self._initial.values(slot, initial).expand(members, -1, -1, -1)
            state[f"{INITIAL}{number}"] = packing.hide_gaps(values)
            for variable, frame in zip(slot.variables, values[:, -1:].unbind(2)):
                latest[variable.name] = frame / variable.factor

        nothing = torch.zeros(members, 1, self.spec.grid.cells, device=step.device)
        start = {key_of(own): latest.get(name, nothing) * own.factor for name, own in self._outputs.variables.items()}
        state |= {key_of(variable): packing.hide_gaps(start[key_of(variable)]) for variable in self._ocean_fields}
        return state, self._outputs.frames(start, step.wanted)

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Steps each member, and returns the new state and the wanted exports."""
        from earth2studio.utils.cupy import backend

        elapsed = step.start - step.run_start
        if elapsed > LONGEST_RUN:
            raise InputError(f"{self._name} cannot run for over 290 years. Start a new run from this one's restart.")
        declared = self._declared
        origin = np.datetime64(step.run_start - declared.delay, "s")
        is_first = elapsed == 0
        forcing_slots = declared.forcing if is_first else declared.new_forcing()
        forcing = {str(number): self._forcing.values(slot, inputs) for number, slot in enumerate(forcing_slots)}
        if is_first:
            coordinates = [slot.coordinates(origin, 0) for slot in declared.inputs]
        else:
            coordinates = [slot.coordinates(origin, elapsed - declared.step) for slot in declared.outputs]
        coordinates += [slot.coordinates(origin, elapsed) for slot in forcing_slots]
        sea_surface = {name: inputs[name] for name in ("sst", "sst" + COVER) if self._takes_sst and name in inputs}
        first_seed = _first_seed(step)

        def advance_member(state: Tensors, forcing: Tensors, sea_surface: Tensors, numbers: Tensors) -> Tensors:
            member = int(numbers["member"])
            fields = self._own_fields(state, sea_surface, is_first)

            def call() -> dict[str, Tensor]:
                values = [*fields, *forcing.values()]
                with backend(self._array_backend):
                    arrays = [declared.to_array(own.clone(), labels) for own, labels in zip(values, coordinates)]
                    return self._call(arrays, state, first_seed + member if is_first else None, step.device)

            result = call()
            if member == 0 and elapsed == declared.step:
                self._warn_unless_same(result, call())
            return result

        new_state = step.map(advance_member, state, forcing, sea_surface, {"member": torch.tensor(step.members)})
        if elapsed == declared.step and step.members[:2] == range(2):
            self._warn_if_members_agree(new_state)
        return new_state, self._outputs.frames(new_state, step.wanted)

    def fields_in(self, state: Tensors, step: Step) -> Tensors:
        """Returns the variables that the model's next step starts from."""
        places = self._places(state).items()
        return {name: packing.show_gaps(state[key][place]) / factor for name, (key, place, factor) in places}

    def add_to_state(self, state: Tensors, increments: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the state with increments of some variables. Their gaps stay as they are."""
        changed = dict(state)
        places = self._places(state)
        for name, increment in increments.items():
            key, place, factor = places[name]
            changed[key] = changed[key].clone()
            changed[key][place] += (increment.nan_to_num(0) * factor).to(changed[key].dtype)
        return changed, {}

    def _places(self, state: Tensors) -> dict[str, tuple[str, tuple[Any, ...], float]]:
        """Returns each prognostic export's key in the state, its index there, and the factor to the model's units."""
        places: dict[str, tuple[str, tuple[Any, ...], float]] = {}
        for number, slot in enumerate(self._declared.inputs):
            for position, variable in enumerate(slot.variables):
                own = self._outputs.variables.get(variable.name)
                if own and f"{INITIAL}{number}" in state:
                    places[own.name] = f"{INITIAL}{number}", np.s_[:, :, position], variable.factor
                elif own:
                    places[own.name] = key_of(own), np.s_[:, :], own.factor
        return places

    def _own_fields(self, state: Tensors, sea_surface: Tensors, is_first: bool) -> list[Tensor]:
        """Returns the initial fields or the last outputs. An atmosphere's own SST gives way to an ocean model's."""
        if is_first:
            slots = self._declared.inputs
            fields = [packing.show_gaps(state[f"{INITIAL}{number}"]) for number in range(len(slots))]
        else:
            slots = self._declared.outputs
            fields = self._outputs.restored(state)
        for slot, values in zip(slots, fields):
            names = [variable.name for variable in slot.variables]
            if sea_surface and "sst" in names:
                own = values[:, -1, names.index("sst")]
                is_sea = (sea_surface["sst" + COVER][:, 0] > 0) & own.isfinite()
                own.copy_(sea_surface["sst"][:, 0].where(is_sea, own))
        return fields

    def _call(self, arrays: Sequence[Any], state: Tensors, seed: int | None, device: torch.device) -> dict[str, Tensor]:
        """Takes one member through a step, which is its first if it has a `seed`. Returns its new state."""
        try:
            with self._replicas.borrowed() as model:
                if seed is None:
                    outputs, memory = model.step(*arrays, state=packing.unpack(under(MEMORY, state)))
                else:
                    if getattr(model, "stochastic", False):
                        model.set_rng(seed, reset=True)
                    outputs, memory = model.initialize(*arrays)
                packed = packing.pack(memory, device)
        except packing.CannotBeStored as error:
            raise InputError(f"{self._name} cannot be restarted, and so is refused: its state holds {error}.") from None
        values = [self._declared.from_array(array).to(device) for array in as_tuple(outputs)]
        before = {variable.name: self._outputs.values(variable, state)[:, -1] for variable in self._ocean_fields}
        return self._outputs.stored(values, before) | prefixed(MEMORY, packed)

    def _warn_if_members_agree(self, state: Tensors) -> None:
        if all(values[0].equal(values[1]) for values in state.values()):
            log.warning(
                "The members of %s are identical after two steps, since it takes no noise. For an ensemble, start a "
                "new run with 'ensemble.perturb'.",
                self._name,
            )

    def _warn_unless_same(self, result: Tensors, again: Tensors) -> None:
        if not all(values.equal(again[key]) or values.isnan().any() for key, values in result.items()):
            log.warning(
                "%s gives another result each time that it takes the same step. So this run is not bit-identical "
                "across restarts, and a twin will not share its noise.",
                self._name,
            )


def _first_seed(step: Step) -> int:
    """Returns member 0's seed. The others count on from it, since torch keeps too few bits for a hash of each."""
    draw = noise.Draw((*step.key, "seed"), members=[0], time=0, count=0)
    return int(draw.philox_key[0]) % 2**30
