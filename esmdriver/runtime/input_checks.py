"""Makes sure that a run goes on from the inputs that it has had so far."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from esmdriver.component import Model, Setup
from esmdriver.coupler import old_meaning
from esmdriver.coupler.ledger import Ledger
from esmdriver.coupler.links import SourceLink, intervals
from esmdriver.errors import InputError
from esmdriver.namelist.values import ComponentSettings
from esmdriver.rundir import fingerprints, restart
from esmdriver.rundir.directory import RunDirectory, describe_platform
from esmdriver.rundir.lifecycle import ended_in_order
from esmdriver.runtime.case import Case, checked
from esmdriver.runtime.kernels import using_kernels
from esmdriver.sources.archive import releasing_files
from esmkernels.threads import single_threaded

CURE = "Put the old data back, or use a new directory."


def _links(case: Case) -> dict[str, tuple[SourceLink, str]]:
    """Each import from a source, with its model."""
    return {f"{name}.{link.need.name}": (link, name) for name in case.models for link in case.wiring.source_links(name)}


def _checksum(link: SourceLink, t0: int, t1: int) -> int:
    return zlib.crc32(
        link.source_field.record(link.source_field.records(t0, t1)[-1]).nan_to_num(0).contiguous().numpy().data
    )


def sample_forcing(case: Case) -> dict[str, Any]:
    """A checksum of each import's stored record at the run's start and at its stop, which `probe` has just read."""
    samples = {}
    for key, (link, model) in _links(case).items():
        last = case.wiring.counts[model] - 1
        ends = min(intervals(link.need, link.steps, 0)), max(intervals(link.need, link.steps, last))
        samples[key] = [[*times, _checksum(link, *times)] for times in ends]
    return samples


def forcing_read(directory: RunDirectory) -> Mapping[str, Any]:
    """How far the run has ever read its forcing, with the checksums. Empty if that is not known.

    Its latest restart may be gone, or of no use. What it then writes again must still come from the same forcing.
    """
    known = [
        leg["forcing_read"]
        for leg in directory.provenance.get("legs", [])
        if ended_in_order(leg) and "forcing_read" in leg
    ]
    latest = restart.latest_facts(directory.path / "restart")
    known += [latest] if latest and latest.get("run_id", directory.identity) == directory.identity else []
    return max(known, key=lambda facts: facts["forcing_until"], default={})


def changed_inputs(case: Case, before: Mapping[str, Any], facts: Mapping[str, Any]) -> list[str]:
    """The inputs whose content differs from the provenance `before`, given the facts of the `forcing_read`.

    Forcing may be repaired or lengthened where it has yet to enter the state. Any other change is an error.
    """
    if fixed := fingerprints.changed(before.get("fixed_inputs", {}), case.fixed_inputs):
        raise InputError(f"{fixed[0]} has changed since the run read it. {CURE}")
    starting = before.get("initial_inputs", [])  # They are not read again.
    needed = {
        path: mark for path, mark in before.get("inputs", {}).items() if path in case.inputs or path not in starting
    }
    changed = fingerprints.changed(needed, case.inputs)
    changed += _require_same_samples(case, before.get("samples", {}), facts.get("forcing_until", case.setup.start))
    if (changed or fingerprints.suspect(needed, case.inputs)) and _same_platform(case, before):
        _require_same_forcing(case, facts)
    return list(dict.fromkeys(changed))


def changes_ahead(case: Case) -> list[str]:
    """The inputs that have changed only where the run has yet to read them. Any other change is refused."""
    with single_threaded(), torch.no_grad(), using_kernels(case.kernels):
        _require_same_edits(case, case.directory)
        if case.control:
            _require_same_edits(case, case.control.directory)
            _require_same_as_control(case)
        return changed_inputs(case, case.directory.provenance, forcing_read(case.directory))


def initial_checksums(case: Case) -> dict[str, int]:
    """Of each field that a model starts from, and of the other records that its edits use."""
    checksums = {}
    for name, state in case.initial.items():
        for link in state.links:
            key = f"{name}.{link.need.name}"
            checksums[key] = zlib.crc32(link.checksum(0, link.gather(0)))
            for entry in link.records_used(0) if link.source_field.changes else ():
                checksums[f"{key} ({entry.source}, {case.setup.calendar.text(entry.time)})"] = entry.checksum
    return checksums


def require_same_past(case: Case, directory: Path) -> None:
    """Refuses inputs from which the run in a directory would not have come, its initial state included."""
    found = RunDirectory(directory, case.settings.resolved())
    _require_same_edits(case, found)
    before, facts = found.provenance, forcing_read(found) or {"forcing_until": case.setup.stop}
    with single_threaded(), torch.no_grad(), releasing_files(), using_kernels(case.kernels):
        changed = changed_inputs(case, before, facts)
        if (changed or fingerprints.suspect(before["inputs"], case.inputs)) and _same_platform(case, before):
            now = initial_checksums(case)
            if other := [
                key for key, checksum in before.get("initial_checksums", {}).items() if now.get(key) != checksum
            ]:
                raise InputError(f"The initial {other[0]} of {directory} has changed since the run read it. {CURE}")


def old_edits_until(case: Case, directory: RunDirectory) -> int | None:
    """How far version 0.2 or earlier, in which edits acted on names, read the forcing of the run in a directory."""
    if not directory.provenance or "old_edits_until" in directory.provenance:
        return directory.provenance.get("old_edits_until")
    return forcing_read(directory).get("forcing_until", case.setup.stop)


def _require_same_edits(case: Case, directory: RunDirectory) -> None:
    """Refuses to build on the run in a directory if an edit that it has applied now means something else."""
    if (until := old_edits_until(case, directory)) is None:
        return
    if case.control:
        until = min(until, case.setup.calendar.parse(case.control.at))
    for effect in case.effects:
        old_meaning.require_unapplied(effect.change, effect.link.source_field, case.setup.start, until, directory.path)


def _require_same_as_control(case: Case) -> None:
    """Refuses a new branch whose control would not have come from today's inputs."""
    assert case.control
    before = case.control.directory.provenance
    if not fingerprints.suspect(before["inputs"], case.inputs):
        _require_same_samples(case, before.get("samples", {}), case.setup.stop)  # A remote store has no stamp.
        return

    def same_model(component: ComponentSettings, _: Setup) -> Model:
        return next(model for name, model in case.models.items() if case.settings.components[name] == component)

    # The control's checksums are of its own forcing, without the branch's edits.
    settings = case.control.settings.model_copy(update={"compute": case.settings.compute})
    path = case.control.directory.path
    control = checked(settings, same_model, whole=False, existing=False, elsewhere=True, like=str(path))
    require_same_past(control, path)


def _same_platform(case: Case, before: Mapping[str, Any]) -> bool:
    """Elsewhere the same data may round differently, so there only the samples can tell."""
    return all(leg["platform"] == describe_platform(case.setup.device) for leg in before["legs"])


def _require_same_samples(case: Case, samples: Mapping[str, Any], consumed: int) -> list[str]:
    """Returns the sources that differ only where they have yet to be read."""
    links, changed = _links(case), []
    for key, own in samples.items():
        link, model = links[key]
        for t0, t1, checksum in own:
            if t1 > link.extent(case.wiring.counts[model] - 1)[1] or _checksum(link, t0, t1) == checksum:
                continue
            if t1 <= consumed:
                date = case.setup.calendar.text(t0)
                raise InputError(
                    f"{link.need.name} in {link.source_field.origin} at {date} has changed since the run read it. "
                    f"{CURE}"
                )
            changed.append(link.source_field.origin)
    return changed


def _require_same_forcing(case: Case, facts: Mapping[str, Any]) -> None:
    """Reads again all the forcing that has entered the state, and compares it with the restart's checksums."""
    links = _links(case)
    ledger = Ledger(facts.get("forcing_records"))
    for key, expected in facts.get("forcing_checksums", {}).items():
        link, model = links[key]
        steps = range(facts["steps"][model])
        until = case.setup.calendar.text(facts["forcing_until"])
        total = 0
        for index in steps:
            total = zlib.crc32(link.checksum(index, link.gather(index)), total)
        if total != expected:
            raise InputError(
                f"{link.need.name} in {link.source_field.origin}, at some date up to {until}, has changed since the "
                f"run read it. {CURE}"
            )
        if origin := ledger.changed_source(key, (entry for index in steps for entry in link.records_used(index))):
            raise InputError(
                f"{origin} has changed since the run read it, in a record that has shaped {link.need.name} up to "
                f"{until}. Monthly forcing also depends on the two months before and after. {CURE}"
            )
