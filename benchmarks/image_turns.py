"""What the HTTP process spends on images: a chat's next turn, and a well-behaved stream beside clients that send many.

python -m benchmarks.image_turns [--seconds 10]

The HTTP process is real, with Qwen's processing. The engine is a stand-in that asks for the pixels of new images.
"""

import argparse
import asyncio
import functools
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.abuse import measure
from tests.support.abuse import clients
from tests.support.abuse.server import PacedServer, PeakMemory
from tests.support.serving.pictures import saved, seeing_tokenizer, showing, token_ids
from tests.support.serving.vocabularies import PLAIN_TEMPLATE, VOCAB_SIZE

STEP_S = 0.01


def write_model(folder: Path) -> Path:
    (tokenizer := seeing_tokenizer("qwen")).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    config = {"model_type": "qwen3_5", "vision_config": {"patch_size": 16}} | token_ids("qwen", tokenizer)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def screenshot() -> bytes:
    """Noise on white, with about as many bytes as a real one."""
    pixels = np.full((1080, 1920, 3), 255, np.uint8)
    pixels[::13] = np.random.default_rng(0).integers(0, 256, pixels[::13].shape)
    return saved(Image.fromarray(pixels))


@functools.cache
def largest() -> bytes:
    return saved(Image.new("RGBA", (8192, 8192), (1, 2, 3, 4)))


def body(*files: bytes) -> bytes:
    return json.dumps(showing(*files, max_tokens=1)).encode()


def new(file: bytes) -> bytes:
    """Bytes after a PNG's end change its digest and not its pixels."""
    return file + os.urandom(8)


@functools.cache
def old_chat(count: int) -> bytes:
    return body(*(new(screenshot()) for _ in range(count)))


async def resending_20_screenshots(url: str) -> object:
    return await clients.visit(url, clients.CHAT, old_chat(20))


async def new_screenshots(url: str) -> object:
    return await clients.visit(url, clients.CHAT, body(new(screenshot())))


async def largest_images(url: str) -> object:
    return await clients.visit(url, clients.CHAT, body(new(largest())))


def turn(server: PacedServer, data: bytes) -> tuple[float, float]:
    """The server's CPU time and the client's wait, in ms."""
    time.sleep(1)  # The lane of large bodies rests after each.
    process, began_s = psutil.Process(server.process.pid), time.perf_counter()
    cpu_s = sum(process.cpu_times()[:2])
    assert asyncio.run(clients.visit(server.url, clients.CHAT, data)) == (200, None)
    return 1e3 * (sum(process.cpu_times()[:2]) - cpu_s), 1e3 * (time.perf_counter() - began_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    with (
        tempfile.TemporaryDirectory() as folder,
        PacedServer(write_model(Path(folder)), vocab_size=VOCAB_SIZE, step_s=STEP_S) as server,
    ):
        print(f"{'1920 x 1080 PNGs':18}{'body MiB':>10}{'new: CPU':>10}{'wait':>8}{'again: CPU':>12}{'wait':>8}  (ms)")
        for count in (1, 20, 60):
            first = turn(server, data := old_chat(count))
            again = np.median([turn(server, data) for _ in range(5)], axis=0)
            print(f"{count:<18}{len(data) / 2**20:10.1f}{first[0]:10.0f}{first[1]:8.0f}{again[0]:12.0f}{again[1]:8.0f}")
        largest()
        print(
            f"\n{'Inter-token time in ms':26}{'mean':>8}{'median':>8}{'p99':>8}{'most':>8}{'peak MiB':>10}  8 clients"
        )
        for kind in (None, resending_20_screenshots, new_screenshots, largest_images):
            memory = PeakMemory(server.process.pid)
            figures, outcomes = measure(server, kind and functools.partial(kind, server.url), 8, seconds)
            cells = "".join(f"{figure:8.1f}" for figure in figures)
            print(
                f"{kind.__name__ if kind else 'alone':26}{cells}{memory.peak_mib:10.0f}  {outcomes or ''}", flush=True
            )


if __name__ == "__main__":
    main()
