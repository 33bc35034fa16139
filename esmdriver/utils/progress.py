"""A progress bar on a terminal, and plain lines in the log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True)
log = logging.getLogger("esmdriver")

LOG_EVERY = 30  # Seconds.


@contextmanager
def progress(
    first: float, last: float, describe: Callable[[float, float], str], visible: bool = True
) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each new position. `describe` words a position and the rate per second."""
    visible = visible and threading.current_thread() is threading.main_thread()
    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    began = logged = shown = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not (visible and console.is_terminal), refresh_per_second=4
    ) as bar:
        task = bar.add_task("starting", total=last - first)

        def update(position: float) -> None:
            nonlocal logged, shown
            now = time.monotonic()
            if now - shown < 0.2 or position <= first:
                return
            shown = now
            rate = (position - first) / (now - began)
            bar.update(task, completed=position - first, description=describe(position, rate))
            if now - logged > LOG_EVERY:
                logged = now
                left = timedelta(seconds=round(max(last - position, 0) / rate))
                log.log(
                    logging.DEBUG if console.is_terminal else logging.INFO,
                    "%s, %s left",
                    describe(position, rate),
                    left,
                )

        yield update
