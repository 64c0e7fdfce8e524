"""The fused operations against float64: plain, in Triton's interpreter, and on the GPU."""

import math
import os

import pytest
import torch

from inferd_kernels import fused

interpreted = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="the GPU tests run these kernels")
EPS = 1e-6


@pytest.fixture(
    params=[
        "plain",
        pytest.param("interpreter", marks=interpreted),
        pytest.param("float32", marks=pytest.mark.gpu),
        pytest.param("bfloat16", marks=pytest.mark.gpu),
    ]
)
def random(request, monkeypatch):
    """Makes inputs that are column slices of something wider."""
    if request.param == "interpreter":
        from inferd_kernels.fused import kernels

        monkeypatch.setattr(fused, "_version", lambda on_gpu: kernels)
    dtype = getattr(torch, request.param, None)
    generator = torch.Generator().manual_seed(0)

    def make(*size):
        wide = torch.randn(*size[:-1], size[-1] + 16, generator=generator)
        return (wide.to("cuda", dtype) if dtype else wide)[..., 16:]

    return make


def norm(x):
    return x.double() / (x.double().square().mean(-1, keepdim=True) + EPS).sqrt()


def assert_rounded(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=max(1e-6, torch.finfo(actual.dtype).eps), atol=2e-6)


@pytest.mark.parametrize("size", [(5, 48), (2, 5120), (3, 3, 128), (2, 2, 2, 16)])
def test_rms_norm(random, size):
    x, weight = random(*size), random(size[-1])
    assert_rounded(fused.rms_norm(x, weight, EPS, offset=1.0), norm(x) * (1 + weight.double()))
    assert_rounded(fused.rms_norm(x, None, EPS), norm(x))


def test_add_rms_norm_norms_the_rounded_sum(random):
    x, residual, weight = random(3, 600), random(3, 600).contiguous(), random(600)
    normed, total = fused.add_rms_norm(x, residual, weight, EPS)
    assert torch.equal(total, x + residual)
    assert_rounded(normed, norm(total) * weight.double())


def test_sandwich_norm(random):
    x, residual, (post, following) = random(3, 600), random(3, 600), random(2, 600)
    normed, total = fused.sandwich_norm(x, residual, post, following, EPS, scale=0.7)
    assert_rounded(total, (residual.double() + norm(x) * post.double()) * 0.7)
    assert_rounded(normed, norm(total) * following.double())


def test_gated_rms_norm(random):
    x, z, weight = random(5, 3, 128), random(5, 384).unflatten(1, (3, 128)), random(128).float()
    expected = norm(x) * weight.double() * z.double() * z.double().sigmoid()
    fused.gated_rms_norm(x, z, weight, EPS, False, out := random(5, 384).contiguous())
    assert_rounded(out, expected.flatten(1))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_activation(random, activation):
    gate_up = random(3, 2 * 1100)
    gate_up[0, :2] = torch.tensor([-200, 200])
    gate, up = gate_up.double().chunk(2, 1)
    gelu = (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2
    expected = gate * (gate.sigmoid() if activation == "silu" else gelu) * up
    assert_rounded(fused.gated_activation(gate_up, activation), expected)


def test_soft_cap_works_in_place(random):
    logits = random(2, 1500)
    logits *= torch.logspace(-3, 3, 1500, device=logits.device)
    expected = 30 * (logits.double() / 30).tanh()
    fused.soft_cap(logits, 30)
    assert_rounded(logits, expected)


def test_rope_table_is_exact_at_far_positions(random):
    frequencies = random(12).float().abs()
    positions = torch.tensor([0, 1, 4097, 262143], dtype=torch.int32, device=frequencies.device)
    angles = (positions[:, None] * frequencies).double()
    assert_rounded(fused.rope_table(positions, frequencies), torch.stack((angles.cos(), angles.sin()), 1))
