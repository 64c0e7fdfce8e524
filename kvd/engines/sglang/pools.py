"""SGLang's host pools as kvd's cache groups."""

import ctypes
from typing import Any, Literal

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

from kvd.client import Group, KvdError


def group_of(name: str, pool: Any, page_tokens: int, window_tokens: int | None) -> Group:
    """The kind steers kvd's eviction and counters. What a hit needs is stated anew by each of SGLang's lookups."""
    kind: Literal["paged", "window", "state"] = "paged"
    window_pages = 0
    if name == PoolName.MAMBA:
        kind = "state"
    elif "swa" in name or name not in list(PoolName):  # Models with several windows name their pools themselves.
        kind, window_pages = "window", -(-(window_tokens or 1) // page_tokens)
    return Group(name, kind, _arrays(name, pool), window_pages, block_tokens=page_tokens)


def slots_of(pool: Any, host_indices: torch.Tensor) -> np.ndarray:
    """SGLang names each token of a page, and kvd names the page."""
    return host_indices[:: pool.page_size].numpy() // pool.page_size


def _arrays(name: str, pool: Any) -> list[np.ndarray]:
    """Views of the pool's memory, one for each contiguous piece of a page. The pool itself says where those lie."""
    unsupported = f"kvd cannot store SGLang's {name!r} pool, a {type(pool).__name__}"

    def pieces(page: int) -> np.ndarray:
        tokens = torch.arange(page * pool.page_size, (page + 1) * pool.page_size)
        return np.array(pool.get_page_buffer_meta(tokens), np.int64)

    try:
        pages = pool.size // pool.page_size
        (addresses, sizes), second, last = pieces(0), pieces(min(1, pages - 1)), pieces(pages - 1)
        page_bytes = pool.size_per_token * pool.page_size
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise KvdError(f"{unsupported}: {error}") from error
    strides = second[0] - addresses
    if sizes.sum() != page_bytes or not np.array_equal(last, [addresses + (pages - 1) * strides, sizes]):
        raise KvdError(f"{unsupported}: its pages are not evenly spaced, or have bytes that it does not locate")
    arrays = []
    for address, size, stride in zip(addresses.tolist(), sizes.tolist(), strides.tolist(), strict=True):
        memory = (ctypes.c_uint8 * ((pages - 1) * stride + size)).from_address(address)
        arrays.append(np.ndarray((pages, 1, size), np.uint8, memoryview(memory), strides=(stride, 0, 1)))
    return arrays
