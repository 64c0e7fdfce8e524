"""Options that several commands share."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvd.settings import DEFAULT_DIRECTORY, load_settings
from kvd.sizes import parse_size
from kvd.tenants import NO_TENANT, tenant_id

Command = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_dir_option = click.option("--dir", metavar="DIR", help=f"The daemon's directory.  [default: {DEFAULT_DIRECTORY}]")
_config_option = click.option(
    "--config", type=click.Path(path_type=Path), envvar="KVD_CONFIG", metavar="FILE", help="A TOML file of settings."
)
_SETTINGS = [
    click.option("--ram", metavar="SIZE", help="The pool's size.  [default: as it is, or what fits the machine]"),
    click.option("--numa", metavar="auto|off|LIST", help="The NUMA nodes that get an arena.  [default: auto]"),
    click.option("--hugetlbfs", metavar="PATH", help="Put the pool into this hugetlbfs mount."),
    click.option("--lock-memory/--no-lock-memory", default=None, help="Lock the pool in RAM.  [default: lock]"),
    click.option("--disk", multiple=True, metavar="PATH", help="A folder for the disk tier; repeat for more drives."),
    click.option("--disk-size", multiple=True, metavar="SIZE", help="The cap of each --disk, or one for each in turn."),
    click.option("--compression", metavar="none|zstd", help="For the disk tier.  [default: none]"),
    click.option("--remote", metavar="URL", help="A Valkey or Redis tier. Put one with a password in KVD_REMOTE."),
    click.option("--remote-compression", metavar="none|zstd", help="For the remote tier.  [default: zstd]"),
    click.option("--metrics-port", metavar="PORT", help="Serve Prometheus metrics on this port."),
    click.option("--metrics-host", metavar="HOST", help="The metrics' address.  [default: 127.0.0.1]"),
    click.option("--estimate/--no-estimate", default=None, help="Estimate other sizes' hit rates.  [default: do]"),
    click.option("--lease-timeout", metavar="TIME", help="When a stalled reader's lease expires.  [default: 60s]"),
    click.option("--disk-timeout", metavar="TIME", help="When a disk counts as stalled.  [default: 10s]"),
    click.option("--remote-timeout", metavar="TIME", help="When the remote tier counts as stalled.  [default: 2s]"),
    click.option("--max-age", metavar="TIME", help="Erase objects from every tier at this age, such as 12h or 7d."),
]


def with_directory(command: Command) -> Command:
    """Passes `directory`, from `--dir`, the environment or the settings file."""

    @functools.wraps(command)
    def wrapper(dir: str | None, config: Path | None, **arguments: Any) -> None:
        settings = load_settings({}, config, os.environ) if dir is None else load_settings({"dir": dir}, None, {})
        command(directory=settings.directory, **arguments)

    return _dir_option(_config_option(wrapper))


def with_settings(command: Command) -> Command:
    """Adds an option for every setting. The command passes what it does not know to `load_settings`."""
    for option in reversed([_dir_option, _config_option, *_SETTINGS]):
        command = option(command)
    return command


def _tenant(name: str | None, hexadecimal: str | None) -> int | None:
    if name is not None and hexadecimal is not None:
        raise click.UsageError("give either --tenant or --tenant-id")
    if name == "":
        raise click.BadParameter("the name is empty", param_hint="--tenant")
    if hexadecimal is None:
        return None if name is None else tenant_id(name)
    if not re.fullmatch(r"[0-9a-fA-F]{8}", hexadecimal) or int(hexadecimal, 16) <= NO_TENANT:
        raise click.BadParameter("expected the 8 hex digits that `kvd ls --tenants` shows", param_hint="--tenant-id")
    return int(hexadecimal, 16)


def with_tenant(command: Command) -> Command:
    """Passes `tenant`, an id or None. The name is hashed here, and never reaches the daemon."""

    @functools.wraps(command)
    def wrapper(tenant: str | None, tenant_id: str | None, **arguments: Any) -> None:
        command(tenant=_tenant(tenant, tenant_id), **arguments)

    by_id = click.option("--tenant-id", metavar="ID", help="A tenant, by its id in `kvd ls --tenants`.")
    return click.option("--tenant", metavar="NAME", help="A tenant: a request's cache_salt or API key.")(by_id(wrapper))


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
