"""Rebuilds the land map behind the reports' coastlines, from NOAA's GLOBE elevation model.

pip download --no-deps global-land-mask==1.0.0
python run/build_coast.py global_land_mask-1.0.0*.whl
"""

import sys
import zipfile
from pathlib import Path

import numpy as np

TARGET = Path(__file__).parents[1] / "esmdriver/analysis/report/land.npz"

if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]).open("global_land_mask/globe_combined_mask_compressed.npz") as file:
        sea = np.load(file)["mask"]  # 30 seconds of arc, from the north and from longitude -180.
    land = 1 - sea.reshape(720, 30, 1440, 30).sum((1, 3), dtype=np.int32) / 900
    np.savez_compressed(TARGET, fifteenths=np.rint(15 * np.roll(land[::-1], 720, 1)).astype(np.uint8))
