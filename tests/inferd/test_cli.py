import json
import shlex
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from inferd.cli import main, serve
from inferd.config import EngineConfig
from inferd.flags import engine_config, server_settings
from tests.support import tiny
from tests.support.server import Server


def parsed(line):
    flags = serve.make_context("serve", shlex.split(line)).params
    config = engine_config(flags)
    return config, server_settings(flags, config)


def test_a_vllm_command_line_means_the_same_here(capsys):
    transfer = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 29},
    }
    config, settings = parsed(
        "org/my_model --served-model-name a_b c --max_model_len=32K --max-num-batched-tokens 2k -tp 2 --dtype half "
        "--kv_cache_dtype fp8_e4m3 --quantization gptq_marlin --attention-backend FLASHINFER --api-key k1 k2 "
        "--kv-offloading-backend native --kv-offloading-size 0.5 --gpu-memory-utilization 0.8 --max-num-seqs 8 "
        f"--kv-transfer-config '{json.dumps(transfer)}' --tool-call-parser qwen3_coder --reasoning_parser qwen3 "
        """--speculative-config '{"method":"mtp","num_speculative_tokens":3}' --enable-auto-tool-choice """
        "--enable-prefix-caching --enable_chunked_prefill --async-scheduling --language-model-only --trust-remote-code "
        """--disable-hybrid-kv-cache-manager --mm-processor-kwargs '{"a": 1}' --chat-template '{{ 1 }}' --port 1"""
    )
    assert config == EngineConfig(
        model="org/my_model",
        served_name="a_b",
        tokenizer="org/my_model",
        dtype="float16",
        kv_cache_dtype="fp8",
        quantization="gptq_marlin",
        attention_backend="flashinfer",
        max_model_len=32768,
        max_num_seqs=8,
        max_num_batched_tokens=2000,
        gpu_memory_utilization=0.8,
        num_speculative_tokens=3,
        tensor_parallel_size=2,
        kv_offloading_bytes=1 << 29,
    )
    assert (settings.model_names, settings.api_keys, settings.port) == (("a_b", "c"), ("k1", "k2"), 1)
    assert (settings.tool_call_parser, settings.reasoning_parser, settings.chat_template) == (
        "qwen3_coder",
        "qwen3",
        "{{ 1 }}",
    )
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_the_defaults_are_the_engines_and_loopback(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    config, settings = parsed("--model m --skip-tokenizer-init")
    assert config == EngineConfig(model="m", served_name="m")
    assert (settings.host, settings.api_keys) == ("127.0.0.1", ("secret",))
    assert parsed("m --kv-offloading-size 0")[0].kv_offloading_bytes == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Name one MODEL"),
        ("m --max-model-length 5", "Did you mean --max-model-len?"),
        ("m --swap-space 4", "no flag '--swap-space'. Did you mean --"),
        ("m --max-model-len 0", "between 1 and"),
        ("m --gpu-memory-utilization nan", "at most 1"),
        ("m --kv-offloading-size inf", "--kv-offloading-size"),
        ("m --kv-offloading-size -1", "0 or more"),
        ("m --kv-offloading-backend lmcache", "native"),
        ("m --kv-cache-memory-bytes lots", "not a size"),
        ("m --chat-template missing.jinja", "No such file"),
        ("m --api-key ''", "empty key"),
        ("m --speculative-config {", "truncated"),
        ("""m --speculative-config '{"method":"eagle"}'""", "unknown method 'eagle'"),
        ("""m --speculative-config '{"method":"mtp","model":"x"}'""", "unknown field `model`"),
        (
            """m --speculative-config '{"method":"mtp","num_speculative_tokens":99}'""",
            "99, and must be between 1 and 7",
        ),
        ("""m --kv-transfer-config '{"kv_connector":"NixlConnector"}'""", "NixlConnector"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(line, cause):
    result = CliRunner().invoke(main, ["serve", *shlex.split(line)])
    assert result.exit_code == 2 and cause in result.output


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
