"""A hindcast's drift: the mean error of the ensemble mean, for one lead and one calendar month of starts."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from esmdriver.analysis.score.lineup import Start
from esmdriver.errors import InputError


class Drift:
    """The errors of one field at one lead, summed for each year of starts."""

    def __init__(self) -> None:
        self._years: dict[int, Tensor] = {}  # The errors' sum, stacked on their count.

    def add(self, year: int, errors: Tensor) -> None:
        """Takes one start's errors, which are NaN where the truth has no value."""
        self._years[year] = self._years.get(year, 0) + torch.stack([errors.nan_to_num(0), errors.isfinite().float()])

    def without(self, year: int) -> Tensor | None:
        """Returns the mean error of the starts in the other years, or None if none was scored."""
        others = [sums for own, sums in self._years.items() if own != year]
        if not others:
            return None
        total, count = sum(others[1:], others[0])
        return total / count


def require_other_years(starts: Sequence[Start]) -> None:
    """Refuses starts whose drift no other year can tell."""
    years = defaultdict(set)
    for start in starts:
        years[start.month % 12].add(start.month // 12)
    for start in starts:
        if len(years[start.month % 12]) < 2:
            raise InputError(
                "The drift of a start is estimated from starts in the same month of other years, and "
                f"{start.streams[0].attrs['start']} has none. Add such starts, or leave out --remove-drift."
            )
