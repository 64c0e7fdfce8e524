"""Options that several commands share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvd.settings import DEFAULT_DIRECTORY, load_settings
from kvd.sizes import parse_size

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
    click.option("--lease-timeout", metavar="TIME", help="When a stalled reader's lease expires.  [default: 60s]"),
    click.option("--disk-timeout", metavar="TIME", help="When a disk counts as stalled.  [default: 10s]"),
    click.option("--remote-timeout", metavar="TIME", help="When the remote tier counts as stalled.  [default: 2s]"),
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


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
