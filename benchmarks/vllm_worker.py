"""The worker of kvd's vLLM connector beside a plain copy, on tensors laid out as vLLM 0.36 lays them out on a GPU.

    python -m benchmarks.vllm_worker [--tokens N] [--blocks-per-chunk N]

It needs no vLLM. The layouts follow from its source (`kv_cache_planning.py`, `_align_hybrid_block_size`): all groups
have equally many layers and share one tensor for each, in which every page has the size of the largest.
"""

import os
import statistics
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import click
import numpy as np
import torch

from kvd.bench.copies import start_daemon, wait_ready
from kvd.bench.devices import open_device
from kvd.cli.output import share, table
from kvd.client import KEY_BYTES, NO_TENANT, Client, Columns, GroupRule
from kvd.engines.vllm.worker import Worker, cache_groups
from kvd.sizes import format_size


class PageGroup(NamedTuple):
    kind: str
    block_tokens: int
    page_bytes: int
    """Without the padding."""
    window_tokens: int = 0


class Model(NamedTuple):
    layers_per_group: int
    groups: Sequence[PageGroup]


_DELTA_NET_BYTES = 48 * 128 * 128 * 4 + 3 * (2 * 16 + 48) * 128 * 2  # the state in fp32, the convolution's in bf16
MODELS = {
    # 784 tokens are the least multiple of 16 whose attention page holds a state.
    "Qwen3.5-27B": Model(16, [*[PageGroup("state", 784, _DELTA_NET_BYTES)] * 3, PageGroup("paged", 784, 784 * 4096)]),
    # A token takes half as much in a global layer, so its blocks are twice as long.
    "Gemma-4-31B": Model(10, [*[PageGroup("window", 16, 16 * 16384, 1024)] * 5, PageGroup("paged", 32, 32 * 8192)]),
}


class Engine:
    """Stands in for vLLM, with room for one prompt twice."""

    def __init__(self, model: Model, tokens: int, blocks_per_chunk: int, device: str) -> None:
        self._model, self._random = model, np.random.default_rng(0)
        self.rules, self._chunks = [], []
        for number, group in enumerate(model.groups):
            chunk_tokens = group.block_tokens * blocks_per_chunk
            window, end = -(-group.window_tokens // chunk_tokens), tokens // chunk_tokens
            self.rules.append(GroupRule(f"group-{number}", group.kind, window, chunk_tokens))
            self._chunks.append(range(max(0, end - (1 if group.kind == "state" else window or end)), end))
        self._widths = [1 if group.kind == "state" else blocks_per_chunk for group in model.groups]
        self._counts = [len(chunks) * width for chunks, width in zip(self._chunks, self._widths, strict=True)]
        pages = sum(count * group.page_bytes for count, group in zip(self._counts, model.groups, strict=True))
        self.size_bytes = pages * model.layers_per_group
        shape = (model.layers_per_group, 2 * sum(self._counts) + 1, max(group.page_bytes for group in model.groups))
        self.memory = torch.empty(shape, dtype=torch.int8, device=device)
        self.memory.view(torch.int64).random_(-(2**63), None)
        caches = SimpleNamespace(
            tensors=[SimpleNamespace(tensor=tensor) for tensor in self.memory],
            group_data_refs=[
                [SimpleNamespace(tensor_idx=layer, page_size_bytes=group.page_bytes) for layer in range(shape[0])]
                for group in model.groups
            ],
        )
        self.groups = cache_groups(caches, self.rules, blocks_per_chunk, rank=0, ranks=1)

    def new_prompt(self) -> list[Columns]:
        hashes = np.frombuffer(os.urandom(KEY_BYTES << 17), f"V{KEY_BYTES}")
        unit = min(rule.block_tokens for rule in self.rules)
        objects = []
        for rule, chunks in zip(self.rules, self._chunks, strict=True):
            ends = hashes[:: rule.block_tokens // unit][chunks.start : chunks.stop + 1]
            objects.append(Columns(rule.name, ends[1:].tobytes(), (), chunks, ends[:-1].tobytes()))
        return objects

    def scattered(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each group's pages, for a store and for a load. Page 0 is vLLM's placeholder."""
        pages = np.split(1 + self._random.permutation(2 * sum(self._counts)), np.cumsum(self._counts * 2)[:-1])
        return pages[: len(self._counts)], pages[len(self._counts) :]

    def pointers(self, pages: list[np.ndarray], skipped: int = 0) -> SimpleNamespace:
        """vLLM's `DevicePointers`. Groups with several pages to an object can leave out their first few."""
        skips = [min(skipped, width - 1) for width in self._widths]
        pages = [numbers[skip:] for numbers, skip in zip(pages, skips, strict=True)]
        addresses = [layer.data_ptr() + numbers * layer.stride(0) for numbers in pages for layer in self.memory]
        firsts = zip(self._chunks, self._widths, skips, strict=True)
        return SimpleNamespace(
            ptrs=np.concatenate(addresses).astype(np.uint64),
            group_block_counts=[len(numbers) for numbers in pages],
            block_indices=[chunks.start * width + skip for chunks, width, skip in firsts],
        )

    def same_bytes(self, sources: list[np.ndarray], targets: list[np.ndarray]) -> bool:
        for group, source, target in zip(self._model.groups, sources, targets, strict=True):
            for layer in self.memory[:, :, : group.page_bytes].view(torch.int64):  # Bytes are slow to compare on a CPU.
                if not torch.equal(layer[source.tolist()], layer[target.tolist()]):
                    return False
        return True


def _finish(worker: Worker, start_s: float) -> float:
    worker.wait({0})
    duration_s = time.perf_counter() - start_s
    while not (finished := worker.finished()):
        time.sleep(0.001)
    if not finished[0].succeeded:
        raise click.ClickException("a transfer failed")
    return duration_s


@click.command()
@click.option("--tokens", type=click.IntRange(4096, 1 << 20), help="[default: 32768 on a GPU, else 4096]")
@click.option("--blocks-per-chunk", type=click.IntRange(1, 4), default=1, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=9, show_default=True)
def main(tokens: int | None, blocks_per_chunk: int, rounds: int) -> None:
    """Times from the submit until the job is done, into and out of a full pool. Every load is compared."""
    on_gpu, rows = torch.cuda.is_available(), []
    device = open_device("gpu" if on_gpu else "cpu")
    for name, model in MODELS.items():
        engine = Engine(model, tokens or device.default_tokens, blocks_per_chunk, "cuda" if on_gpu else "cpu")
        pool_bytes, samples = max(engine.size_bytes * 5 // 2, device.least_pool_bytes), []
        with start_daemon(pool_bytes, "--tokens") as daemon, Client(daemon.directory, name, engine.groups) as client:
            wait_ready(client)
            worker = Worker(client, engine.groups)
            for _ in range(pool_bytes // engine.size_bytes + rounds):
                objects, (sources, targets) = engine.new_prompt(), engine.scattered()
                engine.memory.view(torch.int64).random_(-(2**63), None)
                stored, loaded = engine.pointers(sources), engine.pointers(targets)
                if on_gpu:
                    torch.cuda.synchronize()
                start_s = time.perf_counter()
                worker.store(0, objects, stored, NO_TENANT)
                store_s = _finish(worker, start_s)
                time.sleep(0.05)  # as between two requests
                start_s = time.perf_counter()
                worker.load(0, objects, loaded)
                load_s = _finish(worker, start_s)
                if not engine.same_bytes(sources, targets):
                    raise click.ClickException("a load brought other bytes than were stored")
                ceilings = device.ceiling_rate(is_load=True), device.ceiling_rate(is_load=False)
                samples.append((engine.size_bytes / load_s, engine.size_bytes / store_s, *ceilings))
        load, store, most_in, most_out = map(statistics.median, zip(*samples[-rounds:], strict=True))
        rates = [f"{rate / 1e9:.1f} GB/s, {share(rate, most)}" for rate, most in ((load, most_in), (store, most_out))]
        rows.append([name, format_size(engine.size_bytes), *rates])
    click.echo(f"{device.name}, beside a {device.ceiling}; all bytes came back")
    click.echo(table(["Cache", "Size", "Load", "Store"], rows))


if __name__ == "__main__":
    main()
