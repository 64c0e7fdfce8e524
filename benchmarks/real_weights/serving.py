"""The programs under test, as a user runs them."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from inferd.bench.client import Endpoint, Timing
from inferd.bench.launch import ServerProcess

Prompt = list[int] | list[dict[str, str]]
"""Token ids, or a chat."""


class Kvd:
    """A standalone daemon with a disk tier."""

    def __init__(self, pool: Path, disk: Path) -> None:
        self.pool = pool
        self.process = subprocess.Popen(self._command("serve", "--ram", "2G", "--disk", str(disk), "--disk-size", "4G"))
        while subprocess.run(self._command("status"), capture_output=True).returncode:
            if self.process.poll() is not None:
                raise SystemExit("kvd did not start")
            time.sleep(0.2)

    def run(self, *arguments: str) -> None:
        subprocess.run(self._command(*arguments), check=True, stdout=subprocess.DEVNULL)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _command(self, *arguments: str) -> list[str]:
        return [sys.executable, "-m", "kvd", *arguments, "--dir", str(self.pool)]


def kill(server: ServerProcess) -> None:
    """`kill -9` of the engine and the server."""
    pid = server.process.pid
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        os.kill(int(child), signal.SIGKILL)
    server.stop(signal.SIGKILL)


def post(server: ServerProcess, path: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.loads(response.read() or "null")


def prompt_logprobs(server: ServerProcess, prompt: str | list[int]) -> list[float]:
    """Of every token but the first."""
    reply = post(server, "/v1/completions", {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0})
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


@dataclass
class Round:
    replies: list[Timing]
    drafted: int
    accepted: int

    @property
    def answers(self) -> list[tuple[str, list[int], list[float]]]:
        return [(reply.text, reply.tokens, reply.logprobs) for reply in self.replies]

    @property
    def tokens_per_s(self) -> float:
        """Of decoding alone."""
        seconds = sum(reply.arrivals_s[-1] - reply.first_token_s for reply in self.replies)
        return sum(reply.output_tokens - 1 for reply in self.replies) / seconds


def ask(server: ServerProcess, prompts: list[Prompt], reply_tokens: int, **fields: Any) -> Round:
    """One after another."""

    async def in_turn() -> list[Timing]:
        async with Endpoint(server.url) as endpoint:
            return [
                await endpoint.chat(prompt, reply_tokens, **fields | {"logprobs": None})
                if isinstance(prompt[0], dict)
                else await endpoint.complete(prompt, reply_tokens, return_token_ids=True, **fields)
                for prompt in prompts
            ]

    before = _draft_counters(server)
    replies = asyncio.run(in_turn())
    return Round(replies, *(after - earlier for after, earlier in zip(_draft_counters(server), before, strict=True)))


def _draft_counters(server: ServerProcess) -> list[int]:
    with urllib.request.urlopen(f"{server.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return [int(values[f"inferd_{name}_total"]) for name in ("draft_tokens", "accepted_draft_tokens")]
