"""The `kvd top` command."""

import itertools
from contextlib import suppress
from pathlib import Path

import click
import msgspec

from kvd import protocol
from kvd.admin import Admin
from kvd.cli.listing import namespace_fields
from kvd.cli.options import json_option, with_directory
from kvd.cli.output import echo_json, share, table
from kvd.cli.screen import Screen
from kvd.cli.summary import counter_text, summary
from kvd.errors import KvdError
from kvd.printable import printable
from kvd.sizes import format_size


def _rates(now: protocol.Status, before: protocol.Status | None) -> dict[str, float]:
    """Each counter's rise per second, since the last screen or else since the daemon's start."""
    if before is None or before.pid != now.pid or before.uptime_s >= now.uptime_s:
        before = msgspec.structs.replace(now, uptime_s=0, counters={})
    elapsed_s = max(now.uptime_s - before.uptime_s, 1e-3)
    return {name: (value - before.counters.get(name, 0)) / elapsed_s for name, value in now.counters.items()}


def _namespace_lines(namespaces: list[protocol.NamespaceInfo], columns: int) -> list[str]:
    rows = [
        [info.name, info.model or "-", format_size(info.used_bytes), share(info.hit_blocks, info.lookup_blocks)]
        for info in sorted(namespaces, key=lambda info: -info.used_bytes)
    ]
    return table(["NAMESPACE", "MODEL", "SIZE", "HIT RATE"], rows, columns).split("\n")


def _counter_lines(now: protocol.Status, rates: dict[str, float], columns: int) -> list[str]:
    """Those that are rising come first, two to a line."""
    names = sorted(filter(now.counters.get, now.counters), key=lambda name: (not rates[name], name))
    cells = [[name, counter_text(name, rates[name]), counter_text(name, now.counters[name])] for name in names]
    rows = [left + right for left, right in itertools.zip_longest(cells[::2], cells[1::2], fillvalue=[""] * 3)]
    return table(["COUNTER", "PER S", "TOTAL"] * 2, rows, columns).split("\n")


def _first(lines: list[str], count: int) -> list[str]:
    return lines if len(lines) <= count else [*lines[: count - 1], f"… {len(lines) - count + 1} more lines"]


def render(
    now: protocol.Status, rates: dict[str, float], namespaces: list[protocol.NamespaceInfo], columns: int, height: int
) -> str:
    """The two tables share the lines that the summary leaves."""
    head = summary(now, columns).replace("\n\n", "\n").split("\n")
    above, below = _namespace_lines(namespaces, columns), _counter_lines(now, rates, columns)
    room = height - len(head) - 2
    above = _first(above, max(room // 2, room - len(below), 2))
    return "\n".join([*head, "", *above, "", *_first(below, max(room - len(above), 2))])


@click.command()
@with_directory
@click.option(
    "--interval", "interval_s", type=click.FloatRange(0.05, 3600), default=1.0, help="Seconds between screens."
)
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many screens.")
@json_option
def top(directory: Path, interval_s: float, count: int | None, as_json: bool) -> None:
    """Watch the daemon live, until q or Ctrl-C. JSON comes as one line for each screen."""
    before = None
    with suppress(KeyboardInterrupt), Screen(redraw=count is None and not as_json) as screen:
        for number in itertools.count() if count is None else range(count):
            if number and not screen.wait(interval_s):
                return
            try:
                with Admin(directory) as admin:
                    now = admin.ask(protocol.GetStatus(), protocol.Status)
                    namespaces = admin.ask(protocol.ListNamespaces(), protocol.Namespaces).namespaces
            except KvdError as error:
                if before is None:
                    raise
                click.echo(f"\r{printable(str(error))}; waiting for it", err=True)  # It may be restarting.
                continue
            rates, before = _rates(now, before), now
            if as_json:
                listed = [namespace_fields(info) for info in namespaces]
                echo_json({**msgspec.structs.asdict(now), "per_second": rates, "namespaces": listed}, indent=None)
            else:
                screen.draw(render(now, rates, namespaces, *screen.size))
