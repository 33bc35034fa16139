"""The namelist of a run, a campaign or a sweep."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from esmdriver.clock import Calendar, Duration
from esmdriver.errors import InputError
from esmdriver.namelist import text
from esmdriver.namelist.edits import EditSettings, edits_of_start
from esmdriver.namelist.output import Diagnostic, StreamSettings
from esmdriver.namelist.period import BranchSettings, CampaignRun, RunSettings
from esmdriver.namelist.points import folder_of, folder_of_point
from esmdriver.namelist.stored import stored_namelist
from esmdriver.namelist.sweep import SweepAxis, require_not_swept, take_axes, trees_of_points
from esmdriver.namelist.values import (
    AnyComponent,
    LocalPath,
    Named,
    Options,
    Settings,
    Several,
    SourceSettings,
    Span,
    validate,
)

MAX_MEMBERS = 10_000
OF_THE_LEADER = ("processes", "scheduler", "walltime")  # Keys under `compute` that are for all runs together.

Namelist = str | os.PathLike[str] | Mapping[str, Any]


class Perturbation(Settings):
    """A way to make the members differ. It is applied once, to the initial state."""

    type: Literal["white", "perlin", "lagged"] = Field(description="noise, or states from before the start")
    fields: Several[str] = Field([], description="those that get noise")
    amplitude: float = Field(0, ge=0, description="the noise's RMS, in the field's units")
    scale: float = Field(2000, ge=10, description="the largest of Perlin noise's three octaves, in km")
    every: Span | None = Field(None, description="member k starts from the state of k times this before")
    count: int | None = Field(None, ge=1, description="the number of lags, after which they repeat")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.type == "lagged":
            if not self.every or self.fields or self.amplitude:
                raise ValueError("a lagged start takes 'every' and perhaps 'count', and applies to all fields")
        elif not self.fields or "amplitude" not in self.model_fields_set or self.every or self.count:
            raise ValueError("noise takes 'fields' and 'amplitude', and Perlin noise perhaps 'scale'")
        return self


class EnsembleSettings(Settings):
    """How many members there are, and what makes them differ."""

    members: int = Field(1, ge=1, le=MAX_MEMBERS, description=f"at most {MAX_MEMBERS:,}")
    seed: int = Field(
        0, ge=0, description="noise depends on this, the start, the member, the component's name and the date alone"
    )
    perturb: Several[Perturbation] = []

    @model_validator(mode="after")
    def _check_lags(self) -> Self:
        if sum(entry.type == "lagged" for entry in self.perturb) > 1:
            raise ValueError("only one perturbation may be 'lagged'")
        return self


class RestartSettings(Settings):
    """When restarts are saved, and how many are kept."""

    every: Span = Field(Duration(12), description="one is also saved at the start, at the end and on any orderly stop")
    walltime: Span = Field(
        Duration(seconds=3600), description="and one whenever this much real time has passed since the last"
    )
    keep: int = Field(2, ge=1, description="the first is kept besides")


class SlurmJobs(Settings):
    """Dask workers in Slurm jobs of their own, one in each. It needs the extra `slurm`."""

    slurm: Options = Field(description="for dask-jobqueue's `SLURMCluster`: `cores`, `memory`, `walltime`, `queue`...")


def _scheduler_tag(given: Any) -> str:
    return "[address]" if isinstance(given, str) else "[jobs]"


Scheduler = Annotated[
    Annotated[str, Tag("[address]")] | Annotated[SlurmJobs, Tag("[jobs]")], Discriminator(_scheduler_tag)
]


class ComputeSettings(Settings):
    """Where the work is computed, and how."""

    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$", description="`cpu`, `cuda` or `cuda:N`")
    precision: Literal["auto", "float32", "tf32", "float16", "bfloat16"] = Field(
        "auto", description="of matrix operands. On a GPU, `auto` is float16 for weights that are safe in it, else tf32"
    )
    kernels: Literal["auto", "tuned", "reference"] = Field(
        "auto", description="`reference` is plain torch. Under `auto`, it replaces any tuned kernel that fails"
    )
    processes: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="that share a run's members, by default one. For a campaign and `prepare`, the workers: "
        "by default one for each core or GPU",
    )
    walltime: Span | None = Field(None, description="stops in time, with a restart")
    scheduler: Scheduler | None = Field(
        None, description="for a campaign and `prepare`: the address of a dask scheduler, or Slurm jobs"
    )


class CacheSettings(Settings):
    """A cache of this run's forcing, already averaged and regridded."""

    output: LocalPath = Field(description="where `prepare` writes this run's forcing cache")


class _Sections(Settings):
    """The sections that a run and a campaign share."""

    run: Any
    ensemble: EnsembleSettings = EnsembleSettings()
    components: Named[AnyComponent] = Field(description="sources and models, under names of your choice")
    edits: list[EditSettings] = []
    sweep: Named[SweepAxis] | None = Field(None, description="axes, under names of your choice")
    diagnostics: Named[Diagnostic] = {}
    history: Named[StreamSettings] = {}
    restart: RestartSettings = RestartSettings()
    compute: ComputeSettings = ComputeSettings()
    prepare: CacheSettings | None = None

    @model_validator(mode="after")
    def _default_statistics(self) -> Self:
        for stream in self.history.values():
            if stream.statistics is not None:
                continue
            if stream.members or not stream.variables:
                statistics = []
            elif self.ensemble.members > 1:
                statistics = ["mean", "std"]
            else:
                statistics = ["mean"]
            stream.__dict__["statistics"] = statistics  # Settings are frozen once they have been validated.
        return self

    @property
    def models(self) -> list[str]:
        """The names of the components that are not sources, in the namelist's order."""
        return [name for name, component in self.components.items() if not isinstance(component, SourceSettings)]

    def on_cpu(self) -> Self:
        """Returns the same settings for the CPU, to check them on a machine that lacks the GPU."""
        return self.model_copy(update={"compute": self.compute.model_copy(update={"device": "cpu"})})


class CaseSettings(_Sections):
    """The namelist of one run."""

    run: RunSettings

    @model_validator(mode="after")
    def _date_edits(self) -> Self:
        self.__dict__["edits"] = [edit.dated(self.run.start, Calendar(self.run.calendar)) for edit in self.edits]
        return self


class CampaignSettings(_Sections):
    """The namelist of a campaign, which is one run for each of several starts."""

    run: CampaignRun

    def case(self, start: str) -> CaseSettings:
        """Returns the settings of the run from one start, without the edits that end before it."""
        stop = self.run.stop_after(start)
        directory = folder_of(self.run.directory, start)
        namelist = self.resolved()
        namelist["run"] |= {"start": start, "stop": stop, "length": None, "directory": directory}
        namelist["edits"] = edits_of_start(namelist["edits"], start, Calendar(self.run.calendar))
        namelist["compute"] |= dict.fromkeys(OF_THE_LEADER)
        for stream in namelist["history"].values():
            if "path" in stream:
                stream["path"] = f"{stream['path'].rstrip('/')}/{directory.name}.zarr"
        return load_case(namelist)

    def runs(self) -> Iterator[tuple[str, CaseSettings]]:
        """Yields the settings of each run, with the name of its folder."""
        for start in self.run.starts:
            yield folder_of("", start).name, self.case(start)


@dataclass(frozen=True)
class SweepSettings:
    """The namelist of a sweep, which is a run or a campaign for each combination of its axes' values."""

    run: RunSettings | CampaignRun  # The first point's, but in the sweep's own directory.
    compute: ComputeSettings
    labels: dict[str, list[str]]  # Of each axis.
    points: dict[str, CaseSettings | CampaignSettings]  # By their names.
    written: dict[str, Any]

    def resolved(self) -> dict[str, Any]:
        """Returns the namelist as it was written, with absolute paths. Each point's own has the defaults filled in."""
        return copy.deepcopy(self.written)

    def on_cpu(self) -> Self:
        """Returns the same settings for the CPU, to check them on a machine that lacks the GPU."""
        return replace(self, points={name: point.on_cpu() for name, point in self.points.items()})

    def runs(self) -> Iterator[tuple[str, CaseSettings]]:
        """Yields the settings of each run, with the name of its point and of any start."""
        for name, point in self.points.items():
            if isinstance(point, CaseSettings):
                yield name, point
            else:
                yield from ((f"{name}/{start}", run) for start, run in point.runs())


def calendar_in(tree: text.Section, section: str) -> str:
    """Returns the calendar that a section names. Dates are judged by it, so it is read ahead of the rest."""
    return str(tree[section].get("calendar")) if isinstance(tree.get(section), Mapping) else "standard"


def load(namelist: Namelist, overrides: Iterable[str] = ()) -> CaseSettings | CampaignSettings | SweepSettings:
    """Returns the settings of a run, a campaign or a sweep."""
    overrides = list(overrides)
    tree = text.read(namelist, overrides)
    if tree.get("sweep") is None:
        return _load_point(tree)
    tree = text.copy_of(tree)
    axes = take_axes(tree)
    require_not_swept(overrides, axes)
    return _load_sweep(tree, axes) if axes else _load_point(tree)


def _load_sweep(tree: text.Section, axes: Mapping[str, SweepAxis]) -> SweepSettings:
    points = {}
    for name, own_tree in trees_of_points(tree, axes):
        try:
            points[name] = _load_point(own_tree)
        except InputError as error:
            raise InputError(f"For {name}: {error}") from None
    for point in points.values():
        for stream in point.history.values():
            if taken := axes.keys() & {*stream.variables, *stream.indices}:
                raise InputError(f"sweep.{taken.pop()}: a stream has a variable of that name. Give the axis another.")

    first = next(iter(points.values()))
    sweep = {name: {"key": axis.key, "values": axis.values} for name, axis in axes.items()}
    written = text.as_written({**tree, "sweep": sweep})
    written["run"] |= {"directory": first.run.directory, "calendar": first.run.calendar}
    return SweepSettings(
        run=first.run,
        compute=first.compute,
        labels={name: list(axis.values) for name, axis in axes.items()},
        points={name: _in_own_folder(point, name) for name, point in points.items()},
        written=written,
    )


def _in_own_folder(point: CaseSettings | CampaignSettings, name: str) -> CaseSettings | CampaignSettings:
    """Returns a point with a directory and stores of its own. A single run goes to one of the sweep's workers."""
    is_run = isinstance(point, CaseSettings)
    history = {}
    for key, stream in point.history.items():
        path = stream.path and f"{stream.path.rstrip('/')}/{name}{'.zarr' if is_run else ''}"
        history[key] = stream.model_copy(update={"path": path})
    run = point.run.model_copy(update={"directory": str(folder_of_point(point.run.directory, name))})
    compute = point.compute.model_copy(update=dict.fromkeys(OF_THE_LEADER) if is_run else {})
    return point.model_copy(update={"run": run, "history": history, "compute": compute})


def _load_point(tree: text.Section) -> CaseSettings | CampaignSettings:
    """Returns the settings of a run or a campaign. A branch keeps its control's start."""
    run = tree.get("run")
    calendar = calendar_in(tree, "run")
    if isinstance(run, Mapping) and isinstance(run.get("start"), Mapping | list):
        return validate(CampaignSettings, tree, calendar)
    if isinstance(run, dict) and isinstance(run.get("branch"), text.Section) and run.get("start") is None:
        control = validate(BranchSettings, run["branch"], calendar).control
        run["start"] = stored_namelist(control)["run"]["start"]
    return validate(CaseSettings, tree, calendar)


def overrides_the_stop(namelist: Namelist, overrides: Iterable[str]) -> bool:
    """Returns whether the overrides move the run's stop. It may then be a trial, or the first leg of a longer run."""

    def end_of(tree: text.Section) -> tuple[Any, Any]:
        run = tree.get("run")
        return (run.get("stop"), run.get("length")) if isinstance(run, Mapping) else (None, None)

    overrides = list(overrides)
    return bool(overrides) and end_of(text.read(namelist)) != end_of(text.read(namelist, overrides))


def load_case(namelist: Namelist, overrides: Iterable[str] = ()) -> CaseSettings:
    """Returns a run's settings, or those of the first run of a campaign or a sweep."""
    settings = load(namelist, overrides)
    return settings if isinstance(settings, CaseSettings) else next(settings.runs())[1]
