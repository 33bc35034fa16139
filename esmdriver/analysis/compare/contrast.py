"""The paired differences of one stream."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from scipy.sparse import csr_array

from esmdriver.analysis.compare import paired
from esmdriver.analysis.stored import MeanOverStarts, StoredStream
from esmdriver.clock import DAY
from esmdriver.errors import InputError
from esmdriver.grids import cf
from esmdriver.namelist.regions import Region
from esmdriver.namelist.values import Moment, Named, Settings
from esmdriver.rundir.results import Run
from esmdriver.sources.regions import area_within, nearest_sea_hint
from esmkernels.elementwise import accumulate
from esmkernels.sparse import Sparse

_COPIED_ATTRIBUTES = ("long_name", "units", "units_metadata")


class Request(Settings):
    """The arguments of `compare`, validated as the keys of a namelist are."""

    begin: Moment | None = Field(None, alias="from")
    until: Moment | None = None
    regions: Named[Region] = {}
    level: float = Field(0.95, ge=0.5, lt=1)


class Contrast:
    """One stream of every run, and the differences between its two sides.

    A sample is a member. Where members are `coupled` or not stored, it is a run's mean. A list with an entry for each
    run holds the first pair, then the second, and so on. In place of a run there may be several `starts`, whose mean
    at each lead is then taken, member by member.
    """

    def __init__(
        self,
        starts: list[list[Run]],
        name: str,
        period: tuple[int, int],
        request: Request,
        coupled: bool,
        by_lead: bool,
    ) -> None:
        self.name = name
        self._request = request
        self._coupled = coupled
        self._by_lead = by_lead
        self._streams = [MeanOverStarts(runs, name) if by_lead else StoredStream(runs[0], name) for runs in starts]
        first_pair = [stream.run for stream in self._streams[:2]]
        self._first = self._streams[0]
        self._members = min(stream.members for stream in self._streams)
        lags = [entry for run in first_pair for entry in run.namelist["ensemble"]["perturb"] if entry.get("every")]
        cycles = [entry.get("count", self._members) for entry in lags]
        cycles += [run.provenance.get("forcing_members", 1) for run in first_pair]
        self._cycle = math.lcm(*cycles)  # After so many members, the lags and the members of the sources repeat.

        self._bounds, self._records = _common_records(self._streams)
        middles = self._bounds.mean(1)
        self.in_period = (middles > period[0]) & (middles <= period[1])
        lengths = np.maximum(np.diff(self._bounds)[:, 0], 1) * self.in_period
        self._time_weights = lengths / max(lengths.sum(), 1)

        # `dataset` fills these in.
        self.member_means: dict[str, list[np.ndarray]] = {}  # Each run's `(member,)` over the period, for events.
        self.attributes: dict[str, dict] = {}  # Of the same variables and indices.
        self.regions_with_sea: set[str] = set()
        self.sea_hints: dict[str, str] = {}  # For the other regions, where the nearest sea is.
        self.given_samples: dict[str, int] = {}  # For each result, how many there were before copies were left out.

    @property
    def period(self) -> str:
        """The dates of the records that the means are over, in words."""
        bounds = self._bounds[self.in_period]
        if self._by_lead:
            return "day {:g} to {:g} of each start".format(*(bounds[[0, -1], [0, 1]] - self._first.start) / DAY)
        text = self._first.run.calendar.text
        return f"{text(bounds[0, 0])} to {text(bounds[-1, 1])}"

    def samples(self, values: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first and the second side's independent samples, from each run's `(member, ...)`."""
        runs = self._samples_of_runs(values)
        pairs = [paired.without_copies(a, b, self._cycle) for a, b in zip(runs[::2], runs[1::2])]
        firsts, seconds = zip(*pairs)
        return paired.without_copies(np.concatenate(firsts), np.concatenate(seconds), len(firsts[0]))

    def dataset(self) -> xr.Dataset:
        """Returns `NAME_map`, `NAME_series` and `NAME_mean` for each variable, and the last two for each index."""
        variables = [
            name
            for name in self._listed_by_all("variables")
            if all(stream.members_or_mean(name) for stream in self._streams)
        ]
        out = self._coordinates(with_maps=bool(variables))
        for name in self._listed_by_all("indices"):
            self._add_index(out, name)
        for name in variables:
            self._add_variable(out, name)
        if self._by_lead:
            leads = (self._bounds[:, 1] - self._first.start) / DAY
            out = out.drop_vars(["time", "time_bnds"], errors="ignore").rename(time="lead_time")
            out.coords["lead_time"] = "lead_time", leads, {"long_name": "days from the start to the record's end"}
        return out.assign_attrs(period=self.period)

    def _listed_by_all(self, key: str) -> list[str]:
        names = self._first.settings[key]
        return [name for name in names if all(name in stream.settings[key] for stream in self._streams)]

    def _samples_of_runs(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._coupled or any(len(run) < self._members for run in values):
            return [run.mean(0, keepdims=True) for run in values]
        return [run[: self._members] for run in values]

    def _coordinates(self, with_maps: bool) -> xr.Dataset:
        first = self._first
        bounds = None if first.settings["time"] == "instant" else self._bounds
        arrays = cf.time_arrays("time", first.run.calendar, first.start, self._bounds.sum(1) // 2, bounds)
        if with_maps:
            for other in self._streams:
                if other.grid != first.grid:
                    raise InputError(
                        f"The stream '{self.name}' is on {first.grid} in one run and {other.grid} in another. "
                        "Give it a 'grid'."
                    )
            arrays |= cf.space_arrays(first.grid)
        out = xr.Dataset(coords={name: (array.dims, array.values, array.attrs) for name, array in arrays.items()})
        out.coords["statistic"] = list(paired.STATISTICS)
        return out

    def _add_depth_axis(self, out: xr.Dataset, name: str) -> dict[str, int]:
        """Adds the levels of a variable or an index to `out`, and returns their axis and its size, if it has any."""
        depths = {stream.depth(stream.members_or_mean(name) or name) for stream in self._streams}
        if len(depths) > 1:
            raise InputError(f"{name} is on other levels in the two runs. Give the stream '{self.name}' a 'depth'.")
        depth = depths.pop()
        if not depth:
            return {}
        axis = self._first.depth_axis(self._first.members_or_mean(name) or name)
        out.coords[axis] = axis, list(depth), {"units": "m", "positive": "down"}
        return {axis: len(depth)}

    def _add_index(self, out: xr.Dataset, name: str) -> None:
        levels = self._add_depth_axis(out, name)
        series = [
            np.moveaxis(stream.index(name)[records], 0, -1).astype(float)
            for stream, records in zip(self._streams, self._records)
        ]
        self._add_series(out, name, series, list(levels), has_depth=bool(levels))

    def _add_variable(self, out: xr.Dataset, name: str) -> None:
        levels = self._add_depth_axis(out, name)
        weights = self._region_weights()
        reduced = [
            self._reduce(stream, name, records, weights) for stream, records in zip(self._streams, self._records)
        ]
        maps, series = zip(*reduced)

        sizes = levels | cf.space_axes(self._first.grid)
        values, attrs = self._differences(name, f"{name}_map", maps)
        out[f"{name}_map"] = ("statistic", *sizes), values.reshape(-1, *sizes.values()).astype(np.float32), attrs
        out.coords["region"] = list(self._request.regions) or ["all"]
        by_region = [run if levels else run[:, :, 0] for run in series]
        self._add_series(out, name, by_region, ["region", *levels], has_depth=bool(levels))

    def _add_series(
        self, out: xr.Dataset, name: str, series: list[np.ndarray], axes: list[str], has_depth: bool
    ) -> None:
        """Adds the differences of each run's `(member, *axes, time)`, and those of its mean over the period."""
        values, attrs = self._differences(name, f"{name}_series", series)
        out[f"{name}_series"] = ("statistic", *axes, "time"), values, attrs

        means = [(run * self._time_weights).sum(-1) for run in series]  # A matrix product can round equal rows apart.
        values, attrs = self._differences(name, f"{name}_mean", [run[..., None] for run in means])
        out[f"{name}_mean"] = ("statistic", *axes), values[..., 0], attrs
        if not has_depth and all(stream.has(name) for stream in self._streams):
            self.member_means[name] = [run.reshape(len(run), -1)[: self._members, 0] for run in means]
            self.attributes[name] = self._attributes_of(name)

    def _differences(self, name: str, result: str, values: Sequence[np.ndarray]) -> tuple[np.ndarray, dict]:
        """Returns the statistics and the attributes of a result, from each run's `(member, ..., test)`."""
        self.given_samples[result] = sum(map(len, self._samples_of_runs(values)[::2]))
        first, second = self.samples(values)
        attrs = self._attributes_of(name) | {"samples": len(first)}
        return paired.differences(first, second, self._request.level), attrs

    def _attributes_of(self, name: str) -> dict:
        stored = self._first.attributes(self._first.members_or_mean(name) or name)
        attrs = {key: value for key, value in stored.items() if key in _COPIED_ATTRIBUTES}
        attrs["long_name"] = attrs["long_name"].removesuffix(", ensemble mean")
        return attrs

    def _region_weights(self) -> Sparse:
        """Returns the matrix `(region, cell)` of means over the sea that every run has."""
        sea = np.min([stream.sea_share for stream in self._streams], 0)
        regions = self._request.regions.values() or [Region()]
        areas = np.stack([area_within(region, self._first.grid) * sea for region in regions])
        self.regions_with_sea |= {label for label, area in zip(self._request.regions, areas) if area.any()}
        for label in self._request.regions.keys() - self.regions_with_sea:
            self.sea_hints[label] = nearest_sea_hint(self._request.regions[label], self._first.grid, sea)
        return Sparse(csr_array(areas / np.maximum(areas.sum(1, keepdims=True), 1e-300)))

    def _reduce(
        self, stream: StoredStream, name: str, records: list[int], weights: Sparse
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the period's mean `(member, level, cell)`, and the area means `(member, region, level, time)`."""
        array = stream.members_or_mean(name) or name
        total: torch.Tensor | None = None
        series = []
        for time_weight, maps in zip(self._time_weights, stream.maps([array], records)):
            values = maps[array]
            if total is None:
                total = torch.zeros(values.shape, dtype=torch.float64)
            if time_weight:
                accumulate(total, values, float(time_weight))
            series.append(_area_means(values, weights))
        assert total is not None
        return total.numpy(), np.stack(series, -1).swapaxes(1, 2)


def _common_records(streams: Sequence[StoredStream]) -> tuple[np.ndarray, list[list[int]]]:
    """Returns the bounds of the records that every stream has, and their numbers in each."""
    numbers = [{tuple(window): k for k, window in enumerate(stream.bounds.tolist())} for stream in streams]
    common = [window for window in numbers[0] if all(window in own for own in numbers)]
    return np.array(common, int).reshape(-1, 2), [[own[window] for window in common] for own in numbers]


@np.errstate(invalid="ignore")
def _area_means(values: torch.Tensor, weights: Sparse) -> np.ndarray:
    """Returns `(member, level, region)`. The kernel gives float32, so it sums only departures from the first member."""
    known = values[0].isfinite().numpy()
    base = values[0].nan_to_num(0)
    sums = weights.apply((values - base).nan_to_num_(0)).numpy() + (weights.matrix @ base.numpy().T).T
    return sums / (weights.matrix @ known.T).T
