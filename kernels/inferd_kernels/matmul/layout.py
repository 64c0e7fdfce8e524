"""How a weight is described to the Triton kernels, and how a launch is cut into programs."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from inferd_kernels.card import MAX_MULTIPROCESSORS, card_of
from inferd_kernels.matmul.weights import AsymmetricInt4, Dense, FourBit, Fp8, Int4, Int8, Nvfp4, Weight, packing_span

FEW_ROWS = 64
"""Up to here a product is bound by reading the weight."""
NARROW_OUTPUTS = 1024
"""With fewer, as a router has, even a dense product is split over its inputs, or it would leave the card idle."""
SPLIT_ROWS = 256
"""A tile's rows times its splits are at most so many, or its partial sums would outweigh its weights."""
FP8_GROUP = 128
"""FP8 arithmetic needs scales for blocks of a multiple of so many inputs."""


class Layout(NamedTuple):
    """Everything about a weight that a kernel is compiled for."""

    kind: str
    outputs: int
    inputs: int
    words: int
    """Stored elements for each output."""
    block_outputs: int = 1
    block_inputs: int = 1024
    """With `block_outputs`, the block of the matrix that one scale covers."""
    span: int = 0
    """See `packing_span`; 0 where nothing is packed."""


class Tiling(NamedTuple):
    """One program's share of a product."""

    rows: int
    """1 selects the matrix-vector code, which does not use the tensor cores."""
    outputs: int
    words: int
    """Stored elements of each output that one step of the loop takes."""
    warps: int = 4
    stages: int = 1
    prefetch_bytes: int = 0
    """How much of each output's weights is fetched into L2 while the previous kernel still runs."""
    splits: int = 1
    """Programs that share the same outputs, each with a run of the inputs."""
    one_accumulator: bool = False
    """For FP8 arithmetic: half the registers, but the tensor cores' own coarser sums run over the whole row."""
    awaits_products: bool = False
    """See `Card.must_await_products`."""


def partial_sums_bytes(rows: int, outputs: int) -> int:
    """An upper bound on what a split product allocates. One with more tiles than this counts is not split."""
    return 4 * SPLIT_ROWS * 64 * min(-(-rows // FEW_ROWS) * -(-outputs // 64), 4 * MAX_MULTIPROCESSORS)


def describe(weight: Weight) -> tuple[tuple[Tensor, Tensor, Tensor], Layout]:
    """A weight's values, its scales, its output scales or offsets, and its layout. Others stand in for what it lacks.

    E4M3 is passed as bytes, since Triton has no such type before Ada.
    """
    values = weight.values
    sizes = (weight.outputs, weight.inputs, values.shape[-1])
    if isinstance(weight, Dense):
        return (values, values, values), Layout("dense", *sizes)
    if isinstance(weight, Fp8):
        layout = Layout("fp8", *sizes, weight.block_outputs, weight.block_inputs)
        return (values.view(torch.int8), weight.scales, weight.scales), layout
    if isinstance(weight, Int8):
        return (values, weight.scales, weight.scales), Layout("int8", *sizes, 1, weight.group)
    assert isinstance(weight, FourBit)
    blocks = (1, weight.group, packing_span(weight.inputs))
    if isinstance(weight, AsymmetricInt4):
        return (values, weight.scales, weight.offsets), Layout("asymmetric int4", *sizes, *blocks)
    if isinstance(weight, Int4):
        return (values, weight.scales, weight.scales), Layout("int4", *sizes, *blocks)
    assert isinstance(weight, Nvfp4)
    return (values, weight.scales.view(torch.int8), weight.output_scales), Layout("nvfp4", *sizes, *blocks)


def allows_fp8_arithmetic(x: Tensor, layout: Layout) -> bool:
    """Whether this product may round its activations to FP8. Otherwise it runs weight-only."""
    whole_groups = layout.kind == "fp8" and layout.block_inputs % FP8_GROUP == 0 and layout.inputs % FP8_GROUP == 0
    forbidden = os.environ.get("INFERD_FP8_WEIGHT_ONLY", "0") not in ("", "0")
    return whole_groups and x.dtype == torch.bfloat16 and not forbidden and card_of(x.device).native_fp8
