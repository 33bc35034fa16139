"""Writes the weights of a finished training, with an account of how they were trained."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from esmdriver import weights
from esmdriver.errors import InputError
from esmdriver.namelist.training import TrainingSettings, TrainSettings
from esmdriver.training.data import TrainingSet
from esmdriver.training.learner import Learner
from esmdriver.training.trainer import Trainer


def require_own_weights(path: Path, learner: Learner) -> None:
    """Raises an `InputError` if the path holds anything but the learner's weights.

    A finished training writes its weights again, for their description, and must not replace any others.
    """
    if not path.exists():
        return
    with suppress(InputError):
        found, _, _ = weights.read(str(path))
        own = learner.module.state_dict()
        if found.keys() == own.keys() and all(found[key].equal(own[key].cpu()) for key in own):
            return
    raise InputError(f"{path} exists, and is not this training's weights. Move it away.")


def save_weights(
    path: Path, settings: TrainingSettings, data: TrainingSet, trainer: Trainer, start: weights.Weights | None
) -> None:
    """Writes the trainer's module as it is now. `start` is what it was fine-tuned from, if anything."""
    assert settings.model and settings.train
    comments = {Path(archive.origin).name: archive.headers[0].attrs.get("comment", "") for archive in data.archives}
    training: dict[str, Any] = {"data": comments}
    for key, value in settings.train.resolved().items():
        if key not in ("directory", "data", "about"):
            training[key] = value
    if start:
        training["weights"] = {"sha256": start.checksum, "training": start.training}
    training["validation_loss"] = trainer.curve[-1]["terms"]
    weights.save(
        path,
        kind=settings.model.type,
        tensors=trainer.learner.module.state_dict(),
        model=trainer.learner.describe(),
        about=settings.train.about or _default_about(settings.model.type, settings.train, comments, start),
        training=training,
    )


def _default_about(kind: str, train: TrainSettings, comments: dict[str, str], start: weights.Weights | None) -> str:
    """A description made from what each store says of itself, in its `comments`."""
    first, last = train.years.train
    about = f"The emulator {kind}, trained on {', '.join(comments)}, {first} to {last}."
    distinct_comments = dict.fromkeys(comments.values())
    if origin := " ".join(distinct_comments).strip():
        about += f" The data say: {origin}"
    if start:
        about += f" It was fine-tuned from: {start.about}"
    return about
