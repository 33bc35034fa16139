"""The life of a piece of work in a directory: a run, a campaign, a training or a preparation.

Each is compared with what the directory holds, claims the directory, and records a leg and how that ended.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from esmdriver.errors import InputError, RunError, Stopped
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.experiment import require_same

if TYPE_CHECKING:
    from esmdriver.namelist.values import Settings

S = TypeVar("S", bound="Settings")

log = logging.getLogger("esmdriver")


def kind_of(namelist: Mapping[str, Any]) -> str:
    """Returns whether a resolved namelist is of a `run`, a `campaign`, a `sweep` or a `training`."""
    if "run" not in namelist:
        return "training"
    if "sweep" in namelist:
        return "sweep"
    return "run" if isinstance(namelist["run"]["start"], str) else "campaign"


def earlier_settings(
    directory: RunDirectory,
    settings: S,
    load: Callable[[Any], Any],
    free: Iterable[str],
    added: Callable[[Mapping[str, Any], Mapping[str, Any]], Iterable[str]] = lambda before, now: (),
) -> S | None:
    """Returns the settings of the work's last leg, or None if it is new.

    They may differ from `settings` only in the `free` keys, and in those that `added` finds in the two namelists.
    `load` makes settings of a stored namelist.
    """
    directory.require_free()
    if not (stored := directory.provenance.get("namelist")):
        return None
    namelist = settings.resolved()
    if kind_of(stored) != kind_of(namelist):
        raise InputError(f"{directory.path} holds a {kind_of(stored)}, not a {kind_of(namelist)}. Use a new directory.")
    try:
        before = load(stored)  # This fills in the defaults of keys that are newer than the work.
    except InputError as error:
        raise InputError(
            f"{directory.path} holds other work, whose own namelist cannot be used here: {error}"
        ) from None
    earlier = before.resolved()
    require_same(directory.path, earlier, namelist, [*free, *added(earlier, namelist)])
    return before


def ended_in_order(leg: Mapping[str, Any]) -> bool:
    """Returns whether a leg of the provenance finished or was stopped, and so saved all that it did."""
    return str(leg["outcome"]).startswith(("finished", "stopped"))


@contextmanager
def recording_the_end(
    directory: RunDirectory, is_root: bool = True, facts: Callable[[], Mapping[str, Any]] = dict
) -> Iterator[None]:
    """Records how the leg in this block ends, with its last `facts`. Only the process that `is_root` writes."""
    outcome = "interrupted"
    try:
        yield
        outcome = "finished"
    except Stopped as error:
        outcome = f"stopped by {error.reason}"
        raise
    except RunError as error:
        outcome = f"failed: {error}"
        log.debug("%s", error)
        raise
    except Exception as error:
        outcome = f"failed: {error!r}"
        log.debug("%s", outcome.capitalize(), exc_info=True)
        raise
    finally:
        try:
            if is_root:
                directory.end_leg(outcome, **facts())
        except OSError:
            if outcome == "finished":  # Otherwise a full disk would hide the error that it has caused.
                raise
