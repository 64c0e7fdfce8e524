"""Every weight format's kernels against the product with its dequantised matrix."""

import pytest
import torch

from inferd_kernels import matmul
from inferd_kernels.matmul import Fp8, Int4, Nvfp4, few_rows_int4, kernel, large_gated, plain
from inferd_kernels.matmul.layout import Tiling, describe
from inferd_kernels.matmul.tilings import linear_tiling
from inferd_kernels.matmul.weights import pack_codes
from tests.support.kernels.packed import KINDS, random_weight, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A few roundings of 2^-9 (bfloat16) or 2^-12 (float16) each.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}
# Rounding to E4M3 changes normally distributed activations by 2.7%.
FP8_ARITHMETIC_TOLERANCE = 6e-2


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reference(x, weight, activation=None):
    weight = weight if not isinstance(weight, matmul.Dense) else matmul.Dense(weight.values.float())
    return plain.gated_linear(x.float(), weight, activation) if activation else plain.linear(x.float(), weight)


def columns_among_nan(rows, inputs, dtype):
    wide = torch.full((rows + 1, inputs + 32), torch.nan, dtype=dtype, device=DEVICE)
    return wide[:rows, 16:-16].normal_()


@pytest.mark.parametrize(
    ("kind", "outputs", "inputs", "block", "activation"),
    [
        ("dense", 37, 200, None, None),
        ("dense", 44, 64, None, "gelu_tanh"),
        ("fp8", 160, 160, None, None),
        ("fp8", 48, 88, (8, 8), "silu"),
        ("fp8", 24, 64, (1, 64), None),
        ("fp8", 24, 200, (1, 256), None),
        ("int8", 24, 96, 32, "silu"),
        ("int4", 128, 128, 64, "silu"),
        ("int4", 20, 512, 128, None),
        ("int4", 20, 96, 8, None),
        ("asymmetric int4", 32, 256, 32, "silu"),
        ("asymmetric int4", 20, 96, 8, None),
        ("nvfp4", 64, 64, None, "gelu_tanh"),
        ("nvfp4", 24, 176, None, None),
    ],
)
@pytest.mark.parametrize("rows", [1, 19])
def test_kernel_matches_the_dequantised_product(kind, outputs, inputs, block, activation, rows):
    weight = random_weight(kind, outputs, inputs, device=DEVICE, block=block)
    x = columns_among_nan(rows, inputs, torch.float32)
    tiling = linear_tiling(describe(weight)[1], rows, x.dtype, x.device, False, gated=bool(activation))
    if DEVICE == "cpu":  # The interpreter takes as long for a wide program as for a thin one.
        tiling = tiling._replace(outputs=32)
    actual = kernel.launch(x, weight, activation, tiling)
    assert relative_error(actual, reference(x, weight, activation)) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("kind", KINDS)
def test_one_row_through_a_narrow_gate_with_the_tiling_that_is_chosen(kind):
    weight = random_weight(kind, 16, 128, dtype=torch.float16, device=DEVICE)
    x = columns_among_nan(1, 128, torch.float16)
    assert relative_error(kernel.product(x, weight, "silu"), reference(x, weight, "silu")) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("inputs", [8, 3072, 5120, 9216])
def test_one_row_through_a_narrow_dense_matrix_of_any_length(inputs):
    weight = random_weight("dense", 6, inputs, dtype=torch.float16, device=DEVICE)
    x = columns_among_nan(1, inputs, torch.float16)
    assert relative_error(kernel.product(x, weight, None), reference(x, weight, None)) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("kind", ["dense", "int4"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_product_split_over_its_inputs_is_right_and_repeatable(kind, activation):
    weight = random_weight(kind, 80, 1024, dtype=torch.float16, device=DEVICE)
    x, tiling = columns_among_nan(11, 1024, torch.float16), Tiling(8, 32, 64, splits=3)
    actual = kernel.launch(x, weight, activation, tiling)
    assert relative_error(actual, reference(x, weight, activation)) < TOLERANCE[x.dtype]
    assert torch.equal(actual, kernel.launch(x, weight, activation, tiling))


def test_one_accumulator_follows_scales_that_differ_widely_or_are_zero():
    weight = random_weight("fp8", 32, 512, device=DEVICE, block=(1, 128))
    weight.scales.mul_(torch.tensor([1e-6, 1, 0, 30])[torch.rand(32, 4).argsort()].to(DEVICE))
    x = columns_among_nan(8, 512, torch.float16)
    actual = kernel.launch(x, weight, None, Tiling(8, 32, 128, one_accumulator=True))
    assert relative_error(actual, reference(x, weight)) < TOLERANCE[x.dtype]


def test_patches_of_row_tiles_cover_every_output():
    weight = random_weight("dense", 40, 16, device=DEVICE)
    x = torch.randn(17 * 128 + 5, 16, device=DEVICE)
    assert relative_error(kernel.launch(x, weight, None, Tiling(128, 32, 16)), reference(x, weight)) < 1e-5


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9, reason="it runs on Hopper alone")
@pytest.mark.parametrize(
    ("rows", "width", "activation"),
    [(17 * 128 + 5, 136, "silu"), (3, 8, "gelu_tanh"), (100, 7 * 128, "silu"), (130, 200, "silu")],
)
def test_the_large_gated_kernel_covers_ragged_edges_and_last_waves_of_any_size(rows, width, activation):
    weight = random_weight("dense", 2 * width, 72, dtype=torch.float16, device=DEVICE)
    x = columns_among_nan(rows, 72, torch.float16)
    actual = large_gated.launch(x, weight.values, activation, programs=5)
    assert relative_error(actual, reference(x, weight, activation)) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("kind", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_every_code_is_decoded_exactly(kind, dtype):
    """Subnormals and both zeros included, which random weights would hide."""
    codes = torch.arange(256, device=DEVICE).view(16, 16).repeat(1, 4)
    e4m3 = codes.masked_fill(codes % 128 == 127, 0).to(torch.uint8).view(torch.float8_e4m3fn)
    nibbles = pack_codes((codes + codes.new_tensor([0, 1, 2, 3]).repeat_interleave(16)) % 16)
    ones = torch.ones(16, 1, device=DEVICE)
    weight = {
        "fp8": Fp8(e4m3, ones, 1, 64),
        "int4": Int4(nibbles, ones.to(dtype), 64),
        "nvfp4": Nvfp4(nibbles, e4m3[:, 1:16:4].contiguous(), 16, ones),
    }[kind]
    x = torch.eye(64, dtype=dtype, device=DEVICE)
    actual = kernel.launch(x, weight, None, linear_tiling(describe(weight)[1], 64, dtype, x.device, False))
    assert torch.equal(actual.T.float(), weight.dequantise(torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("outputs", "inputs", "activation"), [(4096, 2304, None), (8448, 1280, "silu"), (257, 384, None), (257, 1408, None)]
)
def test_bfloat16_is_right_and_repeatable_at_every_row_count(kind, outputs, inputs, activation, monkeypatch):
    monkeypatch.setenv("INFERD_FP8_WEIGHT_ONLY", "1")
    weight = random_weight(kind, outputs, inputs, dtype=torch.bfloat16, device="cuda")
    for rows in (*matmul.WARM_UP_ROWS, 2500):
        x = columns_among_nan(rows, inputs, torch.bfloat16)
        actual = kernel.product(x, weight, activation)
        assert relative_error(actual, reference(x, weight, activation)) < TOLERANCE[x.dtype], rows
        assert torch.equal(actual, kernel.product(x, weight, activation))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4", "asymmetric int4"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "activation"), [(34816, 768, "silu"), (48, 17408, None), (16, 256, "gelu_tanh")]
)
def test_warps_that_share_the_inputs_of_four_bit_rows(kind, outputs, inputs, activation):
    weight = random_weight(kind, outputs, inputs, dtype=torch.bfloat16, device="cuda")
    if kind != "int4":
        weight.offsets.random_(-8, 9)
    for rows in (1, 5, 8):
        x = columns_among_nan(rows, inputs, torch.bfloat16)
        actual = few_rows_int4.launch(x, weight, activation)
        assert relative_error(actual, reference(x, weight, activation)) < TOLERANCE[x.dtype], rows


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "inputs", "activation"), [(8128, 17408, 5120, "silu"), (2048, 21504, 5376, "gelu_tanh")]
)
def test_a_long_chunk_through_a_real_model_s_gate(rows, width, inputs, activation):
    weight = matmul.Dense(torch.randn(2 * width, inputs, dtype=torch.bfloat16, device="cuda") * inputs**-0.5)
    x = torch.randn(rows, inputs, dtype=torch.bfloat16, device="cuda")
    assert (
        relative_error(matmul.gated_linear(x, weight, activation), reference(x, weight, activation))
        < TOLERANCE[x.dtype]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("outputs", "inputs", "block"),
    [(1024, 1024, None), (512, 1280, None), (256, 128, None), (192, 384, (64, 128)), (256, 384, (1, 384))],
)
@pytest.mark.parametrize("rows", [65, 4227])
def test_fp8_arithmetic_is_close_and_the_switch_turns_it_off(outputs, inputs, block, rows, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 units")
    weight = random_weight("fp8", outputs, inputs, device="cuda", block=block)
    x = columns_among_nan(rows, inputs, torch.bfloat16)
    x[:, :128] *= 3
    monkeypatch.delenv("INFERD_FP8_WEIGHT_ONLY", raising=False)
    assert (
        TOLERANCE[x.dtype] < relative_error(matmul.linear(x, weight), reference(x, weight)) < FP8_ARITHMETIC_TOLERANCE
    )
    monkeypatch.setenv("INFERD_FP8_WEIGHT_ONLY", "1")
    assert relative_error(matmul.linear(x, weight), reference(x, weight)) < TOLERANCE[x.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4])
def test_overlapped_launches_in_a_graph_wait_for_their_input(rows):
    weights = [random_weight("dense", 2048, 2048, dtype=torch.bfloat16, device="cuda") for _ in range(12)]
    x = torch.randn(rows, 2048, dtype=torch.bfloat16, device="cuda")

    def chain(between):
        y = x
        for weight in weights:
            y = matmul.linear(y, weight)
            between()
        return y

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, chain(torch.cuda.synchronize))


def test_warm_up_rows_meet_every_tiling():
    for kind in KINDS:
        for outputs in (257, 2048, 16384):
            layout = describe(random_weight(kind, 8, 256))[1]._replace(outputs=outputs)

            def tilings(counts, layout=layout):
                device, limits = torch.device(DEVICE), (few_rows_int4.MOST_ROWS, few_rows_int4.MOST_WIDE_ROWS)
                return {
                    (*(rows <= most for most in limits), linear_tiling(layout, rows, torch.bfloat16, device, False))
                    for rows in counts
                }

            assert tilings([*range(1, 300), 1024, 16384]) == tilings([*matmul.WARM_UP_ROWS, 16384])
