"""`vllm serve` from the build in $VLLM_CPU, started as a user would, and checkpoints that its CPU kernels can run."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from huggingface_hub.constants import HF_HOME
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.daemon.wire import ROOT, wait_until

BUILD = Path(os.environ.get("VLLM_CPU", ROOT / ".vllm-cpu")).absolute()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QWEN, _GEMMA = tiny.CONFIGS["qwen3_5"], tiny.CONFIGS["gemma4"]
_SIZES = {"hidden_size": 128, "intermediate_size": 128}
_CONFIGS = {
    "qwen3_5": _QWEN
    | _SIZES
    | {"architectures": ["Qwen3_5ForCausalLM"], "dtype": "bfloat16", "head_dim": 64, "mtp_num_hidden_layers": 0}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    | {"rope_parameters": _QWEN["rope_parameters"] | {"mrope_section": [4, 2, 2]}},
    # The global layers' pages are half as large as the windows', so vLLM gives them blocks of twice as many tokens.
    "gemma4": _GEMMA
    | _SIZES
    | {"architectures": ["Gemma4ForCausalLM"], "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 32}
    | {"global_head_dim": 64, "num_global_key_value_heads": 2},
}


def write_tiny(name, folder, seed=0):
    settings = _CONFIGS[name]
    folder.mkdir(exist_ok=True)
    save_file(tiny.random_weights(settings, seed), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def kill_all(pid):
    """`kill -9`, of the process and all that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


def in_build(command, log, **variables):
    """Starts a shell command in vLLM's environment, in which kvd is this checkout."""
    assert (BUILD / "env").exists(), f"{BUILD} holds no vLLM; `make test-vllm` builds it"
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "VLLM_CPU")}
    environment |= {
        "PYTHONPATH": str(ROOT),
        "XDG_CACHE_HOME": str(log.parent / "cache"),
        "HF_HOME": HF_HOME,
    } | variables
    script = f". {shlex.quote(str(BUILD / 'env'))}; exec {command}"
    with log.open("w") as output:
        return subprocess.Popen(["bash", "-c", script], env=environment, stdout=output, stderr=output, process_group=0)


class Launcher:
    """Starts commands like `in_build`, but without importing vLLM again. Of their processes it gives only `pid`."""

    def __init__(self, path):
        self.path, self._log = path, path.with_suffix(".log")
        script = ROOT / "tests/external/vllm/launcher.py"
        self._pid = in_build(shlex.join(["python", str(script), str(path)]), self._log).pid

    def __call__(self, command, log, **variables):
        wait_until(lambda: self.path.exists() or not is_running(self._pid), 600)
        assert self.path.exists(), self._log.read_text()
        words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {command}"], text=True, cwd=ROOT).splitlines()
        words = words[1:] if words[0] == "python" else [str(BUILD / "bin" / words[0]), *words[1:]]
        variables["XDG_CACHE_HOME"] = str(log.parent / "cache")
        log.touch()
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as stream:
            connection.connect(str(self.path))
            print(json.dumps({"words": words, "log": str(log), "variables": variables}), file=stream, flush=True)
            return SimpleNamespace(pid=int(stream.readline()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_all(self._pid)


def kvd_flags(directory, blocks_per_chunk=1):
    """For the shell to substitute and split."""
    options = "--dir", str(directory), "--blocks-per-chunk", str(blocks_per_chunk)
    return f"$({shlex.join([sys.executable, '-m', 'kvd', 'flags', 'vllm', *options])})"


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    cached: int


class Vllm:
    def __init__(self, model, flags, log, start=in_build):
        self.log, self.port = log, free_port()
        common = (
            f"--host 127.0.0.1 --port {self.port} --served-model-name model --max-model-len 512 --max-num-seqs 8 "
            "--max-num-batched-tokens 512 --gpu-memory-utilization 0.01 --enforce-eager --skip-tokenizer-init"
        )
        command = f"vllm serve {shlex.quote(str(model))} {common} {flags}"
        self.pid = start(command, log, VLLM_SERVER_DEV_MODE="1").pid
        try:
            wait_until(self._is_ready, 600)
        except BaseException:
            self.kill()
            raise

    def _is_ready(self):
        assert is_running(self.pid), self.log.read_text()[-6000:]
        with contextlib.suppress(OSError):
            return self.open("/health").status == 200
        return time.sleep(0.3)

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=200)

    def body(self, prompt, count, **fields):
        return {"model": "model", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True} | fields

    def complete(self, prompt, count=6, **fields):
        body = self.body(prompt, count, logprobs=0, return_token_ids=True, return_tokens_as_token_ids=True, **fields)
        with self.open("/v1/completions", body) as response:
            reply = json.load(response)
        (choice,), details = reply["choices"], reply["usage"]["prompt_tokens_details"] or {}
        return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], details.get("cached_tokens", 0))

    def empty_own_cache(self, and_kvds=False):
        def emptied():  # vLLM refuses while a block is in use
            with self.open(f"/reset_prefix_cache?reset_external={str(and_kvds).lower()}", {}) as response:
                return json.load(response)["success"]

        wait_until(emptied)

    def metric(self, name, label=""):
        with self.open("/metrics") as response:
            samples = re.findall(rf"^{name}({{.*}}) (\S+)$", response.read().decode(), re.MULTILINE)
        return sum(float(value) for labels, value in samples if label in labels)

    def kill(self):
        kill_all(self.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
