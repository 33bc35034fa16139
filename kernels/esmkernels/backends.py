"""Picks an operation's back end by the device of its input."""

from importlib import import_module
from types import ModuleType

import torch


class KernelError(RuntimeError):
    """A GPU kernel disagrees with its reference."""


def backend(name: str, like: torch.Tensor) -> ModuleType:
    """The module that implements `name` there. A GPU back end must first match the reference on that card."""
    if not like.is_cuda:
        return import_module(f"esmkernels.cpu.{name}")
    import_module("esmkernels.gpu.selftest").require(name, like.device)
    return import_module(f"esmkernels.gpu.{name}")
