"""The example `benchmark` from the command line."""

import json
import tempfile
from pathlib import Path

from benchmarks import fme_case
from benchmarks.common import Options, have, process, row, show
from esmdriver.catalogue import example_path

BACKGROUND = ("reading forcing", "writing history", "writing restarts")


def ours(
    *overrides: str, example: str = "benchmark", module: str = "esmdriver"
) -> tuple[float, float, dict[str, float]]:
    """The seconds, the peak gigabytes, and the seconds by part."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [word for override in ("run.directory=run", *overrides) for word in ("--set", override)]
        seconds, peak = process("-m", module, "run", example_path(example), *settings, folder=folder)
        return seconds, peak, json.loads(Path(folder, "run/provenance.json").read_text())["legs"][0]["seconds"]


def against_peer(options: Options) -> None:
    """paper size with monthly output, from the shell; seconds for each member and call, from two lengths of run"""
    members, lengths = (10, (4, 44)) if options.gpu else (4, (2, 8))
    extra = members * (lengths[1] - lengths[0])
    runs = [
        ours(f"ensemble.members={members}", f"run.length={8 * calls}d", f"compute.device={options.device}")
        for calls in (1, *lengths)
    ][1:]
    peers, whole = {}, {}
    note = f"peak {runs[1][1]:.1f} GB"
    if have("fme"):
        theirs = []
        for calls in lengths:
            with tempfile.TemporaryDirectory() as folder:
                fme_case.prepare(Path(folder), members, calls)
                theirs.append(process("-m", "benchmarks.fme_case", Path(folder, "case.yaml")))
        peers, whole = {"fme": (theirs[1][0] - theirs[0][0]) / extra}, {"fme": theirs[1][0]}
        note += f" (fme {theirs[1][1]:.1f} GB)"
    row(f"{members} members, each further call", (runs[1][0] - runs[0][0]) / extra, peers)
    row(f"{members} members, {lengths[1]} calls, with start-up", runs[1][0], whole, note)


def headline(options: Options) -> None:
    """50 members at paper size with monthly statistics: 5 years on a GPU, and 32 days on a CPU"""
    seconds, peak, parts = ours(f"compute.device={options.device}", *([] if options.gpu else ["run.length=32d"]))
    stepping = sum(
        value
        for part, value in parts.items()
        if part not in (*BACKGROUND, "setting up", "restarts", "waiting for output")
    )
    listed = ", ".join(f"{part} {show(value)}" for part, value in parts.items())
    row(
        "the whole command",
        seconds,
        {},
        f"outside the model {1 - parts['model: ocean'] / stepping:.1%} of stepping; "
        f"peak {peak:.1f} GB on the host\n    {listed}",
    )
