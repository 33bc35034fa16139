"""Saves and prunes a run's restarts."""

import logging
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from esmdriver import files
from esmdriver.clock import Calendar
from esmdriver.parallel.ensemble import Ensemble, even_shares
from esmdriver.rundir import ownership
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.restart import FORMAT, MANIFEST, listed, read_manifest
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.utils.background import Background, reported
from esmdriver.utils.timing import Timers
from esmkernels.threads import parallel
from esmkernels.transfer import to_host

FILE_BYTES = 1 << 26  # A larger restart has several files, so that several cores can write and check it.

Block = Mapping[str, Callable[[], Tensor]]  # Some members of each tensor, yet to be fetched from their device.

log = logging.getLogger("esmdriver")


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
