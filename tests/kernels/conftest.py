import pytest
import torch

from esmkernels import backends
from stand_in.interpreter import patch_interpreter


@pytest.fixture
def triton_device(monkeypatch):
    """Without a GPU, the public operations are pointed at the Triton kernels, which run in the interpreter."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return torch.device("cuda")
    from triton.runtime import interpreter

    patch_interpreter(interpreter)
    monkeypatch.setattr(backends, "kernel_name", lambda operation, device: f"gpu.{operation}")
    return torch.device("cpu")
