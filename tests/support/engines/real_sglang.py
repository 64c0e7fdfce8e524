"""SGLang's server from the packages in $SGLANG_CPU, with the flags that a user would give it."""

import json
import os
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tests.support.daemon.wire import ROOT, wait_until
from tests.support.engines import real_vllm

PACKAGES = Path(os.environ.get("SGLANG_CPU", ROOT / ".venv/sglang")).absolute()
_SMALL = """
    --device cpu --dtype float32 --host 127.0.0.1 --served-model-name model --skip-tokenizer-init --skip-server-warmup
    --context-length 1024 --max-total-tokens 4096 --max-mamba-cache-size 32 --max-running-requests 4 --hicache-ratio 2
    --disable-overlap-schedule --disable-decode-cuda-graph --disable-prefill-cuda-graph --grammar-backend none
    --hicache-storage-prefetch-policy wait_complete --admin-api-key test
"""


def write_tiny(name, folder, seed=0):
    real_vllm.write_tiny(name, folder, seed)
    config = json.loads((folder / "config.json").read_text())
    # SGLang does not read Qwen's layer_types, and Triton's interpreter lacks the tanh for Gemma's cap.
    changes = {"full_attention_interval": 2} if name == "qwen3_5" else {"final_logit_softcapping": None}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def kvd_flags(directory):
    """The words that a shell makes of `$(kvd flags sglang)`."""
    command = shlex.join([sys.executable, "-m", "kvd", "flags", "sglang", "--dir", str(directory)])
    return subprocess.check_output(["bash", "-c", f"printf '%s\\n' $({command})"], text=True, cwd=ROOT).splitlines()


class Launcher:
    """A process that has imported SGLang, and forks its servers."""

    def __init__(self, folder):
        assert (PACKAGES / "sglang").exists(), f"{PACKAGES} holds no SGLang; `make test-sglang` installs it"
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | {
            "PYTHONPATH": f"{ROOT}:{PACKAGES}",
            "PATH": f"{PACKAGES}/bin:{os.environ['PATH']}",
            "XDG_CACHE_HOME": f"{PACKAGES}/cache",
            "SGLANG_CACHE_DIR": f"{PACKAGES}/cache/sglang",
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            # Otherwise SGLang finds its address by a route to a public one.
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._log = folder / "launcher.log"
        command = [sys.executable, ROOT / "tests/external/sglang/on_cpu.py"]
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(command, env=environment, cwd=folder, text=True, **pipes)

    def fork(self, log, arguments):
        log.write_text("")
        print(json.dumps([str(log), *map(str, arguments)]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, self._log.read_text()[-6000:]
        return int(answer)

    def close(self):
        self._process.kill()
        self._process.wait()


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    cached: int
    from_storage: int


class Sglang:
    def __init__(self, launcher, model, flags, log):
        self.log, self._port = log, real_vllm.free_port()
        self._pid = launcher.fork(log, ["--model-path", model, "--port", self._port, *_SMALL.split(), *flags])
        try:
            wait_until(self._is_ready, 600)
        except BaseException:
            self.kill()
            raise

    def _is_ready(self):
        assert real_vllm.is_running(self._pid), self.log.read_text()[-6000:]
        return "ready to roll" in self.log.read_text()

    def open(self, path, body):
        headers = {"Content-Type": "application/json", "Authorization": "Bearer test"}
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}{path}", json.dumps(body).encode(), headers)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=400)

    def body(self, prompt, count, **fields):
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        return {"input_ids": prompt, "sampling_params": sampling} | fields

    def complete(self, prompt, count=4, **fields):
        with self.open("/generate", self.body(prompt, count, return_logprob=True, **fields)) as response:
            reply = json.load(response)
        about = reply["meta_info"]
        logprobs = [entry[0] for entry in about["output_token_logprobs"]]
        from_storage = (about["cached_tokens_details"] or {}).get("storage", 0)
        return Answer(reply["output_ids"], logprobs, about["cached_tokens"], from_storage)

    def empty_own_cache(self):
        """SGLang refuses while a request or a transfer is under way, so this also waits for the stores."""
        self.open("/flush_cache?timeout=300", {}).close()

    def kill(self):
        real_vllm.kill_all(self._pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
