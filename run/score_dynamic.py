"""Tests the dynamic ocean on 1993-2006, which its fit has not seen, and prints the figures of its page in the manual.

    python run/score_dynamic.py OBSERVATIONS [GRID]

NCEP's winds replace the embedded climatology over the tropical Pacific. The air's temperature stays the climatology's,
so nothing but the wind knows of El Nino. 1991 and 1992 are the spin-up.
"""

import sys
from pathlib import Path

import xarray as xr

from enso import EQUATOR, anomalies, nino34, observed, simulated

TEST = slice("1993", "2006")
REGION = {"lat": [-20, 30], "lon": [150, 275]}
GUSTINESS = 4.5  # In m s-1: what monthly mean vectors lack of the trade winds' mean speed.
WIND_INDEX = {"lat": slice(-5, 5), "lon": slice(160, 220)}


def _show(label: str, values: xr.DataArray, truth: xr.DataArray, with_amplitude: bool = True) -> None:
    amplitude = f", amplitude {float(values.std() / truth.std()):.2f}" if with_amplitude else ""
    print(f"{label}: r = {float(xr.corr(values, truth)):.3f}{amplitude}")


def main(folder: Path, grid: str = "hpx16") -> None:
    winds = next(folder.glob("ncep*.nc"))
    edit = {"fields": ["u10", "v10"], "replace": {"path": str(winds), "gustiness": GUSTINESS}, "region": REGION}
    ocean = {"type": "dynamic", "grid": grid}
    run = simulated(ocean, 1991, 2006, atmosphere="climatology", edits=[edit]).sel(time=TEST)
    ours = anomalies(run)
    truth = anomalies(observed(folder, run))
    _show("Nino 3.4", nino34(ours), nino34(truth))
    _show("equatorial sea level", ours.ssh.sel(EQUATOR), truth.ssh.sel(EQUATOR))
    print(f"mean error of Nino 3.4: {float(nino34(run).mean() - 273.15 - nino34(observed(folder, run)).mean()):+.2f} K")

    index = anomalies(xr.load_dataset(winds)[["u10"]]).u10.sel(WIND_INDEX).mean(["lat", "lon"])
    for months in (1, 3, 5):
        recent = index.rolling(time=months).mean().sel(time=TEST).assign_coords(time=run.time)
        _show(f"the eastward wind of the last {months} months alone", recent, nino34(truth), with_amplitude=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
