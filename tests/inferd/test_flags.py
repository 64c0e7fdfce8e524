"""Command lines written for `vllm serve` mean the same here, or say why they cannot."""

import json
import shlex

import click
import pytest
from click.testing import CliRunner

from inferd.api.settings import Cors, ServerSettings, Tls
from inferd.cli import main, serve
from inferd.config import EngineConfig
from inferd.flags.rows import Foreign, names_of
from inferd.flags.settings import engine_config, server_settings
from inferd.flags.table import TABLE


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
        language_model_only=True,
        mm_processor_kwargs={"a": 1},
    )
    assert (settings.model_names, settings.api_keys, settings.port) == (("a_b", "c"), ("k1", "k2"), 1)
    assert (settings.tool_call_parser, settings.reasoning_parser, settings.chat_template) == (
        "qwen3_coder",
        "qwen3",
        "{{ 1 }}",
    )
    assert "note: no effect from --enable-auto-tool-choice, --enable_chunked_prefill, " in capsys.readouterr().err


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
        ("m --max-num 4", "begins several flags"),
        ("m --generation-config nowhere", "nor a folder"),
        ("m --override-generation-config.top_p 2", "<= 1.0 - at `$.top_p`"),
        ("m --override-generation-config.temperature NaN", "temperature"),
        ("m --default-chat-template-kwargs [1]", "a JSON object"),
        ("m n", "'n' belongs to no flag"),
        ("m --model n", "'m' belongs to no flag"),
        ("m '--port 1'", "--port: the flag and its value arrived as one word"),
        ("m --port.a 1", "--port.a: "),
        ("m --enforce-eager.a", "only a JSON flag has keys"),
        ("m '--a\x1b[2J'", "--a\\x1b[2J: there is no such flag"),
        ("m --config missing.yaml", "No such file"),
        ("m --kv-cache-dtype fp8_e5m2", "Pass fp8 or auto"),
        ("m --structured-outputs-config.disable_any_whitespace true", "changes prompts or replies"),
        ("m --max-model-len 0", "between 1 and"),
        ("m --gpu-memory-utilization nan", "at most 1"),
        ("m --kv-offloading-size inf", "--kv-offloading-size"),
        ("m --kv-offloading-size -1", "0 or more"),
        ("m --kv-offloading-backend lmcache", "kvd takes"),
        ("m --kv-cache-memory-bytes lots", "not a size"),
        ("m --chat-template missing.jinja", "No such file"),
        ("m --api-key ''", "empty key"),
        ("m --mm-processor-kwargs.max_soft_tokens 300", "Invalid enum value 300 - at `$.max_soft_tokens`"),
        ("m --mm-processor-kwargs.max_pixels 0", ">= 1 - at `$.max_pixels`"),
        ("m --limit-mm-per-prompt.images 2", "'images' is no kind of input"),
        ("m --limit-mm-per-prompt.image=-1", ">= 0 - at `$.image`"),
        ("m --media-io-kwargs.image.rgba_background_color [0,0,256]", "<= 255"),
        ("m --allowed-media-domains https://a.example", "not a host's name"),
        ("m --allowed-media-domains *.a.example", "not a host's name"),
        ("m --allowed-local-media-path nowhere", "does not exist"),
        ("m --speculative-config {", "not JSON"),
        ("""m --speculative-config '{"method":"mpt"}'""", "unknown method 'mpt'"),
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


def test_a_deployments_flags_reach_the_server():
    _, settings = parsed(
        "--model m --host :: --ssl-certfile c.pem --ssl-keyfile k.pem --ssl-ca-certs ca.pem --ssl-cert-reqs 2 "
        """--enable-ssl-refresh --allowed-origins '["https://a.example"]' --allow-credentials --log-level WARNING """
        "--disable-log-requests --disable-access-log-for-endpoints /health,/metrics --max-num-queued-reqs 9 "
        "--shutdown-timeout 0 --swap-space 4 --max_loras 2 --no-enable-chunked-prefill --scheduling-policy priority"
    )
    assert settings == ServerSettings(
        ("m",),
        host="::",
        tls=Tls("c.pem", "k.pem", "ca.pem", cert_reqs=2, refresh=True),
        cors=Cors(("https://a.example",), credentials=True),
        log_level="warning",
        log_requests=False,
        unlogged_paths=("/health", "/metrics"),
        max_queued=9,
        drain_s=0,
    )


def test_the_flags_for_images_reach_the_engine_and_the_server(tmp_path, capsys):
    config, settings = parsed(
        """m --mm-processor-kwargs '{"max_soft_tokens": 1120, "fps": 2}' --limit-mm-per-prompt.image 10 """
        f"--trust-request-mm-kwargs --allowed-local-media-path {tmp_path} --allowed-media-domains A.example "
        "bücher.example [::1] --media-io-kwargs.image.rgba_background_color [1,2,3]"
    )
    assert config.mm_processor_kwargs["max_soft_tokens"] == 1120 and not config.language_model_only
    assert config.trust_request_mm_kwargs and settings.trust_request_mm_kwargs
    assert (settings.max_images, settings.allowed_local_media_path) == (10, str(tmp_path))
    assert settings.allowed_media_domains == ("a.example", "xn--bcher-kva.example", "::1")
    assert settings.media_io_kwargs.image.rgba_background_color == (1, 2, 3)
    assert capsys.readouterr().err == "note: no effect from ['fps'] in --mm-processor-kwargs\n"


def problems(line):
    with pytest.raises(click.UsageError) as error:
        parsed(line)
    return error.value.message.splitlines()


def test_all_bad_flags_are_reported_at_once_and_only_close_ones_get_a_suggestion():
    lines = problems("m --enable-lora --port x --colour blue green -pp 2 --enforce-eagre --max-num-seqs")
    assert lines[0] == "6 things are wrong:"
    by_flag = dict(line.strip().split(": ", 1) for line in lines[1:])
    assert by_flag.keys() == {"--enable-lora", "--port", "--colour", "-pp", "--enforce-eagre", "--max-num-seqs"}
    assert by_flag["--colour"] == "there is no such flag"
    assert by_flag["--enforce-eagre"].endswith("Did you mean --enforce-eager?")
    assert "Merge the adapter" in by_flag["--enable-lora"]


def test_each_name_has_one_row():
    names = [name for row in TABLE for name in names_of(row)]
    assert len(names) == len(set(names))


def test_each_foreign_row_has_its_verdict_and_is_in_the_full_help(capsys):
    listed = CliRunner().invoke(main, ["serve", "--help=all"]).output.split()
    for row in (row for row in TABLE if isinstance(row, Foreign)):
        assert row.name in listed
        line = f"m {row.name}" if row.shape == "switch" else f"""m {row.name} '{{"asks":1}}'"""
        if row.is_refused:
            assert problems(line) == [f"{row.name}: {row.reason}"]
        else:
            assert parsed(line) == parsed("m")
            assert capsys.readouterr().err == f"note: no effect from {row.name}: {row.reason}\n"


def test_values_that_ask_for_nothing_are_accepted_in_silence(capsys):
    line = "m -pp 1 -dp=1 --no-enable-lora --disable-sleep-mode --runner generate --root-path '' --quantization None"
    assert parsed(line + " --additional-config {} --cpu-offload-gb 0") == parsed("m")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "plainly"),
    [
        ("--tensor-parallel 2 --kv-cache-memory 1G m", "m -tp 2 --kv-cache-memory-bytes 1073741824"),
        ("m --kv-cache-memory-bytes 1.5g", "m --kv-cache-memory-bytes 1500MB"),
        ("m --max-model-len -1", "m --max-model-len AUTO"),
        ("m --disable-prefix-caching --kvd d", "m --no-enable-prefix-caching"),
        ("m --no-enable-prefix-caching --enable-prefix-caching", "m"),
        ("m --max-model-len 25.6k", "m --max-model-len 25600"),
        ("m --enforce-eager --no-enforce-eager --port 1 --port 2", "m --port 2"),
        ("m --api-key old --api-key=new newer", "m --api-key new newer"),
        ("m --model m --device-memory-utilization .5", "m --gpu-memory-utilization 0.5"),
        ("m -O3 -cc.mode=0 -cc.cudagraph_capture_sizes+ 1,2", "m"),
        ("m --limit-mm-per-prompt.image 4", """m --limit-mm-per-prompt '{"image":{"count":4,"width":9},"video":0}'"""),
        ("m --limit-mm-per-prompt image=4,video=1", "m --limit-mm-per-prompt.image.count 4"),
        ("m --limit-mm-per-prompt.audio 0 --media-io-kwargs.video.num_frames 8 --allowed-media-domains ''", "m"),
        ("m --limit-mm-per-prompt.image 0", "m --limit-mm-per-prompt.image 0 --language-model-only"),
        ("m -sc.method mtp --speculative_config.num_speculative_tokens=2", "m --spec-method mtp --spec-tokens 2"),
        ("""m -sc '{"method":"qwen3_5_mtp"}' --spec-tokens 2""", "m --spec-method mtp --spec-tokens 2"),
        ("""m -sc '{"method":"ngram","prompt_lookup_max":4}' --attention-backend FLASH_ATTN""", "m"),
        ("""m -ac '{"backend":"TRITON_ATTN","flash_attn_version":3}'""", "m --attention-backend triton"),
        (
            "m --structured-outputs-config.backend xgrammar --structured-outputs-config.reasoning_parser qwen3",
            "m --reasoning-parser qwen3",
        ),
        (
            "m --kv-transfer-config.kv_connector OffloadingConnector "
            "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use 2G",
            "m --kv-offloading-size 2",
        ),
    ],
)
def test_other_spellings_mean_the_same(line, plainly):
    assert parsed(line) == parsed(plainly)


def test_a_template_file_may_begin_with_a_byte_order_mark(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ 1 }}", encoding="utf-8-sig")
    assert parsed(f"m --chat-template {tmp_path}/t.jinja")[1].chat_template == "{{ 1 }}"


CONFIG = """\
# A comment.
model: org/model
served_model_name: [1.10, other]
api-key: 0123
port: 1
max-model-len: 8K
enforce-eager: yes
enable-lora: false
tokenizer:
lora-modules:
skip-tokenizer-init:
speculative-config:
  method: mtp
  num_speculative_tokens: 2
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding, newline):
    path = tmp_path / "serve.yaml"
    path.write_text(CONFIG, encoding=encoding, newline=newline)
    same = "--served-model-name 1.10 other --max-model-len 8192 --spec-method mtp"
    assert parsed(f"--config {path}") == parsed(
        f"org/model {same} --api-key 0123 --port 1 --enforce-eager --spec-tokens 2"
    )
    changes = "m --api-key k --port 2 --spec-tokens 3"
    assert parsed(f"{changes} --no-enforce-eager --config={path}") == parsed(f"{changes} {same}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"port: 1\nprot: 2\nenable-lora: true", "enable-lora (c.yaml, line 3): inferd has no LoRA"),
        (b"enforce-eager: maybe", "enforce-eager (c.yaml, line 1): 'maybe' is not a valid boolean"),
        (b"port: 1\n\napi-key: 'secret", "line 3 is not YAML"),
        (b"port: 1\nport: 2", "lines 1 and 2 both set 'port'"),
        (b"api-key:", "api-key (c.yaml, line 1): an empty key would guard nothing"),
        (b"served-model-name:", "a name cannot be empty"),
        (b"speculative-config: {num_speculative_tokens: '2'}", "the method is missing"),
        (b"--port 1", "must have lines such as"),
        (b"config: c.yaml", "cannot name another"),
        (b"a: &a [1, 1]\nb: [*a, *a]", "alias"),
        (b"additional-config: {a: !!python/name:os.sep ''}", "line 1 is not YAML"),
        pytest.param(b"a: " + b"[" * 600 + b"]" * 600, "not YAML", id="deep"),
        pytest.param(b"#" * (2 << 20), "longer than", id="long"),
        ("port: 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_line(tmp_path, content, cause):
    (tmp_path / "c.yaml").write_bytes(content)
    message = "\n".join(problems(f"m --config {tmp_path}/c.yaml"))
    assert cause in message and "secret" not in message
