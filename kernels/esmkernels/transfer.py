"""Copies between the host and a GPU that leave the GPU's queue of work running."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_thread_local = threading.local()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns the tensor on a device. The copy is queued, where a plain `to` would wait for the GPU's queued work."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns a function that fetches the tensor, later and on any thread. Nothing may change the tensor until then.

    The function waits for the work that made the tensor, and not for any that was queued after this call.
    """
    if not tensor.is_cuda:
        return lambda: tensor
    tensor = tensor.contiguous()
    ready = torch.cuda.Event(blocking=True)  # The thread sleeps while it waits.
    ready.record()

    def fetch() -> Tensor:
        torch.cuda.set_device(tensor.device)
        ready.synchronize()
        with torch.cuda.stream(_copy_stream(tensor.device)):
            return tensor.cpu()

    return fetch


def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns this thread's stream for copies.

    torch hands streams out in turn from a small pool for each priority. Graphs are captured on a stream of the default
    priority, so a copy can never land in a capture.
    """
    streams = vars(_thread_local).setdefault("streams", {})
    if device not in streams:
        streams[device] = torch.cuda.Stream(device, priority=-1)
    return streams[device]
