"""An Earth-system-model driver for ocean and sea-ice emulators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esmdriver.errors import InputError, RunError, Stopped

if TYPE_CHECKING:
    from esmdriver.analysis.comparison import compare
    from esmdriver.analysis.exporting import export
    from esmdriver.analysis.reporting import report
    from esmdriver.analysis.scoring import score
    from esmdriver.preparation.builder import prepare
    from esmdriver.results import Campaign, Run, open_run
    from esmdriver.running import run
    from esmdriver.standing import status
    from esmdriver.summary import check
    from esmdriver.training.loop import train

__all__ = [
    "Campaign",
    "InputError",
    "Run",
    "RunError",
    "Stopped",
    "check",
    "compare",
    "export",
    "open_run",
    "prepare",
    "report",
    "run",
    "score",
    "status",
    "train",
]

# Imported on first use, so that `esmdriver --help` does not wait for torch.
_HOMES = {
    "Run": "results",
    "open_run": "results",
    "run": "running",
    "Campaign": "results",
    "score": "analysis.scoring",
    "compare": "analysis.comparison",
    "export": "analysis.exporting",
    "report": "analysis.reporting",
    "check": "summary",
    "prepare": "preparation.builder",
    "status": "standing",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'esmdriver' has no attribute {name!r}")
    return getattr(import_module(f"esmdriver.{_HOMES[name]}"), name)
