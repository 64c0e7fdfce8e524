"""The commands that change what a daemon holds."""

from pathlib import Path

import click
import msgspec

from kvd import protocol
from kvd.admin import Admin
from kvd.cli.options import json_option, with_directory, with_tenant
from kvd.cli.output import echo_json, printable
from kvd.errors import KvdError
from kvd.settings import nearest, parse_quota
from kvd.sizes import format_size


def find_namespace(admin: Admin, name: str) -> str:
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
@with_tenant
@click.argument("namespace", required=False)
@click.option("--all", "everything", is_flag=True, help="Evict every namespace.")
@click.option("--remote", is_flag=True, help="Erase from the remote tier too, as --tenant always does.")
@click.option("--ram-only", is_flag=True, help="Only free the RAM. This erases nothing, and keeps the copies on disk.")
@json_option
def evict(
    directory: Path,
    namespace: str | None,
    tenant: int | None,
    everything: bool,
    remote: bool,
    ram_only: bool,
    as_json: bool,
) -> None:
    """Erase the objects of a namespace, a model or a tenant for good, pinned or not."""
    if everything == (namespace is not None or tenant is not None):
        raise click.UsageError("give either a NAMESPACE or --all, or a --tenant")
    if ram_only and (remote or tenant is not None):
        raise click.UsageError("--ram-only goes with neither --remote nor --tenant")
    with Admin(directory) as admin:
        name = None if namespace is None else find_namespace(admin, namespace)
        request = protocol.Evict(name, ram_only, remote) if tenant is None else protocol.EvictTenant(tenant, name)
        tiers = {tier.tier for tier in admin.ask(protocol.GetStatus(), protocol.Status).tiers}
        reply = admin.ask(request, protocol.Evicted)
    if as_json:
        echo_json(msgspec.structs.asdict(reply))
    else:
        below = "".join(f", {count} from the {tier} tier" for tier, count in sorted(reply.below.items()))
        click.echo(f"evicted {reply.objects} objects ({format_size(reply.size_bytes)}) from RAM{below}")
    if tenant is not None and reply.objects + sum(reply.below.values()) == reply.unlabelled:
        _note("no object had this tenant's label; if you expected some, check the name with `kvd ls --tenant NAME`")
    if tenant is not None and reply.unlabelled:
        _note(f"{reply.unlabelled} of them were stored without a tenant's label, so they may have been this tenant's")
    if reply.other_engines:
        engines = "1 attached engine" if reply.other_engines == 1 else f"{reply.other_engines} attached engines"
        _note(f"{engines} cannot be told to forget; empty the prefix cache of each")
    if "remote" in tiers - reply.below.keys() and not ram_only:
        _note("the remote tier, which other machines share, keeps its copies; --remote erases those too")


def _note(text: str) -> None:
    click.echo(f"Note: {text}", err=True)


def _set_pin(directory: Path, namespace: str, *, pinned: bool) -> None:
    with Admin(directory) as admin:
        name = find_namespace(admin, namespace)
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
@with_tenant
@click.argument("words", nargs=-1, metavar="[NAMESPACE] SIZE|none")
def quota(directory: Path, tenant: int | None, words: tuple[str, ...]) -> None:
    """Limit the RAM of a namespace, a model or a tenant, evicting down to the limit."""
    if len(words) != (2 if tenant is None else 1):
        raise click.UsageError("give a NAMESPACE or a --tenant, and then a SIZE or none")
    try:
        quota_bytes = None if words[-1].lower() in ("none", "off") else parse_quota(words[-1])
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    with Admin(directory) as admin:
        if tenant is None:
            name = find_namespace(admin, words[0])
            admin.ask(protocol.SetQuota(name, quota_bytes), protocol.Ok)
        else:
            name = f"the tenant {tenant:08x}"
            admin.ask(protocol.SetTenantQuota(tenant, quota_bytes), protocol.Ok)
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
