"""The matmul and expert kernels beside cuBLAS and the card's bandwidth, in CUDA graphs as a decode step runs them.

python -m benchmarks.kernels.matmul [dense] [packed] [experts]
"""

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F

from inferd_kernels.fused import gated_activation, rms_norm
from inferd_kernels.matmul import Weight, gated_linear, linear
from inferd_kernels.moe import mixture
from tests.support.kernels.packed import KINDS, random_experts, random_weight

Item = TypeVar("Item")
QWEN_27B = {
    "GDN in": (16480, 5120),
    "mixer out": (5120, 6144),
    "attention in": (14336, 5120),
    "gate and up": (34816, 5120),
    "down": (5120, 17408),
    "lm_head": (248320, 5120),
}
# The routed experts' format, the shared one's, the hidden size and an expert's width.
BLOCKS = {
    "35B bf16": ("dense", "dense", 2048, 512),
    "35B FP8": ("fp8", "fp8", 2048, 512),
    "122B GPTQ": ("int4", "dense", 3072, 1024),
    "122B NVFP4": ("nvfp4", "nvfp4", 3072, 1024),
}
EXPERTS, TOP_K = 256, 8
# A graph goes through so many bytes of different weights, so that none come from the L2 cache.
ROTATION_BYTES = 1 << 30
ON_GPU = {"dtype": torch.bfloat16, "device": "cuda"}


def graph_us(run: Callable[[Item], object], items: Sequence[Item]) -> float:
    """The median time for one item, when a graph runs them all."""
    run(items[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for item in items:
            run(item)
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / len(items)


def copies(kind: str, outputs: int, inputs: int) -> list[Weight]:
    first = random_weight(kind, outputs, inputs, **ON_GPU)
    return [first] + [random_weight(kind, outputs, inputs, **ON_GPU) for _ in range(ROTATION_BYTES // first.size_bytes)]


def after_norm_us(product: Callable[[torch.Tensor, Weight], object], weights: list[Weight], rows: int) -> float:
    """In a model a small kernel stands between most matmuls, so its time is included."""
    x = torch.randn(rows, weights[0].inputs, **ON_GPU)
    return graph_us(lambda weight: product(rms_norm(x, None, 1e-6), weight), weights)


def dense() -> None:
    counts = (1, 4, 32, 64)
    print(f"\n{'bf16, TB/s: ours / cuBLAS':26}" + "".join(f"{f'{rows} rows':>14}" for rows in counts))
    for name, shape in QWEN_27B.items():
        products = [linear, lambda x, weight: F.linear(x, weight.values)]
        if name == "gate and up":
            products = [
                lambda x, weight: gated_linear(x, weight, "silu"),
                lambda x, weight: gated_activation(F.linear(x, weight.values), "silu"),
            ]
        weights = copies("dense", *shape)
        rates = [[weights[0].size_bytes / after_norm_us(p, weights, rows) / 1e6 for p in products] for rows in counts]
        print(f"{name:26}" + "".join(f"{ours:7.2f} /{theirs:5.2f}" for ours, theirs in rates), flush=True)


def packed() -> None:
    counts = (1, 4, 32, 256, 4096)
    print(f"\n{'5376 -> 16384, us':26}" + "".join(f"{f'{rows} rows':>14}" for rows in counts))
    for kind in KINDS:
        weights = copies(kind, 16384, 5376)
        times = [after_norm_us(linear, weights if rows < 4096 else weights[:2], rows) for rows in counts]
        print(f"{kind:26}" + "".join(f"{time:14.1f}" for time in times), flush=True)


def experts() -> None:
    counts = (1, 4, 32, 1024, 8192)
    print(f"\n{'MoE block, us (TB/s)':26}" + "".join(f"{f'{tokens} tokens':>14}" for tokens in counts))
    for name, (kind, shared, hidden, width) in BLOCKS.items():
        block = random_experts(kind, EXPERTS, TOP_K, hidden, width, shared, **ON_GPU)
        expert_bytes = (block.routed.gate_up.size_bytes + block.routed.down.size_bytes) / EXPERTS
        line = f"{name:26}"
        for tokens in counts:
            x = torch.randn(tokens, hidden, **ON_GPU)
            routings = [torch.randn(tokens, EXPERTS + 1, **ON_GPU) for _ in range(max(1, 32 // tokens))]
            time_us = graph_us(lambda logits, x=x, block=block: mixture(x, logits, block), routings)
            active = statistics.fmean(len(one[:, :EXPERTS].topk(TOP_K).indices.unique()) for one in routings)
            line += f"{time_us:7.0f} ({active * expert_bytes / time_us / 1e6:4.2f})"
        print(line, flush=True)


def main() -> None:
    tables = {"dense": dense, "packed": packed, "experts": experts}
    if not torch.cuda.is_available() or not set(sys.argv[1:]) <= set(tables):
        raise SystemExit(f"This needs a CUDA GPU.\n{__doc__}")
    source, target = torch.randn(2, ROTATION_BYTES // 4, device="cuda")
    copy_rate = 2 * source.nbytes / graph_us(target.copy_, [source]) / 1e6
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy_rate:.2f} TB/s")
    for name in sys.argv[1:] or tables:
        tables[name]()


if __name__ == "__main__":
    main()
