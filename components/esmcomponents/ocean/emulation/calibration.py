"""Fills an emulator's normalisation and masks from the training years."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from esmcomponents.ocean.emulation.channels import Channels
from esmcomponents.seasons import neighbours
from esmdriver.clock import Calendar
from esmdriver.errors import InputError
from esmdriver.training.data import TrainingSet

NEIGHBOUR_WEIGHT = 0.25  # In `local`, the weight of the two neighbouring parts of the year.
YEAR_WEIGHT = 0.03  # In `local`, the weight of every part of the year.
WELL_DETERMINED = 0.25  # The least eigenvalue of the year's scaled Gram matrix. Evenly spread dates give a third.
SMOOTHING = 1 / 32  # The weight of a node's squared second difference, beside that of its data.


def calibrate(emulator: Channels, data: TrainingSet) -> None:
    """Fills the emulator's masks, means and standard deviations, in two passes over the training years."""
    emulator.set_constants()
    _, first = next(data.records())
    emulator.wet[:] = emulator.pack(first, emulator.fields)[:, 0].isfinite().all(0)
    has_sea = emulator.wet.any(1)
    if not has_sea.all():
        label = emulator.labels[int(has_sea.byte().argmin())]
        raise InputError(f"The training data have no value of {label}.")
    forcing_wet = emulator.wet.any(0).expand(emulator.rows - emulator.channels, -1)
    wet = torch.cat([emulator.wet, forcing_wet])
    _fit_mean(emulator, data, wet)
    _fit_spreads(emulator, data, wet)


def filled_rows(emulator: Channels, values: Mapping[str, Tensor], calendar: Calendar, time: int) -> Tensor:
    """Returns `(batch, frame, row, cell)`: the state with its land filled, and then the forcing."""
    state = emulator.fill(emulator.pack(values, emulator.fields))
    rows = torch.cat([state, emulator.pack(values, emulator.forcing, like=state)], 2)
    require_finite(rows, calendar, time)
    return rows


def require_finite(values: Tensor, calendar: Calendar, time: int) -> None:
    """Raises an `InputError` if training data that start at `time` have missing values."""
    if not values.sum().isfinite():
        raise InputError(f"The training data have missing values at or soon after {calendar.text(time)}.")


def _records(emulator: Channels, data: TrainingSet) -> Iterator[tuple[int, float, Tensor]]:
    """Each record's end, its time of year, and its `(member, row, cell)`."""
    for time, record in data.records():
        yield time, emulator.phase(data.calendar, time), filled_rows(emulator, record, data.calendar, time)[:, 0]


def _sea_mean(x: Tensor, wet: Tensor) -> Tensor:
    return (x * wet).sum(-1, keepdim=True) / wet.sum(-1, keepdim=True)


def _node_weights(phase: float, nodes: int) -> list[tuple[int, float]]:
    """The two nodes around a time of year, each with its weight."""
    before, after, weight = neighbours(phase, nodes)
    return [(before, 1 - weight), (after, weight)]


def _fit_mean(emulator: Channels, data: TrainingSet, wet: Tensor) -> None:
    """Fits a piecewise-linear year by least squares. With one node that is the plain mean."""
    nodes = len(emulator.mean)
    rows = emulator.mean_rows
    gram = torch.zeros(nodes, nodes, dtype=torch.float64)
    moments = torch.zeros(len(rows), nodes, wet.shape[1], dtype=torch.float64)
    total = torch.zeros(wet.shape, dtype=torch.float64)
    for _, phase, record in _records(emulator, data):
        values = record.mean(0)
        basis = torch.zeros(nodes, dtype=torch.float64)
        for node, weight in _node_weights(phase, nodes):
            basis[node] += weight
            moments[:, node].add_(values[rows], alpha=weight)
        gram += torch.outer(basis, basis)
        total += values
    if not gram.diagonal().all():
        raise InputError(f"model.seasons: the training years are too few to fit {nodes} parts of the year.")

    penalised = gram + _roughness_penalty(gram)
    for k, row in enumerate(rows):
        year = torch.linalg.solve(penalised, moments[k])
        emulator.mean[:, k] = year if emulator.recipe.seasons else _sea_mean(year, wet[row])
    if emulator.has_constant_rows:
        emulator.constant_mean[:] = _sea_mean(total, wet) / gram.sum()


def _roughness_penalty(gram: Tensor) -> Tensor:
    """A penalty on the year's second differences, or zero if the data determine every node well.

    Records that fall midway between nodes, as daily ones do with 365, cannot see the nodes zigzag. A plain fit then
    has a large zigzag, which shows at any other dates, such as those of a leap year.
    """
    counts = gram.sum(1)
    scaled = gram / torch.outer(counts, counts).sqrt()
    if torch.linalg.eigvalsh(scaled).min() >= WELL_DETERMINED:
        return torch.zeros_like(gram)
    identity = torch.eye(len(gram), dtype=gram.dtype)
    second_difference = identity.roll(1, 0) - 2 * identity + identity.roll(-1, 0)
    return SMOOTHING * counts.mean() * second_difference.T @ second_difference


def _fit_spreads(emulator: Channels, data: TrainingSet, wet: Tensor) -> None:
    """Fills `floor`, `std`, `tendency_std` and `local`, which all need the mean."""
    channels = emulator.channels
    anomalies = _Variance(wet)
    changes = _Variance(wet)
    persistence = _Persistence(emulator) if emulator.recipe.local else None
    recent: dict[int, Tensor] = {}  # The anomalies of the last two frames, by their time.
    emulator.floor[:] = torch.inf
    for time, phase, values in _records(emulator, data):
        emulator.floor[:] = emulator.floor.minimum(values[:, :channels].amin((0, 2))[:, None])
        anomaly = values - emulator.mean_at(phase)
        anomalies.add(anomaly)

        earlier_times = [data.calendar.add(time, emulator.recipe.frame, -k) for k in (1, 2)]
        recent = {t: x for t, x in recent.items() if t in earlier_times and len(x) == len(anomaly)}
        one_frame_ago = earlier_times[0]
        one_call_ago = earlier_times[emulator.LAG - 1]
        if one_call_ago in recent:
            changes.add(anomaly - recent[one_call_ago])
        if persistence and one_frame_ago in recent:
            persistence.add(recent[one_frame_ago][:, :channels], anomaly[:, :channels], phase)
        recent[time] = anomaly

    emulator.std[:] = anomalies.std()
    emulator.tendency_std[:] = changes.std()[:channels]
    if persistence:
        emulator.local[:] = persistence.fit()


class _Variance:
    """Accumulates each cell's mean square."""

    def __init__(self, wet: Tensor) -> None:
        self._wet = wet
        self._total = torch.zeros(wet.shape, dtype=torch.float64)
        self._count = 0

    def add(self, values: Tensor) -> None:
        self._total += values.square().mean(0)
        self._count += 1

    def std(self) -> Tensor:
        """One number for each row, which is 1 if the row never varies."""
        # Cells count by their own variance, so that ice is scaled by how it varies where there is some.
        variance = _sea_mean(self._total.square(), self._wet) / _sea_mean(self._total, self._wet) / self._count
        std = variance.sqrt()
        return std.where(std > 0, 1)


class _Persistence:
    """Regresses each cell's anomaly, y, on that of the frame before, x, for each part of the year."""

    def __init__(self, emulator: Channels) -> None:
        self._emulator = emulator
        nodes = len(emulator.local)
        self._products = torch.zeros(nodes, 3, *emulator.wet.shape, dtype=torch.float64)
        self._weights = torch.zeros(nodes, dtype=torch.float64)

    def add(self, before: Tensor, after: Tensor, phase: float) -> None:
        x = before.double()
        y = after.double()
        products = torch.stack([x * x, x * y, y * y]).mean(1)
        for node, weight in _node_weights(phase, len(self._weights)):
            self._products[node].add_(products, alpha=weight)
            self._weights[node] += weight

    def fit(self) -> Tensor:
        """The emulator's `local`. Its `std` and `tendency_std` must be filled already."""
        emulator = self._emulator
        xx, xy, yy = (_pooled(self._products) / _pooled(self._weights)[:, None, None, None]).unbind(1)
        # Where a field has hardly ever varied, what is known of its memory comes from the rest of the sea.
        prior_weight = 1e-3 * emulator.state_std**2
        prior = (_sea_mean(xy, emulator.wet) / _sea_mean(xx, emulator.wet)).nan_to_num(1)
        damping = ((xy + prior_weight * prior) / (xx + prior_weight)).clamp(0, 1)
        residual_std = (yy - 2 * damping * xy + damping**2 * xx).clamp(min=0).sqrt() / emulator.tendency_std
        return torch.stack([damping, residual_std], 1)


def _pooled(sums: Tensor) -> Tensor:
    """Adds to each part of the year some of its neighbours, and a little of all parts."""
    return sums + NEIGHBOUR_WEIGHT * (sums.roll(1, 0) + sums.roll(-1, 0)) + YEAR_WEIGHT * sums.sum(0)
