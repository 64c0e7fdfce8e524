"""Plays a Mooncake-format trace to a real daemon, and compares its live estimate with `kvd replay`.

It fails if any two differ by more than three points.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from kvd.cli.output import table
from kvd.sizing import replay, traces
from tests.support.daemon import trace_player
from tests.support.daemon.trace_player import TOKEN_BYTES, TRACE_BLOCK_TOKENS
from tests.support.daemon.wire import DaemonProcess, SocketSpeaker

_AHEAD_PROMPTS = 500  # An hour's traffic comes in a minute here, so the player waits for the estimator.


def _estimator_use(daemon_pid: int) -> tuple[float, int]:
    """Its CPU seconds and its resident bytes."""
    pid = Path(f"/proc/{daemon_pid}/task/{daemon_pid}/children").read_text().split()[0]
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK"), int(fields[23]) * os.sysconf("SC_PAGESIZE")


def measure(prompts: list[traces.Prompt], capacity_tokens: int, snapshot_pages: int) -> bool:
    shape = traces.Shape(TOKEN_BYTES, snapshot_pages * 4096)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as parent,
        DaemonProcess(f"{parent}/kvd", ram=capacity_tokens * TOKEN_BYTES) as daemon,
    ):
        speaker = SocketSpeaker(daemon.directory, trace_player.groups(snapshot_pages))
        for start in range(0, len(prompts), _AHEAD_PROMPTS):
            for prompt in prompts[start : start + _AHEAD_PROMPTS]:
                trace_player.play(speaker, prompt)
            counters = speaker.status().counters
            while not (estimate := speaker.status().estimate) or estimate.lookup_tokens < counters["lookup_tokens"]:
                time.sleep(0.2)
        cpu_s, resident_bytes = _estimator_use(daemon.process.pid)
        speaker.close()
    rows, close = [], True
    for what_if in estimate.what_ifs:
        live = what_if.hit_tokens / estimate.lookup_tokens
        replayed = replay.replay(prompts, TRACE_BLOCK_TOKENS, shape, what_if.capacity_bytes).hit_rate
        close &= abs(live - replayed) <= 0.03
        rows.append([what_if.scale, f"{live:.1%}", f"{replayed:.1%}", f"{100 * (live - replayed):+.1f}"])
    hit_rate = counters["hit_tokens"] / counters["lookup_tokens"]
    print(f"\n{capacity_tokens:,} tokens, snapshots of {snapshot_pages} blocks: the daemon hit {hit_rate:.1%}")
    print(f"its estimator took {1000 * cpu_s / len(prompts):.1f} ms of CPU a prompt, and {resident_bytes >> 20} MiB")
    print(table(["SCALE", "ESTIMATE", "REPLAY", "POINTS"], rows), flush=True)
    return close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[3 * 10**6], help="the capacities of the daemon")
    parser.add_argument("--snapshot-blocks", type=int, nargs="+", default=[0, 37], help="37 is Qwen3.5-27B's")
    arguments = parser.parse_args()
    prompts = traces.read_trace(arguments.trace, TRACE_BLOCK_TOKENS).prompts
    close = [measure(prompts, tokens, pages) for tokens in arguments.tokens for pages in arguments.snapshot_blocks]
    raise SystemExit(not all(close))


if __name__ == "__main__":
    main()
