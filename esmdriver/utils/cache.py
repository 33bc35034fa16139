"""A disk cache of arrays that are slow to compute. It is safe to share and to delete, and optional where read-only."""

import hashlib
import os
import time
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from esmdriver.files import replacing

COPIES_GB = 20

_in_use: set[Path] = set()

Arrays = Mapping[str, np.ndarray]


def cache_directory() -> Path:
    """Returns the folder of the cache."""
    return Path(os.environ.get("ESMDRIVER_CACHE") or platformdirs.user_cache_path("esmdriver"))


def place(kind: str, key: str) -> Path:
    """Returns the path under which something of a kind is cached."""
    return cache_directory() / kind / hashlib.sha256(key.encode()).hexdigest()[:32]


def keep_within_limit(copy: Path) -> None:
    """Notes the use of an unpacked or downloaded copy, and removes the longest unused others if there are too many.

    Those that this process uses stay, since it opens them again as a run reaches their dates.
    """
    _in_use.add(copy)
    limit = 1e9 * float(os.environ.get("ESMDRIVER_CACHE_GB") or COPIES_GB)
    with suppress(OSError):  # The cache is read-only, or another process is tidying it.
        os.utime(copy, ns=(time.time_ns(), copy.stat().st_mtime_ns))
        found = {path: path.stat() for path in copy.parent.iterdir() if not path.name.startswith(".")}
        size = sum(status.st_size for status in found.values())
        for path in sorted(found.keys() - _in_use, key=lambda path: found[path].st_atime_ns):
            if size > limit:
                path.unlink()
                size -= found[path].st_size


def cached(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Returns the arrays for a key, and computes them if they are not in the cache.

    `kind` carries a version: raise it when `compute` changes its result.
    """
    path = place(kind, key).with_suffix(".npz")
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        return dict(np.load(file))
    arrays = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as aside:
            np.savez(aside, allow_pickle=False, **arrays)
    return arrays
