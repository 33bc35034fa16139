"""What edits, sweeps, stepping from Python and sensitivities cost, against the plain run of the same case."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xarray as xr
import yaml

import esmdriver
from benchmarks.common import Options, process, show

RANDOM_DLESYM = {"type": "dlesym", "weights": "random", "initial": "climatology", "fields": ["sst", "sic"]}

# The ocean and the number of members, for a year.
SENSITIVITY_CASES = {
    "slab, hpx8": ({"type": "slab", "grid": "hpx8"}, 8),
    "slab, hpx16": ({"type": "slab", "grid": "hpx16"}, 50),
    "slab, 1 degree": ({"type": "slab", "grid": "1deg"}, 4),
    "slab, half a degree": ({"type": "slab", "grid": "0.5deg"}, 1),
    "dynamic, hpx16": ({"type": "dynamic", "grid": "hpx16"}, 10),
    "dlesym, demo": ({"type": "dlesym", "weights": "builtin:dlesym-demo"}, 50),
    "oceanflow, demo": ({"type": "oceanflow", "weights": "builtin:oceanflow-demo"}, 10),
    "phyoceancast, demo": ({"type": "phyoceancast", "weights": "builtin:phyoceancast-demo"}, 4),
    "dlesym, paper size": (RANDOM_DLESYM | {"grid": "hpx64", "forcing": ["ws10", "t2m"]}, 2),
}


def _namelist(folder: Path, ocean: dict, members: int, length: str = "1y", **sections: object) -> Path:
    path = folder / "case.yaml"
    namelist = {
        "run": {"directory": "run", "start": "1987-03-01", "length": length},
        "ensemble": {"members": members},
        "components": {"air": {"path": "builtin:winds", "fallback": "climatology"}, "ocean": ocean},
        "history": {"monthly": {"variables": ["sst"], "indices": ["nino34"], "every": "1mo"}},
    }
    path.write_text(yaml.safe_dump(namelist | sections))
    return path


def _seconds(call: Callable[[Path], object], path: Path) -> float:
    """Times a call from Python, in a fresh run directory."""
    shutil.rmtree(path.parent / "run", ignore_errors=True)
    began = time.perf_counter()
    call(path)
    return time.perf_counter() - began


def _from_shell(path: Path, command: str, *words: str) -> tuple[float, float]:
    shutil.rmtree(path.parent / "run", ignore_errors=True)
    return process("-m", "esmdriver", command, path, *words)


def _of_nino34(path: Path) -> None:
    esmdriver.sensitivity(path, "nino34")


def sensitivities(options: Options) -> None:
    """a year's `sensitivity` against its `run`, from the shell and from a Python that has made the calls before"""
    first, *others = SENSITIVITY_CASES
    for label in options.sizes([first], others):
        with tempfile.TemporaryDirectory() as scratch:
            warm_up = _namelist(Path(scratch), *SENSITIVITY_CASES[label], length="8d")
            _seconds(esmdriver.run, warm_up)
            _seconds(_of_nino34, warm_up)
            path = _namelist(Path(scratch), *SENSITIVITY_CASES[label])
            run, back = _seconds(esmdriver.run, path), _seconds(_of_nino34, path)
            shell_run, run_peak = _from_shell(path, "run")
            shell_back, back_peak = _from_shell(path, "sensitivity", "--index", "nino34")
        print(
            f"  {label:<22} Python {show(back)} = {back / run:.1f} runs | shell {show(shell_back)} = "
            f"{shell_back / shell_run:.1f} runs | {back_peak:.2f} GB, against {run_peak:.2f}",
            flush=True,
        )


def _assimilate(path: Path) -> None:
    with esmdriver.simulate(path) as simulation:
        while not simulation.finished:
            simulation.set("sst", simulation.get("sst") + 0.01)
            simulation.advance("5d")


def _features(folder: Path) -> dict[str, dict]:
    """Returns the sections that each feature adds to a namelist."""
    lat, lon = np.arange(-89.5, 90), np.arange(0.5, 360)
    pattern = np.outer(1 + np.sin(np.radians(lat)) ** 2, np.ones(len(lon)))
    xr.DataArray(pattern, {"lat": lat, "lon": lon}, name="t2m", attrs={"units": "K"}).to_netcdf(folder / "pattern.nc")
    patch = {"lat": 0, "lon": 170, "sigma": [3, 15]}
    pacemaker = {"target": "state", "fields": "sst", "replace": "climatology", "timescale": "10d"}
    daily = {"output": "threshold.zarr", "climatology": "daily", "quantile": 0.9, "fields": ["sst"]}
    stream = {"variables": ["sst"], "every": "1d", "members": True}
    past = _namelist(folder, {"type": "slab", "grid": "5deg"}, 1, "3y", history={"daily": stream})
    esmdriver.run(past)
    years = {"start": "1988-01-01", "stop": "1990-01-01", "forcing": {"path": "run/history/daily.zarr", "member": 0}}
    (folder / "threshold.yaml").write_text(yaml.safe_dump({"prepare": daily | years}))
    esmdriver.prepare(folder / "threshold.yaml")
    heatwave = {"field": "sst", "heatwave": {"type": "climatology", "path": "threshold.zarr"}}
    return {
        "a trend of a map": {"edits": [{"fields": "t2m", "add": {"path": "pattern.nc"}, "per": "10y"}]},
        "a wind patch": {"edits": [{"fields": "u10", "add": 8, "region": patch}]},
        "a pacemaker": {"edits": [pacemaker | {"region": "equatorial_pacific"}]},
        "heatwave days": {
            "diagnostics": {"hot": heatwave},
            "history": {"monthly": {"variables": ["sst", "hot_days"], "indices": ["nino34"], "every": "1mo"}},
        },
        "a sweep of 4 seeds": {"sweep": {"draw": {"key": "ensemble.seed", "values": [1, 2, 3, 4]}}},
    }


def features(options: Options) -> None:
    """a year of the slab with each feature, from the shell and from a Python that has made the call before"""
    for grid, members in options.sizes([("7.5deg", 3)], [("1.5deg", 12)]):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            ocean = {"type": "slab", "grid": grid}
            for label, sections in {"plain": {}, **_features(folder)}.items():
                path = _namelist(folder, ocean, members, **sections)
                shell, peak = _from_shell(path, "run")
                python = min(_seconds(esmdriver.run, path) for _ in range(2))
                print(f"  {grid} {label:<22}{show(shell):>9}, {peak:.2f} GB | Python {show(python)}", flush=True)
            seconds = _seconds(_assimilate, _namelist(folder, ocean, members))
            print(f"  {grid} get and set, each 5 days | Python {show(seconds)}")
