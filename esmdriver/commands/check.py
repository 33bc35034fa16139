"""`check`: everything but stepping."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from rich.filesize import decimal

from esmdriver.coupler.effects import describe_effects
from esmdriver.coupler.links import Link, SourceLink
from esmdriver.history.layout import layout
from esmdriver.namelist.schema import CampaignSettings, Namelist, load, overrides_the_stop
from esmdriver.runtime.campaign import check_starts
from esmdriver.runtime.case import CaseOptions, checked_case
from esmdriver.runtime.input_checks import changes_ahead
from esmdriver.runtime.kernels import describe_kernels
from esmdriver.runtime.model_cache import ModelCache
from esmdriver.sources.archive import releasing_files
from esmkernels.threads import single_threaded


@dataclass(frozen=True)
class Summary:
    notes: list[str]
    wiring: list[tuple[str, str, str]]  # Each import, its provider and its conversions.
    streams: list[tuple[str, str, str, str]]  # Each stream, its records, its arrays and its size before compression.
    memory_bytes: int
    output_bytes: int


def check(namelist: Namelist, overrides: Iterable[str] = ()) -> Summary:
    """Raises `InputError` for whatever would keep `run` from starting, and writes nothing."""
    settings, notes, wiring, count = load(namelist, overrides := list(overrides)), [], [], 1
    if isinstance(settings, CampaignSettings):
        starts = settings.run.starts
        case, count = check_starts(settings, starts, ModelCache()), len(starts)
        notes.append(f"A campaign of {count} starts, from {starts[0]} to {starts[-1]}. The first:")
    else:
        case = checked_case(settings, CaseOptions(partial=overrides_the_stop(namelist, overrides)))
        with releasing_files():
            changes_ahead(case)
    if case.setup.device.type == "cuda":  # A CPU's kernels take seconds to compile, which `run` alone should pay.
        with single_threaded(), torch.no_grad():
            case.try_kernels()
    run = case.settings.run
    if case.control:
        notes.append(f"A branch of {case.control.directory.path} at {case.control.at}.")
    notes.append(
        f"{case.ensemble.size} members from {run.start} to {run.stop}, on {case.setup.device} "
        f"with {describe_kernels(case.kernels.avoided)}, into {run.directory}"
    )
    for name, model in case.models.instances.items():
        spec = model.spec
        steps = f"{case.forcing.wiring.counts[name]} steps of {spec.step} on {spec.grid}"
        notes.append(f"{name}: {steps}, in {case.models.precisions[name]}. {spec.about}")
        wiring += [_row(f"{name}.{link.need.name}", link) for link in case.forcing.wiring.links[name]]
        wiring += [
            _row(f"{name}.{link.need.name}", link)
            for link in ([] if case.has_restart else case.forcing.initial[name].links)
        ]
    notes += describe_effects(case.forcing.effects)
    streams, output = [], 0
    for stream in case.streams:
        arrays = {name: array for name, array in layout(stream).items() if array.values is None}
        output += (size := count * sum(array.bytes for array in arrays.values()))
        records = f"{stream.records} x {stream.settings.every} {stream.settings.time}"
        streams.append((stream.name, records, ", ".join(arrays), decimal(size)))
    if not streams:
        notes.append("There is no history stream, so only restarts will be written.")
    return Summary(notes, wiring, streams, case.tensor_bytes, output)


def _row(name: str, link: Link) -> tuple[str, str, str]:
    provider = f"{link.provider}: {link.source_field.origin}" if isinstance(link, SourceLink) else link.provider
    return name, provider, "; ".join(link.notes)
