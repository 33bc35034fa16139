"""Rebuilds builtin:currents, the dynamic ocean's own mean year, from which its emulators start.

python run/build_currents.py
"""

import tempfile

import esmdriver
from build_data import OCEAN, YEAR, write

QUANTA = {"ssh": 0.001, "uo": 0.002, "vo": 0.002}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        namelist = {
            "run": {"directory": f"{scratch}/run", "start": "2001-01-01", "length": "1y"},
            "components": {"atmosphere": "climatology", "ocean": {"type": "dynamic", "grid": OCEAN.name, "weather": 0}},
            "history": {"monthly": {"variables": list(QUANTA), "every": "1mo"}},
        }
        monthly = esmdriver.run(namelist)["monthly"].load()
    fields = {name: monthly[f"{name}_mean"].stack(cell=["lat", "lon"]) for name in QUANTA}
    variables = {name: (field.dims[:-1], field.values, QUANTA[name], {}) for name, field in fields.items()}
    source = "Model output, not observations: the dynamic ocean's own mean year."
    write("currents", OCEAN, variables, YEAR, depth=monthly.depth.values, source=source)
