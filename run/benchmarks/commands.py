"""Every command, from the shell and from Python, on a small and a large case that nothing was tuned to."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import yaml

import esmdriver
from benchmarks.common import Options, process, show
from esmdriver.commands import verify as verification

# The grid, the members, the days of a run, and the starts of a campaign.
SIZES = {"small": ("7.5deg", 3, 45, 5), "large": ("1.5deg", 24, 120, 6)}


def _namelists(folder: Path, grid: str, members: int, days: int, starts: int) -> None:
    winds = {"path": "builtin:winds", "fallback": "climatology"}
    control = {
        "run": {"directory": "control", "start": "1987-03-11", "length": f"{days}d"},
        "ensemble": {"members": members},
        "components": {"air": winds, "ocean": {"type": "slab", "grid": grid, "step": "3d"}},
        "diagnostics": {"warm": {"field": "sst", "anomaly": "climatology", "region": "north_atlantic"}},
        "history": {
            "maps": {"variables": ["sst", "sic"], "every": "3d", "members": True},
            "zonal": {"variables": ["thetao"], "indices": ["warm"], "every": "15d", "average": "lon"},
        },
        "restart": {"every": "15d", "keep": 9},
    }
    edits = [{"fields": "ws10", "scale": 0.7, "region": "north_atlantic", "from": "1987-04-13"}]
    twin = {"directory": "twin", "branch": {"from": "control", "at": "1987-04-13"}}
    weekly = {
        "directory": "campaign",
        "start": [f"1987-03-{day}" for day in range(14, 14 + 3 * starts, 3)],
        "length": "15d",
    }
    daily = {"output": "normal.zarr", "climatology": "daily", "start": "1982-01-01", "length": f"{days // 20}y"}
    files = {
        "control": control,
        "twin": {"extends": "control.yaml", "run": twin, "edits": edits},
        "campaign": {"extends": "control.yaml", "run": weekly},
        "normal": {"prepare": daily | {"forcing": {"path": "builtin:winds"}, "grid": grid}},
    }
    for name, namelist in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(namelist))


def everything(options: Options) -> None:
    """seconds from the shell, with start-up and peak memory; and from a Python that has made the call before"""
    for size in options.sizes(["small"], ["large"]):
        with tempfile.TemporaryDirectory() as scratch:
            _namelists(folder := Path(scratch), *SIZES[size])
            _time_each(size, folder)


def _time_each(size: str, folder: Path) -> None:
    truth = f"{{path: {folder}/control/history/maps.zarr, member: 0}}"
    at = folder.joinpath
    # Each with its words, its call, and what to remove so that it has its work to do again.
    work: dict[str, tuple[list[str], Callable[[], object], str]] = {
        "check": (["check", "control.yaml"], lambda: esmdriver.check(at("control.yaml")), ""),
        "run": (["run", "control.yaml"], lambda: esmdriver.run(at("control.yaml")), "control"),
        "run, a branch": (["run", "twin.yaml"], lambda: esmdriver.run(at("twin.yaml")), "twin"),
        "run, a campaign": (["run", "campaign.yaml"], lambda: esmdriver.run(at("campaign.yaml")), "campaign"),
        "status": (["status", "campaign"], lambda: esmdriver.status(at("campaign")), ""),
        "verify": (["verify", "control.yaml"], lambda: list(verification.verify(at("control.yaml"))), ""),
        "prepare": (["prepare", "normal.yaml"], lambda: esmdriver.prepare(at("normal.yaml")), "normal.zarr"),
        "score": (["score", "campaign", "--truth", truth], lambda: esmdriver.score(at("campaign"), truth), ""),
        "compare": (["compare", "control", "twin"], lambda: esmdriver.compare(at("control"), at("twin")), ""),
        "report": (["report", "control"], lambda: esmdriver.report(at("control")), ""),
        "export": (["export", "control"], lambda: esmdriver.export(at("control")), ""),
    }
    for name, (words, call, made) in work.items():
        seconds, peak = process("-m", "esmdriver", *words, folder=folder)
        for _ in range(1 + (size == "small" and name != "verify")):
            if made:
                shutil.rmtree(at(made))
            began = time.perf_counter()
            call()
        print(
            f"  {size} {name:<18}{show(seconds):>9}, {peak:.2f} GB | Python {show(time.perf_counter() - began)}",
            flush=True,
        )
    for words in (["init"], ["schema"], ["submit", "--dry-run", "control.yaml"]):
        print(f"  {size} {words[0]:<18}{show(process('-m', 'esmdriver', *words, folder=folder)[0]):>9}")
    began = time.perf_counter()
    esmdriver.open_run(at("campaign"))["maps"].sst.mean("member").compute()
    print(f"  {size} open_run, and a campaign's ensemble mean | Python {show(time.perf_counter() - began)}")
