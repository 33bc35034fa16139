"""`run`: a namelist's run, campaign or sweep, from wherever it stands."""

import time
from collections.abc import Iterable

from esmdriver.namelist.datasets import with_saved_datasets
from esmdriver.namelist.schema import CampaignSettings, Namelist, SweepSettings, load, load_case, overrides_the_stop
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.launch import communicator_for
from esmdriver.rundir.results import Campaign, Run, Sweep, open_run
from esmdriver.runtime.case import CaseOptions
from esmdriver.runtime.leg import run_leg
from esmdriver.runtime.stopping import Stopper


def run(namelist: Namelist, overrides: Iterable[str] = (), *, began: float | None = None) -> Run | Campaign | Sweep:
    """Starts a run, a campaign or a sweep, continues it, or adds to it. Returns it as `open_run` does.

    `namelist` is the path of a YAML file, or a dictionary with the same sections, in which a source may be an xarray
    dataset. `overrides` are texts `KEY=VALUE`, as after `--set`. The wall time counts from `began`, a reading of
    `time.monotonic()`, or else from this call.

    Raises `InputError` for a wrong namelist or input, `Stopped` if the run stopped early with a restart, and `RunError`
    if it failed.
    """
    began = began or time.monotonic()
    overrides = list(overrides)
    namelist = with_saved_datasets(namelist, overrides)
    settings = load(namelist, overrides)
    partial = overrides_the_stop(namelist, overrides)
    stopper = Stopper(settings.compute.walltime, began)
    with stopper.listening():
        if isinstance(settings, CampaignSettings):
            from esmdriver.runtime.campaign import run_campaign  # A single run need not load dask's glue.

            run_campaign(settings, stopper, began)
        elif isinstance(settings, SweepSettings):
            from esmdriver.runtime.sweep import run_sweep

            run_sweep(settings, stopper, began, partial)
        else:
            processes = min(settings.compute.processes or 1, settings.ensemble.members)
            with communicator_for(settings, processes, _assist) as communicator:
                run_leg(settings, communicator, stopper, CaseOptions(partial=partial))
    return open_run(settings.run.directory)


def _assist(namelist: Namelist, communicator: Communicator, stopper: Stopper) -> None:
    """What each process but the root does."""
    run_leg(load_case(namelist), communicator, stopper, CaseOptions(partial=True))
