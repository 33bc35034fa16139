"""Comparisons in a few rows, for the terminal and for reports; and the files that hold scores and comparisons."""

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

GAIN_EXPLAINED = "The gain from pairing is how many times more members two runs with different seeds would need."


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
    digits = digits_to_tell_apart(statistics["low"], statistics["high"])
    interval = f"{statistics['low']:+.{digits}g} to {statistics['high']:+.{digits}g}"
    return [
        f"{statistics['first']:.6g}",
        f"{statistics['second']:.6g}",
        number(statistics["difference"], "+", digits),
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


def number(value: float | xr.DataArray, sign: str = "", digits: int = 3) -> str:
    """Returns a number for a table, or a dash for NaN."""
    return "-" if np.isnan(value) else f"{float(value):{sign}.{digits}g}"


def digits_to_tell_apart(low: float, high: float) -> int:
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
