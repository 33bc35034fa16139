"""Gathers the facts that `status` shows. They are plain dictionaries, as in its JSON."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from esmdriver.clock import DAY, YEAR
from esmdriver.commands.status import time_left
from esmdriver.errors import InputError
from esmdriver.files import is_url
from esmdriver.namelist.points import folder_of, folder_of_point, points_of
from esmdriver.preparation.destination import NOTHING_COMPLETE, work_directory
from esmdriver.rundir import lock, ownership, restart
from esmdriver.rundir.completeness import Contents
from esmdriver.rundir.directory import REPLAY_FOLDER, RunDirectory
from esmdriver.rundir.lifecycle import kind_of
from esmdriver.rundir.results import Campaign, NotWritten, Run, Sweep
from esmdriver.training.losses import LOSSES, read_losses

Facts = dict[str, Any]


def status(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the facts about the work in a directory, as `esmdriver status --json` prints them. It writes nothing.

    For a run, a campaign, a sweep, a training or a prepared store they include:

    - `kind`: `run`, `campaign`, `sweep`, `training` or `preparation`.
    - `state`: `running`, `finished`, `stopped`, `failed` or `killed`. It is `incomplete` if a campaign has lost a
      start, or a store on a local disk has lost records. `outcome` gives the reason.
    - `progress`: the share that is done, from 0 to 1.
    - `seconds_left`: an estimate of the computing time that remains, or None.
    - `models`: each model's type, by its name. `edits`: those of the namelist.

    A run also has `reached`: the date that it is at while it runs, and otherwise the date from which it would go on.
    A campaign has `starts`, and a sweep `points`, with the state of each. For a folder of work, `kind` is
    `folder`, and `work` has the facts of each. There, and among starts, a damaged one has the state `unreadable`.
    """
    found = RunDirectory(os.path.abspath(directory))
    if not found.provenance:
        if ownership.mark_at(found.path) == ownership.Mark("prepared store"):
            return _of_preparation(found.path)
        return _of_folder(found.path)
    kind = kind_of(found.provenance["namelist"])
    if kind == "training":
        return _of_training(found)
    if kind == "sweep":
        return _of_sweep(Sweep(directory))
    return _of_run(Run(directory)) if kind == "run" else _of_campaign(Campaign(directory))


def _of_folder(folder: Path) -> Facts:
    """Looks one level down, and two where the first holds no work."""
    if not folder.exists():
        raise InputError(f"{folder} does not exist.")
    found = _work_in(folder)
    for inner in sorted(folder.glob("*/")):
        if inner not in found:
            found += _work_in(inner)
    if not found:
        raise InputError(
            f"{folder} is not the directory of a run: it has no provenance.json, nor has any folder in it."
        )
    return {"directory": str(folder), "kind": "folder", "work": [_listed(path) for path in found]}


def _work_in(folder: Path) -> list[Path]:
    """Returns the directories of work directly in a folder. One that has lost its provenance still has its log."""
    return sorted({path.parent for name in ("provenance.json", "run.log") for path in folder.glob(f"[!.]*/{name}")})


def _listed(directory: Path) -> Facts:
    """One directory that cannot be read does not hide the others."""
    try:
        if not (directory / "provenance.json").exists():
            raise InputError("it has no provenance.json.")
        return status(directory)
    except InputError as error:
        return _unreadable(directory, error)


def _of_start(campaign: Campaign, start: str) -> Facts:
    try:
        return _of_run(campaign.run_from(start))
    except InputError as error:
        return _unreadable(folder_of(campaign.directory, start), error)


def _unreadable(directory: Path, error: InputError) -> Facts:
    unknown: Facts = {"progress": None, "seconds_left": None, "models": {}, "edits": []}
    return _common(directory, "", f"unreadable: {error}", legs=[]) | unknown


def _of_run(run: Run) -> Facts:
    period = run.namelist["run"]
    legs = run.provenance["legs"]
    parse = run.calendar.parse
    whole, damaged = _restarts(run.directory)
    restarts = list(whole.values())

    holder = lock.holder(run.directory)
    last_leg = legs[-1] | (holder["news"] or {}) if holder else legs[-1]
    outcome = last_leg["outcome"] or ("running" if holder else "killed")
    saved = min(restarts[-1] if restarts else period["start"], period["stop"], key=parse)
    reached = saved
    if outcome == "running":
        reached = last_leg.get("end", saved)
    elif outcome == "finished":  # Its restarts may have been deleted since.
        reached = period["stop"]
    if not outcome.startswith(("running", "failed")) and (loss := _lost_output(run)):
        outcome = f"incomplete: {loss}"

    remaining = parse(period["stop"]) - parse(reached)
    speed = time_left.years_per_day(run, [*legs[:-1], last_leg], latest_restart=max(whole, default=None))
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
        "is_being_added_to": any(run.directory.glob(f"{REPLAY_FOLDER}*")),
        "set_from_python": last_leg.get("forcing_read", {}).get("set_from_python", {}),
        "same_platform": all(leg["platform"] == legs[0]["platform"] for leg in legs),
        "changed_inputs": sorted({path for leg in legs for path in leg.get("changed_inputs", [])}),
    }


def _lost_output(run: Run) -> str | None:
    """Returns why one of a run's stores cannot be read, if so. Remote stores are not asked."""
    try:
        for stream in run:
            if not is_url(run.location(stream)):
                with suppress(NotWritten):
                    run.group(stream)
    except InputError as error:
        return str(error)
    return None


def _of_campaign(campaign: Campaign) -> Facts:
    legs = campaign.provenance["legs"]
    outcome = _outcome(campaign.directory, legs)
    found = {start: _of_start(campaign, start) for start in campaign.begun}
    states = {start: found[start]["state"] if start in found else "waiting" for start in campaign.starts}
    lost = [start for start, state in states.items() if state != "finished"]
    if outcome == "finished" and lost:
        outcome = f"incomplete: it had finished, and has since lost {len(lost)} of its starts"
    begun = {start: facts for start, facts in found.items() if facts["kind"] == "run"}
    progress = sum(facts["progress"] for facts in begun.values()) / len(campaign.starts)
    about = campaign.provenance["about"]
    return {
        **_common(campaign.directory, "campaign", outcome, legs),
        "progress": progress,
        "seconds_left": time_left.of_campaign(begun.values(), progress),
        "models": {name: campaign.namelist["components"][name]["type"] for name in about},
        "about": about,
        "edits": campaign.namelist["edits"],
        "members": campaign.namelist["ensemble"]["members"],
        "starts": states,
        "problems": {
            start: found[start]["outcome"] for start in found if states[start] in ("unreadable", "incomplete")
        },
        **_numerics_of(list(begun.values())),
    }


def _of_sweep(sweep: Sweep) -> Facts:
    legs = sweep.provenance["legs"]
    outcome = _outcome(sweep.directory, legs)
    folders = {name: folder_of_point(sweep.directory, name) for name in points_of(sweep.labels)}
    found = {name: _listed(folder) for name, folder in folders.items() if (folder / "provenance.json").exists()}
    states = {name: found[name]["state"] if name in found else "waiting" for name in folders}
    lost = [name for name, state in states.items() if state != "finished"]
    if outcome == "finished" and lost:
        outcome = f"incomplete: it had finished, and has since lost {len(lost)} of its points"
    begun = [facts for facts in found.values() if facts["kind"]]
    progress = sum(facts["progress"] for facts in begun) / len(folders)
    types: dict[str, dict[str, None]] = {}
    for facts in begun:
        for name, kind in facts["models"].items():
            types.setdefault(name, {})[kind] = None
    return {
        **_common(sweep.directory, "sweep", outcome, legs),
        "progress": progress,
        "seconds_left": time_left.of_campaign(begun, progress),
        "models": {name: " or ".join(kinds) for name, kinds in types.items()},
        "edits": begun[0]["edits"] if begun else [],
        "axes": sweep.labels,
        "keys": {axis: own["key"] for axis, own in sweep.namelist["sweep"].items()},
        "points": states,
        "problems": {
            name: found[name]["outcome"] for name in found if states[name] in ("unreadable", "incomplete", "failed")
        },
        **_numerics_of(begun),
    }


def _numerics_of(parts: list[Facts]) -> Facts:
    """Returns the precisions and the reference kernels that any of several runs has used."""
    precisions: dict[str, set[str]] = {}
    for facts in parts:
        for name, used in facts["precision"].items():
            precisions.setdefault(name, set()).update(used)
    return {
        "precision": {name: sorted(used) for name, used in precisions.items()},
        "reference_kernels": sorted({kernel for facts in parts for kernel in facts["reference_kernels"]}),
    }


def _of_training(directory: RunDirectory) -> Facts:
    namelist = directory.provenance["namelist"]
    legs = directory.provenance["legs"]
    outcome = _outcome(directory.path, legs)
    losses = directory.path / LOSSES
    curve = read_losses(directory.path)
    shares = time_left.shares_of_work(namelist["train"])
    epochs = len(shares) - 1
    epochs_done = epochs if outcome == "finished" else min(len(curve), epochs)
    return {
        **_common(directory.path, "training", outcome, legs),
        "progress": shares[epochs_done],
        "seconds_left": 0 if outcome == "finished" else time_left.of_training(legs, shares, epochs_done, losses),
        "models": {"model": namelist["model"]["type"]},
        "edits": [],
        "epochs": epochs,
        "epochs_done": epochs_done,
        "last_epoch": curve[-1] if curve else None,
        "precision": {"model": [directory.provenance.get("precision", "float32")]},
        "reference_kernels": legs[-1].get("reference_kernels", []),
    }


def _of_preparation(store: Path) -> Facts:
    """The store itself says whether it is finished, since it may have been copied without its legs."""
    attrs = ownership.attributes_of(str(store)) or {}
    directory = work_directory(store)
    legs = directory.provenance.get("legs", [])
    holder = lock.holder(directory.path)
    last_leg = legs[-1] if legs else {}
    news = holder["news"] if holder else last_leg
    outcome = _outcome(directory.path, legs) if legs else "killed"
    is_filled = attrs.get("complete_until", NOTHING_COMPLETE) != NOTHING_COMPLETE
    if is_filled and not holder:
        lost = Contents(str(store)).missing_files()
        outcome = f"incomplete: it has lost {len(lost)} of its files" if lost else "finished"
    elif outcome == "finished":
        outcome = "incomplete: it is a copy from before the end"
    return {
        **_common(store, "preparation", outcome, legs),
        "progress": 1.0 if outcome == "finished" else news.get("progress"),
        "seconds_left": news.get("seconds_left"),
        "models": {},
        "edits": [],
        "product": attrs["esmdriver_kind"],
    }


def _common(directory: Path, kind: str, outcome: str, legs: list[Facts]) -> Facts:
    state = outcome.split()[0].rstrip(":").replace("interrupted", "killed")
    return {"directory": str(directory), "kind": kind, "state": state, "outcome": outcome, "legs": legs}


def _outcome(directory: Path, legs: list[Facts]) -> str:
    return legs[-1]["outcome"] or ("running" if lock.holder(directory) else "killed")


def _restarts(directory: Path) -> tuple[dict[Path, str], list[str]]:
    """Returns the date of each of a run's whole restarts, and the names of its damaged ones."""
    dates = {}
    damaged = []
    for path in restart.listed(directory / "restart"):
        try:
            dates[path] = restart.inspect(path)["time"]
        except restart.Damaged:
            if (path / restart.MANIFEST).exists():  # Otherwise a running leg has just pruned it.
                damaged.append(path.name)
    return dates, damaged


def _precisions(model: str, provenance: Facts) -> list[str]:
    """Returns the precisions that a model's legs ran in. A CPU lacks some that a run may have begun with."""
    first = provenance["numerics"][model]["precision"]
    return list(dict.fromkeys(leg.get("precision", {}).get(model, first) for leg in provenance["legs"]))
