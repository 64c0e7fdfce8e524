"""A well-behaved stream's inter-token time beside each kind of abuse, and the server's memory at ten times the load.

python -m benchmarks.abuse [--seconds 10] [--only NAME ...] [--step-ms 10]

The HTTP process and the tokenizer are real. The engine is a stand-in whose steps take a fixed time, so that what is
measured is the server's share and not the cost of a larger batch. Each kind has a fresh server with default limits.
The mean is for a token. The other figures are of the gaps between chunks, each of which may carry several.
"""

import argparse
import asyncio
import collections
import functools
import multiprocessing
import os
import resource
import time

import numpy as np
from transformers import AutoTokenizer

from tests.support.abuse import clients
from tests.support.abuse.server import PacedServer, PeakMemory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each kind, with the number of clients that keep at it at once.
KINDS = {
    clients.emoji_to_tokenize: 1,
    clients.huge_whole_reply: 1,
    clients.large_whole_reply: 1,
    clients.wide_stream: 1,
    clients.unread_stream: 10,
    clients.slow_schemas_then_gone: 6,
    clients.stalled_upload: 40,
    clients.idle_connection: 1050,
    clients.near_stop_strings: 1,
    clients.flood_of_lists: 1,
    clients.most_lists_allowed: 1,
    clients.most_keys_allowed: 1,
    clients.most_prompts: 1,
}
_RETRY_S = 1.0


def abuse(visit: functools.partial, count: int, seconds: float, results: multiprocessing.Queue) -> None:
    """Runs in a process of its own, which gives way to the server, as a client on another machine would."""
    os.nice(19)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    outcomes: collections.Counter[str] = collections.Counter()

    tasks: list[asyncio.Task] = []  # Kept until they are cancelled, since the loop holds them only weakly.

    async def keep_at_it() -> None:
        while True:
            outcome = await visit()
            outcomes[" ".join(map(str, filter(None, outcome))) if outcome else "closed"] += 1
            if outcome is None or outcome[0] == 429:
                await asyncio.sleep(_RETRY_S)

    async def crowd() -> None:
        tasks.extend(asyncio.create_task(keep_at_it()) for _ in range(count))
        done, _ = await asyncio.wait(tasks, timeout=seconds)
        for task in done:
            task.result()

    try:
        asyncio.run(crowd())
    finally:
        results.put(dict(outcomes))


def measure(
    server: PacedServer, visit: functools.partial | None, count: int, seconds: float
) -> tuple[list[float], dict]:
    """The stream's mean time for a token and its gaps between chunks, in ms, and what the others were told."""
    body = {"prompt": "Hello", "max_tokens": 100_000, "ignore_eos": True, "return_token_ids": True}
    stream = server.stream(clients.COMPLETIONS, body)
    next(stream)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    if visit:
        context.Process(target=abuse, args=(visit, count, seconds, results)).start()
    times_s, tokens = [time.perf_counter()], 0
    while times_s[-1] < times_s[0] + seconds:
        tokens += len(next(stream)["choices"][0]["token_ids"])
        times_s.append(time.perf_counter())
    stream.close()
    gaps_ms = np.diff(times_s) * 1e3
    return [gaps_ms.sum() / tokens, *np.percentile(gaps_ms, [50, 99, 100])], results.get() if visit else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--only", nargs="+", choices=[kind.__name__ for kind in KINDS])
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    start = functools.partial(
        PacedServer, MODEL, "--tool-call-parser", "hermes", vocab_size=len(tokenizer), step_s=options.step_ms / 1e3
    )

    def row(name: str, count: int, figures: list[float], memory: PeakMemory, outcomes: dict) -> None:
        said = ", ".join(f"{number} x {outcome}" for outcome, number in outcomes.items())
        cells = "".join(f"{figure:8.1f}" for figure in figures)
        print(f"{name:24}{count:8}{cells}{memory.peak_mib:10.0f}  {said}", flush=True)

    print(f"{'Inter-token time in ms':24}{'clients':>8}{'mean':>8}{'median':>8}{'p99':>8}{'most':>8}{'peak MiB':>10}")
    with start() as server:
        memory = PeakMemory(server.process.pid)
        row("alone", 0, measure(server, None, 0, options.seconds)[0], memory, {})
    for kind, count in KINDS.items():
        if options.only and kind.__name__ not in options.only:
            continue
        more = [tokenizer.convert_tokens_to_ids("a")] if kind is clients.near_stop_strings else []
        with start() as server:
            memory = PeakMemory(server.process.pid)
            for load in (count, 10 * count):
                figures, outcomes = measure(server, functools.partial(kind, server.url, *more), load, options.seconds)
                row(kind.__name__, load, figures, memory, outcomes)


if __name__ == "__main__":
    main()
