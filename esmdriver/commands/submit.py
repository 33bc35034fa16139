"""`submit`: a Slurm job script that runs a case and submits itself again until the run is done."""

import json
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2
import yaml

from esmdriver import files, plugins
from esmdriver.errors import InputError, RunError, one_line
from esmdriver.namelist import text, training
from esmdriver.namelist.schema import CampaignSettings, CaseSettings, ComputeSettings, Namelist, SweepSettings, load
from esmdriver.namelist.training import TrainingSettings
from esmdriver.runtime.campaign import check_starts
from esmdriver.runtime.case import CaseOptions, checked_case
from esmdriver.runtime.model_cache import ModelCache
from esmdriver.runtime.sweep import check_points
from esmdriver.sources.files import find

SPARE_MINUTES = 2  # That a job asks for beyond `compute.walltime`.
CORES_FOR_A_GPU = 8
MOST_CORES = 32


@dataclass(frozen=True)
class _Work:
    """What a job runs, and what it would use."""

    command: str
    folder: Path
    tasks: int
    cores: int  # For each task.
    gpus: int  # For each task, if it runs on GPUs.


def _checked_work(settings: CaseSettings | CampaignSettings | SweepSettings | TrainingSettings) -> _Work:
    """Checks a namelist as far as a login node can, and returns what its job would use."""
    compute = settings.compute
    processes = compute.processes or 1
    on_gpu = compute.device.startswith("cuda")

    if isinstance(settings, TrainingSettings):
        if settings.model is None or settings.train is None:
            raise InputError("A namelist for training needs the sections 'model' and 'train'.")
        find(settings.train.data)
        cores = CORES_FOR_A_GPU if on_gpu else math.ceil(settings.train.batch / processes)
        return _Work("train", Path(settings.train.directory), tasks=processes, cores=cores, gpus=1)

    folder = Path(settings.run.directory)
    if not isinstance(settings, CaseSettings):  # It is one task, which starts its own workers.
        if isinstance(settings, SweepSettings):
            points = check_points(settings.on_cpu(), ModelCache(), CaseOptions(elsewhere=True), every_start=True)
            runs = sum(1 for _ in points) * len(getattr(settings.run, "starts", [0]))
        else:
            check_starts(settings.on_cpu(), settings.run.starts, ModelCache(), elsewhere=True)
            runs = len(settings.run.starts)
        if compute.scheduler:
            return _Work("run", folder, tasks=1, cores=1, gpus=0)
        cores = processes * CORES_FOR_A_GPU if on_gpu else compute.processes or runs
        return _Work("run", folder, tasks=1, cores=cores, gpus=processes)

    case = checked_case(settings.on_cpu(), CaseOptions(elsewhere=True))
    if processes > settings.ensemble.members:
        raise InputError(f"compute.processes is {compute.processes}, which is more than the members.")
    smallest_batch = min(spec.batch for spec in case.models.specs.values())
    batches = math.ceil(settings.ensemble.members / (processes * smallest_batch))
    cores = CORES_FOR_A_GPU if on_gpu else batches + 1  # One more core reads and writes.
    return _Work("run", folder, tasks=processes, cores=cores, gpus=1)


def _cores_for(work: _Work) -> int:
    """Returns the cores that a task can use, but no more than lets all tasks share the cluster's smallest node."""
    try:
        said = subprocess.run(["sinfo", "--noheader", "--exact", "--format=%c"], capture_output=True, text=True).stdout
    except FileNotFoundError:  # The script is for another machine.
        said = ""
    node = min(map(int, re.findall(r"\d+", said)), default=MOST_CORES)
    return max(1, min(work.cores, MOST_CORES, node // work.tasks))


def write_job(namelist: Namelist, overrides: Iterable[str] = (), options: Sequence[str] = ()) -> tuple[Path, bool]:
    """Checks the case and writes its `job.sh`. Returns the path, and whether the user's edits were kept."""
    tree = text.read(namelist, overrides)
    settings = training.load(tree) if "train" in tree else load(tree)
    work = _checked_work(settings)
    script = work.folder / "job.sh"
    generated = work.folder / ".job.sh.generated"  # The script as it was written, before any edits.
    remembered = work.folder / ".job.options"  # So that a plain `submit` extends a run with the options of the first.
    _require_own_job(work.folder, script, generated)
    is_edited = script.exists() and (not generated.exists() or script.read_bytes() != generated.read_bytes())
    if is_edited and options:
        raise InputError(f"{script} has been edited, so options are not added to it. Put them there, or remove it.")
    plugin_options = shlex.join(plugins.options_for(settings.resolved()))
    if is_edited and plugin_options not in script.read_text(errors="replace"):
        raise InputError(
            f"{script} has been edited, and lacks {plugin_options}. Add that to its command, or remove it."
        )
    if not options and remembered.exists():
        options = json.loads(remembered.read_bytes())

    template = resources.files("esmdriver.templates").joinpath("job.sh").read_text("utf-8")
    content = jinja2.Template(template, keep_trailing_newline=True, trim_blocks=True).render(
        options=_sbatch_lines([*_default_options(work, settings.compute, options), *options]),
        command=f"{work.command} {plugin_options}".strip(),
        directory=shlex.quote(str(work.folder)),
        python=shlex.quote(sys.executable),
    )
    try:
        work.folder.mkdir(parents=True, exist_ok=True)
        resolved = yaml.safe_dump(settings.resolved(), sort_keys=False, allow_unicode=True)
        files.write_text(work.folder / "submitted.yaml", resolved)
        if not is_edited:
            files.write_text(script, content)
            files.write_text(generated, content)
            files.write_json(remembered, list(options))
    except OSError as error:
        raise InputError(f"Cannot write to {work.folder}: {error.strerror}.") from None
    return script, is_edited


def _default_options(work: _Work, compute: ComputeSettings, given: Sequence[str]) -> list[str]:
    """Returns the options of sbatch that follow from the namelist. The user's come later, and so override them."""
    folder = str(work.folder)
    options = [f"--job-name=esmdriver-{files.checksum_of(folder)[:8]}", f"--ntasks={work.tasks}"]
    if not any(word.startswith("--cpus-per-gpu") for word in given):  # Slurm takes only one of the two.
        options.append(f"--cpus-per-task={_cores_for(work)}")
    if compute.walltime:
        options.append(f"--time={math.ceil(compute.walltime.nominal / 60) + SPARE_MINUTES}")
    if compute.device.startswith("cuda") and work.gpus:
        options += [f"--gpus-per-task={work.gpus}", "--gpu-bind=none"]
    # Slurm expands % in the whole path of the log, even where that is given as relative.
    log_folder = folder.replace("%", "%%") + "/" if "%" in folder else ""
    return [*options, f"--output={log_folder}slurm-%j.out"]


def _sbatch_lines(words: Sequence[str]) -> list[str]:
    """Returns the text of an #SBATCH line for each option, with its value."""
    lines: list[str] = []
    for word in words:
        if not word.isprintable() or set(word) & set('"\\'):
            raise InputError(
                f"The option {word!r} cannot go in an #SBATCH line. Leave out double quotes, backslashes and line "
                "breaks."
            )
        quoted = f'"{word}"' if set(word) & set(" #'") else word
        if word.startswith("-") or not lines:
            lines.append(quoted)
        else:
            lines[-1] += f" {quoted}"
    return lines


def _require_own_job(folder: Path, script: Path, generated: Path) -> None:
    """Refuses a script or namelist that `submit` did not write, and an edited script that would run another copy."""
    text = script.read_text(errors="replace") if script.is_file() else ""
    if not generated.exists() and "submitted.yaml" not in text:
        for path in (script, folder / "submitted.yaml"):
            if path.exists():
                raise InputError(f"{path} exists, and `submit` did not write it. Move it away.")
    is_edited = not generated.exists() or text != generated.read_text(errors="replace")
    target = re.search(r"^cd (.*) \|\| exit 1$", text, re.MULTILINE)
    if is_edited and target and target[1].lstrip("'").startswith("/") and target[1] != shlex.quote(str(folder)):
        raise InputError(
            f"{script} has been edited, and would run in {target[1]}. Correct its line 'cd' and its job's name, or "
            "remove it."
        )


def submit(script: Path) -> str:
    """Hands a job script to Slurm, and returns the job's number."""
    try:
        done = subprocess.run(["sbatch", "--parsable", script.name], cwd=script.parent, capture_output=True, text=True)
    except FileNotFoundError:
        raise RunError(f"There is no sbatch here. {script} is ready for a machine that has Slurm.") from None
    if done.returncode:
        raise InputError(f"Slurm refused {script}: {one_line(done.stderr)}")
    return done.stdout.strip().partition(";")[0]
