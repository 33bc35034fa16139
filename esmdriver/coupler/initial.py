"""Initial states, read from sources and never from after the start."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from esmdriver.clock import Duration, Schedule
from esmdriver.component import Import, Series, Setup, Spec
from esmdriver.coupler import perturb
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.links import CoverLink, SourceLink, intervals
from esmdriver.coupler.reader import Reader, preferred
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import conversion, field_of
from esmdriver.namelist.schema import EnsembleSettings
from esmdriver.namelist.values import SourceSettings
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.sources.restarts import period_of


class InitialState:
    """The fields that one model starts from, with their edits, lags and perturbations."""

    def __init__(
        self,
        model: str,
        spec: Spec,
        edits: Sequence[Edit],
        setup: Setup,
        settings: EnsembleSettings,
        ensemble: Ensemble,
    ) -> None:
        self._model = model
        self._spec = spec
        self._edits = edits
        self._setup = setup
        self._settings = settings
        self._ensemble = ensemble
        starts = _lagged_starts(setup, settings, ensemble.size)
        self._schedules = [Schedule(setup.calendar, time, spec.step) for time in starts]  # One for each lag.
        reading = replace(setup, start=starts[-1], first_need=setup.start)
        self.readers = [Reader(self._moved_to_start(source), reading) for source in spec.initial_sources]
        self.links = [self._link(need) for need in spec.initial if not need.cover_of]

    def require_used(self) -> None:
        """Refuses a source that gives nothing, and records whose times are in doubt."""
        for reader in self.readers:
            reader.require_used(f"The initial state of {self._model}")
        for link in self.links:
            if question := link.source_field.series.question:
                raise InputError(question)

    def read(self) -> dict[str, Tensor]:
        """Returns each field for each member of this process, on the model's device."""
        device = self._setup.device
        links = {link.need.name: link for link in self.links}
        fields = {name: self._perturbed(link, self._lagged(link)).to(device) for name, link in links.items()}
        for need in self._spec.initial:
            if need.cover_of:
                fields[need.name] = CoverLink(need, links[need.cover_of], device).gather(0)
        return fields

    def _moved_to_start(self, source: SourceSettings) -> SourceSettings:
        """Shifts a restart of another date, so that its state is the one at the start."""
        calendar = self._setup.calendar
        start = self._setup.start
        paths = getattr(source, "path", [])
        is_unmoved = getattr(source, "shift", None) == Duration() and not getattr(source, "cycle", None)
        period = period_of(paths[0], calendar) if is_unmoved and len(paths) == 1 else None
        if period is None:
            return source
        first, last = period
        needed = (begin for need in self._spec.initial for begin, _ in intervals(need, self._schedules[-1], 0))
        if first <= min(needed, default=start) and start <= last:
            return source
        by_months = Duration(months=calendar.month(start) - calendar.month(last))
        keeps_months = self._spec.step.months and calendar.add(last, by_months) == start
        return source.model_copy(update={"shift": by_months if keeps_months else Duration(seconds=start - last)})

    def _link(self, need: Import) -> SourceLink:
        source = self._find(need)
        need = self._up_to_last_sample(need, source.series)
        for steps in self._schedules:
            for t0, t1 in intervals(need, steps, 0):
                self._require_known_at_start(source, t0, t1)
        link = SourceLink(need, self._spec, self._schedules[0], "initial", source, self._ensemble)
        link.smooth = not source.series.dated  # The smooth path through dated months would use later ones.
        return link

    def _find(self, need: Import) -> SourceField:
        """Returns a field from the first source that has it."""
        field = field_of(need.name, need.units)
        for reader in preferred(self.readers, field):
            if found := reader.source_field(field, self._edits):
                return found
        cause = "it has no key 'initial'. (A change of its 'type' by --set or 'extends' drops its other keys.)"
        if self.readers:
            cause = "none of the sources under 'initial' has it."
        raise InputError(f"components.{self._model} needs {need.name} to start from, and {cause}")

    def _up_to_last_sample(self, need: Import, series: Series) -> Import:
        """Ends the times of a rate at the middle of the sample that ends at the start, since the next one comes after.

        ERA5's radiation is of that kind, in an extract of every few hours.
        """
        middle = self._setup.start - series.slack
        if not series.slack or middle not in series.bounds[:-1, 1]:
            return need
        limit = -series.slack / self._spec.step.nominal
        return replace(need, when=[(min(begin, limit), min(end, limit)) for begin, end in need.when])

    def _require_known_at_start(self, source: SourceField, t0: int, t1: int) -> None:
        """Refuses an interval that the source lacks, or for which it would use a record that ends after the start."""
        series = source.series
        if problem := source.lack(t0, t1):
            raise InputError(series.question or f"The initial state of {self._model} is incomplete: {problem}.")
        start = self._setup.start
        ends = series.bounds[:, 1]
        if not series.dated or ends[source.records(t0, t1)[-1]] <= start:
            return
        text = self._setup.calendar.text
        earlier = ends[ends <= start]
        better_start = earlier[-1] if len(earlier) else ends[0]
        raise InputError(
            series.question
            or f"The initial {source.field.name} of {self._model} would use data in {source.origin} from "
            f"after the start, {text(start)}. Start where a record ends, such as {text(better_start)}."
        )

    def _lagged(self, link: SourceLink) -> Tensor:
        """Returns a field for each member of this process. The members take the lags in turn."""
        members = self._ensemble.members
        lags = [member % len(self._schedules) for member in members]
        states = {}
        for lag in sorted(set(lags), reverse=True):  # In time order.
            state = link.gather(0, self._schedules[lag])
            states[lag] = state.expand(len(members), *state.shape[1:])
        if len(states) == 1:
            return states[lags[0]]
        return torch.stack([states[lag][place] for place, lag in enumerate(lags)])

    def _perturbed(self, link: SourceLink, values: Tensor) -> Tensor:
        """Adds the ensemble's perturbations to a field.

        One pattern serves all of the field's frames and levels, which keeps its tendency and its stratification.
        """
        name = link.need.name
        scale, offset = conversion(link.field.units, link.need.units, name)
        low, high = (bound * scale + offset for bound in link.field.bounds)
        for number, perturbation in enumerate(self._settings.perturb):
            if name not in perturbation.fields:
                continue
            key = self._settings.seed, self._setup.start, self._model, "perturb", number, name
            pattern = perturb.pattern(perturbation, key, self._ensemble.members, self._spec.grid, self._spec.wet)
            pattern = pattern * (perturbation.amplitude * scale)
            inner_axes = [1] * (values.ndim - 2)
            values = (values + pattern.view(len(pattern), *inner_axes, -1)).clamp(low, high)
        return values


def _lagged_starts(setup: Setup, settings: EnsembleSettings, members: int) -> list[int]:
    """Returns the times from which members take their states, from the run's start backwards."""
    starts = [setup.start]
    for perturbation in settings.perturb:
        if perturbation.every:
            count = min(perturbation.count or members, members)
            starts = [setup.calendar.add(setup.start, perturbation.every, -lag) for lag in range(count)]
    return starts
