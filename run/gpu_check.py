"""Tests and times the GPU path on this machine's card, most valuable parts first, and writes a report.

If `run/gpu-kit` has filled `gpu-kit/`, the project is first installed from there into `build/`, with no network.
The report is written again after each part. Parts that the time does not reach can be named in a second call.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build/gpu-check"
SOURCES = ("pyproject.toml", "README.md", "LICENSE", "esmdriver", "kernels", "components", "namelists", "run")
NEEDED = ("torch", "triton", "numpy", "scipy", "pandas", "xarray", "numba", "h5py", "matplotlib", "yaml", "pygments")
NEEDED += ("esmdriver", "pytest", "xdist")

DESCRIBE = """
import sys, torch
from esmdriver.rundir.directory import describe_platform
from esmkernels.threads import CORES
if not torch.cuda.is_available():
    sys.exit("gpu-check: torch sees no GPU.")
print(f"{torch.cuda.device_count()} x {describe_platform(torch.device('cuda'))}, with {CORES} cores.")
"""


@dataclass(frozen=True)
class Part:
    about: str
    words: list[str]  # For Python.
    seconds: int  # Its time limit.


@dataclass(frozen=True)
class Outcome:
    result: str
    seconds: float = 0
    output: str = ""


def parts(stand_in: bool) -> dict[str, Part]:
    tests = ["-m", "pytest", "-q", "-W", "ignore", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    together = ["-n", "auto", "--maxprocesses", "6", "--dist", "worksteal"]
    bench = ["run/bench.py", "--device", "cuda", "--tiny" if stand_in else "--quick"]
    on_card = [*tests, "tests/gpu/test_on_card.py"]
    short = ["run.length=16d", "run.stop=null", "ensemble.members=10"] if stand_in else []
    kernels = ["tests/kernels/test_kernels.py", "tests/kernels/test_gradients.py", "-k", "triton or reference"]
    return {
        "demo": Part("the demo, against the CPU", [*on_card, "-k", "demo"], 150),
        "headline": Part("50 members at paper size for 5 years", [*bench, "headline"], 180),
        "network": Part("a call of the network, against its baselines", [*bench, "network"], 240),
        "driver": Part("every model, restarts, precision and training", [*on_card, *together, "-k", "not demo"], 240),
        "kernels": Part("each kernel against its reference", [*tests, *together, *kernels], 120),
        "precision": Part(
            "float16 and the demo's climate", ["run/precision.py", "namelists/demo.yaml", "float16", *short], 90
        ),
        "forcing": Part("the headline case from ERA5-shaped files", [*bench, "era5"], 300),
        "run": Part("a whole run, against its baseline", [*bench, "run"], 180),
        "emulators": Part("OceanFlow and PhyOceanCast", [*bench, "oceanflow", "phyoceancast", "twenty"], 300),
        "operations": Part(
            "single operations, and training", [*bench, "halo", "statistics", "regridding", "training"], 120
        ),
    }


def install(wheels: list[Path], environment: dict[str, str]) -> None:
    """Puts the kit and the project in SITE, and SITE on the path. The node's own Python is left as it is."""
    shutil.rmtree(SITE, ignore_errors=True)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), environment.get("PYTHONPATH")]))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-cache-dir"]
    with tempfile.TemporaryDirectory() as folder:
        for name in SOURCES:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, Path(folder, name))
        for what in (wheels, ["--no-build-isolation", folder]):
            done = subprocess.run([*pip, f"--target={SITE}", *what], env=environment, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"gpu-check: the kit does not install. Is it for this Python?\n{done.stderr[-2000:]}")


def require_packages(environment: dict[str, str]) -> None:
    script = f"import importlib.util as u; print(*(name for name in {NEEDED} if not u.find_spec(name)), sep=', ')"
    # Away from the repository, whose own folder would pass for the installed package.
    if missing := subprocess.check_output([sys.executable, "-P", "-c", script], env=environment, text=True).strip():
        sys.exit(
            f"gpu-check: this Python lacks {missing}. On a machine with a network, run `run/gpu-kit` (with "
            "`--complete` if numpy or its kin are lacking), and bring the folder gpu-kit here."
        )


def on_stand_in(environment: dict[str, str], interpret: bool) -> dict[str, str]:
    sys.path.append(str(ROOT / "tests"))
    from stand_in import StandIn

    with patch.dict(os.environ, environment):
        return environment | StandIn(interpret=interpret).environment


def perform(part: Part, seconds: float, environment: dict[str, str]) -> Outcome:
    began = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        options = {"stdout": output, "stderr": subprocess.STDOUT, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *part.words], cwd=ROOT, env=environment, **options)
        try:
            result = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            result = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.read().splitlines()
    return Outcome(result, time.monotonic() - began, "\n".join(lines[-200:]))


def table(outcomes: dict[str, Outcome]) -> str:
    rows = [f"| {name} | {outcome.result} | {outcome.seconds:.0f} |" for name, outcome in outcomes.items()]
    return "\n".join(["| Part | Result | Seconds |", "| --- | --- | --- |", *rows])


def report(machine: str, chosen: dict[str, Part], outcomes: dict[str, Outcome]) -> str:
    sections = [
        f"## {name}: {chosen[name].about}\n\n```\n{outcome.output}\n```"
        for name, outcome in outcomes.items()
        if outcome.output
    ]
    return "\n\n".join(["# GPU check", machine, table(outcomes), *sections]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="run/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts(False)))
    parser.add_argument("--minutes", type=float, help="the time for all parts together; by default no limit")
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-report.md", help="by default, gpu-report.md")
    parser.add_argument("--stand-in", action="store_true", help="rehearses at tiny sizes, on the tests' stand-in card")
    given = parser.parse_args()
    deadline = time.monotonic() + 60 * (given.minutes or float("inf"))
    known = parts(given.stand_in)
    if unknown := set(given.parts) - set(known):
        parser.error(f"there is no part {unknown.pop()}")
    # Without the working directory on the path, an installed kit is not hidden by the repository's own folders.
    environment = os.environ | {"TEST_ON_CARD": "1", "PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "run"), os.environ.get("PYTHONPATH")]))
    if wheels := sorted(ROOT.glob("gpu-kit/*.whl")):
        install(wheels, environment)
    require_packages(environment)

    def environment_of(name: str) -> dict[str, str]:
        return on_stand_in(environment, interpret=name == "kernels") if given.stand_in else environment

    described = subprocess.run(
        [sys.executable, "-c", DESCRIBE], env=environment_of(""), stdout=subprocess.PIPE, text=True
    )
    if described.returncode:
        return 2
    machine = described.stdout.strip() + " **This is a rehearsal: its times mean nothing.**" * given.stand_in
    print(machine)
    chosen = {name: known[name] for name in given.parts or known}
    outcomes = dict.fromkeys(chosen, Outcome("not reached"))
    for name, part in chosen.items():
        left = deadline - time.monotonic()
        if left > 15:
            print(f"\n== {name}: {part.about}", flush=True)
            outcomes[name] = perform(part, min(part.seconds, left), environment_of(name))
            print(outcomes[name].output, flush=True)
        given.output.write_text(report(machine, chosen, outcomes))
    print(f"\n{table(outcomes)}\n\nWrote {given.output}")
    return int(any(outcome.result != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
