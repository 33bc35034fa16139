"""`report`: one self-contained HTML page about a run, a campaign, a training, a score or a comparison."""

import os
from pathlib import Path

import matplotlib
import xarray as xr

from esmdriver.analysis.report import of_comparison, of_run, of_score, of_training
from esmdriver.analysis.report.page import STYLE
from esmdriver.errors import InputError
from esmdriver.rundir import ownership
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.results import open_run


def report(subject: str | os.PathLike[str]) -> Path:
    """Writes `report.html` in a directory, or `NAME.html` beside the file of a score or comparison."""
    path = Path(subject)
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        if not path.is_file():
            training = "train" in (directory := RunDirectory(path.absolute())).provenance.get("namelist", {})
            page = of_training.page(directory) if training else of_run.page(open_run(path))
            return page.write(path / "report.html")
        kind = (ownership.mark_at(path) or ownership.Mark()).kind
        if kind not in ("score", "comparison"):
            raise InputError(f"{path} is neither a run's directory nor a file from `score` or `compare`.")
        with xr.open_datatree(path, decode_times=False, decode_timedelta=False) as tree:
            page = of_score.page(tree.load().to_dataset()) if kind == "score" else of_comparison.page(tree.load())
        return page.write(path.with_suffix(".html"))
