"""Every GPU back end against float64, at the models' real shapes."""

import sys

import pytest
import torch

from inferd_kernels.attention import AttentionLimits, AttentionShape, PagedAttention, paged
from inferd_kernels.card import Card
from tests.support.kernels.attention import FP8, Sequences, attended

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
QWEN3_5 = AttentionShape(24, 4, 256, 1 / 16)
SHAPES = {
    "qwen3_5": QWEN3_5,
    "qwen3": AttentionShape(64, 8, 128, 128**-0.5),
    "gemma_sliding": AttentionShape(32, 16, 256, 1.0, window=1024),
    "gemma_global": AttentionShape(32, 4, 512, 1.0),
}
every_model = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def check_prefill(shape, backend, starts, lengths, dtype=BF16, **options):
    ends = [start + length for start, length in zip(starts, lengths, strict=True)]
    sequences = Sequences(shape, ends, dtype, "cuda", **options)
    attention = sequences.attention(backend)
    attention.warm_up()
    assert backend != "flashinfer" or "FlashInfer fa" in attention.description, attention.description
    sequences.check_prefill(attention, starts, lengths, gated=not shape.window)
    return attention


def check_decode(shape, starts, query_len, dtype=BF16, **options):
    sequences = Sequences(shape, [start + query_len for start in starts], dtype, "cuda", **options)
    sequences.check_decode(sequences.attention("triton"), starts, query_len)


@every_model
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_prefill_of_unequal_sequences(shape, backend):
    check_prefill(shape, backend, [0, 1500, 64, 2001], [777, 1100, 1, 130])


@pytest.mark.parametrize("length", [1279, 1535])
def test_a_chunk_whose_last_wave_is_cut(length):
    check_prefill(QWEN3_5, "triton", [9001], [length])


@every_model
def test_prefill_on_the_back_ends_chosen_for_this_card(shape):
    check_prefill(shape, "auto", [0, 8192], [130, 512], max_tokens=642)


@pytest.mark.parametrize("page_dtype", [None, FP8])
@pytest.mark.parametrize(("start", "length"), [(1500, 2300), (3008, 50)])
def test_the_tokens_of_gemmas_images_see_each_other(start, length, page_dtype):
    sequences = Sequences(SHAPES["gemma_sliding"], [start + length], BF16, "cuda", page_dtype)
    runs = [range(start, start + length // 2 - 9), range(start + length // 2, start + length - 3)]
    sequences.check_prefill(sequences.attention("auto"), [start], [length], gated=False, mutual=[runs])


@every_model
def test_prefill_of_a_few_tokens_after_a_long_hit(shape):
    check_prefill(shape, "triton", [16320], [64])


@pytest.mark.parametrize(("name", "page_dtype"), [("qwen3_5", None), ("qwen3", FP8)])
def test_long_chunks_go_through_cudnn(name, page_dtype):
    attention = check_prefill(SHAPES[name], "auto", [0, 14000], [9, 2500], page_dtype=page_dtype, max_tokens=2509)
    assert "cuDNN" in attention.description


@pytest.mark.parametrize("page_dtype", [None, FP8])
def test_long_chunks_of_wide_heads_go_through_cublas(page_dtype):
    shape, lengths = SHAPES["gemma_global"], [9, 1984 + 2100]
    attention = check_prefill(shape, "auto", [0, 14336 - 52], lengths, page_dtype=page_dtype, max_tokens=4200)
    assert "prefill: cuBLAS" in attention.description


@pytest.mark.parametrize(("name", "page_dtype"), [("qwen3_5", None), ("qwen3", FP8)])
def test_a_chunk_a_little_short_of_a_cudnn_block_is_padded(name, page_dtype):
    check_prefill(SHAPES[name], "auto", [14336, 16380], [1984, 4], page_dtype=page_dtype, max_tokens=2048)


@every_model
@pytest.mark.parametrize("query_len", [1, 4])
def test_decode_of_unequal_sequences(shape, query_len):
    check_decode(shape, [0, 62, 63, 64, 20000, 1300], query_len)


@every_model
@pytest.mark.parametrize(("length", "tokens"), [(1, 64), (70, 192), (192, 192), (200, 384)])
def test_a_padded_chunk_after_a_long_hit(shape, length, tokens):
    sequences = Sequences(shape, [16320 + length, 16320 + tokens], BF16, "cuda")
    sequences.check_padded_prefill(sequences.attention("triton"), 16320, length, tokens)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (AttentionShape(4, 2, 16, 0.25, window=100), torch.float32),
        (AttentionShape(9, 3, 80, 0.1), torch.float32),
        (AttentionShape(9, 3, 64, 0.125), torch.float16),
    ],
)
def test_small_heads_and_other_types(shape, dtype):
    check_prefill(shape, "auto", [0, 3000], [300, 20], dtype, max_tokens=320)
    check_decode(shape, [5, 3000], 8, dtype)


@pytest.mark.parametrize("capability", [None, (8, 6)], ids=["this_card", "as_sm_86"])
def test_fp8_pages(capability, monkeypatch):
    if capability:
        monkeypatch.setattr(paged, "card_of", lambda device: Card(82, capability))
    check_prefill(SHAPES["gemma_sliding"], "triton", [0, 3000], [300, 200], page_dtype=FP8)
    check_decode(SHAPES["gemma_global"], [5, 3000], 1, page_dtype=FP8)


@pytest.mark.parametrize(("page_dtype", "reason"), [(None, "ModuleNotFoundError"), (FP8, "the pages are float8")])
def test_without_flashinfer_triton_serves_and_the_reason_is_given(page_dtype, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    sequences = Sequences(QWEN3_5, [900], BF16, "cuda", page_dtype)
    attention = sequences.attention("flashinfer")
    assert f"no FlashInfer ({reason}" in attention.description
    sequences.check_prefill(attention, [0], [900])


def test_a_graph_follows_lengths_and_gaps_that_change_between_replays():
    sequences = Sequences(QWEN3_5, [9000, 9000, 9000], BF16, "cuda")
    for sequence in range(3):
        sequences.poison(sequence, 0, 1)
    attention = sequences.attention("triton")
    rows, starts = sequences.integers([0, 0, 0]), sequences.integers([0, 0, 0])
    q, gate = sequences.queries(3 * 4)
    attended(attention.decode(rows, starts, 4, first_key=1), q, gate)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attended(attention.decode(rows, starts, 4, first_key=1), q, gate)
    rows.copy_(sequences.integers([1, 2, 3]))
    for positions in ([0, 1, 61], [8996, 8996, 8996], [8000, 3, 700]):
        starts.copy_(sequences.integers(positions))
        graph.replay()
        sequences.check(out, positions, [4] * 3, q, gate)
        sequences.drop_blocks(0, 2, 90)


def test_flashinfer_keeps_a_steps_plan_while_the_gpu_is_behind():
    sequences = Sequences(QWEN3_5, [3000, 3000], BF16, "cuda")
    attention = sequences.attention("flashinfer")
    steps = [([0, 1000], [900, 2000]), ([2000, 0], [1000, 300])]
    inputs = [sequences.queries(sum(lengths)) for _, lengths in steps]
    planned = [sequences.prefill(attention, *step) for step in steps]
    torch.cuda._sleep(500_000_000)
    outs = [attended(step, *tensors) for step, tensors in zip(planned, inputs, strict=True)]
    for out, step, tensors in zip(outs, steps, inputs, strict=True):
        sequences.check(out, *step, *tensors)


def test_pages_past_4_gib():
    first_page = (4 << 30) // (2 * 4 * 64 * 256 * 2) + 1
    sequences = Sequences(QWEN3_5, [10300], BF16, "cuda", first_page=first_page, max_tokens=2200)
    sequences.poison(0, 10299, 10300)
    sequences.present[0][10299] = True
    k, v = sequences.tokens[0][10299:].unbind(1)
    no_turn = torch.tensor([[[1.0] * 8, [0.0] * 8]], device="cuda")
    sequences.prefill(sequences.attention("triton"), [10299], [1]).write(1, None, k, v, no_turn)
    for backend in ("triton", "flashinfer", "auto"):
        sequences.check_prefill(sequences.attention(backend), [8100], [2200])
    sequences.check_decode(sequences.attention("triton"), [10299], 1)
    del sequences, k, v
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("shape", "count", "start", "length"),
    [
        (AttentionShape(32, 2, 256, 1 / 16), 512, 2044, 4),
        (QWEN3_5, 1, 38912, 2048),
        (SHAPES["gemma_global"], 1, 24576, 2048),
    ],
)
def test_the_largest_steps_stay_within_the_computed_scratch(shape, count, start, length):
    sequences = Sequences(shape, [start + length] * count, BF16, "cuda")
    sequences.limits = limits = AttentionLimits(count, count * length, start + length, 4)
    q, gate = sequences.queries(count * length)
    q = q.contiguous()
    rows, starts = sequences.integers(range(1, count + 1)), sequences.integers([start] * count)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    attention = sequences.attention("auto")
    outs = [attended(sequences.prefill(attention, [start] * count, [length] * count), q, gate)]
    if length <= limits.max_query:
        outs.append(attended(attention.decode(rows, starts, length), q, gate))

    used = torch.cuda.max_memory_allocated() - before - len(outs) * q.nbytes
    assert used <= PagedAttention.scratch_bytes(shape, limits, BF16)
    for out in outs:
        sequences.check(out, [start] * count, [length] * count, q, gate)
