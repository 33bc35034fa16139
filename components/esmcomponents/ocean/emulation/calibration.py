"""Fills an emulator's normalisation and masks from the training years."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from esmcomponents.ocean.emulation.channels import Channels
from esmcomponents.seasons import neighbours
from esmdriver.clock import Calendar
from esmdriver.errors import InputError
from esmdriver.training.data import TrainingSet

BESIDE, ELSEWHEN = 0.25, 0.03  # In `local`, the weights of the neighbouring parts of the year, and of every part.
WELL_DETERMINED = 0.25  # The least eigenvalue of the year's scaled Gram matrix. Evenly spread dates give a third.
SMOOTHING = 1 / 32  # The weight of a node's squared second difference, beside that of its data.


def filled(emulator: Channels, values: Mapping[str, Tensor], calendar: Calendar, time: int) -> Tensor:
    """`(batch, frame, row, cell)`: the state with its land filled, and then the forcing."""
    state = emulator.fill(emulator.pack(values, emulator.fields))
    out = torch.cat([state, emulator.pack(values, emulator.forcing, state)], 2)
    if not out.sum().isfinite():
        raise InputError(f"The training data have missing values at or soon after {calendar.text(time)}.")
    return out


def calibrate(emulator: Channels, data: TrainingSet) -> None:
    emulator.set_constants()
    _, first = next(data.records())
    emulator.wet[:] = emulator.pack(first, emulator.fields)[:, 0].isfinite().all(0)
    if not emulator.wet.any(1).all():
        label = emulator.labels[int(emulator.wet.any(1).byte().argmin())]
        raise InputError(f"The training data have no value of {label}.")
    wet = torch.cat([emulator.wet, emulator.wet.any(0).expand(emulator.rows - emulator.channels, -1)])
    _fit_centre(emulator, data, wet)
    _fit_spreads(emulator, data, wet)


def _records(emulator: Channels, data: TrainingSet) -> Iterator[tuple[int, float, Tensor]]:
    """Each one's end, its time of year, and its `(member, row, cell)`."""
    for time, record in data.records():
        yield time, emulator.phase(data.calendar, time), filled(emulator, record, data.calendar, time)[:, 0]


def _mean(x: Tensor, wet: Tensor) -> Tensor:
    return (x * wet).sum(-1, keepdim=True) / wet.sum(-1, keepdim=True)


def _shares(phase: float, nodes: int) -> list[tuple[int, float]]:
    before, after, weight = neighbours(phase, nodes)
    return [(before, 1 - weight), (after, weight)]


def _fit_centre(emulator: Channels, data: TrainingSet, wet: Tensor) -> None:
    """A least-squares fit of the piecewise-linear year. With one node it is the mean."""
    nodes, rows = len(emulator.centre), emulator.centred
    gram, total = torch.zeros(nodes, nodes).double(), torch.zeros(wet.shape).double()
    moments = torch.zeros(len(rows), nodes, wet.shape[1], dtype=torch.float64)
    for _, phase, record in _records(emulator, data):
        hat, values = torch.zeros(nodes).double(), record.mean(0)
        for node, share in _shares(phase, nodes):
            hat[node] += share
            moments[:, node].add_(values[rows], alpha=share)
        gram += torch.outer(hat, hat)
        total += values
    if not gram.diagonal().all():
        raise InputError(f"model.seasons: the training years are too few to fit {nodes} parts of the year.")
    penalised = gram + _roughness_penalty(gram)
    for k, row in enumerate(rows):
        year = torch.linalg.solve(penalised, moments[k])
        emulator.centre[:, k] = year if emulator.recipe.seasons else _mean(year, wet[row])
    if len(rows) < emulator.rows:
        emulator.level[:] = _mean(total, wet) / gram.sum()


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
    recipe, split, nodes = emulator.recipe, emulator.channels, len(emulator.local) if emulator.recipe.local else 0
    sums, counts = torch.zeros(2, *wet.shape).double(), [0, 0]
    products, weights = torch.zeros(nodes, 3, *emulator.wet.shape).double(), torch.zeros(nodes).double()
    recent: dict[int, Tensor] = {}
    emulator.floor[:] = torch.inf
    for time, phase, values in _records(emulator, data):
        emulator.floor[:] = emulator.floor.minimum(values[:, :split].amin((0, 2))[:, None])
        anomaly, times = values - emulator.centre_at(phase), [data.calendar.add(time, recipe.frame, -k) for k in (1, 2)]
        recent = {t: x for t, x in recent.items() if t in times and len(x) == len(anomaly)}
        earlier = recent.get(times[emulator.LAG - 1])
        for k, x in enumerate([anomaly] if earlier is None else [anomaly, anomaly - earlier]):
            sums[k] += x.square().mean(0)
            counts[k] += 1
        if nodes and times[0] in recent:
            x, y = recent[times[0]][:, :split].double(), anomaly[:, :split].double()
            for node, share in _shares(phase, nodes):
                products[node].add_(torch.stack([x * x, x * y, y * y]).mean(1), alpha=share)
                weights[node] += share
        recent[time] = anomaly
    for buffer, total, count in zip((emulator.scale, emulator.tendency), sums, counts):
        # Cells count by their own variance, so that ice is scaled by how it varies where there is some.
        deviation = (_mean(total.square(), wet) / _mean(total, wet) / count).sqrt()[: len(buffer)]
        buffer[:] = deviation.where(deviation > 0, 1)
    if nodes:
        xx, xy, yy = (_pooled(products) / _pooled(weights)[:, None, None, None]).unbind(1)
        # Where a field has hardly ever varied, what is known of its memory comes from the rest of the sea.
        prior = 1e-3 * emulator.scale[:split] ** 2
        usual = (_mean(xy, emulator.wet) / _mean(xx, emulator.wet)).nan_to_num(1)
        damping = ((xy + prior * usual) / (xx + prior)).clamp(0, 1)
        rest = (yy - 2 * damping * xy + damping**2 * xx).clamp(min=0).sqrt() / emulator.tendency
        emulator.local[:] = torch.stack([damping, rest], 1)


def _pooled(sums: Tensor) -> Tensor:
    return sums + BESIDE * (sums.roll(1, 0) + sums.roll(-1, 0)) + ELSEWHEN * sums.sum(0)
