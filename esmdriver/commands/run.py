"""`run`: a namelist's run or campaign, from wherever it stands."""

import time
from collections.abc import Iterable

from esmdriver.namelist.schema import CampaignSettings, Namelist, load, load_case, overrides_the_stop
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.launch import communicator_for
from esmdriver.rundir.results import Campaign, Run, open_run
from esmdriver.runtime.case import CaseOptions
from esmdriver.runtime.leg import run_leg
from esmdriver.runtime.stopping import Stopper


def run(namelist: Namelist, overrides: Iterable[str] = (), *, began: float | None = None) -> Run | Campaign:
    """Starts a run or a campaign, continues it, or extends it to a later stop. Returns it as `open_run` does.

    `namelist` is the path of a YAML file, or a dictionary with the same sections. `overrides` are texts `KEY=VALUE`, as
    after `--set`. The wall time counts from `began`, a reading of `time.monotonic()`, or else from this call.

    Raises `InputError` for a wrong namelist or input, `Stopped` if the run stopped early with a restart, and `RunError`
    if it failed.
    """
    began = began or time.monotonic()
    overrides = list(overrides)
    settings = load(namelist, overrides)
    stopper = Stopper(settings.compute.walltime, began)
    with stopper.listening():
        if isinstance(settings, CampaignSettings):
            from esmdriver.runtime.campaign import run_campaign  # A single run need not load dask's glue.

            run_campaign(settings, stopper, began)
        else:
            processes = min(settings.compute.processes or 1, settings.ensemble.members)
            options = CaseOptions(partial=overrides_the_stop(namelist, overrides))
            with communicator_for(settings, processes, _assist) as communicator:
                run_leg(settings, communicator, stopper, options)
    return open_run(settings.run.directory)


def _assist(namelist: Namelist, communicator: Communicator, stopper: Stopper) -> None:
    """What each process but the root does."""
    run_leg(load_case(namelist), communicator, stopper, CaseOptions(partial=True))
