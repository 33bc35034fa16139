"""Replays a function's GPU work as one CUDA graph, so that Python is off the critical path."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from esmkernels.backends import KernelError

Tensors = Mapping[str, Tensor]


class Graphed:
    """Wraps a function of mappings of tensors, whose shapes never change and which reads nothing else that does.

    On a CPU it just calls the function. On a GPU a result is valid only until the next call.
    """

    def __init__(self, function: Callable[..., Tensors]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *given: Tensors) -> Tensors:
        if not next(iter(given[0].values())).is_cuda:
            return self._function(*given)
        if self._graph is None:
            return self._capture(given)
        for fixed, fresh in zip(self._inputs, given):
            for name, tensor in fixed.items():
                tensor.copy_(fresh[name])
        self._graph.replay()
        return self._outputs

    def _capture(self, given: tuple[Tensors, ...]) -> Tensors:
        self._inputs = [{name: tensor.clone() for name, tensor in mapping.items()} for mapping in given]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # This compiles and checks the kernels, and puts their tables on the card.
            expected = self._function(*self._inputs)
        torch.cuda.synchronize()
        # Other threads go on pinning memory and waiting for copies.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = self._function(*self._inputs)
        graph.replay()
        if not all(
            torch.equal(self._outputs[name].nan_to_num(), value.nan_to_num()) for name, value in expected.items()
        ):
            raise KernelError("A CUDA graph gave other results than the calls that it recorded.")
        self._graph = graph
        return self._outputs
