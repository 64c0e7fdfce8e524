"""Run by vLLM's Python: imports vLLM once, and forks a `vllm` command for each connection to the socket in argv.

The imports are most of a start, and vLLM on a CPU repeats them in each of its processes. Nothing of kvd is
loaded before the fork.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

from vllm.model_executor.models import registry
from vllm.utils import system_utils

_MODULES = """
    entrypoints.cli.main entrypoints.cli.serve entrypoints.cli.benchmark.main entrypoints.cli.run_batch
    entrypoints.cli.openai v1.engine.core v1.executor.multiproc_executor v1.worker.cpu_worker v1.worker.cpu.model_runner
    v1.worker.cpu.standalone_model_runner v1.attention.backends.cpu_attn model_executor.models.llama
    model_executor.models.gemma4 models.qwen3_5 distributed.kv_transfer.kv_connector.v1.offloading_connector
"""


def become(words, log, variables):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(variables)
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


def serve(path):
    """Returns in a child, with its order."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        while True:
            with listener.accept()[0] as connection, connection.makefile("rw") as stream:
                order = json.loads(stream.readline())
                if not (pid := os.fork()):
                    return order
                with contextlib.suppress(OSError):
                    print(pid, file=stream, flush=True)


if __name__ == "__main__":
    gc.disable()
    for name in _MODULES.split():
        importlib.import_module(f"vllm.{name}")
    gc.freeze()
    gc.enable()
    # vLLM forks on a GPU. On a CPU it spawns for the sake of OpenMP's threads, of which this build has one.
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
    registry._run_in_subprocess = lambda function: function()
    become(**serve(sys.argv[1]))
