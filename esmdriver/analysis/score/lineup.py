"""Sorts runs and campaigns into the models of a score, and lines their starts up."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from esmdriver.analysis import twins
from esmdriver.analysis.score.measures import BASELINES
from esmdriver.analysis.stored import StoredStream, streams_with_records
from esmdriver.clock import Duration
from esmdriver.errors import InputError
from esmdriver.rundir.results import Results

_MAY_DIFFER = ("run.start", "ensemble.seed", "ensemble.members", *twins.HARMLESS)  # Within one experiment.
_KEYS_OF_MEANING = ("every", "time", "region", "average")  # Of a stream.

log = logging.getLogger("esmdriver")


class Start:
    """One start date, with each model's stream from it. `bounds` has the records that all of them hold."""

    def __init__(self, streams: Sequence[StoredStream]) -> None:
        self.streams = streams
        self.time = streams[0].start
        count = min(len(stream.bounds) for stream in streams)
        bounds = np.stack([stream.bounds[:count] for stream in streams])
        self.bounds = bounds[0, (bounds == bounds[0]).all((0, 2))]  # One run's stop may cut its last record short.

    @property
    def end(self) -> int:
        """The time at which the last record ends."""
        return int(self.bounds[-1, 1])

    @cached_property
    def before(self) -> tuple[int, int]:
        """The record that would end at the start."""
        stream = self.streams[0]
        if stream.settings["time"] == "instant":
            return self.time, self.time
        return stream.run.calendar.add(self.time, Duration.parse(stream.settings["every"]), -1), self.time

    @property
    def month(self) -> int:
        """The number of the month that holds the start."""
        return self.streams[0].run.calendar.month(self.time)

    @property
    def directories(self) -> tuple[str, ...]:
        """Each model's run."""
        return tuple(str(stream.run.directory) for stream in self.streams)


@dataclass(frozen=True)
class Lineup:
    """The models that are scored side by side, and the starts that all of them have, in the order of time."""

    names: list[str]
    starts: list[Start]


@dataclass
class _Model:
    """Runs and campaigns of one experiment, whose starts are pooled."""

    parts: list[Results]
    streams: dict[int, StoredStream]  # By their starts.


def line_up(opened: Sequence[Results], stream: str, kind: type[StoredStream]) -> Lineup:
    """Returns the models among some runs and campaigns. Disjoint starts of one experiment make one model."""
    models: list[_Model] = []
    for results in opened:
        if not results.finished:
            log.warning("%s has not finished. Only its complete records are scored.", results.directory)
        results.settings(stream)  # It refuses a name that the run does not have.
        if streams := {own.start: own for own in streams_with_records(results, stream, kind)}:
            _add(models, results, streams)
        elif len(opened) > 1:
            log.warning("%s has no complete record of the stream '%s' yet, and is left out.", results.directory, stream)
    if not models:
        raise InputError(f"The stream '{stream}' has no complete record yet.")
    for model in models:
        _require_comparable(model, models[0])
    names = _names(models)
    return Lineup(names, _shared_starts(models, names))


def _add(models: list[_Model], results: Results, streams: dict[int, StoredStream]) -> None:
    """Pools a run or a campaign with the model that it continues, or else makes it a model of its own."""
    candidates = []
    for model in models:
        changes = list(twins.changes(model.parts[0], results))
        if not all(line.startswith(_MAY_DIFFER) for line in changes):
            continue
        has_same_members = not any(line.startswith("ensemble") for line in changes)
        if model.streams.keys().isdisjoint(streams):
            candidates.append((not has_same_members, model, changes))
        elif has_same_members and not any(line.startswith(twins.HARMLESS) for line in changes):
            start = min(model.streams.keys() & streams.keys())
            raise InputError(
                f"{model.streams[start].run.directory} and {streams[start].run.directory} are the same start of the "
                "same experiment, which would count twice. Leave one out."
            )
    if not candidates:
        models.append(_Model([results], streams))
        return
    _, model, changes = min(candidates, key=lambda candidate: candidate[0])
    for line in changes:
        if line.startswith("perhaps"):
            log.warning("%s and %s differ in %s.", model.parts[0].directory, results.directory, line)
    model.parts.append(results)
    model.streams |= streams


def _require_comparable(model: _Model, first_model: _Model) -> None:
    """Refuses starts that cannot be pooled, and records that mean something else than the first model's."""
    own = next(iter(model.streams.values()))
    anywhere = {"path": None}
    for other in model.streams.values():
        both = f"{own.run.directory} and {other.run.directory}"
        if other.settings | anywhere != own.settings | anywhere:
            raise InputError(f"The stream '{own.name}' differs between {both}.")
        if other.members != own.members:
            raise InputError(f"{both} differ in their number of members, so their starts cannot be pooled.")

    first = next(iter(first_model.streams.values()))
    both = f"{first.run.directory} and {own.run.directory}"
    if own.run.calendar != first.run.calendar:
        raise InputError(f"{both} differ in their calendar.")
    for key in _KEYS_OF_MEANING:
        if own.settings.get(key) != first.settings.get(key):
            raise InputError(f"The stream '{own.name}' differs in '{key}' between {both}.")
    if own is not first and own.grid != first.grid:
        raise InputError(
            f"{both} have the stream '{own.name}' on different grids, so their errors are not comparable. "
            "Give both a stream with the same 'grid', or score each by itself."
        )


def _shared_starts(models: Sequence[_Model], names: Sequence[str]) -> list[Start]:
    times = sorted(set.intersection(*(set(model.streams) for model in models)))
    starts = [Start([model.streams[time] for model in models]) for time in times]
    starts = [start for start in starts if len(start.bounds)]
    if not starts:
        first, second = (model.parts[0] for model in models[:2])
        difference = next((line for line in twins.changes(first, second) if not line.startswith("run.start")), "")
        raise InputError(
            f"{' and '.join(names)} are different experiments, so they are not pooled, and they have no start and "
            f"record in common to be compared on. The first two differ in {difference}. Score each by itself."
        )
    for name, model in zip(names, models):
        if unshared := len(model.streams) - len(starts):
            log.warning("%d starts of %s are not scored, because another model lacks them.", unshared, name)
    return starts


def _names(models: Sequence[_Model]) -> list[str]:
    """Returns each model's name: its directory's, with as many of the folders above as tell the models apart."""
    folders = [list(dict.fromkeys(_experiment_folder(part) for part in model.parts)) for model in models]
    for paths in ([own[0] for own in folders], [model.parts[0].directory for model in models]):
        for depth in range(1, max(len(path.parts) for path in paths) + 1):
            names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
            is_clear = len(names) == 1 or set(names).isdisjoint(BASELINES)
            if len(set(names)) == len(names) and is_clear:
                return [name + _others_in_words(own) for name, own in zip(names, folders)]
    raise InputError(f"{models[0].parts[0].directory} is named twice, and would count twice.")


def _experiment_folder(results: Results) -> Path:
    """Returns the directory of a start's campaign, or of a run or a campaign by itself."""
    directory = results.directory
    return directory.parent.parent if directory.parent.name == "starts" else directory


def _others_in_words(folders: Sequence[Path]) -> str:
    return f" and {len(folders) - 1} more" if len(folders) > 1 else ""
