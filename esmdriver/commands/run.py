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
    """Starts a run, continues it, or extends it to a later stop. `overrides` are `KEY=VALUE`, as after `--set`.

    Raises `InputError` for a wrong namelist or input, `Stopped` if the run stopped early with a restart, and `RunError`
    if it failed. The wall time counts from `began`, a reading of `time.monotonic()`, or else from this call.
    """
    began, settings = began or time.monotonic(), load(namelist, overrides := list(overrides))
    stopper = Stopper(settings.compute.walltime, began)
    with stopper.listening():
        if isinstance(settings, CampaignSettings):
            from esmdriver.runtime.campaign import run_campaign

            run_campaign(settings, stopper, began)
        else:
            with communicator_for(
                settings, min(settings.compute.processes or 1, settings.ensemble.members), _assist
            ) as communicator:
                run_leg(settings, communicator, stopper, CaseOptions(partial=overrides_the_stop(namelist, overrides)))
    return open_run(settings.run.directory)


def _assist(namelist: Namelist, communicator: Communicator, stopper: Stopper) -> None:
    run_leg(load_case(namelist), communicator, stopper, CaseOptions(partial=True))
