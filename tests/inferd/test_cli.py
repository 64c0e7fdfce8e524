import contextlib
import json
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from click.testing import CliRunner

from inferd.cli import main
from tests.support import tiny
from tests.support.serving.scripted import InProcessServer, Loop, ScriptedEngine, text_model
from tests.support.serving.server import Server


def test_help_imports_nothing_heavy():
    code = "import sys, inferd.cli; print(*{'torch', 'transformers', 'aiohttp', 'numpy', 'zmq'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_port_in_use_fails_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = Server("/no/such/model", "--port", port)
        server.process.wait(60)
    assert server.stop() == 1
    assert server.log == f"Error: cannot listen on '127.0.0.1', port {port}: Address already in use\n"


def test_an_unsupported_model_is_named_rather_than_its_missing_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba", "architectures": ["MambaForCausalLM"]}')
    server = Server(tmp_path)
    server.process.wait(120)
    assert server.stop() == 1
    assert (
        "amba" in server.log
        and "tokenizer" not in server.log.replace(str(tmp_path), "")
        and "Traceback" not in server.log
    )


def test_plan_prints_the_memory_table():
    result = CliRunner().invoke(main, ["plan", str(tiny.checkpoint("qwen3_5")), "--gpu-memory", "24G"])
    assert result.exit_code == 0 and "weights" in result.output and "per snapshot" in result.output


def test_bench_throughput_takes_the_serving_flags():
    flags = "--num_prompts 3 --input-len 20 --output-len 4 --kv-offloading-size 0"
    flags += " --kv-cache-memory-bytes 16M --max-num-seqs 2"
    result = CliRunner().invoke(
        main, ["bench", "throughput", "--model", str(tiny.checkpoint("llama")), *flags.split(), "--json"]
    )
    report = json.loads(result.stdout)
    assert (report["requests"], report["prompt_tokens"], report["output_tokens"]) == (3, 60, 12)
    assert report["tokens_per_s"] == pytest.approx(72 / report["elapsed_s"])


def test_bench_says_when_no_server_answers():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = CliRunner().invoke(
            main, ["bench", "multi-turn", "--url", f"http://127.0.0.1:{unused.getsockname()[1]}"]
        )
    assert result.exit_code == 1 and "Cannot connect" in result.output


def test_bench_says_what_a_url_lacks():
    result = CliRunner().invoke(main, ["bench", "first-token", "--url", "127.0.0.1:8000"])
    assert result.exit_code == 2 and "--url" in result.output and "must begin with http://" in result.output


def test_bench_gives_the_message_of_a_refusal_as_text(tmp_path):
    with (
        contextlib.closing(Loop()) as loop,
        InProcessServer(loop, ScriptedEngine(), text_model(tmp_path, None, None)) as server,
    ):
        result = CliRunner().invoke(main, ["bench", "multi-turn", "--url", server.url, "--model", "nope"])
    assert result.output.endswith("answered 404: the model 'nope' does not exist; this server has 'tiny'\n")


def test_the_version_is_the_distributions():
    assert CliRunner().invoke(main, ["--version"]).output == f"inferd, version {version('kvd-inferd')}\n"
