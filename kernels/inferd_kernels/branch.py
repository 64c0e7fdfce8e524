"""Work that a CUDA graph runs beside the kernels captured after it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


def branch_off(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Starts `work`, and returns the call that waits for its result. Its inputs must live until then.

    Outside a capture it runs in line, since Python would take longer over two streams than the GPU gains.
    """
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        result = work()
        return lambda: result
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = work()

    def join() -> Tensor:
        main.wait_stream(side)
        return result

    return join


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch deals each priority's streams from a pool of its own, so this is never the capturing one."""
    return torch.cuda.Stream(device, priority=-1)
