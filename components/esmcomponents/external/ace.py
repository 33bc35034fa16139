"""`ace`: a stepper checkpoint of Ai2's `fme`, such as ACE2 or SamudrACE. Its variables keep their names."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from torch import Tensor
from torch.overrides import TorchFunctionMode

from esmcomponents.external.arrangement import Arrangement
from esmcomponents.external.checkpoint import load_stepper
from esmdriver import files, hub
from esmdriver.clock import Duration
from esmdriver.component import Export, Import, Setup, Spec, Tensors, add_to_fields
from esmdriver.errors import InputError, suggest
from esmdriver.fields import AS_STORED, FIELDS, field_of
from esmdriver.grids.shapes import Healpix
from esmdriver.namelist.sources import FileSettings
from esmdriver.namelist.values import AnySource, ComponentSettings, ModelPath, Several
from esmdriver.sources.archive import Archive
from esmdriver.step import Step
from esmdriver.utils.tensors import under
from esmkernels import noise
from esmkernels.elementwise import speed

# Our fields, under the names that Ai2's datasets give them.
FME_NAMES = {
    "t2m": "TMP2m",
    "u10": "UGRD10m",
    "v10": "VGRD10m",
    "msl": "PRMSL",
    "olr": "ULWRFtoa",
    "ssh": "zos",
    "sic": "ocean_sea_ice_fraction",
}
WINDS = (FME_NAMES["u10"], FME_NAMES["v10"])
ICE = "sea_ice_fraction"
STATE = "state/"  # Marks the state among a call's results.
CORRECTOR = "corrector/"  # Marks what fme's corrector remembers, within the state.
NOW = [(0, 0)]


class _Realm:
    """The stepper of an ocean or of an atmosphere, which takes `substeps` steps in each of ours."""

    def __init__(self, stepper: Any, forcing: list[str], substeps: int) -> None:
        from fme.ace.requirements import DataRequirements

        self.stepper = stepper
        self.substeps = substeps
        self.info = stepper.training_dataset_info
        needs = stepper.config.derived_forcings.update_requirements(DataRequirements(sorted(forcing), substeps + 1))
        self.forcing: list[str] = sorted(needs.names)
        self.prognostic: list[str] = sorted(stepper.prognostic_names)
        self.outputs: list[str] = sorted(stepper.out_names)
        # The driver derives a speed from the winds that it gets. Here those are means, whose speed would be too low.
        self._adds_speed = substeps > 1 and set(WINDS) <= set(self.outputs)
        if self._adds_speed:
            self.outputs.append("ws10")

    def with_speed(self, data: Tensors) -> Tensors:
        """Returns the variables of one instant, with the wind speed if that is among the outputs."""
        if not self._adds_speed:
            return data
        return {**data, "ws10": speed(*(data[name] for name in WINDS))}


@dataclass(frozen=True)
class _Substep:
    """What a realm's stepper gives after one of its steps."""

    data: Tensors
    stepper_state: Any


def _realms(stepper: Any) -> list[_Realm]:
    """The realms of a stepper, with the one whose step is ours first."""
    config = stepper.config
    if hasattr(stepper, "atmosphere"):
        return [
            _Realm(stepper.ocean, config.ocean_forcing_window_names, substeps=1),
            _Realm(stepper.atmosphere, config.atmosphere_forcing_window_names, substeps=stepper.n_inner_steps),
        ]
    forcing = {*config.input_only_names, *config.step.next_step_input_names}
    return [_Realm(stepper, list(forcing), substeps=1)]


class Ace:
    """A model from a checkpoint of Ai2's fme package, such as ACE. It needs the extra `esmdriver[ace]`.

    fme's own code steps it, one member at a time.
    """

    class Settings(ComponentSettings):
        checkpoint: ModelPath = Field(
            description="as fme's training wrote it: a path, or `hf://OWNER/NAME@REVISION/FILE`"
        )
        initial: Several[AnySource] = Field(min_length=1, description="for each variable, the first source that has it")
        exports: dict[str, str] = Field({}, description="more of our fields, each with the checkpoint's name for it")

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self._stepper = load_stepper(settings.checkpoint, setup.device)
        self._realms = _realms(self._stepper)
        lead = self._realms[0]
        if lead.stepper.n_ic_timesteps != 1:
            raise InputError(f"{settings.checkpoint} starts from several frames, which 'type: ace' does not support.")
        self._cells = self._arrangement(settings)
        # Where both realms make a variable, the first one's counts.
        self._realm_of = {name: realm for realm in reversed(self._realms) for name in realm.outputs}
        self._wet = {name: self._mask(realm, name) for name, realm in self._realm_of.items()}
        self._wet_on_device = {name: wet.to(setup.device) for name, wet in self._wet.items()}
        self._variables_of = self._exported_variables(settings)
        self._surface = self._stepper.surface_temperature_name if len(self._realms) == 1 else None

        prognostic = dict.fromkeys(name for realm in self._realms for name in realm.prognostic)
        checkpoint = hub.local_file(settings.checkpoint)
        self.spec = Spec(
            grid=self._cells.grid,
            wet=np.any([self._wet[name].numpy() for name in lead.outputs], 0),
            step=Duration(seconds=round(lead.info.timestep.total_seconds())),
            imports=self._imports(),
            exports=[self._export(name, variables) for name, variables in self._variables_of.items()],
            initial=[Import(name, self._units(name), NOW, wet=self._wet[name].numpy()) for name in prognostic],
            initial_sources=settings.initial,
            about=f"The fme checkpoint {checkpoint.name}. Its makers say what it was trained on.",
            inputs={settings.checkpoint: files.checksum(checkpoint)},
        )

    def _arrangement(self, settings: Settings) -> Arrangement:
        coordinates = self._realms[0].info.get_state()["horizontal_coordinates"]
        if not coordinates:
            return self._arrangement_of_initial_state(settings)
        if "face" in coordinates:
            return Arrangement.of_healpix(Healpix(len(coordinates["height"])), "faces")
        return Arrangement.of_axes(coordinates["lat"].cpu().numpy(), coordinates["lon"].cpu().numpy())

    def _arrangement_of_initial_state(self, settings: Settings) -> Arrangement:
        """Older checkpoints, ACE2's among them, do not hold their coordinates. Their initial state does."""
        lead = self._realms[0]
        source = settings.initial[0]
        name = lead.prognostic[0]
        shape = tuple(lead.info.img_shape)
        layouts = Archive(source).layouts(field_of(name, AS_STORED)) if isinstance(source, FileSettings) else []
        if not layouts or tuple(layouts[0].sizes[dim] for dim in layouts[0].space.dims) != shape:
            raise InputError(
                f"{settings.checkpoint} has no coordinates, so the first source under 'initial' must hold {name} "
                f"on the model's own grid, of {' x '.join(map(str, shape))} cells."
            )
        space = layouts[0].space
        return Arrangement(space.grid, shape, space.arrange)

    def _mask(self, realm: _Realm, name: str) -> Tensor:
        """The cells where a variable has values, on the CPU."""
        masks = realm.info.get_state()["mask_provider"] and realm.info.spatial_mask_provider
        mask = masks.get_mask_tensor_for(name) if masks else None
        if mask is None:
            mask = torch.ones(self._cells.shape)
        return self._cells.from_model(mask.cpu()) > 0.5

    def _units(self, name: str) -> str:
        for realm in self._realms:
            metadata = realm.info.variable_metadata.get(name)
            if metadata and metadata.units:
                return metadata.units
        if name in FIELDS:
            return FIELDS[name].units  # fme's own code takes them to be so.
        return AS_STORED

    def _imports(self) -> list[Import]:
        """Each forcing at the edges of its realm's substeps. An atmosphere alone also asks for an ocean model's sea."""
        forced = {name: realm for realm in self._realms for name in realm.forcing}
        imports = []
        for name, realm in forced.items():
            edges = [k / realm.substeps for k in range(realm.substeps + 1)]
            instants = [(edge, edge) for edge in edges]
            imports.append(Import(name, self._units(name), instants, wet=self._mask(realm, name).numpy()))
        if self._surface in forced:
            imports += [Import(name, FIELDS[name].units, NOW, optional=True) for name in ("sst", "sic")]
            imports.append(Import("sea", "1", NOW, optional=True, cover_of="sst"))
        return imports

    def _exported_variables(self, settings: Settings) -> dict[str, list[str]]:
        """Each export, with the checkpoint's variable that it is, or those that are its levels."""
        for name in settings.exports.values():
            if name not in self._realm_of:
                raise InputError(f"{settings.checkpoint} makes no '{name}'. {suggest(name, self._realm_of)}")
        exports = {name: [name] for name in self._realm_of if not field_of(name).layered}
        for ours, theirs in (FME_NAMES | settings.exports).items():
            if theirs in self._realm_of:
                exports[ours] = [theirs]
        for field in FIELDS.values():
            levels = self._levels(field.name) if field.layered else []
            if levels and len(self._depth(levels[0])) >= len(levels):
                exports[field.name] = levels
        return exports

    def _levels(self, name: str) -> list[str]:
        """The checkpoint's variables NAME_0, NAME_1 and so on."""
        numbered = (f"{name}_{k}" for k in itertools.count())
        return list(itertools.takewhile(lambda level: level in self._realm_of, numbered))

    def _depth(self, name: str) -> list[float]:
        """The middle of each layer, in the realm that makes this variable."""
        vertical = self._realm_of[name].info.get_state()["vertical_coordinate"] or {}
        edges = vertical.get("idepth", torch.zeros(1))
        return ((edges[1:] + edges[:-1]) / 2).tolist()

    def _export(self, name: str, variables: list[str]) -> Export:
        first = variables[0]
        units = self._units(first)
        if units == AS_STORED:
            units = _usual_units(name)
        mean = self._realm_of[first].substeps > 1  # A coupled atmosphere is given as its mean over the ocean's step.
        if not field_of(name).layered:
            return Export(name, units, mean, wet=self._wet[first].numpy())
        depth = tuple(self._depth(first)[: len(variables)])
        wet = torch.stack([self._wet[variable] for variable in variables]).numpy()
        return Export(name, units, mean, depth, wet)

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the initial variables as the state, and the exports. Diagnosed ones start at their training means."""
        shape = (len(step.members), 1, self.spec.grid.cells)
        values = dict(initial)
        for realm in self._realms:
            for name in realm.stepper.out_names:
                values.setdefault(name, realm.stepper.normalizer.means[name].to(step.device).float().expand(shape))
            values.update(realm.with_speed(values))
        return initial, self._frames(values, step)

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Steps each member with the driver's noise, and returns the new state and the wanted exports."""
        from fme.core.device import force_cpu

        wanted = {variable for name in step.wanted for variable in self._variables_of[name]}

        def advance_member(state: Tensors, inputs: Tensors, numbers: Tensors) -> Tensors:
            with _DriverNoise(step, int(numbers["member"])):
                substeps = self._predict(state, self._with_sea(inputs), step)
                return self._results(substeps, wanted)

        with force_cpu(step.device.type == "cpu"):
            results = step.map(advance_member, state, inputs, {"member": torch.tensor(step.members)})
        return under(STATE, results), self._frames(results, step)

    def fields_in(self, state: Tensors, step: Step) -> Tensors:
        """Returns the exports that are the checkpoint's prognostic variables."""
        held = [name for name, variables in self._variables_of.items() if all(own in state for own in variables)]
        return self._frames(state, replace(step, wanted=frozenset(held)))

    def add_to_state(self, state: Tensors, increments: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the state with increments of some exports, and the other exports that are the same variables."""
        by_variable: dict[str, Tensor] = {}
        for name, increment in increments.items():
            levels = increment.unbind(2) if field_of(name).layered else [increment]
            by_variable |= dict(zip(self._variables_of[name], levels))
        state = add_to_fields(state, by_variable)
        instants = {export.name for export in self.spec.exports if not export.mean}
        return state, {name: values for name, values in self.fields_in(state, step).items() if name in instants}

    def _frames(self, values: Tensors, step: Step) -> Tensors:
        """The wanted exports, from the checkpoint's variables."""
        frames = {}
        for name, variables in self._variables_of.items():
            if name in step.wanted:
                levels = [values[variable] for variable in variables]
                frames[name] = torch.stack(levels, 2) if field_of(name).layered else levels[0]
        return frames

    def _with_sea(self, inputs: Tensors) -> Tensors:
        """Where an ocean model has sea, its SST and ice take the place of the forcing files'."""
        if "sea" not in inputs or not self._surface:
            return inputs
        sea = inputs["sea"] > 0
        changed = dict(inputs)
        changed[self._surface] = inputs["sst"].where(sea, inputs[self._surface])
        if "sic" in inputs and ICE in inputs:
            open_water = self._stepper.ocean_fraction_name
            not_land = inputs[open_water] + inputs[ICE]
            changed[ICE] = (not_land * inputs["sic"]).where(sea, inputs[ICE])
            changed[open_water] = not_land - changed[ICE]
        return changed

    def _predict(self, state: Tensors, inputs: Tensors, step: Step) -> list[list[_Substep]]:
        """Each realm's substeps."""
        from fme.core.optimization import NullOptimization
        from fme.coupled.data_loading.batch_data import CoupledBatchData, CoupledPrognosticState

        starts = [self._initial_condition(k, state, step) for k in range(len(self._realms))]
        windows = [self._forcing_window(realm, inputs, step) for realm in self._realms]
        predict = self._stepper.get_prediction_generator
        if len(self._realms) == 1:
            (result,) = predict(starts[0], windows[0], 1, NullOptimization())
            return [[_Substep(result.output, result.stepper_state)]]
        results = list(predict(CoupledPrognosticState(*starts), CoupledBatchData(*windows), NullOptimization()))
        return [
            [_Substep(result.data, result.stepper_state) for result in results if result.realm == realm]
            for realm in ("ocean", "atmosphere")
        ]

    def _initial_condition(self, number: int, state: Tensors, step: Step) -> Any:
        """The state of the realm of that number, as fme takes it: with NaN on land."""
        from fme.ace.data_loading.batch_data import BatchData, PrognosticState
        from fme.core.corrector.state import CorrectorState
        from fme.core.stepper_state import StepperState

        data = {
            name: self._cells.to_model(state[name].where(self._wet_on_device[name], torch.nan))
            for name in self._realms[number].prognostic
        }
        corrector = under(f"{CORRECTOR}{number}/", state)
        stepper_state = StepperState(CorrectorState.from_state_dict(corrector)) if corrector else None
        time = _time_axis(step, [step.start])
        return PrognosticState(BatchData(data, time, horizontal_dims=self._dims, stepper_state=stepper_state))

    def _forcing_window(self, realm: _Realm, inputs: Tensors, step: Step) -> Any:
        """A realm's forcing at the edges of its substeps, with what fme derives from it."""
        from fme.ace.data_loading.batch_data import BatchData

        times = [step.start + (step.end - step.start) * k // realm.substeps for k in range(realm.substeps + 1)]
        forcing = {}
        for name in realm.forcing:
            stride = (inputs[name].shape[1] - 1) // realm.substeps
            forcing[name] = self._cells.to_model(inputs[name][:, ::stride])
        if not forcing:  # fme reads a window's length from its first variable.
            forcing["nothing"] = torch.zeros(1, len(times), *self._cells.shape, device=step.device)
        return realm.stepper.forcing_deriver(BatchData(forcing, _time_axis(step, times), horizontal_dims=self._dims))

    @property
    def _dims(self) -> list[str]:
        return ["face", "height", "width"] if len(self._cells.shape) == 3 else ["lat", "lon"]

    def _results(self, substeps_by_realm: list[list[_Substep]], wanted: set[str]) -> Tensors:
        """The new state and the mean of each wanted variable, in the one mapping that `Step.map` needs."""
        results: dict[str, Tensor] = {}
        for number, (realm, substeps) in enumerate(zip(self._realms, substeps_by_realm)):
            instants = [realm.with_speed(substep.data) for substep in substeps]
            for name in realm.outputs:
                wet = self._wet_on_device[name]
                frames = [self._cells.from_model(data[name]).where(wet, 0)[:, None] for data in instants]
                if name in realm.prognostic:
                    results.setdefault(STATE + name, frames[-1])
                if name in wanted:
                    results.setdefault(name, sum(frames[1:], frames[0]) / len(frames))
            stepper_state = substeps[-1].stepper_state
            if stepper_state and stepper_state.corrector_state:
                for key, values in stepper_state.corrector_state.to_state_dict().items():
                    results[f"{STATE}{CORRECTOR}{number}/{key}"] = values
        return results


def _usual_units(name: str) -> str:
    """The units of an export where the checkpoint has none, as ACE2's has not. fme's own output assumes the same."""
    from fme.ace.inference.default_metadata import get_default_variable_metadata

    if name in FIELDS:
        return "degC" if name == "thetao" else FIELDS[name].units
    metadata = get_default_variable_metadata().get(name)
    return (metadata and metadata.units) or AS_STORED


def _time_axis(step: Step, times: list[int]) -> xr.DataArray:
    return xr.DataArray([[step.calendar.date(time) for time in times]], dims=["sample", "time"])


class _DriverNoise(TorchFunctionMode):
    """Answers this thread's `randn` with the driver's noise, so that a stochastic stepper is exact across restarts."""

    def __init__(self, step: Step, member: int) -> None:
        super().__init__()
        self._step = step
        self._member = member
        self._draws: Iterator[int] = itertools.count()

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.randn, torch.randn_like):
            return result
        key = (*self._step.key, "advance", next(self._draws))
        return noise.normal(key, [self._member], self._step.start, result.shape, result.device)[0].to(result)
