"""Which runs may be compared, and in what they differ."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from esmdriver.errors import InputError
from esmdriver.namelist.schema import load
from esmdriver.rundir import fingerprints
from esmdriver.rundir.experiment import differences, experiment_of
from esmdriver.rundir.results import Results, Run, open_run

HARMLESS = ("platform", "perhaps")  # These changes are listed, but do not keep runs from being pooled.

log = logging.getLogger("esmdriver")


def pairs(paths: Sequence[str | os.PathLike[str]]) -> list[tuple[Run, Run]]:
    if not paths or len(paths) % 2:
        raise InputError("compare takes two runs, or several pairs of runs with other seeds.")
    runs = []
    for path in paths:
        if not isinstance(run := open_run(path), Run):
            raise InputError(f"{path} is a campaign. Score it, or compare one of the runs in its folder 'starts'.")
        if not run.finished:
            log.warning("%s has not finished. Only its complete records are compared.", run.directory)
        runs.append(run)
    if runs[0].calendar != runs[1].calendar:
        raise InputError(f"{runs[0].directory} and {runs[1].directory} differ in their calendar.")
    for side in (runs[::2], runs[1::2]):
        if len({run.namelist["ensemble"]["seed"] for run in side}) < len(side):
            raise InputError(
                "Two pairs have the same seed, so they are not replicates. Give each its own ensemble.seed."
            )
        for run in side[1:]:
            if odd := [line for line in changes(side[0], run) if not line.startswith(("ensemble.seed", *HARMLESS))]:
                raise InputError(
                    f"{run.directory} is no replicate of {side[0].directory}: {odd[0]}. List the runs pair by pair."
                )
            shared(side[0], run)
    return list(zip(runs[::2], runs[1::2]))


def changes(first: Results, second: Results) -> Iterator[str]:
    """What makes the states of two runs, or of two campaigns, differ. A line that is not certain says `perhaps`."""

    def shown(value: Any) -> str:
        return "none" if value is None else str(value).replace("'", "")

    ours, theirs = _made_from(first), _made_from(second)
    unlike = {key: f"{key}: {shown(old)}, then {shown(new)}" for key, old, new in differences(ours, theirs)}
    yield from unlike.values()

    yield from _changed_inputs(first, second, same_experiment=all(key.startswith("ensemble") for key in unlike))


def _changed_inputs(first: Results, second: Results, same_experiment: bool) -> Iterator[str]:
    """Yields a line for each input whose values differed between two runs, or may have."""
    old, new = (run.provenance.get("inputs", {}) | run.provenance.get("weights", {}) for run in (first, second))
    shared_paths = sorted(old.keys() & new.keys())
    changed = [path for path in shared_paths if not fingerprints.same(old[path], new[path])]
    doubted = [path for path in shared_paths if fingerprints.in_doubt(old[path], new[path])]

    # Where nothing else sets the forcing apart, its checksums tell for certain whether it was the same.
    ours, theirs = (run.provenance["legs"][-1].get("forcing_read", {}) for run in (first, second))
    are_telling = same_experiment and ours.get("steps", 0) == theirs.get("steps")
    if are_telling and ours["forcing_checksums"] != theirs["forcing_checksums"]:
        yield from [f"the content of {path}" for path in changed + doubted] or ["the values of the forcing"]
        return

    if not changed and not doubted:
        return

    # A file may have been copied, or lengthened, and still give both runs just what they read.
    from esmdriver.runtime.input_checks import came_from_todays_inputs

    verdicts = {came_from_todays_inputs(run.directory) for results in (first, second) for run in results.runs.values()}
    if verdicts == {True}:
        return
    if {True, False} <= verdicts:
        changed, doubted = changed + doubted, []
    yield from (f"the content of {path}" for path in changed)
    yield from (f"perhaps the content of {path}, which was written or copied between the two" for path in doubted)


def _made_from(results: Results) -> dict[str, Any]:
    settings = load(results.namelist)
    own = next(iter(results.runs.values()), results).provenance  # A campaign's are its first start's.
    return experiment_of(settings.resolved(), settings.models) | {
        "precision": {name: entry["precision"] for name, entry in own.get("numerics", {}).items()},
        "reference kernels": own.get("reference_kernels") or None,
        "platform": own["legs"][-1]["platform"],
    }


def parting(first: Run, second: Run) -> str:
    """The date from which the two runs differ."""
    start = max(run.namelist["run"]["start"] for run in (first, second))
    a, b = first.namelist["edits"], second.namelist["edits"]
    begins = [edit.get("from", start) for edit in [*a, *b] if (edit in a) != (edit in b)]
    only_edits = all(line.startswith(("edits", "ensemble.members", *HARMLESS)) for line in changes(first, second))
    return max(start, min(begins)) if begins and only_edits else start


def shared(first: Run, second: Run) -> list[str]:
    """The streams whose values mean the same in both."""

    def meaning(run: Run, name: str) -> Any:
        stream = run.settings(name)
        return [stream.get(key) for key in ("every", "time", "grid", "region", "depth", "average")]

    if not (names := [name for name in first if name in second]):
        raise InputError(f"{first.directory} and {second.directory} have no stream of the same name.")
    for name in names:
        if meaning(first, name) != meaning(second, name):
            raise InputError(
                f"The stream '{name}' is not reduced in the same way in {first.directory} and {second.directory}."
            )
    for name, diagnostic in first.namelist.get("diagnostics", {}).items():
        if second.namelist.get("diagnostics", {}).get(name, diagnostic) != diagnostic:
            raise InputError(f"diagnostics.{name} differs between {first.directory} and {second.directory}.")
    return names
