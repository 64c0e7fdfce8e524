"""Gated DeltaNet at Qwen3.5-27B's shape: prefill beside FLA, if installed, and decode beside a copy of its bytes.

python benchmarks/kernels/gdn.py [--autotune]

FLA tunes itself for minutes, so without --autotune it chooses only among its settings with 4 warps and 3 stages.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench, do_bench_cudagraph

from inferd_kernels.gdn import GatedDeltaNet, GdnSequence, GdnShape, GdnWeights

SHAPE = GdnShape(key_heads=16, value_heads=48, key_dim=128, value_dim=128, conv_width=4)
STATE = (SHAPE.value_heads, SHAPE.key_dim, SHAPE.value_dim)
STATE_BYTES = 4 * SHAPE.value_channels * SHAPE.key_dim


def random(*size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(size, dtype=dtype, device="cuda")


def graph_us(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()  # the work runs on another stream
    return 1000 * do_bench_cudagraph(work, rep=10, return_mode="median")


def eager_us(work: Callable[[], object]) -> float:
    return 1000 * do_bench(work, warmup=2, rep=20, return_mode="median")


class Layers:
    """Enough layers and sequences that no state stays in L2 from one use to the next."""

    def __init__(self, layers: int, sequences: int) -> None:
        conv = random(layers, sequences + 1, SHAPE.conv_width - 1, SHAPE.channels)
        self.gdn = GatedDeltaNet(SHAPE, conv, random(layers, sequences + 1, *STATE, dtype=torch.float32), sequences, 4)
        gates = random(layers, 2, SHAPE.value_heads, dtype=torch.float32)
        self.weights = [
            GdnWeights(random(SHAPE.channels, SHAPE.conv_width), a_log - 3, dt_bias, random(SHAPE.value_dim), 1e-6)
            for a_log, dt_bias in gates
        ]
        self.slots = torch.arange(1, sequences + 1, dtype=torch.int32, device="cuda")

    @staticmethod
    def projections(tokens: int) -> tuple[Tensor, ...]:
        widths = [SHAPE.channels, SHAPE.value_channels, SHAPE.value_heads, SHAPE.value_heads]
        return random(tokens, sum(widths)).split(widths, 1)

    def decode_us(self, query_len: int) -> float:
        """For one layer, with its share of the commit."""
        step = self.gdn.decode(self.slots, self.slots, query_len, torch.zeros_like(self.slots))
        inputs, accepted = self.projections(len(self.slots) * query_len), torch.full_like(self.slots, query_len)
        out = inputs[1].clone(memory_format=torch.contiguous_format)

        def run() -> None:
            for layer, weights in enumerate(self.weights):
                step.forward(layer, *inputs, weights, out)
            step.commit(accepted)

        return graph_us(run) / len(self.weights)

    def prefill_us(self, tokens: int) -> list[float]:
        """The convolution with its L2 norms, the delta rule, and the whole layer."""
        step, weights = self.gdn.prefill([GdnSequence(64, tokens, 1, 1)]), self.weights[0]
        qkv, z, b, a = self.projections(tokens)
        convolve = partial(step.convolve, 0, qkv, weights)
        rule = partial(step.delta_rule, 0, convolve(), b, a, weights)
        whole = partial(step.forward, 0, qkv, z, b, a, weights, z.new_empty(z.shape))
        return [graph_us(work) for work in (convolve, rule, whole)]


def narrow_autotuning() -> None:
    prune = Autotuner.prune_configs

    def narrowed(tuner: Any, arguments: dict[str, Any]) -> list[Any]:
        configs = prune(tuner, arguments)
        return [c for c in configs if (c.num_warps, c.num_stages) == (4, 3)] or configs[-1:]

    Autotuner.prune_configs = narrowed


def fla_us(tokens: int) -> float:
    """FLA's delta rule alone, given unit keys and finished gates."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k = torch.nn.functional.normalize(random(2, 1, tokens, SHAPE.key_heads, SHAPE.key_dim), dim=-1)
    v, beta = random(1, tokens, SHAPE.value_heads, SHAPE.value_dim), random(1, tokens, SHAPE.value_heads).sigmoid()
    state = random(1, *STATE, dtype=torch.float32)
    log_decay = -0.1 * beta.float()
    return graph_us(
        partial(chunk_gated_delta_rule, q, k, v, g=log_decay, beta=beta, initial_state=state, output_final_state=True)
    )


def copy_us_per_state() -> float:
    source = random(256, *STATE, dtype=torch.float32)
    return eager_us(partial(torch.empty_like(source).copy_, source)) / len(source)


def main() -> None:
    floor_us = copy_us_per_state()
    print(f"{torch.cuda.get_device_name()}; a copy moves {2 * STATE_BYTES / floor_us / 1e6:.2f} TB/s; us for one layer")
    print("sequences     copy   decode  of floor  verify 4 + commit")
    for layers, sequences in ((48, 1), (12, 8), (4, 32), (4, 64)):
        model, floor = Layers(layers, sequences), floor_us * sequences
        plain, drafted = model.decode_us(1), model.decode_us(4)
        print(f"{sequences:9} {floor:8.1f} {plain:8.1f} {floor / plain:9.0%} {drafted:18.1f}", flush=True)
    print("   tokens     conv     rule    layer")
    for tokens in (64, 1024, 8192):
        conv, rule, layer = Layers(1, 1).prefill_us(tokens)
        print(f"{tokens:9} {conv:8.1f} {rule:8.1f} {layer:8.1f}", flush=True)
    if find_spec("fla") is None:
        print("pip install fla-core to compare with FLA")
        return
    if "--autotune" not in sys.argv:
        narrow_autotuning()
    peer = fla_us(tokens)
    print(f"FLA's rule takes {peer:.1f} for {tokens} tokens: {peer / rule:.2f} times as long")


if __name__ == "__main__":
    main()
