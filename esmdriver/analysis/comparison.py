"""`compare`: what differs between twin runs, as maps and series with confidence intervals."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from scipy.sparse import csr_array

from esmdriver import regions as weighting
from esmdriver.analysis import arguments, paired
from esmdriver.analysis.results import Run, open_run
from esmdriver.analysis.stored import Stored
from esmdriver.errors import InputError, suggest
from esmdriver.grids import cf
from esmdriver.namelist.regions import Region
from esmdriver.namelist.schema import load_case
from esmdriver.namelist.values import Date, Named, Settings
from esmdriver.rundir import differences
from esmkernels.elementwise import accumulate
from esmkernels.sparse import Sparse
from esmkernels.threads import single_threaded

COVERS = (
    "The intervals cover the ocean's sampling noise, given this atmosphere and this model. "
    "They do not cover errors of the model or of the forcing, or another history of the weather."
)

log = logging.getLogger("esmdriver")


class Request(Settings):
    begin: Date | None = Field(None, alias="from")
    until: Date | None = None
    regions: Named[Region] = {}
    level: float = Field(0.95, ge=0.5, lt=1)


def compare(
    *runs: str | os.PathLike[str],
    begin: str | None = None,
    until: str | None = None,
    regions: arguments.Regions = (),
    event: str | None = None,
    level: float = 0.95,
) -> xr.DataTree:
    """The second run minus the first, with a group for each stream. More pairs, with other seeds, are replicates.

    Maps and `event`, such as `'nino34 > 301'`, are of the mean from `begin` to `until`. By default that is from the
    first edit that the two do not share, to their end.
    """
    pairs = _pairs(runs)
    first, second = pairs[0]
    given = {"from": begin, "until": until, "regions": arguments.regions(regions), "level": level}
    request, parse = arguments.validated(Request, given, first.calendar.name), first.calendar.parse
    period = parse(request.begin or _parting(first, second)), parse(request.until) if request.until else 1 << 60
    coupled = any(leg.get("coupled") for run in pairs[0] for leg in run.provenance["legs"])
    streams = [_Stream(pairs, name, period, request, coupled) for name in _shared(first, second)]
    if not (streams := [stream for stream in streams if stream.inside.any()]):
        raise InputError(
            f"The runs share no complete record from {first.calendar.text(period[0])}{f' to {until}' * bool(until)}."
        )
    with single_threaded():
        groups = {stream.name: stream.dataset() for stream in streams}
    if idle := [label for label in request.regions if not any(label in stream.reached for stream in streams)]:
        raise InputError(f"The region {idle[0]} holds no sea of any stream's maps.")
    notes = [COVERS]
    if len({(run.namelist["ensemble"]["seed"], run.namelist["run"]["start"]) for run in pairs[0]}) > 1:
        notes.append(
            "The runs differ in their seed or start, so they do not share their noise, and pairing gains nothing."
        )
    if coupled:
        notes.append("This model's members are coupled, and so are not independent samples. The samples are seeds.")
    if any(group.attrs["samples"] < 2 for group in groups.values()):
        cure = (
            "several pairs of runs with other seeds"
            if coupled
            else "'members: true' and several members, or several pairs of runs"
        )
        notes.append(f"Where there is one sample, there is no interval. One needs {cure}.")
    attrs = {
        "esmdriver_kind": "comparison",
        "title": f"{second.directory.name} minus {first.directory.name}",
        "first": first.directory.name,
        "second": second.directory.name,
        "pairs": len(pairs),
        "level": request.level,
        "comment": "\n".join(dict.fromkeys(words for run in pairs[0] for words in run.provenance["about"].values())),
        "notes": "\n".join(notes),
        "changes": "\n".join(_changes(first, second)),
    }
    root = _event(event, streams, request.level, coupled) if event else xr.Dataset()
    return xr.DataTree.from_dict({"/": root.assign_attrs(attrs), **groups})


def _pairs(paths: Sequence[str | os.PathLike[str]]) -> list[tuple[Run, Run]]:
    if not paths or len(paths) % 2:
        raise InputError("compare takes two runs, or several pairs of runs with other seeds.")
    runs = []
    for path in paths:
        if not isinstance(run := open_run(path), Run):
            raise InputError(f"{path} is a campaign. Score it, or compare one of the runs in its folder 'starts'.")
        if not run.finished:
            log.warning("%s has not finished. Only its complete records are compared.", run.directory)
        runs.append(run)
    if runs[0].calendar != runs[1].calendar:
        raise InputError(f"{runs[0].directory} and {runs[1].directory} differ in their calendar.")
    for side in (runs[::2], runs[1::2]):
        if len({run.namelist["ensemble"]["seed"] for run in side}) < len(side):
            raise InputError(
                "Two pairs have the same seed, so they are not replicates. Give each its own ensemble.seed."
            )
        for run in side[1:]:
            if odd := [line for line in _changes(side[0], run) if not line.startswith("ensemble.seed")]:
                raise InputError(
                    f"{run.directory} is no replicate of {side[0].directory}: {odd[0]}. List the runs pair by pair."
                )
    return list(zip(runs[::2], runs[1::2]))


def _changes(first: Run, second: Run) -> Iterator[str]:
    """What makes the two runs' states differ."""

    def physics(run: Run) -> dict[str, Any]:
        whole = load_case(run.namelist).resolved()
        return {key: whole[key] for key in ("ensemble", "components")} | {
            "start": whole["run"]["start"],
            "edits": dict(enumerate(whole["edits"])),
        }

    def shown(value: Any) -> str:
        return "none" if value is None else str(value).replace("'", "")

    return (f"{key}: {shown(old)}, then {shown(new)}" for key, old, new in differences(physics(first), physics(second)))


def _parting(first: Run, second: Run) -> str:
    start, (a, b) = (
        max(run.namelist["run"]["start"] for run in (first, second)),
        (run.namelist["edits"] for run in (first, second)),
    )
    begins = [edit.get("from", start) for edit in [*a, *b] if (edit in a) != (edit in b)]
    only_edits = all(line.startswith(("edits", "ensemble.members")) for line in _changes(first, second))
    return max(start, min(begins)) if begins and only_edits else start


def _shared(first: Run, second: Run) -> list[str]:
    """The streams whose values mean the same in both."""

    def meaning(run: Run, name: str) -> Any:
        stream = run.settings(name)
        return [stream.get(key) for key in ("every", "time", "grid", "region", "depth", "average")]

    if not (names := [name for name in first if name in second]):
        raise InputError(f"{first.directory} and {second.directory} have no stream of the same name.")
    for name in names:
        if meaning(first, name) != meaning(second, name):
            raise InputError(
                f"The stream '{name}' is not reduced in the same way in {first.directory} and {second.directory}."
            )
    for name, diagnostic in first.namelist.get("diagnostics", {}).items():
        if second.namelist.get("diagnostics", {}).get(name, diagnostic) != diagnostic:
            raise InputError(f"diagnostics.{name} differs between {first.directory} and {second.directory}.")
    return names


class _Stream:
    """One stream of every run. A sample is a member, or where members are coupled or not stored, a run's mean."""

    def __init__(
        self, pairs: list[tuple[Run, Run]], name: str, period: tuple[int, int], request: Request, coupled: bool
    ) -> None:
        self.name, self._request, self._coupled = name, request, coupled
        self._stores = stores = [Stored(run, name) for pair in pairs for run in pair]
        self._members = min(store.attrs["members"] for store in stores)
        places = [{tuple(window): k for k, window in enumerate(store.bounds.tolist())} for store in stores]
        common = [window for window in places[0] if all(window in own for own in places)]
        self._bounds, self._records = (
            np.array(common, int).reshape(-1, 2),
            [[own[window] for window in common] for own in places],
        )
        middles = self._bounds.mean(1)
        self.inside = (middles > period[0]) & (middles <= period[1])
        weights = np.maximum(np.diff(self._bounds)[:, 0], 1) * self.inside
        self._weights = weights / max(weights.sum(), 1)
        self.means: dict[str, list[np.ndarray]] = {}  # Each run's `(member,)`, over the period, for events.
        self.units: dict[str, dict] = {}
        self.reached: set[str] = set()  # The regions that hold some of its sea.
        self._samples: int = 1 << 60  # The fewest that any result rests on.

    def _listed(self, key: str) -> list[str]:
        return [
            name for name in self._stores[0].settings[key] if all(name in store.settings[key] for store in self._stores)
        ]

    def _paired(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """From each run's `(member, ..., test)`."""
        pooled = not self._coupled and all(len(x) >= self._members for x in values)
        sides = [
            np.concatenate([x[: self._members] if pooled else x.mean(0, keepdims=True) for x in values[k::2]])
            for k in (0, 1)
        ]
        self._samples = min(self._samples, len(sides[0]))
        return paired.differences(sides[0], sides[1], self._request.level)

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
                values = self._paired(maps).reshape(-1, *[len(depth or ())] * len(layers), *space.values())
                out[f"{name}_map"] = ("statistic", *layers, *space), values.astype(np.float32), about
                out.coords["region"] = list(self._request.regions) or ["all"]
                axes, series = ["region", *layers], [x if depth else x[:, :, 0] for x in series]
            else:
                axes = layers
                series = [
                    np.moveaxis(store.index(name)[own], 0, -1).astype(float)
                    for store, own in zip(self._stores, self._records)
                ]
            means = [x @ self._weights for x in series]
            out[f"{name}_series"] = ("statistic", *axes, "time"), self._paired(series), about
            out[f"{name}_mean"] = ("statistic", *axes), self._paired([x[..., None] for x in means])[..., 0], about
            if not depth and all(store.has(name) for store in self._stores):
                self.means[name], self.units[name] = [x.reshape(len(x), -1)[: self._members, 0] for x in means], about
        within = self._bounds[self.inside]
        self.period = f"{calendar.text(within[0, 0])} to {calendar.text(within[-1, 1])}"
        return out.assign_attrs(period=self.period, samples=self._samples if out.data_vars else 0)

    def _variable(self, store: Stored, name: str, records: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The period's mean `(member, level, cell)`, and each record's area means `(member, region, level, time)`."""
        lead, array, series = self._stores[0], store.centre(name) or name, []
        total: torch.Tensor | None = None
        sea = np.min([own.sea for own in self._stores], 0)
        areas = np.stack(
            [weighting.area_within(region, lead.grid) * sea for region in self._request.regions.values() or [Region()]]
        )
        self.reached |= {label for label, area in zip(self._request.regions, areas) if area.any()}
        summed = Sparse(csr_array(areas / np.maximum(areas.sum(1, keepdims=True), 1e-300)))
        for weight, maps in zip(self._weights, store.maps([array], records)):
            values = maps[array]
            total = torch.zeros(values.shape, dtype=torch.float64) if total is None else total
            if weight:
                accumulate(total, values, float(weight))
            known, base = values[:1].isfinite(), values[:1].nan_to_num(0)
            # The kernel gives float32, so it sums only the members' departures from the first.
            rest = (
                summed.apply((values - base).nan_to_num_(0)).double()
                + torch.tensor(summed.matrix @ base[0].double().numpy().T).T
            )
            series.append((rest / torch.tensor(summed.matrix @ known[0].double().numpy().T).T).numpy())
        assert total is not None
        return total.numpy(), np.stack(series, -1).swapaxes(1, 2)


def _event(event: str, streams: list[_Stream], level: float, coupled: bool) -> xr.Dataset:
    match = re.fullmatch(r"\s*([\w.-]+)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*", event)
    if not match:
        raise InputError(f"'{event}' is not an event such as 'nino34 > 301' or 'ice_extent_south < 1.7e13'.")
    name, threshold = match[1], float(match[3])
    if not (stream := next((stream for stream in streams if name in stream.means), None)):
        known = [key for stream in streams for key in stream.means]
        raise InputError(f"The event needs '{name}' for each member, and no stream has that. {suggest(name, known)}")
    values, about = np.array(stream.means[name]), stream.units[name]
    if about["units"] == "K" and values.min() > 200 > threshold:
        raise InputError(f"{name} is in K and is not an anomaly. Give the event's threshold in K.")
    happens = {">": np.greater, ">=": np.greater_equal, "<": np.less, "<=": np.less_equal}[match[2]](values, threshold)
    first, second = happens[::2], happens[1::2]
    if coupled:
        ratio = paired.ratio_of_seeds(first.mean(1), second.mean(1), level)
    else:
        ratio = paired.ratio_of_members(first.ravel(), second.ravel(), level)
    described = {"event": f"{name} {match[2]} {threshold:g}", "threshold": threshold, "period": stream.period}
    return xr.Dataset(
        {
            "event_values": (("side", "sample"), [values[::2].ravel(), values[1::2].ravel()], about | described),
            "probability": ("side", [first.mean(), second.mean()]),
            **{f"probability_ratio{end}": value for end, value in zip(("", "_low", "_high"), ratio)},
        },
        {"side": ["first", "second"]},
    )
