"""`status`: where a run, a campaign or a training stands, or each of those in a folder."""

import json
import os
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from esmdriver.clock import DAY, YEAR
from esmdriver.errors import InputError
from esmdriver.rundir import lock, restart
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import kind_of
from esmdriver.rundir.results import Campaign, Run
from esmdriver.runtime.forcing_notes import describe_changes
from esmdriver.runtime.kernels import describe_kernels

Facts = dict[str, Any]
TABLE_HEADS = ("directory", "kind", "model", "edits", "state", "done", "time left")


def status(directory: str | os.PathLike[str]) -> Facts:
    """Returns the facts about the work in a directory, as `esmdriver status --json` prints them. It writes nothing.

    For a run, a campaign or a training they include:

    - `kind`: `run`, `campaign` or `training`.
    - `state`: `running`, `finished`, `stopped`, `failed` or `killed`, or `incomplete` if a campaign has lost a start.
    - `progress`: the share that is done, from 0 to 1.
    - `seconds_left`: an estimate of the computing time that remains, or None.
    - `models`: each model's type, by its name. `edits`: those of the namelist.

    A run also has `reached`, the date at which a new leg would begin. A campaign has `starts`, with the state of each.
    For a folder that holds several directories of work, `kind` is `folder`, and `work` has the facts of each.
    """
    found = RunDirectory(os.path.abspath(directory))
    if not found.provenance:
        return _of_folder(found.path)
    kind = kind_of(found.provenance["namelist"])
    if kind == "training":
        return _of_training(found)
    return _of_run(Run(directory)) if kind == "run" else _of_campaign(Campaign(directory))


def _of_folder(folder: Path) -> Facts:
    """Looks one level down, and two where the first holds no work."""
    found = sorted(path.parent for path in folder.glob("*/provenance.json"))
    found += sorted(path.parent for path in folder.glob("*/*/provenance.json") if path.parents[1] not in found)
    if not found:
        raise InputError(
            f"{folder} is not the directory of a run: it has no provenance.json, nor has any folder in it."
        )
    return {"directory": str(folder), "kind": "folder", "work": [_listed(path) for path in found]}


def _listed(directory: Path) -> Facts:
    """One directory that cannot be read does not hide the others."""
    try:
        return status(directory)
    except InputError as error:
        unknown = {"kind": "", "progress": 0, "seconds_left": None, "models": {}, "edits": []}
        return {"directory": str(directory), "state": "unreadable", "outcome": str(error), **unknown}


def _of_run(run: Run) -> Facts:
    period = run.namelist["run"]
    legs = run.provenance["legs"]
    parse = run.calendar.parse
    restarts, damaged = _restart_dates(run.directory)

    holder = lock.holder(run.directory)
    last_leg = legs[-1] | (holder["news"] or {}) if holder else legs[-1]
    outcome = last_leg["outcome"] or ("running" if holder else "killed")
    saved = min(restarts[-1] if restarts else period["start"], period["stop"], key=parse)
    reached = saved
    if outcome == "running":
        reached = last_leg.get("end", saved)
    elif outcome == "finished":  # Its restarts may have been deleted since.
        reached = period["stop"]

    remaining = parse(period["stop"]) - parse(reached)
    speed = last_leg.get("years_per_day")
    return {
        **_common(run.directory, "run", outcome, legs),
        "progress": 1 - remaining / (parse(period["stop"]) - parse(period["start"])),
        "seconds_left": remaining / YEAR / speed * DAY if speed else None,
        "models": {name: run.namelist["components"][name]["type"] for name in run.provenance["numerics"]},
        "about": run.provenance["about"],
        "edits": run.namelist["edits"],
        "start": period["start"],
        "stop": period["stop"],
        "reached": reached,
        "members": run.namelist["ensemble"]["members"],
        "years_per_day": speed,
        "seconds": last_leg.get("seconds", {}),
        "restarts": restarts,
        "damaged_restarts": damaged,
        "precision": {name: _precisions(name, run.provenance) for name in run.provenance["numerics"]},
        "reference_kernels": run.provenance.get("reference_kernels", []),
        "fallbacks": run.provenance.get("fallbacks", {}),
        "same_platform": all(leg["platform"] == legs[0]["platform"] for leg in legs),
        "changed_inputs": sorted({path for leg in legs for path in leg.get("changed_inputs", [])}),
    }


def _of_campaign(campaign: Campaign) -> Facts:
    legs = campaign.provenance["legs"]
    outcome = _outcome(campaign.directory, legs)
    if lost := campaign.lost_starts:
        outcome = f"incomplete: it had finished, and has since lost {len(lost)} of its starts"
    begun = {start: _of_run(run) for start, run in campaign.runs.items()}
    progress = sum(facts["progress"] for facts in begun.values()) / len(campaign.starts)
    precisions: dict[str, set[str]] = {}
    for facts in begun.values():
        for name, used in facts["precision"].items():
            precisions.setdefault(name, set()).update(used)
    about = campaign.provenance["about"]
    return {
        **_common(campaign.directory, "campaign", outcome, legs),
        "progress": progress,
        "seconds_left": _seconds_left(legs, outcome, progress),
        "models": {name: campaign.namelist["components"][name]["type"] for name in about},
        "about": about,
        "edits": campaign.namelist["edits"],
        "members": campaign.namelist["ensemble"]["members"],
        "starts": {start: begun[start]["state"] if start in begun else "waiting" for start in campaign.starts},
        "precision": {name: sorted(used) for name, used in precisions.items()},
        "reference_kernels": sorted({kernel for facts in begun.values() for kernel in facts["reference_kernels"]}),
    }


def _of_training(directory: RunDirectory) -> Facts:
    namelist = directory.provenance["namelist"]
    legs = directory.provenance["legs"]
    outcome = _outcome(directory.path, legs)
    losses = directory.path / "losses.json"
    curve = json.loads(losses.read_bytes()) if losses.exists() else []
    epochs = sum(stage["epochs"] for stage in namelist["train"]["stages"])
    progress = 1 if outcome == "finished" else len(curve) / epochs
    return {
        **_common(directory.path, "training", outcome, legs),
        "progress": progress,
        "seconds_left": _seconds_left(legs, outcome, progress),
        "models": {"model": namelist["model"]["type"]},
        "edits": [],
        "epochs": epochs,
        "epochs_done": len(curve),
        "last_epoch": curve[-1] if curve else None,
        "precision": {"model": [directory.provenance.get("precision", "float32")]},
        "reference_kernels": legs[-1].get("reference_kernels", []),
    }


def _common(directory: Path, kind: str, outcome: str, legs: list[Facts]) -> Facts:
    state = outcome.split()[0].rstrip(":").replace("interrupted", "killed")
    return {"directory": str(directory), "kind": kind, "state": state, "outcome": outcome, "legs": legs}


def _outcome(directory: Path, legs: list[Facts]) -> str:
    return legs[-1]["outcome"] or ("running" if lock.holder(directory) else "killed")


def _restart_dates(directory: Path) -> tuple[list[str], list[str]]:
    """Returns the dates of a run's whole restarts, and the names of its damaged ones."""
    dates = []
    damaged = []
    for path in restart.listed(directory / "restart"):
        try:
            dates.append(restart.read_manifest(path)["time"])
        except restart.Damaged:
            damaged.append(path.name)
    return dates, damaged


def _precisions(model: str, provenance: Facts) -> list[str]:
    """Returns the precisions that a model's legs ran in. A CPU lacks some that a run may have begun with."""
    first = provenance["numerics"][model]["precision"]
    return list(dict.fromkeys(leg.get("precision", {}).get(model, first) for leg in provenance["legs"]))


def _seconds_left(legs: list[Facts], outcome: str, progress: float) -> float | None:
    """Estimates the time that remains from the time that all legs have taken. A killed leg's is not known."""
    ends = [leg.get("ended") for leg in legs]
    if outcome == "running":
        ends[-1] = datetime.now().astimezone().isoformat()
    if not progress or None in ends:
        return None
    spans = (datetime.fromisoformat(str(end)) - datetime.fromisoformat(leg["began"]) for leg, end in zip(legs, ends))
    return sum(spans, timedelta()).total_seconds() * (1 - progress) / progress


def table_rows(folder: Facts) -> list[list[str]]:
    """Returns a row under `TABLE_HEADS` for each piece of work in a folder."""
    return [
        [
            os.path.relpath(facts["directory"], folder["directory"]),
            facts["kind"],
            ", ".join(facts["models"].values()),
            str(len(facts["edits"]) or ""),
            facts["state"],
            f"{facts['progress']:.0%}",
            _time_left(facts),
        ]
        for facts in folder["work"]
    ]


def lines(facts: Facts) -> list[str]:
    """Returns the facts of a run, a campaign or a training as lines for a terminal."""
    headings = {"run": _heading_of_run, "campaign": _heading_of_campaign, "training": _heading_of_training}
    what, how_far = headings[facts["kind"]](facts)
    out = [
        f"{facts['directory']}: {what}",
        f"{how_far} ({facts['progress']:.0%}). Leg {len(facts['legs'])}: {facts['outcome']}",
    ]
    if time_left := _time_left(facts):
        out.append(f"Time left: about {time_left} of computing")
    out += [f"{name} is {facts['models'][name]}: {about}" for name, about in facts.get("about", {}).items()]
    precisions = ", ".join(f"{name} in {' and '.join(used)}" for name, used in facts["precision"].items())
    out.append(f"Precision: {precisions or 'not yet chosen'}, with {describe_kernels(facts['reference_kernels'])}")
    out += describe_changes(facts.get("fallbacks", {}), facts["edits"])
    if facts["kind"] == "run":
        out += _details_of_run(facts)
    if facts.get("last_epoch"):
        out.append("Loss: {train:.4g} in training, {validate:.4g} in validation".format(**facts["last_epoch"]))
    return out


def _heading_of_run(facts: Facts) -> tuple[str, str]:
    return f"{facts['members']} members, {facts['start']} to {facts['stop']}", f"Reached {facts['reached']}"


def _heading_of_campaign(facts: Facts) -> tuple[str, str]:
    counts = ", ".join(f"{count} {state}" for state, count in Counter(facts["starts"].values()).items())
    return f"a campaign of {len(facts['starts'])} starts, with {facts['members']} members each", counts


def _heading_of_training(facts: Facts) -> tuple[str, str]:
    return f"a training of {facts['models']['model']}", f"Epoch {facts['epochs_done']} of {facts['epochs']}"


def _details_of_run(facts: Facts) -> list[str]:
    out = [f"Restarts: {', '.join(facts['restarts']) or 'none'}"]
    if facts["years_per_day"] is not None:
        out.append(f"Speed: {facts['years_per_day']:,.0f} simulated years a day")
    if facts["damaged_restarts"]:
        out.append(f"Damaged restarts: {', '.join(facts['damaged_restarts'])}")
    if not facts["same_platform"]:
        out.append("The legs ran on different hardware or software, so the run is not bit for bit an unbroken one.")
    if facts["changed_inputs"]:
        out.append(f"Inputs that changed between legs: {', '.join(facts['changed_inputs'])}")
    return [*out, "", *(f"{part:<32}{seconds:>11.2f} s" for part, seconds in facts["seconds"].items())]


def _time_left(facts: Facts) -> str:
    if facts["seconds_left"] is None or facts["state"] == "finished":
        return ""
    return str(timedelta(seconds=round(facts["seconds_left"])))
