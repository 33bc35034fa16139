"""Where a run's time goes."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Timers:
    """The seconds spent in each named part of a run, and how often each part ran."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._calls: Counter[str] = Counter()
        self._background: set[str] = set()
        self._lock = threading.Lock()  # Several threads read forcing.

    @contextmanager
    def __call__(self, part: str, background: bool = False) -> Iterator[None]:
        """Add the time of a `with` block to a part. A `background` part runs in another thread."""
        begin = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self.seconds[part] = self.seconds.get(part, 0) + time.perf_counter() - begin
                self._calls[part] += 1
            if background:
                self._background.add(part)

    def table(self) -> list[str]:
        """The lines of a table of the parts. Shares are of the main thread's time; background parts overlap with it."""
        total = sum(seconds for part, seconds in self.seconds.items() if part not in self._background)
        lines = [f"{'part':<32}{'calls':>8}{'seconds':>11}{'share':>12}"]
        for part, seconds in sorted(self.seconds.items(), key=lambda item: (item[0] in self._background, -item[1])):
            share = "background" if part in self._background else f"{seconds / total:.1%}"
            lines.append(f"{part:<32}{self._calls[part]:>8}{seconds:>11.2f}{share:>12}")
        return lines
