"""The fingerprints of all the files that a run reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from esmdriver import registry
from esmdriver.coupler.reader import Reader
from esmdriver.history.stream import Stream
from esmdriver.namelist.schema import CaseSettings
from esmdriver.rundir import fingerprints
from esmdriver.runtime.forcing import Forcing
from esmdriver.sources.files import find


@dataclass(frozen=True)
class Inputs:
    """The user's files, each with its fingerprint."""

    every: dict[str, str]
    initial: dict[str, str]  # Those of the initial states, which only the first leg reads.
    fixed: dict[str, str]  # Masks, and the maps and climatologies of anomalies and edits. No part may change.


def inputs_of(settings: CaseSettings, forcing: Forcing, streams: Sequence[Stream]) -> Inputs:
    """Collects the fingerprints of a run's sources, masks and initial states."""
    of_output = [reader for stream in streams for reader in stream.readers]
    placed: list[Any] = [*settings.edits, *settings.diagnostics.values(), *settings.history.values()]
    mask_files = find([part.region.mask for part in placed if part.region and part.region.mask])
    masks = {file.location: file.fingerprint() for file in mask_files}
    climatologies = _files_of(reader for reader in of_output if reader.settings.type == "climatology")
    editors = forcing.model_editors.values()
    of_edits = {path: mark for editor in editors for path, mark in editor.inputs.items()}
    fixed_of_edits = {path: mark for editor in editors for path, mark in editor.fixed_inputs.items()}

    fixed = fingerprints.in_full(masks | climatologies | fixed_of_edits)
    initial = _files_of(forcing.initial_readers)
    every = _files_of([*forcing.sources.values(), *of_output]) | of_edits | initial | fixed
    return Inputs(every, initial, fixed)


def _files_of(readers: Iterable[Reader]) -> dict[str, str]:
    return {
        path: fingerprint
        for reader in readers
        for path, fingerprint in reader.inputs.items()
        if not path.startswith(registry.BUILTIN)
    }
