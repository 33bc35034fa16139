"""Matches imports to providers, decides whose turn it is, and proves that the forcing lasts."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from esmdriver.clock import Schedule
from esmdriver.component import Import, Setup, Spec
from esmdriver.coupler.editor import plan
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.exported_field import exported_fields
from esmdriver.coupler.links import CoverLink, Link, ModelLink, SourceLink, intervals
from esmdriver.coupler.model_editor import EditedField, ModelEditor
from esmdriver.coupler.quantities import quantity_of
from esmdriver.coupler.reader import Reader
from esmdriver.errors import InputError
from esmdriver.fields import Field, derivations, field_of
from esmdriver.parallel.ensemble import Ensemble


class Wiring:
    """The links of all of a run's models, with each model's schedule and number of steps. All are by model name."""

    def __init__(
        self,
        specs: Mapping[str, Spec],
        sources: Mapping[str, Reader],
        edits: Sequence[Edit],
        setup: Setup,
        ensemble: Ensemble,
    ) -> None:
        self.specs = specs
        self._sources = sources
        self._edits = edits
        self._setup = setup
        self._ensemble = ensemble
        self.steps = {model: Schedule(setup.calendar, setup.start, spec.step) for model, spec in specs.items()}
        self.exported_fields = {model: exported_fields(spec) for model, spec in specs.items()}
        self.links = {model: self._links(model) for model in specs}
        self._break_cycles()
        self.counts = self._step_counts(setup.stop)
        self._require_forcing()
        self.edited_model_links = list(self._edit_model_links())  # Each with its model and its editor.
        for model, count in self.counts.items():
            for link in self.source_links(model):
                link.require_cached(count)

    def model_links(self, model: str) -> list[ModelLink]:
        """Returns a model's imports from other models."""
        return [link for link in self.links[model] if isinstance(link, ModelLink)]

    def source_links(self, model: str) -> list[SourceLink]:
        """Returns a model's imports from sources."""
        return [link for link in self.links[model] if isinstance(link, SourceLink)]

    @property
    def keepers_of_frames(self) -> dict[str, ModelLink]:
        """Every link that keeps a model's frames for another, under its key in a restart."""
        keepers = {}
        for model in self.specs:
            for link in self.model_links(model):
                key = f"coupler/{model}/{link.need.name}"
                keepers[key] = link
                keepers |= {f"{key}/for edits/{part.need.name}": part for part in link.parts}
        return keepers

    def turns(self, done: Mapping[str, int], stop: int) -> Iterator[tuple[str, int]]:
        """Yields each model and step, in an order in which its inputs are ready, after the steps that are `done`."""
        done = dict(done)
        while True:
            earliest = min(done, key=lambda model: self.steps[model].tick(done[model]))
            if self.steps[earliest].tick(done[earliest]) >= stop:
                return
            ready = self._first_ready(earliest, done)
            yield ready, done[ready]
            done[ready] += 1

    def require_received(self, edit: Edit) -> None:
        """Refuses an edit whose window lies between the times at which the models read its fields."""
        edited = [
            (model, link)
            for model in self.specs
            for link in self.source_links(model)
            if edit in link.source_field.edits
        ]
        if not edited or any(link.inputs_under(edit, self.counts[model]) for model, link in edited):
            return
        model, link = edited[0]
        inputs = range(self.counts[model] * len(link.need.when))
        nearest = min(link.first_input(inputs, lambda _, end: end >= edit.begin), inputs[-1])
        date = self._setup.calendar.text(link.input_interval(nearest)[1])
        raise InputError(
            f"{edit.label} would change nothing: {model} reads {link.need.name} only at certain times, such as "
            f"{date}, and the edit's window holds none of them. Widen the window."
        )

    def _exporters(self, name: str, importer: str) -> list[str]:
        """Returns the other models that export a field."""
        return [model for model in self.specs if model != importer and name in self.exported_fields[model]]

    def _links(self, model: str) -> list[Link]:
        needs = []
        for need in self.specs[model].imports:
            if not need.optional or self._exporters(need.cover_of or need.name, model):
                needs.append(need)
        fields = {need.name: self._link(model, need) for need in needs if not need.cover_of}
        covers = [CoverLink(need, fields[need.cover_of], self._setup.device) for need in needs if need.cover_of]
        return [*fields.values(), *covers]

    def _link(self, model: str, need: Import) -> Link:
        """Links an import to its provider. A model's export beats a source's, and any other tie is an error."""
        exporters = self._exporters(need.name, model)
        if not exporters:
            return self._source_link(model, need)
        _require_one_provider(model, need, exporters, "Keep one of them.")
        return self._model_link(model, need, exporters[0])

    def _model_link(self, model: str, need: Import, provider: str) -> ModelLink:
        return ModelLink(
            need=need,
            spec=self.specs[model],
            steps=self.steps[model],
            provider=provider,
            provider_spec=self.specs[provider],
            exported=self.exported_fields[provider][need.name],
        )

    def _edit_model_links(self) -> Iterator[tuple[str, ModelLink, ModelEditor]]:
        """Gives each import from another model the edits that reach it, and yields those that get any."""
        for model, spec in self.specs.items():
            for link in self.model_links(model):
                stages = plan(link.need.name, link.need.depth, self._edits_between(link))
                if not stages:
                    continue
                parts = sorted({part for stage in stages for part in stage.parts} - {link.need.name})
                link.parts = [self._part_of_wind(model, link, name, stages[0].edit) for name in parts]
                needed = spec.wet if link.need.wet is None else link.need.wet
                fields = {
                    own.need.name: EditedField(own.field, own.need.depth, np.ones_like(needed), needed)
                    for own in (link, *link.parts)
                }
                link.editor = ModelEditor(stages, fields, spec.grid, self._setup, self._ensemble)
                last_step = intervals(link.need, link.steps, self.counts[model] - 1)
                link.editor.require_data(max(end for _, end in last_step))
                link.notes += [edit.label for edit in link.editor.edits]
                yield model, link, link.editor

    def _edits_between(self, link: ModelLink) -> list[Edit]:
        """Leaves out the edits that the provider's own forcing has already had, so that none is applied twice."""
        quantity = quantity_of(link.need.name)
        upstream = [own for own in self.source_links(link.provider) if own.need.name in quantity]
        return [edit for edit in self._edits if not any(edit in own.source_field.edits for own in upstream)]

    def _part_of_wind(self, model: str, link: ModelLink, name: str, edit: Edit) -> ModelLink:
        if name not in self.exported_fields[link.provider]:
            raise InputError(
                f"{edit.label}: its effect on {link.need.name} depends on {name}, which {link.provider} does not "
                "export. Use 'scale' or 'replace' on the whole wind, or 'add' on ws10."
            )
        return self._model_link(model, replace(link.need, name=name), link.provider)

    def _source_link(self, model: str, need: Import) -> SourceLink:
        field = field_of(need.name, need.units)
        offers = {}
        for name, reader in self._sources.items():
            if found := reader.source_field(field, self._edits):
                offers[name] = found
        if not self._sources:
            raise InputError(
                f"{model} imports {need.name}, and no component provides it. Add a source to 'components', such as "
                f"your files, or 'more: {{type: climatology, fields: [{need.name}]}}'."
            )
        if not offers:
            raise InputError(
                f"{model} imports {need.name}, and no component provides it (looked in: "
                f"{', '.join(self._sources)}). If a file holds it under another name, give the source "
                f"'variables: {{{need.name}: NAME}}'; to take it from elsewhere, give the source a 'fallback'."
                + _describe_ingredients(field)
            )
        _require_one_provider(model, need, list(offers), "Say what each source provides with its key 'fields'.")
        provider, source_field = offers.popitem()
        return SourceLink(need, self.specs[model], self.steps[model], provider, source_field, self._ensemble)

    def _break_cycles(self) -> None:
        """Lets one model of each cycle go first: one that asks to, that with the shorter step, or the first listed."""
        order = sorted(self.specs, key=lambda model: (not self.specs[model].goes_first, self.specs[model].step.nominal))
        for model in self.specs:
            for link in self.model_links(model):
                if model in self._upstream(link.provider) and order.index(model) < order.index(link.provider):
                    link.held = self.steps[link.provider]
                    link.notes.append(f"held from the start of {link.provider}'s step")

    def _upstream(self, model: str) -> set[str]:
        """Returns a model and all those that it depends on, directly or not."""
        found = {model}
        unvisited = [model]
        while unvisited:
            providers = {link.provider for link in self.model_links(unvisited.pop())} - found
            found |= providers
            unvisited += providers
        return found

    def _first_ready(self, model: str, done: Mapping[str, int]) -> str:
        """Returns a model if its next step has its inputs, and otherwise the one that must step before it can."""
        waiting = [model]
        while provider := self._awaited(waiting[-1], done):
            if provider in waiting:
                raise InputError(f"{' and '.join(waiting)} each need what the other has yet to compute.")
            waiting.append(provider)
        return waiting[-1]

    def _awaited(self, model: str, done: Mapping[str, int]) -> str | None:
        """Returns the first provider that has yet to reach the time up to which a model's next step needs it."""
        for link in self.model_links(model):
            _, needed_until = link.extent(done[model])
            if self.steps[link.provider].tick(done[link.provider]) < needed_until:
                return link.provider
        return None

    def _step_counts(self, stop: int) -> dict[str, int]:
        """Returns how many steps each model takes until all have reached `stop`."""
        if not any(self.model_links(model) for model in self.specs):
            return {model: steps.count(stop) for model, steps in self.steps.items()}
        return {model: index + 1 for model, index in self.turns(dict.fromkeys(self.specs, 0), stop)}

    def _lack(self, stop: int) -> str | None:
        """Returns a sentence that says what forcing a run to `stop` would lack, or None if it has all."""
        for model, count in self._step_counts(stop).items():
            for link in self.source_links(model):
                first, _ = link.extent(0)
                _, last = link.extent(count - 1)
                if problem := link.source_field.lack(first, last):
                    return f"{problem}, and {model} needs it until {self._setup.calendar.text(last)}"
        return None

    def _require_forcing(self) -> None:
        """Refuses a run whose forcing ends too soon, and says how far it could get."""
        problem = self._lack(self._setup.stop)
        if not problem:
            return
        fastest = min(self.specs, key=lambda model: self.specs[model].step.nominal)
        steps = self.steps[fastest]
        counts = range(1, self.counts[fastest] + 1)
        possible = bisect_left(counts, True, key=lambda count: bool(self._lack(steps.tick(count))))
        if possible:
            reach = f"The last stop that can be reached is {self._setup.calendar.text(steps.tick(possible))}."
        else:
            reach = "Not even one step can be taken."
        raise InputError(f"{problem}. {reach} To go on with other data, give the source 'beyond: climatology'.")


def _describe_ingredients(field: Field) -> str:
    """Returns what a source could derive a further field from, as a sentence to add to a message."""
    ways = derivations(field) if field.tentative else []
    return f" A source can also derive it, if it has all of {', '.join(ways[0].inputs)}." if ways else ""


def _require_one_provider(model: str, need: Import, providers: Sequence[str], cure: str) -> None:
    if len(providers) > 1:
        raise InputError(f"{model} imports {need.name}, and both {providers[0]} and {providers[1]} provide it. {cure}")
