"""Scores and comparisons in a few rows, for the terminal and for reports; and their files."""

from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr

from esmdriver import files
from esmdriver.errors import InputError
from esmdriver.rundir import ownership, seals

Table = tuple[list[str], list[list[str]]]

_BASELINES = {"persistence": "persistence", "damped_persistence": "damped", "climatology": "climatology"}


def _number(value: float | xr.DataArray, sign: str = "") -> str:
    return "-" if np.isnan(value) else f"{float(value):{sign}.3g}"


def of_score(scores: xr.Dataset) -> Table:
    """A few leads, and a few levels of each field."""
    columns = {
        (name, forecast): label if forecast == "model" else _BASELINES[forecast]
        for name, label in {"rmse": "RMSE", "crps": "CRPS", "acc": "ACC", "spread_skill": "spread/skill"}.items()
        for forecast in ["model", *_BASELINES][: 4 if name in ("rmse", "crps") else 1]
        if name in scores
    }
    simple = [
        str(name) for name, array in scores.items() if set(array.dims) - {"region"} == {"field", "lead", "forecast"}
    ]
    columns = columns or {(name, "model"): name for name in simple}
    regions, rows = scores.region.values.tolist() if "region" in scores.dims else [], []
    for field in some_fields(scores):
        scored = scores.lead.values[scores.starts.sel(field=field).values > 0]
        leads = scored[np.unique(np.geomspace(1, len(scored), 7).round().astype(int)) - 1] if len(scored) else []
        for region in regions or [None]:
            for lead in leads:
                at = scores.sel(field=field, lead=lead, **({"region": region} if region else {}))
                numbers = [_number(at[name].sel(forecast=forecast)) for name, forecast in columns]
                rows.append(
                    [field, *[region] * bool(region), f"{float(at.lead_days):.4g}", str(int(at.starts)), *numbers]
                )
    return ["field", *["region"] * bool(regions), "lead (d)", "starts", *columns.values()], rows


def some_fields(scores: xr.Dataset) -> list[str]:
    """Of each quantity, the top, middle and bottom level."""
    levels = [scores.field.values[scores.quantity.values == name] for name in dict.fromkeys(scores.quantity.values)]
    return [str(field) for own in levels for field in own[np.unique([0, len(own) // 2, len(own) - 1])]]


def of_comparison(tree: xr.DataTree) -> Table:
    """Each index's and each region's mean over the period, at the top level."""
    rows = []
    for stream, node in tree.children.items():
        for key, array in node.to_dataset().items():
            if str(key).endswith("_mean"):
                top = array.isel({dim: 0 for dim in array.dims if str(dim).startswith("depth")})
                for part in top.transpose("region", ...) if "region" in top.dims else [top]:
                    name = str(key).removesuffix("_mean") + (f", {part.region.item()}" if "region" in top.dims else "")
                    if part.isnull().all():
                        continue
                    first, second, change, low, high, _, _, pairing = part.values
                    interval = "-" if np.isnan(low) else f"{_number(low, '+')} to {_number(high, '+')}"
                    numbers = [f"{first:.6g}", f"{second:.6g}", _number(change, "+"), interval, _number(pairing)]
                    rows.append([stream, name, array.units, node.attrs["period"], *numbers])
    heads = ["stream", "mean of", "units", "period", tree.attrs["first"], tree.attrs["second"], "difference"]
    return [*heads, f"{100 * tree.attrs['level']:g}% interval", "a pair is worth"], rows


def of_event(tree: xr.DataTree) -> str | None:
    if "probability" not in tree:
        return None
    event, (first, second) = tree.dataset.event_values.attrs, tree.dataset.probability.values
    ratio, low, high = (float(tree.dataset[f"probability_ratio{end}"]) for end in ("", "_low", "_high"))
    words = (
        f"The mean from {event['period']} has {event['event']} in {first:.0%} of the members of {tree.attrs['first']}, "
        f"and in {second:.0%} of those of {tree.attrs['second']}."
    )
    interval = "" if np.isnan(low) else f" ({100 * tree.attrs['level']:g}% interval: {low:.3g} to {high:.3g})"
    return (
        words
        if np.isnan(ratio)
        else f"{words} The probability ratio is {ratio:.3g}{interval}.".replace(" inf", " infinity")
    )


def require_output(path: Path, kind: str) -> None:
    """A result replaces only an earlier one of its kind. Its page, NAME.html, is written beside it."""
    if path.suffix.lower() == ".html":
        raise InputError(f"--output names the NetCDF file, and its page is written beside it. Give {path.stem}.nc.")
    ownership.require_ours(path, kind, "Name another --output.")


def save(result: xr.Dataset | xr.DataTree, path: Path) -> Path:
    require_output(path, result.attrs["esmdriver_kind"])
    result = result.copy()
    with netCDF4.Dataset("in memory", memory=result.to_netcdf(engine="netcdf4")) as file:
        result.attrs = result.attrs | seals.seal_of(file)
    content = result.to_netcdf(engine="netcdf4")  # The netCDF library would call a full disk a lack of permission.
    with files.writing(path), files.replacing(path) as aside:
        aside.write_bytes(content)
    return path
