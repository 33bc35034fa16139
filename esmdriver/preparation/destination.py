"""The store that `prepare` fills, and the hidden folder beside it that holds its lock, its log and its legs.

These stay out of the store, whose fingerprint as an input must not depend on how it came to be finished.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from esmdriver.rundir.directory import RunDirectory

NOTHING_COMPLETE = "0001-01-01"  # How far a store is complete until its last task is done.


def work_directory(store: Path) -> RunDirectory:
    """Returns the directory in which the preparation of a store is recorded."""
    return RunDirectory(store.with_name(f".{store.name}.prepare"))


def is_finished(attrs: Mapping[str, Any]) -> bool:
    """Returns whether a store's attributes say that it is complete to its end, with no extension under way."""
    complete_until = attrs.get("complete_until", NOTHING_COMPLETE)
    return bool(complete_until != NOTHING_COMPLETE and complete_until == attrs.get("esmdriver_end", complete_until))
