"""The `esmdriver` command. Each subcommand imports what it needs, so that `--help` is quick."""

import atexit
import gc
import logging
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

import esmdriver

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


@app.command()
def demo(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("demo"), overrides: Overrides = None
) -> None:
    """Runs the embedded 50-member case, from nothing to a report."""
    import json

    from esmdriver.catalogue import example_path

    where = f"run.directory={json.dumps(str(directory), ensure_ascii=False)}"
    report(esmdriver.run(example_path("demo"), [where, *(overrides or [])]).directory)


@app.command()
def init(
    example: Annotated[str | None, typer.Argument(metavar="[EXAMPLE]")] = None,
    directory: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(),
) -> None:
    """Copies an example to DIR/EXAMPLE.yaml. With no name, lists the examples."""
    from esmdriver import catalogue

    if example is None:
        _table(("example", "what it is"), catalogue.examples().items())
    else:
        print(f"Wrote {catalogue.copy_example(example, directory)}")


@app.command()
def check(namelist: Namelist, overrides: Overrides = None) -> None:
    """Does everything but step: wiring, units, forcing coverage, memory, output size."""
    from rich.filesize import decimal

    summary = esmdriver.check(namelist, overrides or [])
    print(*summary.notes, sep="\n")
    _table(("import", "from", "conversions"), summary.wiring)
    _table(("stream", "records", "arrays", "size"), summary.streams)
    print(f"Memory: about {decimal(summary.memory_bytes)} of tensors.")
    print(f"Output: {decimal(summary.output_bytes)} before compression.\nThe namelist is ready to run.")


@app.command()
def run(namelist: Namelist, overrides: Overrides = None) -> None:
    """Starts a run. The same command continues it, or extends it to a later stop."""
    esmdriver.run(namelist, overrides or [], began=BEGAN)


@app.command()
def status(run: RunPath, as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False) -> None:
    """Shows progress, speed, restarts, time by part, and why the last leg ended."""
    import json

    from esmdriver import standing

    facts = standing.status(run)
    print(json.dumps(facts, indent=1) if as_json else "\n".join(standing.lines(facts)))


@app.command()
def verify(namelist: Namelist, overrides: Overrides = None) -> None:
    """Tests on a short stretch that restarts and the number of processes change no bit of this case."""
    from esmdriver import verification

    differences = []
    for test, difference in verification.verify(namelist, overrides or []):
        print(f"FAIL {test}: {difference}" if difference else f"PASS {test}", flush=True)
        differences += [difference] if difference else []
    if differences:
        raise esmdriver.RunError(f"This case is not exact. The first difference is {differences[0]}.")


@app.command()
def submit(
    namelist: Namelist,
    options: Annotated[list[str] | None, typer.Argument(metavar="[-- SBATCH OPTIONS]", show_default=False)] = None,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Writes the job script and submits nothing.")] = False,
) -> None:
    """Runs a case under Slurm, job after job, until it is done."""
    from esmdriver import jobs

    script, edited = jobs.write_job(namelist, overrides or [], options or [])
    print(f"Kept your edits to {script}" if edited else f"Wrote {script}")
    if not dry_run:
        print(f"Submitted job {jobs.submit(script)}")


@app.command()
def prepare(namelist: Namelist, overrides: Overrides = None) -> None:
    """Builds a climatology, a forcing cache or a training set. The same command continues."""
    print(f"Wrote {esmdriver.prepare(namelist, overrides or [])}")


@app.command()
def train(namelist: Namelist, overrides: Overrides = None) -> None:
    """Trains an emulator. The same command continues."""
    print(f"Wrote {esmdriver.train(namelist, overrides or [])}")


@app.command()
def score(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Several runs are pooled by lead.")],
    truth: Annotated[str, typer.Option(metavar="SOURCE", help="A path, or a source as in a namelist: '{path: ...}'.")],
    stream: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the first with members.")] = None,
    climatology: Annotated[
        tuple[int, int] | None, typer.Option(metavar="FIRST LAST", help="The truth's years to make it from.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, score.nc in the first run.")] = None,
) -> None:
    """Measures skill against a reference, beside persistence and climatology."""
    from esmdriver.analysis import scoring

    scores = scoring.score(runs, truth, stream, climatology)
    _table(*scoring.table(scores))
    print(f"Wrote {scoring.save(scores, output or runs[0] / 'score.nc')}")


@app.command()
def report(run: RunPath) -> None:
    """Draws one self-contained HTML page of maps and series."""
    from esmdriver.analysis.report import write_report

    print(f"Wrote {write_report(esmdriver.open_run(run))}")


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(head, overflow="fold") for head in heads), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    if table.rows:
        Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 400).print(table)


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _skip_last_collection() -> None:
    """It takes half a second. But without it, Triton would report its objects as leaked."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    gc.set_threshold(50_000)  # Importing torch makes millions of objects that never die.
    atexit.register(_skip_last_collection)
    log = logging.getLogger("esmdriver")
    log.addHandler(_Stderr(logging.INFO))
    log.setLevel(logging.INFO)
    try:
        app(prog_name="esmdriver")
    except esmdriver.RunError as error:
        print(error if isinstance(error, esmdriver.Stopped) else f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
