"""Fits the dynamic ocean's four parameters to 1982-1992, and prints them.

    python run/calibrate_dynamic.py OBSERVATIONS

The mode's depth gives the equatorial Pacific's sea level its observed variance. The three gains are a least-squares fit
of the cold tongue's SST. Errors in the winds make such a fit too weak, so one factor then gives Nino 3.4 its observed
variance. The embedded trade winds jump in 1988, so the years before and after each have their own mean taken out.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.optimize import brentq, nnls

import esmdriver
from enso import COLD_TONGUE, EQUATOR, anomalies, nino34, observed, simulated
from esmcomponents.ocean.dynamic.model import Dynamic
from esmcomponents.ocean.dynamic.surface import Gains
from esmcomponents.ocean.dynamic.waves import Mode

PERIODS = (slice("1982-09", "1987"), slice("1988", "1992"))  # The first months are the waves' spin-up.


def _departures(fields: xr.Dataset) -> xr.Dataset:
    parts = [anomalies(fields).sel(time=period) for period in PERIODS]
    return xr.concat([part - part.mean("time") for part in parts], "time")


def _run(mode: Mode, gains: Gains) -> xr.Dataset:
    name = f"trial-{hash((mode, gains))}"
    esmdriver.register(name, type("Trial", (Dynamic,), {"MODE": mode, "GAINS": gains}))
    return simulated({"type": name}, 1982, 1992)


def main(folder: Path) -> None:
    first = _run(Dynamic.MODE, Dynamic.GAINS)
    truth = _departures(observed(folder, first))
    too_strong = _departures(first).ssh.sel(EQUATOR).std() / truth.ssh.sel(EQUATOR).std()
    mode = replace(Dynamic.MODE, depth=round(Dynamic.MODE.depth * float(too_strong)))

    # SST is all but linear in the gains, so a run with each of them gives its part.
    without = _departures(_run(mode, Gains(0, 0, 0)))
    parts = [_departures(_run(mode, Gains(*one))) - without for one in np.eye(3).tolist()]
    missing, *columns = (fields.sst.sel(COLD_TONGUE).values.ravel() for fields in (truth - without, *parts))
    known = np.isfinite(missing)
    fitted, _ = nnls(np.transpose(columns)[known], missing[known])
    index = sum(gain * nino34(part) for gain, part in zip(fitted, parts))
    factor = brentq(lambda factor: (nino34(without) + factor * index).std() - nino34(truth).std(), 0, 10)
    print(mode, Gains(*(factor * fitted).round(2).tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
