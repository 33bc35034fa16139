"""Makes torch's operations treat the stand-in's tensors as a card's."""

import threading

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from esmkernels.precision import round_to_tf32
from stand_in import card
from stand_in.card import buffer_of, card_of, fault, host, undisguised

# These read no values.
METADATA = {"__set__", "__len__", "__repr__", "__format__", "__hash__", "_has_compatible_shallow_copy_type"}
METADATA |= {"data_ptr", "dim", "element_size", "is_contiguous", "is_floating_point", "numel", "size", "stride"}
METADATA |= {"device", "is_complex", "requires_grad_", "storage_offset", "untyped_storage", "_parse_to"}
# These bring values, or the size of their result, to the host.
WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
WAITING |= {"nonzero", "unique", "masked_select"}
FROM_HOST = {"tensor", "as_tensor", "asarray", "new_tensor"}
SHAPE_ONLY = {"expand_as", "view_as", "reshape_as"}  # Their second tensor may be anywhere.
IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}


def tensors_in(value):
    """Returns the tensors in nested lists, tuples and dictionaries."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def is_card(device):
    """Returns whether a value names a CUDA device."""
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def require_current(tensors, what):
    """Checks the operands against what the host has waited for, and against the replays since they were taken."""
    for tensor in tensors:
        if buffer := buffer_of(tensor):
            if buffer.device is None and not host.clock.covers(buffer.written):
                fault(f"{what} reads host memory that a copy is still writing")
            if vars(tensor).get("replays", buffer.replays) != buffer.replays:
                fault(f"{what} uses a view of a graph's buffer, which a later replay has overwritten")


def account(what, device, given, written, result):
    """Puts an operation's new results on the card, and queues it. One that only makes views does no work."""
    made = []
    views = []
    for tensor in tensors_in(result):
        if buffer := buffer_of(tensor):
            views.append(tensor)
            if buffer.graph and not host.capture and not any(tensor is other for other in given):
                tensor.replays = buffer.replays
        else:
            made.append(card.allocate(tensor, device))
    if made or written or not views:
        reads = [buffer for buffer in map(buffer_of, given) if buffer]
        card.queue(device, what, reads, made + [buffer for buffer in map(buffer_of, written) if buffer])


def transfer(what, source, target, non_blocking):
    """Accounts for a copy between the host and a card. Only one with pinned memory leaves the host free."""
    upload = card_of(source) is None
    device = card_of(target if upload else source)
    if host.capture:
        fault(f"{what} copies between the host and the card inside a capture")
    ends = [[buffer] if buffer else [] for buffer in map(buffer_of, (source, target))]
    card.queue(device, what, *ends)
    if not (non_blocking and all(ends)):
        card.wait_for(card.current_stream(device), what)


class Disguise(TorchFunctionMode):
    """Intercepts torch's functions, to check and account for each as a card would run it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if card.in_kernel.get():
            return function(*args, **kwargs)
        if name == "__get__":
            return self.attribute(function, *args)
        if name in METADATA:
            return function(*args, **kwargs)
        given = tensors_in([args, kwargs])
        require_current(given, name)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            return self.pin(args[0])
        cards = {device for device in map(card_of, given) if device is not None}
        if is_card(kwargs.get("device")):
            return self.create(name, function, args, kwargs, given)
        if not cards or kwargs.get("device") is not None or (name in SHAPE_ONLY and card_of(args[0]) is None):
            return function(*args, **kwargs)
        if name == "copy_" and card_of(args[0]) != card_of(args[1]):
            transfer(name, args[1], args[0], kwargs.get("non_blocking"))
            return function(*args, **kwargs)
        device = cards.pop()
        self.require_one_device(name, args, given, device)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            fault("numpy is given a tensor on the card")
        if name in WAITING or name in FROM_HOST or (name == "repeat_interleave" and len(given) == len(args)):
            card.queue(device, name, [buffer_of(tensor) for tensor in given if buffer_of(tensor)], [])
            card.wait_for(card.current_stream(device), name)
        result = (self.convolve if function is functional.conv2d else function)(*args, **kwargs)
        in_place = name in IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if name not in WAITING or tensors_in(result):
            account(name, device, given, tensors_in(args[0] if in_place else kwargs.get("out")), result)
        return result

    def attribute(self, function, owner, *rest):
        """Returns a tensor's attribute, with the device that it is said to be on."""
        name = getattr(function.__self__, "__name__", "")
        device = card_of(owner) if name in ("device", "is_cuda", "is_cpu") else None
        if device is not None:
            return {"device": torch.device("cuda", device), "is_cuda": True, "is_cpu": False}[name]
        return function(owner, *rest)

    def require_one_device(self, name, args, given, device):
        """Checks that the operands are on one card.

        A number on the host may join tensors on the card. An index on the host may too, by a copy that waits.
        """
        indices = []
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            given = tensors_in([args[0], *args[2:]])
        for index in indices:
            if isinstance(index, list | np.ndarray) or (isinstance(index, Tensor) and card_of(index) is None):
                card.wait_for(card.current_stream(device), "an index from the host")
            elif isinstance(index, Tensor) and (index.dtype == torch.bool or not index.ndim):
                card.wait_for(card.current_stream(device), "a mask or a number as an index")
        if name in SHAPE_ONLY:
            return
        for tensor in given:
            is_number = card_of(tensor) is None and not tensor.ndim and name not in ("stack", "cat")
            if card_of(tensor) != device and not is_number:
                fault(f"{name} mixes devices")

    def move(self, name, tensor, args, kwargs):
        """Does `to`, `cpu`, `cuda` or `type_as`."""
        source = target = card_of(tensor)
        dtype = tensor.dtype
        requests = [*args, *kwargs.values()]
        if name in ("cpu", "cuda"):
            requests.append(name)
        for value in requests:
            if isinstance(value, Tensor):
                target = card_of(value)
                dtype = value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                target = card.index_of(value) if is_card(value) else None
        layout = kwargs.get("memory_format", torch.preserve_format)
        result = tensor.to(dtype, copy=source != target or kwargs.get("copy", False), memory_format=layout)
        if source == target:
            if source is not None:
                account(name, source, [tensor], [], result)
            return result
        non_blocking = kwargs.get("non_blocking", any(value is True for value in args))
        if target is not None or non_blocking:  # torch pins the result of a download that does not block.
            card.allocate(result, target)
        transfer(name, tensor, result, non_blocking)
        return result

    def pin(self, tensor):
        """Returns a pinned copy of a tensor."""
        if card_of(tensor) is not None or torch._debug_has_internal_overlap(tensor) == 1:
            fault("only a dense tensor on the host can be pinned")
        card.use_device(host.device)
        pinned = tensor.clone()
        card.allocate(pinned, None)
        return pinned

    def create(self, name, function, args, kwargs, given):
        """Runs a function that makes a tensor on a card."""
        device = card.index_of(kwargs["device"])
        if kwargs.get("generator") and not is_card(kwargs["generator"].device):
            fault(f"{name} on the card is given a generator on the host")
        result = function(*args, **kwargs | {"device": "cpu"})
        if name in FROM_HOST and card_of(result) is None:
            return self.move("to", result, [torch.device("cuda", device)], {})
        account(name, device, [], [], result)
        return result

    def convolve(self, x, weight, bias=None, *rest, **options):
        """Convolves as cuDNN does: with sums in float32, and with operands in TF32 unless that is switched off."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return functional.conv2d(x, weight, bias, *rest, **options)
        operands = x.float(), weight.float()
        if torch.backends.cudnn.allow_tf32:
            operands = map(round_to_tf32, operands)
        return functional.conv2d(*operands, None if bias is None else bias.float(), *rest, **options).to(x.dtype)


class Backward(TorchDispatchMode):
    """A backward pass runs in C++, out of sight of `Disguise`. This puts its results on the card."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with undisguised():
            result = function(*args, **kwargs or {})
        cards = {device for device in map(card_of, tensors_in(args)) if device is not None}
        if cards and self.in_cpp:
            for tensor in tensors_in(result):
                if not buffer_of(tensor):
                    card.allocate(tensor, min(cards))
        return result

    @property
    def in_cpp(self):
        """False within Python that the pass calls, such as a kernel's launcher, which `Disguise` does see."""
        return torch._C._len_torch_function_stack() > 0 and torch._C._is_torch_function_enabled()


def install():
    """Puts `Disguise` in force on this thread and all later ones, and in backward passes."""
    real_gradient = torch.autograd.grad
    real_start = threading.Thread._bootstrap_inner

    def gradient(*args, **kwargs):
        with Backward():
            return real_gradient(*args, **kwargs)

    def start(thread):
        with Disguise():
            real_start(thread)

    torch.autograd.grad = gradient
    torch.autograd.has_torch_function = lambda *tensors: False  # So that `Disguise` stays in force during the pass.
    checkpoint._infer_device_type = lambda *tensors: "cpu"
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: {"shape": x.shape, "dtype": x.dtype}
    threading.Thread._bootstrap_inner = start
    Disguise().__enter__()
