"""Turns the flags' values into the settings of the engine and the server."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import click

from inferd.api.settings import Cors, ServerSettings, Tls
from inferd.config import EngineConfig
from inferd.images.processing import unused_kwargs

Flags = Mapping[str, Any]


def engine_config(flags: Flags) -> EngineConfig:
    model = flags["model"]
    wants_longest = flags["max_model_len"] == "auto"
    special: dict[str, Any] = {
        "max_model_len": None if wants_longest else flags["max_model_len"],
        "wants_longest_context": wants_longest,
        "served_name": (*flags["served_model_name"], model)[0],
        "tokenizer": None if flags["skip_tokenizer_init"] else flags["tokenizer"] or model,
        "kv_offloading_bytes": _offloading_bytes(flags),
        "language_model_only": flags["language_model_only"] or flags["max_images"] == 0,
    }
    if unused := unused_kwargs(flags["mm_processor_kwargs"] or {}):
        click.echo(f"note: no effect from {unused} in --mm-processor-kwargs", err=True)
    if flags["no_enable_prefix_caching"]:
        if flags["kvd_dir"] or special["kv_offloading_bytes"]:
            click.echo("note: kvd is not used, since --no-enable-prefix-caching forbids all reuse", err=True)
        special |= {"enable_prefix_caching": False, "kvd_dir": None, "kv_offloading_bytes": 0, "kv_events": None}
    return EngineConfig(**_same_names(flags, EngineConfig.__struct_fields__) | special)


def server_settings(flags: Flags, config: EngineConfig) -> ServerSettings:
    fields = [field.name for field in dataclasses.fields(ServerSettings)]
    cors = {name: flags[f"allowed_{name}"] for name in ("origins", "methods", "headers")}
    is_quiet = flags["no_enable_log_requests"] or flags["disable_uvicorn_access_log"]
    special: dict[str, Any] = {
        "model_names": flags["served_model_name"] or (config.model,),
        "tls": _tls(flags),
        "cors": Cors(**_same_names(cors, cors), credentials=flags["allow_credentials"]),
        "log_requests": not is_quiet and flags["uvicorn_log_level"] in (None, "debug", "info"),
        "allowed_media_domains": tuple(filter(None, flags["allowed_media_domains"])),
    }
    _note_unused_overrides(flags["override_generation_config"] or {})
    return ServerSettings(**_same_names(flags, fields) | special)


def _note_unused_overrides(overrides: Mapping[str, Any]) -> None:
    """vLLM passes over them too, but in silence."""
    from inferd.text.checkpoint import GenerationDefaults

    if unused := sorted(overrides.keys() - GenerationDefaults.__struct_fields__):
        used = ", ".join(GenerationDefaults.__struct_fields__)
        click.echo(f"note: no effect from {unused} in --override-generation-config, which has {used}", err=True)


def _tls(flags: Flags) -> Tls | None:
    names = ("certfile", "keyfile", "ca_certs", "cert_reqs", "ciphers")
    if not (given := {name: flags[f"ssl_{name}"] for name in names if flags[f"ssl_{name}"]}):
        return None
    if "certfile" not in given:
        raise click.UsageError(f"--ssl-{next(iter(given)).replace('_', '-')} needs --ssl-certfile.")
    if "cert_reqs" in given and "ca_certs" not in given:
        raise click.UsageError("--ssl-cert-reqs needs --ssl-ca-certs, or no client's certificate could be trusted.")
    return Tls(**given, refresh=flags["enable_ssl_refresh"])


def _same_names(flags: Flags, fields: Iterable[str]) -> dict[str, Any]:
    """A flag without a value leaves the field at its default."""
    return {name: flags[name] for name in fields if flags.get(name) is not None}


def _offloading_bytes(flags: Flags) -> int | None:
    sizes = {flags["kv_offloading_size"], flags["kv_transfer_config"]} - {None}
    if len(sizes) > 1:
        raise click.UsageError("--kv-offloading-size and --kv-transfer-config give different sizes; keep one.")
    if sizes and flags["kvd_dir"]:
        click.echo("note: the offloading size is not used, since the daemon at --kvd has its own", err=True)
        return None
    return sizes.pop() if sizes else None
