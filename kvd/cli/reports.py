"""The commands that only look at a running daemon."""

from pathlib import Path
from typing import Any

import click
import msgspec

from kvd import protocol
from kvd.admin import Admin
from kvd.cli.options import json_option, with_directory
from kvd.cli.output import duration, echo_json, share, table
from kvd.cli.summary import counter_text, summary
from kvd.sizes import format_size


def namespace_fields(info: protocol.NamespaceInfo) -> dict[str, Any]:
    hit_rate = info.hit_blocks / info.lookup_blocks if info.lookup_blocks else None
    return {**msgspec.structs.asdict(info), "hit_rate": hit_rate}


def _namespace_table(namespaces: list[protocol.NamespaceInfo]) -> str:
    return table(
        ["NAMESPACE", "MODEL", "OBJECTS", "SIZE", "QUOTA", "PINNED", "HIT RATE"],
        [
            [
                info.name,
                info.model or "-",
                info.objects,
                format_size(info.used_bytes),
                "-" if info.quota_bytes is None else format_size(info.quota_bytes),
                "yes" if info.pinned else "no",
                share(info.hit_blocks, info.lookup_blocks),
            ]
            for info in sorted(namespaces, key=lambda info: -info.used_bytes)
        ],
    )


@click.command()
@with_directory
@json_option
def status(directory: Path, as_json: bool) -> None:
    """Show the tiers and counters. Fails if no daemon answers."""
    with Admin(directory) as admin:
        reply = admin.ask(protocol.GetStatus(), protocol.Status)
    if as_json:
        echo_json(msgspec.structs.asdict(reply))
        return
    click.echo(summary(reply))
    if counters := [[name, counter_text(name, value)] for name, value in sorted(reply.counters.items()) if value]:
        click.echo("\n" + table(["COUNTER", "TOTAL"], counters))


@click.command()
@with_directory
@json_option
def ls(directory: Path, as_json: bool) -> None:
    """List the namespaces with their models, sizes in RAM and hit rates."""
    with Admin(directory) as admin:
        namespaces = admin.ask(protocol.ListNamespaces(), protocol.Namespaces).namespaces
    if as_json:
        echo_json([namespace_fields(info) for info in namespaces])
    else:
        click.echo(_namespace_table(namespaces))


@click.command()
@with_directory
@json_option
def clients(directory: Path, as_json: bool) -> None:
    """List the attached engines and what they hold."""
    with Admin(directory) as admin:
        infos = admin.ask(protocol.ListClients(), protocol.Clients).clients
    if as_json:
        echo_json(infos)
        return
    rows = [
        [
            info.id,
            info.pid,
            info.model or "-",
            info.namespace,
            info.node if info.node >= 0 else "-",
            duration(info.idle_s),
            info.leased_objects,
            info.reserved_objects,
        ]
        for info in infos
    ]
    click.echo(table(["CLIENT", "PID", "MODEL", "NAMESPACE", "NODE", "IDLE", "LEASED", "RESERVED"], rows))


COMMANDS = [status, ls, clients]
