"""`check`: everything but stepping."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from rich.filesize import decimal

from esmdriver.coupler.links import Link, SourceLink
from esmdriver.history.layout import layout
from esmdriver.namelist.datasets import with_saved_datasets
from esmdriver.namelist.schema import CampaignSettings, CaseSettings, Namelist, SweepSettings, load, overrides_the_stop
from esmdriver.runtime.additions import added_keys
from esmdriver.runtime.campaign import check_starts
from esmdriver.runtime.case import Case, CaseOptions, checked_case
from esmdriver.runtime.input_checks import changes_ahead
from esmdriver.runtime.model_cache import ModelCache
from esmdriver.runtime.sweep import check_points
from esmdriver.sources.archive import releasing_files
from esmdriver.utils.terminal import print_table
from esmkernels.names import describe_kernels
from esmkernels.threads import single_threaded


@dataclass(frozen=True)
class Summary:
    """What `check` has found out about a namelist that is ready to run."""

    notes: list[str]  # Sentences on the run, its models and its edits.
    wiring: list[tuple[str, str, str]]  # Each import, its provider and its conversions.
    streams: list[tuple[str, str, str, str]]  # Each stream, its records, its arrays and its size before compression.
    memory_bytes: int  # An estimate, for the tensors alone.
    output_bytes: int  # Of all streams, before compression.


def check(namelist: Namelist, overrides: Iterable[str] = ()) -> Summary:
    """Checks a namelist and its inputs, as `run` does before its first step. It writes no output.

    `namelist` and `overrides` are as for `run`. Raises `InputError` for whatever would keep the run from starting.
    Otherwise it returns what the command `esmdriver check` prints, as a `Summary`.
    """
    overrides = list(overrides)
    namelist = with_saved_datasets(namelist, overrides)
    settings = load(namelist, overrides)
    options = CaseOptions(partial=overrides_the_stop(namelist, overrides))
    if isinstance(settings, SweepSettings):
        return _summary_of_sweep(settings, options)
    if isinstance(settings, CampaignSettings):
        return _summary(check_starts(settings, settings.run.starts, ModelCache()), settings)
    case = checked_case(settings, options)
    with releasing_files():
        changes_ahead(case)
    return _summary(case, settings)


def _summary_of_sweep(settings: SweepSettings, options: CaseOptions) -> Summary:
    """Returns the first point's summary, with the sizes of them all and the effects of the others' edits."""
    summaries: dict[str, Summary] = {}
    effects = []
    for name, case in check_points(settings, ModelCache(), options, every_start=True):
        if summaries:
            effects += [f"{name}: {line}" for line in case.forcing.describe_edits() if line.startswith("edits")]
        summaries[name] = _summary(case, settings.points[name])
    axes = " by ".join(f"{len(labels)} of {axis}" for axis, labels in settings.labels.items())
    name, first = next(iter(summaries.items()))
    return replace(
        first,
        notes=[f"A sweep of {len(summaries)} points: {axes}. The first is {name}:", *first.notes, *effects],
        memory_bytes=max(summary.memory_bytes for summary in summaries.values()),
        output_bytes=sum(summary.output_bytes for summary in summaries.values()),
    )


def _summary(case: Case, settings: CaseSettings | CampaignSettings) -> Summary:
    """`case` is the first start's, if the settings are a campaign's."""
    runs = 1
    notes = []
    if isinstance(settings, CampaignSettings):
        starts = settings.run.starts
        runs = len(starts)
        notes.append(f"A campaign of {runs} starts, from {starts[0]} to {starts[-1]}. The first:")
    elif case.has_restart and (added := added_keys(case.directory.run_namelist(), settings.resolved())):
        checked_case(case.settings, CaseOptions(ignore_directory=True, partial=True, build=case.same_model))
        notes.append(f"The run will be repeated from its start, to add {', '.join(added)}.")
    if case.setup.device.type == "cuda":  # A CPU's kernels take seconds to compile, which `run` alone should pay.
        with single_threaded(), torch.no_grad():
            case.try_kernels()

    streams = []
    output_bytes = 0
    for stream in case.streams:
        arrays = {name: array for name, array in layout(stream).items() if array.values is None}
        size = runs * sum(array.bytes for array in arrays.values())
        records = f"{stream.records} x {stream.settings.every} {stream.settings.time}"
        streams.append((stream.name, records, ", ".join(arrays), decimal(size)))
        output_bytes += size
    return Summary(notes + _notes(case), _wiring(case), streams, case.tensor_bytes, output_bytes)


def print_summary(summary: Summary) -> None:
    """Prints what `check` has found."""
    print(*summary.notes, sep="\n")
    print_table(("import", "from", "conversions"), summary.wiring)
    print_table(("stream", "records", "arrays", "size"), summary.streams)
    print(f"Memory: about {decimal(summary.memory_bytes)} of tensors.")
    print(f"Output: {decimal(summary.output_bytes)} before compression.")
    print("The namelist is ready to run.")


def _notes(case: Case) -> list[str]:
    run = case.settings.run
    notes = []
    if case.control:
        notes.append(f"A branch of {case.control.directory.path} at {case.control.at}.")
    notes.append(
        f"{case.ensemble.size} members from {run.start} to {run.stop}, on {case.setup.device} "
        f"with {describe_kernels(case.kernels.disabled)}, into {run.directory}"
    )
    for name, spec in case.models.specs.items():
        steps = f"{case.forcing.wiring.counts[name]} steps of {spec.step} on {spec.grid}"
        notes.append(f"{name}: {steps}, in {case.models.precisions[name]}. {spec.about}")
    notes += case.forcing.describe_edits()
    if not case.streams:
        notes.append("There is no history stream, so only restarts will be written.")
    return notes


def _wiring(case: Case) -> list[tuple[str, str, str]]:
    rows = []
    for model in case.models.specs:
        links: list[Link] = list(case.forcing.wiring.links[model])
        if model in case.forcing.initial:
            links += case.forcing.initial[model].links
        for link in links:
            provider = f"{link.provider}: {link.source_field.origin}" if isinstance(link, SourceLink) else link.provider
            rows.append((f"{model}.{link.need.name}", provider, "; ".join(link.notes)))
    return rows
