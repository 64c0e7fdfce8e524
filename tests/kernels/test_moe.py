"""The routing and expert kernels against the plain block on dequantised weights."""

import pytest
import torch

from inferd_kernels import moe
from inferd_kernels.fused import rms_norm
from inferd_kernels.moe import few_tokens, many_tokens, plain, routing
from tests.support.kernels.packed import random_experts, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = [("dense", None), ("fp8", "fp8"), ("asymmetric int4", "dense"), ("nvfp4", "nvfp4")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs(tokens, experts, dtype=torch.float32):
    x = torch.randn(tokens, experts.routed.down.outputs, dtype=dtype, device=DEVICE)
    return x, torch.randn(tokens, experts.count + 1, dtype=dtype, device=DEVICE)


def test_routing_is_a_renormalised_softmax_and_ties_go_to_the_first():
    experts = random_experts("dense", 11, 3, 8, 8, device=DEVICE)
    logits = (torch.randn(6, 11, device=DEVICE) * 2).round() - torch.arange(6, device=DEVICE)[:, None]
    chosen, weights = routing.route(logits, experts)
    assert torch.equal(chosen.long(), plain.route(logits, experts)[0])
    top = logits.softmax(-1).topk(3).values
    torch.testing.assert_close(weights[:, :3], top / top.sum(-1, keepdim=True) * experts.scales[chosen])


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@pytest.mark.parametrize("bits", [-1, 0x7FC00000, -0x800000], ids=["negative nan", "nan", "-inf"])
def test_a_padding_row_still_gets_distinct_experts_that_exist(bits):
    experts = random_experts("dense", 5, 3, 8, 8, device=DEVICE)
    chosen, _ = routing.route(torch.full((1, 5), bits, dtype=torch.int32, device=DEVICE).view(torch.float32), experts)
    assert chosen.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(("kind", "shared"), FORMATS)
@pytest.mark.parametrize(("path", "tokens"), [(few_tokens, 2), (many_tokens, 23)])
def test_kernels_match_the_plain_block(kind, shared, path, tokens, monkeypatch):
    if DEVICE == "cpu":  # The interpreter takes as long for a wide program as for a thin one.
        for name in ("_gate_up_tiling", "_down_tiling"):
            tuned = getattr(few_tokens, name)
            monkeypatch.setattr(few_tokens, name, lambda layout, tuned=tuned: tuned(layout)._replace(outputs=64))
    block = {"fp8": (16, 16), "asymmetric int4": 16}.get(kind)
    experts = random_experts(kind, 5, 3, 48, 16, shared, block, device=DEVICE)
    x, logits = inputs(tokens, experts)
    logits[:, 1] += 10  # One expert gets more than a tile, and one nothing.
    logits[:, 3] -= 10
    assert relative_error(path.mixture(x, logits, experts), plain.mixture(x, logits, experts)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "shared"), [*FORMATS, ("int4", "int8"), ("int8", None)])
@pytest.mark.parametrize(("hidden", "width"), [(512, 512), (1024, 64)], ids=["square", "shard"])
def test_bfloat16_is_right_repeatable_and_within_its_scratch(kind, shared, hidden, width, monkeypatch):
    monkeypatch.setenv("INFERD_FP8_WEIGHT_ONLY", "1")
    block = {"fp8": (64, 64), "int4": 64, "int8": 64, "asymmetric int4": 32}.get(kind) if width == 64 else None
    experts = random_experts(kind, 32, 8, hidden, width, shared, block, dtype=torch.bfloat16, device="cuda")
    for tokens in (1, 3, 40, 300, 16384):
        x, logits = inputs(tokens, experts, torch.bfloat16)
        actual = moe.mixture(x, logits, experts)
        assert relative_error(actual, plain.mixture(x.float(), logits, experts)) < 1.2e-2, tokens
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        again = moe.mixture(x, logits, experts)
        assert torch.cuda.max_memory_allocated() - before <= moe.scratch_bytes(tokens, hidden, width, 32, 8, 2)
        assert torch.equal(actual, again)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [100, 300, 3000, 5000])
def test_fp8_arithmetic_is_close(tokens):
    experts = random_experts("fp8", 32, 8, 512, 512, "fp8", device="cuda")
    x, logits = inputs(tokens, experts, torch.bfloat16)
    # Three factors are rounded by 2.7% each.
    assert relative_error(moe.mixture(x, logits, experts), plain.mixture(x.float(), logits, experts)) < 8e-2


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 200, 3000])
def test_the_shared_expert_beside_the_others_changes_no_bit_in_a_chain_of_layers(tokens):
    experts = random_experts("fp8", 32, 8, 512, 512, "fp8", device="cuda")
    x, logits = inputs(tokens, experts, torch.bfloat16)

    def layers():
        stream = x
        for _ in range(6):
            stream = rms_norm(moe.mixture(stream, logits, experts), None, 1e-6)
        return stream

    layers()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layers()
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(out, layers())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_graph_follows_new_routing_and_keeps_nan_in_its_row(tokens):
    experts = random_experts("fp8", 32, 8, 512, 512, "fp8", device="cuda")
    x, logits = inputs(tokens, experts, torch.bfloat16)
    moe.mixture(x, logits, experts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = moe.mixture(x, logits, experts)
    for _ in range(5):
        x.normal_()[-1] = torch.nan
        logits.normal_()[-1] = torch.nan
        graph.replay()
        assert relative_error(out[:-1], plain.mixture(x[:-1].float(), logits[:-1], experts)) < 1.2e-2
