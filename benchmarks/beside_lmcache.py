"""kvd and LMCache's server on the CPU, in one run, with the same pages and the same ceilings.

LMCache is no dependency of this project. Give it an environment of its own:

    python3 -m venv /tmp/lmcache && /tmp/lmcache/bin/pip install lmcache==0.5.7.post1
    .venv/bin/python benchmarks/beside_lmcache.py /tmp/lmcache

Both copy the paged KV of Qwen3.5-27B; its state is left out, since one of LMCache's modes takes only one group. kvd
validates what it copies, evicts while it stores, and looks up 2,048 keys among a million objects. LMCache evicts
between the timed calls, and looks up its 512 larger chunks in an index that holds only a few prompts. It hashes the
tokens inside its lookup, so kvd's row is shown with and without the hashing.
"""

import json
import os
import signal
import socket
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from kvd.bench.copies import measure_copies
from kvd.bench.devices import Cpu
from kvd.bench.lookups import echo_timer, measure_lookups
from kvd.bench.shapes import SHAPES, Attention
from kvd.cli.output import share, table
from kvd.client import chain_keys, root_key

KV = Attention("kv", layers=16, heads=4, head_dim=256)
LOOKUP_TOKENS = 131072
# LMCache sends usage data unless this is set before its first import.
ENVIRONMENT = os.environ | {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_LOG_LEVEL": "WARNING"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def lmcache_server(venv: Path, mode: str, size_gb: float) -> Iterator[str]:
    port, http_port = free_port(), free_port()
    flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port} --disable-observability"
    flags += f" --l1-size-gb {size_gb} --no-l1-use-lazy --eviction-policy LRU --supported-transfer-mode {mode}"
    flags += " --eviction-trigger-watermark 0.45 --eviction-ratio 0.5"  # Evicting early, it reuses touched memory.
    if mode == "engine_driven":
        flags += f" --shm-name beside_kvd_{port}"  # Without it, the bytes go through the socket.
    command = [venv / "bin/lmcache", "server", *flags.split()]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=ENVIRONMENT, stdout=log, stderr=log) as server,
    ):
        try:
            while not is_listening(http_port):
                if server.poll() is not None:
                    log.seek(0)
                    raise click.ClickException(f"LMCache's server did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield f"tcp://127.0.0.1:{port}"
        finally:
            server.send_signal(signal.SIGINT)


def drive(venv: Path, **arguments: object) -> dict[str, float]:
    command = [venv / "bin/python", Path(__file__).with_name("lmcache_driver.py"), json.dumps(arguments)]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"LMCache's client failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


@click.command(help=__doc__.splitlines()[0])
@click.argument("venv", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tokens", default=4096, show_default=True, help="To copy; a multiple of 256.")
@click.option("--rounds", default=5, show_default=True)
@click.option("--objects", default=1_000_000, show_default=True, help="In kvd's index during lookups.")
def main(venv: Path, tokens: int, rounds: int, objects: int) -> None:
    cpu = Cpu()
    SHAPES["paged KV"] = [KV]
    copies, lookups = measure_copies(cpu, "paged KV", tokens, rounds), measure_lookups(objects)
    prompt = list(range(LOOKUP_TOKENS))
    hashing_s = statistics.median(timeit.repeat(lambda: chain_keys(root_key(), prompt), number=1, repeat=9))
    shares = [share(copies.store_rate, copies.store_ceiling), share(copies.load_rate, copies.load_ceiling)]
    rows = [
        ["kvd", *shares, f"{lookups.lookup_s / lookups.echo_s:.1f}"],
        ["kvd, with hashing the tokens", *shares, f"{(lookups.lookup_s + hashing_s) / lookups.echo_s:.1f}"],
    ]
    for mode in ("engine_driven", "lmcache_driven"):
        with lmcache_server(venv, mode, round(4 * copies.size_bytes / 2**30, 2)) as url:
            shape = (KV.layers, KV.heads, KV.head_dim)
            copy = drive(venv, url=url, mode=mode, tokens=tokens, shape=shape, rounds=rounds)
            memcpy_s = copies.size_bytes / statistics.median(cpu.ceiling_rate(is_load=True) for _ in range(rounds))
            lookup = drive(venv, url=url, mode=mode, tokens=LOOKUP_TOKENS, shape=(1, 1, 16), rounds=rounds)
            with tempfile.TemporaryDirectory() as directory, echo_timer(Path(directory)) as echo_s:
                round_trips = lookup["lookup_s"] / statistics.median(echo_s() for _ in range(50))
        shares = [share(memcpy_s, copy["store_s"]), share(memcpy_s, copy["load_s"])]
        rows.append([f"LMCache, {mode}", *shares, f"{round_trips:.1f}"])
    click.echo(f"{tokens} tokens ({copies.size_bytes >> 20} MiB); memcpy runs at {copies.load_ceiling / 1e9:.1f} GB/s")
    click.echo(table(["", "STORE / MEMCPY", "LOAD / MEMCPY", "LOOKUP OF 128K / ROUND TRIP"], rows))


if __name__ == "__main__":
    main()
