"""A real `inferd serve` for tests, and a small client for it.

with Server(checkpoint("qwen3_5"), "--skip-tokenizer-init") as server:
    answer = server.complete([1, 2, 3], max_tokens=8)
    answer.tokens, answer.cached_tokens, answer.tiers
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from inferd.bench.launch import ServerProcess
from kvd.admin import Admin
from kvd.errors import KvdError
from kvd.protocol import GetStatus, Status
from tests.support.shared import ROOT

TIMEOUT_S = 240
# Small enough to start quickly beside other tests. Later flags override these.
SMALL = ("--max-num-seqs", "16", "--kv-cache-memory-bytes", "64M")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Answer:
    body: dict

    @property
    def choice(self):
        return self.body["choices"][0]

    @property
    def tokens(self):
        return self.choice["token_ids"]

    @property
    def cached_tokens(self):
        return self.body["usage"]["prompt_tokens_details"]["cached_tokens"]

    @property
    def tiers(self):
        """The cached tokens by tier, for the tiers that gave any."""
        return self.body["usage"]["prompt_tokens_details"]["cached_tokens_by_tier"]


class HttpClient:
    """Talks to the server at `self.url`."""

    def request(self, path, body=None, headers=None):
        """(status, bytes). A body makes it a POST, and is sent as JSON unless it is bytes."""
        try:
            with self.open(path, body, headers) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def open(self, path, body=None, headers=None):
        """The response, unread. Closing it early disconnects."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"} | (headers or {}))
        return _DIRECT.open(request, timeout=TIMEOUT_S)

    def post(self, path, body):
        status, data = self.request(path, body)
        assert status == 200, (status, data)
        return json.loads(data) if data else None

    def stream(self, path, body):
        """Yields the chunks. Closing the generator disconnects."""
        with self.open(path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])

    def complete(self, prompt, max_tokens=8, **fields):
        """Greedy and past end-of-sequence, unless the fields say otherwise."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        return Answer(self.post("/v1/completions", body | {"return_token_ids": True} | fields))

    def chat(self, messages, max_tokens=8, **fields):
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "return_token_ids": True}
        return Answer(self.post("/v1/chat/completions", body | fields))

    def reset_prefix_cache(self):
        """Waits for the stores under way, and empties the engine's own cache."""
        self.post("/reset_prefix_cache", b"")

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_idle(self):
        """Until no request or transfer is left, and no page or state slot is held."""
        gauges = ("requests_running", "requests_waiting", "cache_transfers", "cache_units_in_use")
        wait_for(lambda: not any(self.metric(f"inferd_{gauge}") for gauge in gauges))


class Server(HttpClient, ServerProcess):
    """Starts at once; `with` or `wait_ready` waits for it."""

    def __init__(self, model, *flags, env=None):
        flags = [str(flag) for flag in flags]
        if not any(
            flag.replace("_", "-").startswith(("--kvd", "--kv-offloading-size", "--kv-transfer")) for flag in flags
        ):
            flags += ["--kv-offloading-size", "0.125"]
        super().__init__([str(model), *SMALL, *flags], env=_environment() | (env or {}))

    def wait_ready(self, timeout_s=TIMEOUT_S):
        return super().wait_ready(timeout_s)

    def kill(self):
        """kill -9 of the text process. Returns when its children are gone too."""
        return self.stop(signal.SIGKILL)


class Kvd:
    """A `kvd serve` in a folder of its own, for servers to attach to and to outlive them."""

    def __init__(self, *flags):
        self.directory = Path(tempfile.mkdtemp(prefix="kvd-test-", dir="/dev/shm"))
        self._command = [sys.executable, "-m", "kvd", "serve", "--dir", str(self.directory), *map(str, flags)]
        self._start()

    def status(self):
        """None while the daemon is not there."""
        try:
            with Admin(self.directory) as admin:
                return admin.ask(GetStatus(), Status)
        except KvdError:
            assert self._process.poll() is None
            return None

    def restart(self):
        """After kill -9."""
        self._kill()
        self._start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._kill()
        shutil.rmtree(self.directory)

    def _start(self):
        self._process = subprocess.Popen(self._command, env=_environment())
        wait_for(self.status)

    def _kill(self):
        self._process.kill()
        self._process.wait()


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def _environment():
    """Lets a child import the checkout where it is not installed."""
    path = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}
