"""What the fit and the test of the dynamic ocean share: its runs, the observations, and the regions.

The observations are not part of the project. Their folder must hold monthly means of NOAA's ERSST v5 (`ersst*.nc`), of
the sea level of NCEP's GODAS (`godas*.nc`), and for the test of NCEP's 10 m winds (`ncep*.nc`).
"""

import tempfile
from pathlib import Path

import xarray as xr

import esmdriver

NINO34 = {"lat": slice(-5, 5), "lon": slice(190, 240)}
COLD_TONGUE = {"lat": slice(-5, 5), "lon": slice(160, 276)}
EQUATOR = {"lat": slice(-2, 2), "lon": slice(140, 276)}
EMBEDDED = {"path": "builtin:winds", "fallback": "climatology"}
HISTORY = {"monthly": {"variables": ["sst", "ssh"], "every": "1mo", "grid": "2deg", "statistics": ["mean"]}}


def simulated(ocean: dict, first: int, last: int, atmosphere: object = EMBEDDED, **sections: object) -> xr.Dataset:
    """Returns monthly SST and sea level from one year to another, with no synthetic weather."""
    components = {"atmosphere": atmosphere, "ocean": ocean | {"weather": 0}}
    with tempfile.TemporaryDirectory() as scratch:
        run = {"directory": f"{scratch}/run", "start": f"{first}-01-01", "stop": f"{last + 1}-01-01"}
        monthly = esmdriver.run({"run": run, "components": components, "history": HISTORY} | sections)["monthly"]
        return _by_month(monthly[["sst_mean", "ssh_mean"]].rename(sst_mean="sst", ssh_mean="ssh").load())


def observed(folder: Path, like: xr.Dataset) -> xr.Dataset:
    """Returns the observations at the months and the cells of a simulation."""
    fields = {}
    for name, pattern in {"sst": "ersst*.nc", "ssh": "godas*.nc"}.items():
        whole = _by_month(xr.load_dataset(next(folder.glob(pattern))))[name]
        fields[name] = whole.sel(time=like.time).interp(lat=like.lat, lon=like.lon)
    return xr.Dataset(fields)


def anomalies(values: xr.Dataset) -> xr.Dataset:
    """Returns the departures from the mean of each calendar month."""
    by_month = values.groupby("time.month")
    return by_month - by_month.mean()


def nino34(fields: xr.Dataset) -> xr.DataArray:
    """Returns the mean SST of the box, whose cells are all but equal in area."""
    return fields.sst.sel(NINO34).mean(["lat", "lon"])


def _by_month(data: xr.Dataset) -> xr.Dataset:
    return data.assign_coords(time=data.time.values.astype("M8[M]").astype("M8[ns]")).reset_coords(drop=True)
