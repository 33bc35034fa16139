"""Restarts on disk: `restart/<time>/` holds safetensors and a manifest. A restart counts once it has its manifest."""

import itertools
import json
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from esmdriver import files
from esmdriver.clock import Calendar
from esmdriver.errors import RunError, require_format
from esmdriver.parallel.ensemble import Ensemble, even_shares
from esmdriver.rundir import ownership
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.utils.background import Background, reported
from esmdriver.utils.timing import Timers
from esmkernels.threads import parallel
from esmkernels.transfer import to_host

FORMAT = 1
MANIFEST = "manifest.json"
FILE_BYTES = 1 << 26  # A larger restart has several files, so that several cores can write and check it.

Block = Mapping[str, Callable[[], Tensor]]  # Some members of each tensor, yet to be fetched from their device.

log = logging.getLogger("esmdriver")


class Damaged(Exception):
    """A restart is not as it was written."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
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
    with _reading(folder):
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
    with _reading(path):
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
    """Returns a restart's manifest, once each file has its header and its length. Only `load` checks the values."""
    manifest = read_manifest(path)
    for name in manifest["files"]:
        try:
            with _reading(path), safe_open(path / name, "numpy"):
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


def load(path: Path, members: range, device: torch.device, prefix: str = "") -> Snapshot:
    """Reads some members of the tensors whose keys have a prefix, from whichever files hold them."""
    manifest = read_manifest(path)
    needed = [
        (name, entry)
        for name, entry in manifest["files"].items()
        if entry["members"][0] < members.stop and members.start < entry["members"][1]
    ]
    blocks: list[dict[str, Tensor]] = [{} for _ in needed]

    def read(k: int) -> None:
        name, entry = needed[k]
        if files.checksum(path / name) != entry["sha256"]:
            raise Damaged(f"{name} does not match its checksum")
        first, last = entry["members"]
        rows = slice(max(members.start - first, 0), min(members.stop, last) - first)
        with safe_open(path / name, "pt") as file:
            blocks[k] = {key: file.get_slice(key)[rows] for key in file.keys() if key.startswith(prefix)}  # noqa: SIM118

    try:
        with _reading(path):
            parallel(read, len(needed))
    except SafetensorError as error:
        raise Damaged(str(error)) from error
    keys = blocks[0] if blocks else ()
    return Snapshot({key: torch.cat([block[key] for block in blocks]).to(device) for key in keys}, manifest["facts"])


class Restarts:
    """Saves a run's restarts in the background, one at a time, and prunes the older ones."""

    def __init__(
        self, directory: RunDirectory, calendar: Calendar, ensemble: Ensemble, keep: int, timers: Timers
    ) -> None:
        self._directory = directory
        self._folder = directory.path / "restart"
        self._calendar = calendar
        self._members = ensemble.members
        self._keep = keep
        self._communicator = ensemble.communicator.new_group()
        self._saver = Background("writing restarts", timers, 1)
        self.latest: str | None = None  # The date of the last one that was saved or loaded.
        self.seconds = 0.0  # The longest that a save has taken, or is expected to.
        self._kept: list[str] = []  # Any other whole restart in the folder is one that the user has put there.

    def follow(self, path: Path, seconds: float) -> None:
        """Goes on from a restart that took so many seconds to load."""
        manifest = read_manifest(path)
        there = [found.name for found in listed(self._folder)]
        self.latest = manifest["time"]
        self.seconds = 3 * seconds
        self._kept = [name for name in there if name in manifest.get("kept", there)]

    def save(self, time: int, snapshot: Snapshot, history: Future[None]) -> None:
        """Begins to save a snapshot. The restart counts only after `history`, the output up to it, is safely stored."""
        self._saver.wait()
        size = sum(tensor.nbytes for tensor in snapshot.tensors.values())
        count = len(self._members)
        blocks = {
            self._members[rows.start : rows.stop]: {
                key: to_host(tensor[rows.start : rows.stop]) for key, tensor in snapshot.tensors.items()
            }
            for rows in even_shares(count, min(count, 1 + size // FILE_BYTES))
        }
        self._saver.submit(lambda: self._write(time, blocks, snapshot.facts, history), 1)

    def _write(self, time: int, blocks: Mapping[range, Block], facts: dict[str, Any], history: Future[None]) -> None:
        began = monotonic()
        # Models whose clocks differ may step many times while the time that all have reached stands still.
        path = self._folder / self._calendar.date(time).isoformat().replace(":", "")
        if not facts["aligned"] or path.is_symlink():  # Nothing is written through a link to an archived restart.
            path = path.with_name(f"{path.name}+{sum(facts['steps'].values()):09d}")
        with self._communicator.together():
            with reported("writing restarts"):
                own = _write_files(path, blocks)
            history.result()
        entries = {name: entry for part in self._communicator.all_gather(own) for name, entry in part.items()}
        with self._communicator.together(), reported("writing restarts"):
            if self._communicator.is_root:
                self._commit(path, time, entries, facts)
        self.latest = self._calendar.text(time)
        self.seconds = max(self.seconds, monotonic() - began)
        log.debug("Saved the restart of %s.", self.latest)

    def _commit(self, path: Path, time: int, entries: dict[str, Any], facts: dict[str, Any]) -> None:
        """Writes the manifest, which makes the restart count. Then it keeps only the first and the newest few."""
        known = sorted({*self._kept, path.name})
        self._kept = sorted({known[0], *known[-self._keep :], path.name})
        manifest = {
            "format": FORMAT,
            "time": self._calendar.text(time),
            "calendar": self._calendar.name,
            "files": entries,
            "facts": facts | {"run_id": self._directory.identity, "leg_id": self._directory.leg_ids[-1]},
            "kept": self._kept,
        }
        files.write_json(path / MANIFEST, manifest | {"checksum": files.checksum_of(manifest)})
        files.sync(self._folder)
        files.sync(self._folder.parent)
        self._prune(set(known) - set(self._kept))
        ownership.remove_restart_files(path, kept={*entries, MANIFEST})

    def _prune(self, dropped: set[str]) -> None:
        """Removes the restarts that are no longer kept, and what killed legs left."""
        for path in ownership.own_restarts(self._folder):
            if path.name in dropped or not (path / MANIFEST).exists():
                ownership.remove_restart_files(path, set())

    def wait(self) -> None:
        """Waits until every restart that was begun is saved."""
        self._saver.wait()

    def close(self) -> None:
        """Ends the thread that saves."""
        self._saver.close()


def _write_files(path: Path, blocks: Mapping[range, Block]) -> dict[str, Any]:
    """Writes a file for each block of members, on all idle cores. Returns their entries for the manifest."""
    # New names, so that an earlier restart of this date stays whole until this one is.
    names = {members: f"members-{members.start:05d}-{uuid.uuid4().hex[:8]}.safetensors" for members in blocks}
    checksums = {}

    def write(k: int) -> None:
        members = list(blocks)[k]
        save_file(_separate({key: fetch() for key, fetch in blocks[members].items()}), path / names[members])
        checksums[members] = files.checksum(path / names[members])

    path.mkdir(parents=True, exist_ok=True)
    try:
        parallel(write, len(blocks))
        files.sync_all([path, *(path / name for name in names.values())])
    except BaseException:
        for name in names.values():  # They may be what fills the disk.
            (path / name).unlink(missing_ok=True)
        raise
    return {name: {"members": [own.start, own.stop], "sha256": checksums[own]} for own, name in names.items()}


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only contiguous tensors that share no memory."""
    seen = set()
    out = {}
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        alone = storage not in seen and tensor.is_contiguous()
        out[key] = tensor if alone else tensor.clone(memory_format=torch.contiguous_format)
        seen.add(storage)
    return out
