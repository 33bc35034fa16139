"""Writes records of 50 members like those of the section `writing`, with Zarr and nothing else."""

import sys
from pathlib import Path

import numpy as np
import zarr

from esmcomponents.geography import sea
from esmdriver import files
from esmdriver.grids.shapes import named_grid
from esmdriver.history.store import CODECS

if __name__ == "__main__":
    folder, count = Path(sys.argv[1]), int(sys.argv[2])
    noise = np.random.default_rng(0).standard_normal((50, 5, 49152), np.float32)
    fields = [np.where(sea(named_grid("hpx64")), mean * (1 + 0.01 * noise), np.nan) for mean in (290, 25.5)]
    layout = {"chunks": (1, 1, 5, 49152), "shards": (1, *noise.shape), "compressors": CODECS, "fill_value": np.nan}
    array = zarr.create_array(
        folder, shape=(count, *noise.shape), dtype="f4", config={"write_empty_chunks": True}, **layout
    )
    for record in range(count):
        array[record] = fields[record % 2]
    for path in folder.rglob("*"):
        files.sync(path)
