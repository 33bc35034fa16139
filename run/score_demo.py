"""Measures an emulator of the slab against the slab, under winds that training never saw.

    python run/score_demo.py [WEIGHTS]

WEIGHTS is builtin:dlesym-demo unless given. It prints the figures on the model's page, in a few minutes. It exits with
1 if SST misses a bound, or if ice loses to a baseline in RMSE; ice's other figures are only reported.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import esmdriver
from esmdriver import weights

WINDS = {"type": "replay", "path": "builtin:winds", "fallback": "climatology"}
INDICES = ["global_sst", "ice_extent_north", "ice_extent_south"]


def run(
    folder: Path, ocean: dict, start: str, length: str, members: int, stream: dict, seed: int = 0, **more
) -> esmdriver.Run:
    directory = tempfile.mkdtemp(dir=folder)
    components = {"atmosphere": more.pop("atmosphere", WINDS), "ocean": ocean}
    period = {"directory": directory, "start": start, "length": length}
    case = {"run": period, "ensemble": {"members": members, "seed": seed}, "components": components}
    return esmdriver.run(case | {"history": {"out": stream}, "restart": {"every": "100y"}} | more)


def area_mean(field) -> float:
    return float(field.weighted(field.wet_area).mean())


def hindcasts(folder: Path, emulator: dict, teacher: dict) -> bool:
    frame = weights.read(emulator["weights"])[1]["model"]["recipe"]["frame"]
    days = int(frame.removesuffix("d"))
    states = {"variables": ["sst", "sic", "sit", "thetao"], "every": frame, "members": True}
    truth = run(folder, teacher, "1982-01-02", f"{4012 // days * days}d", 1, states, seed=7).location("out")
    starts = np.datetime64("1982-01-02") + 2580 // days * days + 56 * np.arange(24)  # From January 1989.
    stream, leads = states | {"variables": ["sst", "sic"]}, days * np.arange(1, -(-92 // days) + 1)
    ocean = emulator | {"initial": {"path": truth}}
    runs = [run(folder, ocean, str(start), f"{leads[-1]}d", 20, stream).directory for start in starts]
    scores = (
        esmdriver.score(runs, truth, climatology=(1982, 1988), measures=["rmse", "crps", "spread_skill"])
        .assign_coords(lead=leads)
        .sel(lead=slice(8, None))
    )
    print(f"{len(runs)} hindcasts of 20 members; the climatology is of 1982 to 1988.")
    shown = scores[["rmse", "crps", "spread_skill"]].sel(lead=[8, 16, 32, leads[-1]]).reset_coords(drop=True)
    print(shown.to_dataframe().dropna(how="all").to_string(float_format="{:.3g}".format))
    good = True
    for field in scores.field.values:
        own = scores.sel(field=field)
        rmse, crps = (
            float((s.sel(forecast="model") / s.sel(forecast=["persistence", "climatology"]).min("forecast")).max())
            for s in (own.rmse, own.crps)
        )
        ratio = own.spread_skill.sel(forecast="model").values
        print(f"{field}, from 8 days, at worst: RMSE {rmse:.2f} and CRPS {crps:.2f} of the better baseline's.", end=" ")
        print(f"Spread/skill {ratio.min():.2f} to {ratio.max():.2f}.")
        good &= rmse < 1 and (field != "sst" or (crps < 1 and 0.7 <= ratio.min() <= ratio.max() <= 1.3))
    return good


def responses(folder: Path, emulator: dict, teacher: dict) -> bool:
    edits = {
        "control": [],
        "2 K warmer": [{"fields": "t2m", "add": 2}],
        "20% windier": [{"fields": "ws10", "scale": 1.2}],
    }
    stream = {"variables": ["sst", "sic"], "every": "1y"}
    means = {
        (model, name): run(folder, ocean, "1989-01-01", "3y", 10, stream, edits=edit)["out"]
        .isel(time=slice(1, None))
        .mean("time")
        for model, ocean in (("slab", teacher), ("emulator", emulator))
        for name, edit in edits.items()
    }
    good = True
    for name in list(edits)[1:]:
        for field in ("sst_mean", "sic_mean"):
            slab, ours = (means[model, name][field] - means[model, "control"][field] for model in ("slab", "emulator"))
            error = (area_mean((ours - slab) ** 2) / area_mean(slab**2)) ** 0.5
            print(
                f"{name}, {field}: slab {area_mean(slab):+.4f}, emulator {area_mean(ours):+.4f}; "
                f"RMS error of the map {error:.0%}"
            )
            good &= field != "sst_mean" or max(abs(area_mean(ours) / area_mean(slab) - 1), error) < 0.3
    return good


def stability(folder: Path, emulator: dict, teacher: dict) -> bool:
    stream = {"variables": ["sst"], "indices": INDICES, "every": "1y"}
    atmosphere = WINDS | {"cycle": [1990, 1992]}
    slab, ours = (
        run(folder, ocean, "1990-01-01", "30y", 5, stream, atmosphere=atmosphere)["out"]
        for ocean in (teacher, emulator)
    )
    early, late = ({"time": slice(first, first + 9)} for first in (3, 21))  # Whole cycles of the winds.
    for name in INDICES:
        unit = 1 if name == "global_sst" else 1e12
        values = [float(out[name][years].mean()) / unit for out, years in ((ours, early), (ours, late), (slab, late))]
        print("{}: years 4-12 {:.3f}, years 22-30 {:.3f}; the slab {:.3f}".format(name, *values))
    difference = (ours.sst_mean - slab.sst_mean)[late].mean("time")
    drift = float(ours.global_sst[late].mean() - ours.global_sst[early].mean()) / 1.8
    error, worst = area_mean(difference**2) ** 0.5, float(abs(difference).max())
    print(
        f"Drift {drift:+.4f} K a decade. SST against the slab in years 22-30: RMS {error:.3f} K, at most {worst:.2f} K."
    )
    ours, slab = (float(out.global_sst.astype(float).var("member", ddof=1).mean()) ** 0.5 for out in (ours, slab))
    print(f"The ensemble spread of the yearly global SST: {ours:.3f} K, and the slab's {slab:.3f} K.")
    return abs(drift) < 0.02 and error < 0.3


if __name__ == "__main__":
    location = sys.argv[1] if len(sys.argv) > 1 else "builtin:dlesym-demo"
    card = weights.read(location)[1]
    ocean = {
        "type": card["type"],
        "weights": location,
        "initial": {"type": "climatology", "path": "builtin:slab-state"},
    }
    teacher = {"type": "slab", "grid": card["model"]["recipe"]["grid"], "step": "1d"}
    with tempfile.TemporaryDirectory() as scratch:
        passed = [check(Path(scratch), ocean, teacher) for check in (hindcasts, responses, stability)]
    sys.exit(not all(passed))
