"""Chooses between an operation's tuned kernel and its plain torch reference.

A kernel is named after its module: `cpu.conv` is numba's 3x3 convolution, and `gpu.conv` is Triton's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import TypeVar

import torch

from esmkernels.names import EVERY_KERNEL

T = TypeVar("T")


class KernelError(RuntimeError):
    """A tuned kernel does not compile, or disagrees with its reference."""


@dataclass
class KernelChoice:
    """The kernels whose reference runs in their place.

    With `may_fall_back`, a kernel that fails joins them. Otherwise its failure is an error.
    """

    disabled: set[str] = field(default_factory=set)
    may_fall_back: bool = False
    failures: dict[str, str] = field(default_factory=dict)  # What went wrong with each kernel that failed.

    def is_disabled(self, kernel: str) -> bool:
        """Returns whether the reference runs in this kernel's place."""
        return kernel in self.disabled or EVERY_KERNEL in self.disabled

    def fall_back(self, kernel: str, error: Exception) -> None:
        """Replaces a failed kernel by its reference from now on, or raises `KernelError` if that is not allowed."""
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = lines[-1].strip().rstrip(".")[:200]  # A compiler quotes the source first.
        if not self.may_fall_back:
            raise KernelError(f"The kernel {kernel} failed: {cause}.") from error
        self.disabled.add(kernel)
        self.failures.setdefault(kernel, cause)


_choice: ContextVar[KernelChoice | None] = ContextVar("kernel choice", default=None)


def current_choice() -> KernelChoice:
    """Returns the choice in force. By default every tuned kernel is used."""
    return _choice.get() or KernelChoice()


@contextmanager
def using(choice: KernelChoice) -> Iterator[None]:
    """Puts a choice in force in this context. A worker thread must run in a copy of the context."""
    token = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(token)


@contextmanager
def references_only() -> Iterator[None]:
    """Makes every operation use its reference in this context."""
    with using(KernelChoice({EVERY_KERNEL})):
        yield


def kernel_name(operation: str, device: torch.device) -> str:
    """Returns the name of an operation's kernel on a device, such as `gpu.conv`."""
    package = "gpu" if device.type == "cuda" else "cpu"
    return f"{package}.{operation}"


def dispatch(
    operation: str,
    device: torch.device,
    tuned: Callable[[ModuleType], T],
    reference: Callable[[], T],
    self_test: Callable[[ModuleType], None] | None = None,
) -> T:
    """Returns `tuned(module)` for the operation's module on that device, or `reference()` if that is disabled.

    A GPU kernel must first pass `self_test`, by default the operation's own in `esmkernels.selftest`.
    """
    kernel = kernel_name(operation, device)
    choice = current_choice()
    if choice.is_disabled(kernel):
        return reference()
    try:
        module = import_module(f"esmkernels.{kernel}")
        if device.type == "cuda":
            if self_test:
                self_test(module)
            else:
                import_module("esmkernels.selftest").require_operation(operation, module, device)
        return tuned(module)
    except (MemoryError, torch.OutOfMemoryError, KernelError):
        raise
    except Exception as error:
        choice.fall_back(kernel, error)
    return reference()
