"""All that a run's models receive: the sources, the edits, the wiring between them, and the initial states."""

from collections.abc import Mapping
from dataclasses import replace

from esmdriver.clock import Schedule
from esmdriver.component import Model, Setup, Spec
from esmdriver.coupler.edits import Edit, require_effect
from esmdriver.coupler.effects import Effect, describe_effects, measure_effects
from esmdriver.coupler.initial import InitialState
from esmdriver.coupler.links import SourceLink, intervals
from esmdriver.coupler.model_editor import ModelEditor
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.records_read import RecordsRead
from esmdriver.coupler.state import StateFields
from esmdriver.coupler.state_editor import StateEditor, owner_of
from esmdriver.coupler.wiring import Wiring
from esmdriver.errors import InputError, suggest
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.values import SourceSettings
from esmdriver.parallel.ensemble import Ensemble


class Forcing:
    """The sources of a run, opened and wired to its models.

    A run that `has_restart` needs no initial state, whose files may be gone.
    """

    def __init__(
        self, settings: CaseSettings, models: Mapping[str, Model], setup: Setup, ensemble: Ensemble, has_restart: bool
    ) -> None:
        self._setup = setup
        self._has_restart = has_restart
        edits = [Edit(number, given, setup) for number, given in enumerate(settings.edits)]
        of_forcing = [edit for edit in edits if edit.settings.target == "forcing"]
        of_initial_state = [edit for edit in edits if edit.settings.target == "initial"]
        self._edits = [edit for edit in edits if not has_restart or edit not in of_initial_state]

        specs = {name: model.spec for name, model in models.items()}
        owners = {edit: owner_of(edit, specs) for edit in edits if edit.settings.target == "state"}
        self.state_editors: dict[str, StateEditor] = {}
        for name in dict.fromkeys(owners.values()):
            own = [edit for edit, owner in owners.items() if owner == name]
            self.state_editors[name] = StateEditor(StateFields(name, models[name]), own, setup, ensemble)
            specs[name] = self.state_editors[name].spec

        reading = replace(setup, first_need=_first_need(specs, setup))
        self.sources = {
            name: Reader(component, reading)
            for name, component in settings.components.items()
            if isinstance(component, SourceSettings)
        }
        self.wiring = Wiring(specs, self.sources, of_forcing, setup, ensemble)
        for name, editor in self.state_editors.items():
            editor.editor.require_data(editor.steps.tick(self.wiring.counts[name]))
        self.initial: dict[str, InitialState] = {}
        if not has_restart:
            for name, spec in specs.items():
                self.initial[name] = InitialState(name, spec, of_initial_state, setup, settings.ensemble, ensemble)
            self._require_perturbable(settings)
        self.effects: list[Effect] = []  # What each edit does. `probe` measures it.

    @property
    def source_links(self) -> dict[str, tuple[SourceLink, str]]:
        """Each import from a source, under a key such as `ocean.ws10`, with the name of its model."""
        return {
            f"{model}.{link.need.name}": (link, model)
            for model in self.wiring.specs
            for link in self.wiring.source_links(model)
        }

    @property
    def model_editors(self) -> dict[str, ModelEditor]:
        """The edits of each model's state, and of each import from another model."""
        editors = {f"state/{name}": own.editor for name, own in self.state_editors.items()}
        return editors | {f"{model}/{link.need.name}": editor for model, link, editor in self.wiring.edited_model_links}

    @property
    def records_read(self) -> dict[str, RecordsRead]:
        """What the `model_editors` have read of each of their sources."""
        return {
            f"{key}/{source}": records
            for key, editor in self.model_editors.items()
            for source, records in editor.records_read.items()
        }

    @property
    def initial_readers(self) -> list[Reader]:
        """The sources of the initial states."""
        return [reader for state in self.initial.values() for reader in state.readers]

    @property
    def member_counts(self) -> list[int]:
        """The number of members in the source of each import and initial field."""
        links = [link for link, _ in self.source_links.values()]
        links += [link for state in self.initial.values() for link in state.links]
        return [link.source_field.series.members for link in links]

    @property
    def fallbacks(self) -> dict[str, str]:
        """Each import that comes from a fallback, with the name of that source."""
        links = self.source_links.items()
        return {key: link.source_field.origin for key, (link, _) in links if "fallback" in link.notes}

    def describe_edits(self) -> list[str]:
        """Returns sentences on what the edits do. The forcing must have been probed."""
        stop = self._setup.stop
        lines = describe_effects(self.effects)
        for model, link, editor in self.wiring.edited_model_links:
            for edit in editor.edits:
                subject = f"{model}.{link.need.name}, as it comes from {link.provider}"
                dates = editor.describe_dates(edit, stop)
                lines.append(f"{edit.label} changes {subject}, {editor.describe_area(edit)}, {dates}.")
        return lines + [own.describe(edit, stop) for own in self.state_editors.values() for edit in own.edits]

    def require_effective_edits(self, before_the_stop: bool) -> None:
        """Refuses an edit that would do less than it says. With `before_the_stop`, each must begin within the run."""
        stop = self._setup.stop if before_the_stop else None
        require_effect(self._edits, self._setup.start, stop, self._has_restart)
        for edit in self._edits:
            edit.require_sea(self.wiring.specs.values())
            within_the_run = self._setup.start <= edit.begin and edit.until <= self._setup.stop
            if not self._has_restart and (before_the_stop or within_the_run):
                self.wiring.require_received(edit)

    def require_used(self) -> None:
        """Refuses a source from which nothing is taken."""
        for name, reader in self.sources.items():
            reader.require_used(f"components.{name}")
        for state in self.initial.values():
            state.require_used()
        for editor in self.model_editors.values():
            editor.require_used()

    def probe(self) -> None:
        """Reads the initial states and the first and last record of forcing, to find bad data before any is written."""
        for state in self.initial.values():
            for link in state.links:
                link.gather(0)
        for link, model in self.source_links.values():
            last_step = self.wiring.counts[model] - 1
            link.regridded.probe(*max(intervals(link.need, link.steps, last_step)))
        self.effects = measure_effects(self.wiring, self.initial)

    def _require_perturbable(self, settings: CaseSettings) -> None:
        fields = {link.need.name for state in self.initial.values() for link in state.links}
        for number, perturbation in enumerate(settings.ensemble.perturb):
            for name in perturbation.fields:
                if name not in fields:
                    raise InputError(f"ensemble.perturb.{number}: no model starts from {name}. {suggest(name, fields)}")


def _first_need(specs: Mapping[str, Spec], setup: Setup) -> int | None:
    """Returns the first time at which any model reads an import."""
    times = []
    for spec in specs.values():
        steps = Schedule(setup.calendar, setup.start, spec.step)
        for need in spec.imports:
            times += [begin for begin, _ in intervals(need, steps, 0)]
    return min(times, default=None)
