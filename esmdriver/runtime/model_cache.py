"""Lets the runs of a campaign or a sweep share the models that a process has loaded."""

import json
import threading
from dataclasses import fields
from typing import Any

from esmdriver import registry
from esmdriver.component import Model, Setup
from esmdriver.namelist.values import ComponentSettings

MOST_MODELS = 4  # A sweep may have many more.


class _WatchedSetup(Setup):
    """Notices whether a model looks at its run's dates, for then it cannot serve another start."""

    dates_were_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("start", "stop"):
            object.__setattr__(self, "dates_were_read", True)
        return super().__getattribute__(name)


class ModelCache:
    """The models that this process has loaded for one leg of a campaign. Hold `lock` while a start uses them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._leg = ""
        self._models: dict[str, tuple[Model, _WatchedSetup]] = {}

    def serve(self, leg: str) -> None:
        """Forgets the models of any other leg, whose weights may have been replaced since."""
        if leg != self._leg:
            self._leg = leg
            self._models = {}

    def model(self, settings: ComponentSettings, setup: Setup) -> Model:
        """Returns the model with these settings, and builds it only if no earlier start's will do."""
        key = json.dumps([settings.resolved(), str(setup.device), setup.precision])
        if key in self._models:
            model, watched = self._models[key]
            if not watched.dates_were_read:
                return model
        watched = _WatchedSetup(*(getattr(setup, field.name) for field in fields(setup)))
        model = registry.build(settings, watched)
        self._models[key] = model, watched
        if len(self._models) > MOST_MODELS:
            del self._models[next(iter(self._models))]
        return model
