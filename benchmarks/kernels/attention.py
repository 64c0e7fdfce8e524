"""Paged attention beside FlashInfer and cuDNN, in bf16 on scattered pages.

python benchmarks/kernels/attention.py [decode] [prefill]
"""

import contextlib
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flashinfer
import torch
from flashinfer.jit.core import MissingJITCacheError
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from inferd_kernels.attention import PAGE_TOKENS, AttentionLimits, AttentionShape, PagedAttention

SHAPES = {
    "Qwen3.5-27B": AttentionShape(24, 4, 256, 1 / 16),
    "Qwen3-32B": AttentionShape(64, 8, 128, 128**-0.5),
    "Gemma sliding": AttentionShape(32, 16, 256, 1.0, window=1024),
    "Gemma global": AttentionShape(32, 4, 512, 1.0),
}
DECODE_STEPS = ((1, 128), (1, 8192), (1, 65536), (32, 8192))
PREFILL_STEPS = ((32704, 64), (32384, 384), (8192, 512), (0, 2048), (16384, 2048), (24576, 8192))
CHUNK_TOKENS, PROMPT_TOKENS = 8192, 32768
# Successive launches take different layers, so that small contexts do not come from the L2 cache.
LAYERS = 4

Launch = Callable[[int], object]
Timer = Callable[[], float]


def median_us(run: Callable[[], object], repeats: int) -> float:
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(repeats)) * 1000


def graphed(launch: Launch) -> Timer:
    """Times one layer's launches inside a CUDA graph."""
    launch(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for layer in range(2 * LAYERS):
            launch(layer % LAYERS)
        graph.capture_end()
    # The graph uses the memory that `launch` owns.
    return lambda _owner=launch: median_us(graph.replay, 5) / (2 * LAYERS)


def direct(launch: Launch) -> Timer:
    return lambda: median_us(lambda: launch(0), 3)


def in_turns(*timers: Timer) -> list[float]:
    """The median of each. They take turns, since the clock falls as the card reaches its power limit."""
    turns = [[timer() for timer in timers] for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def integers(values: list) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


@dataclass
class Case:
    """`sequences` equal sequences of `tokens` tokens each."""

    shape: AttentionShape
    sequences: int
    tokens: int

    def __post_init__(self) -> None:
        shape, blocks = self.shape, self.tokens // PAGE_TOKENS
        size = (LAYERS, self.sequences * blocks + 1, 2, shape.kv_heads, PAGE_TOKENS, shape.head_dim)
        self.cache = torch.randn(size, dtype=torch.bfloat16, device="cuda")
        self.pages = torch.randperm(self.sequences * blocks, dtype=torch.int32).view(self.sequences, blocks) + 1
        self.table = torch.cat((torch.zeros_like(self.pages[:1]), self.pages)).cuda()
        self.workspace = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")

    def attention(self, backend: str = "auto") -> PagedAttention:
        limits = AttentionLimits(64, CHUNK_TOKENS, self.tokens, 4)
        return PagedAttention(self.shape, limits, self.cache, self.table, torch.bfloat16, backend)

    def q(self, tokens: int) -> torch.Tensor:
        size = (tokens, self.shape.query_heads, self.shape.head_dim)
        return torch.randn(size, dtype=torch.bfloat16, device="cuda") / (self.shape.scale * size[2] ** 0.5)

    def our_decode(self, query_len: int = 1) -> Launch:
        rows = torch.arange(1, self.sequences + 1, dtype=torch.int32, device="cuda")
        step = self.attention("triton").decode(rows, torch.full_like(rows, self.tokens - query_len), query_len)
        q = self.q(self.sequences * query_len)
        return partial(step.attend, q=q, gate=None, out=torch.empty_like(q))

    def our_prefill(self, attention: PagedAttention, start: int, length: int) -> Launch:
        step, q = attention.prefill([1], [start], [length], self.pages.tolist()), self.q(length)
        return partial(step.attend, q=q, gate=None, out=torch.empty_like(q))

    def our_padded_prefill(self, start: int, length: int) -> Launch:
        """As the engine's graphs run a lone short chunk."""
        step = self.attention("triton").padded_prefill(*integers([[1], [start], [length - 1]]).cuda(), length)
        q = self.q(length)
        return partial(step.attend, q=q, gate=None, out=torch.empty_like(q))

    def flashinfer(self, variant: str, start: int, length: int) -> Launch:
        """With one query, fa2 is the kernel behind FlashInfer's tensor-core decode."""
        shape, count = self.shape, self.sequences
        pages = self.pages[:, shape.first_visible(start) // PAGE_TOKENS : (start + length) // PAGE_TOKENS]
        steps = torch.arange(count + 1, dtype=torch.int32)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self.workspace, "HND", backend=variant)
        wrapper.plan(
            steps * length, steps * pages.shape[1], pages.flatten(), integers([PAGE_TOKENS] * count),
            shape.query_heads, shape.kv_heads, shape.head_dim, PAGE_TOKENS,
            causal=length > 1, sm_scale=shape.scale, window_left=shape.window - 1, q_data_type=torch.bfloat16,
        )  # fmt: skip
        q = self.q(count * length)
        out = torch.empty_like(q)
        return lambda layer: wrapper.run(q, self.cache[layer], out=out)

    def flashinfer_variants(self, start: int, length: int) -> list[Launch]:
        launches = []
        for variant in ("fa2", "fa3") if self.shape.head_dim <= 256 else ("fa2",):
            with contextlib.suppress(MissingJITCacheError):
                launches.append(self.flashinfer(variant, start, length))
        return launches

    def cudnn(self, tokens: int) -> Launch:
        """A whole prompt in one call on contiguous keys, which is the only causal form that SDPA gives cuDNN."""
        q = self.q(tokens)[None].transpose(1, 2)
        k, v = torch.randn((2, 1, self.shape.kv_heads, tokens, self.shape.head_dim), dtype=q.dtype, device="cuda")

        def run(_layer: int) -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.shape.scale, enable_gqa=True)

        return run


def report(name: str, step: str, ours_us: float, peer: str, peer_us: float) -> None:
    print(f"{name:14} {step:26} {ours_us:9.1f} us   {peer:10} {peer_us:9.1f} us   {peer_us / ours_us:5.0%}", flush=True)


def decode() -> None:
    for name, shape in SHAPES.items():
        for sequences, tokens in DECODE_STEPS:
            case = Case(shape, sequences, tokens)
            ours_us, peer_us = in_turns(graphed(case.our_decode()), graphed(case.flashinfer("fa2", tokens - 1, 1)))
            report(name, f"decode {sequences} x {tokens}", ours_us, "FlashInfer", peer_us)


def prefill() -> None:
    for name, shape in SHAPES.items():
        case = Case(shape, 1, PROMPT_TOKENS)
        attention = case.attention()
        for start, length in PREFILL_STEPS:
            ours = {f"prefill {length} after {start}": case.our_prefill(attention, start, length)}
            if length <= 384:
                ours["  the same, padded"] = case.our_padded_prefill(start, length)
            launches = [*ours.values(), *case.flashinfer_variants(start, length)]
            times_us = in_turns(*map(graphed if length <= 512 else direct, launches))
            for step, ours_us in zip(ours, times_us, strict=False):
                report(name, step, ours_us, "FlashInfer", min(times_us[len(ours) :]))
        if "cuDNN" in attention.description:
            chunks = [case.our_prefill(attention, at, CHUNK_TOKENS) for at in range(0, PROMPT_TOKENS, CHUNK_TOKENS)]
            rivals = (lambda layer, runs=chunks: [run(layer) for run in runs], case.cudnn(PROMPT_TOKENS))
            ours_us, peer_us = in_turns(*map(direct, rivals))
            report(name, f"prefill {PROMPT_TOKENS} in chunks", ours_us, "cuDNN", peer_us)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}: ours, the peer, and our speed as a share of the peer's")
    for part in sys.argv[1:] or ["decode", "prefill"]:
        {"decode": decode, "prefill": prefill}[part]()
