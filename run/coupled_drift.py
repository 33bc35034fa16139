"""Measures how far the global SST of a coupled example drifts in 50 years.

    python run/coupled_drift.py EXAMPLE DIRECTORY [KEY=VALUE ...]

It prints the ensemble's mean in the first year and in each decade.
"""

import sys

import esmdriver
from esmdriver.commands.init import example_path

SETTINGS = [
    "run.length=50y",
    "ensemble.members=4",
    "restart.every=100y",
    "history={out: {indices: [global_sst], every: 1y}}",
]

if __name__ == "__main__":
    example, directory, *more = sys.argv[1:]
    run = esmdriver.run(example_path(example), [f"run.directory={directory}", *SETTINGS, *more])
    yearly = run["out"].global_sst.astype(float).mean("member").values
    print(f"The first year has {yearly[0]:.3f} K, and the decades differ from it by:")
    print(*(f"{decade.mean() - yearly[0]:+.3f}" for decade in yearly.reshape(5, 10)))
