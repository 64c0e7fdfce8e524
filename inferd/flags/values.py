"""Reads the flags' values. A reader raises `ValueError` with the cause, or `NoEffect`."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import click
import msgspec

from inferd.config import MAX_SPECULATIVE_TOKENS, KvEvents
from inferd.images.processing import MediaIoKwargs, ProcessorKwargs
from kvd.sizes import parse_size

_MAX_TOKENS = (1 << 31) - 1
_OTHER_DRAFTERS = ("ngram", "suffix", "eagle", "dflash", "dspark", "medusa", "mlp_speculator", "draft_model")


class NoEffect(Exception):
    """The value is accepted with a note, which is the message, and the flag keeps its default."""


class Named(click.Choice):
    """A choice, in any case. `aliases` are vLLM's other names for the choices, and `advice` follows a refusal."""

    def __init__(self, *choices: str, aliases: Mapping[str, str] | None = None, advice: str = "") -> None:
        super().__init__(choices)
        self._names = {choice: choice for choice in choices} | dict(aliases or {})
        self._advice = advice

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value.lower() not in self._names:
            problem = f"inferd has {', '.join(self.choices)}, but not {value[:80]!r}. {self._advice}"
            self.fail(problem.rstrip(), param, ctx)
        return self._names[value.lower()]


class Parsed(click.ParamType):
    """A value that a function reads."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except (ValueError, OSError, OverflowError, RecursionError) as error:
            self.fail(str(error), param, ctx)


def suffixed_number(text: str) -> int | None:
    """A number as vLLM writes it, where `k`, `m`, `g` and `t` are powers of 1000 and their capitals of 1024."""
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT]?)", text.strip(), re.ASCII)):
        return None
    number, suffix = match.groups()
    unit = (1024 if suffix.isupper() else 1000) ** ("kmgt".index(suffix.lower()) + 1) if suffix else 1
    return int(Fraction(number) * unit)


def token_count(text: str) -> int:
    if (count := suffixed_number(text)) is None:
        raise ValueError(f"{text[:40]!r} is not a number of tokens, such as 32768, 32K or 32k (32,000)")
    if not 1 <= count <= _MAX_TOKENS:
        raise ValueError(f"must be between 1 and {_MAX_TOKENS}")
    return count


def context_length(text: str) -> int | str:
    return "auto" if text.strip().lower() in ("auto", "-1") else token_count(text)


def byte_count(text: str) -> int:
    """vLLM's way first, in which `8g` is less than `8G`, and then kvd's, which has `8GiB` and `8GB`."""
    return parse_size(str(suffixed_number(text) or text))


def share(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise ValueError("must be above 0 and at most 1")
    return value


def gib_as_bytes(text: str) -> int:
    return _offloading_bytes(float(text) * (1 << 30))


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"this is not JSON ({error}). Did a shell take its quotes?") from None
    if not isinstance(value, dict):
        raise ValueError("this must be a JSON object, in braces")
    return value


def json_strings(text: str) -> tuple[str, ...]:
    try:
        return msgspec.json.decode(text, type=tuple[str, ...])
    except msgspec.DecodeError:
        raise ValueError("""this must be a JSON list of strings, such as '["*"]'""") from None


def generation_config(text: str) -> str:
    if text not in ("auto", "vllm") and not Path(text, "generation_config.json").is_file():
        raise ValueError(f"{text[:200]!r} is neither auto, nor vllm, nor a folder with a generation_config.json")
    return text


def generation_overrides(text: str) -> dict[str, Any]:
    from inferd.api.defaults import checked_generation  # It is slow to import.

    fields = json_object(text)
    checked_generation(fields)
    return fields


def template(text: str) -> str:
    is_inline = not os.path.exists(text) and ("{{" in text or "{%" in text)
    return text if is_inline else Path(text).read_text(encoding="utf-8-sig")


def api_key(text: str) -> str:
    if not text.strip():
        raise ValueError("an empty key would guard nothing")
    return text


def model_name(text: str) -> str:
    if not text.strip():
        raise ValueError("a name cannot be empty")
    return text


class _Counted(msgspec.Struct):
    """vLLM's other fields shape the inputs of its trial run."""

    count: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Limits(msgspec.Struct):
    """Those for video and audio are always 0 here."""

    image: Annotated[int, msgspec.Meta(ge=0)] | _Counted | None = None


def image_count(text: str) -> int | None:
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):  # As older versions of vLLM took it.
        text = json.dumps(dict(pair.split("=") for pair in text.split(",")))
    if unknown := (fields := json_object(text)).keys() - {"image", "video", "audio", "vision_chunk"}:
        raise ValueError(f'{min(unknown)[:40]!r} is no kind of input. Write it as {{"image": 4}}')
    limit = msgspec.convert(fields, _Limits, strict=False).image
    return limit.count if isinstance(limit, _Counted) else limit


def processor_kwargs(text: str) -> dict[str, Any]:
    msgspec.convert(fields := json_object(text), ProcessorKwargs, strict=False)
    return fields


def media_io_kwargs(text: str) -> MediaIoKwargs:
    kwargs = msgspec.convert(json_object(text), MediaIoKwargs, strict=False)
    if not (kwargs.image and kwargs.image.rgba_background_color):
        raise NoEffect("of its settings, inferd has only an image's rgba_background_color")
    return kwargs


def host_name(text: str) -> str:
    """In the form that an address's host is compared in."""
    from yarl import URL

    if re.search(r"[/*@,\s]", text) or text.count(":") == 1:
        raise ValueError(f"{text[:80]!r} is not a host's name. Name each host alone, such as images.example.com")
    return URL.build(host=text.strip("[]").lower()).raw_host or ""


def attention_backend(text: str) -> str:
    name = text.lower().removesuffix("_attn")
    if name not in ("auto", "flashinfer", "triton"):
        raise NoEffect("inferd's attention kernels are flashinfer and triton, and it chooses between them")
    return name


def load_format(text: str) -> str:
    if text.lower() in ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"):
        raise NoEffect("inferd reads safetensors in its own way")
    if text.lower() not in ("auto", "dummy"):
        raise ValueError(f"inferd reads safetensors, and not {text[:80]!r}. Convert the checkpoint, and drop the flag")
    return text.lower()


def kv_cache_dtype(text: str) -> str:
    name = text.lower().removesuffix("_e4m3")
    if name in ("bfloat16", "float16"):
        raise NoEffect("a cache that is not fp8 has the type of --dtype")
    if name not in ("auto", "fp8"):
        raise ValueError(f"inferd's only quantised cache is fp8 (E4M3), and not {text[:80]!r}. Pass fp8 or auto")
    return name


class _Speculation(msgspec.Struct):
    """vLLM's other fields tune drafters, which changes no answer."""

    method: str | None = None
    model: str | None = None
    num_speculative_tokens: int = 1
    rejection_sample_method: str = "standard"


def speculative_tokens(text: str) -> int:
    config = msgspec.convert(json_object(text), _Speculation, strict=False)
    method = (config.method or "").lower()
    if config.rejection_sample_method in ("synthetic", "fly"):
        raise ValueError("inferd accepts drafts only by the exact rule. Drop rejection_sample_method")
    if config.model or method.startswith(_OTHER_DRAFTERS):
        raise NoEffect("inferd drafts only with a checkpoint's own head (the method mtp), so it runs without drafts")
    if not method:
        raise ValueError("the method is missing; inferd has 'mtp', which uses the checkpoint's own head")
    if method != "mtp" and not method.endswith("_mtp"):
        raise ValueError(
            f"unknown method {config.method!r:.80}; inferd has 'mtp', which uses the checkpoint's own head"
        )
    if not 1 <= (count := config.num_speculative_tokens) <= MAX_SPECULATIVE_TOKENS:
        raise ValueError(f"num_speculative_tokens is {count}, and must be between 1 and {MAX_SPECULATIVE_TOKENS}")
    return count


class _Offloading(msgspec.Struct):
    spec_name: str = "CPUOffloadingSpec"
    cpu_bytes_to_use: float | None = None


class _Transfer(msgspec.Struct):
    kv_connector: str
    kv_connector_extra_config: _Offloading = msgspec.field(default_factory=_Offloading)


def transfer_bytes(text: str) -> int | None:
    config = msgspec.convert(json_object(text), _Transfer, strict=False)
    offloading = config.kv_connector_extra_config
    for name, ours in ((config.kv_connector, "OffloadingConnector"), (offloading.spec_name, _Offloading().spec_name)):
        if name != ours:
            raise ValueError(f"inferd has no {name[:80]!r}. kvd takes its place: pass --kv-offloading-size or --kvd")
    return None if offloading.cpu_bytes_to_use is None else _offloading_bytes(offloading.cpu_bytes_to_use)


class _Publishing(KvEvents, frozen=True, kw_only=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] = "zmq"
    max_queue_size: int = 0
    """It sizes a queue that inferd does not have."""


def kv_events(text: str) -> KvEvents:
    given = {name: value for name, value in json_object(text).items() if value is not None}
    config = msgspec.convert(given, _Publishing, strict=False)
    if not config.enable_kv_cache_events or config.publisher == "null":
        raise NoEffect('events need "enable_kv_cache_events": true, and a publisher other than "null"')
    return KvEvents(**{name: getattr(config, name) for name in KvEvents.__struct_fields__})


def _offloading_bytes(size_bytes: float) -> int:
    if not (math.isfinite(size_bytes) and 0 <= size_bytes < 1 << 62):
        raise ValueError("the size must be 0 or more, and less than 4 EiB")
    return math.ceil(size_bytes)


SIZE, TOKENS, COUNT = Parsed("size", byte_count), Parsed("tokens", token_count), click.IntRange(1, 1 << 20)
