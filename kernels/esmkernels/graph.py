"""Replays a function's GPU work as one CUDA graph, so that Python is off the critical path."""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from esmkernels.backends import KernelError, current_choice

Tensors = Mapping[str, Tensor]


class Graphs:
    """A model's CUDA graphs: one for each of its functions and each shape of their inputs.

    It keeps no function, so it is in no reference cycle with its model, and the graphs are freed with the model.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._bypassed = False

    def call(self, name: str, function: Callable[..., Tensors], *inputs: Tensors) -> Tensors:
        """Returns `function(*inputs)`, which must read nothing else that changes.

        On a CPU, and with gradients, this is a plain call. On a GPU the result is valid only until the next call.
        """
        tensors = [item for mapping in inputs for item in mapping.items()]
        _, first_tensor = tensors[0]
        if self._bypassed or torch.is_grad_enabled() or not first_tensor.is_cuda:
            return function(*inputs)
        shapes = tuple((label, tensor.shape) for label, tensor in tensors)
        key = (name, shapes, frozenset(current_choice().disabled))
        if key in self._graphs:
            self._graphs[key].replay(inputs)
        else:
            self._graphs[key] = _Graph(function, inputs)
        return self._graphs[key].outputs

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Makes plain calls for a while, for work that will not be repeated."""
        self._bypassed = True
        try:
            yield
        finally:
            self._bypassed = False


class _Graph:
    """One captured call, with the buffers that it reads and writes. Once made, it holds that call's results."""

    def __init__(self, function: Callable[..., Tensors], inputs: tuple[Tensors, ...]) -> None:
        self._inputs = [{name: tensor.clone() for name, tensor in mapping.items()} for mapping in inputs]
        self._graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # This compiles the kernels, and puts their tables on the card.
            expected = function(*self._inputs)
        torch.cuda.synchronize()
        # The mode is thread-local because other threads go on pinning memory and waiting for copies.
        with _no_garbage_collection(), torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = function(*self._inputs)
        self._graph.replay()
        for name, value in expected.items():
            if not torch.equal(self.outputs[name].nan_to_num(), value.nan_to_num()):
                raise KernelError("A CUDA graph gave other results than the calls that it recorded.")

    def replay(self, inputs: tuple[Tensors, ...]) -> None:
        """Copies new inputs into the buffers and runs the graph, which overwrites `outputs`."""
        for buffers, fresh in zip(self._inputs, inputs):
            for name, buffer in buffers.items():
                buffer.copy_(fresh[name])
        self._graph.replay()


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, since freeing any old graph inside a capture would abort it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
