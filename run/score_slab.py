"""Prints the figures in docs/slab.md: the slab's climate over 30 years under the embedded climatology."""

import tempfile

import numpy as np

import esmdriver
from esmcomponents import geography
from esmdriver.commands.init import example_path
from esmdriver.grids.shapes import named_grid

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run = esmdriver.run(example_path("slab"), [f"run.directory={folder}", "run.length=30y", "restart.every=30y"])
        sst, indices = run["monthly"].sst_mean.load(), run["indices"].astype(float).mean("member").load()
    error = sst.groupby("time.month").mean().values - geography.embedded("sst", "sst", named_grid("hpx16")).numpy()
    yearly = indices.global_sst.groupby("time.year").mean()
    print(f"Monthly SST: {np.sqrt(np.nanmean(error**2)):.2f} K RMS from OISST")
    print(f"Drift: {10 * np.polyfit(yearly.year, yearly, 1)[0]:+.4f} K a decade")
    for pole in ("north", "south"):
        march, september = indices[f"ice_extent_{pole}"].groupby("time.month").mean().sel(month=[3, 9]).values / 1e12
        print(f"Ice extent, {pole}: {march:.1f} in March and {september:.1f} in September, in million km2")
