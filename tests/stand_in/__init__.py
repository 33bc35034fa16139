"""A stand-in for a CUDA card, so that the GPU path runs in tests on any machine.

Its tensors are CPU tensors that say they are on a card. It computes at once, but keeps account of the order that a card
would guarantee, and fails where a card would fail or could give a wrong answer. It says nothing about speed.

    python tests/stand_in -m esmdriver demo
    python tests/stand_in --cards 4 --broken conv:wrong -m esmdriver run case.yaml

| Module | Stands in for |
| --- | --- |
| `card` | devices, memory and streams, and the rules for using them |
| `tensors` | torch's operations |
| `graphs` | CUDA graphs |
| `cuda` | the rest of `torch.cuda`, NCCL, and ONNX Runtime's CUDA provider |
| `kernels`, `interpreter` | Triton's launcher, and the card's arithmetic |
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class StandIn:
    """The settings for a process on the stand-in, which its children inherit, and what they did."""

    log: Path | None = None
    cards: int = 1
    interpret: bool = False  # Runs the real Triton kernels, slowly, in place of their CPU twins.
    broken: str = ""  # Such as `conv:wrong` or `conv:compile`, or `conv:wrong:1` for card 1 alone.

    @property
    def environment(self):
        """The environment variables that put a new process on the stand-in."""
        paths = [FOLDER / "startup", FOLDER.parent, os.environ.get("PYTHONPATH")]
        settings = dict(vars(self))
        if self.log:
            settings["log"] = str(self.log.resolve())
        return {
            "STAND_IN": json.dumps(settings),
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.cards))),
            "TEST_ON_CARD": "1",
            "TRITON_INTERPRET": "1",
            "PYTORCH_JIT": "0",  # TorchScript's operations would pass it by.
        }

    def events(self, kind):
        """Returns the logged texts of one kind: `fault`, `stall`, `capture`, `replay`, `kernel` or `nccl`."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [text for logged_kind, text in map(json.loads, lines) if logged_kind == kind]


def install():
    """Puts this process on the stand-in, for good."""
    from stand_in import cuda, kernels, tensors

    cuda.install()
    kernels.install()
    tensors.install()
