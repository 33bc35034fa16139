"""Which kernels a piece of work uses: the tuned ones, or their references in plain torch.

Their bits differ, so a run settles this at its start, and keeps to it.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from esmdriver.component import Model
from esmdriver.errors import RunError
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.directory import describe_platform
from esmkernels.backends import KernelChoice, KernelError, current_choice, using
from esmkernels.names import EVERY_KERNEL

log = logging.getLogger("esmdriver")


def choice_for(setting: str) -> KernelChoice:
    """Returns the kernels that `compute.kernels` asks for, in work that has no past."""
    return KernelChoice({EVERY_KERNEL} if setting == "reference" else set(), may_fall_back=setting == "auto")


def continued_choice(setting: str, provenance: Mapping[str, Any], device: torch.device) -> KernelChoice:
    """Returns the kernels of the run with this provenance. On another platform, they may be chosen anew."""
    choice = choice_for(setting)
    choice.disabled.update(provenance.get("reference_kernels", ()))
    if provenance and provenance["legs"][-1]["platform"] == describe_platform(device):
        choice.may_fall_back = False
    return choice


@contextmanager
def using_kernels(choice: KernelChoice) -> Iterator[None]:
    """Puts the choice in force, and words the failure of a kernel that may not give way."""
    try:
        with using(choice):
            yield
    except KernelError as error:
        cure = "If the cause cannot be mended, start anew with 'compute.kernels: auto' or 'compute.kernels: reference'."
        raise RunError(f"{error} {cure}") from error


@contextmanager
def giving_way(choice: KernelChoice) -> Iterator[None]:
    """Puts a choice in force for work that keeps none from leg to leg. A kernel may give way at its first use."""
    try:
        with using_kernels(choice):
            yield
    finally:
        log_failures(choice)


def try_kernels(models: Sequence[Model], statistics: bool, device: torch.device) -> None:
    """Compiles and tests the kernels that the driver and the models will use."""
    from esmkernels import selftest  # It imports every operation, which only a new run needs.

    for operation in ("sparse", "streams"):  # Forcing is prepared on the host.
        selftest.try_kernel(operation, torch.device("cpu"))
    if device.type == "cuda":
        selftest.try_kernel("sparse", device)
        selftest.try_kernel("noise", device)
    if statistics:
        selftest.try_kernel("statistics", device)
    disabled = None
    while disabled != current_choice().disabled:  # Once a kernel gives way, its neighbours get inputs of other types.
        disabled = set(current_choice().disabled)
        for model in models:
            if hasattr(model, "try_kernels"):
                model.try_kernels()


def close_choice(choice: KernelChoice, communicator: Communicator) -> None:
    """Makes a kernel that has failed in any process give way in all. After this, no other may."""
    for failures in communicator.all_gather(choice.failures):
        choice.disabled.update(failures)
        choice.failures = failures | choice.failures
    choice.may_fall_back = False


def log_failures(choice: KernelChoice) -> None:
    """Says in one line which kernels have given way since the last call."""
    if choice.failures:
        first, cause = next(iter(choice.failures.items()))
        names = ", ".join(choice.failures)
        log.warning("Going on without %s, which is slower. %s failed: %s.", names, first, cause)
        choice.failures.clear()
