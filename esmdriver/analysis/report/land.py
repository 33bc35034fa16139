"""Where the Earth's land is, to a quarter of a degree."""

from functools import cache
from importlib import resources

import numpy as np
from scipy.ndimage import map_coordinates


def land_share(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Returns the land's share of the surface around some points."""
    return map_coordinates(_quarter_degrees(), [4 * (lat + 90) - 0.5, 4 * (lon % 360) + 0.5], order=1, mode="nearest")


@cache
def _quarter_degrees() -> np.ndarray:
    """Returns the land's share of each quarter degree, from the south, and from one column west of longitude 0."""
    with resources.files(__package__).joinpath("land.npz").open("rb") as file:
        share = np.load(file)["fifteenths"] / np.float32(15)
    return np.pad(share, ((0, 0), (1, 1)), "wrap")
