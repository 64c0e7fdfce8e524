"""inferd under load, through HTTP, with kvd attached and random weights. Prompts are ids, and replies are sampled.

    python -m benchmarks.saturation short long replies gap

short, long, replies  the workloads of vLLM's published runs, at Qwen3.5-35B-A3B-FP8's shape; they need an H200
gap                   a running reply's longest wait while cold prompts of 32,000 tokens arrive, at Qwen3.5-27B's shape
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks import shapes
from benchmarks.serving import daemon, text
from inferd.bench.client import Endpoint, Timing
from inferd.bench.launch import ServerProcess

EXPERTS_SHAPE, DENSE_SHAPE = "Qwen3.6-35B-A3B-FP8", "Qwen3.5-27B"
AT_ONCE, SPACING_S = 512, 0.001
COLD_TOKENS, COLD_PROMPTS = 32_000, 2


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: int
    reply_tokens: int


WORKLOADS = {
    "short": Workload(1000, 1024, 128),
    "long": Workload(100, 32_000, 100),
    "replies": Workload(200, 1000, 2000),
}


@contextlib.contextmanager
def serving(shape: str, kvd: Path, max_seqs: int) -> Iterator[ServerProcess]:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--load-format dummy --skip-tokenizer-init --max-model-len 32768 --max-num-seqs {max_seqs}"
        with ServerProcess([str(shapes.write(shape, folder)), *flags.split(), "--kvd", str(kvd)]) as server:
            yield server
            print(*(line for line in server.log.splitlines() if "was compiled after the start" in line), sep="\n")


def wait_until_pinned(server: ServerProcess) -> None:
    """Until then, pinning kvd's pool holds up the engine's launches."""
    deadline_s = time.monotonic() + 120
    while "ready for copies at full speed" not in server.log:
        assert time.monotonic() < deadline_s, server.log
        time.sleep(0.2)


async def saturate(url: str, load: Workload) -> None:
    prompts = [text(load.prompt_tokens) for _ in range(load.requests)]
    places = asyncio.Semaphore(AT_ONCE)

    async def ask(index: int) -> Timing:
        await asyncio.sleep(index * SPACING_S)
        async with places:
            return await endpoint.complete(prompts[index], load.reply_tokens, temperature=1.0, top_k=20, top_p=0.95)

    async with Endpoint(url) as endpoint:
        started_s = time.perf_counter()
        replies = await asyncio.gather(*map(ask, range(load.requests)))
        seconds = time.perf_counter() - started_s
    assert all(reply.output_tokens == load.reply_tokens and not reply.cached_tokens for reply in replies)
    between_ms = 1e3 * statistics.median(reply.inter_token_s or 0 for reply in replies)
    print(f"{load}: {seconds:.2f} s, with a median of {between_ms:.1f} ms between a reply's tokens", flush=True)


async def gap(url: str) -> None:
    async def cold_prompts_s() -> float:
        prompts = [text(COLD_TOKENS) for _ in range(COLD_PROMPTS)]
        started_s = time.perf_counter()
        await asyncio.gather(*(endpoint.complete(prompt, 1) for prompt in prompts))
        return time.perf_counter() - started_s

    async with Endpoint(url) as endpoint:
        await endpoint.complete(text(COLD_TOKENS // 4), 1)  # As on a server that has computed a prompt alone before.
        reply = asyncio.create_task(endpoint.complete(text(60), 130))
        await asyncio.sleep(0.4)
        beside_s = await cold_prompts_s()
        assert not reply.done(), "the reply ended before the prompts did"
        gaps_ms = [1e3 * (later - earlier) for earlier, later in itertools.pairwise((await reply).arrivals_s)]
        alone_s = await cold_prompts_s()
    print(
        f"A reply's own step takes {statistics.median(gaps_ms[-10:]):.1f} ms, and its longest gap {max(gaps_ms):.0f}. "
        f"The prompts took {beside_s:.2f} s beside it and {alone_s:.2f} alone ({beside_s / alone_s - 1:+.1%})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*WORKLOADS, "gap"])
    parts = parser.parse_args().parts
    with daemon("--ram", "32G") as kvd:
        if loads := [WORKLOADS[part] for part in parts if part in WORKLOADS]:
            with serving(EXPERTS_SHAPE, kvd, AT_ONCE) as server:
                for load in loads:
                    uvloop.run(saturate(server.url, load))
        if "gap" in parts:
            with serving(DENSE_SHAPE, kvd, 8) as server:
                wait_until_pinned(server)
                uvloop.run(gap(server.url))


if __name__ == "__main__":
    main()
