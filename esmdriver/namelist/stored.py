"""The namelist that a directory keeps in its `provenance.json`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from esmdriver.errors import InputError, require_format

PROVENANCE_FORMAT = 1


def read_provenance(directory: Path) -> dict[str, Any]:
    """Returns a directory's provenance as it was written. It is empty where no work has started."""
    path = directory / "provenance.json"
    try:
        provenance = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        provenance = None
    if not isinstance(provenance, dict) or not {"format", "legs"} <= provenance.keys():
        raise InputError(f"{path} is damaged, or is not ours. Put back the run's own, or use a new directory.")
    require_format(provenance.get("format"), PROVENANCE_FORMAT, path)
    return provenance


def run_namelist_in(provenance: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Returns the namelist of the run or campaign with this provenance, and refuses any other work."""
    namelist = provenance.get("namelist", {})
    if "run" not in namelist:
        cause = "it holds a training" if namelist else "it has no provenance.json"
        raise InputError(f"{directory} is not the directory of a run: {cause}.")
    return namelist


def stored_namelist(directory: str | Path) -> dict[str, Any]:
    """Returns the namelist of the run or campaign in a directory, with its paths as they were when it last ran."""
    return run_namelist_in(read_provenance(Path(directory)), Path(directory))
