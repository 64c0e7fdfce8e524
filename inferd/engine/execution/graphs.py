"""Captures CUDA graphs that share one pool of memory."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch


class GraphPool:
    """One graph's results may lie where another keeps its temporaries, so they are read before another runs."""

    def __init__(self) -> None:
        self._handle = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def capture(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._handle, capture_error_mode="thread_local")  # kvd's client has a thread of its own.
        yield graph
        graph.capture_end()
        graph.replay()  # The first replay also uploads the graph, which no request should wait for.


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A graph's tensor without a claim to its memory. Later captures may reuse that, and the pool keeps it mapped."""
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    whole = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return whole.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
