"""The plain attention, and the Triton kernels in the interpreter, against float64."""

import os

import pytest
import torch

from inferd_kernels.attention import AttentionLimits, AttentionShape, PagedAttention
from inferd_kernels.attention.gpu import blocks, tiling
from inferd_kernels.card import Card
from tests.support.kernels.attention import FP8, Sequences

interpreted = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="the GPU tests run these kernels")
both = pytest.mark.parametrize("backend", ["plain", pytest.param("triton", marks=interpreted)])


@both
@pytest.mark.parametrize(
    ("shape", "dtype", "page_dtype"),
    [
        (AttentionShape(6, 2, 24, 0.3), torch.float16, None),
        (AttentionShape(2, 1, 16, 1.0, window=100), torch.float32, None),
        (AttentionShape(3, 1, 32, 0.2, window=150), torch.float16, FP8),
    ],
)
def test_prefill_of_new_and_continued_sequences(backend, shape, dtype, page_dtype):
    sequences = Sequences(shape, [70, 230, 65], dtype, page_dtype=page_dtype)
    sequences.check_prefill(sequences.attention(backend), [0, 200, 64], [70, 30, 1], gated=not shape.window)


@both
@pytest.mark.parametrize(("window", "start"), [(100, 70), (0, 900)])
def test_runs_of_tokens_see_each_other(backend, window, start):
    """One run is longer than the window and than a piece, one ends its chunk, and without a window keys are split."""
    length = 290 if window else 12
    sequences = Sequences(AttentionShape(2, 1, 16, 0.25, window), [start + length, 9, 20], torch.float16)
    mutual = [[range(start, start + length - 4), range(start + length - 3, start + length - 2)], [], [range(5, 20)]]
    sequences.check_prefill(sequences.attention(backend), [start, 0, 0], [length, 9, 20], mutual=mutual)


def test_plain_prefill_of_a_chunk_longer_than_a_piece():
    sequences = Sequences(AttentionShape(4, 2, 16, 0.25, window=300), [900])
    sequences.check_prefill(sequences.attention("plain"), [130], [770])


@interpreted
def test_few_queries_after_a_long_hit_split_their_keys():
    sequences = Sequences(AttentionShape(3, 1, 16, 0.25), [1600, 10], torch.float16)
    attention = sequences.attention("triton")
    attention.warm_up()
    sequences.check_prefill(attention, [1590, 0], [10, 10])


@both
@pytest.mark.parametrize(
    ("shape", "dtype", "query_len"),
    [
        (AttentionShape(6, 2, 16, 0.25), torch.float16, 1),
        (AttentionShape(5, 1, 16, 0.25, window=100), torch.float32, 4),
        (AttentionShape(1, 1, 160, 0.1), torch.float32, 2),
        (AttentionShape(3, 1, 16, 0.25, window=70), torch.float16, 64),
    ],
)
def test_decode_across_page_edges(backend, shape, dtype, query_len):
    starts = [0, 63, 190]
    sequences = Sequences(shape, [start + query_len for start in starts], dtype)
    sequences.check_decode(sequences.attention(backend), starts, query_len)


@interpreted
@pytest.mark.parametrize(
    ("window", "start", "length", "tokens"), [(0, 0, 1, 64), (0, 512, 70, 128), (70, 192, 64, 64), (70, 128, 5, 192)]
)
def test_a_padded_chunk_reads_nothing_past_its_end(window, start, length, tokens):
    sequences = Sequences(
        AttentionShape(3, 1, 16, 0.25, window=window), [start + length, start + tokens], torch.float16
    )
    sequences.check_padded_prefill(sequences.attention("triton"), start, length, tokens)


@both
def test_decode_masks_gaps_and_the_first_key(backend):
    starts = [400, 0, 128]
    sequences = Sequences(AttentionShape(2, 1, 16, 0.25), [start + 2 for start in starts], torch.float16)
    for sequence in range(3):
        sequences.poison(sequence, 0, 1)
    sequences.drop_blocks(0, 1, 5)
    sequences.drop_blocks(2, 0, 2)
    sequences.check_decode(sequences.attention(backend), starts, 2, first_key=1, gated=False)


@interpreted
def test_long_chunks_are_merged_from_blocks_and_segments(monkeypatch):
    from inferd_kernels.attention.gpu import segmented

    shapes = []

    def on_the_cpu(q, k, v, causal, scale):
        shapes.append((q.shape[2], k.shape[2], causal))
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)

    monkeypatch.setattr(segmented, "_fused_attention", on_the_cpu)
    monkeypatch.setattr(blocks, "GRAIN", 64)
    monkeypatch.setattr(blocks, "MIN_PAIRS", 0)
    monkeypatch.setattr(blocks, "BLOCK_QUERIES", (64,))
    monkeypatch.setattr(blocks, "SEGMENT_KEYS", (64,))
    sequences = Sequences(AttentionShape(2, 1, 128, 0.1), [5, 325], torch.float16, page_dtype=FP8)
    sequences.check_prefill(sequences.attention("auto"), [0, 250], [5, 75])
    assert shapes == [(64, 64, True)] + 4 * [(64, 64, False)]

    monkeypatch.setattr(blocks, "BLOCK_QUERIES", (128,))
    monkeypatch.setattr(blocks, "PADDING_SHARE", 2)
    sequences = Sequences(AttentionShape(2, 1, 128, 0.1), [256], torch.float16)
    sequences.check_prefill(sequences.attention("auto"), [192], [64])
    assert shapes[5:] == [(128, 128, True)] + 3 * [(128, 64, False)]


@interpreted
def test_wide_heads_go_slab_by_slab_through_two_products(monkeypatch):
    from inferd_kernels.attention.gpu import wide

    shapes = []
    monkeypatch.setattr(
        wide, "_scores", lambda q, k: shapes.append((q.shape[1], k.shape[1])) or q.float() @ k.float().mT
    )
    monkeypatch.setattr(wide, "WIDE_ROWS", 128)
    monkeypatch.setattr(wide, "WIDE_KEYS", 64)
    for name, value in {"GRAIN": 64, "MIN_PAIRS": 0, "BLOCK_QUERIES": (64,), "SEGMENT_KEYS": (64,)}.items():
        monkeypatch.setattr(blocks, name, value)
    sequences = Sequences(AttentionShape(4, 2, 512, 1.0), [128], torch.float16)
    sequences.check_prefill(sequences.attention("auto"), [64], [64])
    assert shapes == [(64, 32), (64, 64), (64, 64), (64, 64)]


@pytest.mark.parametrize(
    ("start", "length"), [(0, 8192), (8256, 8192), (1000, 1024), (31744, 16384), (24576, 8128), (5, 1)]
)
def test_blocks_and_the_rest_cover_a_span_once(start, length):
    cut, rest = blocks.cut_blocks([blocks.Span(7, 1, start, length)], list(blocks.BLOCK_QUERIES))
    covered = sorted((part.first_token + i, part.start + i) for part in cut + rest for i in range(part.length))
    assert covered == [(7 + i, start + i) for i in range(length)]
    assert sum(part.length for part in rest) < 2 * blocks.GRAIN
    for block in cut:
        assert sum(keys for _, keys in blocks.segments(AttentionShape(2, 1, 128, 0.1), block.start)) == block.start


def test_split_keys_fit_the_slots_that_scratch_counts():
    from inferd_kernels.attention.gpu.work import prefill_work

    shape, card = AttentionShape(32, 2, 256, 1 / 16), Card()
    tiles = tiling.prefill_tiling(shape, torch.bfloat16, card, 64)
    wave = tiles.wave(shape, card)
    for length in (1, 64, 500, 2048):
        work = prefill_work(shape, tiles, wave, [blocks.Span(0, 1, 200_000, length)], torch.device("cpu"))
        assert work.slots <= tiling.MAX_WAVES * wave
        assert len(work.pieces) >= wave // 2


@pytest.mark.parametrize("length", range(768, 2048, 128))
def test_a_chunk_after_a_long_history_keeps_the_card_busy_and_sees_each_key_once(length):
    from inferd_kernels.attention.gpu.work import prefill_work

    shape, card = AttentionShape(24, 4, 256, 1 / 16), Card()
    tiles = tiling.prefill_tiling(shape, torch.bfloat16, card, length)
    wave = tiles.wave(shape, card)
    pieces = prefill_work(shape, tiles, wave, [blocks.Span(0, 1, 20_001, length - 1)], torch.device("cpu")).pieces
    busy_keys, seen_keys = [0] * wave, {}
    for first_row, rows, _, _, first_key, end_key, *_ in pieces.tolist():
        busy_keys[busy_keys.index(min(busy_keys))] += end_key - first_key
        seen_keys.setdefault(20_001 + (first_row + rows - 1) // shape.group, []).extend(range(first_key, end_key))
    assert sum(busy_keys) >= 0.88 * wave * max(busy_keys)
    assert all(sorted(keys) == list(range(last + 1)) for last, keys in seen_keys.items())


def test_a_cache_of_another_shape_is_refused():
    cache, table = torch.zeros(1, 2, 2, 2, 64, 16), torch.zeros(2, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match="contiguous pages"):
        PagedAttention(AttentionShape(4, 4, 16, 1.0), AttentionLimits(1, 64, 64, 1), cache, table, torch.float32)
