"""Restarts on disk: `restart/<time>/` holds safetensors and a manifest. A restart counts once it has its manifest."""

import json
import logging
import shutil
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from esmdriver import files
from esmdriver.background import Background, reported
from esmdriver.clock import Calendar
from esmdriver.ensemble import Ensemble, even_shares
from esmdriver.errors import InputError, require_format
from esmdriver.snapshot import Snapshot
from esmdriver.timing import Timers
from esmkernels.threads import parallel
from esmkernels.transfer import to_host

FORMAT = 1
MANIFEST = "manifest.json"
FILE_BYTES = 1 << 26  # A larger restart has several files, so that several cores can write and check it.

Block = Mapping[str, Callable[[], Tensor]]  # Some members of each tensor, yet to be fetched from their device.

log = logging.getLogger("esmdriver")


class Damaged(Exception):
    pass


def listed(folder: Path) -> list[Path]:
    """The restarts that count, oldest first."""
    return sorted(manifest.parent for manifest in folder.glob(f"[0-9]*/{MANIFEST}"))


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        require_format(manifest["format"], FORMAT, f"The restart {path}")
        if manifest.pop("checksum") != files.checksum_of(manifest):
            raise Damaged("its manifest does not match its checksum")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"its manifest cannot be read: {error}") from error
    return manifest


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
        parallel(read, len(needed))
    except (OSError, SafetensorError) as error:
        raise Damaged(str(error)) from error
    keys = blocks[0] if blocks else ()
    return Snapshot({key: torch.cat([block[key] for block in blocks]).to(device) for key in keys}, manifest["facts"])


class Restarts:
    """Saves in the background, one restart at a time."""

    def __init__(self, folder: Path, calendar: Calendar, ensemble: Ensemble, keep: int, timers: Timers) -> None:
        self._folder, self._calendar, self._members, self._keep = folder, calendar, ensemble.members, keep
        self._team = ensemble.team.line()
        self._saver = Background("writing restarts", timers, 1)
        self.latest: str | None = None  # The date of the last one that was saved or loaded.
        self.seconds = 0.0  # The longest that a save has taken, or is expected to.

    def load_latest(self, device: torch.device) -> Snapshot | None:
        """The newest whole restart. Damaged ones after it are reported and set aside."""
        damaged, team = {}, self._team
        for path in reversed(team.share(listed(self._folder))):
            began, problem = monotonic(), None
            with team.together():
                try:
                    snapshot = load(path, self._members, device)
                except Damaged as error:
                    problem = f"The restart {path} is damaged: {error}."
            if problem := team.first(problem):
                damaged[path] = problem
                continue
            for other, message in damaged.items() if team.leads else ():
                log.warning("%s Going back to %s.", message, path.name)
                shutil.rmtree(aside := other.with_name(f"damaged-{other.name}"), ignore_errors=True)
                other.rename(aside)
            self.latest, self.seconds = read_manifest(path)["time"], 3 * (monotonic() - began)
            return snapshot
        if damaged:
            raise InputError(f"{damaged.popitem()[1]} No whole one is left. Put one back, or start a new run.")
        return None

    def save(self, time: int, snapshot: Snapshot, history: Future[None]) -> None:
        """The restart counts only after `history`, the output up to it, is safely stored."""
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
        suffix = "" if facts["aligned"] else f"+{sum(facts['steps'].values()):09d}"
        path = self._folder / (self._calendar.date(time).isoformat().replace(":", "") + suffix)
        with self._team.together():
            with reported("writing restarts"):
                own = _write_files(path, blocks)
            history.result()
        entries = {name: entry for part in self._team.gather(own) for name, entry in part.items()}
        with self._team.together(), reported("writing restarts"):
            if self._team.leads:
                manifest = {"format": FORMAT, "time": self._calendar.text(time), "calendar": self._calendar.name}
                manifest |= {"files": entries, "facts": facts}
                files.write_json(path / MANIFEST, manifest | {"checksum": files.checksum_of(manifest)})
                files.sync(self._folder)
                files.sync(self._folder.parent)
                self._prune(path, {*entries, MANIFEST})
        self.latest, self.seconds = self._calendar.text(time), max(self.seconds, monotonic() - began)
        log.debug("Saved the restart of %s.", self.latest)

    def _prune(self, newest: Path, names: set[str]) -> None:
        """Keeps the start's restart and the newest few, and removes what killed legs left."""
        whole = listed(self._folder)
        for path in set(self._folder.glob("[0-9]*")) - {whole[0], *whole[-self._keep :]}:
            (path / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(path)
        for path in newest.iterdir():
            if path.name not in names:
                path.unlink()

    def wait(self) -> None:
        self._saver.wait()

    def close(self) -> None:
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
    seen, out = set(), {}
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        alone = storage not in seen and tensor.is_contiguous()
        out[key] = tensor if alone else tensor.clone(memory_format=torch.contiguous_format)
        seen.add(storage)
    return out
