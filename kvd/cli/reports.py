"""The commands that only look at a running daemon."""

from pathlib import Path

import click
import msgspec

from kvd import protocol
from kvd.admin import Admin
from kvd.cli.options import json_option, with_directory
from kvd.cli.output import duration, echo_json, table
from kvd.cli.summary import counter_text, summary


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


COMMANDS = [status, clients]
