"""The arrays of a prepared store, with their CF metadata. A record is one chunk."""

from esmdriver.grids import cf
from esmdriver.preparation.products import Product


def layout(product: Product) -> dict[str, cf.Array]:
    origin, arrays = min(int(column.bounds[0, 0]) for column in product.columns), cf.space_arrays(product.grid)
    times = cf.axis_names("time", (column.bounds.tobytes() for column in product.columns))
    depths = cf.axis_names("depth", (column.depth for column in product.columns if column.depth))
    for column in product.columns:
        field, time, bounds = column.field, times[column.bounds.tobytes()], column.bounds
        # Instants and means can share an axis that is stamped at the ends.
        stamps = bounds.sum(1) // 2 if product.kind == "climatology" else bounds[:, 1]
        arrays |= cf.time_arrays(
            time, product.calendar, origin, stamps, bounds if bounds[0, 0] < bounds[0, 1] else None
        )
        sizes = {time: len(bounds)}
        if column.members > 1:
            sizes["member"], arrays["member"] = column.members, cf.member_array(column.members)
        if column.depth:
            sizes[depths[column.depth]] = len(column.depth)
            arrays[depths[column.depth]] = cf.depth_array(depths[column.depth], column.depth)
        sizes |= cf.space_axes(product.grid)
        attrs = {
            "units": field.units,
            "long_name": field.long_name,
            "cell_methods": f"time: {'mean' if column.mean else 'point'}",
        }
        attrs |= cf.space_attributes(product.grid) | (
            {"standard_name": field.standard_name} if field.standard_name else {}
        )
        shape = tuple(sizes.values())
        arrays[field.name] = cf.Array(tuple(sizes), shape, attrs, None, (1, *shape[1:]))
    return arrays
