"""`report`: one self-contained HTML page about a run."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np
import xarray as xr
import yaml
from matplotlib.figure import Figure

from esmdriver import files
from esmdriver.analysis import figures
from esmdriver.analysis.results import Run
from esmdriver.clock import Duration
from esmdriver.errors import InputError


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    data: str

    @classmethod
    def of(cls, title: str, caption: str, figure: Figure) -> "Picture":
        return cls(title[:1].upper() + title[1:], caption, base64.b64encode(figures.png(figure)).decode())


def write_report(run: Run) -> Path:
    datasets = {name: run.open(name, decode_times=False) for name in run}
    sections = {
        name: list(_pictures(run, name, dataset)) if dataset.sizes["time"] else [] for name, dataset in datasets.items()
    }
    template = jinja2.Template(resources.files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        name=run.directory.name,
        namelist=run.namelist,
        finished=run.finished,
        reached=min((dataset.attrs["complete_until"] for dataset in datasets.values()), default=None),
        about=run.provenance["about"],
        leg=run.provenance["legs"][-1],
        sections=sections,
        text=yaml.safe_dump(run.namelist, sort_keys=False, allow_unicode=True),
    )
    try:
        files.write_text(path := run.directory / "report.html", page)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _pictures(run: Run, stream: str, dataset: xr.Dataset) -> Iterator[Picture]:
    settings, calendar = run.namelist["history"][stream], run.calendar
    start = calendar.parse(dataset.attrs["start"])
    last = dataset.isel(time=-1)
    ends = [calendar.text(start + int(t)) for t in np.ravel(last.get("time_bnds", last.time))]
    when = f"{settings['time'].capitalize()} from {ends[0]} to {ends[1]}" if len(ends) > 1 else f"At {ends[0]}"
    for name in settings["variables"]:
        if name in last:
            lead = last[name]
            mean, spread = lead.mean("member"), lead.std("member", ddof=1) if lead.sizes["member"] > 1 else None
        elif (lead := last.get(f"{name}_mean", last.get(f"{name}_q50"))) is not None:
            mean, spread = lead, last.get(f"{name}_std")
        else:
            continue
        top = {dim: 0 for dim in mean.dims if str(dim).startswith("depth")}
        level = "".join(f", at {float(mean[dim][0]):g} m" for dim in top)
        figure = figures.maps(
            name, lead.units, mean.isel(top).load(), None if spread is None else spread.isel(top).load()
        )
        yield Picture.of(lead.long_name.split(", ensemble")[0], f"{when}{level}.", figure)
    times = start + dataset.time.values.astype(int)
    years = np.array([calendar.month(time) // 12 + calendar.phase(time) for time in times.tolist()])
    every = Duration.parse(settings["every"])
    per_year = 12 // every.months if every.months in (1, 2, 3, 4, 6) and not every.seconds else 0
    for name in settings["indices"]:
        index = dataset[name]
        caption = f"{settings['time'].capitalize()} every {every}. Each thin line is a member."
        yield Picture.of(index.long_name, caption, figures.plume(years, index.values, index.units, per_year))
