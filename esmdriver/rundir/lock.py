"""Keeps a second run out of a directory, and lets the successor of a killed one in.

`flock` does both at once on one machine. It may not reach other nodes, so the holder also renews a lease, and a lease
from another node counts as dead only after it has been watched for a while and not renewed.
"""

import fcntl
import json
import logging
import os
import platform
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from esmdriver.errors import InputError
from esmdriver.files import replacing

RENEWAL = 3.0
EXPIRY = 30.0  # Seconds.

log = logging.getLogger("esmdriver")


def _lease(directory: Path) -> dict[str, Any] | None:
    try:
        return json.loads((directory / ".lease").read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:  # It was cut short as it was first written.
        return {}


def holder(directory: Path) -> dict[str, Any] | None:
    """Returns the lease, if its holder seems alive. This takes no lock and does not wait."""
    lease = _lease(directory)
    if not lease or time.time() - lease["renewed"] > EXPIRY:
        return None
    if lease["host"] == platform.node():
        try:
            os.kill(lease["pid"], 0)
        except ProcessLookupError:
            return None
        except PermissionError:
            pass
    return lease


@contextmanager
def locked(directory: Path, news: Callable[[], Any], task: str = "") -> Iterator[None]:
    """Holds a directory for this process. Each renewal of the lease carries the latest `news`, for `status`.

    `task` says what the holder does, for the message that another process gets.
    """
    busy = f"Another process is {task or f'running in {directory}'}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock_file = (directory / ".lock").open("a")
    except OSError as error:
        raise InputError(f"Cannot write to the directory {directory}: {error.strerror}.") from None
    with lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleared_host = platform.node()  # No holder can be left on it.
        except BlockingIOError:
            raise InputError(f"{busy}. Wait for it, or stop it.") from None
        except OSError:  # Some parallel file systems are mounted without locks.
            cleared_host = ""
        _remove_dead_lease(directory, cleared_host, busy)
        with _leased(directory, news, busy):
            yield


def _remove_dead_lease(directory: Path, cleared_host: str, busy: str) -> None:
    """Removes an earlier holder's lease, once it is clear that no one renews it."""
    old = _lease(directory)
    if old is None:
        return
    if old and old["host"] != cleared_host and time.time() - old["renewed"] < 20 * EXPIRY:
        log.info("Waiting up to %d s, to see whether the run on %s is still alive.", EXPIRY, old["host"])
        deadline = time.monotonic() + EXPIRY
        while _lease(directory) == old and time.monotonic() < deadline:
            time.sleep(RENEWAL / 10)
        if _lease(directory) not in (old, None):
            raise InputError(f"{busy}, on {old['host']}. Wait for it, or stop it.")
    (directory / ".lease").unlink(missing_ok=True)


@contextmanager
def _leased(directory: Path, news: Callable[[], Any], busy: str) -> Iterator[None]:
    """Takes the lease, and renews it on a thread until the block ends."""
    path = directory / ".lease"
    own = {"host": platform.node(), "pid": os.getpid(), "token": uuid.uuid4().hex}
    is_over = threading.Event()

    def text() -> str:
        return json.dumps(own | {"renewed": time.time(), "news": news()})

    def renew() -> None:
        while not is_over.wait(RENEWAL):
            with suppress(OSError):  # The run itself will report a full disk.
                if (_lease(directory) or own)["token"] != own["token"]:
                    print(f"error: Another process has taken {directory} over.", file=sys.stderr, flush=True)
                    os._exit(1)
                with replacing(path, durable=False) as aside:
                    aside.write_text(text())

    try:
        with path.open("x") as file:
            file.write(text())
    except FileExistsError:
        raise InputError(f"{busy}. Wait for it, or stop it.") from None
    renewer = threading.Thread(target=renew, name="esmdriver-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        is_over.set()
        renewer.join()
        path.unlink(missing_ok=True)
