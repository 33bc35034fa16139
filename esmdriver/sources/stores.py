"""Reads a local Zarr store with TensorStore, which takes a quarter to half of Zarr's time.

Importing it takes half a second, so a process first reads enough through Zarr to show that this will pay.
"""

import os
from functools import cached_property
from typing import Any

import numpy as np

CALL_BYTES = 1 << 20  # A read costs about this much besides its size.
WORTH_BYTES = 1 << 28


class Direct:
    asked = 0  # Bytes, in this process.

    def __init__(self, store: str | os.PathLike[str], name: str) -> None:
        self._path = os.path.join(os.path.abspath(store), name, "")

    @cached_property
    def _array(self) -> Any:
        import tensorstore

        driver = "zarr3" if os.path.exists(f"{self._path}zarr.json") else "zarr"
        try:
            return tensorstore.open({"driver": driver, "kvstore": {"driver": "file", "path": self._path}}).result()
        except ValueError:  # It lacks one of the array's codecs.
            return None

    def read(self, where: Any, size: int) -> np.ndarray | None:
        """About `size` bytes of values, undecoded. None where Zarr should read them."""
        Direct.asked += size + CALL_BYTES
        if Direct.asked < WORTH_BYTES or self._array is None:
            return None
        return np.asarray(self._array[where].read().result())
