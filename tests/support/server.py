"""A real `inferd serve` for tests, and a small client for it.

with Server(checkpoint("qwen3_5"), "--skip-tokenizer-init") as server:
    answer = server.complete([1, 2, 3], max_tokens=8)
    answer.tokens, answer.cached_tokens, answer.tiers
"""

import json
import os
import signal
import time
import urllib.error
import urllib.request
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from inferd.bench.launch import ServerProcess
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


class Server(ServerProcess):
    """Starts at once; `with` or `wait_ready` waits for it. Has `url`, `log`, `process` and `stop` of its base."""

    def __init__(self, model, *flags, env=None):
        flags = [str(flag) for flag in flags]
        if not any(
            flag.replace("_", "-").startswith(("--kvd", "--kv-offloading-size", "--kv-transfer")) for flag in flags
        ):
            flags += ["--kv-offloading-size", "0.125"]
        path = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])])
        super().__init__([str(model), *SMALL, *flags], env=os.environ | {"PYTHONPATH": path} | (env or {}))

    def wait_ready(self, timeout_s=TIMEOUT_S):
        return super().wait_ready(timeout_s)

    def kill(self):
        """kill -9 of the text process. Returns when its children are gone too."""
        return self.stop(signal.SIGKILL)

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
        assert status == 200, (status, data, self.log[-3000:])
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
        deadline = time.monotonic() + 60
        while any(busy := [self.metric(f"inferd_{gauge}") for gauge in gauges]):
            assert time.monotonic() < deadline, dict(zip(gauges, busy, strict=True))
            time.sleep(0.05)
