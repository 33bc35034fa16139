"""Matches imports to providers, decides whose turn it is, and proves that the forcing lasts."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

from esmdriver.clock import Schedule
from esmdriver.component import Import, Setup, Spec
from esmdriver.coupler.edits import Change
from esmdriver.coupler.exported_field import exported_fields
from esmdriver.coupler.links import CoverLink, Link, ModelLink, SourceLink
from esmdriver.coupler.reader import Reader
from esmdriver.errors import InputError
from esmdriver.fields import field_of
from esmdriver.parallel.ensemble import Ensemble


class Wiring:
    def __init__(
        self,
        specs: Mapping[str, Spec],
        sources: Mapping[str, Reader],
        changes: Sequence[Change],
        setup: Setup,
        ensemble: Ensemble,
    ) -> None:
        self.specs, self._sources, self._changes = specs, sources, changes
        self._setup, self._ensemble = setup, ensemble
        self.steps = {name: Schedule(setup.calendar, setup.start, spec.step) for name, spec in specs.items()}
        self.exported_fields = {name: exported_fields(spec) for name, spec in specs.items()}
        self.links = {name: self._links(name) for name in specs}
        self._hold_cycles()
        self.counts = self._counts(setup.stop)
        self._require_forcing()
        for name, count in self.counts.items():
            for link in self.source_links(name):
                link.require_cached(count)

    def _links(self, name: str) -> list[Link]:
        exported = {field for other, fields in self.exported_fields.items() if other != name for field in fields}
        needs = [
            need for need in self.specs[name].imports if not need.optional or (need.cover_of or need.name) in exported
        ]
        links = {need.name: self._link(name, need) for need in needs if not need.cover_of}
        return [
            *links.values(),
            *(CoverLink(need, links[need.cover_of], self._setup.device) for need in needs if need.cover_of),
        ]

    def _link(self, name: str, need: Import) -> Link:
        """A model's export beats a source's. Any other tie is an error."""
        spec, steps = self.specs[name], self.steps[name]
        providers = [other for other in self.specs if other != name and need.name in self.exported_fields[other]]
        source_fields = {}
        if not providers:
            field = field_of(need.name, need.units)
            source_fields = {
                key: source_field
                for key, source in self._sources.items()
                if (source_field := source.source_field(field, self._changes))
            }
        if len(rivals := providers or list(source_fields)) > 1:
            raise InputError(
                f"{name} imports {need.name}, and both {rivals[0]} and {rivals[1]} provide it. "
                + ("Keep one of them." if providers else "Say what each source provides with its key 'fields'.")
            )
        if providers:
            return ModelLink(
                need, spec, steps, rivals[0], self.specs[rivals[0]], self.exported_fields[rivals[0]][need.name]
            )
        if not source_fields:
            raise InputError(
                f"{name} imports {need.name}, and no component provides it (looked in: "
                f"{', '.join(self._sources) or 'none'}). If a file holds it under another name, give the source "
                f"'variables: {{{need.name}: NAME}}'; to take it from elsewhere, give the source a 'fallback'."
            )
        return SourceLink(need, spec, steps, rivals[0], source_fields[rivals[0]], self._ensemble)

    def model_links(self, name: str) -> list[ModelLink]:
        return [link for link in self.links[name] if isinstance(link, ModelLink)]

    def source_links(self, name: str) -> list[SourceLink]:
        return [link for link in self.links[name] if isinstance(link, SourceLink)]

    def require_received(self, change: Change) -> None:
        """Refuses an edit whose window lies between the times at which the models read its fields."""
        missed = []
        for name, count in self.counts.items():
            for link in self.source_links(name):
                if change in link.source_field.changes:
                    if link.inputs_under(change, count):
                        return
                    missed.append((name, link))
        if missed:
            name, link = missed[0]
            inputs = range(self.counts[name] * len(link.need.when))
            nearest = min(link.first_input(inputs, lambda _, end: end >= change.begin), inputs[-1])
            date = self._setup.calendar.text(link.input_interval(nearest)[1])
            raise InputError(
                f"{change.label} would change nothing: {name} reads {link.need.name} only at certain times, such as "
                f"{date}, and the edit's window holds none of them. Widen the window."
            )

    def _hold_cycles(self) -> None:
        """In a cycle the model with the shorter step goes first; with equal steps, the first in the namelist."""
        order = sorted(self.specs, key=lambda name: self.specs[name].step.nominal)
        for name in self.specs:
            for link in self.model_links(name):
                upstream = [link.provider]
                for model in upstream:
                    upstream += {other.provider for other in self.model_links(model)} - set(upstream)
                if name in upstream and order.index(name) < order.index(link.provider):
                    link.held = self.steps[link.provider]
                    link.notes.append(f"held from the start of {link.provider}'s step")

    def turns(self, done: Mapping[str, int], stop: int) -> Iterator[tuple[str, int]]:
        """Each model and step, in an order in which its inputs are ready, after the steps that are `done`."""
        done = dict(done)

        def clock(name: str) -> int:
            return self.steps[name].tick(done[name])

        while clock(name := min(done, key=clock)) < stop:
            waiting = [name]
            while behind := [
                link.provider for link in self.model_links(name) if clock(link.provider) < link.extent(done[name])[1]
            ]:
                if (name := behind[0]) in waiting:
                    raise InputError(f"{' and '.join(waiting)} each need what the other has yet to compute.")
                waiting.append(name)
            yield name, done[name]
            done[name] += 1

    def _counts(self, stop: int) -> dict[str, int]:
        """How many steps each model takes."""
        if not any(self.model_links(name) for name in self.specs):
            return {name: steps.count(stop) for name, steps in self.steps.items()}
        return {name: index + 1 for name, index in self.turns(dict.fromkeys(self.specs, 0), stop)}

    def _lack(self, stop: int) -> str | None:
        for name, count in self._counts(stop).items():
            for link in self.source_links(name):
                if problem := link.source_field.lack(link.extent(0)[0], link.extent(count - 1)[1]):
                    return (
                        f"{problem}, and {name} needs it until {self._setup.calendar.text(link.extent(count - 1)[1])}"
                    )
        return None

    def _require_forcing(self) -> None:
        if not (problem := self._lack(self._setup.stop)):
            return
        name = min(self.specs, key=lambda name: self.specs[name].step.nominal)
        steps = self.steps[name]
        reached = bisect_left(range(1, self.counts[name] + 1), True, key=lambda n: bool(self._lack(steps.tick(n))))
        cure = f"The last stop that can be reached is {self._setup.calendar.text(steps.tick(reached))}."
        cure = cure if reached else "Not even one step can be taken."
        raise InputError(f"{problem}. {cure} To go on with other data, give the source 'beyond: climatology'.")
