"""Fingerprints, which say whether an input is still what a result was made from.

A fingerprint is `STAMP digest:DIGEST`.
The stamp, a size and a date, is free but changes when a file is merely copied.
The digest is of the content, and is cached under the stamp. One of evenly spaced samples ends in `~`.
Provenance of format version 1 may hold a stamp alone.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

from esmdriver.utils.cache import cached

SEPARATOR = " digest:"
SAMPLED = "~"
WHOLE_BYTES = 1 << 24  # Up to this size, every byte counts.
SAMPLES = 64
SAMPLE_BYTES = 1 << 14  # Of a larger file.
REMOTE_SAMPLES = 4
LISTED_FILES = 20_000  # Of a store. A larger one is known by its metadata and by these first files.
METADATA = re.compile(r"zarr\.json|\.zarray|\.zattrs|manifest\.json")
VALUES = re.compile(r"c|(c\.)?[0-9.]+|members-.*\.safetensors")


def stamp_of(path: Path) -> str:
    """Returns a file's size and date."""
    status = path.stat()
    return f"{status.st_size}@{status.st_mtime_ns}"


def of_file(path: Path, stamp: str | None = None, whole: bool = False) -> str:
    """Returns a local file's fingerprint: of samples if it is large, unless it is to be `whole`.

    `stamp` is that of the original, where the file is an unpacked or downloaded copy.
    """
    whole = whole or path.stat().st_size <= WHOLE_BYTES
    digest = _remembered(path, stamp_of(path), whole, lambda: _digest_of_file(path, whole))
    return (stamp_of(path) if stamp is None else stamp) + SEPARATOR + digest


def of_remote_file(location: str, stamp: str, size: int, opener: Callable[[], IO[bytes]]) -> str:
    """Returns the fingerprint of a file that is read in ranges. Its `stamp` is empty if the server gives no version."""

    def digest() -> str:
        with opener() as file:
            return _digest_of_samples(file, size, REMOTE_SAMPLES)

    return stamp + SEPARATOR + (_remembered(location, stamp, False, digest) if stamp else digest() + SAMPLED)


def of_store(path: Path, whole: bool = False) -> str:
    """Returns a Zarr store's or a restart's fingerprint: each file's name and size, and all or some content."""
    found = list(itertools.islice(_files_in(path), None if whole else LISTED_FILES))
    stamps = {os.path.relpath(file, path): stamp_of(file) for file in found}
    sizes = {name: int(stamp.partition("@")[0]) for name, stamp in stamps.items()}
    whole = whole or (len(found) < LISTED_FILES and sum(sizes.values()) <= 4 * WHOLE_BYTES)

    def digest() -> str:
        every = 1 if whole else max(1, len(found) // SAMPLES)
        chosen = [file for k, file in enumerate(found) if k % every == 0 or METADATA.fullmatch(file.name)]
        with ThreadPoolExecutor(8, "esmdriver-digest") as pool:
            return _digest_of_text([sizes, list(pool.map(lambda file: _digest_of_file(file, whole), chosen))])

    stamp = f"store:{_digest_of_text(stamps)}"
    return stamp + SEPARATOR + _remembered(path, stamp, whole, digest)


def of_description(description: Any) -> str:
    """Returns a remote store's fingerprint, from its metadata and coordinates. Its files are too many to list."""
    return SEPARATOR + _digest_of_text(description) + SAMPLED


def in_full(inputs: Mapping[str, str]) -> dict[str, str]:
    """Returns the same inputs with every byte of the local ones counted, for work that reads them all anyway."""

    def whole(location: str, fingerprint: str) -> str:
        if not fingerprint.endswith(SAMPLED) or not os.path.exists(location):
            return fingerprint
        return (of_store if os.path.isdir(location) else of_file)(Path(location), whole=True)

    return {location: whole(location, fingerprint) for location, fingerprint in inputs.items()}


def same(old: str, new: str) -> bool:
    """Returns whether two fingerprints, or two checksums, are of the same content as far as they can tell."""
    old_stamp, _, old_digest = old.partition(SEPARATOR)
    new_stamp, _, new_digest = new.partition(SEPARATOR)
    if old_digest and new_digest and old.endswith(SAMPLED) == new.endswith(SAMPLED):
        return old_digest == new_digest
    return old_stamp == new_stamp or not old or not new


def in_doubt(old: str, new: str) -> bool:
    """Returns whether a large input has been written since, and its samples could have missed the change."""
    return old.endswith(SAMPLED) and old != new and same(old, new)


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the inputs of `before` whose content is no longer among those of `now`, under any name."""
    digests = set(map(_digest_in, now.values())) - {""}
    altered = [path for path, old in before.items() if path in now and not same(old, now[path])]
    gone = [path for path, old in before.items() if path not in now and _digest_in(old) not in digests]
    return altered + gone


def _digest_in(fingerprint: str) -> str:
    return fingerprint.partition(SEPARATOR)[2]


def suspects(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the inputs of `before` that have changed, or may have."""
    moved = [path for path, old in before.items() if path not in now and old.endswith(SAMPLED)]
    doubted = [path for path, old in before.items() if path in now and in_doubt(old, now[path])]
    return list(dict.fromkeys([*changed(before, now), *doubted, *moved]))


def summary(inputs: Mapping[str, str]) -> str:
    """Returns one fingerprint for many inputs, which stays the same only while there are no `suspects`."""
    parts = (
        fingerprint if fingerprint.endswith(SAMPLED) else fingerprint.rpartition(SEPARATOR)[2]
        for fingerprint in inputs.values()
    )
    return _digest_of_text(sorted(parts))


def _remembered(location: object, stamp: str, whole: bool, digest: Callable[[], str]) -> str:
    stored = cached("fingerprint-2", f"{location} {stamp} {whole}", lambda: {"digest": np.array(digest())})
    return str(stored["digest"]) + ("" if whole else SAMPLED)


def _files_in(store: Path) -> Iterator[Path]:
    """Those that hold its arrays, level by level, so that all metadata come before any chunk that lies deeper."""
    folders = [store]
    for folder in folders:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.is_dir():
                folders.append(Path(entry))
            elif folder == store and entry.name == "zarr.json":  # It is written again when no value changes.
                continue
            elif METADATA.fullmatch(entry.name) or VALUES.fullmatch(entry.name):
                yield Path(entry)


def _digest_of_file(path: Path, whole: bool) -> str:
    with path.open("rb") as file:
        if whole or (size := path.stat().st_size) <= SAMPLES * SAMPLE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
        return _digest_of_samples(file, size, SAMPLES)


def _digest_of_samples(file: IO[bytes], size: int, samples: int) -> str:
    digest = hashlib.sha256(str(size).encode())
    for k in range(samples):
        file.seek(max(0, size - SAMPLE_BYTES) * k // (samples - 1))
        digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def _digest_of_text(content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]
