"""What the training loop asks of a component."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from esmdriver.namelist.training import Stage
from esmdriver.training.data import Batch
from esmdriver.weights import Weights


class Noise(Protocol):
    """The source of a loss's random numbers, which are the same however a batch is divided."""

    def __call__(self, label: str, *shape: int) -> Tensor:
        """Returns standard normal `(sample, *shape)`. The same label in the same step gives the same values."""


class Learner(Protocol):
    """A trainable component's `Learner`, built from its `Recipe` and the `TrainingSet`.

    For rollouts, the component's `around(module, setup)` makes a model of the module as it is.
    """

    module: nn.Module  # Its state is what the weights file holds.
    terms: list[str]  # The parts of the loss, which the loop can balance.

    def plan(self, stages: Sequence[Stage], start: Weights | None) -> None:
        """Raises an `InputError` unless these stages can be run, from these weights or from none."""

    def window(self, stage: Stage) -> int:
        """Returns the number of records in one sample."""

    def calibrate(self) -> None:
        """Fills the module's buffers, such as normalisation and masks, from the data."""

    def loss(self, batch: Batch, stage: Stage, noise: Noise) -> dict[str, Tensor]:
        """Returns the batch's mean of each of the stage's terms. Parameters that they do not reach are left alone."""

    def describe(self) -> dict[str, Any]:
        """Returns what the component needs to build the module again."""
