"""Restarts on disk: `restart/<time>/` holds safetensors and a manifest. A restart counts once it has its manifest."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from esmdriver import files
from esmdriver.errors import RunError, require_format
from esmdriver.rundir import ownership

FORMAT = 1
MANIFEST = "manifest.json"


class Damaged(Exception):
    """A restart is not as it was written."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Tells damage from an error that may pass, such as a stale handle, after which the restart is still good."""
    try:
        yield
    except FileNotFoundError as error:
        raise Damaged(f"it has lost {Path(error.filename or 'a file').name}") from error
    except OSError as error:
        raise RunError(
            f"Cannot read the restart {path}: {error}. Once that is mended, run the same command."
        ) from error


def listed(folder: Path) -> list[Path]:
    """Returns the restarts in a folder that have their manifests, oldest first."""
    with reading(folder):
        paths = folder.iterdir() if folder.exists() else ()
        return sorted(
            path for path in paths if ownership.RESTART_NAME.fullmatch(path.name) and (path / MANIFEST).exists()
        )


def set_aside(path: Path) -> None:
    """Renames a restart that the run cannot use, so that it no longer counts."""
    target = path.with_name(f"damaged-{path.name}")
    numbers = itertools.count(1)
    while os.path.lexists(target):
        target = path.with_name(f"damaged-{path.name}.{next(numbers)}")
    path.rename(target)


def read_manifest(path: Path) -> dict[str, Any]:
    """Returns a restart's manifest. Raises `Damaged` if it is not as it was written."""
    with reading(path):
        content = (path / MANIFEST).read_bytes()
    try:
        manifest = json.loads(content)
        require_format(manifest["format"], FORMAT, f"The restart {path}")
        if manifest.pop("checksum") != files.checksum_of(manifest):
            raise Damaged("its manifest does not match its checksum")
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"its manifest cannot be read: {error}") from error
    return manifest


def members_in(path: Path) -> int:
    """Returns the number of members that a restart holds."""
    return max(entry["members"][1] for entry in read_manifest(path)["files"].values())


def inspect(path: Path) -> dict[str, Any]:
    """Returns a restart's manifest, once each file has its header and its length. Only loading checks the values."""
    manifest = read_manifest(path)
    for name in manifest["files"]:
        try:
            with reading(path), safe_open(path / name, "numpy"):
                pass
        except SafetensorError as error:
            raise Damaged(str(error)) from error
    return manifest


def latest_facts(folder: Path) -> dict[str, Any]:
    """Returns the facts of the latest restart whose manifest is whole. They are empty if there is none."""
    for path in reversed(listed(folder)):
        with suppress(Damaged):
            return read_manifest(path)["facts"]
    return {}
