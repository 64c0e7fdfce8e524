"""inferd and kvd together, through HTTP, at Qwen3.5-27B's shape with random weights. It needs a GPU of 80 GB.

    python -m benchmarks.serving restart tiers neighbours chats [--json FILE]

restart     a prompt cold, and again after inferd was killed; copies beside a pinned copy; decode beside its floor
tiers       the first token by prompt length, recomputed and from each tier; for the disk, an engine that chooses takes
            turns with one that always loads. The two need 125 GB, or half of that with --layers 32
neighbours  another request's time between tokens, with and without large restores beside it
chats       chats whose working set is 4 times the GPU's cache, with and without kvd
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import mmap
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import shapes
from inferd.bench.client import Endpoint, Timing
from inferd.bench.first_token import push_below_ram
from inferd.bench.launch import ServerProcess
from kvd import protocol
from kvd.admin import Admin
from kvd.errors import KvdError

SHAPE = "Qwen3.5-27B"
VOCAB_SIZE = shapes.SHAPES[SHAPE]["text_config"]["vocab_size"]
PROMPT_TOKENS = 32_768
TOKEN_BYTES, SNAPSHOT_BYTES = 65_536, 153_944_064
CHAT_TOKENS, TURN_TOKENS, REPLY_TOKENS, CONCURRENCY = 16_384, 128, 32, 3
CACHE_BYTES = CONCURRENCY * (CHAT_TOKENS + 1024) * TOKEN_BYTES + 7 * SNAPSHOT_BYTES
"""Enough for the chats that run at once, with their states."""
_PLAIN_THREADS, _PLAIN_PIECE_BYTES = 8, 4 << 20
Figures = dict[str, Any]


def text(tokens: int, vocab_size: int = VOCAB_SIZE) -> list[int]:
    return random.choices(range(vocab_size), k=tokens)


@contextlib.contextmanager
def daemon(*flags: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        process = subprocess.Popen([sys.executable, "-m", "kvd", "serve", "--dir", f"{folder}/kvd", *flags])
        try:
            yield Path(folder, "kvd")
        finally:
            process.terminate()
            process.wait()


def wait_for_engines(kvd: Path, count: int) -> None:
    """A daemon's first start compiles its loops, and engines start without it."""
    deadline_s = time.monotonic() + 120
    while time.monotonic() < deadline_s:
        with contextlib.suppress(KvdError), Admin(kvd) as admin:
            if admin.ask(protocol.GetStatus(), protocol.Status).clients >= count:
                return
        time.sleep(0.2)
    raise SystemExit("an engine did not attach to kvd")


@contextlib.asynccontextmanager
async def server(model: Path, kvd: Path | None, figures: Figures, *more_flags: str) -> AsyncIterator[Endpoint]:
    """Ends with kill -9."""
    flags = (
        f"--load-format dummy --skip-tokenizer-init --max-model-len {PROMPT_TOKENS + 512} --max-num-seqs {CONCURRENCY}"
    )
    cache = ["--kvd", str(kvd)] if kvd else ["--kv-offloading-size", "0"]
    start = time.perf_counter()
    process = ServerProcess(
        [str(model), *flags.split(), "--kv-cache-memory-bytes", str(CACHE_BYTES), *cache, *more_flags], echo=True
    )
    process.wait_ready()
    figures.setdefault("start_to_ready_s", []).append(time.perf_counter() - start)
    try:
        async with Endpoint(process.url) as endpoint:
            yield endpoint
    finally:
        process.stop(signal.SIGKILL)


def ceilings() -> Figures:
    """Runs in a process of its own, which leaves the GPU's memory free again."""
    from benchmarks.engine import copy_rate
    from inferd.config import EngineConfig
    from inferd.models.loading import open_model
    from kvd.bench.copies import measure_copies
    from kvd.bench.devices import open_device

    device = open_device("gpu")
    copies = measure_copies(device, SHAPE, PROMPT_TOKENS, rounds=5)
    with tempfile.TemporaryDirectory() as folder:
        source = open_model(EngineConfig(model=str(shapes.write(SHAPE, folder))), "cuda")
    weights = source.weight_bytes(1) - 2 * VOCAB_SIZE * source.spec.hidden_size  # One row of the embedding is read.
    return {
        "gpu": device.name,
        "store_vs_pinned_copy": copies.store_rate / copies.store_ceiling,
        "load_vs_pinned_copy": copies.load_rate / copies.load_ceiling,
        "pinned_copy_gb_s": copies.load_ceiling / 1e9,
        "decode_floor_ms": 1e3 * (weights + 2 * SNAPSHOT_BYTES + PROMPT_TOKENS * TOKEN_BYTES) / copy_rate(),
    }


async def neighbours(endpoint: Endpoint) -> Figures:
    """A restore lasts from its request to its first token. Its longest gap is the step that computes its last block."""
    long_prompts = [text(PROMPT_TOKENS) for _ in range(2)]
    for prompt in long_prompts:
        await endpoint.complete(prompt, 1)
    alone = await endpoint.complete(text(60), 100)
    start = time.perf_counter()
    neighbour = asyncio.create_task(endpoint.complete(text(60), 200))
    restores = []
    for prompt in long_prompts * 4:
        await asyncio.sleep(0.2)
        await endpoint.reset_prefix_cache()
        sent_s = time.perf_counter() - start
        restored = await endpoint.complete(prompt, 1)
        assert restored.cached_by_tier == {"ram": PROMPT_TOKENS - 64}, restored.cached_by_tier
        restores.append((sent_s, sent_s + restored.first_token_s))
    gaps = list(itertools.pairwise((await neighbour).arrivals_s))
    during = [sorted(b - a for a, b in gaps if sent < (a + b) / 2 < answered) for sent, answered in restores]
    assert alone.inter_token_s and all(len(spans) > 1 for spans in during)
    return {
        "inter_token_alone_ms": 1e3 * alone.inter_token_s,
        "inter_token_during_restore_ms": 1e3 * statistics.mean(itertools.chain(*during)),
        "inter_token_during_copy_ms": 1e3 * statistics.mean(gap for spans in during for gap in spans[:-1]),
        "inter_token_at_its_last_block_ms": 1e3 * statistics.mean(spans[-1] for spans in during),
    }


async def chats(endpoint: Endpoint, later_turns: int) -> Figures:
    """In the first round nothing hits. In each later turn, a chat has waited for all the others."""
    count = math.ceil(4 * CACHE_BYTES / (CHAT_TOKENS * TOKEN_BYTES + SNAPSHOT_BYTES))
    histories = [text(CHAT_TOKENS - TURN_TOKENS) for _ in range(count)]
    users, cached = asyncio.Semaphore(CONCURRENCY), []

    async def turn(history: list[int]) -> None:
        async with users:
            history += text(TURN_TOKENS)
            reply = await endpoint.complete(history, REPLY_TOKENS, return_token_ids=True)
            cached.append(reply.cached_tokens / len(history))
            history += reply.tokens

    rates = []
    for turns in (count, later_turns):
        start = time.perf_counter()
        await asyncio.gather(*map(turn, itertools.islice(itertools.cycle(histories), turns)))
        rates.append(turns / (time.perf_counter() - start))
    return {
        "chats": count,
        "first_turns_per_s": rates[0],
        "later_turns_per_s": rates[1],
        "later_share_cached": statistics.mean(cached[count:]),
    }


def gpu_name() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"


def plain_disk_rate(path: Path) -> float:
    """Direct reads of the disk tier's own file, up to a gigabyte of the part that has been written."""
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        starts = range(0, min(1 << 30, path.stat().st_size * 3 // 4), _PLAIN_PIECE_BYTES)
        buffers = [
            mmap.mmap(-1, _PLAIN_PIECE_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE) for _ in range(_PLAIN_THREADS)
        ]

        def read(thread: int) -> int:
            return sum(os.preadv(file.fileno(), [buffers[thread]], start) for start in starts[thread::_PLAIN_THREADS])

        with ThreadPoolExecutor(_PLAIN_THREADS) as threads:
            start_s = time.perf_counter()
            return sum(threads.map(read, range(_PLAIN_THREADS))) / (time.perf_counter() - start_s)


class Tiers:
    """Both engines load the same objects from the disk, one right after the other, in an order that alternates."""

    def __init__(self, choosing: Endpoint, always: Endpoint, kvd: Path, vocab_size: int) -> None:
        self._choosing, self._always, self._kvd, self._vocab_size = choosing, always, kvd, vocab_size
        self._timings: dict[tuple[int, str], list[Timing]] = {}

    async def warm_up(self, tokens: int) -> None:
        for endpoint in (self._choosing, self._always):
            prompt = text(tokens, self._vocab_size)
            for _ in range(2):
                await endpoint.reset_prefix_cache()
                await endpoint.complete(prompt, 2)

    async def round(self, tokens: int, chooses_first: bool) -> None:
        prompt = text(tokens, self._vocab_size)

        async def ask(way: str, endpoint: Endpoint = self._choosing) -> None:
            timing = await endpoint.complete(prompt, 2)  # A reply's last token waits for its stores.
            assert way in ("chosen", *(timing.cached_by_tier or ["recompute"])), (way, timing.cached_by_tier)
            self._timings.setdefault((tokens, way), []).append(timing)

        await ask("recompute")
        await ask("gpu")
        await self._choosing.reset_prefix_cache()
        await ask("ram")
        turns = [("chosen", self._choosing), ("disk", self._always)][:: 1 if chooses_first else -1]
        for way, endpoint in turns + turns[::-1]:
            await push_below_ram(endpoint, self._kvd)
            await ask(way, endpoint)

    def first_tokens(self) -> list[Figures]:
        return [
            {
                "prompt_tokens": tokens,
                "tier": way,
                "first_token_ms": self._median_ms(tokens, way),
                "each_ms": [round(1e3 * timing.first_token_s) for timing in timings],
            }
            for (tokens, way), timings in sorted(self._timings.items())
        ]

    def choice(self, tokens: int) -> Figures:
        chosen = self._timings[tokens, "chosen"]
        better_ms = min(self._median_ms(tokens, "recompute"), self._median_ms(tokens, "disk"))
        return {
            "prompt_tokens": tokens,
            "loaded": f"{sum(bool(timing.cached_tokens) for timing in chosen)} of {len(chosen)}",
            "later_than_the_better": self._median_ms(tokens, "chosen") / better_ms - 1,
            "first_later_than_the_better": 1e3 * chosen[0].first_token_s / better_ms - 1,
        }

    def _median_ms(self, tokens: int, way: str) -> float:
        return 1e3 * statistics.median(timing.first_token_s for timing in self._timings[tokens, way])


async def tiers(model: Path, kvd: Path, disk: Path, flags: argparse.Namespace, figures: Figures) -> None:
    """The first request that meets the disk has the middle length, where the choice is hardest."""
    config = json.loads((model / "config.json").read_text())
    lengths = sorted(map(int, flags.lengths.split(",")))
    middle = lengths[len(lengths) // 2]
    async with server(model, kvd, figures) as choosing, server(model, kvd, figures, "--always-load-hits") as always:
        bench, rates = Tiers(choosing, always, kvd, config.get("text_config", config)["vocab_size"]), []
        await asyncio.to_thread(wait_for_engines, kvd, 2)
        await bench.warm_up(lengths[0])
        for number in range(flags.rounds):
            for tokens in sorted(lengths, key=lambda tokens: tokens != middle):
                await bench.round(tokens, chooses_first=number % 2 == 0)
            rates.append(plain_disk_rate(disk / "kvd-data-0000") / 1e9)
    figures["first_token"] = bench.first_tokens()
    figures["first_token_by_choice"] = [bench.choice(tokens) for tokens in lengths]
    figures["plain_disk_gb_s"] = rates


async def measure(parts: list[str], model: Path, kvd: Path, figures: Figures) -> None:
    prompt = text(PROMPT_TOKENS)
    if "restart" in parts:
        code = "import json; from benchmarks.serving import ceilings; print(json.dumps(ceilings()))"
        figures |= json.loads(subprocess.check_output([sys.executable, "-c", code]))
        async with server(model, kvd, figures) as endpoint:
            cold = await endpoint.complete(prompt, 48)
    async with server(model, kvd, figures) as endpoint:
        if "restart" in parts:
            restored = await endpoint.complete(prompt, 48)
            assert (cold.cached_tokens, restored.cached_by_tier) == (0, {"ram": PROMPT_TOKENS - 64})
            assert restored.inter_token_s
            figures |= {
                "same_tokens": restored.tokens == cold.tokens,
                "distinct_tokens": len(set(cold.tokens)),
                "cold_first_token_ms": 1e3 * cold.first_token_s,
                "restored_first_token_ms": 1e3 * restored.first_token_s,
                "times_sooner": cold.first_token_s / restored.first_token_s,
                "decode_share_of_floor": figures["decode_floor_ms"] / (1e3 * restored.inter_token_s),
            }
        if "neighbours" in parts:
            figures |= await neighbours(endpoint)
        if "chats" in parts:
            figures["with_kvd"] = with_kvd = await chats(endpoint, 10 * CONCURRENCY)
    if "chats" in parts:
        async with server(model, None, figures) as endpoint:
            figures["without_kvd"] = without = await chats(endpoint, 3 * CONCURRENCY)
        figures["cost_of_storing"] = 1 - with_kvd["first_turns_per_s"] / without["first_turns_per_s"]
        figures["times_the_turns"] = with_kvd["later_turns_per_s"] / without["later_turns_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["restart", "tiers", "neighbours", "chats"])
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--disk", default="/var/tmp", help="where the disk tier of `tiers` goes")
    parser.add_argument("--lengths", default="1024,4096,16384", help="of the prompts of `tiers`")
    parser.add_argument("--rounds", type=int, default=4, help="of `tiers`, each with two turns for each engine")
    parser.add_argument("--layers", type=int, help="for `tiers`, only the shape's first layers")
    parser.add_argument("--model", type=Path, help="for `tiers`, a folder with a config.json in place of the shape")
    arguments = parser.parse_args()
    figures: Figures = {}
    with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
        try:
            # A restarted engine would still be pinning the pool that `chats` needs.
            for ram, sharing in (("12G", ["restart", "neighbours"]), ("32G", ["chats"])):
                if parts := [part for part in arguments.parts if part in sharing]:
                    with daemon("--ram", ram) as kvd:
                        asyncio.run(measure(parts, shapes.write(SHAPE, f"{folder}/model"), kvd, figures))
            if "tiers" in arguments.parts:
                model = arguments.model or shapes.write(SHAPE, f"{folder}/model", arguments.layers)
                with daemon("--ram", "4G", "--disk", f"{folder}/disk", "--disk-size", "32G") as kvd:
                    asyncio.run(tiers(model, kvd, Path(folder, "disk"), arguments, figures))
            figures.setdefault("gpu", gpu_name())
        finally:
            print(json.dumps(figures, indent=1))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
