"""Which runs may be compared or pooled, and in what they differ."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from esmdriver.errors import InputError
from esmdriver.fields import FIELDS
from esmdriver.namelist.points import name_of, points_of
from esmdriver.namelist.schema import SweepSettings, load
from esmdriver.rundir import fingerprints
from esmdriver.rundir.experiment import differences, experiment_of
from esmdriver.rundir.results import Results, Run, Sweep, open_run

HARMLESS = ("platform", "perhaps")  # These changes are listed, but do not keep runs from being pooled.

_KEYS_OF_MEANING = ("every", "time", "grid", "region", "depth", "average")  # Of a stream.

log = logging.getLogger("esmdriver")


def open_pairs(paths: Sequence[str | os.PathLike[str]]) -> list[tuple[Results, Results]]:
    """Returns the runs, campaigns or sweeps two by two."""
    if not paths or len(paths) % 2:
        raise InputError("compare takes two runs, or several pairs of runs with other seeds.")
    opened: list[Results] = [open_run(path) for path in paths]
    for results in opened:
        results.require_every_start()
        if not results.finished:
            log.warning("%s has not finished. Only its complete records are compared.", results.directory)
    if opened[0].calendar != opened[1].calendar:
        raise InputError(f"{opened[0].directory} and {opened[1].directory} differ in their calendar.")
    return list(zip(opened[::2], opened[1::2]))


def pairs_of_points(pairs: Sequence[tuple[Results, Results]]) -> dict[str, list[tuple[Results, Results]]]:
    """Returns the pairs for each point of the second's sweep that has begun. The first may share some axes."""
    first, second = pairs[0]
    labels = second.labels if isinstance(second, Sweep) else {}
    if isinstance(first, Sweep) and not first.labels.keys() <= labels.keys():
        raise InputError(
            f"{first.directory} is a sweep with axes that {second.directory} lacks. Name the control first, and the "
            "sweep second."
        )
    found = {}
    for name, point in points_of(labels).items():
        runs = [_at_point(results, point) for pair in pairs for results in pair]
        begun = [run for run in runs if run is not None]
        if len(begun) == len(runs):
            found[name] = list(zip(begun[::2], begun[1::2]))
    if not found:
        raise InputError(f"No point of {second.directory} has both begun and a control in {first.directory}.")
    return found


def _at_point(results: Results, point: Mapping[str, str]) -> Results | None:
    if not isinstance(results, Sweep):
        return results
    return results.points.get(name_of({axis: point.get(axis, "") for axis in results.labels}))


def common_starts(pairs: Sequence[tuple[Results, Results]]) -> list[list[Run]]:
    """Returns the runs of each side of each pair in turn: a single one, or the starts that all campaigns have begun.

    Every later pair must be a replicate of the first.
    """
    sides = [results for pair in pairs for results in pair]
    if len({type(results) for results in sides}) > 1:
        raise InputError(
            "A campaign can be compared only with a campaign. Name one of the runs in its folder 'starts'."
        )
    runs = [results.runs for results in sides]
    if isinstance(sides[0], Run):
        starts = [list(own.values()) for own in runs]
    else:
        begun = [start for start in runs[0] if all(start in own and own[start].has_records for own in runs)]
        if not begun:
            raise InputError(f"The campaigns {sides[0].directory} and {sides[1].directory} share no start with output.")
        starts = [[own[start] for start in begun] for own in runs]
    _require_replicates([own[0] for own in starts[::2]])
    _require_replicates([own[0] for own in starts[1::2]])
    return starts


def changes(first: Results, second: Results) -> Iterator[str]:
    """Yields what makes the states of two runs or campaigns differ. A line that is not certain says `perhaps`."""
    keys = []
    for key, old, new in differences(_made_from(first), _made_from(second)):
        keys.append(key)
        yield f"{key}: {_shown(old)}, then {_shown(new)}"
    yield from _changed_inputs(first, second, same_experiment=all(key.startswith("ensemble") for key in keys))


def first_difference(first: Run, second: Run) -> str:
    """Returns the date from which two runs differ."""
    start = max(run.namelist["run"]["start"] for run in (first, second))
    ours = first.namelist["edits"]
    theirs = second.namelist["edits"]
    begins = [
        edit.get("at") or edit.get("from", start) for edit in [*ours, *theirs] if (edit in ours) != (edit in theirs)
    ]
    only_edits = all(line.startswith(("edits", "ensemble.members", *HARMLESS)) for line in changes(first, second))
    return max(start, min(begins)) if begins and only_edits else start


def shared_streams(first: Run, second: Run) -> list[str]:
    """Returns the names of the streams that two runs share. Their values must mean the same in both."""
    both = f"{first.directory} and {second.directory}"
    names = [name for name in first if name in second]
    if not names:
        raise InputError(f"{both} have no stream of the same name.")
    for name in names:
        if any(first.settings(name).get(key) != second.settings(name).get(key) for key in _KEYS_OF_MEANING):
            raise InputError(f"The stream '{name}' is not reduced in the same way in {both}.")
        if _averages_over_land(first, name) != _averages_over_land(second, name):
            raise InputError(
                f"The stream '{name}' is not reduced in the same way in {both}. One was begun by version 0.2, whose "
                "means of the atmosphere's fields include land. Run it again in a new directory."
            )
    for name, diagnostic in first.namelist.get("diagnostics", {}).items():
        if second.namelist.get("diagnostics", {}).get(name, diagnostic) != diagnostic:
            raise InputError(f"diagnostics.{name} differs between {both}.")
    return names


def _averages_over_land(run: Run, name: str) -> bool:
    """Returns whether a stream holds means in space of atmospheric fields, as version 0.2 took them."""
    if run.provenance.get("stream_rules", 1) > 1:
        return False
    stream = run.settings(name)
    averaged = list(stream["indices"])
    if stream["grid"] != "native" or stream.get("average"):
        averaged += stream["variables"]
    diagnostics = run.namelist.get("diagnostics", {})
    fields = [diagnostics[key]["field"] if key in diagnostics else key for key in averaged]
    return any(field in FIELDS and not FIELDS[field].marine for field in fields)


def _require_replicates(runs: Sequence[Run]) -> None:
    if len({run.namelist["ensemble"]["seed"] for run in runs}) < len(runs):
        raise InputError("Two pairs have the same seed, so they are not replicates. Give each its own ensemble.seed.")
    first, *others = runs
    for run in others:
        if odd := [line for line in changes(first, run) if not line.startswith(("ensemble.seed", *HARMLESS))]:
            raise InputError(
                f"{run.directory} is no replicate of {first.directory}: {odd[0]}. List the runs pair by pair."
            )
        shared_streams(first, run)


def _shown(value: Any) -> str:
    return "none" if value is None else str(value).replace("'", "")


def _made_from(results: Results) -> dict[str, Any]:
    """Returns all that decides a run's states, other than the content of its inputs."""
    try:
        settings = load(results.namelist)  # This fills in the defaults of keys that are newer than the run.
        assert not isinstance(settings, SweepSettings)
        experiment = experiment_of(settings.resolved(), settings.models)
    except InputError:  # One of its components is a plug-in that this process lacks.
        experiment = experiment_of(results.namelist, results.provenance["about"])
    provenance = next(iter(results.runs.values()), results).provenance  # A campaign's is its first start's.
    return experiment | {
        "precision": {name: entry["precision"] for name, entry in provenance.get("numerics", {}).items()},
        "reference kernels": provenance.get("reference_kernels") or None,
        "what a script set": provenance["legs"][-1].get("forcing_read", {}).get("set_from_python"),
        "platform": provenance["legs"][-1]["platform"],
    }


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
        changed += doubted
        doubted = []
    yield from (f"the content of {path}" for path in changed)
    yield from (f"perhaps the content of {path}, which was written or copied between the two" for path in doubted)
