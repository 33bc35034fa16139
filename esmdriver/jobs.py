"""`submit`: a Slurm job script that runs a case and submits itself again until the run is done."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path

import jinja2
import yaml

from esmdriver import files
from esmdriver.campaign import Shelf, check_starts
from esmdriver.case import checked
from esmdriver.errors import InputError, RunError
from esmdriver.namelist.schema import CampaignSettings, Namelist, load

SPARE_MINUTES = 2  # That a job asks for beyond `compute.walltime`.


def write_job(namelist: Namelist, overrides: Iterable[str] = (), options: Sequence[str] = ()) -> tuple[Path, bool]:
    """Checks the case and writes its `job.sh`. Returns the path, and whether the user's edits were kept."""
    settings = load(namelist, overrides)
    compute = settings.compute
    on_cpu = compute.model_copy(update={"device": "cpu"})  # A login node has no GPU.
    checkable, folder, processes = (
        settings.model_copy(update={"compute": on_cpu}),
        Path(settings.run.directory),
        compute.processes or 1,
    )
    if campaign := isinstance(checkable, CampaignSettings):
        check_starts(checkable, checkable.run.starts, Shelf())
    else:
        checked(checkable)
    if processes > settings.ensemble.members and not campaign:
        raise InputError(f"compute.processes is {compute.processes}, which is more than the members.")
    remembered = folder / ".job.options"  # So that a plain `submit` extends a run with the options of the first.
    given, options = options, options or (json.loads(remembered.read_bytes()) if remembered.exists() else [])
    defaults = [
        f"--job-name=esmdriver-{files.checksum_of(str(folder))[:8]}",
    ]
    # A campaign is one task, which starts its own workers.
    each = processes if campaign and not compute.scheduler else 1
    defaults += ["--ntasks=1", f"--cpus-per-task={each}"] if campaign else [f"--ntasks={processes}"]
    defaults += [f"--time={-(-compute.walltime.nominal // 60) + SPARE_MINUTES}"] if compute.walltime else []
    defaults += (
        [f"--gpus-per-task={each}", "--gpu-bind=none"]
        if compute.device.startswith("cuda") and not (campaign and compute.scheduler)
        else []
    )
    # Slurm expands % in the whole path of the log, even where that is given as relative.
    defaults += [f"--output={str(folder).replace('%', '%%') + '/' if '%' in str(folder) else ''}slurm-%j.out"]
    if bad := [word for word in [*defaults, *options] if not word.isprintable() or set(word) & set('"\\')]:
        raise InputError(
            f"The option {bad[0]!r} cannot go in an #SBATCH line. Leave out double quotes, backslashes and line breaks."
        )
    lines: list[str] = []
    for word in [*defaults, *options]:  # An option's value goes on its line.
        word = f'"{word}"' if set(word) & set(" #'") else word
        lines += [word if word.lstrip('"').startswith("-") or not lines else f"{lines.pop()} {word}"]
    template = resources.files("esmdriver.templates").joinpath("job.sh").read_text("utf-8")
    text = jinja2.Template(template, keep_trailing_newline=True, trim_blocks=True).render(
        options=lines, directory=shlex.quote(str(folder)), python=shlex.quote(sys.executable)
    )
    script, generated = folder / "job.sh", folder / ".job.sh.generated"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        edited = script.exists() and (not generated.exists() or script.read_bytes() != generated.read_bytes())
        if edited and given:
            raise InputError(f"{script} has been edited, so options are not added to it. Put them there, or remove it.")
        files.write_text(
            folder / "submitted.yaml", yaml.safe_dump(settings.resolved(), sort_keys=False, allow_unicode=True)
        )
        if not edited:
            files.write_text(script, text)
            files.write_text(generated, text)
            files.write_json(remembered, list(options))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    return script, edited


def submit(script: Path) -> str:
    """Returns the job's number."""
    try:
        done = subprocess.run(["sbatch", "--parsable", script.name], cwd=script.parent, capture_output=True, text=True)
    except FileNotFoundError:
        raise RunError(f"There is no sbatch here. {script} is ready for a machine that has Slurm.") from None
    if done.returncode:
        raise InputError(f"Slurm refused {script}: {' '.join(done.stderr.split())}")
    return done.stdout.strip().partition(";")[0]
