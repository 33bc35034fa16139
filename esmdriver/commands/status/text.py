"""The facts of `status` as lines and tables for a terminal."""

import os
from collections import Counter
from datetime import timedelta

from esmdriver.commands.status.facts import Facts
from esmdriver.runtime.forcing_notes import describe_changes
from esmkernels.names import describe_kernels

TABLE_HEADS = ("directory", "kind", "model", "edits", "state", "done", "time left")


def table_rows(folder: Facts) -> list[list[str]]:
    """Returns a row under `TABLE_HEADS` for each piece of work in a folder."""
    return [
        [
            os.path.relpath(facts["directory"], folder["directory"]),
            facts["kind"],
            ", ".join(facts["models"].values()),
            str(len(facts["edits"]) or ""),
            facts["state"],
            "" if facts["progress"] is None else f"{facts['progress']:.0%}",
            _time_left(facts),
        ]
        for facts in folder["work"]
    ]


def problems(folder: Facts) -> list[str]:
    """Returns a line for each piece of work in a folder that cannot be read, or has lost results."""
    return [
        f"{os.path.relpath(facts['directory'], folder['directory'])} is {facts['outcome']}"
        for facts in folder["work"]
        if facts["state"] in ("unreadable", "incomplete")
    ]


def lines(facts: Facts) -> list[str]:
    """Returns the facts of one piece of work as lines for a terminal."""
    if facts["kind"] == "preparation":
        return _of_preparation(facts)
    headings = {
        "run": _heading_of_run,
        "campaign": _heading_of_campaign,
        "sweep": _heading_of_sweep,
        "training": _heading_of_training,
    }
    what, how_far = headings[facts["kind"]](facts)
    out = [
        f"{facts['directory']}: {what}",
        f"{how_far} ({facts['progress']:.0%}). Leg {len(facts['legs'])}: {facts['outcome']}",
    ]
    out += _lines_of_time_left(facts)
    out += [f"{name} is {facts['models'][name]}: {about}" for name, about in facts.get("about", {}).items()]
    precisions = ", ".join(f"{name} in {' and '.join(used)}" for name, used in facts["precision"].items())
    out.append(f"Precision: {precisions or 'not yet chosen'}, with {describe_kernels(facts['reference_kernels'])}")
    if facts["kind"] == "sweep":
        out += [f"{axis} sets {facts['keys'][axis]}: {', '.join(labels)}" for axis, labels in facts["axes"].items()]
    else:
        out += describe_changes(facts.get("fallbacks", {}), facts["edits"])
    if facts["kind"] == "run":
        out += _details_of_run(facts)
    out += [
        f"The {'point' if 'points' in facts else 'start'} {name} is {outcome}"
        for name, outcome in facts.get("problems", {}).items()
    ]
    if facts.get("last_epoch"):
        out.append("Loss: {train:.4g} in training, {validate:.4g} in validation".format(**facts["last_epoch"]))
    return out


def _of_preparation(facts: Facts) -> list[str]:
    state = f"State: {facts['outcome']}"
    if facts["progress"] is not None:
        state += f" ({facts['progress']:.0%})"
    return [f"{facts['directory']}: a prepared {facts['product']} store", state, *_lines_of_time_left(facts)]


def _lines_of_time_left(facts: Facts) -> list[str]:
    time_left = _time_left(facts)
    return [f"Time left: about {time_left} of computing"] if time_left else []


def _heading_of_run(facts: Facts) -> tuple[str, str]:
    return f"{facts['members']} members, {facts['start']} to {facts['stop']}", f"Reached {facts['reached']}"


def _heading_of_campaign(facts: Facts) -> tuple[str, str]:
    counts = ", ".join(f"{count} {state}" for state, count in Counter(facts["starts"].values()).items())
    return f"a campaign of {len(facts['starts'])} starts, with {facts['members']} members each", counts


def _heading_of_sweep(facts: Facts) -> tuple[str, str]:
    counts = ", ".join(f"{count} {state}" for state, count in Counter(facts["points"].values()).items())
    return f"a sweep of {len(facts['points'])} points", counts


def _heading_of_training(facts: Facts) -> tuple[str, str]:
    return f"a training of {facts['models']['model']}", f"Epoch {facts['epochs_done']} of {facts['epochs']}"


def _details_of_run(facts: Facts) -> list[str]:
    out = [f"Restarts: {', '.join(facts['restarts']) or 'none'}"]
    if facts["years_per_day"] is not None:
        out.append(f"Speed: {facts['years_per_day']:,.0f} simulated years a day")
    if facts["is_being_added_to"]:
        out.append("Streams or members that were added are not yet written. The same `run` command goes on with them.")
    if facts["damaged_restarts"]:
        out.append(f"Damaged restarts: {', '.join(facts['damaged_restarts'])}")
    if not facts["same_platform"]:
        out.append("The legs ran on different hardware or software, so the run is not bit for bit an unbroken one.")
    for field, (first, last) in facts["set_from_python"].items():
        out.append(f"A script has set {field}, first at {first} and last at {last}.")
    if facts["changed_inputs"]:
        out.append(f"Inputs that changed between legs: {', '.join(facts['changed_inputs'])}")
    if facts["seconds"]:
        out += ["", "Where the last leg's time went. Reading and writing overlap with the rest:"]
        longest_first = sorted(facts["seconds"].items(), key=lambda item: -item[1])
        out += [f"{part:<32}{seconds:>11.2f} s" for part, seconds in longest_first]
    return out


def _time_left(facts: Facts) -> str:
    if facts["seconds_left"] is None or facts["state"] == "finished":
        return ""
    return str(timedelta(seconds=round(facts["seconds_left"])))
