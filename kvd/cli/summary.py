"""The text with which `kvd status` and `kvd top` begin."""

from kvd import protocol
from kvd.cli.output import amount, duration, share, table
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
        f"\n\n{tiers}" + "".join(f"\n\n{part}" for part in (_outcomes(status), _what_ifs(status.estimate)) if part)
    )


def _outcomes(status: protocol.Status) -> str:
    counters = status.counters
    if not counters.get("lookup_tokens"):
        return ""

    def shares(prefix: str, words: dict[str, str]) -> str:
        return ", ".join(f"{share(counters[prefix + name], counters['lookup_blocks'])} {words[name]}" for name in words)

    places = {name: name for name in ("engine", *(tier.tier for tier in status.tiers))}
    causes = {"new": "never seen", "evicted": "evicted", "no_snapshot": "short of a snapshot"}
    saved = f"saved: {amount(counters['saved_tokens'])} of {amount(counters['lookup_tokens'])} prompt tokens"
    if status.estimate and status.estimate.saved_prefill_s:
        saved += f", about {duration(status.estimate.saved_prefill_s)} of the engines' time"
    hits = counters["lookup_blocks"] - sum(counters[f"miss_blocks_{cause}"] for cause in causes)
    return (
        f"hits: {share(hits, counters['lookup_blocks'])} ({shares('hit_blocks_', places)})\n"
        f"misses: {shares('miss_blocks_', causes)}\n{saved}"
    )


def _what_ifs(estimate: protocol.Estimate | None) -> str:
    if estimate is None:
        return ""
    rows: dict[str, list[str]] = {}
    for what_if in estimate.what_ifs:
        rows.setdefault(what_if.tier, [f"{what_if.tier} alone"]).append(
            share(what_if.hit_tokens, estimate.lookup_tokens)
        )
    scales = dict.fromkeys(f"{what_if.scale:g}x SIZE" for what_if in estimate.what_ifs)
    lost = f"\n(without {estimate.lost_events} requests that came too fast)" if estimate.lost_events else ""
    return table(["ESTIMATED HITS", *scales], rows.values()) + lost


def counter_text(name: str, value: float) -> str:
    return format_size(value) if "bytes" in name else f"{value:.0f}"
