"""`report`: one self-contained HTML page about any piece of work, a score, a comparison or a sensitivity."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import xarray as xr

from esmdriver.analysis import sensitivity_file
from esmdriver.analysis.report import of_comparison, of_run, of_score, of_sensitivity, of_sweep, of_training
from esmdriver.analysis.report.observed import Observed, observed_indices
from esmdriver.analysis.report.page import STYLE, Page
from esmdriver.errors import InputError
from esmdriver.rundir import ownership
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.results import Results, Sweep, open_run


def report(subject: str | os.PathLike[str], truth: Any = None) -> Path:
    """Draws one HTML page that holds all its own figures, so that it can be sent or opened offline.

    The page is the only thing that is written: `report.html` in a directory, or `NAME.html` beside a file `NAME.nc`.
    An earlier report is replaced, unless it has been edited. Of an unfinished run, the complete records are drawn.

    Args:
        subject: The directory of a run, a campaign, a sweep or a training, or a file that the command `score`,
            `compare` or `sensitivity` wrote. A run's page also draws any `sensitivity.nc` in its directory.
        truth: A CSV file of observed indices, as for `score`. A run's or a campaign's page draws them over the plumes.

    Returns:
        The path of the page.

    Raises:
        InputError: If the subject is none of these, or a file that is not an earlier report is in the way.
    """
    path = Path(subject)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    observed = observed_indices(_run_or_campaign(path), truth) if truth else {}
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        if path.is_file():
            return _page_of_file(path).write(path.with_suffix(".html"))
        return _page_of_directory(path, observed).write(path / "report.html")


def _run_or_campaign(path: Path) -> Results:
    results = None if path.is_file() else open_run(path)
    if not isinstance(results, Results):
        raise InputError(f"--truth is drawn over one run or campaign, and {path} is neither.")
    return results


def _page_of_directory(path: Path, observed: Mapping[tuple[str, str], Observed]) -> Page:
    directory = RunDirectory(path.absolute())
    if "train" in directory.provenance.get("namelist", {}):
        return of_training.page(directory)
    derivatives = _derivatives_in(path)
    if derivatives and not directory.provenance:
        return of_sensitivity.page(derivatives)
    results = open_run(path)
    page = of_sweep.page(results) if isinstance(results, Sweep) else of_run.page(results, observed)
    if derivatives:
        page.sections |= of_sensitivity.page(derivatives).sections
    return page


def _derivatives_in(directory: Path) -> Path | None:
    path = directory / sensitivity_file.NAME
    mark = ownership.mark_at(path)
    return path if mark and mark.kind == "sensitivity" else None


def _page_of_file(path: Path) -> Page:
    mark = ownership.mark_at(path)
    if not mark or mark.kind not in ("score", "comparison", "sensitivity"):
        raise InputError(f"{path} is neither a run's directory nor a file from `score`, `compare` or `sensitivity`.")
    if mark.kind == "sensitivity":
        return of_sensitivity.page(path)
    with xr.open_datatree(path, decode_times=False, decode_timedelta=False) as tree:
        tree.load()
        return of_score.page(tree.to_dataset()) if mark.kind == "score" else of_comparison.page(tree)
