"""Captures CUDA graphs that share one pool of memory."""

import contextlib
from collections.abc import Iterator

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
