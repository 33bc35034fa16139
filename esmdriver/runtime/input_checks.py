"""Makes sure that a run goes on from the inputs that it has had so far.

Fingerprints say which files may have changed. Only then are the values read again, and compared with their checksums.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from esmdriver.coupler import old_meaning
from esmdriver.errors import InputError
from esmdriver.namelist.schema import load_case
from esmdriver.rundir import fingerprints, restart
from esmdriver.rundir.directory import RunDirectory, describe_platform
from esmdriver.rundir.lifecycle import ended_in_order
from esmdriver.runtime import checksums
from esmdriver.runtime.case import Case, CaseOptions, checked_case
from esmdriver.sources.archive import releasing_files
from esmkernels.threads import single_threaded

CURE = "Put the old data back, or use a new directory."


def changes_ahead(case: Case) -> list[str]:
    """Returns the inputs that have changed only where the run has yet to read them. Any other change is refused."""
    with single_threaded(), torch.no_grad(), case.in_use():
        _require_same_edits(case, case.directory)
        if case.control:
            _require_same_edits(case, case.control.directory)
            _require_same_as_control(case)
        return _changed_inputs(case, case.directory.provenance, forcing_read(case.directory))


def require_same_forcing(case: Case) -> None:
    """Refuses inputs from which the case's own, finished run would not have come."""
    facts = forcing_read(case.directory) or {"forcing_until": case.setup.stop}
    with case.in_use():
        _changed_inputs(case, case.directory.provenance, facts)


def require_same_past(case: Case, directory: Path) -> None:
    """Refuses inputs from which the run in a directory would not have come, its initial state included."""
    found = RunDirectory(directory, case.settings.resolved())
    _require_same_edits(case, found)
    before = found.provenance
    facts = forcing_read(found) or {"forcing_until": case.setup.stop}
    with single_threaded(), torch.no_grad(), releasing_files(), case.in_use():
        _changed_inputs(case, before, facts)
        if case.has_restart or not _is_same_platform(case, before):
            return
        if not fingerprints.suspects(before["inputs"], case.inputs.every):
            return
        now = checksums.of_initial_states(case.forcing, case.setup.calendar)
    for key, checksum in before.get("initial_checksums", {}).items():
        if now.get(key) != checksum:
            raise InputError(f"The initial {key} of {directory} has changed since the run read it. {CURE}")


def came_from_todays_inputs(directory: Path) -> bool | None:
    """Returns whether the run in a directory would come from its files as they are now, or None if nothing can tell."""
    found = RunDirectory(directory)
    options = CaseOptions(ignore_directory=True, partial=True, elsewhere=True, like=str(directory))
    try:
        case = checked_case(load_case(found.run_namelist()), options)
    except InputError:  # Its files, or its kind of device, are not here.
        return None
    try:
        require_same_past(case, directory)
    except InputError:
        return False
    has_checksums = "forcing_checksums" in forcing_read(found) and _is_same_platform(case, found.provenance)
    return True if has_checksums else None


def forcing_read(directory: RunDirectory) -> Mapping[str, Any]:
    """Returns how far the run has ever read its forcing, with the checksums. It is empty if that is not known.

    The latest restart may be gone, or of no use. What the run then writes again must still come from the same forcing.
    """
    legs = directory.provenance.get("legs", [])
    known = [leg["forcing_read"] for leg in legs if ended_in_order(leg) and "forcing_read" in leg]
    latest = restart.latest_facts(directory.path / "restart")
    if latest and latest.get("run_id", directory.identity) == directory.identity:
        known.append(latest)
    return max(reversed(known), key=lambda facts: facts["forcing_until"], default={})


def old_edits_until(directory: RunDirectory, stop: int) -> int | None:
    """Returns how far version 0.2 or earlier, in which edits acted on names, read the forcing of a run."""
    if not directory.provenance or "old_edits_until" in directory.provenance:
        return directory.provenance.get("old_edits_until")
    return forcing_read(directory).get("forcing_until", stop)


def _changed_inputs(case: Case, before: Mapping[str, Any], facts: Mapping[str, Any]) -> list[str]:
    """Returns the inputs whose content differs from the provenance `before`. `facts` are from `forcing_read`.

    Forcing may be repaired or lengthened where it has yet to enter the state. Any other change is an error.
    """
    if fixed := fingerprints.changed(before.get("fixed_inputs", {}), case.inputs.fixed):
        raise InputError(f"{fixed[0]} has changed since the run read it. {CURE}")

    today = case.inputs.every
    initial_paths = before.get("initial_inputs", [])  # They are not read again.
    needed = {path: old for path, old in before.get("inputs", {}).items() if path in today or path not in initial_paths}
    consumed = facts.get("forcing_until", case.setup.start)
    changed = fingerprints.changed(needed, today) + _require_same_samples(case, before.get("samples", {}), consumed)

    suspects = list(dict.fromkeys([*changed, *fingerprints.suspects(needed, today)]))
    if suspects and _is_same_platform(case, before):
        problems = itertools.chain(
            checksums.changed_forcing(case.forcing, facts, case.setup.calendar),
            checksums.changed_baselines(case.streams, facts),
            checksums.changed_edit_data(case.forcing, facts),
        )
        if problem := next(problems, None):
            more = f" and {len(suspects) - 3} more" if len(suspects) > 3 else ""
            raise InputError(f"{problem} These files have been written: {', '.join(suspects[:3])}{more}. {CURE}")
    return list(dict.fromkeys(changed))


def _require_same_samples(case: Case, samples: Mapping[str, Any], consumed: int) -> list[str]:
    """Refuses a sampled record that differs, and returns the sources in which such a one has yet to be read."""
    links = case.forcing.source_links
    changed = []
    for key, own_samples in samples.items():
        link, model = links[key]
        _, last_needed = link.extent(case.forcing.wiring.counts[model] - 1)
        origin = link.source_field.origin
        for start, end, checksum in own_samples:
            if end > last_needed or checksums.of_record(link, start, end) == checksum:
                continue
            if end <= consumed:
                date = case.setup.calendar.text(start)
                raise InputError(f"{link.need.name} in {origin} at {date} has changed since the run read it. {CURE}")
            changed.append(origin)
    return changed


def _require_same_edits(case: Case, directory: RunDirectory) -> None:
    """Refuses to build on the run in a directory if an edit that it has applied now means something else."""
    until = old_edits_until(directory, case.setup.stop)
    if until is None:
        return
    if case.control:
        until = min(until, case.setup.calendar.parse(case.control.at))
    for effect in case.forcing.effects:
        old_meaning.require_unapplied(effect.edit, effect.link.source_field, case.setup.start, until, directory.path)


def _require_same_as_control(case: Case) -> None:
    """Refuses a new branch whose control would not have come from today's inputs."""
    assert case.control
    before = case.control.directory.provenance
    if not fingerprints.suspects(before["inputs"], case.inputs.every):
        _require_same_samples(case, before.get("samples", {}), case.setup.stop)  # A remote store has no stamp.
        return
    # The control's checksums are of its own forcing, without the branch's edits.
    settings = case.control.settings.model_copy(update={"compute": case.settings.compute})
    path = case.control.directory.path
    options = CaseOptions(ignore_directory=True, partial=True, elsewhere=True, like=str(path), build=case.same_model)
    require_same_past(checked_case(settings, options), path)


def _is_same_platform(case: Case, before: Mapping[str, Any]) -> bool:
    """Elsewhere the same data may round differently, so there only the samples can tell."""
    return all(leg["platform"] == describe_platform(case.setup.device) for leg in before["legs"])
