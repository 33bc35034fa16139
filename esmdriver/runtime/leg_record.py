"""What a leg says of itself as it begins: in the provenance, in the log, and in its stores."""

import logging
import math
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from esmdriver.runtime import checksums, input_checks
from esmdriver.runtime.case import Case
from esmdriver.runtime.forcing_notes import describe_changes
from esmdriver.runtime.kernels import log_failures
from esmkernels.names import describe_kernels

log = logging.getLogger("esmdriver")


def begin_leg(case: Case, time: int, changed_inputs: list[str], campaign_id: str | None) -> None:
    """Records a leg that begins at `time`. `changed_inputs` differ since the last, but not where they were read."""
    start = case.setup.calendar.text(min(time, case.setup.stop))
    of_leg = {
        "coupled": case.ensemble.coupled,
        "processes": case.ensemble.communicator.size,
        "precision": case.models.precisions,
        "start": start,
        "changed_inputs": changed_inputs,
    }
    of_run = _facts_of_run(case)
    if campaign_id and not case.directory.provenance:
        of_run["campaign_id"] = campaign_id
    case.directory.begin_leg(case.settings.resolved(), case.setup.device, of_leg, **of_run)
    _log_beginning(case, start, changed_inputs)


def store_attributes(case: Case) -> dict[str, Any]:
    """Returns the attributes that every history store of the run carries."""
    attrs: dict[str, Any] = {
        "source": f"esmdriver {version('esmdriver')}",
        "run_id": case.directory.identity,
        "leg_id": case.directory.leg_ids[-1] if case.ensemble.communicator.is_root else None,
        "start": case.settings.run.start,
    }
    if case.settings.run.description:
        attrs["summary"] = case.settings.run.description
    if changes := _forcing_changes(case):
        attrs["forcing_changes"] = "\n".join(changes)
    return attrs


def _facts_of_run(case: Case) -> dict[str, Any]:
    known = case.directory.provenance.get("inputs", {})
    if case.has_restart:  # The initial state is not opened again, so its fingerprints are carried over.
        initial_paths = case.directory.provenance.get("initial_inputs", list(known))
    else:
        initial_paths = list(case.inputs.initial)
    facts = {
        "about": case.models.descriptions,
        "numerics": {name: asdict(numerics) for name, numerics in case.models.numerics.items()},
        "reference_kernels": sorted(case.kernels.disabled),
        "stream_rules": case.stream_rules,
        "weights": case.models.weights,
        "commits": case.commits,
        "inputs": {path: known[path] for path in known if path in initial_paths} | case.inputs.every,
        "fixed_inputs": case.inputs.fixed,
        "initial_inputs": initial_paths,
        "forcing_members": math.lcm(*case.forcing.member_counts, case.directory.provenance.get("forcing_members", 1)),
        "fallbacks": case.forcing.fallbacks,
        "old_edits_until": input_checks.old_edits_until(case.directory, case.setup.stop),
        "samples": checksums.sample_forcing(case.forcing),
    }
    if not case.has_restart:
        facts["initial_checksums"] = checksums.of_initial_states(case.forcing, case.setup.calendar)
    return facts


def _forcing_changes(case: Case) -> list[str]:
    return describe_changes(case.forcing.fallbacks, case.settings.resolved()["edits"])


def _log_beginning(case: Case, start: str, changed_inputs: list[str]) -> None:
    setup = case.setup
    processes = case.ensemble.communicator.size
    where = f"{setup.device.type}, in {processes} processes" if processes > 1 else setup.device
    stop = setup.calendar.text(setup.stop)
    log.info("Running %d members from %s to %s on %s.", case.ensemble.size, start, stop, where)
    log_failures(case.kernels)
    log.debug("It uses %s.", describe_kernels(case.kernels.disabled))
    for name, description in case.models.descriptions.items():
        log.info("%s, in %s: %s", name, case.models.precisions[name], description)
    for revision, commit in case.commits.items():
        if not revision.endswith(commit):
            log.info("%s is the commit %s.", revision, commit)
    for line in (*_forcing_changes(case), *case.forcing.describe_edits()):
        log.info("%s", line)
    if changed_inputs:
        listed = ", ".join(changed_inputs)
        log.warning("These inputs have changed since the last leg, but not where the run has read them: %s.", listed)
