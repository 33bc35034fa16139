"""Measures an emulator of the dynamic ocean against that ocean, under real winds, which its training never saw.

    python run/score_enso.py WEIGHTS DIRECTORY [CHECK ...]

It prints the figures on the page of the dynamic ocean. The checks are `follows`, `burst`, `hindcasts` and `century`.
Runs that are already in the directory are not repeated.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

import esmdriver
from esmdriver import weights
from score_demo import WINDS, area_mean

NORMAL = {"type": "climatology", "path": "builtin:slab-state"}
DIAGNOSTICS = {"warmth": {"field": "sst", "anomaly": NORMAL, "region": "nino34"}}
BURST = {"fields": "u10", "add": 4, "region": {"lat": 0, "lon": 175, "sigma": [5, 15]}, "from": "+16d", "until": "+48d"}
STATE = ["sst", "sic", "sit", "ssh", "uo", "vo"]


@dataclass(frozen=True)
class Ocean:
    """A model, and the folder of its runs."""

    settings: dict
    folder: Path

    def run(self, name: str, start: str, length: str, members: int, stream: dict, **sections: object) -> esmdriver.Run:
        namelist = {
            "run": {"directory": str(self.folder / name), "start": start, "length": length},
            "ensemble": {"members": members},
            "components": {"atmosphere": sections.pop("atmosphere", WINDS), "ocean": self.settings},
            "diagnostics": DIAGNOSTICS if "indices" in stream else {},
            "history": {"out": stream},
            "restart": {"every": "100y"},
        }
        return esmdriver.run(namelist | sections)


def _spread(values: xr.DataArray) -> xr.DataArray:
    return values.astype(float).var("member", ddof=1).mean("time") ** 0.5


def follows(emulator: Ocean, teacher: Ocean) -> None:
    """Compares the monthly means of 20 members from 1983 to 1992."""
    stream = {"variables": ["sst"], "indices": ["warmth", "global_sst"], "every": "1mo", "members": True}
    runs = [ocean.run("follows", "1982-02-01", "130mo", 20, stream)["out"] for ocean in (emulator, teacher)]
    ours, theirs = (out.sel(time=slice("1983", None)).load() for out in runs)
    a, b = (out.warmth.mean("member") for out in (ours, theirs))
    print(f"Nino 3.4: r = {xr.corr(a, b):.3f}, amplitude {a.std() / b.std():.2f}, mean error {(a - b).mean():+.2f} K")
    spreads = {name: [float(_spread(out[name])) for out in (ours, theirs)] for name in ("warmth", "global_sst")}
    spreads["cells"] = [area_mean(_spread(out.sst) ** 2) ** 0.5 for out in (ours, theirs)]
    for name, (own, wanted) in spreads.items():
        print(f"spread of {name}: {own:.4f} K against {wanted:.4f} K, {own / wanted:.2f}")


def burst(emulator: Ocean, teacher: Ocean) -> None:
    """Compares the warming of Nino 3.4 in the five months from the start of a westerly burst."""
    stream = {"indices": ["warmth"], "every": "8d"}
    responses = []
    for ocean in (emulator, teacher):
        control, twin = (
            ocean.run(name, "1990-03-01", "168d", 10, stream, edits=edits)["out"].warmth.mean("member")[2:]
            for name, edits in {"calm": [], "burst": [BURST]}.items()
        )
        responses.append((twin - control).values)
    ours, theirs = responses
    error = np.sqrt(((ours - theirs) ** 2).sum() / (theirs**2).sum())
    print(
        f"burst: mean {ours.mean():.3f} K against {theirs.mean():.3f}, peak {ours.max():.3f} against {theirs.max():.3f}"
    )
    print(f"RMS error of its course: {error:.0%}")


def hindcasts(emulator: Ocean, teacher: Ocean) -> None:
    """Scores 24 starts from 1989 on against one member of the teacher, with baselines fitted to 1982-1988."""
    states = {"variables": STATE, "every": "8d", "members": True}
    truth = teacher.run("truth", "1982-01-02", "4008d", 1, states, ensemble={"seed": 7}).location("out")
    started = Ocean(emulator.settings | {"initial": {"path": truth}}, emulator.folder)
    stream = states | {"variables": ["sst", "ssh", "sic"]}
    starts = np.datetime64("1989-01-21") + 56 * np.arange(24)
    runs = [started.run(str(start), str(start), "96d", 10, stream).directory for start in starts]
    scores = esmdriver.score(runs, truth, climatology=(1982, 1988), measures=["crps", "spread_skill"]).isel(
        lead=[1, 3, 11]
    )
    shown = scores[["crps", "spread_skill"]].sel(forecast=["model", "damped_persistence"]).reset_coords(drop=True)
    print(shown.squeeze(drop=True).to_dataframe().unstack("forecast").to_string(float_format="{:.3g}".format))


def century(emulator: Ocean, teacher: Ocean) -> None:
    """Runs 100 years under the winds of 1983-1992, repeated."""
    stream = {"indices": ["global_sst", "warmth", "ice_extent_north", "ice_extent_south"], "every": "1y"}
    out = emulator.run("century", "1983-01-01", "100y", 1, stream, atmosphere=WINDS | {"cycle": [1983, 1992]})["out"]
    for name in stream["indices"]:
        early, late = out[name].values[10:30], out[name].values[80:]
        told = [f"{years.mean():.6g} +- {years.std():.2g}" for years in (early, late)]
        print(f"{name}: {told[0]} in the years 11-30, and {told[1]} in 81-100")


if __name__ == "__main__":
    location, directory, *names = sys.argv[1:]
    _, card, checksum = weights.read(location)
    grid = card["model"]["recipe"]["grid"]
    initial = [NORMAL, NORMAL | {"path": "builtin:currents"}]
    emulator = Ocean({"type": card["type"], "weights": location, "initial": initial}, Path(directory, checksum[-8:]))
    teacher = Ocean({"type": "dynamic", "grid": grid}, Path(directory, grid))
    for check in (follows, burst, hindcasts, century):
        if check.__name__ in names or not names:
            check(emulator, teacher)
