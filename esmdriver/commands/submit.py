"""`submit`: a Slurm job script that runs a case and submits itself again until the run is done."""

import json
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

from esmdriver import files
from esmdriver.errors import InputError, RunError
from esmdriver.namelist import text, training
from esmdriver.namelist.schema import CampaignSettings, CaseSettings, Namelist, load
from esmdriver.namelist.training import TrainingSettings
from esmdriver.runtime.campaign import check_starts
from esmdriver.runtime.case import CaseOptions, checked_case
from esmdriver.runtime.model_cache import ModelCache
from esmdriver.sources.files import find

SPARE_MINUTES = 2  # That a job asks for beyond `compute.walltime`.
CORES_FOR_A_GPU, MOST_CORES = 8, 32


@dataclass(frozen=True)
class _Work:
    """What a job runs, and what it would use."""

    command: str
    folder: Path
    tasks: int
    cores: int  # For each task.
    gpus: int  # For each task, if it runs on GPUs.


def _checked_work(settings: CaseSettings | CampaignSettings | TrainingSettings) -> _Work:
    compute, processes = settings.compute, settings.compute.processes or 1
    on_gpu = compute.device.startswith("cuda")
    if isinstance(settings, TrainingSettings):
        if settings.model is None or settings.train is None:
            raise InputError("A namelist for training needs the sections 'model' and 'train'.")
        find(settings.train.data)
        samples = -(-settings.train.batch // processes)
        return _Work("train", Path(settings.train.directory), processes, CORES_FOR_A_GPU if on_gpu else samples, 1)
    on_cpu = settings.on_cpu()  # On a login node.
    folder = Path(settings.run.directory)
    if isinstance(on_cpu, CampaignSettings):  # It is one task, which starts its own workers.
        check_starts(on_cpu, on_cpu.run.starts, ModelCache(), elsewhere=True)
        if compute.scheduler:
            return _Work("run", folder, 1, 1, 0)
        cores = processes * CORES_FOR_A_GPU if on_gpu else compute.processes or len(on_cpu.run.starts)
        return _Work("run", folder, 1, cores, processes)
    case = checked_case(on_cpu, CaseOptions(elsewhere=True))
    if processes > settings.ensemble.members:
        raise InputError(f"compute.processes is {compute.processes}, which is more than the members.")
    batches = -(-settings.ensemble.members // (processes * min(spec.batch for spec in case.models.specs.values())))
    # One more core reads and writes.
    return _Work("run", folder, processes, CORES_FOR_A_GPU if on_gpu else batches + 1, 1)


def _cores_for(work: _Work) -> int:
    """As many as each task can use, but no more than lets all the tasks share the cluster's smallest node."""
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
    compute, work = settings.compute, _checked_work(settings)
    folder = work.folder
    remembered = folder / ".job.options"  # So that a plain `submit` extends a run with the options of the first.
    given, options = options, options or (json.loads(remembered.read_bytes()) if remembered.exists() else [])
    defaults = [f"--job-name=esmdriver-{files.checksum_of(str(folder))[:8]}", f"--ntasks={work.tasks}"]
    if not any(word.startswith("--cpus-per-gpu") for word in options):  # Slurm takes only one of the two.
        defaults.append(f"--cpus-per-task={_cores_for(work)}")
    defaults += [f"--time={-(-compute.walltime.nominal // 60) + SPARE_MINUTES}"] if compute.walltime else []
    if compute.device.startswith("cuda") and work.gpus:
        defaults += [f"--gpus-per-task={work.gpus}", "--gpu-bind=none"]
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
    content = jinja2.Template(template, keep_trailing_newline=True, trim_blocks=True).render(
        options=lines, command=work.command, directory=shlex.quote(str(folder)), python=shlex.quote(sys.executable)
    )
    script, generated = folder / "job.sh", folder / ".job.sh.generated"
    _require_own_job(folder, script, generated)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        edited = script.exists() and (not generated.exists() or script.read_bytes() != generated.read_bytes())
        if edited and given:
            raise InputError(f"{script} has been edited, so options are not added to it. Put them there, or remove it.")
        files.write_text(
            folder / "submitted.yaml", yaml.safe_dump(settings.resolved(), sort_keys=False, allow_unicode=True)
        )
        if not edited:
            files.write_text(script, content)
            files.write_text(generated, content)
            files.write_json(remembered, list(options))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    return script, edited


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
    """Returns the job's number."""
    try:
        done = subprocess.run(["sbatch", "--parsable", script.name], cwd=script.parent, capture_output=True, text=True)
    except FileNotFoundError:
        raise RunError(f"There is no sbatch here. {script} is ready for a machine that has Slurm.") from None
    if done.returncode:
        raise InputError(f"Slurm refused {script}: {' '.join(done.stderr.split())}")
    return done.stdout.strip().partition(";")[0]
