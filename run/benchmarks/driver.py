"""What the driver itself costs."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.common import Options, process, row, show
from benchmarks.whole_run import ours
from esmdriver.commands.init import example_path

FREE = "benchmarks.free_network"


def writing(options: Options) -> None:
    """every frame of 50 members with a free network, against Zarr alone with the same chunks, codecs and syncing"""
    stream = "history.monthly={variables: [thetao, so], every: 4d, time: instant, members: true, statistics: []}"
    short, long = (
        ours(stream, f"run.length={4 * frames}d", f"compute.device={options.device}", module=FREE).seconds
        for frames in (2, 42)
    )
    with tempfile.TemporaryDirectory() as folder:
        alone = [process("-m", "benchmarks.zarr_alone", Path(folder, str(count)), count)[0] for count in (4, 84)]
    size = 80 * 50 * 5 * 49152 * 4
    row(
        f"{size / 1e9:.1f} GB",
        long - short,
        {"zarr alone": alone[1] - alone[0]},
        f"{size / 1e6 / (long - short):.0f} MB/s",
    )


def startup(options: Options) -> None:
    """warm, from the shell"""
    with tempfile.TemporaryDirectory() as folder:
        for label, words in {
            "--help": ["--help"],
            **{f"check {name}": ["check", example_path(name)] for name in ("demo", "benchmark")},
        }.items():
            row(label, min(process("-m", "esmdriver", *words, folder=folder)[0] for _ in range(3)), {})
    for name, members in (("demo", 50), ("benchmark", 1)):
        runs = [
            ours("run.length=8d", f"ensemble.members={members}", f"compute.device={options.device}", example=name)
            for _ in range(2)
        ]
        row(f"run {name}: one step of {members}, to the exit", runs[1].seconds, {})


def processes(options: Options) -> None:
    """two processes on two cores, against one process on one: the stepping time"""
    cores = sorted(os.sched_getaffinity(0))
    for example, overrides in [("demo", ["run.length=1y"]), ("benchmark", ["run.length=32d", "ensemble.members=4"])]:
        stepping = []
        for count in (1, 2):
            os.sched_setaffinity(0, cores[:count])
            run = ours(*overrides, f"compute.processes={count}", "compute.device=cpu", example=example)
            stepping.append(run.stepping)
        os.sched_setaffinity(0, cores)
        row(f"{example} with {', '.join(overrides)}", stepping[1], {"one": stepping[0]})


def growth(options: Options) -> None:
    """the demo's emulator under cycled winds"""
    cycle = f"components.atmosphere.cycle={json.dumps([1982, 1992])}"
    for members, years in options.sizes([(50, 1), (500, 1)], [(5, 5), (5, 50)]):
        run = ours(
            cycle,
            f"ensemble.members={members}",
            f"run.length={years}y",
            f"compute.device={options.device}",
            example="demo",
        )
        row(
            f"{members} members, {years} years",
            run.stepping,
            {},
            f"{show(run.stepping / members / years)} a member-year; peak {run.peak:.2f} GB",
        )
