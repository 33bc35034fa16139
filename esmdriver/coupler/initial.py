"""Initial states, read from sources and never from after the start."""

from collections.abc import Sequence

from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.component import Import, Setup, Spec
from esmdriver.coupler.edits import Change
from esmdriver.coupler.links import SourceLink, intervals
from esmdriver.coupler.reader import Reader
from esmdriver.ensemble import Ensemble
from esmdriver.errors import InputError
from esmdriver.fields import field_of


class InitialState:
    def __init__(self, name: str, spec: Spec, changes: Sequence[Change], setup: Setup, ensemble: Ensemble) -> None:
        self._name, self._spec, self._changes, self._setup, self._ensemble = name, spec, changes, setup, ensemble
        self.readers = [Reader(settings, setup) for settings in spec.initial_sources]
        self.links = [self._link(need) for need in spec.initial]

    def _link(self, need: Import) -> SourceLink:
        calendar, start = self._setup.calendar, self._setup.start
        field = field_of(need.name, need.units)
        feed = next((feed for reader in self.readers if (feed := reader.feed(field, self._changes))), None)
        if feed is None:
            cure = "none of the sources under 'initial' has it" if self.readers else "it has no key 'initial'"
            raise InputError(f"components.{self._name} needs {need.name} to start from, and {cure}.")
        steps = Schedule(calendar, start, self._spec.step)
        for interval in intervals(need, steps, 0):
            if problem := feed.lack(*interval):
                raise InputError(f"The initial state of {self._name} is incomplete: {problem}.")
            ends = feed.series.bounds[:, 1]
            if feed.series.dated and ends[feed.records(*interval)[-1]] > start:
                before = ends[ends <= start]
                raise InputError(
                    f"The initial {need.name} of {self._name} would use data in {feed.series.origin} from after the "
                    f"start, {calendar.text(start)}. Start where a record ends, such as "
                    f"{calendar.text(before[-1] if len(before) else ends[0])}."
                )
        link = SourceLink(need, self._spec, steps, "initial", feed, self._ensemble)
        link.smooth = not feed.series.dated
        return link

    def read(self) -> dict[str, Tensor]:
        """Each field for each member of this process."""
        fields = {link.need.name: link.gather(0).to(self._setup.device) for link in self.links}
        return {name: x.expand(len(self._ensemble.members), *x.shape[1:]) for name, x in fields.items()}
