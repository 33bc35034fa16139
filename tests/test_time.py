import numpy as np
import pytest
import torch

from esmdriver.clock import DAY, Calendar, Duration, Schedule
from esmdriver.history.reduction import Reduction
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.timerule import Frame, weights


@pytest.mark.parametrize(
    ("text", "months", "seconds"),
    [("6h", 0, 21600), ("1mo", 1, 0), ("5y", 60, 0), ("11h30min", 0, 41400), ("-1y2d", -12, -2 * DAY)],
)
def test_durations(text, months, seconds):
    assert Duration.parse(text) == Duration(months, seconds)
    assert str(Duration(months, seconds)) == text


@pytest.mark.parametrize(
    ("calendar", "end"), [("standard", "2020-02-29"), ("noleap", "2020-02-28"), ("360_day", "2020-02-30")]
)
def test_months_keep_to_the_calendar(calendar, end):
    calendar = Calendar(calendar)
    steps = Schedule(calendar, calendar.parse("2020-01-30"), Duration(1))
    assert [calendar.text(steps.tick(k)) for k in (1, 2)] == [end, "2020-03-30"]
    assert (steps.index(steps.tick(7)), steps.index(steps.tick(7) - 1), steps.count(steps.tick(7))) == (7, 6, 7)


def random_path(random, instants):
    """Irregular records, and their path at the middle of every second."""
    edges = np.r_[0, np.cumsum(random.integers(1, 30, 25))]
    values, middles = random.standard_normal(26).astype(np.float32), np.arange(edges[-1]) + 0.5
    if instants:
        return np.stack([edges, edges], 1), values, np.interp(middles, edges, values)
    return np.stack([edges[:-1], edges[1:]], 1), values[:25], values[np.searchsorted(edges, middles) - 1]


@pytest.mark.parametrize("instants", [True, False])
def test_a_mean_is_the_integral_of_the_path(instants):
    random = np.random.default_rng(0)
    for _ in range(200):
        bounds, values, path = random_path(random, instants)
        t0, t1 = sorted(random.choice(len(path) + 1, 2, replace=False).tolist())
        assert sum(values[k] * w for k, w in weights(bounds, t0, t1)) == pytest.approx(path[t0:t1].mean(), abs=1e-6)


@pytest.mark.parametrize("instants", [True, False])
@pytest.mark.parametrize("kind", ["mean", "instant", "min", "max"])
def test_reductions_are_right_and_do_not_depend_on_stops(instants, kind):
    random = np.random.default_rng(1)
    for _ in range(30):
        bounds, values, path = random_path(random, instants)
        every, final = int(random.integers(3, 70)), len(path) - int(random.integers(0, 5))

        def records(stops, bounds=bounds, values=values, every=every):
            out, frames, snapshot, clock = {}, zip(bounds.tolist(), values), None, -1
            for stop in stops:
                reduction = Reduction(kind, Schedule(Calendar(), 0, Duration(0, every)), 0)
                if snapshot:
                    reduction.restore(snapshot, "key")
                out |= dict(reduction.drain(stop))
                while clock < stop:
                    (start, clock), value = next(frames)
                    reduction.add(Frame(start, clock, torch.tensor([[value]])))
                    out |= dict(reduction.drain(stop))
                out |= dict(reduction.finish(stop))
                reduction.save(snapshot := Snapshot(), "key")
            return [float(out[k]) for k in range(len(out))]

        whole = records([final])
        assert records([*sorted(random.integers(1, final, 4).tolist()), final]) == whole
        windows = [(t, min(t + every, final)) for t in range(0, final, every)]
        at = (lambda t: np.interp(t, bounds[:, 0], values)) if instants else (lambda t: path[np.maximum(t, 1) - 1])  # noqa: B023
        if kind == "instant":
            expected = [at(t) for t in range(every, final + 1, every)]
        elif kind == "mean":
            expected = [path[a:b].mean() for a, b in windows]
        else:
            expected = [getattr(np, kind)(at(np.arange(a + (not instants), b + 1))) for a, b in windows]
        np.testing.assert_allclose(whole, expected, atol=1e-6)
