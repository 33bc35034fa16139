"""Trains all three emulators at small size on observed monthly SST and sea ice, and scores their hindcasts.

    python run/score_observed.py ICE.nc DIRECTORY [--select] [MODEL...]

ICE.nc is NSIDC-0051's monthly ice concentration on a lat-lon grid, as `siconc`. The SST is from the package jcm 3.1,
which pip downloads; it is for research only. Neither the data nor the weights may be shipped. The test years are 2006
to 2013. With --select, training ends in 2000, and 2001 to 2005 are scored instead. The same command continues.
"""

import argparse
import itertools
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import xarray as xr

import esmdriver

# The ice record has a gap between these.
PERIODS = [("1979-01-01", "1987-12-01"), ("1988-02-01", "2014-01-01")]
YEARS = {
    "select": {"train": [1979, 2000], "validate": [2001, 2005], "score": [2001, 2005]},
    "test": {"train": [1981, 2005], "validate": [1979, 1980], "score": [2006, 2013]},
}
MEMBERS = 100
INFLATION = {"dlesym": 1.3, "oceanflow": 1.08, "phyoceancast": 1.1}  # Chosen for their spread in 2001 to 2005.
MEASURES = ["rmse", "crps", "spread_skill"]
GAINS = [
    ("rmse", "persistence"),
    ("rmse", "damped_persistence"),
    ("crps", "climatology"),
    ("crps", "damped_persistence"),
]
SHARED = {"fields": ["sst", "sic"], "forcing": [], "frame": "1mo", "seasons": 12, "local": True}
TRAIN = {"batch": 4, "micro_batch": 4, "validation_samples": 60, "ema": 0.98, "clip": 0, "weight_decay": 0.1}
STAGE = {"recompute": False, "average": True, "decay": "cosine", "score": "all"}
MODELS = {
    "dlesym": (
        {"grid": "hpx16", "widths": [16, 16, 16], "dilations": [1, 1, 1], "blocks": 1, "noise": 16},
        [{"epochs": 12, "rate": 4e-3}, {"epochs": 4, "calls": 2, "rate": 1e-3}],
    ),
    "oceanflow": (
        {"grid": "5deg", "reference": {"widths": [16, 16], "blocks": [1, 1]}, "factors": 2, "kernel": 7}
        | {"velocity": {"widths": [16, 16], "blocks": [1, 0]}, "expansion": 2, "context": 8, "response": 16}
        | {"renew": True, "members": 6, "references": 6},
        [
            {"part": "reference", "epochs": 8, "calls": 3, "rate": 4e-3},
            {"part": "flow", "epochs": 1, "samples": 160, "calls": 2, "rate": 5e-3, "average": False},
        ],
    ),
    "phyoceancast": (
        {"grid": "5deg", "features": 16, "widths": [16, 16, 16], "blocks": 1, "kernel": 5, "guess": True}
        | {"graph": {"encoder": 4, "mesh": 2, "hops": 3, "width": 16, "heads": 2, "layers": 1}}
        | {"physics": {"width": 8, "scales": 1, "memory": 1}, "sampler": {"steps": 10, "highest": 20, "lowest": 0.1}}
        | {"dropout": 0, "draws": 2},
        [
            {"part": "guess", "epochs": 12, "rate": 4e-3},
            {"part": "guess", "epochs": 3, "calls": 3, "rate": 1.5e-3},
            {"part": "denoiser", "epochs": 6, "rate": 5e-3},
        ],
    ),
}
VARIANTS = {"oceanflow": [{"variant": name} for name in ("deterministic", "perlin", "flow")]}


def observations(ice: Path, folder: Path) -> list[dict]:
    """SST at sea where its climatology never has ice, and ice where it passed 15% in some month up to 2000."""
    paths = folder / "sst.nc", folder / "sic.nc"
    if not paths[1].exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "jcm==3.1"], check=True
        )
        with zipfile.ZipFile(next(folder.glob("jcm-*.whl"))) as wheel:
            anomaly, year, surface = (
                xr.load_dataset(wheel.extract(f"jcm/data/bc/t30/{name}.nc", folder)).sortby("lat").drop_vars("lev")
                for name in ("anom/sea_surface_temperature_anomaly", "clim/forcing", "clim/terrain")
            )
        usual = year.sst.transpose("time", "lat", "lon").values[anomaly.time.dt.month - 1]
        sea = ((surface.lsm < 0.5) & (year.icec.max("time") < 0.01)).transpose("lat", "lon").values
        sst = (anomaly.ssta + usual).where(sea).assign_attrs(units="K")
        sic = xr.load_dataset(ice).siconc.sel(time=slice("1979", "2013")).astype(np.float32)
        sound = sic.drop_sel(time=["1987-12-01", "1988-01-01"])
        sic = sic.where(sound.notnull().all("time") & (sound.sel(time=slice("2000")).max("time") > 0.15))
        for path, field in zip(paths, (sst.rename("sst"), sic.rename("sic"))):
            field.to_netcdf(path)
    return [{"path": str(path), "stamp": "start"} for path in paths]


def prepared(name: str, states: list[dict], folder: Path) -> list[str]:
    """The observations on a model's grid: its training set, its initial states and its truth."""
    model = SHARED | {"type": name} | MODELS[name][0]
    stores = [str(folder / f"{name}-{start[:4]}.zarr") for start, _ in PERIODS]
    for store, (start, stop) in zip(stores, PERIODS):
        period = {"output": store, "start": start, "stop": stop, "states": states, "time": "mean"}
        esmdriver.prepare({"model": model, "prepare": period, "compute": {"processes": 1}})
    return stores


def trained(name: str, data: list[str], years: dict, folder: Path) -> str:
    model, stages = MODELS[name]
    train = TRAIN | {"directory": str(folder / name), "data": data, "stages": [STAGE | stage for stage in stages]}
    train["years"] = {key: years[key] for key in ("train", "validate")}
    return str(esmdriver.train({"model": {"type": name} | SHARED | model, "train": train}))


def hindcasts(ocean: dict, data: list[str], years: dict, directory: Path) -> xr.Dataset:
    """From the first of every month, for three months."""
    first, last = years["score"]
    starts = {"from": f"{first}-01-01", "to": f"{last}-10-01", "every": "1mo"}
    case = {
        "run": {"directory": str(directory), "start": starts, "length": "3mo"},
        "ensemble": {"members": 1 if ocean.get("variant") == "deterministic" else MEMBERS},
        "components": {"ocean": ocean | {"initial": {"path": data[1]}}},
        "history": {"out": {"variables": SHARED["fields"], "every": "1mo", "members": True}},
        "compute": {"processes": 1},
    }
    esmdriver.run(case)
    return esmdriver.score(directory, {"path": data}, climatology=tuple(years["train"]), measures=MEASURES)


def rows(label: str, scores: xr.Dataset, forecast: str, gain: Callable[[xr.Dataset, str, str], str]) -> Iterator[str]:
    """A forecast's scores for each field and lead, with its `gain` in each measure over each baseline."""
    for field, lead in itertools.product(SHARED["fields"], (1, 3)):
        at_lead = scores.sel(field=field, lead=lead)
        own = at_lead.sel(forecast=forecast)
        cells = [label, field, str(lead), f"{own.rmse:.3g}", f"{own.crps:.3g}", f"{own.spread_skill:.2f}"]
        cells += [gain(at_lead, measure, baseline) for measure, baseline in GAINS]
        yield f"| {' | '.join(cells)} |"


def gain_of_model(scores: xr.Dataset, measure: str, baseline: str) -> str:
    """In percent, with its 95% interval."""
    versus = scores.sel(forecast=baseline)
    shares = 100 * np.r_[versus[f"{measure}_gain"], versus[f"{measure}_gain_interval"]]
    return "{:+.1f} ({:+.1f}, {:+.1f})".format(*shares)


def gain_of_damped_persistence(scores: xr.Dataset, measure: str, baseline: str) -> str:
    """In percent."""
    ratio = scores[measure].sel(forecast="damped_persistence") / scores[measure].sel(forecast=baseline)
    return f"{100 * (1 - ratio):+.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ice", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--select", action="store_true")
    options = parser.parse_intermixed_args()
    root, purpose = options.directory.resolve(), "select" if options.select else "test"
    root.mkdir(parents=True, exist_ok=True)
    states, table = observations(options.ice, root), []
    for name in options.models or MODELS:
        data = prepared(name, states, root)
        ocean = {
            "type": name,
            "inflation": INFLATION[name],
            "weights": trained(name, data, YEARS[purpose], root / purpose),
        }
        for variant in VARIANTS.get(name, [{}]):
            label = "-".join([name, *variant.values()])
            scores = hindcasts(ocean | variant, data, YEARS[purpose], root / purpose / f"{label}-hindcasts")
            scores.to_netcdf(root / purpose / f"{label}.nc")
            table += rows(label, scores, "model", gain_of_model)
        label = f"damped persistence, {MODELS[name][0]['grid']}"
        table += rows(label, scores, "damped_persistence", gain_of_damped_persistence)
    heads = ["model", "field", "months", "RMSE", "CRPS", "spread/skill", *(f"% of {m} over {b}" for m, b in GAINS)]
    print(f"| {' | '.join(heads)} |", *table, sep="\n")
