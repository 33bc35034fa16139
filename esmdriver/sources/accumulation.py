"""Over how long ERA5's totals of radiation were gathered. Files do not say, and tools sum them further."""

import math
from collections.abc import Sequence

from esmdriver.clock import DAY
from esmdriver.fields import FIELDS
from esmdriver.sources.layout import Layout

HOUR = 3600
MEAN_OLR = 240  # W m-2.


def single_period(layout: Layout) -> int:
    """Returns the period of one of ERA5's own records: the hour before its stamp, or three hours in the ensemble."""
    is_ensemble = layout.sizes.get("number") == 10 or layout.variable.text("GRIB_stream") == "enda"
    return 3 * HOUR if is_ensemble else HOUR


def candidate_periods(single: int, cadence: int, monthly: bool) -> list[int]:
    """Returns the periods that records so far apart may be totals of, the usual one first.

    ERA5's monthly means are of daily totals. A day's record may be the sum of 4, 8 or all of its hours.
    """
    if monthly:
        return [DAY, single]
    return [single, 4 * HOUR, 8 * HOUR, DAY] if cadence in (0, DAY) else [single, 3 * HOUR]


def possible_period(total: float, periods: Sequence[int]) -> int:
    """Returns the first period, unless the Earth cannot radiate a typical `total` in it. Then returns the likeliest."""
    low, high = FIELDS["olr"].typical
    if not total > 0 or low <= total / periods[0] <= high:
        return periods[0]
    return min(periods, key=lambda period: abs(math.log(total / period / MEAN_OLR)))
