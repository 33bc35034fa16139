"""Joins the datasets of a sweep's points along its axes, and takes them apart again."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import xarray as xr

from esmdriver.errors import InputError, one_line
from esmdriver.namelist.points import Labels, coordinate_of, points_of

AXES = "sweep_axes"  # The attribute that names them.
SPACE = ("cell", "lat", "lon")


def along_axes(parts: Mapping[str, xr.Dataset], labels: Labels, what: str) -> xr.Dataset:
    """Returns the points' datasets, given by their names, as one. It is NaN for a point that has none."""
    _require_same_grid(parts, what)
    points = points_of(labels)
    try:
        whole = _concatenated([(points[name], part) for name, part in parts.items()], labels)
    except ValueError as error:
        raise InputError(
            f"{what} differs too much between the sweep's points to be joined: {one_line(error, 200)}"
        ) from None
    coordinates = {axis: coordinate_of(own) for axis, own in labels.items()}
    return whole.reindex(coordinates).assign_attrs({AXES: " ".join(labels)})


def each_point(joined: xr.Dataset) -> Iterator[tuple[dict[str, str], xr.Dataset]]:
    """Yields each point's labels and its part of a dataset. One that is of no sweep is its own only part."""
    axes = joined.attrs.get(AXES, "").split()
    for place in itertools.product(*(range(joined.sizes[axis]) for axis in axes)):
        part = joined.isel(dict(zip(axes, place)))
        yield {axis: label_text(part[axis].item()) for axis in axes}, part


def label_text(label: object) -> str:
    """Returns a value of an axis's coordinate as its label."""
    return f"{label:.15g}" if isinstance(label, float) else str(label)


def in_words(point: Mapping[str, str]) -> str:
    """Returns a point's labels for a legend or a title."""
    return ", ".join(f"{axis} {label}" for axis, label in point.items())


def _require_same_grid(parts: Mapping[str, xr.Dataset], what: str) -> None:
    (first_name, first), *others = parts.items()
    for name, other in others:
        for axis in SPACE:
            if (axis in first.dims) != (axis in other.dims) or (
                axis in first.dims and not first[axis].equals(other[axis])
            ):
                raise InputError(
                    f"{what} is on one grid for {first_name} and on another for {name}, so they cannot be joined. "
                    "Add a stream with a 'grid', or open each point by itself."
                )


def _concatenated(parts: Sequence[tuple[Mapping[str, str], xr.Dataset]], labels: Labels) -> xr.Dataset:
    if not labels:
        return parts[0][1]
    axis, *inner = labels
    pieces = {}
    for label, value in zip(labels[axis], coordinate_of(labels[axis])):
        if own := [(point, part) for point, part in parts if point[axis] == label]:
            pieces[value] = _concatenated(own, {name: labels[name] for name in inner})
    datasets = list(pieces.values())
    varying = {str(name) for piece in datasets for name in piece.data_vars if not str(name).endswith(("_bnds", "crs"))}
    # The points' models may differ in their sea, and their scores in their leads.
    own_coords = [name for name in ("wet_area", "lead_days", "starts") if _differs(name, datasets)]
    return xr.concat(
        datasets,
        xr.DataArray(list(pieces), dims=axis, name=axis),
        data_vars=sorted(varying),
        coords=own_coords or "minimal",
        compat="no_conflicts",
        join="outer",
        combine_attrs="drop_conflicts",
    )


def _differs(coordinate: str, datasets: Sequence[xr.Dataset]) -> bool:
    found = [dataset.coords[coordinate].variable for dataset in datasets if coordinate in dataset.coords]
    return any(not other.equals(found[0]) for other in found)
