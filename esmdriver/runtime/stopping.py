"""Reasons to stop early: a signal, the wall time, the end of a Slurm allocation, or the loss of `torchrun`."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from esmdriver.clock import Duration

SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
SLURM_MARGIN = 20  # Seconds for the job script to submit its successor.

_PARENT = os.getppid()


def allocation_left() -> float:
    """Returns the seconds that remain of this process's Slurm job."""
    if "SLURM_JOB_END_TIME" in os.environ:
        return int(os.environ["SLURM_JOB_END_TIME"]) - time.time()
    if job := os.environ.get("SLURM_JOB_ID"):  # Slurm sets the above from version 23.02.
        with suppress(OSError, subprocess.SubprocessError):
            asked = subprocess.run(["squeue", "-h", "-j", job, "-o", "%L"], capture_output=True, text=True, timeout=20)
            left = asked.stdout.strip()  # As days-hours:minutes:seconds, with leading parts left out.
            if re.fullmatch(r"[\d:-]+", left):
                parts = reversed(re.split("[:-]", left))
                return sum(int(part) * seconds for part, seconds in zip(parts, (1, 60, 3600, 86400)))
    return float("inf")


class Stopper:
    """Says when a leg must stop: at a signal, or in time for a deadline."""

    def __init__(self, walltime: Duration | None, began: float) -> None:
        self._deadlines = {"the wall time": began + walltime.nominal} if walltime else {}
        self._signal: str | None = None
        self.start()

    def start(self) -> None:
        """Begins to time the steps."""
        self._last = time.monotonic()
        self._longest = 0.0

    def mind_slurm(self) -> None:
        """Adds the end of the Slurm allocation, if there is one, to the deadlines."""
        self._deadlines["the end of the Slurm allocation"] = time.monotonic() + allocation_left() - SLURM_MARGIN

    def reason(self, reserve: float = 0) -> str | None:
        """Returns why to stop now, or None. Call it between steps.

        It leaves time for two more of the longest steps so far, and for `reserve` seconds.
        """
        now = time.monotonic()
        self._last, self._longest = now, max(self._longest, now - self._last)
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _PARENT:
            return "the end of torchrun"  # SIGUSR1 kills it, and is not passed on.
        due = (name for name, deadline in self._deadlines.items() if now + 2 * self._longest + reserve > deadline)
        return self._signal or next(due, None)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turns signals into a request to stop. A second Ctrl-C stops at once."""

        def note(number: int, _: FrameType | None) -> None:
            if self._signal == "SIGINT" and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = signal.Signals(number).name

        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in SIGNALS if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
