"""The first token of a hit in a Redis server behind a throttled link. It needs redis-server or valkey-server.

    python -m benchmarks.slow_link [--lengths 256,1024,2048] [--rates 4,1000,32] [--repeats 4]
    python -m benchmarks.slow_link --shape Qwen3.5-27B-W4A16 --lengths 1024,8192 --rates 200,inf

The model is SmolLM2 on the CPU, or else a shape with random weights, of which the GPU must hold three.
Three engines take turns: one that chooses, one with --always-load-hits, and one without kvd. Two requests at each rate
are shown by themselves: the first after the link has changed, and the first after kvd's start. Last, the link
stalls half way through a load.
"""

import argparse
import asyncio
import contextlib
import math
import random
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import shapes
from benchmarks.serving import wait_for_engines
from inferd.bench.client import Endpoint, Timing
from inferd.bench.first_token import push_below_ram
from inferd.bench.launch import ServerProcess
from tests.support.daemon.valkey_servers import Server
from tests.support.daemon.wire import DaemonProcess

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 4
PAUSE_S = 1.0
"""Before each request, so that none competes with the last one's stores."""
_CPU_FLAGS = "--device cpu --kv-cache-memory-bytes 256M"
_GPU_FLAGS = "--load-format dummy --skip-tokenizer-init --max-model-len 32768 --kv-cache-memory-bytes 4G"
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 64 << 10, 1 << 20
_BURST_S = 0.002


class Link:
    """A port on loopback that leads to another. The replies on all its connections share `bytes_per_s`."""

    def __init__(self, target_port: int) -> None:
        self.bytes_per_s = math.inf
        self.flowing = threading.Event()
        self.flowing.set()
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._lock, self._free_at_s = threading.Lock(), 0.0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target_port))
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._carry, args=(source, sink, source is far), daemon=True).start()

    def _carry(self, source: socket.socket, sink: socket.socket, is_throttled: bool) -> None:
        with source, contextlib.suppress(OSError):
            while data := source.recv(self._piece_bytes()):
                if is_throttled:
                    self._wait_for(len(data))
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _piece_bytes(self) -> int:
        return int(min(max(_BURST_S * self.bytes_per_s, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES))

    def _wait_for(self, size_bytes: int) -> None:
        self.flowing.wait()
        with self._lock:
            now_s = time.monotonic()
            due_s = self._free_at_s = max(self._free_at_s, now_s - _BURST_S) + size_bytes / self.bytes_per_s
        if due_s > now_s:
            time.sleep(due_s - now_s)


class Bench:
    def __init__(self, link: Link, kvd: DaemonProcess, engines: dict[str, Endpoint]) -> None:
        self._link, self._kvd, self._engines = link, kvd, engines
        self._replies: dict[int, set[tuple[str | int, ...]]] = {}

    async def ask(
        self,
        engine: str,
        tokens: int,
        megabytes_per_s: float,
        stall_after_s: float | None = None,
        restarts: bool = False,
    ) -> Timing:
        """The prompt lies in the remote tier alone."""
        link, endpoint = self._link, self._engines[engine]
        link.bytes_per_s = math.inf
        await endpoint.reset_prefix_cache()
        await push_below_ram(self._engines["always"], self._kvd.directory)
        if restarts:
            self._kvd.kill()
            link.bytes_per_s = megabytes_per_s * 1e6
            self._kvd.start()
            wait_for_engines(self._kvd.directory, 2)
        await asyncio.sleep(PAUSE_S)
        link.bytes_per_s = megabytes_per_s * 1e6
        if stall_after_s is not None:
            asyncio.get_running_loop().call_later(stall_after_s, link.flowing.clear)
        timing = await endpoint.complete(random.Random(tokens).choices(range(100, 40_000), k=tokens), REPLY_TOKENS)
        link.flowing.set()
        self._replies.setdefault(tokens, set()).add((timing.text, *timing.tokens))
        return timing

    async def run(self, lengths: list[int], rates: list[float], repeats: int) -> None:
        for tokens in lengths:
            await self.ask("always", tokens, math.inf)
        print("MB/s  tokens  recomputed ms  always loaded ms  chosen ms  later than the better  chose")
        for rate in rates:
            first = await self.ask("choosing", lengths[-1], rate)
            for tokens in lengths:
                runs: dict[str, list[Timing]] = {name: [] for name in self._engines}
                for repeat in range(repeats):
                    # Whichever comes after the long recompute finds the processes and their memory cold.
                    for name in (*("choosing", "always")[:: -1 if repeat % 2 else 1], "without"):
                        runs[name].append(await self.ask(name, tokens, rate))
                times_s = [statistics.median(t.first_token_s for t in runs[name]) for name in ("without", "always")]
                _print_row(rate, tokens, times_s, runs["choosing"])
            _print_row(rate, lengths[-1], times_s, [first], ", as the first at this rate")
            restarted = await self.ask("choosing", lengths[-1], rate, restarts=True)
            _print_row(rate, lengths[-1], times_s, [restarted], ", as the first after kvd's start")
        stall_s = times_s[1] / 2
        stalled = await self.ask("choosing", lengths[-1], rates[-1], stall_s)
        print(
            f"With a stall after {1e3 * stall_s:.0f} ms: {1e3 * stalled.first_token_s:.0f} ms, "
            f"with {stalled.cached_tokens} tokens loaded ({stalled.hit_end})."
        )
        print(f"Each prompt always had the same reply: {all(len(texts) == 1 for texts in self._replies.values())}")


def _print_row(rate: float, tokens: int, others_s: list[float], chosen: list[Timing], remark: str = "") -> None:
    chosen_s = statistics.median(timing.first_token_s for timing in chosen)
    ways = " or ".join(sorted({"to load" if timing.cached_tokens else "to compute" for timing in chosen}))
    print(
        f"{rate:4g} {tokens:7} {1e3 * others_s[0]:14.0f} {1e3 * others_s[1]:17.0f} {1e3 * chosen_s:10.0f} "
        f"{chosen_s / min(others_s) - 1:+22.1%}  {ways}{remark}",
        flush=True,
    )


@contextlib.contextmanager
def _servers(shape: str | None) -> Iterator[tuple[Link, DaemonProcess, dict[str, str]]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = Server(folder / "redis")
        stack.callback(redis.close)
        link = Link(redis.port)
        remote = ["--remote", f"redis://127.0.0.1:{link.port}", "--remote-compression", "none"]
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")), "kvd")
        kvd = stack.enter_context(DaemonProcess(directory, *remote, ram="4G" if shape else "512M"))
        engines = {
            "choosing": ["--kvd", str(directory)],
            "always": ["--kvd", str(directory), "--always-load-hits"],
            "without": ["--kv-offloading-size", "0"],
        }
        common = (
            [str(shapes.write(shape, folder / "model")), *_GPU_FLAGS.split()] if shape else [MODEL, *_CPU_FLAGS.split()]
        )
        servers = {name: ServerProcess([*common, *own, "--max-num-seqs", "8"]) for name, own in engines.items()}
        for server in servers.values():
            stack.callback(server.stop)
        yield link, kvd, {name: server.wait_ready().url for name, server in servers.items()}


async def _measure(shape: str | None, lengths: list[int], rates: list[float], repeats: int) -> None:
    with _servers(shape) as (link, kvd, urls):
        async with contextlib.AsyncExitStack() as stack:
            engines = {name: await stack.enter_async_context(Endpoint(url)) for name, url in urls.items()}
            await Bench(link, kvd, engines).run(lengths, rates, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=shapes.SHAPES)
    parser.add_argument("--lengths", default="256,1024,2048", help="in tokens, ascending")
    parser.add_argument("--rates", default="4,1000,32", help="in MB/s; loading should pay at the last")
    parser.add_argument("--repeats", type=int, default=4)
    flags = parser.parse_args()
    lengths, rates = [*map(int, flags.lengths.split(","))], [*map(float, flags.rates.split(","))]
    asyncio.run(_measure(flags.shape, lengths, rates, flags.repeats))


if __name__ == "__main__":
    main()
