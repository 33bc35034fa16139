"""Reads a local Zarr store with TensorStore, which takes a quarter to half of Zarr's time.

Importing it takes half a second, so a process first reads enough through Zarr to show that this will pay.
"""

import itertools
import math
import os
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import zarr

from esmdriver.files import zarr_store

CALL_BYTES = 1 << 20  # A read costs about this much besides its size.
WORTH_BYTES = 1 << 28


class Watch:
    """Notices that chunks of a local array have been written since `opened`, which is by `time.time_ns()`."""

    def __init__(self, store: str | os.PathLike[str], name: str, opened: int) -> None:
        self._folder = os.path.join(store, name)
        self._opened = opened
        self._array = zarr.open_array(zarr_store(self._folder), mode="r")

    def was_written(self, key: tuple[int | slice, ...]) -> bool:
        """Returns whether any file that holds a part of the array is newer. A date in the future does not count."""
        ranges = [
            range(index.start // size, math.ceil(index.stop / size)) if isinstance(index, slice) else [index // size]
            for index, size in zip(key, self._array.shards or self._array.chunks)
        ]
        for chunk in itertools.product(*ranges):
            path = os.path.join(self._folder, self._array.metadata.encode_chunk_key(chunk))
            with suppress(FileNotFoundError):
                written = os.stat(path).st_mtime_ns
                if self._opened < written <= time.time_ns():
                    return True
        return False


class Direct:
    """Reads one array of a local store through TensorStore, once the process has read enough for that to pay."""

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
        """Returns part of the array, undecoded, or None if Zarr should read it. `size` is roughly its bytes."""
        Direct.asked += size + CALL_BYTES
        if Direct.asked < WORTH_BYTES or self._array is None:
            return None
        return np.asarray(self._array[where].read().result())
