"""The example `benchmark` from the command line."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import era5, fme_case
from benchmarks.common import Options, have, process, row, show
from esmdriver.commands.init import example_path

BACKGROUND = ("reading forcing", "writing history", "writing restarts")
TINY = ("components.ocean.grid=hpx4", "components.ocean.widths=[8, 8]")


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak: float  # In GB, on the host.
    provenance: dict

    @property
    def parts(self) -> dict[str, float]:
        return self.provenance["legs"][0]["seconds"]

    @property
    def stepping(self) -> float:
        return sum(value for part, value in self.parts.items() if part not in (*BACKGROUND, "setting up"))

    def describe(self) -> str:
        card = self.provenance["legs"][0].get("gpu_bytes")
        memory = f"{self.peak:.1f} GB on the host" + ("" if card is None else f" and {card / 1e9:.1f} GB on the card")
        avoided = ", ".join(self.provenance["reference_kernels"])
        kernels = f", with plain torch for {avoided}" if avoided else ""
        return f"in {self.provenance['numerics']['ocean']['precision']}{kernels}; peak {memory}"


def command(verb: str, overrides: tuple[str, ...], folder: str, example: str, module: str) -> tuple[float, float]:
    settings = [word for override in ("run.directory=run", *overrides) for word in ("--set", override)]
    return process("-m", module, verb, example_path(example), *settings, folder=folder)


def ours(*overrides: str, example: str = "benchmark", module: str = "esmdriver") -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = command("run", overrides, folder, example, module)
        return Measured(seconds, peak, json.loads(Path(folder, "run/provenance.json").read_text()))


def _on(options: Options) -> tuple[str, ...]:
    return f"compute.device={options.device}", *(TINY if options.tiny else ())


def against_peer(options: Options) -> None:
    """paper size with monthly output, from the shell; seconds for each member and call, from two lengths of run"""
    members, lengths = (10, (4, 44)) if options.gpu else (4, (2, 8))

    def both_lengths(*overrides: str) -> list[tuple[float, float]]:
        given = *_on(options), f"ensemble.members={members}", *overrides
        runs = [ours(*given, f"run.length={8 * calls}d") for calls in (1, *lengths)]  # The first fills the caches.
        return [(run.seconds, run.peak) for run in runs[1:]]

    def each_call(runs: list[tuple[float, float]]) -> float:
        return (runs[1][0] - runs[0][0]) / (members * (lengths[1] - lengths[0]))

    own, others = both_lengths(), []
    if not options.tiny and have("fme"):
        name = "fme"
        for calls in lengths:
            with tempfile.TemporaryDirectory() as folder:
                fme_case.prepare(Path(folder), members, calls)
                others.append(process("-m", "benchmarks.fme_case", Path(folder, "case.yaml")))
    else:
        name, others = "our reference kernels", both_lengths("compute.kernels=reference")
    row(f"{members} members, each further call", each_call(own), {name: each_call(others)})
    note = f"peak {own[1][1]:.1f} GB, against {others[1][1]:.1f} GB"
    row(f"{members} members, {lengths[1]} calls, with start-up", own[1][0], {name: others[1][0]}, note)


def _headline(label: str, options: Options, *overrides: str) -> None:
    whole = options.gpu and not options.tiny
    run = ours(*_on(options), *overrides, *([] if whole else ["run.length=32d"]))
    note = run.describe()
    if not options.gpu:  # On a GPU, the parts' times are those of queueing its work.
        outside = 1 - run.parts["model: ocean"] / (
            run.stepping - run.parts["restarts"] - run.parts["waiting for output"]
        )
        note += f"; outside the model {outside:.1%} of stepping"
    parts = ", ".join(f"{part} {show(value)}" for part, value in run.parts.items())
    row(label, run.seconds, {}, f"{note}; {show(run.stepping)} after setting up\n    {parts}")


def headline(options: Options) -> None:
    """50 members at paper size with monthly statistics, under the climatology: 5 years on a GPU, 32 days on a CPU"""
    if options.gpu:
        row("one step, which compiles the kernels", ours(*_on(options), "run.length=8d").seconds, {})
    _headline("the whole command", options)


def headline_from_files(options: Options) -> None:
    """the same under a year of compressed 6-hourly files at 0.25 degrees, which repeats, and under a cache of them"""
    with tempfile.TemporaryDirectory() as folder:
        # The year's last total of radiation is in the next January's file.
        files = era5.write_months(Path(folder, "era5"), "2019-01", 13, rows=37 if options.tiny else 721)
        forcing = *era5.as_forcing(files), "components.atmosphere.cycle=[2019, 2019]"
        _headline("from the files", options, *forcing)
        cache, length = Path(folder, "cache.zarr"), "5y" if options.gpu and not options.tiny else "32d"
        preparing = *_on(options), *forcing, f"prepare.output={cache}", f"run.length={length}", "compute.device=cpu"
        row("`prepare` of a cache", command("prepare", preparing, folder, "benchmark", "esmdriver")[0], {})
        _headline("from the cache", options, *era5.as_forcing(str(cache)))
