"""How fast a checkpoint in a folder reaches the device, beside the disk's rate and the link's.

python -m benchmarks.weight_loading [--shape NAME] [--layers N] [--device cuda] [--folder DIR]

It writes a checkpoint of random bytes with a full-size model's tensors, and deletes it afterwards. The ceiling is
the lower of the disk's rate, by direct or by buffered reads, and the link's. A CPU's link is a copy into fresh memory.
"""

import argparse
import json
import math
import mmap
import os
import statistics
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
from inferd.weights.digests import SETTLED_NS
from inferd.weights.dummy import DummyTensors
from inferd.weights.safetensors_file import DTYPES
from inferd.weights.schemes import select_scheme
from inferd.weights.staging import PIECE_BYTES, READ_THREADS
from inferd.weights.tensors import Stored

FILE_BYTES = 1 << 30


class Lister(DummyTensors):
    """Notes the tensors that a model asks for."""

    def __init__(self) -> None:
        super().__init__(torch.device("meta"))
        self.stored: dict[str, Stored] = {}

    def read(self, stored: Stored, out: torch.Tensor | None = None) -> torch.Tensor:
        self.stored |= {stored.name.format(expert): stored for expert in range(stored.experts or 1)}
        return super().read(stored, out)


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


def read_plainly(paths: list[Path], flags: int = 0) -> None:
    """Each thread reads one stretch of each file from end to end, and keeps nothing."""

    def read(share: int) -> None:
        buffer = mmap.mmap(-1, PIECE_BYTES, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)  # A direct read into scattered pages takes more requests.
        for path in paths:
            pieces = range(0, path.stat().st_size, PIECE_BYTES)
            with open(os.open(path, os.O_RDONLY | flags), "rb", buffering=0) as file:
                for offset in pieces[share * len(pieces) // READ_THREADS : (share + 1) * len(pieces) // READ_THREADS]:
                    os.preadv(file.fileno(), [buffer], offset)

    with ThreadPoolExecutor(READ_THREADS) as pool:
        list(pool.map(read, range(READ_THREADS)))


def copy_over_link(size_bytes: int, device: str) -> Callable[[], object]:
    source = torch.ones(64 << 20, dtype=torch.uint8, pin_memory=device == "cuda")
    source.to(device)
    return lambda: [source.to(device, copy=True) for _ in range(0, size_bytes, len(source))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="Qwen3.5-27B")
    parser.add_argument("--layers", type=int, default=4, help="only the model's first layers")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=1, help="of the cold reads, which take turns")
    arguments = parser.parse_args()
    device = arguments.device
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        paths = write_checkpoint(shapes.write(arguments.shape, folder, arguments.layers))
        settled_s = time.monotonic() + SETTLED_NS / 1e9
        size_bytes = sum(path.stat().st_size for path in paths)
        print(f"{size_bytes / 1e9:.1f} GB in {len(paths)} file(s), to the {device}", flush=True)

        def load() -> object:
            return open_model(EngineConfig(model=folder, dtype="bfloat16"), device).load(device, Shard())

        def measure(label: str, work: Callable[[], object], cold: bool = False) -> float:
            if cold:
                drop_from_page_cache(paths)
            start, cpu_start = time.perf_counter(), time.process_time()
            result = work()
            rate, cpu_s = size_bytes / (time.perf_counter() - start), time.process_time() - cpu_start
            print(f"{label:<40}{rate / 1e9:6.2f} GB/s; {cpu_s:.1f} s of CPU", flush=True)
            del result
            torch.cuda.empty_cache()
            return rate

        copy = copy_over_link(size_bytes, device)
        time.sleep(max(0, settled_s - time.monotonic()))
        measure("First start, from the page cache", load)
        shares = []
        for _ in range(arguments.rounds):
            link = measure("The link", copy)
            direct = measure("Direct reads from the disk", lambda: read_plainly(paths, os.O_DIRECT), cold=True)
            restart = measure("Restart from the disk", load, cold=True)
            buffered = measure("Buffered reads from the disk", lambda: read_plainly(paths), cold=True)
            shares.append(restart / min(link, max(direct, buffered)))
        memory = measure("Reads from the page cache", lambda: read_plainly(paths))
        warm = measure("Restart from the page cache", load) / min(link, memory)
        print(f"Of the ceiling: {statistics.median(shares):.0%} from the disk, and {warm:.0%} from the page cache.")


if __name__ == "__main__":
    main()
