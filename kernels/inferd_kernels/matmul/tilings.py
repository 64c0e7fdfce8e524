"""The tile sizes for each product, from measurements on an H100 and an H200 (benchmarks/kernels/matmul.py)."""

import torch
from triton import cdiv, next_power_of_2

from inferd_kernels.card import card_of
from inferd_kernels.matmul.layout import FEW_ROWS, FP8_GROUP, NARROW_OUTPUTS, SPLIT_ROWS, Layout, Tiling

_PROGRAMS_PER_MULTIPROCESSOR = 5
"""Decoding packed weights takes long chains of instructions, whose waits only so many programs hide."""
_LEAST_SPLIT_STEPS = 3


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
    tiling = tiling._replace(awaits_products=card.must_await_products)
    if layout.span:
        tiling = tiling._replace(rows=min(tiling.rows, card.most_four_bit_rows))
    if 2 * (weight_bytes + tiling.rows * row_bytes) > room:
        tiling = tiling._replace(rows=tiling.rows // 2)
    return tiling._replace(stages=min(tiling.stages, room // (weight_bytes + tiling.rows * row_bytes)))


def leaves_the_card_idle(layout: Layout, rows: int, device: torch.device) -> bool:
    """Whether tiles of 128 by 128 would occupy less than half of it."""
    return 2 * cdiv(rows, 128) * cdiv(layout.outputs, 128) < card_of(device).multiprocessors


def _tile_rows(rows: int) -> int:
    return min(FEW_ROWS, max(8, next_power_of_2(rows)))


def _splits(wanted: int, tile_rows: int) -> int:
    return max(1, min(wanted, SPLIT_ROWS // max(32, tile_rows)))


def _split_tiling(layout: Layout, rows: int, device: torch.device) -> Tiling:
    """For few rows of a packed weight."""
    tile_rows, words = _tile_rows(rows), tile_words(layout, 128)
    wanted = round(_PROGRAMS_PER_MULTIPROCESSOR * card_of(device).multiprocessors / cdiv(layout.outputs, 64))
    splits = _splits(min(wanted, cdiv(layout.words, words) // _LEAST_SPLIT_STEPS), tile_rows)
    return Tiling(tile_rows, 64, words, 4, 2 if layout.span and tile_rows == 8 and splits > 1 else 3, 256, splits)


def linear_tiling(
    layout: Layout, rows: int, dtype: torch.dtype, device: torch.device, fp8: bool, gated: bool = False
) -> Tiling:
    """With `gated`, a program needs a gate's output and its up output."""
    # The tensor cores take over so much of the arithmetic on large 4-bit matrices that they win with one row too.
    if rows == 1 and not (layout.span and layout.block_inputs >= 64 and layout.outputs >= 4096):
        if layout.outputs < NARROW_OUTPUTS:
            # Such a product's time is that of its loads in a row, so a dense one takes a single step.
            words = min(8192, next_power_of_2(layout.words)) if layout.kind == "dense" else vector_words(layout, 2048)
            return Tiling(1, 2 if gated else 1, max(16, words), max(4, words // 512), 1, max(4096, 2 * words))
        if layout.kind == "fp8" and layout.outputs < 4096:
            return Tiling(1, 4, vector_words(layout, 4096), 8, 1, 4096)
        if layout.kind == "dense":
            return Tiling(1, 8, vector_words(layout, 1024), 8, 1, 2048)
        return Tiling(1, 8 if layout.outputs >= 8192 else 4, vector_words(layout, 512 if layout.span else 1024))
    if rows > FEW_ROWS and (layout.kind == "dense" or not leaves_the_card_idle(layout, rows, device)):
        tiling = Tiling(128, 128, tile_words(layout, 64), 8, 3)
    elif fp8:
        tiling = Tiling(64, 64, FP8_GROUP, 4, 4, 1024)
    elif layout.kind != "dense":
        tiling = _split_tiling(layout, rows, device)
    elif layout.outputs < NARROW_OUTPUTS:
        tile_rows = _tile_rows(rows)
        tiling = Tiling(tile_rows, 32, 256, 2, 3, 1024, _splits(cdiv(layout.words, 256) // 2, tile_rows))
    else:
        tile_rows = _tile_rows(rows)
        words, stages = (256, 4) if tile_rows <= 16 else (128, 5)
        outputs = 64 if layout.outputs >= 4096 or tile_rows > 16 else 32
        tiling = Tiling(tile_rows, outputs, words, outputs // 16, stages, 1024)
    return fitted(tiling, layout, dtype, device, fp8)
