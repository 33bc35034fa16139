"""Takes a step of a shipped model in each precision, and prints its error against the CPU as JSON.

On the stand-in with `interpret`, every kernel is the real Triton one, and passes its self-test first.
"""

import json
import sys

import torch

from esmdriver import registry
from esmdriver.clock import Calendar
from esmdriver.component import Setup
from esmkernels.precision import torch_precision


def frames(kind, device, precision):
    component = registry.component_class(kind)
    settings = component.Settings(type=kind, weights=f"builtin:{kind}-demo")
    model = component(settings, Setup(Calendar(), 0, 0, device, precision))
    with torch_precision(precision, device):
        return model.emulator.pack(model.sample_step(), model.emulator.fields).cpu(), model.emulator


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    kind, *precisions = sys.argv[1:]
    expected, emulator = frames(kind, torch.device("cpu"), "float32")
    errors = {}
    for precision in precisions:
        got, _ = frames(kind, torch.device("cuda", 0), precision)
        errors[precision] = float(((got - expected) / emulator.tendency_std)[:, :, emulator.wet].square().mean().sqrt())
    print(json.dumps(errors))
