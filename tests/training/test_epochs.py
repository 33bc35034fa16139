"""The plan of a training's epochs."""

from esmdriver.namelist.training import TrainSettings
from esmdriver.training.epochs import plan_epochs


def test_progress_counts_the_calls_of_each_stages_rollouts():
    stages = [{"epochs": 2, "calls": 1}, {"epochs": 1, "calls": 10}]
    settings = TrainSettings(
        directory="train",
        data="data.zarr",
        years={"train": [2001, 2002], "validate": [2003, 2003]},
        batch=4,
        stages=stages,
    )
    epochs = plan_epochs(settings, available=[20, 12])
    assert [epoch.calls_before(epoch.first_step) for epoch in epochs] == [0, 5, 10]
    assert epochs[-1].calls_before(13) == 40
