"""Scores and comparisons in a few rows, for the terminal and for reports; and the files that hold them whole."""

import math
from collections.abc import Iterator
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

from esmdriver import files
from esmdriver.errors import InputError
from esmdriver.rundir import output_checksums, ownership
from esmdriver.rundir.joining import AXES, each_point, in_words

Table = tuple[list[str], list[list[str]]]  # The headings and the rows.

MOST_LEADS = 7
GAIN_EXPLAINED = "The gain from pairing is how many times more members two runs with different seeds would need."

_HEADINGS = {"rmse": "RMSE", "crps": "CRPS", "acc": "ACC", "spread_skill": "spread/skill"}
_BASELINES = {"persistence": "persistence", "damped_persistence": "damped", "climatology": "climatology"}


def of_score(scores: xr.Dataset) -> Table:
    """Returns the main measures at a few leads, and at a few levels of each field."""
    headings: list[str] = []
    rows = []
    for point, part in each_point(scores):
        own_headings, own_rows = _of_one_score(part)
        headings = [*point, *own_headings]
        rows += [[*point.values(), *row] for row in own_rows]
    return headings, rows


def _of_one_score(scores: xr.Dataset) -> Table:
    columns = _score_columns(scores)
    has_regions = "region" in scores.dims
    rows = []
    for field in some_fields(scores):
        of_field = scores.sel(field=field)
        for region in scores.region.values.tolist() if has_regions else [None]:
            of_region = of_field.sel(region=region) if has_regions else of_field
            labels = [field, region] if region else [field]
            for lead in _some_leads(of_field):
                at = of_region.sel(lead=lead)
                numbers = [_number(at[name].sel(forecast=forecast)) for name, forecast in columns]
                rows.append([*labels, f"{float(at.lead_days):.4g}", str(int(at.starts)), *numbers])
    headings = ["field", "region"] if has_regions else ["field"]
    return [*headings, "lead (d)", "starts", *columns.values()], rows


def of_climatology(scores: xr.Dataset) -> str:
    """Returns a sentence on where a score's climatology comes from, or on why it has none."""
    if scores.available_starts.sel(forecast="climatology").any():
        return f"The climatology is made from {scores.attrs.get('climatology', 'the truth')}."
    return (
        "Climatology, damped persistence and measures of anomalies such as ACC are left out: "
        "they need a truth that also covers the same dates in other years."
    )


def some_fields(scores: xr.Dataset) -> list[str]:
    """Returns the top, middle and bottom level of each quantity."""
    fields = []
    for quantity in dict.fromkeys(scores.quantity.values):
        levels = scores.field.values[scores.quantity.values == quantity]
        fields += [str(field) for field in levels[np.unique([0, len(levels) // 2, len(levels) - 1])]]
    return fields


def of_comparison(tree: xr.DataTree) -> Table:
    """Returns each index's and each region's mean over the period, at the top level."""
    rows = []
    for stream, node in tree.children.items():
        by_mean: dict[str, list[list[str]]] = {}
        for point, group in each_point(node.to_dataset()):
            for name, mean in means_in(group):
                row = [stream, name, *point.values(), mean.units, group.attrs.get("period", ""), *_statistics(mean)]
                by_mean.setdefault(name, []).append(row)
        rows += [row for own in by_mean.values() for row in own]
    attrs = tree.attrs
    headings = ["stream", "mean of", *attrs.get(AXES, "").split(), "units", "period", attrs["first"], attrs["second"]]
    return [*headings, "difference", f"{100 * attrs['level']:g}% interval", "gain from pairing"], rows


def _statistics(mean: xr.DataArray) -> list[str]:
    statistics = dict(zip(mean.statistic.values, mean.values))
    digits = _digits_to_tell_apart(statistics["low"], statistics["high"])
    interval = f"{statistics['low']:+.{digits}g} to {statistics['high']:+.{digits}g}"
    return [
        f"{statistics['first']:.6g}",
        f"{statistics['second']:.6g}",
        _number(statistics["difference"], "+", digits),
        "-" if np.isnan(statistics["low"]) else interval,
        _gain(statistics["pairing"]),
    ]


def of_event(tree: xr.DataTree) -> str | None:
    """Returns a comparison's finding about its event in words, if it has one."""
    if "probability" not in tree:
        return None
    findings = [(in_words(point), _finding(root)) for point, root in each_point(tree.to_dataset())]
    return "\n".join(f"For {point}: {words}" if point else words for point, words in findings)


def _finding(root: xr.Dataset) -> str:
    event = root.event_values.attrs
    first, second = root.probability.values
    words = (
        f"The mean from {event.get('period', 'its start')} has {event['event']} in {first:.0%} of the members of "
        f"{root.attrs['first']}, and in {second:.0%} of those of {root.attrs['second']}."
    )
    if np.isnan(root.probability_ratio):
        return words
    words += f" The probability ratio is {_ratio(root.probability_ratio)}"
    if not np.isnan(root.probability_ratio_low):
        interval = f"{_ratio(root.probability_ratio_low)} to {_ratio(root.probability_ratio_high)}"
        words += f" ({100 * root.attrs['level']:g}% interval: {interval})"
    return f"{words}."


def require_output(path: Path, kind: str) -> None:
    """Refuses a path that holds anything but an earlier result of the kind, or that is its page's, NAME.html."""
    if path.suffix.lower() == ".html":
        raise InputError(f"--output names the NetCDF file, and its page is written beside it. Give {path.stem}.nc.")
    ownership.require_ours(path, kind, "Name another --output.")


def save(result: xr.Dataset | xr.DataTree, path: Path) -> Path:
    """Writes a score or a comparison as NetCDF, with the checksum that marks it as ours, and returns the path."""
    require_output(path, result.attrs["esmdriver_kind"])
    result = result.copy()
    with netCDF4.Dataset("in memory", memory=_as_netcdf(result)) as file:
        result.attrs = result.attrs | output_checksums.checksum_attribute(file)
    content = _as_netcdf(result)  # The netCDF library would call a full disk a lack of permission.
    with files.writing(path), files.replacing(path) as aside:
        aside.write_bytes(content)
    return path


def _as_netcdf(result: xr.Dataset | xr.DataTree) -> memoryview:
    """Each group gets all its coordinates, so that it can be opened by itself."""
    if isinstance(result, xr.DataTree):
        return result.to_netcdf(engine="netcdf4", write_inherited_coords=True)
    return result.to_netcdf(engine="netcdf4")


def _number(value: float | xr.DataArray, sign: str = "", digits: int = 3) -> str:
    return "-" if np.isnan(value) else f"{float(value):{sign}.{digits}g}"


def _digits_to_tell_apart(low: float, high: float) -> int:
    """Returns how many digits show the width of an interval: three, or up to seven for a narrow one."""
    if not high > low:
        return 3
    digits = math.ceil(math.log10(max(abs(low), abs(high)) / (high - low))) + 1
    return min(max(digits, 3), 7)


def _gain(value: float) -> str:
    """Returns a factor to three digits, with no exponent."""
    if not np.isfinite(value):
        return "-"
    if value > 1e4:
        return "over 10000x"
    return np.format_float_positional(value, precision=3, fractional=False, trim="-") + "x"


def _ratio(value: xr.DataArray) -> str:
    return "infinity" if np.isinf(value) else f"{float(value):.3g}"


def _score_columns(scores: xr.Dataset) -> dict[tuple[str, str], str]:
    """Returns the heading of each measure and forecast. With none of the main measures, it takes the others."""
    columns = {}
    for name, heading in _HEADINGS.items():
        if name in scores:
            columns[name, "model"] = heading
            if name in ("rmse", "crps"):
                columns |= {(name, forecast): short for forecast, short in _BASELINES.items()}
    if columns:
        return columns
    for key, array in scores.drop_vars("available_starts", errors="ignore").items():
        if set(array.dims) - {"region"} == {"field", "lead", "forecast"}:
            columns[str(key), "model"] = str(key)
    return columns


def _some_leads(scores: xr.Dataset) -> list[int]:
    """Returns some of the leads at which one field is scored, closer together at first."""
    scored = scores.lead.values[scores.starts.values > 0]
    if not len(scored):
        return []
    places = np.geomspace(1, len(scored), MOST_LEADS).round().astype(int) - 1
    return scored[np.unique(places)].tolist()


def means_in(group: xr.Dataset) -> Iterator[tuple[str, xr.DataArray]]:
    """Yields the statistics of each mean over the period, at the top level and in each region, with its label."""
    for key, array in group.items():
        if not str(key).endswith("_mean"):
            continue
        name = str(key).removesuffix("_mean")
        top = array.isel({dim: 0 for dim in array.dims if str(dim).startswith("depth")})
        labelled = {name: top}
        if "region" in top.dims:
            labelled = {f"{name}, {region}": top.sel(region=region) for region in top.region.values}
        yield from ((label, mean) for label, mean in labelled.items() if mean.notnull().any())
