"""Times esmdriver beside its peers, and prints a table.

    python run/bench.py [--device cuda] [--quick | --tiny] [SECTION...]

Both sides get the same inputs, cores and allocator settings, and must give the same result. Times are the best of
several, after a warm-up that is timed separately.
"""

import argparse
import logging
import os
import sys

# Under glibc's defaults every large tensor is faulted in anew, which nearly doubles the peer's time.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}

if __name__ == "__main__":
    if not os.environ.items() >= ALLOCATOR.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ALLOCATOR)

    import torch

    from benchmarks import (
        archives,
        commands,
        common,
        driver,
        emulators,
        experiments,
        external,
        glorys,
        gradients,
        host,
        network,
        operations,
        published,
        published_run,
        recipes,
        scores,
        whole_run,
    )
    from esmdriver.rundir.directory import describe_platform
    from esmkernels.threads import CORES

    sections = {
        "halo": operations.halos,
        "statistics": operations.ensemble_statistics,
        "regridding": operations.regridding,
        "network": network.calls,
        "training": network.training_step,
        "gradients": gradients.of_a_step,
        "oceanflow": emulators.oceanflow,
        "phyoceancast": emulators.phyoceancast,
        "twenty": emulators.twenty,
        "recipes": recipes.needs,
        "loading": recipes.loading,
        "run": whole_run.against_peer,
        "headline": whole_run.headline,
        "era5": whole_run.headline_from_files,
        "score": scores.campaign,
        "host": host.work,
        "writing": driver.writing,
        "startup": driver.startup,
        "streaming": archives.streaming,
        "opening": archives.opening,
        "glorys": glorys.preparing,
        "processes": driver.processes,
        "growth": driver.growth,
        "external": external.models,
        "dlesym": published.dlesym_calls,
        "earth2studio": published_run.ocean,
        "commands": commands.everything,
        "experiments": experiments.features,
        "sensitivity": experiments.sensitivities,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quick", action="store_true", help="only the paper's sizes")
    parser.add_argument("--tiny", action="store_true", help="sizes at which only the benchmarks' own code is tested")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()}")
    logging.getLogger("esmdriver").propagate = False  # fme gives the root logger a handler.
    print(f"{CORES} cores; {describe_platform(options.device)}")
    for name in options.sections or sections:
        print(f"\n{name}: {sections[name].__doc__}", flush=True)
        sections[name](common.Options(options.device, options.quick or options.tiny, options.tiny))
