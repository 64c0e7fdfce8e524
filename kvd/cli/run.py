"""The commands that need no running daemon."""

import os
from pathlib import Path
from typing import Any

import click

from kvd.cli.options import json_option, with_settings
from kvd.cli.output import echo_json, printable
from kvd.settings import Settings, environment_warnings, load_settings


def _settings(flags: dict[str, Any], config: Path | None) -> Settings:
    for warning in environment_warnings(os.environ):
        click.echo(f"Warning: {warning}", err=True)
    return load_settings(flags, config, os.environ)


def _start_logging(*, quiet: bool) -> None:
    import logging

    # The journal adds the time itself.
    prefix = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s kvd "
    level = logging.WARNING if quiet else logging.INFO
    logging.basicConfig(level=level, format=prefix + "%(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")


@click.command()
@with_settings
@click.option("--quiet", is_flag=True, help="Log only warnings and errors.")
def serve(config: Path | None, quiet: bool, **flags: Any) -> None:
    """Run the daemon. A pool that is already in the directory is served again.

    Each setting is also a key in the TOML file and a variable: --disk-size is disk-size and KVD_DISK_SIZE. Sizes read
    like 500G, 1.5 TiB or 512gb.
    """
    settings = _settings(flags, config)
    _start_logging(quiet=quiet)
    from kvd import daemon

    daemon.serve(settings)


@click.command()
@with_settings
@json_option
def doctor(config: Path | None, as_json: bool, **flags: Any) -> None:
    """Check this machine for the settings that `serve` would get, and say how to fix what is wrong."""
    from kvd.host.doctor import run_checks

    checks = run_checks(_settings(flags, config))
    if as_json:
        echo_json(checks)
    else:
        for check in checks:
            colour = {"ok": "green", "warning": "yellow", "error": "red"}[check.level]
            click.echo(f"{click.style(check.level.ljust(8), fg=colour)}{printable(f'{check.name}: {check.detail}')}")
            if check.fix:
                click.echo(f"        fix: {printable(check.fix)}")
    if any(check.level == "error" for check in checks):
        raise SystemExit(1)


COMMANDS = [serve, doctor]
