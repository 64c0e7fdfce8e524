"""The text with which `kvd status` and `kvd top` begin."""

from kvd import protocol
from kvd.cli.output import duration, share, table
from kvd.printable import printable
from kvd.sizes import format_size


def summary(status: protocol.Status, columns: int | None = None) -> str:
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
        columns,
    )
    nodes = ", ".join(str(segment.node) for segment in status.segments if segment.node >= 0) or "unbound"
    return (
        f"kvd {printable(status.version)}, pid {status.pid}, up {duration(status.uptime_s)}\n"
        f"memory: {format_size(status.locked_bytes)} locked, huge pages {status.huge_pages}, NUMA nodes {nodes}\n"
        f"clients: {status.clients}, with {status.leased_objects} objects leased and {status.reserved_objects} reserved"
        f"\n\n{tiers}"
    )


def counter_text(name: str, value: float) -> str:
    return format_size(value) if "bytes" in name else f"{value:.0f}"
