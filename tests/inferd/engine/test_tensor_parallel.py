"""Any number of ranks gives one rank's tokens, and reads what any other number stored."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kvd.client import PrivateDaemon
from tests.support import quantised, tiny
from tests.support.daemon.wire import SocketSpeaker, wait_until
from tests.support.engines.engine import running
from tests.support.engines.forked_ranks import fork_ranks
from tests.support.serving.server import SMALL, Server


@pytest.fixture
def forked(monkeypatch):
    fork_ranks(monkeypatch)


@pytest.mark.parametrize("name", [*tiny.NAMES, *quantised.NAMES])
def test_a_cache_written_by_two_ranks_hits_with_one_and_four(name, kvd, forked):
    family = tiny if name in tiny.NAMES else quantised
    settings = quantised.flags(name) if family is quantised else {}
    settings["num_speculative_tokens"] = 2 * name.startswith("qwen3_5")
    prompt = tiny.prompt(1, 270)
    expected = family.greedy(name, prompt, 6)
    # How finer shards cut a format's blocks is tested with the formats, without the cost of processes.
    for ranks, cached in [(2, {}), (1, {"ram": 256}), (4, {"ram": 256})][: 3 if family is tiny else 2]:
        with running(family.checkpoint(name), kvd, tensor_parallel_size=ranks, **settings) as driver:
            reply = driver.generate(prompt, 6)
            assert (reply.tokens, reply.cached) == (expected, cached), ranks


def hit_blocks(directory):
    with contextlib.closing(SocketSpeaker(directory, attach=False)) as speaker:
        return speaker.status().counters["hit_blocks_ram"]


def test_replicated_heads_are_stored_once_and_one_ranks_bad_part_fails_all(kvd, forked):
    prompt = tiny.prompt(2, 200)
    expected = tiny.greedy("qwen3_5", prompt, 6)
    with running("qwen3_5", kvd, tensor_parallel_size=4) as four, running("qwen3_5", kvd) as one:
        assert four.generate(prompt, 6).tokens == expected
        request_id, seq = one.follow(prompt, 6)
        one.drain()
        assert (one.replies[request_id].tokens, one.replies[request_id].cached) == (expected, {"ram": 192})
        one.damage(kvd, seq, "attention", 1)  # The last head, which rank 0 of four never reads.
        for cached in ({}, {"ram": 192}):
            four.engine.reset_prefix_cache()
            reply = four.generate(prompt, 6)
            assert (reply.tokens, reply.cached) == (expected, cached)
        assert four.engine.stats().failed_loads == 1
        before = hit_blocks(kvd)
        four.engine.reset_prefix_cache()
        four.generate(prompt, 6)
        assert hit_blocks(kvd) == before + 3, "four ranks' hit counts once"


@pytest.mark.gpu
def test_two_ranks_on_one_gpu(kvd, monkeypatch):
    monkeypatch.setenv("INFERD_SHARE_GPU", "1")
    prompt = tiny.prompt(3, 270)
    expected = tiny.greedy("qwen3_5", prompt, 8)
    with running("qwen3_5", kvd, device="cuda", tensor_parallel_size=2, num_speculative_tokens=3) as driver:
        for cached in ({}, {"ram": 256}):
            driver.engine.reset_prefix_cache()
            reply = driver.generate(prompt, 8)
            assert (reply.tokens, reply.cached) == (expected, cached)
    with running("qwen3_5", kvd) as on_cpu:
        reply = on_cpu.generate(prompt, 8)
        assert (reply.tokens, reply.cached) == (expected, {"ram": 256})


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", quantised.NAMES)
def test_each_format_cold_and_restored_on_the_gpu(name, ranks, kvd, monkeypatch):
    monkeypatch.setenv("INFERD_SHARE_GPU", "1")
    settings = quantised.flags(name) | {"num_speculative_tokens": 2 * name.startswith("qwen3_5")}
    prompt = tiny.prompt(10 + ranks, 270)
    expected = quantised.greedy(name, prompt, 8)
    with running(quantised.checkpoint(name), kvd, device="cuda", tensor_parallel_size=ranks, **settings) as driver:
        for cached in ({}, {"ram": 256}):
            driver.engine.reset_prefix_cache()
            reply = driver.generate(prompt, 8)
            assert (reply.tokens, reply.cached) == (expected, cached)


def children(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


def test_a_ranks_death_ends_the_server_with_an_error():
    flags = ["--skip-tokenizer-init", "--device", "cpu", "-tp", "2", "--kv-offloading-size", "0"]
    with Server(tiny.checkpoint("qwen3_5"), *flags) as server:
        (leader,) = children(server.process.pid)
        (follower,) = children(leader)
        stream = server.stream("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 10_000, "ignore_eos": True})
        next(stream)
        os.kill(follower, signal.SIGKILL)
        assert "rank has died" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(30) != 0
        assert not is_running(leader) and "Traceback" not in server.log


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_two_machines_under_torchrun_each_with_its_own_kvd():
    prompt, master, port = tiny.prompt(4, 200), free_port(), free_port()
    server = Server.__new__(Server)  # Only its client side: torchrun starts the processes.
    server.url, server._output = f"http://127.0.0.1:{port}", b""

    def machine(node, daemon):
        torchrun = (
            f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {master}"
        )
        flags = f"-tp 2 --device cpu --skip-tokenizer-init --port {port} --kvd {daemon.directory}"
        command = [sys.executable, *torchrun.split(), "-m", "inferd", "serve", tiny.checkpoint("qwen3_5"), *SMALL]
        return subprocess.Popen([*command, *flags.split()], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    def is_ready():
        assert all(process.poll() is None for process in machines)
        try:
            return server.request("/health")[0] == 200
        except OSError:
            return time.sleep(0.2)

    with PrivateDaemon(16 << 20) as first, PrivateDaemon(16 << 20) as second:
        machines = [machine(0, first), machine(1, second)]
        try:
            wait_until(is_ready, 200)
            for tiers in ({}, {"ram": 192}):
                answer = server.complete(prompt, 6)
                assert (answer.tokens, answer.tiers) == (tiny.greedy("qwen3_5", prompt, 6), tiers)
                server.reset_prefix_cache()
            (front,) = children(machines[0].pid)
            os.kill(front, signal.SIGKILL)
            assert all(process.wait(60) != 0 for process in machines)
        finally:
            for process in machines:
                process.terminate()
                process.wait()
