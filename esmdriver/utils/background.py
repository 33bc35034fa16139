"""Work that goes on beside the time loop."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from esmdriver.errors import RunError
from esmdriver.utils.timing import Timers


@contextmanager
def reported(part: str) -> Iterator[None]:
    """Turns any library's failure in a `part` of the work, such as writing history, into one message."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"{part.capitalize()} failed: {error}. Once that is mended, run the same command.") from error


class Background:
    """Runs jobs in order on one thread. After a job fails, the later ones fail too and the main thread is told."""

    def __init__(self, part: str, timers: Timers, budget: int) -> None:
        self._part = part
        self._timers = timers
        self._budget = budget
        self._thread = ThreadPoolExecutor(1, f"esmdriver {part}")
        self._jobs: deque[tuple[Future[None], int]] = deque()
        self._load = 0

    def submit(self, job: Callable[[], object], cost: int = 0) -> Future[None]:
        """Queues a job, once the queued ones leave room in the budget for its `cost`."""
        while self._jobs and (self._jobs[0][0].done() or self._load + cost > self._budget):
            self._retire()
        before = self._jobs[-1][0] if self._jobs else None

        def run() -> None:
            if before:
                before.result()
            with self._timers(self._part, background=True), reported(self._part):
                job()

        self._jobs.append((self._thread.submit(run), cost))
        self._load += cost
        return self._jobs[-1][0]

    def wait(self) -> None:
        """Waits for every job, and raises the error of any that failed."""
        while self._jobs:
            self._retire()

    def _retire(self) -> None:
        future, cost = self._jobs[0]
        future.result()
        self._jobs.popleft()
        self._load -= cost

    def close(self) -> None:
        """Ends the thread, after the jobs that are queued."""
        self._thread.shutdown()
