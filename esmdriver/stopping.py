"""Reasons to stop early: a signal, or the wall time."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from esmdriver.clock import Duration

SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT


class Stopper:
    def __init__(self, walltime: Duration | None, began: float) -> None:
        self._deadline = began + walltime.nominal if walltime else float("inf")
        self._signal: str | None = None
        self._last, self._longest = time.monotonic(), 0.0

    def reason(self, reserve: float = 0) -> str | None:
        """Call between steps. It leaves time for two more of the longest so far, and `reserve` seconds."""
        now = time.monotonic()
        self._last, self._longest = now, max(self._longest, now - self._last)
        return self._signal or ("the wall time" if now + 2 * self._longest + reserve > self._deadline else None)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turns signals into a request to stop. A second Ctrl-C stops at once."""

        def note(number: int, _: FrameType | None) -> None:
            if self._signal == "SIGINT" and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = signal.Signals(number).name

        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in SIGNALS if main}
        self._last = time.monotonic()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
