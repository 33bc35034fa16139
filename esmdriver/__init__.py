"""An Earth-system-model driver for ocean and sea-ice emulators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esmdriver.errors import InputError, RunError, Stopped

if TYPE_CHECKING:
    from esmdriver.analysis.compare.comparison import compare
    from esmdriver.analysis.export import export
    from esmdriver.analysis.report.reporting import report
    from esmdriver.analysis.score.scoring import score
    from esmdriver.analysis.sensitivity import sensitivity
    from esmdriver.commands.check import check
    from esmdriver.commands.fetch import fetch
    from esmdriver.commands.run import run
    from esmdriver.commands.simulate import Simulation, simulate
    from esmdriver.commands.status.facts import status
    from esmdriver.plugins import register
    from esmdriver.preparation.builder import prepare
    from esmdriver.rundir.results import Campaign, Run, Sweep, open_run
    from esmdriver.training.loop import train

__all__ = [
    "Campaign",
    "InputError",
    "Run",
    "RunError",
    "Simulation",
    "Stopped",
    "Sweep",
    "check",
    "compare",
    "export",
    "fetch",
    "open_run",
    "prepare",
    "register",
    "report",
    "run",
    "score",
    "sensitivity",
    "simulate",
    "status",
    "train",
]

# Imported on first use, so that `esmdriver --help` does not wait for torch.
_HOMES = {
    "Run": "rundir.results",
    "open_run": "rundir.results",
    "run": "commands.run",
    "Campaign": "rundir.results",
    "Sweep": "rundir.results",
    "simulate": "commands.simulate",
    "Simulation": "commands.simulate",
    "sensitivity": "analysis.sensitivity",
    "score": "analysis.score.scoring",
    "compare": "analysis.compare.comparison",
    "export": "analysis.export",
    "report": "analysis.report.reporting",
    "check": "commands.check",
    "fetch": "commands.fetch",
    "prepare": "preparation.builder",
    "register": "plugins",
    "status": "commands.status.facts",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("esmdriver")
    if name not in _HOMES:
        raise AttributeError(f"module 'esmdriver' has no attribute {name!r}")
    return getattr(import_module(f"esmdriver.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
