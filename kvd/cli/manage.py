"""The commands that change what a daemon holds."""

from pathlib import Path

import click

from kvd import protocol
from kvd.admin import Admin
from kvd.cli.options import json_option, size, with_directory
from kvd.cli.output import echo_json, printable
from kvd.errors import KvdError
from kvd.settings import nearest
from kvd.sizes import format_size


def _find(admin: Admin, name: str) -> str:
    """The namespace that `name` means: its own name or, where that is unambiguous, its model's."""
    known = admin.ask(protocol.ListNamespaces(), protocol.Namespaces).namespaces
    found = [info.name for info in known if info.name == name] or [info.name for info in known if info.model == name]
    if len(found) > 1:
        raise KvdError(f"the model {name!r} has several namespaces; name one of {found}")
    if not found:
        choices = [text for info in known for text in (info.name, info.model) if text]
        hint = f"did you mean {nearest(name, choices)!r}?" if choices else "no engine has attached yet"
        raise KvdError(f"there is no namespace or model {name!r}; {hint}")
    return found[0]


@click.command()
@with_directory
@click.argument("namespace", required=False)
@click.option("--all", "everything", is_flag=True, help="Evict every namespace.")
@click.option("--ram-only", is_flag=True, help="Keep the copies on disk.")
@json_option
def evict(directory: Path, namespace: str | None, everything: bool, ram_only: bool, as_json: bool) -> None:
    """Drop the objects of a namespace or model, pinned or not."""
    if everything == (namespace is not None):
        raise click.UsageError("give either a NAMESPACE or --all")
    with Admin(directory) as admin:
        name = None if namespace is None else _find(admin, namespace)
        reply = admin.ask(protocol.Evict(name, ram_only), protocol.Evicted)
    if as_json:
        echo_json({"objects": reply.objects, "size_bytes": reply.size_bytes})
    else:
        click.echo(f"evicted {reply.objects} objects ({format_size(reply.size_bytes)}) from RAM")


def _set_pin(directory: Path, namespace: str, *, pinned: bool) -> None:
    with Admin(directory) as admin:
        name = _find(admin, namespace)
        admin.ask(protocol.Pin(name, pinned), protocol.Ok)
    click.echo(f"{'pinned' if pinned else 'unpinned'} {printable(name)}")


@click.command()
@with_directory
@click.argument("namespace")
def pin(directory: Path, namespace: str) -> None:
    """Keep the objects of a namespace or model from being evicted."""
    _set_pin(directory, namespace, pinned=True)


@click.command()
@with_directory
@click.argument("namespace")
def unpin(directory: Path, namespace: str) -> None:
    """Let a namespace's objects be evicted again."""
    _set_pin(directory, namespace, pinned=False)


@click.command()
@with_directory
@click.argument("namespace")
@click.argument("limit", metavar="SIZE|none")
def quota(directory: Path, namespace: str, limit: str) -> None:
    """Limit the RAM of a namespace or model, evicting down to the limit."""
    quota_bytes = None if limit.lower() in ("none", "off") else size(limit)
    if quota_bytes and quota_bytes < 4096:  # Taken at its word, a forgotten unit would empty the namespace.
        raise click.BadParameter(f"{quota_bytes} bytes hold no object; give a unit, as in {quota_bytes}G")
    with Admin(directory) as admin:
        name = _find(admin, namespace)
        admin.ask(protocol.SetQuota(name, quota_bytes), protocol.Ok)
    click.echo(f"{printable(name)} may use {'any amount' if quota_bytes is None else format_size(quota_bytes)} of RAM")


@click.command()
@with_directory
def flush(directory: Path) -> None:
    """Wait until all that was stored so far is in the disk and remote tiers."""
    with Admin(directory) as admin:
        admin.ask(protocol.Flush(), protocol.Ok)
    click.echo("flushed")


@click.command()
@with_directory
@json_option
def verify(directory: Path, as_json: bool) -> None:
    """Check every stored object and drop the damaged ones. Fails if there were any."""
    from tqdm import tqdm

    checked = bad = 0
    cursor: int | None = 0
    with Admin(directory) as admin, tqdm(desc="verifying", unit=" objects", leave=False, disable=None) as progress:
        while cursor is not None:
            step = admin.ask(protocol.Verify(cursor), protocol.Verified)
            checked, bad, cursor = checked + step.checked, bad + step.bad, step.cursor
            progress.total = max(step.total, checked)
            progress.update(step.checked)
    if as_json:
        echo_json({"checked": checked, "bad": bad})
    else:
        click.echo(f"checked {checked} objects; " + (f"dropped {bad} damaged ones" if bad else "all are intact"))
    if bad:
        raise SystemExit(1)


@click.command()
@with_directory
def purge(directory: Path) -> None:
    """Free the memory that a stopped daemon's pool still holds."""
    from kvd import daemon

    click.echo(f"freed {format_size(daemon.purge(directory))}")


COMMANDS = [evict, pin, unpin, quota, flush, verify, purge]
