"""The arrays of a prepared store, with their CF metadata. A record is one chunk."""

from dataclasses import replace

from esmdriver.grids import cf
from esmdriver.grids.shapes import Grid
from esmdriver.history.store import TIMES_IN_CHUNK
from esmdriver.preparation.product import Product, Variable


def layout(product: Product) -> dict[str, cf.Array]:
    """Returns every array of a product's store by name, coordinates included."""
    arrays = cf.space_arrays(product.grid)
    time_axes = cf.axis_names("time", (variable.bounds.tobytes() for variable in product.variables))
    depth_axes = cf.axis_names("depth", (variable.depth for variable in product.variables if variable.depth))
    for variable in product.variables:
        bounds = variable.bounds
        time_axis = time_axes[bounds.tobytes()]
        # Instants and means can share an axis that is stamped at the ends.
        stamps = bounds.sum(1) // 2 if product.kind == "climatology" else bounds[:, 1]
        has_length = bounds[0, 0] < bounds[0, 1]
        times = cf.time_arrays(time_axis, product.calendar, product.start, stamps, bounds if has_length else None)
        for name, array in times.items():  # Their chunks must not depend on whether the store was extended.
            arrays[name] = replace(array, chunks=(TIMES_IN_CHUNK, *array.shape[1:]))

        sizes = {time_axis: len(bounds)}
        if variable.members > 1:
            sizes["member"] = variable.members
            arrays["member"] = cf.member_array(variable.members)
        if variable.depth:
            depth_axis = depth_axes[variable.depth]
            sizes[depth_axis] = len(variable.depth)
            arrays[depth_axis] = cf.depth_array(depth_axis, variable.depth)
        sizes |= cf.space_axes(product.grid)
        shape = tuple(sizes.values())
        attrs = _attributes(variable, product.grid)
        arrays[variable.field.name] = cf.Array(tuple(sizes), shape, attrs, chunks=(1, *shape[1:]))
    return arrays


def _attributes(variable: Variable, grid: Grid) -> dict[str, str]:
    field = variable.field
    attrs = {
        "units": field.units,
        "long_name": field.long_name,
        "cell_methods": "time: mean" if variable.is_mean else "time: point",
        **cf.space_attributes(grid),
    }
    if field.standard_name:
        attrs["standard_name"] = field.standard_name
    return attrs
