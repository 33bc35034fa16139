"""A disk cache of arrays that are slow to compute. It is safe to share and to delete, and optional where read-only."""

import hashlib
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from esmdriver.files import replacing

Arrays = Mapping[str, np.ndarray]


def cache_directory() -> Path:
    return Path(os.environ.get("ESMDRIVER_CACHE") or platformdirs.user_cache_path("esmdriver"))


def place(kind: str, key: str) -> Path:
    return cache_directory() / kind / hashlib.sha256(key.encode()).hexdigest()[:32]


def cached(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """`kind` carries a version: raise it when `compute` changes its result."""
    path = place(kind, key).with_suffix(".npz")
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        return dict(np.load(file))
    arrays = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as aside:
            np.savez(aside, allow_pickle=False, **arrays)
    return arrays
