"""Weights: one safetensors file that also says what model it is and what it was trained on. Loading runs no code."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from esmdriver import files, hub, registry
from esmdriver.errors import InputError, one_line, require_format

FORMAT = 1


@dataclass(frozen=True)
class Weights:
    """The content of a weights file: a model's tensors, and what it says of itself."""

    location: str
    checksum: str
    tensors: dict[str, Tensor]
    model: dict[str, Any]  # The model's own description of itself.
    about: str
    training: dict[str, Any]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns a model's failure to build itself from these weights, in this block, into one error."""
        try:
            yield
        except (KeyError, TypeError, ValueError, RuntimeError, MemoryError) as error:
            raise InputError(
                f"{self.location} does not fit its own description: {one_line(error, limit=300)}"
            ) from error


def save(path: Path, kind: str, tensors: Mapping[str, Tensor], model: Any, about: str, training: Any) -> None:
    """Writes the weights of a model of the type `kind`, with its description and that of its training."""
    card = {"format": FORMAT, "type": kind, "model": model, "about": about, "training": training}
    write(path, tensors, card)


def write(path: Path, tensors: Mapping[str, Tensor], card: Any) -> None:
    """Writes tensors as safetensors, with a `card` of anything that JSON can hold."""
    content = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    with files.replacing(path) as aside:
        aside.write_bytes(safetensors.torch.save(content, {"esmdriver": json.dumps(card)}))


def read(location: str) -> tuple[dict[str, Tensor], Any, str]:
    """Returns the tensors, the card and the checksum of a file that `write` made."""
    try:
        with _opened(location) as file:
            tensors, metadata, checksum = _content(file, location)
    except (OSError, ImportError, ValueError) as error:
        raise InputError(f"Cannot read the weights {location}: {getattr(error, 'strerror', None) or error}.") from None
    try:
        card = json.loads(metadata["esmdriver"])
        require_format(card["format"], FORMAT, location)
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{location} holds tensors but no description of a model. `esmdriver train` writes one."
        ) from None
    return tensors, card, checksum


@contextmanager
def _opened(location: str) -> Iterator[BinaryIO]:
    """Opens a file on this machine, or a temporary copy of one at a URL."""
    path = str(hub.local_file(location)) if hub.is_on_hub(location) else registry.locate(location)
    with ExitStack() as stack:
        if files.is_url(path):
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            with fsspec.open(path, expand=False) as remote:
                shutil.copyfileobj(remote, copy)
            copy.flush()
            path = copy.name
        yield stack.enter_context(open(path, "rb"))


def _content(file: BinaryIO, location: str) -> tuple[dict[str, Tensor], Any, str]:
    """Returns a file's tensors, metadata and checksum.

    The library checks the file, and gives tensors that are mapped onto it. Those would change if it were overwritten,
    so each is read into memory of its own.
    """
    start = file.read(9)
    try:
        with safe_open(file.name, "pt") as mapped:
            names = mapped.keys()
            tensors = {name: torch.empty_like(mapped.get_tensor(name)) for name in names}
    except SafetensorError as error:
        pickled = start.startswith((b"PK", b"\x80")) and start[8:] != b"{"
        cure = "Pickled checkpoints are never loaded, because they can run code." if pickled else "Put back a copy."
        raise InputError(f"{location} is not a whole safetensors file ({error}). {cure}") from None
    file.seek(0)
    head = file.read(8 + int.from_bytes(start[:8], "little"))
    header = json.loads(head[8:])
    checksum = hashlib.sha256(head)
    for name in sorted(tensors, key=lambda name: header[name]["data_offsets"]):  # They follow on with no gaps.
        content = tensors[name].view(-1).view(torch.uint8).numpy().data
        if file.readinto(content) != len(content):  # type: ignore[attr-defined]
            raise OSError("it was cut short while it was being read")
        checksum.update(content)
    return tensors, header.get("__metadata__"), checksum.hexdigest()


def load(location: str, kind: str) -> Weights:
    """Reads the weights of a model of the type `kind` from a path, the hub, a URL or `builtin:NAME`."""
    tensors, card, checksum = read(location)
    if card.get("type") != kind:
        raise InputError(f"{location} holds {card.get('type', 'a training checkpoint')}, not weights for {kind}.")
    return Weights(location, checksum, tensors, card["model"], card["about"], card["training"])
