"""The request rate at which 90% of a real trace's first tokens come within 2 s: without kvd, with RAM, and with a disk.

    python -m benchmarks.trace_rate conversation_trace.jsonl [--json FILE]

The defaults suit a GPU of 80 GB, with random weights. A slice of whole chats stands for the trace, and the caches are
small so that it outgrows them. Replies are cut short, so the rate is that of prefill. Beside each measurement stand the
hit share that `kvd replay` predicts, and the rate that a plain queue would keep with that share and free hits.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import shapes
from inferd.bench import rate_search
from inferd.bench.client import Endpoint
from inferd.bench.launch import ServerProcess
from inferd.bench.replay import Replay, replay
from inferd.bench.traffic import Traffic
from kvd import protocol
from kvd.admin import Admin
from kvd.cli.output import table
from kvd.errors import KvdError
from kvd.sizes import parse_size
from kvd.sizing import replay as prediction
from kvd.sizing.traces import Prompt, Shape, Trace, read_trace

SETUPS = ("RAM and disk", "RAM", "without kvd")
"""In the order of their runs. One engine serves them all, while its daemon is restarted and then stopped."""
REPLY_TOKENS = 8
FIRST_STEP, MAX_TRIALS = 1.1, 8
_SHAPE = re.compile(r"Cache: ([\d,]+) bytes per token and ([\d,]+) per snapshot")


def slice_of(trace: Trace, minutes: float, requests: int, max_tokens: int) -> Trace:
    """Whole chats of the first minutes, picked by a hash. A chat is known by the block after the system prompt."""
    start_s = min(prompt.arrival_s for prompt in trace.prompts)
    early = [prompt for prompt in trace.prompts if prompt.tokens and prompt.arrival_s < start_s + 60 * minutes]
    picked = sorted(early, key=lambda prompt: prompt.chain[: 2 * protocol.KEY_BYTES][-protocol.KEY_BYTES :])[:requests]
    chain_bytes = -(-max_tokens // trace.block_tokens) * protocol.KEY_BYTES

    def cut(prompt: Prompt) -> Prompt:
        return prompt._replace(tokens=min(prompt.tokens, max_tokens), chain=prompt.chain[:chain_bytes])

    return trace._replace(prompts=sorted(map(cut, picked), key=lambda prompt: prompt.arrival_s))


def predicted_shares(trace: Trace, shape: Shape, flags: argparse.Namespace) -> dict[str, float]:
    """Each tier also holds what the one above it does. The GPU's cache evicts the least recently used."""
    disk, ram, gpu = (
        prediction.replay(trace.prompts, trace.block_tokens, shape, parse_size(size))
        for size in (flags.disk_size, flags.ram, flags.gpu_cache)
    )
    return dict(zip(SETUPS, (disk.hit_rate, ram.hit_rate, gpu.lru_hit_rate), strict=True))


def queue_rate(traffic: Traffic, tokens_per_s: float, limit_s: float) -> float:
    """The highest rate that keeps the limit if prompts are computed one after another, to 1%."""

    def is_kept(rate: float) -> bool:
        speed, done_s, late = traffic.speed_for(rate), 0.0, 0
        for request in traffic.requests:
            done_s = max(done_s, request.arrival_s / speed) + request.prompt_tokens / tokens_per_s
            late += done_s - request.arrival_s / speed > limit_s
        return late <= len(traffic.requests) // 10

    if (rate := next(filter(is_kept, (1000 * 0.99**step for step in range(1000))), None)) is None:
        raise SystemExit(f"At {tokens_per_s:,.0f} tokens a second no rate keeps the limit; lower --max-input-len.")
    return rate


@contextlib.contextmanager
def daemon(directory: Path, *flags: str) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-m", "kvd", "serve", "--dir", str(directory), *flags])
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def empty_ram(directory: Path) -> None:
    """Waits until the daemon is there and has its engine."""
    deadline_s = time.monotonic() + 120
    while time.monotonic() < deadline_s:
        with contextlib.suppress(KvdError), Admin(directory) as admin:
            if admin.ask(protocol.GetStatus(), protocol.Status).clients:
                admin.ask(protocol.Evict(ram_only=True), protocol.Evicted)
                return
        time.sleep(0.2)
    raise SystemExit("the engine did not attach to kvd")


class Runs:
    def __init__(
        self, endpoint: Endpoint, traffic: Traffic, shares: dict[str, float], flags: argparse.Namespace
    ) -> None:
        self._endpoint, self._traffic, self._shares, self._flags = endpoint, traffic, shares, flags
        self._predicted_rates: dict[str, float] = {}
        self._correction = 0.9
        """The last search's result as a share of its prediction, from which the next one starts."""
        self.searches: dict[str, rate_search.RateSearch] = {}

    async def predict(self) -> None:
        sample = random.Random(0).sample(self._traffic.requests, min(12, len(self._traffic.requests)))
        prompts = [self._traffic.prompt(request, b"guess %d" % index) for index, request in enumerate(sample)]
        started_s = time.perf_counter()
        await asyncio.gather(*(self._endpoint.complete(prompt, 2) for prompt in prompts))
        tokens_per_s = sum(map(len, prompts)) / (time.perf_counter() - started_s)
        print(f"Cold prompts are computed at {tokens_per_s:,.0f} tokens a second.", flush=True)
        for setup, share in self._shares.items():
            self._predicted_rates[setup] = queue_rate(self._traffic, tokens_per_s / (1 - share), self._flags.limit)

    async def search(self, setup: str, kvd: Path | None, ends_s: float) -> None:
        endpoint, traffic, predicted = self._endpoint, self._traffic, self._predicted_rates[setup]

        async def trial(rate: float) -> Replay:
            await endpoint.reset_prefix_cache()
            if kvd:
                await asyncio.to_thread(empty_ram, kvd)
            result = await replay(endpoint, traffic, traffic.speed_for(rate), self._flags.limit, gives_up=True)
            print(f"{setup}: {result}", flush=True)
            return result

        def has_time_for(rate: float) -> bool:
            return time.monotonic() + len(traffic.requests) / rate < own_end_s

        own_end_s = time.monotonic() + (ends_s - time.monotonic()) / (len(SETUPS) - len(self.searches))
        found = await rate_search.search(trial, self._correction * predicted, MAX_TRIALS, FIRST_STEP, has_time_for)
        self.searches[setup] = found
        if found.highest_rate_kept and found.lowest_rate_missed:
            self._correction = (found.highest_rate_kept * found.lowest_rate_missed) ** 0.5 / predicted

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for setup in reversed(SETUPS):
            found, share = self.searches[setup], self._shares[setup]
            best = next((trial for trial in reversed(found.trials) if trial.kept_limit), None)
            rows.append(
                {
                    "setup": setup,
                    "rate_kept": found.highest_rate_kept,
                    "rate_missed": found.lowest_rate_missed,
                    "predicted_rate": self._predicted_rates[setup],
                    "hit_share": best and best.hit_share,
                    "predicted_share": share,
                    "p90_ms": best and best.first_token_p90_ms,
                    "trials": [dataclasses.asdict(trial) for trial in found.trials],
                }
            )
        return rows


async def measure(flags: argparse.Namespace, folder: Path, kvd: Path) -> list[dict[str, Any]]:
    ends_s = time.monotonic() + flags.seconds
    trace = slice_of(read_trace(flags.trace, timed=True), flags.minutes, flags.requests, flags.max_input_len)
    model = flags.model or shapes.write(flags.shape, folder / "model")
    config = json.loads((model / "config.json").read_text())
    traffic = Traffic(trace, config.get("text_config", config)["vocab_size"], max_output_len=REPLY_TOKENS)
    serving = f"--load-format dummy --skip-tokenizer-init --max-num-seqs 8 --max-model-len {flags.max_input_len + 64}"
    serving += f" --kv-cache-memory-bytes {flags.gpu_cache} --no-enable-log-requests"
    async with contextlib.AsyncExitStack() as stack:
        with_disk = stack.enter_context(contextlib.ExitStack())
        disk = ["--disk", str(folder / "disk"), "--disk-size", flags.disk_size]
        with_disk.enter_context(daemon(kvd, "--ram", flags.ram, *disk))
        server = stack.enter_context(ServerProcess([str(model), *serving.split(), "--kvd", str(kvd)], echo=True))
        sizes = _SHAPE.search(server.log)
        assert sizes is not None
        shares = predicted_shares(trace, Shape(*(int(size.replace(",", "")) for size in sizes.groups())), flags)
        runs = Runs(await stack.enter_async_context(Endpoint(server.url)), traffic, shares, flags)
        empty_ram(kvd)
        await runs.predict()
        await runs.search(SETUPS[0], kvd, ends_s)
        with_disk.close()
        with daemon(kvd, "--ram", flags.ram):
            await runs.search(SETUPS[1], kvd, ends_s)
        await runs.search(SETUPS[2], None, ends_s)
    return runs.rows()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, help="in Mooncake's format")
    parser.add_argument("--shape", choices=shapes.SHAPES, default="Qwen3.6-35B-A3B-FP8")
    parser.add_argument("--model", type=Path, help="a folder with a config.json, in place of the shape")
    parser.add_argument("--minutes", type=float, default=15, help="of the trace, from which chats are picked")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--max-input-len", type=int, default=32_768)
    parser.add_argument("--gpu-cache", default="3G")
    parser.add_argument("--ram", default="8G")
    parser.add_argument("--disk-size", default="40G")
    parser.add_argument("--disk", default="/var/tmp", help="where the disk tier goes")
    parser.add_argument("--limit", type=float, default=2, help="in seconds")
    parser.add_argument("--seconds", type=float, default=280, help="the time to plan for, the server's start included")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.disk) as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as pool:
        rows = uvloop.run(measure(flags, Path(folder), Path(pool, "kvd")))
        if flags.json:
            flags.json.write_text(json.dumps(rows, indent=1) + "\n")
        names = [name for name in rows[0] if name != "trials"]
        cells = [[row["setup"], *("-" if row[n] is None else f"{row[n]:.4g}" for n in names[1:])] for row in rows]
        print(table([name.upper().replace("_", " ") for name in names], cells), flush=True)


if __name__ == "__main__":
    main()
