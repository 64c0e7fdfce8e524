"""`inferd bench`."""

import json
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from inferd.bench.errors import BenchError
from inferd.flags.command import Command, ServingCommand
from inferd.flags.reading import Reading
from inferd.flags.settings import engine_config
from inferd.flags.values import COUNT, TOKENS, Parsed
from kvd.errors import KvdError

F = TypeVar("F", bound=Callable[..., Any])

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_LENGTHS = Parsed("list", lambda text: [TOKENS.convert(part.strip(), None, None) for part in text.split(",")])


def _positive(text: str) -> float:
    if not 1e-6 <= (value := float(text)) <= 1e6:
        raise ValueError("it must be a number between 0.000001 and 1000000")
    return value


_POSITIVE = Parsed("number", _positive)


def _url(text: str) -> str:
    if not text.lower().startswith(("http://", "https://")):
        raise ValueError("it must begin with http:// or https://")
    return text


_URL = Parsed("url", _url)


def _count_flag(name: str, default: int, help: str, kind: click.ParamType = COUNT) -> Callable[[F], F]:
    return click.option(name, type=kind, default=default, show_default=True, metavar="N", help=help)


def _endpoint_flags(command: F) -> F:
    url = click.option("--url", type=_URL, default="http://127.0.0.1:8000", show_default=True, help="The server.")
    model = click.option("--model", metavar="NAME", help="[default: the first that the server lists]")
    key = click.option("--api-key", envvar="INFERD_API_KEY", metavar="KEY", help="Also read from INFERD_API_KEY.")
    return url(model(key(command)))


class _FileCommand(Command):
    def take_arguments(self, reading: Reading) -> None:
        if reading.arguments:
            reading.values["file"] = Path(reading.arguments.pop(0))
        else:
            reading.problems.append("Name one FILE.")
        super().take_arguments(reading)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["FILE", *super().collect_usage_pieces(ctx)]


@click.group()
def bench() -> None:
    """Measure throughput, first-token time by tier, a multi-turn load, or a recorded one."""


@bench.command(cls=ServingCommand)
@_count_flag("--num-prompts", 64, "Random prompts, all sent at once.")
@_count_flag("--input-len", 1024, "Tokens in each prompt.", TOKENS)
@_count_flag("--output-len", 128, "Tokens in each reply.", TOKENS)
@_json_flag
def throughput(num_prompts: int, input_len: int, output_len: int, as_json: bool, **flags: Any) -> None:
    """Start an engine with the serving flags, and measure its tokens a second."""
    config = msgspec.structs.replace(engine_config(flags), tokenizer=None)
    from inferd.bench.throughput import start_and_measure

    _report(start_and_measure(config, num_prompts, input_len, output_len), as_json)


@bench.command("first-token", cls=Command)
@_endpoint_flags
@click.option("--lengths", type=_LENGTHS, default="512,2000", show_default=True, help="Prompt lengths in tokens.")
@_count_flag("--repeats", 3, "Prompts of each length.")
@_count_flag("--vocab-size", 256, "Prompts are random token ids below this.")
@click.option(
    "--kvd",
    type=Path,
    metavar="DIR",
    help="Also time this daemon's disk or remote tier. Evicts the model from its RAM.",
)
@_json_flag
def first_token(
    lengths: list[int], repeats: int, vocab_size: int, kvd: Path | None, as_json: bool, **server: Any
) -> None:
    """Time a running inferd's first token: recomputed, and from each tier. Empties its GPU cache."""
    from inferd.bench.first_token import measure

    _report(_against(server, lambda endpoint: measure(endpoint, lengths, repeats, vocab_size, kvd)), as_json)


@bench.command("multi-turn", cls=Command)
@_endpoint_flags
@_count_flag("--chats", 16, "Chats, which take turns.")
@_count_flag("--turns", 4, "Requests in each chat.")
@_count_flag("--concurrency", 4, "Requests in flight.")
@_count_flag("--first-len", 1024, "Tokens in a chat's first message.", TOKENS)
@_count_flag("--turn-len", 64, "Tokens in each later one.", TOKENS)
@_count_flag("--output-len", 32, "Tokens in each reply.", TOKENS)
@click.option("--vocab-size", type=COUNT, metavar="N", help="Send token ids below N in place of words.")
@click.option("--seed", type=int, help="Repeat the same chats.  [default: new ones]")
@_json_flag
def multi_turn(url: str, model: str | None, api_key: str | None, as_json: bool, **workload: Any) -> None:
    """Run many growing chats against any OpenAI-compatible server."""
    from inferd.bench.multi_turn import Workload, measure

    server = {"url": url, "model": model, "api_key": api_key}
    _report(_against(server, lambda endpoint: measure(endpoint, Workload(**workload))), as_json)


@bench.command(cls=_FileCommand)
@_endpoint_flags
@click.option("--speed", type=_POSITIVE, help="Replay so many times as fast.  [default: 1]")
@click.option("--rate", type=_POSITIVE, help="Or scale the times to so many requests a second.")
@click.option("--find-rate", is_flag=True, help="Search, from that pace on, for the highest that keeps to --limit.")
@click.option("--limit", type=_POSITIVE, default="2", show_default=True, help="Seconds, for 90% of the first tokens.")
@_count_flag("--max-trials", 8, "Replays that the search may take.")
@click.option("--skip", type=click.IntRange(0), default=0, metavar="N", help="Leave out the first N requests.")
@click.option("--requests", type=COUNT, metavar="N", help="Replay only so many.")
@click.option("--max-input-len", type=TOKENS, metavar="N", help="Cut longer prompts.")
@click.option("--max-output-len", type=TOKENS, metavar="N", help="Cut longer replies.")
@click.option("--block-tokens", type=click.IntRange(1, 1 << 16), help="The trace's.  [default: as recorded, or 512]")
@_count_flag("--vocab-size", 256, "Prompts are random token ids below this.")
@_json_flag
def trace(
    file: Path,
    speed: float | None,
    rate: float | None,
    find_rate: bool,
    limit: float,
    max_trials: int,
    block_tokens: int | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Replay FILE, a trace in Mooncake's format, against any OpenAI-compatible server."""
    if speed and rate:
        raise click.UsageError("--speed and --rate both set the pace; keep one.")
    from inferd.bench import rate_search
    from inferd.bench.replay import check_longest, replay
    from inferd.bench.traffic import Traffic
    from kvd.sizing.traces import read_trace

    server = {name: flags.pop(name) for name in ("url", "model", "api_key")}

    async def measure() -> Any:
        traffic = Traffic(read_trace(file, block_tokens, timed=True), **flags)
        pace = traffic.speed_for(rate) if rate else speed or 1.0

        async def run(endpoint: Any) -> Any:
            await check_longest(endpoint, traffic)
            if not find_rate:
                return await replay(endpoint, traffic, pace, limit)
            return await rate_search.search(
                lambda rate: replay(endpoint, traffic, traffic.speed_for(rate), limit, gives_up=True),
                pace / traffic.speed_for(1),
                max_trials,
            )

        return await _against(server, run)

    _report(measure(), as_json)


async def _against(server: dict[str, Any], measure: Callable[[Any], Awaitable[Any]]) -> Any:
    from inferd.bench.client import Endpoint

    async with Endpoint(**server) as endpoint:
        return await measure(endpoint)


def _report(measurement: Coroutine[Any, Any, Any], as_json: bool) -> None:
    """Prints one result as a column of named figures, and a list of them as a table."""
    import uvloop

    try:
        result = msgspec.to_builtins(uvloop.run(measurement))
    except (BenchError, KvdError) as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(json.dumps(result, indent=2))
        return
    if "trials" in result:
        _echo_table(result.pop("trials"))
        click.echo()
    _echo_table(result)


def _echo_table(result: Any) -> None:
    rows = [[*result[0]], *(row.values() for row in result)] if isinstance(result, list) else [*result.items()]
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *others in cells:
        click.echo("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]))


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key!r}"[1:-1] + f" {_cell(count)}" for key, count in value.items()) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.{3 if 0 < value < 1 else 2}f}" if isinstance(value, float) else f"{value:,}"
    return "-" if value is None else str(value)
