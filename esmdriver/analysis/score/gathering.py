"""Has every record scored, here or by workers, and gathers the records' terms by start."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from esmdriver.analysis.score import order
from esmdriver.analysis.score.lineup import Start
from esmdriver.analysis.score.measures import AXES
from esmdriver.analysis.score.request import MapChoice
from esmdriver.analysis.score.scorer import Scorer, Terms, score_records
from esmdriver.runtime.tasks import run_tasks
from esmdriver.utils.progress import progress
from esmkernels.threads import CORES

WORTH_WORKERS = 1 << 33  # Bytes of forecasts, below which other processes would start too late to help.


def terms_of_starts(scorer: Scorer, starts: Sequence[Start], maps: MapChoice) -> Iterator[tuple[Start, Terms]]:
    """Yields each start with its terms, which are NaN for a record that is not scored.

    The order is the same for any number of workers, and so are the sums that are made from them.
    """
    with_drift = scorer.request.remove_drift
    workers = _count_workers(scorer, starts)
    batches = order.batches(starts, scorer.start_bytes(maps), with_drift)
    parts = [part for batch in batches for part in order.in_turn(batch, workers or 1, with_drift)]
    records = [record for part in parts for record in part]
    if workers:
        plan = scorer.plan.to_json()
        tasks = [(plan, maps, [(start.directories, lead) for start, lead in part]) for part in parts]
        compute = scorer.request.compute
        if not compute.scheduler:
            compute = compute.model_copy(update={"processes": workers})
        scored = itertools.chain.from_iterable(run_tasks(score_records, tasks, compute))
    else:
        scored = itertools.chain.from_iterable(scorer.terms_of(part, maps) for part in parts)

    waiting = deque(start for batch in batches for start in batch)
    gathered: dict[Start, Terms] = {start: {} for start in starts}
    records_left = {start: len(start.bounds) for start in starts}
    with progress(0, len(records), lambda done, _: f"record {done} of {len(records)}") as bar:
        for done, ((start, lead), terms) in enumerate(zip(records, scored, strict=True), 1):
            _put_at_lead(gathered[start], terms, lead, scorer.plan.leads, maps)
            records_left[start] -= 1
            bar(done)
            while waiting and not records_left[waiting[0]]:
                finished = waiting.popleft()
                yield finished, _with_tendency_error(gathered.pop(finished))


def _count_workers(scorer: Scorer, starts: Sequence[Start]) -> int:
    """Returns how many workers are asked for or worth starting. With none, this process does the work."""
    compute = scorer.request.compute
    if compute.scheduler:
        return compute.processes or CORES
    if compute.processes:
        return compute.processes if compute.processes > 1 else 0
    streams = starts[0].streams
    record_bytes = 4 * sum(stream.members for stream in streams) * streams[0].grid.cells * len(scorer.labels)
    is_large = record_bytes * sum(len(start.bounds) for start in starts) > WORTH_WORKERS
    return CORES if is_large and CORES > 1 else 0


def _put_at_lead(of_start: Terms, of_record: Terms, lead: int, leads: int, maps: MapChoice) -> None:
    for name, values in of_record.items():
        is_map = "map_lead" in AXES[name]
        axis = AXES[name].index("map_lead" if is_map else "lead")
        if name not in of_start:
            shape = (*values.shape[:axis], len(maps.leads) if is_map else leads, *values.shape[axis:])
            of_start[name] = np.full(shape, np.nan, np.float32)
        of_start[name].swapaxes(0, axis)[maps.leads.index(lead) if is_map else lead] = values


@np.errstate(invalid="ignore", divide="ignore")
def _with_tendency_error(terms: Terms) -> Terms:
    """Adds the one term that needs two records. The error of the mean anomaly is the same as the bias."""
    if "truth_deviation" not in terms:
        return terms
    change = np.diff(terms["bias"], axis=1, prepend=np.float32("nan"))
    return terms | {"tendency_error": abs(change) / terms["truth_deviation"][:, :, None]}
