"""The paired differences of one stream."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from scipy.sparse import csr_array

from esmdriver.analysis.compare import paired
from esmdriver.analysis.stored import Stored
from esmdriver.errors import InputError
from esmdriver.grids import cf
from esmdriver.namelist.regions import Region
from esmdriver.namelist.values import Date, Named, Settings
from esmdriver.rundir.results import Run
from esmdriver.sources import regions as weighting
from esmkernels.elementwise import accumulate
from esmkernels.sparse import Sparse


class Request(Settings):
    begin: Date | None = Field(None, alias="from")
    until: Date | None = None
    regions: Named[Region] = {}
    level: float = Field(0.95, ge=0.5, lt=1)


class Contrast:
    """One stream of every run. A sample is a member, or where members are coupled or not stored, a run's mean."""

    def __init__(
        self, pairs: list[tuple[Run, Run]], name: str, period: tuple[int, int], request: Request, coupled: bool
    ) -> None:
        self.name, self._request, self._coupled = name, request, coupled
        self._stores = stores = [Stored(run, name) for pair in pairs for run in pair]
        self._members = min(store.attrs["members"] for store in stores)
        places = [{tuple(window): k for k, window in enumerate(store.bounds.tolist())} for store in stores]
        common = [window for window in places[0] if all(window in own for own in places)]
        self._bounds = np.array(common, int).reshape(-1, 2)
        self._records = [[own[window] for window in common] for own in places]
        middles = self._bounds.mean(1)
        self.inside = (middles > period[0]) & (middles <= period[1])
        weights = np.maximum(np.diff(self._bounds)[:, 0], 1) * self.inside
        self._weights = weights / max(weights.sum(), 1)
        self.means: dict[str, list[np.ndarray]] = {}  # Each run's `(member,)`, over the period, for events.
        self.about: dict[str, dict] = {}
        self.reached: set[str] = set()  # The regions that hold some of its sea.
        self.sea_hints: dict[str, str] = {}  # For the other regions, where the nearest sea is.
        self.has_copies = False  # Whether some result left out samples that were copies of others.
        self.has_one_sample = False  # Whether some result had only one to begin with.
        lags = [entry for run in pairs[0] for entry in run.namelist["ensemble"]["perturb"] if entry.get("every")]
        self._cycle = math.lcm(*(entry.get("count", self._members) for entry in lags))

    def _listed(self, key: str) -> list[str]:
        return [
            name for name in self._stores[0].settings[key] if all(name in store.settings[key] for store in self._stores)
        ]

    def samples(self, values: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The first and the second side's independent samples, from each run's `(member, ...)`."""
        pooled = not self._coupled and all(len(x) >= self._members for x in values)
        runs = [x[: self._members] if pooled else x.mean(0, keepdims=True) for x in values]
        pairs = [paired.without_copies(a, b, self._cycle) for a, b in zip(runs[::2], runs[1::2])]
        firsts, seconds = zip(*pairs)
        first, second = paired.without_copies(np.concatenate(firsts), np.concatenate(seconds), len(firsts[0]))
        given = sum(map(len, runs[::2]))
        self.has_copies |= len(first) < given
        self.has_one_sample |= given < 2
        return first, second

    def _paired(self, values: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
        """The statistics and the number of samples, from each run's `(member, ..., test)`."""
        first, second = self.samples(values)
        return paired.differences(first, second, self._request.level), len(first)

    def dataset(self) -> xr.Dataset:
        lead = self._stores[0]
        calendar, instants = lead.run.calendar, lead.settings["time"] == "instant"
        arrays = cf.time_arrays(
            "time", calendar, lead.start, self._bounds.sum(1) // 2, None if instants else self._bounds
        )
        variables = [name for name in self._listed("variables") if all(store.centre(name) for store in self._stores)]
        if variables and (odd := next((store for store in self._stores if store.grid != lead.grid), None)):
            raise InputError(
                f"The stream '{self.name}' is on {lead.grid} in one run and {odd.grid} in another. Give it a 'grid'."
            )
        arrays |= cf.space_arrays(lead.grid) if variables else {}
        out = xr.Dataset(coords={key: (array.dims, array.values, array.attrs) for key, array in arrays.items()})
        out.coords["statistic"] = list(paired.STATISTICS)
        for name in [*self._listed("indices"), *variables]:
            array = lead.centre(name) or name
            if len({store.depth(store.centre(name) or name) for store in self._stores}) > 1:
                raise InputError(f"{name} is on other levels in the two runs. Give the stream '{self.name}' a 'depth'.")
            about = {
                key: value
                for key, value in lead.about(array).items()
                if key in ("long_name", "units", "units_metadata")
            }
            about["long_name"] = about["long_name"].removesuffix(", ensemble mean")
            depth, axis = lead.depth(array), lead.depth_axis(array)
            layers = [axis] if depth else []
            out.coords.update({axis: (axis, list(depth), {"units": "m", "positive": "down"})} if depth else {})
            if name in variables:
                maps, series = zip(
                    *(self._variable(store, name, own) for store, own in zip(self._stores, self._records))
                )
                space = cf.space_axes(lead.grid)
                values, count = self._paired(maps)
                values = values.reshape(-1, *[len(depth or ())] * len(layers), *space.values()).astype(np.float32)
                out[f"{name}_map"] = ("statistic", *layers, *space), values, about | {"samples": count}
                out.coords["region"] = list(self._request.regions) or ["all"]
                axes, series = ["region", *layers], [x if depth else x[:, :, 0] for x in series]
            else:
                axes = layers
                series = [
                    np.moveaxis(store.index(name)[own], 0, -1).astype(float)
                    for store, own in zip(self._stores, self._records)
                ]
            means = [(x * self._weights).sum(-1) for x in series]  # A matrix product can round equal rows differently.
            values, count = self._paired(series)
            out[f"{name}_series"] = ("statistic", *axes, "time"), values, about | {"samples": count}
            values, count = self._paired([x[..., None] for x in means])
            out[f"{name}_mean"] = ("statistic", *axes), values[..., 0], about | {"samples": count}
            if not depth and all(store.has(name) for store in self._stores):
                self.means[name], self.about[name] = [x.reshape(len(x), -1)[: self._members, 0] for x in means], about
        within = self._bounds[self.inside]
        self.period = f"{calendar.text(within[0, 0])} to {calendar.text(within[-1, 1])}"
        fewest = min((array.attrs["samples"] for array in out.data_vars.values()), default=0)
        return out.assign_attrs(period=self.period, samples=fewest)

    def _variable(self, store: Stored, name: str, records: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The period's mean `(member, level, cell)`, and each record's area means `(member, region, level, time)`."""
        lead, array, series = self._stores[0], store.centre(name) or name, []
        total: torch.Tensor | None = None
        sea = np.min([own.sea for own in self._stores], 0)
        areas = np.stack(
            [weighting.area_within(region, lead.grid) * sea for region in self._request.regions.values() or [Region()]]
        )
        self.reached |= {label for label, area in zip(self._request.regions, areas) if area.any()}
        for label in self._request.regions.keys() - self.reached:
            self.sea_hints[label] = weighting.nearest_sea_hint(self._request.regions[label], lead.grid, sea)
        summed = Sparse(csr_array(areas / np.maximum(areas.sum(1, keepdims=True), 1e-300)))
        for weight, maps in zip(self._weights, store.maps([array], records)):
            values = maps[array]
            total = torch.zeros(values.shape, dtype=torch.float64) if total is None else total
            if weight:
                accumulate(total, values, float(weight))
            # The kernel gives float32, so it sums only the members' departures from the first.
            known, base = values[0].isfinite().numpy(), values[0].nan_to_num(0)
            sums = summed.apply((values - base).nan_to_num_(0)).numpy() + (summed.matrix @ base.numpy().T).T
            with np.errstate(invalid="ignore"):
                series.append(sums / (summed.matrix @ known.T).T)
        assert total is not None
        return total.numpy(), np.stack(series, -1).swapaxes(1, 2)
