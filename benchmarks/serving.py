"""inferd and kvd together, through HTTP, at Qwen3.5-27B's shape with random weights. It needs a GPU of 80 GB.

    python -m benchmarks.serving restart tiers neighbours chats [--json FILE]

restart     a prompt cold, and again after inferd was killed; copies beside a pinned copy; decode beside its floor
tiers       the first token by prompt length, recomputed, from each tier, and with the engine's own choice for the disk
neighbours  another request's time between tokens, with and without large restores beside it
chats       chats whose working set is 4 times the GPU's cache, with and without kvd
"""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import math
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from benchmarks import shapes
from inferd.bench import first_token
from inferd.bench.client import Endpoint
from inferd.bench.launch import ServerProcess

SHAPE = "Qwen3.5-27B"
VOCAB_SIZE = shapes.SHAPES[SHAPE]["text_config"]["vocab_size"]
PROMPT_TOKENS = 32_768
LENGTHS, REPEATS = [1024, 4096, 16_384], 3
TOKEN_BYTES, SNAPSHOT_BYTES = 65_536, 153_944_064
CHAT_TOKENS, TURN_TOKENS, REPLY_TOKENS, CONCURRENCY = 16_384, 128, 32, 3
CACHE_BYTES = CONCURRENCY * (CHAT_TOKENS + 1024) * TOKEN_BYTES + 7 * SNAPSHOT_BYTES
"""Enough for the chats that run at once, with their states."""
Figures = dict[str, Any]


def text(tokens: int) -> list[int]:
    return random.choices(range(VOCAB_SIZE), k=tokens)


@contextlib.contextmanager
def daemon(*flags: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        process = subprocess.Popen([sys.executable, "-m", "kvd", "serve", "--dir", f"{folder}/kvd", *flags])
        try:
            yield Path(folder, "kvd")
        finally:
            process.terminate()
            process.wait()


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


async def choices(endpoint: Endpoint, kvd: Path, always: list[first_token.FirstToken]) -> list[Figures]:
    """A hit on disk where the engine chooses, beside the better of a recompute and an engine that always loads."""
    rows = await first_token.measure(endpoint, LENGTHS, REPEATS, VOCAB_SIZE, kvd)
    recomputed_ms = {row.prompt_tokens: row.first_token_ms for row in rows if row.tier == "recompute"}
    loaded_ms = {row.prompt_tokens: row.first_token_ms for row in always if row.tier == "disk"}
    return [
        {
            "prompt_tokens": (tokens := row.prompt_tokens),
            "way": row.tier,
            "first_token_ms": row.first_token_ms,
            "recomputed_ms": recomputed_ms[tokens],
            "always_loaded_ms": loaded_ms.get(tokens),
            "later_than_the_better": row.first_token_ms / min(recomputed_ms[tokens], loaded_ms.get(tokens, math.inf))
            - 1,
        }
        for row in rows
        if row.tier in ("disk", "declined")
    ]


async def measure(parts: list[str], model: Path, kvd: Path, figures: Figures) -> None:
    prompt = text(PROMPT_TOKENS)
    code = "import json; from benchmarks.serving import ceilings; print(json.dumps(ceilings()))"
    figures |= json.loads(subprocess.check_output([sys.executable, "-c", code]))
    if "restart" in parts:
        async with server(model, kvd, figures) as endpoint:
            cold = await endpoint.complete(prompt, 48)
    async with server(model, kvd, figures, "--always-load-hits") as endpoint:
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
        if "tiers" in parts:
            rows = await first_token.measure(endpoint, LENGTHS, REPEATS, VOCAB_SIZE, kvd)
            figures["first_token"] = [dataclasses.asdict(row) for row in rows]
        if "neighbours" in parts:
            figures |= await neighbours(endpoint)
        if "chats" in parts:
            figures["with_kvd"] = with_kvd = await chats(endpoint, 10 * CONCURRENCY)
    if "tiers" in parts:
        async with server(model, kvd, figures) as endpoint:
            figures["first_token_by_choice"] = await choices(endpoint, kvd, rows)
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
    arguments = parser.parse_args()
    figures: Figures = {}
    with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
        disk = ["--disk", f"{folder}/disk", "--disk-size", "32G"] if "tiers" in arguments.parts else []
        with daemon("--ram", "32G" if "chats" in arguments.parts else "12G", *disk) as kvd:
            try:
                asyncio.run(measure(arguments.parts, shapes.write(SHAPE, f"{folder}/model"), kvd, figures))
            finally:
                print(json.dumps(figures, indent=1))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
