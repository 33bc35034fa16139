"""`sensitivity`: how an index depends on each cell and step of the forcing, and on the initial state."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import netCDF4
import torch
import yaml
from pydantic import Field

from esmdriver import files
from esmdriver.analysis import arguments
from esmdriver.analysis.sensitivity_file import NAME, SensitivityFile
from esmdriver.coupler.exported_field import ExportedField
from esmdriver.errors import InputError, RunError, suggest
from esmdriver.history.indices import INDICES
from esmdriver.history.stream import Stream
from esmdriver.namelist.datasets import with_saved_datasets
from esmdriver.namelist.output import Diagnostic, StreamSettings, listed_diagnostics
from esmdriver.namelist.schema import CaseSettings, Namelist, load, overrides_the_stop
from esmdriver.namelist.values import Moment, Settings, date_of
from esmdriver.rundir import output_checksums, ownership
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import earlier_settings
from esmdriver.runtime import input_checks
from esmdriver.runtime.additions import added_keys, require_not_set
from esmdriver.runtime.adjoint import Adjoint, Derivatives, Objective
from esmdriver.runtime.case import FREE_KEYS, Case, CaseOptions, checked_case
from esmdriver.runtime.model_cache import ModelCache
from esmdriver.sources.archive import releasing_files
from esmdriver.utils.progress import progress
from esmkernels.threads import single_threaded

FOLDER = "sensitivity"  # It has a file for each run of a campaign or a sweep.

log = logging.getLogger("esmdriver")


class Request(Settings):
    """The arguments of `sensitivity`, validated as the keys of a namelist are."""

    index: str
    begin: Moment | None = Field(None, alias="from")
    until: Moment | None = None
    component: str | None = None


def sensitivity(
    namelist: Namelist,
    index: str,
    begin: str | None = None,
    until: str | None = None,
    overrides: Iterable[str] = (),
    component: str | None = None,
    output: str | Path | None = None,
) -> Path:
    """Computes the derivatives of an index with respect to each model's imports and initial fields.

    The index is averaged over the members and over a period. Each import gets the derivative for each step and cell,
    as the model receives it, so its sum is the response to a uniform change. The run itself need not have been made,
    and is not changed.

    Args:
        namelist: The path of a YAML file, or a mapping with the same keys.
        index: A built-in index such as `"nino34"`, or one of the namelist's diagnostics.
        begin: The date at which the period begins, or a time from the start such as `"+30d"`. By default, the start.
        until: When it ends. By default, at the stop.
        overrides: Changes to the namelist, each as `"KEY=VALUE"`.
        component: The model whose index it is, if several have the field.
        output: Where to write. By default, `sensitivity.nc` in the run's directory. For a campaign or a sweep it is a
            folder, by default `sensitivity`, with a file for each run.

    Returns:
        The path of that file or folder.

    Raises:
        InputError: If the namelist is wrong, the index has a threshold, or torch cannot differentiate a model.
    """
    overrides = list(overrides)
    namelist = with_saved_datasets(namelist, overrides)
    settings = load(namelist, overrides)
    given = {"index": index, "from": begin, "until": until, "component": component}
    request = arguments.validated(Request, given, settings.run.calendar)
    if isinstance(settings, CaseSettings):
        path = Path(output or Path(settings.run.directory, NAME))
        _write(settings, request, path, CaseOptions(partial=overrides_the_stop(namelist, overrides)))
        return path
    folder = Path(output or Path(settings.run.directory, FOLDER))
    options = CaseOptions(partial=True, build=ModelCache().model)
    for name, run in settings.runs():
        _write(run, request, folder / f"{name}.nc", options)
    return folder


def _write(settings: CaseSettings, request: Request, path: Path, options: CaseOptions) -> None:
    began = time.monotonic()
    if path.suffix != ".nc":
        raise InputError(f"--output names a NetCDF file. Give {path.stem}.nc.")
    ownership.require_ours(path, "sensitivity", "Name another --output.")
    case = _case_of(settings, options)
    with single_threaded(), torch.no_grad(), releasing_files(), case.in_use():
        objective = _objective(case, request)
        case.try_kernels()
        initial = {name: state.read() for name, state in case.forcing.initial.items()}
        adjoint = Adjoint(case.stepper, initial, objective)
        text = case.setup.calendar.text
        period = f"{text(objective.begin)} to {text(objective.until)}"
        log.info("Differentiating the mean of %s from %s, over %d members.", request.index, period, case.ensemble.size)

        field = objective.track.field
        work = 4 * len(adjoint.turns)
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                files.replacing(path) as aside,
                netCDF4.Dataset(aside, "w") as file,
                progress(0, work, lambda done, _: f"{done / work:.0%} of the way there and back") as bar,
            ):
                arrays = SensitivityFile(file, case, adjoint, objective.model, field.units)
                for derivatives in adjoint.derivatives(bar):
                    _require_finite(derivatives, case)
                    arrays.write(derivatives)
                about_index = {"index": request.index, "index_long_name": field.long_name, "index_units": field.units}
                file.setncatts({**about_index, "index_value": adjoint.value, "period": period, **_about(case)})
                file.setncatts(output_checksums.checksum_attribute(file))
    log.info("The mean is %.6g %s. That took %.1f s.", adjoint.value, field.units, time.monotonic() - began)


def _case_of(settings: CaseSettings, options: CaseOptions) -> Case:
    """Builds the run in this process alone. Any run that is in its directory must be this one, from the same inputs."""
    directory = RunDirectory(settings.run.directory, settings.resolved())
    has_begun = earlier_settings(directory, settings, load, FREE_KEYS, added_keys) is not None
    require_not_set(directory, "it has no derivatives")
    if settings.compute.precision != "float32":  # Derivatives span far more than the range of float16.
        settings = settings.model_copy(update={"compute": settings.compute.model_copy(update={"precision": "tf32"})})
    commits = directory.provenance.get("commits", {})
    case = checked_case(
        settings, replace(options, ignore_directory=True, partial=options.partial or has_begun, commits=commits)
    )
    for name, spec in case.models.specs.items():
        if not spec.differentiable:
            raise InputError(
                f"{name} is of the type {settings.components[name].type}, which torch cannot differentiate. "
                "Measure its response with a twin or a sweep."
            )
    if has_begun:
        directory.require_weights(case.models.weights)
        input_checks.require_same_past(case, directory.path)
    return case


def _objective(case: Case, request: Request) -> Objective:
    run = case.settings.run
    calendar = case.setup.calendar
    begin = calendar.parse(date_of(request.begin, run.start, calendar) or run.start)
    until = calendar.parse(date_of(request.until, run.start, calendar) or run.stop or "")
    if not case.setup.start <= begin <= until <= case.setup.stop or until == case.setup.start:
        raise InputError(
            f"The period from {calendar.text(begin)} to {calendar.text(until)} must lie within the run, which goes "
            f"from {run.start} to {run.stop}."
        )

    diagnostics = case.settings.diagnostics
    known = INDICES | diagnostics | {name: diagnostics[own] for name, own in listed_diagnostics(diagnostics).items()}
    if request.index not in known:
        raise InputError(f"There is no index '{request.index}'. {suggest(request.index, known)}")
    diagnostic = Diagnostic.model_validate(known[request.index])
    if diagnostic.has_threshold or diagnostic.heatwave:
        raise InputError(
            f"{request.index} counts what passes a threshold, so its derivative is zero almost everywhere. "
            "Take a smooth index, such as ice_area_north in place of ice_extent_north."
        )
    model = request.component or _owner_of(diagnostic.field, case)
    stream = StreamSettings(component=model, indices=[request.index], every="1d")
    (track,) = Stream(
        "--index", stream, case.settings.diagnostics, case.forcing.wiring, case.setup, case.ensemble
    ).tracks
    if not isinstance(track.source, ExportedField):
        raise InputError(f"{request.index} is of {diagnostic.field}, which {model} imports. Take one of its exports.")
    if track.depth:
        raise InputError(f"{request.index} has a value for each level. Give its diagnostic a 'depth'.")
    return Objective(model, track, begin, until)


def _owner_of(field: str, case: Case) -> str:
    """Returns the model whose index is meant. As in a stream, that is `ocean` where there is a choice."""
    owners = [name for name, exported in case.forcing.wiring.exported_fields.items() if field in exported]
    if len(owners) > 1 and "ocean" not in owners:
        raise InputError(f"Both {owners[0]} and {owners[1]} export {field}. Say which, with --component.")
    return "ocean" if "ocean" in owners else next(iter(owners or case.models.specs))


def _require_finite(derivatives: Derivatives, case: Case) -> None:
    for name, values in derivatives.by_import.items():
        if not values.float().isfinite().all():
            date = case.setup.calendar.text(case.stepper.times(derivatives.model, derivatives.index)[0])
            raise RunError(
                f"The derivative with respect to {name} of {derivatives.model} is not finite at {date}. In a chaotic "
                "model derivatives grow without limit: start the run later."
            )


def _about(case: Case) -> dict[str, str | int]:
    """Returns the attributes that say what the file is, and what it was made from."""
    return {
        "esmdriver_kind": "sensitivity",
        "Conventions": "CF-1.13",
        "source": f"esmdriver {version('esmdriver')}",
        "title": Path(case.settings.run.directory).name,
        "members": case.ensemble.size,
        "namelist": yaml.safe_dump(case.settings.resolved(), sort_keys=False, allow_unicode=True),
        "inputs": yaml.safe_dump(case.inputs.every | case.models.weights),
    }
