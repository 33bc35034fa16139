"""What the driver itself costs."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.common import Options, process, row, show
from benchmarks.whole_run import BACKGROUND, ours
from esmdriver.catalogue import example_path

FREE = "benchmarks.free_network"


def host_work(options: Options) -> None:
    """the headline's 5 years and output, with a free network and 2 members, so that a device's share is small"""
    _, _, parts = ours("ensemble.members=2", "compute.device=cpu", module=FREE)
    main = sum(value for part, value in parts.items() if part not in (*BACKGROUND, "setting up"))
    row("stepping, until all is written", main, {}, ", ".join(f"{part} {show(parts[part])}" for part in BACKGROUND))


def writing(options: Options) -> None:
    """every frame of 50 members with a free network, against Zarr alone with the same chunks, codecs and syncing"""
    stream = "history.monthly={variables: [thetao, so], every: 4d, time: instant, members: true, statistics: []}"
    short, long = (
        ours(stream, f"run.length={4 * frames}d", f"compute.device={options.device}", module=FREE)[0]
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
        row(f"run {name}: one step of {members}, to the exit", runs[1][0], {})


def processes(options: Options) -> None:
    """two processes on two cores, against one process on one: the stepping time"""
    cores = sorted(os.sched_getaffinity(0))
    for example, overrides in [("demo", ["run.length=1y"]), ("benchmark", ["run.length=32d", "ensemble.members=4"])]:
        stepping = []
        for count in (1, 2):
            os.sched_setaffinity(0, cores[:count])
            parts = ours(*overrides, f"compute.processes={count}", "compute.device=cpu", example=example)[2]
            stepping.append(sum(value for part, value in parts.items() if part not in (*BACKGROUND, "setting up")))
        os.sched_setaffinity(0, cores)
        row(f"{example} with {', '.join(overrides)}", stepping[1], {"one": stepping[0]})


def growth(options: Options) -> None:
    """the demo's emulator under cycled winds"""
    cycle = f"components.atmosphere.cycle={json.dumps([1982, 1992])}"
    for members, years in options.sizes([(50, 1), (500, 1)], [(5, 5), (5, 50)]):
        _, peak, parts = ours(
            cycle,
            f"ensemble.members={members}",
            f"run.length={years}y",
            f"compute.device={options.device}",
            example="demo",
        )
        stepping = sum(value for part, value in parts.items() if part not in (*BACKGROUND, "setting up"))
        row(
            f"{members} members, {years} years",
            stepping,
            {},
            f"{show(stepping / members / years)} a member-year; peak {peak:.2f} GB",
        )
