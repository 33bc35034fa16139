"""Decides whether a namelist may take up a store that has been begun: to finish it, extend it or share it."""

from pathlib import Path
from typing import Any

from esmdriver.clock import Duration
from esmdriver.errors import InputError
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.training import TrainingSettings
from esmdriver.preparation.for_model import finest_spacing
from esmdriver.rundir.experiment import require_same

# The keys that may differ when a store is taken up again.
FREE_KEYS = ("compute", "train", "history", "restart", "run.directory", "run.description", "ensemble", "prepare.output")

AnySettings = CaseSettings | TrainingSettings


def settings_to_begin(settings: AnySettings) -> AnySettings:
    """Returns the settings by which a new store is to be filled. Some models train on every phase of their frame."""
    if isinstance(settings, CaseSettings) or not settings.prepare or settings.prepare.every:
        return settings
    if not settings.prepare.states or not getattr(settings.model, "TRAINS_ON_EVERY_PHASE", False):
        return settings
    return with_spacing(settings, finest_spacing(settings.prepare, settings.model))


def with_spacing(settings: TrainingSettings, every: Duration | None) -> TrainingSettings:
    """Returns the same settings with a time between the records."""
    assert settings.prepare
    return settings.model_copy(update={"prepare": settings.prepare.model_copy(update={"every": every})})


def settings_to_continue(path: Path, earlier: AnySettings, settings: AnySettings) -> AnySettings:
    """Returns the settings by which a store is to be filled, given those that it was begun with.

    They may have a later `stop`. A store that serves today's model goes on being filled for its own.
    """
    free = list(FREE_KEYS)
    if isinstance(earlier, CaseSettings) and isinstance(settings, CaseSettings):
        if settings.run.times[1] > earlier.run.times[1]:
            free.append("run.stop")
    elif isinstance(earlier, TrainingSettings) and isinstance(settings, TrainingSettings):
        assert earlier.prepare and settings.prepare
        if earlier.model and settings.model and not settings.prepare.climatology:
            _require_to_serve(path, earlier.model, settings.model, has_states=bool(earlier.prepare.states))
            every = settings.prepare.every or earlier.prepare.every
            settings = with_spacing(settings, every).model_copy(update={"model": earlier.model})
            assert settings.prepare
            if settings.prepare.times[1] > earlier.prepare.times[1]:
                free.append("prepare.stop")
    require_same(path, earlier.resolved(), settings.resolved(), free)
    return settings


def _require_to_serve(path: Path, own: Any, other: Any, has_states: bool) -> None:
    """Refuses a recipe that needs data which the store's `own` does not."""
    held = own.resolved()
    wanted = other.resolved()
    lacking = [key for key in ("grid", "frame") if held.get(key) != wanted.get(key)]
    if other.forcing and other.forcing_time != own.forcing_time:
        lacking.append("forcing_time")
    for key in ("forcing", "fields") if has_states else ("forcing",):
        if not set(getattr(other, key)) <= set(getattr(own, key)):
            lacking.append(key)
    if has_states and own.depth and not (other.depth and set(other.depth) <= set(own.depth)):
        lacking.append("depth")
    if lacking:
        key = lacking[0]
        raise InputError(
            f"{path} was prepared for model.{key}: {held.get(key)}, and cannot serve a model with "
            f"{wanted.get(key)}. Change that key, or use a new output."
        )
