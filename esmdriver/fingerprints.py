"""Fingerprints, which say whether an input is still what a result was made from.

A fingerprint is `STAMP digest:DIGEST`.
The stamp, a size and a date, is free but changes when a file is merely copied.
The digest is of the content: all of it where that is small, and otherwise evenly spaced samples.
It is cached under the stamp. Provenance of format version 1 may hold a stamp alone.
"""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from esmdriver.cache import cached

SEPARATOR = " digest:"
WHOLE_BYTES = 1 << 24  # Up to this size, every byte counts.
SAMPLES, SAMPLE_BYTES = 64, 1 << 14  # Of a larger file.
REMOTE_SAMPLES = 4
LISTED_FILES = 20_000  # Of a store. A larger one is known by its metadata and by these first files.


def stamp_of(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}@{status.st_mtime_ns}"


def of_file(path: Path, stamp: str | None = None) -> str:
    """`stamp` is that of the original, where the file is an unpacked or downloaded copy."""
    own = _remembered(str(path), stamp_of(path), lambda: _digest_of_file(path))
    return own if stamp is None else stamp + SEPARATOR + own.partition(SEPARATOR)[2]


def of_remote_file(location: str, stamp: str, size: int, opener: Callable[[], IO[bytes]]) -> str:
    def digest() -> str:
        with opener() as file:
            return _digest(file, size, REMOTE_SAMPLES, REMOTE_SAMPLES * SAMPLE_BYTES)

    return _remembered(location, stamp, digest) if stamp else SEPARATOR + digest()


def of_store(path: Path) -> str:
    """Of a Zarr store or a restart: every file's name and size, and the content of all or of a sample."""
    summaries = (path / "zarr.json", path / ".zmetadata")  # They are written again when no value changes.
    found = [file for file in itertools.islice(_files_in(path), LISTED_FILES) if file not in summaries]
    stamps = {os.path.relpath(file, path): stamp_of(file) for file in found}
    sizes = {name: int(stamp.partition("@")[0]) for name, stamp in stamps.items()}

    def digest() -> str:
        every = 1 if sum(sizes.values()) <= 4 * WHOLE_BYTES else max(1, len(found) // SAMPLES)
        sampled = [file for k, file in enumerate(found) if k % every == 0 or _is_metadata(file.name)]
        return _digest_of_text([sizes, [_digest_of_file(file, 4 * WHOLE_BYTES // len(sampled)) for file in sampled]])

    return _remembered(str(path), f"store:{_digest_of_text(stamps)}", digest)


def of_description(description: Any) -> str:
    """Of a remote store, whose files are too many to list, by what its metadata and coordinates say."""
    return SEPARATOR + _digest_of_text(description)


def same(old: str, new: str) -> bool:
    """Whether two fingerprints, or two checksums, are of the same content."""
    (old_stamp, _, old_digest), (new_stamp, _, new_digest) = old.partition(SEPARATOR), new.partition(SEPARATOR)
    if old_digest and new_digest:
        return old_digest == new_digest
    return old_stamp == new_stamp or not old or not new


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The inputs of `before` whose content is no longer among those of `now`, under any name."""
    digests = {mark.partition(SEPARATOR)[2] for mark in now.values()} - {""}
    gone = (path for path, mark in before.items() if path not in now and mark.partition(SEPARATOR)[2] not in digests)
    return [*(path for path, mark in before.items() if path in now and not same(mark, now[path])), *gone]


def touched(before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Whether any input of `before` may have been written since. Samples of a large one could miss the change."""
    return any(now.get(path) != mark for path, mark in before.items())


def digests_of(inputs: Mapping[str, str]) -> list[str]:
    """What is left of some fingerprints when the files are copied elsewhere."""
    return sorted(mark.rpartition(SEPARATOR)[2] for mark in inputs.values())


def stamps_of(inputs: Mapping[str, str]) -> dict[str, str]:
    """The fingerprints as format version 1 may have them: a file's stamp, and nothing for a store."""
    return {path: "" if mark.startswith("store:") else mark.partition(SEPARATOR)[0] for path, mark in inputs.items()}


def _remembered(location: str, stamp: str, digest: Callable[[], str]) -> str:
    stored = cached("fingerprint-1", f"{location} {stamp}", lambda: {"digest": np.array(digest())})
    return stamp + SEPARATOR + str(stored["digest"])


def _is_metadata(name: str) -> bool:
    return name.endswith(".json") or name.startswith(".z")


def _files_in(folder: Path) -> Iterator[Path]:
    """Level by level, so that every array's metadata come before any chunk that lies deeper."""
    folders = [folder]
    for own in folders:
        for entry in sorted(os.scandir(own), key=lambda entry: entry.name):
            if entry.is_dir():
                folders.append(Path(entry))
            elif _is_metadata(entry.name) or not entry.name.startswith("."):
                yield Path(entry)


def _digest_of_file(path: Path, whole: int = WHOLE_BYTES) -> str:
    with path.open("rb") as file:
        return _digest(file, path.stat().st_size, SAMPLES, max(whole, SAMPLES * SAMPLE_BYTES))


def _digest(file: IO[bytes], size: int, samples: int, whole: int) -> str:
    digest = hashlib.sha256(str(size).encode())
    if size <= whole:
        digest.update(file.read())
    else:
        for k in range(samples):
            file.seek((size - SAMPLE_BYTES) * k // (samples - 1))
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def _digest_of_text(content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]
