"""The `kvd bench` command."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kvd.cli.options import json_option
from kvd.cli.output import echo_json, share
from kvd.sizes import format_size

if TYPE_CHECKING:
    from kvd.bench.copies import CopyResult

MODELS = ("Qwen3.5-27B", "Qwen3.6-35B", "Gemma-4-31B")


def _describe(copy: "CopyResult", ceiling: str) -> str:
    lines = [f"{copy.model}, {format_size(copy.size_bytes)}"]
    for way, rate, most, hold_up_s in (
        ("store", copy.store_rate, copy.store_ceiling, copy.store_hold_up_s),
        ("load ", copy.load_rate, copy.load_ceiling, copy.load_hold_up_s),
    ):
        lines.append(f"  {way} {rate / 1e9:5.1f} GB/s, {share(rate, most)} of {ceiling} ({most / 1e9:.1f} GB/s)")
        if hold_up_s is not None:
            lines[-1] += f"; other copies waited at most {hold_up_s * 1e3:.1f} ms"
    return "\n".join(lines)


@click.command()
@click.option("--device", "choice", type=click.Choice(["auto", "cpu", "gpu"]), default="auto", show_default=True)
@click.option(
    "--model",
    "models",
    type=click.Choice(MODELS, case_sensitive=False),
    multiple=True,
    help="Whose cache to copy; may be repeated.  [default: all on a GPU, else the first]",
)
@click.option("--tokens", type=click.IntRange(64, 1 << 20), help="To copy.  [default: 32768 on a GPU, else 4096]")
@click.option("--rounds", type=click.IntRange(1, 1000), default=7, show_default=True, help="Timed copies each way.")
@click.option(
    "--objects",
    type=click.IntRange(1, 10**8),
    default=1_000_000,
    show_default=True,
    help="In the index during lookups. Each takes 4 KiB of shared memory.",
)
@json_option
def bench(choice: str, models: tuple[str, ...], tokens: int | None, rounds: int, objects: int, as_json: bool) -> None:
    """Measure a private daemon beside this machine's limits, with validation on.

    With several models, the JSON's ratios are those of the slowest.
    """
    from tqdm import tqdm

    from kvd.bench.copies import measure_copies
    from kvd.bench.devices import Cpu, open_device
    from kvd.bench.lookups import measure_lookups

    device = open_device(choice)
    models = models or (MODELS[:1] if isinstance(device, Cpu) else MODELS)
    tokens = tokens or device.default_tokens
    if not as_json:
        click.echo(f"{device.name}, {tokens} tokens in scattered pages")
    with tqdm(total=len(models) + 1, desc="measuring", leave=False, disable=None) as progress:
        copies = []
        for model in models:
            copies.append(measure_copies(device, model, tokens, rounds))
            progress.update()
            if not as_json:
                progress.write(_describe(copies[-1], device.ceiling))
        lookups = measure_lookups(objects)
    if as_json:
        echo_json(
            {
                "device": device.name,
                "ceiling": device.ceiling,
                "tokens": tokens,
                "store_vs_ceiling": min(copy.store_rate / copy.store_ceiling for copy in copies),
                "load_vs_ceiling": min(copy.load_rate / copy.load_ceiling for copy in copies),
                "lookup_128k_vs_echo": lookups.lookup_s / lookups.echo_s,
                "copies": [asdict(copy) for copy in copies],
                "lookups": asdict(lookups),
            }
        )
        return
    click.echo(
        f"Lookup and lease of 131072 tokens among {lookups.objects} objects\n  {lookups.lookup_s * 1e6:.0f} us, "
        f"or {lookups.lookup_s / lookups.echo_s:.1f} bare ZeroMQ round trips ({lookups.echo_s * 1e6:.0f} us)"
    )
