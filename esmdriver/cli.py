"""The `esmdriver` command. Each subcommand imports what it needs, so that `--help` is quick."""

import atexit
import gc
import logging
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import esmdriver
from esmdriver import registry
from esmdriver.errors import GoingBackWarning
from esmdriver.utils.terminal import print_table

BEGAN = time.monotonic()

app = typer.Typer(
    help="Runs ensembles of ocean and sea-ice emulators from a namelist.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Namelist = Annotated[Path, typer.Argument(metavar="NAMELIST", show_default=False)]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's directory.", show_default=False)]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides a key of the namelist.")
]


def _load_plugins(paths: list[Path] | None) -> None:
    for path in paths or []:
        from esmdriver import plugins

        plugins.load(path)


# The files are run as the option is read, so a command need only declare it.
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE.py", callback=_load_plugins, help="Runs a file that registers components."),
]
Regions = Annotated[
    list[str] | None,
    typer.Option(
        "--region",
        metavar="REGION",
        help="A name, a mask file, LABEL='{lat: [S, N], lon: [W, E]}', or for a point LABEL='{lat: Y, lon: X}'.",
    ),
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"esmdriver {esmdriver.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Prints the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("demo"), overrides: Overrides = None
) -> None:
    """Runs the embedded 50-member case, from nothing to a report."""
    from esmdriver.commands.demo import run_demo

    print(f"Wrote {run_demo(directory, overrides or [])}")


@app.command()
def init(
    example: Annotated[str | None, typer.Argument(metavar="[EXAMPLE]")] = None,
    directory: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(),
) -> None:
    """Copies an example to DIR/EXAMPLE.yaml, with the others that it names. With no name, lists the examples."""
    from esmdriver.commands.init import copy_example, examples

    if example is None:
        print_table(("example", "what it is"), examples().items())
    else:
        print(*(f"Wrote {path}" for path in copy_example(example, directory)), sep="\n")


@app.command()
def check(namelist: Namelist, overrides: Overrides = None, _plugins: Plugins = None) -> None:
    """Does everything but step: wiring, units, forcing coverage, memory, output size."""
    from esmdriver.commands.check import print_summary

    print_summary(esmdriver.check(namelist, overrides or []))


@app.command()
def run(namelist: Namelist, overrides: Overrides = None, _plugins: Plugins = None) -> None:
    """Starts a run. The same command continues it, or extends it to a later stop."""
    esmdriver.run(namelist, overrides or [], began=BEGAN)


@app.command()
def status(
    directory: Annotated[
        Path, typer.Argument(metavar="RUN", help="Or a campaign, sweep, training, prepared store, or folder of runs.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False,
) -> None:
    """Shows the model, the edits, progress, time left, restarts, and why the last leg ended."""
    import json

    from esmdriver.commands.status.text import TABLE_HEADS, lines, problems, table_rows

    facts = esmdriver.status(directory)
    if as_json:
        print(json.dumps(facts, indent=1))
    elif facts["kind"] == "folder":
        print_table(TABLE_HEADS, table_rows(facts))
        for line in problems(facts):
            print(line)
    else:
        print(*lines(facts), sep="\n")


@app.command("list")
def list_names(
    topic: Annotated[
        str | None, typer.Argument(metavar="[TOPIC]", help="components, fields, regions, indices or data.")
    ] = None,
    _plugins: Plugins = None,
) -> None:
    """Lists the components, fields, regions, indices and built-in data that a namelist can name."""
    from esmdriver.commands.listing import tables

    for heads, rows in tables(topic):
        print_table(heads, rows, piped_width=120)


@app.command()
def verify(namelist: Namelist, overrides: Overrides = None, _plugins: Plugins = None) -> None:
    """Tests on a short stretch that restarts and the number of processes change no bit of this case."""
    from esmdriver.commands.verify import verify as run_tests

    differences = []
    for test, difference in run_tests(namelist, overrides or []):
        print(f"FAIL {test}: {difference}" if difference else f"PASS {test}", flush=True)
        if difference:
            differences.append(difference)
    if differences:
        raise esmdriver.RunError(f"This case is not exact. The first difference is {differences[0]}.")


@app.command()
def submit(
    namelist: Namelist,
    options: Annotated[list[str] | None, typer.Argument(metavar="[-- SBATCH OPTIONS]", show_default=False)] = None,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Writes the job script and submits nothing.")] = False,
    _plugins: Plugins = None,
) -> None:
    """Runs a case or a training under Slurm, job after job, until it is done."""
    from esmdriver.commands.submit import submit as submit_job
    from esmdriver.commands.submit import write_job

    script, edited = write_job(namelist, overrides or [], options or [])
    print(f"Kept your edits to {script}" if edited else f"Wrote {script}")
    if not dry_run:
        print(f"Submitted job {submit_job(script)}")


@app.command()
def fetch(namelist: Namelist, overrides: Overrides = None, _plugins: Plugins = None) -> None:
    """Downloads the weights that a namelist names, so that it can run with no network."""
    print(*esmdriver.fetch(namelist, overrides or []), sep="\n")


@app.command()
def prepare(namelist: Namelist, overrides: Overrides = None, _plugins: Plugins = None) -> None:
    """Builds a climatology, a forcing cache or a training set. The same command continues."""
    print(f"Wrote {esmdriver.prepare(namelist, overrides or [])}")


@app.command()
def train(namelist: Namelist, overrides: Overrides = None, _plugins: Plugins = None) -> None:
    """Trains an emulator. The same command continues."""
    print(f"Wrote {esmdriver.train(namelist, overrides or [])}")


@app.command()
def score(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Runs or campaigns, side by side. One experiment's starts are pooled."),
    ],
    truth: Annotated[
        str, typer.Option(metavar="SOURCE", help="A path, a source as in a namelist, or for indices a CSV file.")
    ],
    stream: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the first with members.")] = None,
    climatology: Annotated[
        tuple[int, int] | None, typer.Option(metavar="FIRST LAST", help="The truth's years to make it from.")
    ] = None,
    prepared_climatology: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Takes the place of the truth's years.")
    ] = None,
    baselines: Annotated[
        list[str] | None,
        typer.Option("--baseline", metavar="NAME", help="persistence, climatology, damped_persistence or none."),
    ] = None,
    regions: Regions = None,
    variables: Annotated[
        list[str] | None, typer.Option("--variable", metavar="NAME", help="Or an index. By default, all.")
    ] = None,
    measures: Annotated[list[str] | None, typer.Option("--measure", metavar="NAME", help="By default, all.")] = None,
    map_leads: Annotated[
        list[str] | None, typer.Option("--map-lead", metavar="TIME", help="Such as 80d. By default, the last.")
    ] = None,
    map_depths: Annotated[
        list[float] | None, typer.Option("--map-depth", metavar="METRES", help="By default, the top level.")
    ] = None,
    remove_drift: Annotated[
        bool, typer.Option("--remove-drift", help="Subtracts each lead's mean error in the other years' starts.")
    ] = False,
    compute: Annotated[str | None, typer.Option(metavar="SECTION", help="As in a namelist: '{processes: 8}'.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, score.nc in the first run.")] = None,
    _plugins: Plugins = None,
) -> None:
    """Measures skill against a reference, beside other models, persistence and climatology."""
    from esmdriver.analysis import score_table, tables

    if climatology and prepared_climatology:
        raise esmdriver.InputError("Give either --climatology or --prepared-climatology.")
    path = output or runs[0] / "score.nc"
    tables.require_output(path, "score")
    scores = esmdriver.score(
        runs,
        truth,
        stream,
        climatology or prepared_climatology,
        regions or (),
        variables,
        measures,
        compute,
        baselines=baselines or None,
        map_leads=map_leads or (),
        map_depths=map_depths or (),
        remove_drift=remove_drift,
    )
    tables.save(scores, path)  # First, since whatever reads the table may stop reading.
    print_table(*score_table.table(scores))
    print(*score_table.notes(scores), sep="\n")
    print(f"Wrote {path}, which `esmdriver report` draws.")


@app.command()
def compare(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN RUN...", help="Or campaigns, or a control and a sweep. More pairs are replicates."),
    ],
    begin: Annotated[str | None, typer.Option("--from", metavar="DATE", help="By default, where they part.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="By default, their end.")] = None,
    regions: Regions = None,
    event: Annotated[str | None, typer.Option(metavar="TEST", help="Of the period's mean: 'nino34 > 301'.")] = None,
    level: Annotated[float, typer.Option(help="Of the intervals.")] = 0.95,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, compare.nc in the twin.")] = None,
) -> None:
    """Gives the second run minus the first, member by member, with confidence intervals and a page of pictures."""
    from esmdriver.analysis import tables
    from esmdriver.rundir.ownership import require_ours

    tree = esmdriver.compare(*runs, begin=begin, until=until, regions=regions or (), event=event, level=level)
    twin = max((runs[1], runs[0]), key=lambda run: _how_derived(esmdriver.open_run(run).namelist))
    path = output or twin / "compare.nc"
    tables.require_output(path, "comparison")
    require_ours(path.with_suffix(".html"), "report", "Name another --output.")
    page = esmdriver.report(tables.save(tree, path))
    print_table(*tables.of_comparison(tree))
    print(tables.GAIN_EXPLAINED)
    differences = tree.attrs["changes"].splitlines() or ["nothing"]
    print("The runs differ in:", *(f"  {line}" for line in differences), sep="\n")
    print(*filter(None, [tables.of_event(tree), tree.attrs["notes"]]), sep="\n")
    print(f"Wrote {path} and {page}")


def _how_derived(namelist: dict[str, Any]) -> tuple[bool, bool, int]:
    """Of two runs, the twin is the one for which this is greater."""
    return "sweep" in namelist, "branch" in namelist["run"], len(namelist.get("edits") or ())


@app.command()
def sensitivity(
    namelist: Namelist,
    index: Annotated[str, typer.Option(metavar="NAME", help="A built-in index, or a diagnostic of the namelist.")],
    begin: Annotated[
        str | None, typer.Option("--from", metavar="DATE", help="Of its mean. By default, the start.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="By default, the stop.")] = None,
    component: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose index, if several models have it.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, sensitivity.nc in the run.")] = None,
    overrides: Overrides = None,
    _plugins: Plugins = None,
) -> None:
    """Gives an index's derivatives with respect to each cell and step of the forcing, and to the initial state."""
    path = esmdriver.sensitivity(namelist, index, begin, until, overrides or [], component, output)
    print(
        f"Wrote {path}, which `esmdriver report` draws." if path.is_file() else f"Wrote a file for each run in {path}"
    )


@app.command()
def report(
    subject: Annotated[
        Path, typer.Argument(metavar="RUN", help="Or other work, or a file from score, compare or sensitivity.")
    ],
    truth: Annotated[
        str | None, typer.Option(metavar="CSV", help="Observed indices, which are drawn over a run's plumes.")
    ] = None,
) -> None:
    """Draws one self-contained HTML page of maps and series."""
    print(f"Wrote {esmdriver.report(subject, truth)}")


@app.command()
def export(
    run: RunPath,
    streams: Annotated[list[str] | None, typer.Option("--stream", metavar="NAME", help="By default, all.")] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, export or export/GRID in the run.")
    ] = None,
    grid: Annotated[str | None, typer.Option(metavar="NAME", help="Regrids the maps, to 1deg or hpx32, say.")] = None,
) -> None:
    """Writes streams as NetCDF."""
    for path in esmdriver.export(run, output, streams or (), grid):
        print(f"Wrote {path}")


@app.command()
def schema(_plugins: Plugins = None) -> None:
    """Prints the namelist's JSON Schema, with the keys of every installed component, for an editor."""
    import json

    from esmdriver.namelist.editors import json_schema

    print(json.dumps(json_schema(), indent=1))


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        # A campaign's starts run on another thread, and tell their own logs how they go.
        if record.thread == threading.main_thread().ident or record.levelno > logging.INFO:
            print(self.format(record), file=sys.stderr, flush=True)


def _skip_last_collection() -> None:
    """It takes half a second. But without it, Triton would report its objects as leaked."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Runs the command, and turns an expected error into one message and its exit code."""
    gc.set_threshold(50_000, 20)  # Importing torch makes millions of objects that never die.
    atexit.register(_skip_last_collection)
    warnings.simplefilter("ignore", GoingBackWarning)  # The log says the same.
    log = logging.getLogger("esmdriver")
    log.addHandler(_Stderr(logging.INFO))
    log.setLevel(logging.INFO)
    log.propagate = False  # Some libraries give the root logger a handler when they are imported.
    try:
        with registry.blaming_plugins(esmdriver.RunError):
            app(prog_name="esmdriver")
    except esmdriver.RunError as error:
        print(error if isinstance(error, esmdriver.Stopped) else f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
