"""Times an LMCache server through LMCache's own benchmark client. beside_lmcache.py runs it in LMCache's venv."""

import functools
import json
import statistics
import sys
import time

from lmcache.cli.commands.bench.server_bench import client as bench
from lmcache.cli.commands.bench.server_bench.config import BenchConfig

BLOCK_TOKENS = 64
WARM_UP_ROUNDS = 4

# That client sleeps 50 ms between asking whether a lookup is done, which would be counted against the server.
bench._poll_prefetch_status = functools.partial(bench._poll_prefetch_status, max_polls=10**6, poll_interval=0)


def measure(url: str, mode: str, tokens: int, shape: tuple[int, int, int], rounds: int) -> dict[str, float]:
    """Median seconds. `shape` is layers, heads and head size."""
    layers, heads, head_dim = shape
    blocks = tokens // BLOCK_TOKENS + 1
    spec = f"(2,{blocks},{BLOCK_TOKENS},{heads},{head_dim}):bfloat16:{layers}"
    config = BenchConfig(url, "", "cpu", mode, 1, False, tokens, spec, blocks, BLOCK_TOKENS, 1, "random", 120.0)
    client = bench.ServerBenchClient(config, lambda _: None)
    client.start()
    samples = []
    try:
        for number in range(WARM_UP_ROUNDS + rounds):
            prompt = [number, tokens, *range(tokens - 2)]
            request = client.create_request(number, f"cold-{tokens}-{number}", "cold", token_ids=prompt)
            client.lookup(request)
            stored = client.store(request, 0, tokens)
            client.release_request(request)
            time.sleep(0.2)  # A store is answered before it is visible; that wait is not counted.
            request = client.create_request(number, f"warm-{tokens}-{number}", "warm", token_ids=prompt)
            found = client.lookup(request)
            loaded = client.retrieve(request, 0, tokens)
            client.release_request(request)
            if not (stored.succeeded and found.is_full_hit and loaded.succeeded):
                sys.exit(f"LMCache did not give a full hit: {stored}, {found}, {loaded}")
            time.sleep(1)  # The server evicts once a second.
            samples.append({"store_s": stored, "lookup_s": found, "load_s": loaded})
    finally:
        client.close()
    return {
        name: statistics.median(sample[name].latency_ms for sample in samples[WARM_UP_ROUNDS:]) / 1000
        for name in samples[0]
    }


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
