"""A tiny Qwen3.5 whose MTP head is trained along with it, so that its drafts are accepted.

A prompt opens with a random cycle of symbols, runs on with filler, and ends with the cycle's first symbol. The model
answers with the cycle, over and over. During the first round, model and head alike must look each symbol up at the
start of the prompt, so drafts are right only if the head's own cache holds that start.
"""

import functools
import random

import torch
from torch.nn import functional

from tests.support import tiny

CYCLE = 16
"""The answer's first CYCLE tokens depend on the prompt's first block."""
DRAFTS = 3

_SYMBOLS, _FILLERS = range(16, 40), range(40, 44)
_HIDDEN, _HEADS, _KV_HEADS, _HEAD_DIM, _STATE_DIM, _ROTATED = 48, 4, 2, 32, 16, 8
SETTINGS = tiny.CONFIGS["qwen3_5"] | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "intermediate_size": 32,
    "linear_num_value_heads": _HEADS,
    "linear_value_head_dim": _STATE_DIM,
}
_STEPS, _BATCH, _LEARNING_RATE = 200, 8, 0.01


def prompt(seed, length):
    """`length` tokens, at least CYCLE + 2."""
    return _prompt(random.Random(seed), length)


def answer(tokens, n):
    """The `n` tokens that should follow a prompt."""
    return [tokens[(index + 1) % CYCLE] for index in range(n)]


@functools.cache
def checkpoint():
    return tiny.made_once("trained", __file__, lambda folder: tiny.write_published(SETTINGS, _train(), folder))


def _prompt(rng, length):
    cycle = rng.sample(_SYMBOLS, CYCLE)
    return [*cycle, cycle[0], *rng.choices(_FILLERS, k=length - CYCLE - 2), cycle[0]]


def _norm(x, weight):
    return functional.rms_norm(x, x.shape[-1:], 1 + weight, eps=1e-6)


def _heads(x, width):
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def _under(weights, prefix):
    return {name.removeprefix(prefix).removesuffix(".weight"): w for name, w in weights.items() if prefix in name}


def _feed_forward(w, x):
    normed = _norm(x, w["post_attention_layernorm"])
    return x + (functional.silu(normed @ w["mlp.gate_proj"].T) * (normed @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T


def _delta_layer(layer, x):
    """The delta rule for a whole sequence at once: its updates solve one triangular system."""
    w, normed, length = _under(layer, "linear_attn."), _norm(x, layer["input_layernorm"]), x.shape[1]
    padded = functional.pad(normed @ w["in_proj_qkv"].T, (0, 0, 3, 0))
    mixed = functional.silu(sum(padded[:, tap : tap + length] * w["conv1d"][:, 0, tap] for tap in range(4)))
    q, k, v = _heads(mixed, _STATE_DIM).chunk(3, dim=1)
    q, k = (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for one in (q, k))
    beta = _heads(normed @ w["in_proj_b"].T, 1).sigmoid()
    faded = _heads(w["A_log"].exp() * functional.softplus(normed @ w["in_proj_a"].T + w["dt_bias"]), 1).cumsum(2)
    decay = (faded.mT - faded).clamp(-20, 0).exp().tril()
    updates = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), beta * v, upper=False, unitriangular=True)
    out = _norm((decay * (q @ k.mT)) @ updates * _STATE_DIM**-0.5, w["norm"] - 1).transpose(1, 2).flatten(2)
    return _feed_forward(layer, x + (out * functional.silu(normed @ w["in_proj_z"].T)) @ w["out_proj"].T)


def _attention_layer(layer, x, rows, bias, earlier=None):
    """The last `rows` outputs, their attention weights, and the keys and values, which follow the `earlier` ones."""
    w, normed = _under(layer, "self_attn."), _norm(x, layer["input_layernorm"])
    q, gate = _heads(normed[:, -rows:] @ w["q_proj"].T, 2 * _HEAD_DIM).chunk(2, dim=-1)
    kv = [_norm(_heads(normed @ w["k_proj"].T, _HEAD_DIM), w["k_norm"]), _heads(normed @ w["v_proj"].T, _HEAD_DIM)]
    if earlier:
        kv = [torch.cat(pair, dim=2) for pair in zip(earlier, kv, strict=True)]
    k, v = (one.repeat_interleave(_HEADS // _KV_HEADS, dim=1) for one in kv)
    attention = (_norm(q, w["q_norm"]) @ k.mT * _HEAD_DIM**-0.5 + bias).softmax(-1)
    out = (attention @ v * gate.sigmoid()).transpose(1, 2).flatten(2)
    return _feed_forward(layer, x[:, -rows:] + out @ w["o_proj"].T), attention, kv


def _loss(weights, tokens, answer_start):
    """Over the answer, for the model and for each draft, which sees the true pairs and the drafts before it."""
    length = tokens.shape[1] - DRAFTS - 1
    rows, w = length - answer_start, _under(weights, "")

    def error(hidden, attention, key_tokens, depth):
        targets = tokens[:, answer_start + depth + 1 :][:, :rows]
        # Left alone, a model takes thousands of steps to discover where to look, so it is told.
        right_keys = key_tokens[:, None, None] == targets[:, None, :, None]
        looked = (attention[..., -rows:, :length] * right_keys).sum(-1) + 1e-9
        return functional.cross_entropy((hidden[:, -rows:] @ w["lm_head"].T).mT, targets) - looked.log().mean()

    embedded = functional.embedding(tokens, w["model.embed_tokens"])
    # Each filler stands for thousands, so that long prompts do not drown the lookup.
    crowd = 8.0 * (tokens[:, None, None] >= _FILLERS.start)
    causal = torch.full((length, length), -torch.inf).triu(1)
    x = _delta_layer(_under(weights, "model.layers.0."), embedded[:, :length])
    x, attention, _ = _attention_layer(_under(weights, "model.layers.1."), x, length, causal + crowd[..., :length])
    hidden, kv, bias = _norm(x, w["model.norm"]), None, causal[-rows:] + crowd[..., 1 : length + 1]
    loss = error(hidden, attention, tokens[:, :length], 0)
    for depth in range(1, DRAFTS + 1):
        following = embedded[:, : length + depth][:, -hidden.shape[1] :]
        pair = [_norm(following, w["mtp.pre_fc_norm_embedding"]), _norm(hidden, w["mtp.pre_fc_norm_hidden"])]
        x = torch.cat(pair, dim=-1) @ w["mtp.fc"].T
        x, attention, kv = _attention_layer(_under(weights, "mtp.layers.0."), x, rows, bias, kv)
        hidden = _norm(x, w["mtp.norm"])
        loss += error(hidden, attention, tokens[:, 1 : length + 1], depth)
        bias = torch.cat([bias, torch.eye(rows).log().expand(*bias.shape[:-1], -1)], dim=-1)
    return loss


def _first_weights():
    weights = tiny.random_weights(SETTINGS)
    for name, weight in weights.items():
        if "q_norm" in name or "k_norm" in name:
            weight[:_ROTATED] = -1  # The rotated dimensions are switched off, so any distance is as good as another.
        elif name.endswith("A_log"):
            weight.zero_()  # The state forgets within a short filler, as it would within a long one.
        elif name.endswith(("down_proj.weight", "o_proj.weight")):
            weight *= 0.2
    # The first layer starts by handing on the previous token: constant queries, keys and gates, and delayed values.
    first, keys = _under(weights, "model.layers.0.linear_attn."), 2 * _HEADS * _STATE_DIM
    weights["model.embed_tokens.weight"][:, 0] = 1
    first["in_proj_qkv"][:keys, 0] = first["in_proj_z"][:, 0] = first["in_proj_b"][:, 0] = 1
    first["conv1d"][:] = torch.tensor([0, 0, 1, 0])
    first["out_proj"] *= 0.1
    return weights


@torch.enable_grad()
def _train():
    rng, weights = random.Random(0), _first_weights()
    optimiser = torch.optim.Adam(
        [weight.requires_grad_() for weight in weights.values()], betas=(0.9, 0.98), fused=True
    )
    for step in range(_STEPS):
        length = CYCLE + 2 + rng.randrange(8)
        prompts = [_prompt(rng, length) for _ in range(_BATCH)]
        tokens = torch.tensor([one + answer(one, CYCLE + DRAFTS + 1) for one in prompts])
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 10, 1, 3 * (1 - step / _STEPS))
        optimiser.zero_grad()
        loss = _loss(weights, tokens, length - 1)
        loss.backward()
        optimiser.step()
    return {name: weight.detach() for name, weight in weights.items()}


if __name__ == "__main__":
    print(checkpoint())
