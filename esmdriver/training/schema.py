"""The namelist of a training."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo, WithJsonSchema, model_validator
from torch.utils.checkpoint import checkpoint

from esmdriver import registry
from esmdriver.namelist import text
from esmdriver.namelist.schema import ComputeSettings, Namelist, calendar_in
from esmdriver.namelist.values import ComponentSettings, LocalPath, Location, Settings, Several, validate
from esmdriver.preparation.schema import PrepareSettings


class Stage(Settings):
    epochs: int = Field(ge=1)
    part: str | None = None
    calls: int = Field(1, ge=1)
    rate: float = Field(5e-4, gt=0)
    decay: Literal["cosine", "root"] = "cosine"
    samples: int | None = Field(None, ge=1)
    score: Literal["last", "all"] = "last"
    recompute: bool = True
    average: bool | None = None

    def scores(self, call: int) -> bool:
        return self.score == "all" or call == self.calls - 1

    def call(self, function: Callable[..., Any], *given: Any) -> Any:
        """With `recompute`, what the function works out on the way is not kept for the backward pass."""
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(function, *given, use_reentrant=False, preserve_rng_state=False)
        return function(*given)


class Rollout(Settings):
    calls: int = Field(ge=1)
    members: int = Field(4, ge=2)
    starts: int = Field(8, ge=1)
    every: int = Field(1, ge=1)


class Years(Settings):
    train: tuple[int, int]
    validation: tuple[int, int] = Field(alias="validate")

    @model_validator(mode="after")
    def _apart(self) -> Self:
        (a, b), (c, d) = self.train, self.validation
        if a > b or c > d or max(a, c) <= min(b, d):
            raise ValueError("'train' and 'validate' each give a first and a last year, and must not overlap")
        return self


class TrainSettings(Settings):
    directory: LocalPath
    data: Several[Location] = Field(min_length=1)
    years: Years
    stages: list[Stage] = Field(min_length=1)
    about: str | None = None
    weights: Location | None = None
    batch: int = Field(8, ge=1)
    micro_batch: int | None = Field(None, ge=1)
    samples: int | None = Field(None, ge=1)
    validation_samples: int = Field(64, ge=1)
    rollout: Rollout | None = None
    balance_after: int | None = Field(None, ge=0)
    clip: float = Field(0.05, ge=0)
    ema: float = Field(0.999, ge=0, lt=1)
    weight_decay: float = Field(0, ge=0)
    seed: int = Field(0, ge=0, lt=2**32)


def _recipe(given: Any, info: ValidationInfo) -> ComponentSettings:
    if not isinstance(given, Mapping) or not isinstance(given.get("type"), str):
        raise ValueError("this must be a mapping with a 'type'")
    if not hasattr(component := registry.component_class(given["type"]), "Learner"):
        raise ValueError(f"a component of type '{given['type']}' cannot be trained")
    return component.Recipe.model_validate(given, context=info.context)


AnyRecipe = Annotated[
    ComponentSettings, PlainValidator(_recipe), PlainSerializer(Settings.resolved), WithJsonSchema({})
]


class TrainingSettings(Settings):
    """`train` needs `model` and `train`. `prepare` needs its own section, and mostly `model`."""

    model: AnyRecipe | None = None
    prepare: PrepareSettings | None = None
    train: TrainSettings | None = None
    compute: ComputeSettings = ComputeSettings()

    @model_validator(mode="after")
    def _defaults_of_the_model(self) -> Self:
        if self.train and self.train.balance_after is None:
            self.train.__dict__["balance_after"] = getattr(self.model, "BALANCE_AFTER", 0)
        return self


def load(namelist: Namelist, overrides: Iterable[str] = ()) -> TrainingSettings:
    tree = text.read(namelist, overrides)
    return validate(TrainingSettings, tree, calendar_in(tree, "prepare"))
