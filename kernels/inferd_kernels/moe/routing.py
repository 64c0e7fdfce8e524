"""The routing kernel: each token's experts and their weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.moe.block import Experts
from inferd_kernels.overlap import follow_previous_kernel, overlaps


@triton.jit(do_not_specialize=["logits_stride"], do_not_specialize_on_alignment=["logits"])
def _route_kernel(
    logits: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    logits_stride: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    token = tl.program_id(0)
    logits += token.to(tl.int64) * logits_stride
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    slots = tl.arange(0, triton.next_power_of_2(TOP_K))
    used = slots < TOP_K
    gate = tl.load(logits + EXPERTS).to(tl.float32) if SHARED else 0.0

    # As integers in the floats' order, logits reduce in one instruction, and a padding row's NaN still picks
    # distinct experts that exist.
    taken: tl.constexpr = -(2**31)
    bits = tl.load(logits + experts, experts < EXPERTS, 0.0).to(tl.float32).to(tl.int32, bitcast=True)
    keys = tl.where(experts < EXPERTS, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), taken)
    best_experts, best_keys = tl.zeros_like(slots), tl.zeros_like(slots)
    for slot in tl.static_range(TOP_K):
        key = tl.max(keys)
        expert = tl.min(tl.where(keys == key, experts, EXPERTS))
        keys = tl.where(experts == expert, taken, keys)
        best_experts = tl.where(slots == slot, expert, best_experts)
        best_keys = tl.where(slots == slot, key, best_keys)

    magnitudes = tl.abs(best_keys).to(tl.float32, bitcast=True)
    best = tl.where(used, tl.where(best_keys < 0, -magnitudes, magnitudes), float("-inf"))
    shares = tl.exp(best - tl.max(best))
    shares /= tl.sum(shares)
    if scales is not None:
        shares *= tl.load(scales + best_experts).to(tl.float32)
    tl.store(chosen + token * TOP_K + slots, best_experts, used)
    tl.store(weights + token * (TOP_K + 1) + slots, shares, used)
    tl.store(weights + token * (TOP_K + 1) + TOP_K, tl.sigmoid(gate))
    if counts is not None:
        # The order within an expert varies from run to run. No result depends on it, since rows never mix.
        places = tl.atomic_add(counts + best_experts, 1, used, sem="relaxed")
        tl.store(members + best_experts * tl.num_programs(0) + places, token * TOP_K + slots, used)


def route(
    logits: Tensor, experts: Experts, counts: Tensor | None = None, members: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The chosen experts `[tokens, top_k]` and their weights `[tokens, top_k + 1]`, the shared expert's last.

    Given zeroed `counts [experts]` and `members [experts, tokens]`, it also lists each expert's pairs, a pair being
    `token * top_k + slot`.
    """
    tokens, device = logits.shape[0], logits.device
    chosen = torch.empty(tokens, experts.top_k, dtype=torch.int32, device=device)
    weights = torch.empty(tokens, experts.top_k + 1, dtype=torch.float32, device=device)
    pdl = overlaps(device)
    _route_kernel[(tokens,)](
        logits, experts.scales, chosen, weights, counts, members, logits.stride(0),
        experts.count, experts.top_k, experts.shared is not None, pdl, num_warps=1, launch_pdl=pdl,
    )  # fmt: skip
    return chosen, weights
