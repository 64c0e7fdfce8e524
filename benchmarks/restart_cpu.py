"""SmolLM2 on the CPU: a prompt's first token cold, and from kvd's RAM after inferd is killed and started again.

python -m benchmarks.restart_cpu
"""

import asyncio
import signal
import statistics

from inferd.bench.client import Endpoint, Timing
from inferd.bench.launch import ServerProcess
from kvd.client import PrivateDaemon

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 3
SHELVES = 222  # About 2,000 tokens.


async def ask(url: str) -> list[Timing]:
    async with Endpoint(url) as endpoint:
        timings = []
        for store in range(REPEATS):
            facts = " ".join(f"Shelf {n + 100} holds nails." for n in range(SHELVES))
            timings.append(await endpoint.chat([{"role": "user", "content": f"Store {store}. {facts} Any maps?"}], 8))
        return timings


def main() -> None:
    runs = []
    with PrivateDaemon(1 << 30) as daemon:
        for _ in ("cold", "restored"):
            with ServerProcess([MODEL, "--device", "cpu", "--kvd", str(daemon.directory)]) as server:
                runs.append(asyncio.run(ask(server.url)))
                server.stop(signal.SIGKILL)
    cold_ms, restored_ms = (1e3 * statistics.median(timing.first_token_s for timing in run) for run in runs)
    same = [timing.text for timing in runs[0]] == [timing.text for timing in runs[1]]
    print(f"prompt tokens  {runs[1][0].prompt_tokens}, restored {[timing.cached_by_tier for timing in runs[1]]}")
    print(f"cold           {cold_ms:.0f} ms")
    print(f"restored       {restored_ms:.0f} ms, {cold_ms / restored_ms:.1f} times sooner, same words: {same}")


if __name__ == "__main__":
    main()
