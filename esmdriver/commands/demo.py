"""`demo`: runs the embedded example, and draws its report."""

import json
from collections.abc import Iterable
from pathlib import Path

from esmdriver.commands.init import example_path
from esmdriver.commands.run import run
from esmdriver.errors import InputError
from esmdriver.rundir.ownership import require_ours


def run_demo(directory: Path, overrides: Iterable[str]) -> Path:
    """Runs the example `demo` in a directory, and returns the path of its report."""
    require_ours(directory / "report.html", "report", "Move it away, or name another directory.")
    where = f"run.directory={json.dumps(str(directory), ensure_ascii=False)}"
    results = run(example_path("demo"), [where, *overrides])

    from esmdriver.analysis.report.reporting import report  # The run need not wait for matplotlib.

    try:
        return report(results.directory, truth="builtin:nino34")
    except InputError:  # With `--set`, the run may have other dates or indices than the observed table.
        return report(results.directory)
