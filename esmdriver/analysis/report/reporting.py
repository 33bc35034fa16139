"""`report`: one self-contained HTML page about a run, a campaign, a training, a score or a comparison."""

import os
from pathlib import Path

import matplotlib
import xarray as xr

from esmdriver.analysis.report import of_comparison, of_run, of_score, of_training
from esmdriver.analysis.report.page import STYLE, Page
from esmdriver.errors import InputError
from esmdriver.rundir import ownership
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.results import open_run


def report(subject: str | os.PathLike[str]) -> Path:
    """Draws one HTML page that holds all its own figures, so that it can be sent or opened offline.

    The page is the only thing that is written: `report.html` in a directory, or `NAME.html` beside a file `NAME.nc`.
    An earlier report is replaced, unless it has been edited. Of an unfinished run, the complete records are drawn.

    Args:
        subject: The directory of a run, a campaign or a training, or a file that the command `esmdriver score` or
            `esmdriver compare` wrote.

    Returns:
        The path of the page.

    Raises:
        InputError: If the subject is none of these, or a file that is not an earlier report is in the way.
    """
    path = Path(subject)
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        if path.is_file():
            return _page_of_file(path).write(path.with_suffix(".html"))
        return _page_of_directory(path).write(path / "report.html")


def _page_of_directory(path: Path) -> Page:
    directory = RunDirectory(path.absolute())
    if "train" in directory.provenance.get("namelist", {}):
        return of_training.page(directory)
    return of_run.page(open_run(path))


def _page_of_file(path: Path) -> Page:
    mark = ownership.mark_at(path)
    if not mark or mark.kind not in ("score", "comparison"):
        raise InputError(f"{path} is neither a run's directory nor a file from `score` or `compare`.")
    with xr.open_datatree(path, decode_times=False, decode_timedelta=False) as tree:
        tree.load()
        return of_score.page(tree.to_dataset()) if mark.kind == "score" else of_comparison.page(tree)
