"""Gives each process its device."""

import os

import torch

from esmdriver.errors import InputError
from esmdriver.parallel.communicator import Communicator


def pick_device(name: str, communicator: Communicator) -> torch.device:
    """Returns this process's device for `compute.device`. Each process on a node takes the next GPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    # A launcher may show each process only its own GPU.
    sees_only_its_own = torch.cuda.device_count() == 1 and (communicator.size == 1 or "SLURM_STEP_ID" in os.environ)
    first = int(name.partition(":")[2] or 0)
    index = first if sees_only_its_own else first + communicator.local_rank
    if index >= torch.cuda.device_count():
        raise InputError(
            f"compute.device is {name}, so this process needs GPU {index}, and torch sees {torch.cuda.device_count()} "
            "GPUs. Each process takes the next one. Use fewer processes, or 'cpu'."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
