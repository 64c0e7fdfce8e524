"""Stores and loads of one prompt's scattered pages, timed from the call until the future is done."""

import random
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from kvd.bench.devices import Device
from kvd.bench.shapes import BLOCK_TOKENS, SHAPES
from kvd.client import KEY_BYTES, Client, Item, KvdError, PrivateDaemon, chain_keys, root_key

READY_S = 120.0


@dataclass(frozen=True)
class CopyResult:
    """Medians, in bytes a second."""

    model: str
    size_bytes: int
    store_rate: float
    store_ceiling: float
    load_rate: float
    load_ceiling: float
    store_hold_up_s: float | None
    load_hold_up_s: float | None
    """On a GPU, the longest that a small copy of the engine's own took during one transfer."""


def start_daemon(size_bytes: int, flag: str) -> PrivateDaemon:
    try:
        return PrivateDaemon(size_bytes)
    except KvdError as error:
        raise KvdError(f"{error}. For a smaller benchmark, lower {flag}") from None


def wait_ready(client: Client) -> None:
    if not client.wait_pinned(READY_S):
        raise KvdError(f"the benchmark's daemon was not ready and pinned after {READY_S:.0f} s")


def chain_items(group: str, root: bytes, chain: bytes, pairs: list[tuple[int, int]]) -> list[Item]:
    """The items that store these (block, slot) pairs."""
    keys = [root, *(chain[start : start + KEY_BYTES] for start in range(0, len(chain), KEY_BYTES))]
    return [Item(group, block, keys[block + 1], keys[block], slot) for block, slot in pairs]


def measure_copies(device: Device, model: str, tokens: int, rounds: int) -> CopyResult:
    blocks = {shape.name: shape.blocks(tokens // BLOCK_TOKENS) for shape in SHAPES[model]}
    one_slot = [shape.group(lambda dimensions: np.empty(dimensions, np.uint8), 1) for shape in SHAPES[model]]
    size_bytes = sum(array.size * len(blocks[group.name]) for group in one_slot for array in group.arrays)
    shuffle = random.Random(0)

    def scattered() -> dict[str, list[tuple[int, int]]]:
        return {
            name: list(zip(span, shuffle.sample(range(len(span) + 1), len(span)), strict=True))
            for name, span in blocks.items()
        }

    pool_bytes = max(size_bytes * 5 // 2, device.least_pool_bytes)
    warm_up_rounds = pool_bytes // size_bytes  # They fill the pool, so that every timed store evicts.
    samples = []
    with ExitStack() as stack:
        daemon = stack.enter_context(start_daemon(pool_bytes, "--tokens"))
        groups = [shape.group(device.allocate, len(blocks[shape.name]) + 1) for shape in SHAPES[model]]
        client = stack.enter_context(Client(daemon.directory, "bench", groups, model=model))
        wait_ready(client)
        for number in range(warm_up_rounds + rounds):
            root = root_key(round=number)
            chain = chain_keys(root, range(tokens))
            items = [item for name, pairs in scattered().items() for item in chain_items(name, root, chain, pairs)]
            slots = scattered()
            timed = number >= warm_up_rounds
            start_s = time.perf_counter()
            storing = client.store(items)
            if not timed:
                store_hold_up_s = device.hold_up_s(storing, is_load=False)
            stored = storing.result()
            store_s = time.perf_counter() - start_s
            match = client.lookup(chain).result()
            start_s = time.perf_counter()
            loading = client.load(match, slots).future
            if not timed:
                load_hold_up_s = device.hold_up_s(loading, is_load=True)
            failed = loading.result()
            load_s = time.perf_counter() - start_s
            if not timed:
                continue
            if failed or stored != len(items):
                raise KvdError(f"of {len(items)} objects, {stored} were stored and {len(failed)} did not come back")
            ceilings = device.ceiling_rate(is_load=False), device.ceiling_rate(is_load=True)
            samples.append((size_bytes / store_s, ceilings[0], size_bytes / load_s, ceilings[1]))
    store_rate, store_ceiling, load_rate, load_ceiling = map(statistics.median, zip(*samples, strict=True))
    return CopyResult(
        model, size_bytes, store_rate, store_ceiling, load_rate, load_ceiling, store_hold_up_s, load_hold_up_s
    )
