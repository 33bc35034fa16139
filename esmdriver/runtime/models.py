"""A run's models, each built in the precision that the run keeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from esmdriver.component import Model, Setup, Spec
from esmdriver.errors import InputError
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.values import ComponentSettings

Builder = Callable[[ComponentSettings, Setup], Model]


@dataclass(frozen=True)
class Numerics:
    """The choices for a model that its results depend on. A run keeps those that it started with."""

    precision: str
    batch: int  # The members in a micro-batch.


@dataclass(frozen=True)
class Models:
    """The models of a run, by their names in the namelist and in its order."""

    instances: dict[str, Model]
    numerics: dict[str, Numerics]
    precisions: dict[str, str]  # Those in use. Another device may lack the ones in `numerics`.

    @property
    def specs(self) -> dict[str, Spec]:
        """What each model declares."""
        return {name: model.spec for name, model in self.instances.items()}

    @property
    def descriptions(self) -> dict[str, str]:
        """What each model is, and what it is good for."""
        return {name: spec.about for name, spec in self.specs.items()}

    @property
    def weights(self) -> dict[str, str]:
        """The files that the models are made from, each with its checksum."""
        return {path: checksum for spec in self.specs.values() for path, checksum in spec.inputs.items()}

    @property
    def largest_batch(self) -> int:
        """The most members that any model takes in a micro-batch."""
        return max(numerics.batch for numerics in self.numerics.values())


def build_models(settings: CaseSettings, setup: Setup, provenance: Mapping[str, Any], build: Builder) -> Models:
    """Builds the namelist's models. They keep the numerics of the run with this `provenance`, if there is one."""
    if not settings.models:
        raise InputError("components: there is no model to run. Add one, such as 'ocean: {type: slab}'.")
    numerics = {name: Numerics(**stored) for name, stored in provenance.get("numerics", {}).items()}
    instances = {}
    precisions = {}
    for name in settings.models:
        own_setup = replace(setup, precision=numerics[name].precision) if name in numerics else setup
        model = build(settings.components[name], own_setup)
        instances[name] = model
        precisions[name] = model.spec.precision or own_setup.plain_precision
        numerics.setdefault(name, Numerics(precisions[name], model.spec.batch))
    return Models(instances, numerics, precisions)
