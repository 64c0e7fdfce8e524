"""The commands that only look at a running daemon."""

import itertools
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import msgspec

from kvd import protocol
from kvd.admin import Admin
from kvd.cli.options import json_option, with_directory
from kvd.cli.output import duration, echo_json, printable, share, table
from kvd.errors import KvdError
from kvd.sizes import format_size


def _namespace_fields(info: protocol.NamespaceInfo) -> dict[str, Any]:
    hit_rate = info.hit_blocks / info.lookup_blocks if info.lookup_blocks else None
    return {**msgspec.structs.asdict(info), "hit_rate": hit_rate}


def _summary(status: protocol.Status) -> str:
    tiers = table(
        ["TIER", "USED", "CAPACITY", "FULL", "OBJECTS", "STATE", "LOCATION"],
        [
            [
                tier.tier,
                format_size(tier.used_bytes),
                format_size(tier.capacity_bytes) if tier.capacity_bytes else "-",
                share(tier.used_bytes, tier.capacity_bytes),
                tier.objects,
                "ok" if tier.healthy else "FAILING",
                tier.location,
            ]
            for tier in status.tiers
        ],
    )
    nodes = ", ".join(str(segment.node) for segment in status.segments if segment.node >= 0) or "unbound"
    return (
        f"kvd {printable(status.version)}, pid {status.pid}, up {duration(status.uptime_s)}\n"
        f"memory: {format_size(status.locked_bytes)} locked, huge pages {status.huge_pages}, NUMA nodes {nodes}\n"
        f"clients: {status.clients}, with {status.leased_objects} objects leased and {status.reserved_objects} reserved"
        f"\n\n{tiers}"
    )


def _counter(name: str, value: float) -> str:
    return format_size(value) if "bytes" in name else f"{value:.0f}"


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
    click.echo(_summary(reply))
    if counters := [[name, _counter(name, value)] for name, value in sorted(reply.counters.items()) if value]:
        click.echo("\n" + table(["COUNTER", "TOTAL"], counters))


@click.command()
@with_directory
@json_option
def ls(directory: Path, as_json: bool) -> None:
    """List the namespaces with their models, sizes in RAM and hit rates."""
    with Admin(directory) as admin:
        namespaces = admin.ask(protocol.ListNamespaces(), protocol.Namespaces).namespaces
    if as_json:
        echo_json([_namespace_fields(info) for info in namespaces])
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


def _rates(now: protocol.Status, before: protocol.Status | None) -> dict[str, float]:
    """Each counter's rise per second, since the last screen or else since the daemon's start."""
    if before is None or before.pid != now.pid or before.uptime_s >= now.uptime_s:
        before = msgspec.structs.replace(now, uptime_s=0, counters={})
    elapsed_s = max(now.uptime_s - before.uptime_s, 1e-3)
    return {name: (value - before.counters.get(name, 0)) / elapsed_s for name, value in now.counters.items()}


def _show(
    now: protocol.Status, rates: dict[str, float], namespaces: list[protocol.NamespaceInfo], as_json: bool
) -> None:
    if as_json:
        listed = [_namespace_fields(info) for info in namespaces]
        echo_json({**msgspec.structs.asdict(now), "per_second": rates, "namespaces": listed}, indent=None)
        return
    rows = [[name, _counter(name, rates[name]), _counter(name, total)] for name, total in now.counters.items() if total]
    counters = table(["COUNTER", "PER SECOND", "TOTAL"], sorted(rows))
    click.clear()
    click.echo("\n\n".join([_summary(now), _namespace_table(namespaces), counters]) + "\n")


@click.command()
@with_directory
@click.option(
    "--interval", "interval_s", type=click.FloatRange(0.05, 3600), default=1.0, help="Seconds between screens."
)
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many screens.")
@json_option
def top(directory: Path, interval_s: float, count: int | None, as_json: bool) -> None:
    """Watch the daemon live, until Ctrl-C. JSON comes as one line for each screen."""
    before = None
    with suppress(KeyboardInterrupt):
        for screen in itertools.count() if count is None else range(count):
            time.sleep(interval_s if screen else 0)
            try:
                with Admin(directory) as admin:
                    now = admin.ask(protocol.GetStatus(), protocol.Status)
                    namespaces = admin.ask(protocol.ListNamespaces(), protocol.Namespaces).namespaces
            except KvdError as error:
                if before is None:
                    raise
                click.echo(f"{printable(str(error))}; waiting for it", err=True)  # It may be restarting.
                continue
            _show(now, _rates(now, before), namespaces, as_json)
            before = now


COMMANDS = [status, top, ls, clients]
