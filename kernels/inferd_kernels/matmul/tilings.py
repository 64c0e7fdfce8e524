"""The tile sizes for each product, from measurements on an H100 (benchmarks/kernels/matmul.py)."""

import torch
from triton import next_power_of_2

from inferd_kernels.card import card_of
from inferd_kernels.matmul.layout import FP8_GROUP, Layout, Tiling

FEW_ROWS = 64
"""Up to here a product is bound by reading the weight."""


def vector_words(layout: Layout, most: int) -> int:
    """The step of a matrix-vector loop: a power of two that divides the row if a large one does."""
    words = min(most, max(16, next_power_of_2(layout.words)))
    return next((step for step in (words, words // 2, words // 4) if step >= 128 and layout.words % step == 0), words)


def tile_words(layout: Layout, dense_words: int) -> int:
    """The step of a tensor-core loop. A packed weight's follows from its layout."""
    if layout.span:
        return layout.span // 4
    if layout.kind == "fp8":
        return FP8_GROUP if layout.block_inputs % FP8_GROUP == 0 else 64
    return min(dense_words, 128) if layout.kind == "int8" else dense_words


def fitted(tiling: Tiling, layout: Layout, dtype: torch.dtype, device: torch.device, fp8: bool) -> Tiling:
    """Shrinks a tensor-core tiling to the device's shared memory, of which an RTX 3090 has under half an H100's."""
    if dtype == torch.float32:
        # Full precision runs on the ordinary units, with both operands in registers.
        return Tiling(min(tiling.rows, 16), 32, min(tiling.words, 64))
    weight_bytes = tiling.outputs * tiling.words * (1 if layout.kind == "fp8" else 2)
    row_bytes = (layout.span or tiling.words) * (1 if fp8 else 2)
    card = card_of(device)
    room = card.shared_bytes - 2048
    if layout.span:
        tiling = tiling._replace(rows=min(tiling.rows, card.most_four_bit_rows))
    if 2 * (weight_bytes + tiling.rows * row_bytes) > room:
        tiling = tiling._replace(rows=tiling.rows // 2)
    return tiling._replace(stages=min(tiling.stages, room // (weight_bytes + tiling.rows * row_bytes)))


def linear_tiling(
    layout: Layout, rows: int, dtype: torch.dtype, device: torch.device, fp8: bool, gated: bool = False
) -> Tiling:
    """With `gated`, a program needs a gate's output and its up output."""
    if rows == 1:
        if layout.outputs < 1024:
            return Tiling(1, 2 if gated else 1, vector_words(layout, 2048), 4, 1, 4096)
        if layout.kind == "fp8" and layout.outputs < 4096:
            return Tiling(1, 4, vector_words(layout, 4096), 8, 1, 4096)
        if layout.kind == "dense":
            return Tiling(1, 8, vector_words(layout, 1024), 8, 1, 2048)
        return Tiling(1, 8 if layout.outputs >= 8192 else 4, vector_words(layout, 512 if layout.span else 1024))
    if rows <= FEW_ROWS:
        tile_rows = max(8, next_power_of_2(rows))
        words, stages = (256, 4) if tile_rows <= 16 else (128, 5)
        outputs = 64 if layout.outputs >= 4096 or tile_rows > 16 else 32
        tiling = Tiling(tile_rows, outputs, tile_words(layout, words), outputs // 16, stages, 1024)
    else:
        tiling = Tiling(128, 128, tile_words(layout, 64), 8, 3)
    return fitted(tiling, layout, dtype, device, fp8)
