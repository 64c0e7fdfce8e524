"""Norms, rope and the page write against float64."""

import os

import pytest
import torch

from inferd_kernels.attention import AttentionShape
from tests.support.kernels.attention import FP8, Sequences

interpreted = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="the GPU tests run these kernels")
everywhere = pytest.mark.parametrize(
    ("backend", "device", "dtype"),
    [
        ("plain", "cpu", torch.float32),
        pytest.param("triton", "cpu", torch.float32, marks=interpreted),
        pytest.param("triton", "cuda", torch.float32, marks=pytest.mark.gpu),
        pytest.param("triton", "cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)


def normed(x, weight):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


def rotated(x, angles):
    half, x = angles.shape[1], x.double()
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles.double())[:, None]
    return torch.cat((turned.real, turned.imag, x[..., 2 * half :]), -1)


def assert_rounded(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(actual.dtype).eps, atol=3e-6)


def stored(sequences, places):
    return torch.stack([sequences.cache[1, sequences.table[row, at // 64], :, :, at % 64] for row, at in places])


@everywhere
@pytest.mark.parametrize(
    ("heads", "half", "norms", "v_is_k"),
    [((9, 3, 24), 12, False, False), ((6, 2, 256), 32, True, False), ((2, 1, 512), 256, True, True)],
)
def test_prefill_writes_its_tokens_and_nothing_else(backend, device, dtype, heads, half, norms, v_is_k):
    query_heads, kv_heads, dim = heads
    sequences = Sequences(AttentionShape(*heads, 1.0), [70, 10], dtype, device)
    places = [(1, 62), (1, 63), (1, 64), (2, 0)]
    q, k, v = sequences.random(4, query_heads + 2 * kv_heads, 2, dim)[:, :, 0].split([*heads[:2], kv_heads], 1)
    v = k if v_is_k else v
    angles = sequences.random(4, half).float()
    q_norm, k_norm = sequences.random(2, dim) if norms else (None, None)
    before = sequences.cache.clone()

    step = sequences.prefill(sequences.attention(backend), [62, 0], [3, 1])
    out = step.write(1, q, k, v, torch.stack((angles.cos(), angles.sin()), 1), q_norm, k_norm, 1e-6, 1.0, v_is_k)

    assert_rounded(out, rotated(normed(q, 1 + q_norm.double()) if norms else q, angles))
    assert_rounded(stored(sequences, places)[:, 0], rotated(normed(k, 1 + k_norm.double()) if norms else k, angles))
    assert_rounded(stored(sequences, places)[:, 1], normed(v, 1) if v_is_k else v.double())
    changed = sequences.cache.view(torch.uint8) != before.view(torch.uint8)
    assert changed.any(-1).sum() == len(places) * 2 * kv_heads


@everywhere
def test_scales_move_from_the_keys_to_the_query_and_divide_the_values(backend, device, dtype):
    sequences = Sequences(AttentionShape(2, 1, 16, 1.0), [4], dtype, device)
    q, k, v = sequences.random(3, 4, 16).split([2, 1, 1], 1)
    angles = sequences.random(3, 4).float()
    step = sequences.prefill(sequences.attention(backend), [0], [3])
    out = step.write(1, q, k, v, torch.stack((angles.cos(), angles.sin()), 1), v_norm=True, kv_scales=(3.0, 0.4))
    assert_rounded(out, rotated(q, angles) * 3)
    expected = torch.stack([rotated(k, angles) / 3, normed(v, 1) / 0.4], 1)
    assert_rounded(stored(sequences, [(1, 0), (1, 1), (1, 2)]), expected)


@everywhere
def test_decode_writes_q_and_kv_apart_and_sends_strays_to_the_null_page(backend, device, dtype):
    sequences = Sequences(AttentionShape(2, 1, 16, 1.0), [128, 128], dtype, device)
    q, k, v = sequences.random(6, 4, 16).split([2, 1, 1], 1)
    angles = sequences.random(6, 4).float()
    cos_sin = torch.stack((angles.cos(), angles.sin()), 1)
    before = sequences.cache.clone().view(torch.uint8)
    # The second sequence's draft lies past the end of its table row, and the third is padding.
    step = sequences.attention(backend).decode(sequences.integers([2, 1, 0]), sequences.integers([63, 127, 0]), 2, 0)

    assert_rounded(step.write(1, q, None, None, cos_sin), rotated(q, angles))
    assert torch.equal(sequences.cache.view(torch.uint8), before)
    step.write(1, None, k, v, cos_sin)
    assert_rounded(stored(sequences, [(2, 63), (2, 64), (1, 127)])[:, 0], rotated(k, angles)[:3])
    assert (sequences.cache.view(torch.uint8) != before)[:, 1:].any(-1).sum() == 3 * 2


@everywhere
def test_fp8_pages_round_to_nearest_even_and_saturate(backend, device, dtype):
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat((levels, ties, ties * 1.01, ties * 0.99, torch.tensor([449, 470, 1e9, torch.inf, 1e-9, 0, 1])))
    v = torch.cat((sizes, -sizes)).view(4, 1, 256).to(device, dtype)
    sequences = Sequences(AttentionShape(1, 1, 256, 1.0), [4], dtype, device, FP8)
    cos_sin = torch.ones(4, 2, 8, device=device)
    sequences.prefill(sequences.attention(backend), [0], [4]).write(1, None, v, v, cos_sin)
    written = sequences.cache[1, 1, 1, 0, :4].view(torch.uint8)
    assert torch.equal(written, v[:, 0].float().clamp(-448, 448).to(FP8).view(torch.uint8))
