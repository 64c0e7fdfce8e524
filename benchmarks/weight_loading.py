"""How fast a checkpoint in a folder reaches the device, beside the disk's rate and the link's.

python -m benchmarks.weight_loading [--shape NAME] [--layers N] [--device cuda] [--folder DIR]

It writes a checkpoint of random bytes with a full-size model's tensors, and deletes it afterwards.
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import shapes
from inferd.config import EngineConfig
from inferd.models.builder import Builder
from inferd.models.config_file import read_config
from inferd.models.loading import open_model
from inferd.models.shard import Shard
from inferd.weights.checkpoint import PIECE_BYTES, READ_THREADS
from inferd.weights.digests import SETTLED_NS
from inferd.weights.dummy import DummyTensors
from inferd.weights.safetensors_file import DTYPES
from inferd.weights.schemes import select_scheme
from inferd.weights.tensors import Stored

FILE_BYTES = 4 << 30


class Lister(DummyTensors):
    """Notes the tensors that a model asks for."""

    def __init__(self) -> None:
        super().__init__(torch.device("meta"))
        self.stored: dict[str, Stored] = {}

    def read(self, stored: Stored) -> torch.Tensor:
        self.stored |= {stored.name.format(expert): stored for expert in range(stored.experts or 1)}
        return super().read(stored)


def write_checkpoint(folder: Path) -> list[Path]:
    config, lister = read_config(folder, {}), Lister()
    builder = Builder(select_scheme(config.quantization_config, None), Shard(), torch.bfloat16, lister)
    config.text.build(builder, config.prefix, drafts=False)
    type_names, headers, ends = {dtype: name for name, dtype in DTYPES.items()}, [{}], [0]
    for name, stored in sorted(lister.stored.items()):
        if ends[-1] >= FILE_BYTES:
            headers, ends = [*headers, {}], [*ends, 0]
        start, ends[-1] = ends[-1], ends[-1] + math.prod(stored.shape) * stored.dtype.itemsize
        headers[-1][name] = {
            "dtype": type_names[stored.dtype],
            "shape": stored.shape,
            "data_offsets": [start, ends[-1]],
        }
    noise, paths = memoryview(os.urandom(64 << 20)), [folder / f"{n}.safetensors" for n in range(len(headers))]
    for path, header, end in zip(paths, headers, ends, strict=True):
        with path.open("wb") as file:
            text = json.dumps(header).encode()
            file.write(len(text).to_bytes(8, "little") + text)
            for start in range(0, end, len(noise)):
                file.write(noise[: end - start])
            file.flush()
            os.fsync(file.fileno())
    file_of = {name: path.name for path, header in zip(paths, headers, strict=True) for name in header}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    return paths


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_plainly(paths: list[Path]) -> None:
    """Each thread reads one stretch of each file from end to end, and keeps nothing."""

    def read(share: int) -> None:
        buffer = bytearray(PIECE_BYTES)
        for path in paths:
            pieces = range(0, path.stat().st_size, PIECE_BYTES)
            with path.open("rb", buffering=0) as file:
                for offset in pieces[share * len(pieces) // READ_THREADS : (share + 1) * len(pieces) // READ_THREADS]:
                    os.preadv(file.fileno(), [buffer], offset)

    with ThreadPoolExecutor(READ_THREADS) as pool:
        list(pool.map(read, range(READ_THREADS)))


def link_bytes_per_s() -> float:
    host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    start = time.perf_counter()
    device.copy_(host)
    torch.cuda.synchronize()
    return len(host) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="Qwen3.5-27B")
    parser.add_argument("--layers", type=int, default=16, help="only the model's first layers")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", help="on the disk to measure; the temporary folder by default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        paths = write_checkpoint(shapes.write(arguments.shape, folder, arguments.layers))
        size_bytes = sum(path.stat().st_size for path in paths)
        print(f"{size_bytes / 1e9:.1f} GB in {len(paths)} file(s), to the {arguments.device}")
        link = link_bytes_per_s() if arguments.device == "cuda" else math.inf
        time.sleep(SETTLED_NS / 1e9)

        def load() -> None:
            open_model(EngineConfig(model=folder, dtype="bfloat16"), arguments.device).load(arguments.device, Shard())

        def measure(label: str, work: Callable[[], None], cold: bool, ceiling: float | None = None) -> float:
            if cold:
                drop_from_page_cache(paths)
            start, cpu_start = time.perf_counter(), time.process_time()
            work()
            rate, cpu_s = size_bytes / (time.perf_counter() - start), time.process_time() - cpu_start
            share = f", {rate / ceiling:.0%} of the ceiling" if ceiling else ""
            print(f"{label:<40}{rate / 1e9:6.2f} GB/s{share}; {cpu_s:.1f} s of CPU", flush=True)
            return rate

        if link < math.inf:
            print(f"{'The link':<40}{link / 1e9:6.2f} GB/s")
        disk = min(link, measure("Plain reads from the disk", lambda: read_plainly(paths), cold=True))
        measure("First start, which hashes", load, cold=True, ceiling=disk)
        measure("Restart from the disk", load, cold=True, ceiling=disk)
        memory = min(link, measure("Plain reads from the page cache", lambda: read_plainly(paths), cold=False))
        measure("Restart from the page cache", load, cold=False, ceiling=memory)


if __name__ == "__main__":
    main()
