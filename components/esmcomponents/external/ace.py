"""`ace`: a stepper checkpoint of Ai2's `fme`, such as ACE2, Samudra or SamudrACE. Its variables keep their names."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from torch import Tensor
from torch.overrides import TorchFunctionMode

from esmcomponents.external.arrangement import Arrangement
from esmcomponents.external.checkpoint import load_stepper
from esmdriver import files
from esmdriver.clock import Duration
from esmdriver.component import Export, Import, Setup, Spec, Tensors
from esmdriver.errors import InputError, suggest
from esmdriver.fields import AS_STORED, FIELDS, field_of
from esmdriver.grids.shapes import Healpix
from esmdriver.namelist.sources import FileSettings
from esmdriver.namelist.values import AnySource, ComponentSettings, LocalPath, Several
from esmdriver.sources.archive import Archive
from esmdriver.step import Step
from esmkernels import noise

# Our fields, under the names that Ai2's datasets give them.
KNOWN = {
    "t2m": "TMP2m",
    "u10": "UGRD10m",
    "v10": "VGRD10m",
    "msl": "PRMSL",
    "olr": "ULWRFtoa",
    "ssh": "zos",
    "sic": "ocean_sea_ice_fraction",
}
ICE = "sea_ice_fraction"
CORRECTOR = "corrector/"


class _Part:
    """One stepper, which takes `count` steps in each of ours."""

    def __init__(self, stepper: Any, forcing: list[str], count: int) -> None:
        from fme.ace.requirements import DataRequirements

        self.stepper, self.count, self.info = stepper, count, stepper.training_dataset_info
        derived = stepper.config.derived_forcings.update_requirements(DataRequirements(sorted(forcing), count + 1))
        self.forcing: list[str] = sorted(derived.names)
        self.state, self.made = sorted(stepper.prognostic_names), sorted(stepper.out_names)


class Ace:
    class Settings(ComponentSettings):
        checkpoint: LocalPath = Field(description="as fme's training wrote it")
        initial: Several[AnySource] = Field(min_length=1, description="for each variable, the first source that has it")
        exports: dict[str, str] = Field({}, description="more of our fields, each with the checkpoint's name for it")

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self._stepper = stepper = load_stepper(settings.checkpoint, setup.device)
        if hasattr(stepper, "atmosphere"):
            config = stepper.config
            self._parts = [
                _Part(stepper.ocean, config.ocean_forcing_window_names, 1),
                _Part(stepper.atmosphere, config.atmosphere_forcing_window_names, stepper.n_inner_steps),
            ]
        else:
            names = {*stepper.config.input_only_names, *stepper.config.step.next_step_input_names}
            self._parts = [_Part(stepper, list(names), 1)]
        lead = self._parts[0]
        if lead.stepper.n_ic_timesteps != 1:
            raise InputError(f"{settings.checkpoint} starts from several frames, which 'type: ace' does not support.")
        self._cells = self._arrangement(settings)
        self._owner = {name: part for part in self._parts[::-1] for name in part.made}
        self._wet = {name: self._mask(part, name) for name, part in self._owner.items()}
        self._wet_on_device = {name: wet.to(setup.device) for name, wet in self._wet.items()}
        self._fields = self._our_fields(settings)
        times = {name: part.count for part in self._parts for name in part.forcing}
        needed = {name: self._mask(part, name) for part in self._parts for name in part.forcing}
        imports = [
            Import(name, self._units(name), [(k / count,) * 2 for k in range(count + 1)], wet=needed[name].numpy())
            for name, count in times.items()
        ]
        # An atmosphere alone takes its sea from an ocean model, if the run has one.
        self._surface = stepper.surface_temperature_name if len(self._parts) == 1 else None
        if self._surface in times:
            imports += [Import(name, FIELDS[name].units, [(0, 0)], optional=True) for name in ("sst", "sic")]
            imports.append(Import("sea", "1", [(0, 0)], optional=True, cover_of="sst"))
        wet = np.any([self._wet[name].cpu().numpy() for name in lead.made], 0)
        self.spec = Spec(
            self._cells.grid,
            wet,
            Duration(seconds=round(lead.info.timestep.total_seconds())),
            imports,
            [self._export(name, parts) for name, parts in self._fields.items()],
            initial=[
                Import(name, self._units(name), [(0, 0)], wet=self._wet[name].numpy())
                for name in dict.fromkeys(name for part in self._parts for name in part.state)
            ],
            initial_sources=settings.initial,
            about=f"The fme checkpoint {Path(settings.checkpoint).name}. Its makers say what it was trained on.",
            inputs={settings.checkpoint: files.checksum(Path(settings.checkpoint))},
        )

    def _arrangement(self, settings: Settings) -> Arrangement:
        """Older checkpoints, ACE2's among them, do not hold their coordinates. Their initial state does."""
        info = self._parts[0].info
        if not (coordinates := info.get_state()["horizontal_coordinates"]):
            source, name = settings.initial[0], self._parts[0].state[0]
            found = Archive(source).layouts(field_of(name, AS_STORED)) if isinstance(source, FileSettings) else []
            shape = tuple(found[0].sizes[dim] for dim in found[0].space.dims) if found else ()
            if shape != tuple(info.img_shape):
                raise InputError(
                    f"{settings.checkpoint} has no coordinates, so the first source under 'initial' must hold {name} "
                    f"on the model's own grid, of {' x '.join(map(str, info.img_shape))} cells."
                )
            return Arrangement(found[0].space.grid, shape, found[0].space.arrange)
        if "face" in coordinates:
            return Arrangement.of_healpix(Healpix(len(coordinates["height"])), "faces")
        return Arrangement.of_axes(coordinates["lat"].cpu().numpy(), coordinates["lon"].cpu().numpy())

    def _mask(self, part: _Part, name: str) -> Tensor:
        masks = part.info.get_state()["mask_provider"] and part.info.spatial_mask_provider
        mask = masks.get_mask_tensor_for(name) if masks else None
        return self._cells.ours(torch.ones(self._cells.shape) if mask is None else mask.cpu()) > 0.5

    def _units(self, name: str) -> str:
        found = (part.info.variable_metadata.get(name) for part in self._parts)
        if units := next((about.units for about in found if about and about.units), None):
            return units
        if name in FIELDS:
            return FIELDS[name].units  # fme's own code takes them to be so.
        return AS_STORED

    def _our_fields(self, settings: Settings) -> dict[str, list[str]]:
        """Each export, with the variable that it is, or those that are its levels."""
        for name in settings.exports.values():
            if name not in self._owner:
                raise InputError(f"{settings.checkpoint} makes no '{name}'. {suggest(name, self._owner)}")
        fields = {name: [name] for name in self._owner if not field_of(name).layered}
        fields |= {ours: [theirs] for ours, theirs in (KNOWN | settings.exports).items() if theirs in self._owner}
        for name in (field.name for field in FIELDS.values() if field.layered):
            levels = list(itertools.takewhile(self._owner.__contains__, (f"{name}_{k}" for k in itertools.count())))
            if levels and len(self._depth(levels[0])) >= len(levels):
                fields[name] = levels
        return fields

    def _depth(self, name: str) -> list[float]:
        edges = (self._owner[name].info.get_state()["vertical_coordinate"] or {}).get("idepth", torch.zeros(1))
        return ((edges[1:] + edges[:-1]) / 2).tolist()

    def _export(self, name: str, parts: list[str]) -> Export:
        """The atmosphere of a coupled stepper is given as its mean over the ocean's step."""
        units, layered = self._units(parts[0]), field_of(name).layered
        if units == AS_STORED and name in FIELDS:
            units = "degC" if name == "thetao" else FIELDS[name].units
        wet = torch.stack([self._wet[part] for part in parts]).numpy()
        depth = tuple(self._depth(parts[0])[: len(parts)]) if layered else None
        return Export(name, units, self._owner[parts[0]].count > 1, depth, wet if layered else wet[0])

    def _frames(self, made: Tensors, step: Step) -> Tensors:
        return {
            name: torch.stack([made[part] for part in parts], 2) if field_of(name).layered else made[parts[0]]
            for name, parts in self._fields.items()
            if name in step.wanted
        }

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """What is only diagnosed starts at its mean in the training data."""
        shape, made = (len(step.members), 1, self.spec.grid.cells), dict(initial)
        for name, part in self._owner.items():
            made.setdefault(name, part.stepper.normalizer.means[name].to(step.device).float().expand(shape))
        return initial, self._frames(made, step)

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        from fme.core.device import force_cpu

        wanted = {part for name in step.wanted for part in self._fields[name]}
        numbers = {"member": torch.tensor(step.members)}

        def call(state: Tensors, inputs: Tensors, numbers: Tensors) -> Tensors:
            with _Noise(step, int(numbers["member"])):
                return self._call(state, self._with_sea(inputs), step, wanted)

        with force_cpu(step.device.type == "cpu"):
            result = step.map(call, state, inputs, numbers)
        return {key.removeprefix("state/"): x for key, x in result.items() if key.startswith("state/")}, self._frames(
            result, step
        )

    def _with_sea(self, inputs: Tensors) -> Tensors:
        """Where an ocean model has sea, its SST and ice take the place of the forcing files'."""
        if "sea" not in inputs or not self._surface:
            return inputs
        sea, water, changed = inputs["sea"] > 0, self._stepper.ocean_fraction_name, dict(inputs)
        changed[self._surface] = inputs["sst"].where(sea, inputs[self._surface])
        if "sic" in inputs and ICE in inputs:
            wet = inputs[water] + inputs[ICE]
            changed[ICE] = (wet * inputs["sic"]).where(sea, inputs[ICE])
            changed[water] = wet - changed[ICE]
        return changed

    def _call(self, state: Tensors, inputs: Tensors, step: Step, wanted: set[str]) -> Tensors:
        results = self._roll(state, inputs, step)
        out: dict[str, Tensor] = {}
        for k, part in enumerate(self._parts):
            own = results[k]
            for name in part.made:
                frames = [self._cells.ours(data[name]).where(self._wet_on_device[name], 0)[:, None] for data, _ in own]
                if name in part.state:
                    out.setdefault(f"state/{name}", frames[-1])
                if name in wanted:
                    out.setdefault(name, sum(frames[1:], frames[0]) / len(frames))
            if (kept := own[-1][1]) and kept.corrector_state:
                out |= {f"state/{CORRECTOR}{k}/{key}": x for key, x in kept.corrector_state.to_state_dict().items()}
        return out

    def _roll(self, state: Tensors, inputs: Tensors, step: Step) -> list[list[tuple[Tensors, Any]]]:
        """For each part, the data and the corrector's memory after each of its steps."""
        from fme.ace.data_loading.batch_data import BatchData, PrognosticState
        from fme.core.corrector.state import CorrectorState
        from fme.core.optimization import NullOptimization
        from fme.core.stepper_state import StepperState
        from fme.coupled.data_loading.batch_data import CoupledBatchData, CoupledPrognosticState

        dims = ["face", "height", "width"] if len(self._cells.shape) == 3 else ["lat", "lon"]
        starts, windows = [], []
        for k, part in enumerate(self._parts):
            dates = [
                step.calendar.date(step.start + (step.end - step.start) * n // part.count)
                for n in range(part.count + 1)
            ]
            time = xr.DataArray([dates], dims=["sample", "time"])
            prefix = f"{CORRECTOR}{k}/"
            kept = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
            memory = StepperState(CorrectorState.from_state_dict(kept)) if kept else None
            now = {name: self._theirs(state[name], self._wet_on_device[name]) for name in part.state}
            starts.append(PrognosticState(BatchData(now, time[:, :1], horizontal_dims=dims, stepper_state=memory)))
            forcing = {
                name: self._cells.theirs(inputs[name][:, :: (inputs[name].shape[1] - 1) // part.count])
                for name in part.forcing
            }
            # fme reads a window's length from its first variable.
            forcing = forcing or {"nothing": torch.zeros(1, part.count + 1, *self._cells.shape, device=step.device)}
            windows.append(part.stepper.forcing_deriver(BatchData(forcing, time, horizontal_dims=dims)))
        if len(self._parts) == 1:
            (result,) = self._stepper.get_prediction_generator(starts[0], windows[0], 1, NullOptimization())
            return [[(result.output, result.stepper_state)]]
        both = CoupledPrognosticState(*starts), CoupledBatchData(*windows)
        steps = list(self._stepper.get_prediction_generator(*both, NullOptimization()))
        return [
            [(own.data, own.stepper_state) for own in steps if own.realm == realm] for realm in ("ocean", "atmosphere")
        ]

    def _theirs(self, values: Tensor, wet: Tensor) -> Tensor:
        """fme has NaN on land."""
        return self._cells.theirs(values.where(wet, torch.nan))


class _Noise(TorchFunctionMode):
    """Answers this thread's `randn` with the driver's noise, so that a stochastic stepper is exact across restarts."""

    def __init__(self, step: Step, member: int) -> None:
        super().__init__()
        self._step, self._member = step, member
        self._draws: Iterator[int] = itertools.count()

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.randn, torch.randn_like):
            return result
        key = (*self._step.key, "advance", next(self._draws))
        return noise.normal(key, [self._member], self._step.start, result.shape, result.device)[0].to(result)
