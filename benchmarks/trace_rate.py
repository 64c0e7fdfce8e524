"""The request rate at which 90% of a real trace's first tokens come within 2 s: without kvd, with RAM, and with a disk.

    python -m benchmarks.trace_rate conversation_trace.jsonl [--json FILE]

The defaults suit a GPU of 80 GB, with random weights. A slice of whole chats stands for the trace, and the caches are
small so that it outgrows them. Replies are cut short, so the rate is that of prefill. Beside each measurement stand the
hit share that `kvd replay` predicts, and the rate that a plain queue would keep with that share and free hits.
Few replays fit the time, so each rate is aimed with that queue, at the speed that explains the replay before it.
"""

import argparse
import asyncio
import bisect
import contextlib
import dataclasses
import json
import math
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import shapes
from benchmarks.serving import wait_for_engines
from inferd.bench.client import Endpoint
from inferd.bench.launch import ServerProcess
from inferd.bench.replay import Replay, replay
from inferd.bench.traffic import Traffic
from kvd import protocol
from kvd.admin import Admin
from kvd.cli.output import table
from kvd.sizes import format_size, parse_size
from kvd.sizing import replay as prediction
from kvd.sizing.traces import Prompt, Shape, Trace, read_trace

SETUPS = ("RAM and disk", "RAM", "without kvd")
"""In the order of their runs. One engine serves them all, while its daemon is restarted and then stopped."""
REPLY_TOKENS = 4
PRECISION = 1.06
USUAL_TRIALS, MAX_TRIALS = 3, 8
_SPARE_DISK_BYTES = 6 << 30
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
        prediction.replay(trace.prompts, trace.block_tokens, shape, size_bytes)
        for size_bytes in (flags.disk_size, flags.ram, flags.gpu_cache)
    )
    return dict(zip(SETUPS, (disk.hit_rate, ram.hit_rate, gpu.lru_hit_rate), strict=True))


def queue_p90_s(traffic: Traffic, rate: float, tokens_per_s: float) -> float:
    """If prompts are computed one after another."""
    speed, done_s, waits_s = traffic.speed_for(rate), 0.0, []
    for request in traffic.requests:
        done_s = max(done_s, request.arrival_s / speed) + request.prompt_tokens / tokens_per_s
        waits_s.append(done_s - request.arrival_s / speed)
    return sorted(waits_s)[-1 - len(waits_s) // 10]


def least(holds: Callable[[float], bool]) -> float:
    """The number from 0.01 to 10^8 from which on a condition holds, to a thousandth."""
    return 0.01 * 1.001 ** bisect.bisect(range(23_000), False, key=lambda step: holds(0.01 * 1.001**step))


def queue_rate(traffic: Traffic, tokens_per_s: float, limit_s: float) -> float:
    """The highest rate that keeps the limit."""
    return least(lambda rate: queue_p90_s(traffic, rate, tokens_per_s) > limit_s)


@contextlib.contextmanager
def daemon(directory: Path, *flags: str) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-m", "kvd", "serve", "--dir", str(directory), *flags])
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def empty(kvd: Path) -> None:
    wait_for_engines(kvd, 1)
    with Admin(kvd) as admin:
        admin.ask(protocol.Evict(), protocol.Evicted)


class Runs:
    def __init__(
        self, endpoint: Endpoint, traffic: Traffic, shares: dict[str, float], flags: argparse.Namespace
    ) -> None:
        self._endpoint, self._traffic, self._shares, self._flags = endpoint, traffic, shares, flags
        self._predicted_rates: dict[str, float] = {}
        self._correction = 0.9
        """The last search's result as a share of its prediction, from which the next one starts."""
        self.rows: list[dict[str, Any]] = []

    async def predict(self) -> None:
        traffic, limit_s = self._traffic, self._flags.limit
        sample = random.Random(0).sample(traffic.requests, min(12, len(traffic.requests)))
        prompts = [traffic.prompt(request, b"guess %d" % index) for index, request in enumerate(sample)]
        started_s = time.perf_counter()
        await asyncio.gather(*(self._endpoint.complete(prompt, 2) for prompt in prompts))
        tokens_per_s = sum(map(len, prompts)) / (time.perf_counter() - started_s)
        print(f"Cold prompts are computed at {tokens_per_s:,.0f} tokens a second.", flush=True)
        if queue_p90_s(traffic, 0.01, tokens_per_s) > limit_s:
            raise SystemExit("So no rate keeps the limit; lower --max-input-len.")
        for setup, share in self._shares.items():
            rate = self._predicted_rates[setup] = queue_rate(traffic, tokens_per_s / (1 - share), limit_s)
            print(f"{setup}: {share:.1%} of hits and {rate:.3g} requests a second are predicted", flush=True)

    async def search(self, setup: str, kvd: Path | None, ends_s: float) -> None:
        """It may take its share of the time that is left, and `USUAL_TRIALS` to find a rate on either side."""
        predicted, later = self._predicted_rates[setup], SETUPS[SETUPS.index(setup) :]
        share = 1 / predicted / sum(1 / self._predicted_rates[other] for other in later)
        own_end_s = time.monotonic() + share * (ends_s - time.monotonic())
        trials: list[Replay] = []
        kept, missed, best, rate = 0.0, math.inf, None, self._correction * predicted
        while len(trials) < MAX_TRIALS and missed > PRECISION * kept:
            has_time = time.monotonic() + len(self._traffic.requests) / rate < own_end_s
            if not has_time and (len(trials) >= USUAL_TRIALS or (kept and missed < math.inf)):
                break
            trials.append(trial := await self._trial(setup, kvd, rate))
            kept, missed, best = (rate, missed, trial) if trial.kept_limit else (kept, rate, best)
            estimate = min(max(self._estimate(rate, trial), kept), missed)
            # A little beyond the estimate, on the side where the bound is looser.
            rate = estimate * PRECISION ** (0.49 if missed / estimate > estimate / (kept or 1e-9) else -0.49)
            rate = rate if kept < rate < missed else math.sqrt(kept * missed)
        self._correction = estimate / predicted
        row = {
            "setup": setup,
            "rate_kept": kept or None,
            "rate_missed": missed if missed < math.inf else None,
            "predicted_rate": predicted,
            "hit_share": (best or trials[-1]).hit_share,
            "predicted_share": self._shares[setup],
            "p90_ms": best and best.first_token_p90_ms,
        }
        print(json.dumps(row), flush=True)
        self.rows.insert(0, row | {"trials": [dataclasses.asdict(trial) for trial in trials]})
        if self._flags.json:
            self._flags.json.write_text(json.dumps(self.rows, indent=1) + "\n")

    async def _trial(self, setup: str, kvd: Path | None, rate: float) -> Replay:
        started_s = time.monotonic()
        await self._endpoint.reset_prefix_cache()
        if kvd:
            await asyncio.to_thread(empty, kvd)
        result = await replay(self._endpoint, self._traffic, self._traffic.speed_for(rate), self._flags.limit)
        print(f"{setup}, in {time.monotonic() - started_s:.0f} s: {result}", flush=True)
        return result

    def _estimate(self, rate: float, trial: Replay) -> float:
        """The highest rate for a queue that is just so fast as to give this trial's percentile."""
        p90_s = math.inf if trial.first_token_p90_ms is None else trial.first_token_p90_ms / 1e3
        tokens_per_s = least(lambda speed: queue_p90_s(self._traffic, rate, speed) <= p90_s)
        return min(max(queue_rate(self._traffic, tokens_per_s, self._flags.limit), rate / 1.5), 2 * rate)


async def measure(flags: argparse.Namespace, folder: Path, kvd: Path) -> list[dict[str, Any]]:
    ends_s = time.monotonic() + flags.seconds
    trace = slice_of(read_trace(flags.trace, timed=True), flags.minutes, flags.requests, flags.max_input_len)
    flags.disk_size = min(flags.disk_size, shutil.disk_usage(folder).free - _SPARE_DISK_BYTES)
    model = flags.model or shapes.write(flags.shape, folder / "model")
    config = json.loads((model / "config.json").read_text())
    traffic = Traffic(trace, config.get("text_config", config)["vocab_size"], max_output_len=REPLY_TOKENS)
    serving = f"--load-format dummy --skip-tokenizer-init --max-num-seqs 8 --max-model-len {flags.max_input_len + 64}"
    serving += f" --kv-cache-memory-bytes {flags.gpu_cache} --no-enable-log-requests"
    async with contextlib.AsyncExitStack() as stack:
        with_disk = stack.enter_context(contextlib.ExitStack())
        disk = ["--disk", str(folder / "disk"), "--disk-size", str(flags.disk_size)]
        with_disk.enter_context(daemon(kvd, "--ram", str(flags.ram), *disk))
        server = stack.enter_context(ServerProcess([str(model), *serving.split(), "--kvd", str(kvd)], echo=True))
        sizes = _SHAPE.search(server.log)
        assert sizes is not None
        shape = Shape(*(int(size.replace(",", "")) for size in sizes.groups()))
        tokens = sum(request.prompt_tokens for request in traffic.requests)
        caches = ", ".join(map(format_size, (flags.gpu_cache, flags.ram, flags.disk_size)))
        print(
            f"{len(traffic.requests)} prompts of {tokens:,} tokens, whose KV alone is "
            f"{format_size(tokens * shape.token_bytes)}. The GPU, RAM and disk hold {caches}.",
            flush=True,
        )
        shares = predicted_shares(trace, shape, flags)
        runs = Runs(await stack.enter_async_context(Endpoint(server.url)), traffic, shares, flags)
        wait_for_engines(kvd, 1)
        await runs.predict()
        await runs.search(SETUPS[0], kvd, ends_s)
        with_disk.close()
        with daemon(kvd, "--ram", str(flags.ram)):
            await runs.search(SETUPS[1], kvd, ends_s)
        await runs.search(SETUPS[2], None, ends_s)
    return runs.rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, help="in Mooncake's format")
    parser.add_argument("--shape", choices=shapes.SHAPES, default="Qwen3.6-35B-A3B-FP8")
    parser.add_argument("--model", type=Path, help="a folder with a config.json, in place of the shape")
    parser.add_argument("--minutes", type=float, default=15, help="of the trace, from which chats are picked")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--max-input-len", type=int, default=32_768)
    parser.add_argument("--gpu-cache", type=parse_size, default="3G")
    parser.add_argument("--ram", type=parse_size, default="8G")
    parser.add_argument("--disk-size", type=parse_size, default="40G", help="at most what is free")
    parser.add_argument("--disk", default="/var/tmp", help="where the disk tier goes")
    parser.add_argument("--limit", type=float, default=2, help="in seconds")
    parser.add_argument("--seconds", type=float, default=280, help="the time to plan for, the server's start included")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.disk) as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as pool:
        rows = uvloop.run(measure(flags, Path(folder), Path(pool, "kvd")))
        names = [name for name in rows[0] if name != "trials"]
        cells = [[row["setup"], *("-" if row[n] is None else f"{row[n]:.4g}" for n in names[1:])] for row in rows]
        print(table([name.upper().replace("_", " ") for name in names], cells), flush=True)


if __name__ == "__main__":
    main()
