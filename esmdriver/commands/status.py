"""`status`: where a run stands."""

import os
from collections import Counter
from typing import Any

from esmdriver.rundir import lock, restart
from esmdriver.rundir.results import Campaign, open_run
from esmdriver.runtime.forcing_notes import describe_changes
from esmdriver.runtime.kernels import describe_kernels


def status(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """`state` is `running`, `finished`, `stopped`, `failed` or `killed`, or `incomplete` if a start has been lost.

    `reached` is where a new leg would begin.
    """
    run = open_run(directory)
    if isinstance(run, Campaign):
        return _of_campaign(run)
    period, legs, parse = run.namelist["run"], run.provenance["legs"], run.calendar.parse
    holder, restarts, damaged = lock.holder(run.directory), [], []
    for path in restart.listed(run.directory / "restart"):
        try:
            restarts.append(restart.read_manifest(path)["time"])
        except restart.Damaged:
            damaged.append(path.name)
    last = legs[-1] | ((holder and holder["news"]) or {})
    outcome = last["outcome"] or ("running" if holder else "killed")
    saved = min(restarts[-1] if restarts else period["start"], period["stop"], key=parse)
    reached = last.get("end", saved) if outcome == "running" else saved
    return {
        "directory": str(run.directory),
        "state": _state(outcome),
        "outcome": outcome,
        "start": period["start"],
        "stop": period["stop"],
        "reached": reached,
        "progress": (parse(reached) - parse(period["start"])) / (parse(period["stop"]) - parse(period["start"])),
        "members": run.namelist["ensemble"]["members"],
        "years_per_day": last.get("years_per_day"),
        "seconds": last.get("seconds", {}),
        "restarts": restarts,
        "damaged_restarts": damaged,
        "precision": {name: _precisions(name, run.provenance) for name in run.provenance["numerics"]},
        "reference_kernels": run.provenance.get("reference_kernels", []),
        "fallbacks": run.provenance.get("fallbacks", {}),
        "edits": run.namelist["edits"],
        "same_platform": all(leg["platform"] == legs[0]["platform"] for leg in legs),
        "changed_inputs": sorted({path for leg in legs for path in leg.get("changed_inputs", [])}),
        "legs": legs,
    }


def _precisions(model: str, provenance: dict[str, Any]) -> list[str]:
    """Those that its legs ran in. A CPU lacks some that a run may have begun with."""
    first = provenance["numerics"][model]["precision"]
    return list(dict.fromkeys(leg.get("precision", {}).get(model, first) for leg in provenance["legs"]))


def _numerics(facts: dict[str, Any]) -> str:
    precisions = ", ".join(f"{name} in {' and '.join(own)}" for name, own in facts["precision"].items())
    return f"Precision: {precisions or 'not yet chosen'}, with {describe_kernels(facts['reference_kernels'])}"


def _state(outcome: str) -> str:
    return outcome.split()[0].rstrip(":").replace("interrupted", "killed")


def _of_campaign(campaign: Campaign) -> dict[str, Any]:
    """`starts` holds the state of each, which is `waiting` until it has begun."""
    begun, legs = {start: status(run.directory) for start, run in campaign.runs.items()}, campaign.provenance["legs"]
    outcome = legs[-1]["outcome"] or ("running" if lock.holder(campaign.directory) else "killed")
    if lost := campaign.lost_starts:
        outcome = f"incomplete: it had finished, and has since lost {len(lost)} of its starts"
    return {
        "directory": str(campaign.directory),
        "state": _state(outcome),
        "outcome": outcome,
        "members": campaign.namelist["ensemble"]["members"],
        "progress": sum(facts["progress"] for facts in begun.values()) / len(campaign.starts),
        "starts": {start: begun[start]["state"] if start in begun else "waiting" for start in campaign.starts},
        "precision": {
            name: sorted({own for facts in begun.values() for own in facts["precision"][name]})
            for name in next(iter(begun.values()), {"precision": {}})["precision"]
        },
        "reference_kernels": sorted({kernel for facts in begun.values() for kernel in facts["reference_kernels"]}),
        "legs": legs,
    }


def lines(facts: dict[str, Any]) -> list[str]:
    if "starts" in facts:
        counts = ", ".join(f"{count} {state}" for state, count in Counter(facts["starts"].values()).items())
        return [
            f"{facts['directory']}: a campaign of {len(facts['starts'])} starts, with {facts['members']} members each",
            f"{counts} ({facts['progress']:.0%}). Leg {len(facts['legs'])}: {facts['outcome']}",
            _numerics(facts),
        ]
    out = [
        "{directory}: {members} members, {start} to {stop}".format(**facts),
        "Reached {reached} ({progress:.0%}). Leg {count}: {outcome}".format(count=len(facts["legs"]), **facts),
        f"Restarts: {', '.join(facts['restarts']) or 'none'}",
        _numerics(facts),
    ]
    out += describe_changes(facts["fallbacks"], facts["edits"])
    if facts["years_per_day"] is not None:
        out.append(f"Speed: {facts['years_per_day']:,.0f} simulated years a day")
    if facts["damaged_restarts"]:
        out.append(f"Damaged restarts: {', '.join(facts['damaged_restarts'])}")
    if not facts["same_platform"]:
        out.append("The legs ran on different hardware or software, so the run is not bit for bit an unbroken one.")
    if facts["changed_inputs"]:
        out.append(f"Inputs that changed between legs: {', '.join(facts['changed_inputs'])}")
    return [*out, "", *(f"{part:<32}{seconds:>11.2f} s" for part, seconds in facts["seconds"].items())]
