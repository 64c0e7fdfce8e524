"""The `kvd replay` command."""

import re
from dataclasses import astuple
from pathlib import Path

import click

from kvd.cli.options import json_option, size
from kvd.cli.output import echo_json, table
from kvd.sizes import format_size

# In bf16: the bytes of KV for each token, and those of the state or the window at one position.
_SHAPES = {
    "attention": (64 << 10, 0),
    "Qwen3.5-27B": (64 << 10, 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2)),
    "Qwen3.6-35B": (20 << 10, 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)),
    "Gemma-4-31B": (80 << 10, 800 << 20),
}


def _capacity_bytes(text: str, token_bytes: int) -> int:
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?)([km]?)", text.strip().lower(), re.ASCII):
        return int(float(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]]) * token_bytes
    return size(text)


@click.command()
@click.argument("trace", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--capacity",
    "capacities",
    multiple=True,
    default=["1M,3M,10M"],
    show_default=True,
    help="Tokens (500k, 3M) or sizes (512MiB, 64G, 2T), with commas or repeated.",
)
@click.option(
    "--model",
    type=click.Choice(list(_SHAPES), case_sensitive=False),
    help="Whose shape to take.  [default: the recorded one, or `attention`: 64 KiB a token and no snapshots]",
)
@click.option("--token-size", type=size, metavar="SIZE", help="Another model's KV for one token, in all layers.")
@click.option("--snapshot-size", type=size, metavar="SIZE", help="Its recurrent state, or its whole sliding window.")
@click.option("--block-tokens", type=click.IntRange(1, 1 << 16), help="The trace's.  [default: as recorded, or 512]")
@click.option("--dir", hidden=True, expose_value=False)  # every command takes it, but this one needs no daemon
@json_option
def replay(
    trace: Path,
    capacities: tuple[str, ...],
    model: str | None,
    token_size: int | None,
    snapshot_size: int | None,
    block_tokens: int | None,
    as_json: bool,
) -> None:
    """Show the share of a trace's prompt tokens that a cache of each capacity would hit.

    TRACE comes from `kvd record`, or is in Mooncake's format: a JSON object a line, with input_length and hash_ids.
    """
    from tqdm import tqdm

    from kvd.sizing import replay as replaying
    from kvd.sizing.traces import Shape, read_trace

    if token_size == 0:
        raise click.BadParameter("a token takes at least one byte", param_hint="--token-size")
    prompts, block_tokens, recorded = read_trace(trace, block_tokens)
    token_bytes, snapshot_bytes = astuple(recorded) if recorded and not model else _SHAPES[model or "attention"]
    shape = Shape(token_size or token_bytes, snapshot_bytes if snapshot_size is None else snapshot_size)
    sizes = [_capacity_bytes(text, shape.token_bytes) for option in capacities for text in option.split(",")]
    with tqdm(total=len(sizes) * len(prompts), desc="replaying", unit=" prompts", leave=False, disable=None) as bar:
        outcomes = [replaying.replay(prompts, block_tokens, shape, size_bytes, bar.update) for size_bytes in sizes]
    results = [
        {"capacity_tokens": size_bytes // shape.token_bytes, "capacity_bytes": size_bytes, **outcome._asdict()}
        for size_bytes, outcome in zip(sizes, outcomes, strict=True)
    ]
    if as_json:
        echo_json({"prompts": len(prompts), "shape": shape, "results": results})
        return
    rows = [
        [f"{size_bytes // shape.token_bytes:,}", format_size(size_bytes), *(f"{rate:.1%}" for rate in outcome)]
        for size_bytes, outcome in zip(sizes, outcomes, strict=True)
    ]
    click.echo(table(["TOKENS", "SIZE", "HIT RATE", "WITH LRU"], rows))
