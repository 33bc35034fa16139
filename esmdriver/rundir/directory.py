"""A directory that one piece of work owns: its lock, its namelist, its provenance and its log."""

import copy
import logging
import os
import platform
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from esmdriver import files
from esmdriver.errors import InputError
from esmdriver.namelist.relocation import directory_in, relocated, texts_in
from esmdriver.namelist.stored import PROVENANCE_FORMAT, read_provenance, run_namelist_in
from esmdriver.rundir import ownership
from esmdriver.rundir.experiment import differences
from esmdriver.rundir.lock import locked

if TYPE_CHECKING:
    import torch  # `status` has no use for torch, which takes a second to import.

OWNED = ["namelist.yaml", "history", "restart", "run.log", "starts", "sweep"]
OWNED += ["weights.safetensors", "checkpoint.safetensors", "losses.json"]
REPLAY_FOLDER = ".replay-"  # How the name begins of a folder in which a run is repeated, for new streams or members.

log = logging.getLogger("esmdriver")


class RunDirectory:
    """The directory of a run, a campaign or a training, with its provenance.

    Paths in the provenance follow the directory, if that has been moved or copied.
    """

    CURE_FOR_A_COPY = (
        "Move it away. But if provenance.json is older than the rest, as after an interrupted copy, copy that again."
    )

    def __init__(self, path: str | Path, namelist: Mapping[str, Any] | None = None) -> None:
        """`namelist` is the one that is about to be run here, if any."""
        self.path = Path(path)
        self._as_read = read_provenance(self.path)
        self.last_path = directory_in(self._as_read.get("namelist", {}))  # Where its last leg ran.
        here = os.path.abspath(path)
        self.provenance = relocated(copy.deepcopy(self._as_read), self.last_path or here, here, set(texts_in(namelist)))
        self.news: Callable[[], Any] = dict  # How the work stands, for others to see while it goes on.

    @property
    def identity(self) -> str:
        """The ID that its stores and restarts are marked with. It is empty before its first leg."""
        return self.provenance.get("id", "")

    @property
    def leg_ids(self) -> list[str | None]:
        """The ID of each leg so far."""
        return [leg.get("id") for leg in self.provenance.get("legs", [])]

    def run_namelist(self) -> dict[str, Any]:
        """Returns the namelist of the run or campaign that is here."""
        return run_namelist_in(self.provenance, self.path)

    def store(self, stream: str, path: str | None) -> str:
        """Returns where a history stream lies, given its `path` in the namelist."""
        return path or str(self.path / "history" / f"{stream}.zarr")

    def require_own_store(self, stream: str, path: str | None, cure: str, writing: bool = False) -> None:
        """Refuses a store that is not this run's.

        Copies of a run share its identity and then go their own ways, so the store must be of this copy too.
        """
        location = self.store(stream, path)
        try:
            mark = ownership.require_ours(location, "history", cure, self.identity)
        except InputError:
            self._require_no_newcomer()
            raise
        if mark is None:
            return
        is_the_originals = writing and self._original_writes(stream, location)
        if self.has_leg(mark.leg_id) and not is_the_originals:
            return
        if Path(location).resolve().is_relative_to(self.path.resolve()):
            cure = self.CURE_FOR_A_COPY
        else:
            cure = "Leave it to that one. To go on here, copy the run again together with its stores."
        raise InputError(f"{location} belongs to another copy of the run in {self.path}. {cure}")

    def has_leg(self, leg_id: str | None) -> bool:
        """Returns whether a leg is this copy's own.

        Version 0.2 marked nothing with its leg. A leg may also have begun since the provenance was read.
        """
        return leg_id in (None, *self.leg_ids) or leg_id in RunDirectory(self.path).leg_ids

    def _original(self) -> "RunDirectory | None":
        """The directory that this one was copied from, if nothing has run here since and that is still there."""
        if not self.last_path or not os.path.isdir(self.last_path) or os.path.samefile(self.last_path, self.path):
            return None
        original = RunDirectory(self.last_path)
        return original if original.identity == self.identity else None

    def _original_writes(self, stream: str, location: str) -> bool:
        if not (original := self._original()):
            return False
        path = original.provenance["namelist"].get("history", {}).get(stream, {}).get("path")
        return os.path.realpath(original.store(stream, path)) == os.path.realpath(location)

    def require_own_folders(self) -> None:
        """Refuses a copy whose links, to scratch space for example, still lead to the original's folders."""
        if not (original := self._original()):
            return
        for name in OWNED:
            if (self.path / name).resolve() == (original.path / name).resolve():
                raise InputError(
                    f"{self.path / name} is shared, through a link, with the original in {original.path}. "
                    "Put a copy of what it holds in the link's place."
                )

    def require_free(self) -> None:
        """Refuses a directory that holds no work of ours, and has files with the names that we would write."""
        if not self.provenance and (taken := [name for name in OWNED if (self.path / name).exists()]):
            self._require_no_newcomer()
            raise InputError(f"{self.path} holds a {taken[0]} but no run of ours. Use a new directory.")

    def _require_no_newcomer(self) -> None:
        """What is in the way may be the work of a process that has begun here since the provenance was read."""
        if not self.provenance and read_provenance(self.path):
            raise InputError(f"Another process is running in {self.path}. Wait for it, or stop it.")

    def require_weights(self, weights: Mapping[str, str]) -> None:
        """Refuses weights other than those that the work here started with."""
        for path, checksum in self.provenance.get("weights", {}).items():
            if weights.get(path) != checksum:
                raise InputError(
                    f"{path} has changed since the run started, in {self.path}. Put it back, or start a new run."
                )

    @contextmanager
    def claimed(self, task: str = "") -> Iterator[None]:
        """Holds the lock, and copies the log to `run.log`. `task` is as for `locked`."""
        with files.writing(self.path), locked(self.path, lambda: self.news(), task):
            if read_provenance(self.path) != self._as_read:
                raise InputError(f"Another process has just run in {self.path}. Run the command again.")
            self.require_own_folders()
            for leftover in self.path.glob(".partial-*"):
                leftover.unlink(missing_ok=True)
            files.unshare(self.path / "run.log")
            handler = _Log(self.path / "run.log", encoding="utf-8", delay=True)
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            level = log.level
            log.addHandler(handler)
            log.setLevel(logging.DEBUG)
            try:
                yield
            finally:
                log.removeHandler(handler)
                log.setLevel(level)
                with suppress(OSError):
                    handler.close()

    def begin_leg(
        self, namelist: Mapping[str, Any], device: "torch.device", own: Mapping[str, Any], **facts: Any
    ) -> None:
        """Adds a leg to the provenance, with its `own` facts, and updates the `facts` of the whole work."""
        legs = self.provenance.get("legs", [])
        leg: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "began": _now(),
            "host": platform.node(),
            "platform": describe_platform(device),
        }
        leg |= {"outcome": None, **own}
        identity = self.provenance.get("id") or uuid.uuid4().hex
        self.provenance |= {
            "format": PROVENANCE_FORMAT,
            "id": identity,
            "namelist": namelist,
            **facts,
            "legs": [*legs, leg],
        }
        with files.writing(self.path):
            files.write_json(self.path / "provenance.json", self.provenance)
            text = yaml.safe_dump(namelist, sort_keys=False, allow_unicode=True)
            files.write_text(self.path / "namelist.yaml", f"# Each leg writes this file anew.\n{text}")
        if legs and (changes := list(differences(legs[-1]["platform"], leg["platform"]))):
            listed = ", ".join(f"{key} {old} to {new}" for key, old, new in changes)
            log.warning(
                "This leg's platform differs (%s), so the run will not match an unbroken one bit for bit.", listed
            )

    def end_leg(self, outcome: str, **facts: Any) -> None:
        """Records how the last leg ended."""
        self.provenance["legs"][-1] |= {"ended": _now(), "outcome": outcome, **facts}
        files.write_json(self.path / "provenance.json", self.provenance)


class _Log(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the writes that matter."""


def describe_platform(device: "torch.device") -> dict[str, str]:
    """Returns the hardware and software that a result depends on, bit for bit."""
    import torch
    from llvmlite.binding import get_host_cpu_name

    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({get_host_cpu_name()})"
    versions = {name: version(name) for name in ("esmdriver", "torch", "numba", "numpy")}
    if device.type == "cuda":
        versions["triton"] = _triton_version()
    return {"device": kind, **versions}


def _triton_version() -> str:
    """Returns Triton's version. Some builds of torch bring it under another package's name, and some not at all."""
    with suppress(PackageNotFoundError):
        return version("triton")
    try:
        import triton
    except ImportError:
        return "none"
    return triton.__version__


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
