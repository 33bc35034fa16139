"""`exported`: any ocean or atmosphere that was saved as ONNX, as its card describes it."""

from dataclasses import replace

from esmcomponents.external import card_files
from esmcomponents.external.card import Card, read_card
from esmcomponents.external.described import Described, DescribedSettings
from esmcomponents.external.session import Session, model_files
from esmdriver import files
from esmdriver.component import Setup
from esmdriver.errors import InputError


class Exported(Described):
    """Your own model, exported to ONNX and described by a `card`. It needs the extra `esmdriver[onnx]`.

    Its state is the latest frames of the card's `fields`.
    """

    class Settings(DescribedSettings):
        pass

    def __init__(self, settings: Settings, setup: Setup) -> None:
        card = read_card(settings.card)
        session = Session(_model_of(card, settings.card), setup.device, setup.plain_precision)
        super().__init__(settings, setup, card, files.checksum_of(card.resolved() | {"about": None}), session)
        self.spec = replace(self.spec, differentiable=False)

    @classmethod
    def fetch(cls, settings: Settings) -> list[str]:
        """Downloads the files that the card names, and returns a line about each."""
        card = read_card(settings.card)
        return card_files.fetch([*card.files(), *model_files(_model_of(card, settings.card))])


def _model_of(card: Card, path: str) -> str:
    """Returns the card's ONNX model, and refuses a card for a torch module."""
    if not card.onnx or card.weights or card.entry or card.noise is not None:
        raise InputError(
            f"{path}: 'type: exported' needs the key 'onnx'. The keys 'weights', 'entry' and 'noise' are only for a "
            "torch module, whose type is the name that you register it under."
        )
    return card.onnx
