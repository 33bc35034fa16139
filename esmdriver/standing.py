"""`status`: where a run stands."""

import os
from typing import Any

from esmdriver import lock, restart
from esmdriver.analysis.results import Run


def status(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """`state` is `running`, `finished`, `stopped`, `failed` or `killed`. `reached` is where a new leg would begin."""
    run = Run(directory)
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
        "state": outcome.split()[0].rstrip(":").replace("interrupted", "killed"),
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
        "same_platform": all(leg["platform"] == legs[0]["platform"] for leg in legs),
        "changed_inputs": sorted({path for leg in legs for path in leg.get("changed_inputs", [])}),
        "legs": legs,
    }


def lines(facts: dict[str, Any]) -> list[str]:
    out = [
        "{directory}: {members} members, {start} to {stop}".format(**facts),
        "Reached {reached} ({progress:.0%}). Leg {count}: {outcome}".format(count=len(facts["legs"]), **facts),
        f"Restarts: {', '.join(facts['restarts']) or 'none'}",
    ]
    if facts["years_per_day"] is not None:
        out.append(f"Speed: {facts['years_per_day']:,.0f} simulated years a day")
    if facts["damaged_restarts"]:
        out.append(f"Damaged restarts: {', '.join(facts['damaged_restarts'])}")
    if not facts["same_platform"]:
        out.append("The legs ran on different hardware or software, so the run is not bit for bit an unbroken one.")
    if facts["changed_inputs"]:
        out.append(f"Inputs that changed between legs: {', '.join(facts['changed_inputs'])}")
    return [*out, "", *(f"{part:<32}{seconds:>11.2f} s" for part, seconds in facts["seconds"].items())]
