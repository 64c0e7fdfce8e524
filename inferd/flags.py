"""The serving flags, with vLLM's names and meanings, and the settings that they stand for."""

import difflib
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from inferd.api.settings import DEFAULT_MAX_QUEUED, ServerSettings
from inferd.config import MAX_SPECULATIVE_TOKENS, EngineConfig
from kvd.sizes import parse_size

Flags = Mapping[str, Any]
F = TypeVar("F", bound=Callable[..., Any])

_LIST_FLAGS = ("--served-model-name", "--api-key")
_MTP_METHODS = ("mtp", "qwen3_next_mtp", "qwen3_5_mtp")
_NO_EFFECT = (
    *("--enable-prefix-caching", "--enable-chunked-prefill", "--async-scheduling", "--language-model-only"),
    *("--disable-hybrid-kv-cache-manager", "--trust-remote-code"),
)


class Command(click.Command):
    """Reads flags as vLLM does: with underscores for dashes, and with several values after a list's flag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt: list[str] = []
        flag = ""
        for arg in args:
            if arg.startswith("-"):
                name, equals, value = arg.partition("=")
                flag = name.replace("_", "-")
                spelt.append(flag + equals + value)
            else:
                spelt += [flag, arg] if flag in _LIST_FLAGS and spelt[-1] != flag else [arg]
        try:
            return super().parse_args(ctx, spelt)
        except click.NoSuchOption as error:
            known = [name for param in self.get_params(ctx) for name in param.opts if name.startswith("--")]
            nearest = difflib.get_close_matches(error.option_name, known, n=1, cutoff=0)[0]
            raise click.UsageError(f"inferd has no flag {error.option_name!r}. Did you mean {nearest}?", ctx) from None


class Named(click.Choice):
    """A choice that also takes vLLM's other names for it, in any case."""

    def __init__(self, *choices: str, **aliases: str) -> None:
        super().__init__(choices)
        self._aliases = aliases

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(self._aliases.get(value.lower(), value.lower()), param, ctx)


class Parsed(click.ParamType):
    """A value that a function reads, raising `ValueError` with the cause."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except (ValueError, OSError, OverflowError, RecursionError) as error:
            self.fail(str(error), param, ctx)


class _Speculation(msgspec.Struct, forbid_unknown_fields=True):
    method: str
    num_speculative_tokens: int = 1


class _Offloading(msgspec.Struct):
    cpu_bytes_to_use: float | None = None


class _Transfer(msgspec.Struct):
    kv_connector: str
    kv_connector_extra_config: _Offloading = msgspec.field(default_factory=_Offloading)


def _token_count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,10}(?:\.\d+)?)([kKmM]?)", text, re.ASCII)):
        raise ValueError(f"{text!r} is not a number of tokens, such as 32768, 32K or 32k (32,000)")
    count = float(match[1]) * {"": 1, "k": 1000, "K": 1 << 10, "m": 10**6, "M": 1 << 20}[match[2]]
    if not 1 <= count < 1 << 31:
        raise ValueError(f"must be between 1 and {(1 << 31) - 1}")
    return round(count)


def _share(text: str) -> float:
    if not 0 < (share := float(text)) <= 1:
        raise ValueError("must be above 0 and at most 1")
    return share


def _offloading_bytes(size_bytes: float) -> int:
    if not (math.isfinite(size_bytes) and 0 <= size_bytes < 1 << 62):
        raise ValueError("the size must be 0 or more, and less than 4 EiB")
    return math.ceil(size_bytes)


def _speculative_tokens(text: str) -> int:
    config = msgspec.json.decode(text, type=_Speculation)
    if config.method not in _MTP_METHODS:
        raise ValueError(f"unknown method {config.method!r}; inferd has 'mtp', which uses the checkpoint's own head")
    if not 1 <= (count := config.num_speculative_tokens) <= MAX_SPECULATIVE_TOKENS:
        raise ValueError(f"num_speculative_tokens is {count}, and must be between 1 and {MAX_SPECULATIVE_TOKENS}")
    return count


def _transfer_bytes(text: str) -> int | None:
    config = msgspec.json.decode(text, type=_Transfer)
    if config.kv_connector != "OffloadingConnector":
        raise ValueError(
            f"inferd has no {config.kv_connector!r}; kvd takes its place, as 'OffloadingConnector' or --kvd"
        )
    size_bytes = config.kv_connector_extra_config.cpu_bytes_to_use
    return None if size_bytes is None else _offloading_bytes(size_bytes)


def _template(text: str) -> str:
    is_inline = not os.path.exists(text) and ("{{" in text or "{%" in text)
    return text if is_inline else Path(text).read_text(encoding="utf-8")


def _key(text: str) -> str:
    if not text.strip():
        raise ValueError("an empty key would guard nothing")
    return text


SIZE, TOKENS, COUNT = Parsed("size", parse_size), Parsed("tokens", _token_count), click.IntRange(1, 1 << 20)
_DTYPES = Named("auto", "float32", "bfloat16", "float16", half="float16", float="float32")
_BACKENDS = Named("auto", "flashinfer", "triton", triton_attn="triton")
_CALL_PARSERS = Named("hermes", "qwen3_coder", "gemma4", qwen3_xml="qwen3_coder")
_GIB = Parsed("gib", lambda text: _offloading_bytes(float(text) * (1 << 30)))

option = click.option
_FLAGS = [
    click.argument("model", required=False),
    option("--model", "model_flag", metavar="MODEL", help="The same as the argument."),
    option("--host", default="127.0.0.1", show_default=True),
    option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."),
    option(
        "--api-key",
        type=Parsed("key", _key),
        multiple=True,
        envvar=["INFERD_API_KEY", "VLLM_API_KEY"],
        help="Guards every route but /health.",
    ),
    option(
        "--served-model-name", multiple=True, metavar="NAME", help="The model's names in the API.  [default: MODEL]"
    ),
    option(
        "--max-num-queued-reqs",
        type=click.IntRange(0),
        default=DEFAULT_MAX_QUEUED,
        show_default=True,
        help="Beyond these, 429.",
    ),
    option("--tokenizer", metavar="NAME", help="A hub name or a folder.  [default: MODEL]"),
    option("--skip-tokenizer-init", is_flag=True, help="Serve token ids alone."),
    option("--chat-template", type=Parsed("file", _template), help="A Jinja file, or the template itself."),
    option("--tool-call-parser", type=_CALL_PARSERS, help="[default: from the chat template]"),
    option("--reasoning-parser", type=Named("qwen3", "gemma4"), help="[default: from the chat template]"),
    option("--enable-auto-tool-choice", is_flag=True, help="Always on."),
    option("--device", type=Named("auto", "cpu", "cuda"), default="auto"),
    option("--dtype", type=_DTYPES, default="auto", help="auto is float32 on a CPU, else the checkpoint's."),
    option("--kv-cache-dtype", type=Named("auto", "fp8", fp8_e4m3="fp8"), default="auto"),
    option("--quantization", "-q", metavar="NAME", help="fp8 quantises at load.  [default: the checkpoint's]"),
    option(
        "--load-format",
        type=Named("auto", "dummy", safetensors="auto"),
        default="auto",
        help="dummy is random weights.",
    ),
    option("--attention-backend", type=_BACKENDS, default="auto"),
    option("--enforce-eager", is_flag=True, help="No CUDA graphs."),
    option("--tensor-parallel-size", "-tp", type=COUNT, default=1, metavar="N", show_default=True),
    option(
        "--speculative-config",
        type=Parsed("json", _speculative_tokens),
        help='{"method":"mtp","num_speculative_tokens":K}',
    ),
    option("--max-model-len", type=TOKENS, help="Prompt plus reply.  [default: the model's, or what fits]"),
    option("--max-num-seqs", type=COUNT, default=256, metavar="N", show_default=True, help="The largest batch."),
    option("--max-num-batched-tokens", type=TOKENS, help="The most tokens in one step."),
    option("--gpu-memory-utilization", type=Parsed("share", _share), default=0.9, show_default=True),
    option("--kv-cache-memory-bytes", type=SIZE, help="The engine's own cache, in place of what is left."),
    option("--kvd", metavar="DIR", help="Attach to this daemon.  [default: start a private one]"),
    option("--kv-offloading-size", type=_GIB, help="The private daemon's RAM. 0 runs without kvd."),
    option("--kv-offloading-backend", type=Named("native"), help="kvd is the native one."),
    option(
        "--kv-transfer-config",
        type=Parsed("json", _transfer_bytes),
        help="OffloadingConnector's cpu_bytes_to_use sizes it too.",
    ),
    option("--mm-processor-kwargs", type=Parsed("json", json.loads), hidden=True),
    *(option(name, is_flag=True, hidden=True) for name in _NO_EFFECT),
]


def serving_flags(command: F) -> F:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def engine_config(flags: Flags) -> EngineConfig:
    model = flags["model"] or flags["model_flag"]
    if not model or (flags["model_flag"] or model) != model:
        raise click.UsageError(
            "Name one MODEL, a hub name or a folder. It goes before --served-model-name and --api-key."
        )
    sizes = {flags["kv_offloading_size"], flags["kv_transfer_config"]} - {None}
    if len(sizes) > 1:
        raise click.UsageError("--kv-offloading-size and --kv-transfer-config give different sizes; keep one.")
    if sizes and flags["kvd"]:
        click.echo("note: the offloading size is not used, since the daemon at --kvd has its own", err=True)
    unused = [name for name in (*_NO_EFFECT, "--mm-processor-kwargs") if flags[name[2:].replace("-", "_")]]
    if unused:
        click.echo(f"note: these change nothing in inferd: {' '.join(unused)}", err=True)
    same_name = (
        *("device", "dtype", "kv_cache_dtype", "quantization", "load_format", "attention_backend", "enforce_eager"),
        *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"),
        *("kv_cache_memory_bytes", "tensor_parallel_size"),
    )
    return EngineConfig(
        model=model,
        served_name=(*flags["served_model_name"], model)[0],
        tokenizer=None if flags["skip_tokenizer_init"] else flags["tokenizer"] or model,
        num_speculative_tokens=flags["speculative_config"] or 0,
        kvd_dir=flags["kvd"],
        kv_offloading_bytes=sizes.pop() if sizes and not flags["kvd"] else None,
        **{name: flags[name] for name in same_name},
    )


def server_settings(flags: Flags, config: EngineConfig) -> ServerSettings:
    return ServerSettings(
        model_names=flags["served_model_name"] or (config.model,),
        host=flags["host"],
        port=flags["port"],
        api_keys=flags["api_key"],
        max_queued=flags["max_num_queued_reqs"],
        chat_template=flags["chat_template"],
        tool_call_parser=flags["tool_call_parser"],
        reasoning_parser=flags["reasoning_parser"],
    )
