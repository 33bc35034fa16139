import hashlib
import tracemalloc
from pathlib import Path

import pytest
import safetensors.torch
import torch

from emulators import built
from esmdriver import registry, weights


def test_tensors_are_those_that_the_library_reads_and_outlive_the_file():
    tensors = {"large": torch.randn(1 << 21), "mask": torch.rand(3, 5) > 0.5, "none": torch.zeros(0, 4)}
    tensors |= {"scalar": torch.tensor(2.5).double(), "half": torch.randn(7).bfloat16()}
    path = Path("weights.safetensors")
    weights.write(path, tensors, {"format": 1})
    content = path.read_bytes()
    tracemalloc.start()  # It sees any copy of the file's bytes, and not torch's own memory.
    read, card, checksum = weights.read(str(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    path.write_bytes(bytes(len(content)))
    torch.testing.assert_close(read, safetensors.torch.load(content), rtol=0, atol=0)
    assert (card, checksum) == ({"format": 1}, hashlib.sha256(content).hexdigest())
    assert peak < len(content) / 10


@pytest.mark.parametrize("kind", ["dlesym", "oceanflow", "phyoceancast"])
def test_a_model_holds_the_stored_seasons_without_a_copy(kind, monkeypatch):
    location = f"builtin:{kind}-demo"
    stored = weights.load(location, kind)
    monkeypatch.setattr(weights, "load", lambda *_: stored)
    mean = built({"type": kind, "weights": location}).emulator.mean
    assert mean.data_ptr() == stored.tensors["centre"].data_ptr()
    assert mean.equal(safetensors.torch.load_file(registry.locate(location))["centre"])
