"""CUDA graphs. A capture records each operation with the memory that it uses, and a replay repeats them there."""

import weakref
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from stand_in import card
from stand_in.card import fault, host, undisguised


class Address:
    """Where a tensor lies. Like a graph on a card, it does not keep that memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.storage = weakref.ref(storage)
        self.identity = vars(storage).setdefault("identity", object())
        self.bytes = storage.nbytes()
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self, storage):
        """Returns the tensor at this address in a storage."""
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.reference = weakref.ref(self)
        self.steps = []
        self.reads = set()  # Buffers.
        self.writes = set()
        self.pool = set()  # The identities of the memory that was allocated in the capture.
        self.last_use = {}

    def __del__(self):
        if host.capture:
            fault("an old graph is freed inside a capture")

    def record(self, function, *args):
        """Adds a call to the graph, with its tensors as addresses."""

        def address(tensor):
            if not tensor.ndim and not card.buffer_of(tensor):  # A number on the host is a constant of the graph.
                return tensor
            place = Address(tensor)
            self.last_use[place.identity] = len(self.steps)
            return place

        with undisguised():
            self.steps.append((function, tree_map_only(Tensor, address, args)))

    def replay(self):
        """Repeats the recorded calls on whatever their addresses now hold."""
        card.log("replay")
        card.queue(None, "a replay", self.reads, self.writes)
        for buffer in self.writes:
            buffer.replays += 1
        scratch = {}  # The pool's memory that no tensor holds, for as long as it is in use.

        def tensor(address):
            storage = address.storage()
            if storage is None and address.identity not in self.pool:
                fault("a replay uses a tensor that has been freed")
            if storage is None and address.identity not in scratch:
                scratch[address.identity] = torch.UntypedStorage(address.bytes)
            return address.tensor(scratch[address.identity] if storage is None else storage)

        with kernel_work():
            for number, (function, args) in enumerate(self.steps):
                function(*tree_map_only(Address, tensor, args))
                for identity in [identity for identity in scratch if self.last_use[identity] == number]:
                    del scratch[identity]


class Recorder(TorchDispatchMode):
    """Records torch's operations in the graph that is being captured."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        graph = host.capture
        with undisguised():
            result = function(*args, **kwargs or {})
            given = {Address(tensor).identity for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)}
            results = [tensor for tensor in tree_leaves(result) if isinstance(tensor, Tensor)]
            made = {Address(tensor).identity for tensor in results} - given
        graph.pool |= made
        if (made or function._schema.is_mutable) and "empty" not in function.__name__:
            graph.record(partial(repeat, function), args, kwargs or {}, results if made else [])
        return result


def repeat(function, args, kwargs, results):
    """Runs a recorded operation again, and copies its results to where they were."""
    fresh = (tensor for tensor in tree_leaves(function(*args, **kwargs)) if isinstance(tensor, Tensor))
    for old, new in zip(results, fresh):
        old.copy_(new)


@contextmanager
def capture(graph, stream=None, **options):
    """Stands in for `torch.cuda.graph`."""
    card.log("capture")
    stream = stream or card.pooled_stream()
    before = dict(host.streams)
    host.streams[stream.index] = stream
    host.capture = stream.capture = graph
    try:
        with Recorder():
            yield
    finally:
        host.capture = stream.capture = None
        host.streams = before


def perform(function, *args):
    """Does a kernel's work on the real tensors: now, or in each replay of the graph that is being captured."""
    if host.capture:
        host.capture.record(function, *args)
        return
    with kernel_work():
        function(*args)


@contextmanager
def kernel_work():
    """Switches the stand-in off, for the work that is done inside a kernel."""
    token = card.in_kernel.set(True)
    try:
        with undisguised(), _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        card.in_kernel.reset(token)
