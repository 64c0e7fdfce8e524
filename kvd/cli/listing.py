"""`kvd ls`: who uses how much."""

from pathlib import Path
from typing import Any

import click
import msgspec

from kvd import protocol
from kvd.admin import Admin
from kvd.cli.options import json_option, with_directory, with_tenant
from kvd.cli.output import echo_json, share, table
from kvd.printable import printable
from kvd.sizes import format_size
from kvd.tenants import NO_TENANT, UNLABELLED


def namespace_fields(info: protocol.NamespaceInfo) -> dict[str, Any]:
    hit_rate = info.hit_blocks / info.lookup_blocks if info.lookup_blocks else None
    return {**msgspec.structs.asdict(info), "hit_rate": hit_rate}


def _quota(quota_bytes: int | None) -> str:
    return "-" if quota_bytes is None else format_size(quota_bytes)


def _tenant_name(tenant: int) -> str:
    return {UNLABELLED: "unlabelled", NO_TENANT: "none"}.get(tenant, f"{tenant:08x}")


def _show_namespaces(namespaces: list[protocol.NamespaceInfo]) -> None:
    rows = [
        [
            info.name,
            info.model or "-",
            info.objects,
            format_size(info.used_bytes),
            _quota(info.quota_bytes),
            "yes" if info.pinned else "no",
            share(info.hit_blocks, info.lookup_blocks),
            format_size(info.disk_bytes),
        ]
        for info in sorted(namespaces, key=lambda info: (-info.used_bytes, -info.disk_bytes))
    ]
    click.echo(table(["NAMESPACE", "MODEL", "OBJECTS", "SIZE", "QUOTA", "PINNED", "HIT RATE", "ON DISK"], rows))
    for info in namespaces:
        if info.problem:
            click.echo(printable(f"Warning: {info.name} cannot store: {info.problem}"))


def _show_tenants(reply: protocol.Tenants) -> None:
    rows = [
        [
            _tenant_name(info.id),
            info.objects,
            format_size(info.used_bytes),
            _quota(info.quota_bytes),
            format_size(info.disk_bytes),
        ]
        for info in reply.tenants
    ]
    click.echo(table(["TENANT", "OBJECTS", "SIZE", "QUOTA", "ON DISK"], rows))
    if reply.total > len(rows):
        click.echo(f"and {reply.total - len(rows)} smaller ones")


@click.command()
@with_directory
@with_tenant
@click.option("--tenants", "by_tenant", is_flag=True, help="List the tenants, by the hashes of their names.")
@json_option
def ls(directory: Path, tenant: int | None, by_tenant: bool, as_json: bool) -> None:
    """List the namespaces with their models, sizes and hit rates, or the tenants with their sizes."""
    with Admin(directory) as admin:
        if by_tenant or tenant is not None:
            reply = admin.ask(protocol.ListTenants(tenant), protocol.Tenants)
            if as_json:
                echo_json([{**msgspec.structs.asdict(info), "id": _tenant_name(info.id)} for info in reply.tenants])
            else:
                _show_tenants(reply)
            return
        namespaces = admin.ask(protocol.ListNamespaces(), protocol.Namespaces).namespaces
    if as_json:
        echo_json([namespace_fields(info) for info in namespaces])
    else:
        _show_namespaces(namespaces)
