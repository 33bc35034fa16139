"""The page of a training."""

import itertools
import json

import numpy as np
import yaml

from esmdriver.analysis.report import charts
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, INK
from esmdriver.errors import InputError
from esmdriver.rundir.directory import RunDirectory


def page(directory: RunDirectory) -> Page:
    try:
        epochs = json.loads((directory.path / "losses.json").read_bytes())
    except FileNotFoundError:
        raise InputError(f"The training in {directory.path} has not finished an epoch yet.") from None
    balanced = directory.provenance["namelist"]["train"].get("balance_after")

    def measure(epoch: dict) -> tuple:
        return epoch.get("stage"), epoch["calls"], bool(balanced) and epoch["epoch"] > balanced

    stages = [list(own) for _, own in itertools.groupby(epochs, measure)]
    pictures = [_losses(stages[first : first + 4]) for first in range(0, len(stages), 4)]
    if rollouts := [epoch for epoch in epochs if "rollout" in epoch]:
        pictures.append(_rollouts(rollouts))
    leg = directory.provenance["legs"][-1]
    return Page(
        directory.path.name,
        f"{len(epochs)} epochs of training, on {leg['platform']['device']}",
        [] if leg["outcome"] == "finished" else ["This training has not finished."],
        sections={"Training": pictures},
        appendix={"Namelist": yaml.safe_dump(directory.provenance["namelist"], sort_keys=False, allow_unicode=True)},
    )


def _losses(stages: list[list[dict]]) -> Picture:
    figure, panels = charts.row(len(stages))
    for axes, stage in zip(panels, stages):
        for key, colour in (("train", INK), ("validate", ACCENT)):
            losses = np.array([epoch.get(key) for epoch in stage], float)
            axes.plot(
                [epoch["epoch"] for epoch in stage],
                losses,
                color=colour,
                label=key,
                marker="o" * (len(stage) < 20) or None,
                ms=3,
            )
        axes.set(
            xlabel="epoch", title=", ".join(filter(None, [stage[0].get("part"), f"rollouts of {stage[0]['calls']}"]))
        )
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.grid(True)
    charts.legend(figure, panels)
    return Picture.of("Loss", "The loss changes its meaning with each stage, and when its terms are balanced.", figure)


def _rollouts(epochs: list[dict]) -> Picture:
    """The first few channels, as the last validation saw them."""
    last = epochs[-1]["rollout"]
    channels = list(last["rmse"])[:4]
    figure, panels = charts.row(len(channels))
    for axes, channel in zip(panels, channels):
        for key, colour, style in (("rmse", ACCENT, "-"), ("spread", ACCENT, "--"), ("crps", INK, "-")):
            axes.plot(
                last["days"], np.array(last[key][channel], float), style, color=colour, label=key, marker="o", ms=3
            )
        axes.set(xlabel="lead (days)", title=channel, ylim=(0, None))
        axes.grid(True)
    charts.legend(figure, panels)
    return Picture.of("Rollouts", f"On the validation years, after epoch {epochs[-1]['epoch']}.", figure)
