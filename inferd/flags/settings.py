"""Turns the flags' values into the settings of the engine and the server."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import click

from inferd.api.settings import ServerSettings
from inferd.config import EngineConfig

Flags = Mapping[str, Any]


def engine_config(flags: Flags) -> EngineConfig:
    model = flags["model"]
    special = {
        "served_name": (*flags["served_model_name"], model)[0],
        "tokenizer": None if flags["skip_tokenizer_init"] else flags["tokenizer"] or model,
        "kv_offloading_bytes": _offloading_bytes(flags),
    }
    return EngineConfig(**_same_names(flags, EngineConfig.__struct_fields__) | special)


def server_settings(flags: Flags, config: EngineConfig) -> ServerSettings:
    fields = [field.name for field in dataclasses.fields(ServerSettings)]
    return ServerSettings(model_names=flags["served_model_name"] or (config.model,), **_same_names(flags, fields))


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
