"""Mixture of experts in plain PyTorch: the CPU path, and the reference for the kernels."""

import torch
from torch import Tensor

from inferd_kernels.matmul.plain import gated_linear, linear
from inferd_kernels.moe.block import Experts


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both `[tokens, top_k]`. Of equal logits the first wins."""
    ranked = logits[:, : experts.count].float().sort(dim=-1, descending=True, stable=True)
    chosen = ranked.indices[:, : experts.top_k]
    # The same as a softmax over all experts, renormalised over the chosen ones.
    weights = ranked.values[:, : experts.top_k].softmax(-1)
    return chosen, weights if experts.scales is None else weights * experts.scales[chosen]


def mixture(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    chosen, weights = route(logits, experts)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, slots = torch.where(chosen == expert)
        hidden = gated_linear(x[tokens], experts.routed.gate_up.expert(expert), experts.activation)
        total[tokens] += linear(hidden, experts.routed.down.expert(expert)) * weights[tokens, slots, None]
    if experts.shared is not None:
        hidden = gated_linear(x, experts.shared.gate_up, experts.activation)
        total += linear(hidden, experts.shared.down) * logits[:, experts.count, None].float().sigmoid()
    return total.to(x.dtype)
