"""Initial states, read from sources and never from after the start."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.component import Import, Setup, Spec
from esmdriver.coupler import perturb
from esmdriver.coupler.edits import Change
from esmdriver.coupler.links import SourceLink, intervals
from esmdriver.coupler.reader import Reader
from esmdriver.errors import InputError
from esmdriver.fields import conversion, field_of
from esmdriver.namelist.schema import EnsembleSettings
from esmdriver.parallel.ensemble import Ensemble


class InitialState:
    def __init__(
        self,
        name: str,
        spec: Spec,
        changes: Sequence[Change],
        setup: Setup,
        settings: EnsembleSettings,
        ensemble: Ensemble,
    ) -> None:
        self._name, self._spec, self._changes, self._setup = name, spec, changes, setup
        self._settings, self._ensemble = settings, ensemble
        calendar, self._starts = setup.calendar, [setup.start]
        for lagged in (entry for entry in settings.perturb if entry.every):
            count = min(lagged.count or ensemble.size, ensemble.size)
            self._starts = [calendar.add(setup.start, lagged.every, -k) for k in range(count) if lagged.every]
        reach = replace(setup, start=self._starts[-1], first_need=setup.start)
        self.readers = [Reader(source, reach) for source in spec.initial_sources]
        self.links = [self._link(need) for need in spec.initial]

    def _link(self, need: Import) -> SourceLink:
        calendar, start = self._setup.calendar, self._setup.start
        field = field_of(need.name, need.units)
        source_field = next(
            (source_field for reader in self.readers if (source_field := reader.source_field(field, self._changes))),
            None,
        )
        if source_field is None:
            cure = "none of the sources under 'initial' has it" if self.readers else "it has no key 'initial'"
            raise InputError(f"components.{self._name} needs {need.name} to start from, and {cure}.")
        schedules = [Schedule(calendar, time, self._spec.step) for time in self._starts]
        for interval in (interval for steps in schedules for interval in intervals(need, steps, 0)):
            if problem := source_field.lack(*interval):
                raise InputError(
                    source_field.series.question or f"The initial state of {self._name} is incomplete: {problem}."
                )
            ends = source_field.series.bounds[:, 1]
            if source_field.series.dated and ends[source_field.records(*interval)[-1]] > start:
                before = ends[ends <= start]
                raise InputError(
                    source_field.series.question
                    or f"The initial {need.name} of {self._name} would use data in {source_field.origin} from "
                    f"after the start, {calendar.text(start)}. Start where a record ends, such as "
                    f"{calendar.text(before[-1] if len(before) else ends[0])}."
                )
        link = SourceLink(need, self._spec, schedules[0], "initial", source_field, self._ensemble)
        link.smooth = not source_field.series.dated
        return link

    def require_used(self) -> None:
        """Refuses a source that gives nothing, and records whose times are in doubt."""
        for reader in self.readers:
            reader.require_used(f"The initial state of {self._name}")
        for link in self.links:
            if link.source_field.series.question:
                raise InputError(link.source_field.series.question)

    def read(self) -> dict[str, Tensor]:
        """Each field for each member of this process."""
        return {link.need.name: self._perturbed(link, self._lagged(link)).to(self._setup.device) for link in self.links}

    def _lagged(self, link: SourceLink) -> Tensor:
        members = self._ensemble.members
        lags = [member % len(self._starts) for member in members]
        states = {}
        for lag in sorted(set(lags), reverse=True):
            state = link.gather(0, Schedule(self._setup.calendar, self._starts[lag], self._spec.step))
            states[lag] = state.expand(len(members), *state.shape[1:])
        return states[lags[0]] if len(states) == 1 else torch.stack([states[lag][k] for k, lag in enumerate(lags)])

    def _perturbed(self, link: SourceLink, values: Tensor) -> Tensor:
        """One pattern serves all of a field's frames and levels, which keeps its tendency and its stratification."""
        name, spec = link.need.name, self._spec
        scale, offset = conversion(link.field.units, link.need.units, name)
        for number, entry in enumerate(self._settings.perturb):
            if name in entry.fields:
                key = self._settings.seed, self._setup.start, self._name, "perturb", number, name
                pattern = perturb.pattern(entry, key, self._ensemble.members, spec.grid, spec.wet) * (
                    entry.amplitude * scale
                )
                values = values + pattern.view(len(pattern), *[1] * (values.ndim - 2), -1)
                values = values.clamp(*(bound * scale + offset for bound in link.field.bounds))
        return values
