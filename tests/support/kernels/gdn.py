"""Random Gated DeltaNet layers, and the token-by-token float64 recurrence that they are compared with."""

import torch

from inferd_kernels.gdn import GdnShape, GdnWeights

TINY = GdnShape(key_heads=2, value_heads=4, key_dim=16, value_dim=8, conv_width=4)
REAL = GdnShape(key_heads=16, value_heads=48, key_dim=128, value_dim=128, conv_width=4)


def random_weights(shape, dtype, device):
    """Heads range from forgetting within a token to remembering thousands."""
    return GdnWeights(
        conv=(0.5 * torch.randn(shape.channels, shape.conv_width)).to(device, dtype),
        a_log=torch.linspace(-8, 2, shape.value_heads, device=device),
        dt_bias=torch.randn(shape.value_heads).to(device),
        norm=(1 + 0.2 * torch.randn(shape.value_dim)).to(device, dtype),
        eps=1e-6,
    )


def random_projection(shape, tokens, dtype, device):
    width = shape.channels + shape.value_heads * (shape.value_dim + 2)
    return torch.randn(tokens, width, device=device).to(dtype)


def split_projection(shape, projection):
    """qkv, z, b and a, as column slices."""
    heads = shape.value_heads
    return projection.split([shape.channels, heads * shape.value_dim, heads, heads], -1)


def poisoned_pools(shape, layers, slots, dtype, device):
    conv = torch.full((layers, slots, shape.conv_width - 1, shape.channels), torch.nan, dtype=dtype, device=device)
    recurrent = torch.full((layers, slots, shape.value_heads, shape.key_dim, shape.value_dim), torch.nan, device=device)
    return conv, recurrent


def recurrence(shape, weights, projection, positions):
    """From an empty state: every token's output, and the conv and recurrent state at each of the positions."""
    qkv, z, b, a = split_projection(shape, projection.double())
    window = torch.cat([qkv.new_zeros(shape.conv_width - 1, shape.channels), qkv])
    mixed = torch.nn.functional.silu((window.unfold(0, shape.conv_width, 1) * weights.conv).sum(-1))
    keys = shape.key_heads * shape.key_dim
    key_head = torch.arange(shape.value_heads) // (shape.value_heads // shape.key_heads)
    q, k = (x.unflatten(1, (shape.key_heads, -1))[:, key_head] for x in (mixed[:, :keys], mixed[:, keys : 2 * keys]))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    v = mixed[:, 2 * keys :].unflatten(1, (shape.value_heads, -1))
    decay, beta = (-weights.a_log.double().exp() * (a + weights.dt_bias).exp().log1p()).exp(), b.sigmoid()
    state = qkv.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim)
    outputs, states = [], {}
    for t in range(len(qkv)):
        state = state * decay[t, :, None, None]
        error = v[t] - (state * k[t, :, :, None]).sum(1)
        state = state + k[t, :, :, None] * (beta[t, :, None] * error)[:, None]
        outputs.append((state * q[t, :, :, None]).sum(1))
        if t + 1 in positions:
            states[t + 1] = (window[t + 1 : t + shape.conv_width], state.float())
    out = torch.stack(outputs) / shape.key_dim**0.5
    out = out / (out.square().mean(-1, keepdim=True) + weights.eps).sqrt() * weights.norm
    return out.flatten(1) * z.sigmoid() * (1 if weights.sigmoid_gate else z), states


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())
