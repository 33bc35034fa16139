"""The namelist of a training."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo, WithJsonSchema, model_validator
from torch.utils.checkpoint import checkpoint

from esmdriver import registry
from esmdriver.namelist import text
from esmdriver.namelist.prepare import PrepareSettings
from esmdriver.namelist.schema import ComputeSettings, Namelist, calendar_in
from esmdriver.namelist.values import ComponentSettings, LocalPath, Location, Settings, Several, validate


class Stage(Settings):
    """Some epochs with one length of rollout and one schedule of the learning rate."""

    epochs: int = Field(ge=1, le=100_000, description="its length, at most 100,000")
    part: str | None = Field(None, description="what it trains, for a model that has parts")
    calls: int = Field(1, ge=1, description="the length of the rollout that the loss is taken over")
    rate: float = Field(
        5e-4,
        gt=0,
        description="AdamW's peak rate, after a short warm-up; 0.001 for oceanflow and phyoceancast",
    )
    decay: Literal["cosine", "root"] = Field(
        "cosine",
        description="the rate then falls as a cosine, or as one over the root of the step; `root` for phyoceancast",
    )
    samples: int | None = Field(None, ge=1, description="in each of its epochs, in place of `train.samples`")
    score: Literal["last", "all"] = Field("last", description="which calls the loss counts")
    recompute: bool = Field(True, description="gradient checkpointing")
    average: bool = Field(
        False,
        description="averages the weights from its second epoch; on for phyoceancast, and dlesym's later stages",
    )

    def scores(self, call: int) -> bool:
        """Returns whether the loss counts a call of the rollout."""
        return self.score == "all" or call == self.calls - 1

    def call(self, function: Callable[..., Any], *given: Any) -> Any:
        """Calls a function. With `recompute`, what it works out on the way is not kept for the backward pass."""
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(function, *given, use_reentrant=False, preserve_rng_state=False)
        return function(*given)


class Rollout(Settings):
    """Validation by ensembles that run freely."""

    calls: int = Field(ge=1, description="its length, in the model's steps")
    members: int = Field(4, ge=2, description="of each ensemble")
    starts: int = Field(8, ge=1, description="in the validation years")
    every: int = Field(1, ge=1, description="epochs between them; a stage also ends with one")


class Years(Settings):
    """The years of the data that are trained on, and those that are validated on."""

    train: tuple[int, int] = Field(description="the first and the last")
    validation: tuple[int, int] = Field(alias="validate", description="the first and the last")

    @model_validator(mode="after")
    def _check_years(self) -> Self:
        first_train, last_train = self.train
        first_validation, last_validation = self.validation
        are_ordered = first_train <= last_train and first_validation <= last_validation
        are_apart = last_train < first_validation or last_validation < first_train
        if not are_ordered or not are_apart:
            raise ValueError("'train' and 'validate' each give a first and a last year, and must not overlap")
        return self


class TrainSettings(Settings):
    """The data, the stages and the optimiser of a training."""

    directory: LocalPath = Field(description="for the weights, the checkpoint and the losses")
    data: Several[Location] = Field(min_length=1, description="one training set or several")
    years: Years = Field(description="to train on, and to validate on")
    stages: list[Stage] = Field(min_length=1, max_length=100, description="in order")
    about: str | None = Field(
        None, description="what the weights say of themselves in every output; by default, what the data say"
    )
    weights: Location | None = Field(None, description="to fine-tune, with their normalisation")
    batch: int = Field(8, ge=1, description="samples in a step, over all processes")
    micro_batch: int | None = Field(
        None,
        ge=1,
        description="samples computed together; by default 1 on a CPU, and a process's share on a GPU",
    )
    samples: int | None = Field(None, ge=1, description="in an epoch; by default all")
    validation_samples: int = Field(64, ge=1, description="in a validation")
    rollout: Rollout | None = Field(None, description="validation by free-running ensembles")
    balance_after: int = Field(
        0,
        ge=0,
        description="after this epoch a term weighs 0.001 over its validation loss; 0 is never; 10 for dlesym",
    )
    clip: float = Field(
        0,
        ge=0,
        description="adaptive gradient clipping; 0 for none; 0.05 for dlesym",
    )
    ema: float = Field(0.999, ge=0, lt=1, description="the moving average's decay")
    weight_decay: float = Field(0, ge=0, description="AdamW's; 0.01 for phyoceancast")
    seed: int = Field(0, ge=0, lt=2**32, description="of the first weights, the samples' order and the noise")

    def take_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Fills in the keys that the namelist left out, among those that differ by model.

        `defaults` is shaped like this section. Its last stage serves for all later ones.
        """
        stages = defaults.get("stages", [{}])
        _fill(self, defaults, ("balance_after", "clip", "weight_decay"))
        for number, stage in enumerate(self.stages):
            _fill(stage, stages[min(number, len(stages) - 1)], ("rate", "decay", "average"))


def _fill(settings: Settings, defaults: Mapping[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        if key in defaults and key not in settings.model_fields_set:
            settings.__dict__[key] = defaults[key]  # Settings are frozen.


def _recipe(given: Any, info: ValidationInfo) -> ComponentSettings:
    if not isinstance(given, Mapping) or not isinstance(given.get("type"), str):
        raise ValueError("this must be a mapping with a 'type'")
    component = registry.component_class(given["type"])
    if not hasattr(component, "Learner"):
        raise ValueError(f"a component of type '{given['type']}' cannot be trained")
    return component.Recipe.model_validate(given, context=info.context)


AnyRecipe = Annotated[
    ComponentSettings, PlainValidator(_recipe), PlainSerializer(Settings.resolved), WithJsonSchema({})
]


class TrainingSettings(Settings):
    """`train` needs `model` and `train`. `prepare` needs its own section, and mostly `model`."""

    model: AnyRecipe | None = Field(None, description="an emulator's `type`, and its recipe")
    prepare: PrepareSettings | None = None
    train: TrainSettings | None = None
    compute: ComputeSettings = ComputeSettings()

    @model_validator(mode="after")
    def _defaults_of_the_model(self) -> Self:
        if self.train:
            self.train.take_defaults(getattr(self.model, "TRAINING", {}))
        return self


def load(namelist: Namelist, overrides: Iterable[str] = ()) -> TrainingSettings:
    """Returns the settings of a training, or of a preparation that is not a run's."""
    tree = text.read(namelist, overrides)
    return validate(TrainingSettings, tree, calendar_in(tree, "prepare"))


def with_averages(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a training's stored namelist. Where that has no `average`, all stages but the first average."""
    stages = [{"average": number > 0} | stage for number, stage in enumerate(stored["train"]["stages"])]
    return {**stored, "train": stored["train"] | {"stages": stages}}
