"""Gated DeltaNet in plain PyTorch, computed in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from inferd_kernels.gdn.interface import CHUNK_TOKENS, L2_EPS, GdnSequence, GdnShape, GdnStep, GdnWeights


def _rule_inputs(shape: GdnShape, window: Tensor, b: Tensor, a: Tensor, weights: GdnWeights) -> list[Tensor]:
    """q, k, v [..., T, Hv, D], beta and log decay [..., T, Hv] from the conv's input [..., width - 1 + T, C]."""
    tokens = b.shape[-2]
    window, taps = window.float(), weights.conv.float().T.contiguous()
    mixed = window[..., :tokens, :] * taps[0]
    for tap in range(1, shape.conv_width):
        mixed += window[..., tap : tap + tokens, :] * taps[tap]
    mixed = functional.silu(mixed)
    qk = mixed[..., : 2 * shape.key_channels].unflatten(-1, (2 * shape.key_heads, shape.key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
    q, k = qk.repeat_interleave(shape.group, dim=-2).chunk(2, dim=-2)
    v = mixed[..., 2 * shape.key_channels :].unflatten(-1, (shape.value_heads, shape.value_dim))
    log_decay = -weights.a_log.exp() * functional.softplus(a.float() + weights.dt_bias)
    return [q * shape.key_dim**-0.5, k, v, b.float().sigmoid(), log_decay]


def _gated_norm(out: Tensor, z: Tensor, weights: GdnWeights) -> Tensor:
    normed = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + weights.eps) * weights.norm
    gate = z.float().sigmoid() if weights.sigmoid_gate else functional.silu(z.float())
    return normed.reshape(z.shape) * gate


def _in_chunks(x: Tensor, before: int) -> Tensor:
    """[T, H, ...] -> [chunks, H, CHUNK_TOKENS, ...]. The zeros that pad it are tokens that leave the state alone."""
    padding = (0, 0) * (x.dim() - 1) + (before, -(before + len(x)) % CHUNK_TOKENS)
    return functional.pad(x, padding).unflatten(0, (-1, CHUNK_TOKENS)).transpose(1, 2).contiguous()


def _chunked_rule(state: Tensor, inputs: list[Tensor], before: int) -> tuple[Tensor, list[Tensor]]:
    """The outputs [T, Hv, Dv] and the state after each chunk; docs/kernels/gdn.md derives the formulas."""
    q, k, v, beta, log_decay = (_in_chunks(x, before) for x in inputs)
    total = log_decay.cumsum(-1, dtype=torch.float64)  # its differences must be good to float32
    between = (total[..., :, None] - total[..., None, :]).float().clamp_(max=0).exp_().tril_()
    since_start = total.float().exp()[..., None]
    rights = torch.cat([v, k * since_start], -1) * beta[..., None]
    solved = torch.linalg.solve_triangular(
        k @ k.mT * between * beta[..., None], rights, upper=False, unitriangular=True
    )
    writes, reads = solved.split([v.shape[-1], k.shape[-1]], -1)
    scores = q @ k.mT * between
    q, k = q * since_start, k * between[..., -1, :, None]
    outputs, states = [], []
    for chunk in range(len(q)):
        updates = writes[chunk] - reads[chunk] @ state
        outputs.append(q[chunk] @ state + scores[chunk] @ updates)
        state = state * since_start[chunk, :, -1:] + k[chunk].mT @ updates
        states.append(state)
    return torch.cat(outputs, 1).transpose(0, 1)[before : before + len(inputs[0])], states


class PlainPrefill(GdnStep):
    def __init__(self, shape: GdnShape, conv: Tensor, recurrent: Tensor, sequences: Sequence[GdnSequence]) -> None:
        self._shape, self._conv, self._recurrent, self._sequences = shape, conv, recurrent, sequences

    def forward(
        self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GdnWeights, out: Tensor
    ) -> None:
        conv, recurrent = self._conv[layer], self._recurrent[layer]
        outputs, first = [], 0
        for sequence in self._sequences:
            rows = slice(first, first + sequence.length)
            first = rows.stop
            history, state = conv[sequence.source], recurrent[sequence.source]
            if sequence.source == 0:
                history, state = torch.zeros_like(history), torch.zeros_like(state)
            window = torch.cat([history, qkv[rows]])
            inputs = _rule_inputs(self._shape, window, b[rows], a[rows], weights)
            answers, states = _chunked_rule(state, inputs, sequence.start % CHUNK_TOKENS)
            outputs.append(answers)
            for count, slot in sequence.saves:
                conv[slot] = window[count : count + len(history)]
                recurrent[slot] = states[(sequence.start % CHUNK_TOKENS + count - 1) // CHUNK_TOKENS]
        out.copy_(_gated_norm(torch.cat(outputs), z, weights))


class PlainDecode(GdnStep):
    def __init__(
        self, shape: GdnShape, conv: Tensor, recurrent: Tensor, slots: Tensor, starts: Tensor, snapshot_slots: Tensor
    ) -> None:
        self._shape, self._conv, self._recurrent = shape, conv, recurrent
        self._slots, self._starts, self._snapshot_slots = slots.long(), starts, snapshot_slots.long()
        self._drafted: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def forward(
        self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GdnWeights, out: Tensor
    ) -> None:
        qkv, b, a = (x.unflatten(0, (len(self._slots), -1)) for x in (qkv, b, a))
        window = torch.cat([self._conv[layer, self._slots], qkv], 1)
        inputs = _rule_inputs(self._shape, window, b, a, weights)
        if qkv.shape[1] > 1:
            self._drafted[layer] = (window, inputs)
        kept = torch.full_like(self._starts, int(qkv.shape[1] == 1))
        out.copy_(_gated_norm(self._advance(layer, window, inputs, kept), z, weights))

    def commit(self, accepted: Tensor) -> None:
        for layer, (window, inputs) in self._drafted.items():
            self._advance(layer, window, inputs, accepted)

    def _advance(self, layer: int, window: Tensor, inputs: list[Tensor], kept: Tensor) -> Tensor:
        """Run the recurrence over all tokens, and store each sequence's state after its first kept[b]."""
        state = self._recurrent[layer, self._slots]
        outputs = []
        tokens = zip(*(x.unbind(1) for x in inputs), strict=True)
        for count, (q, k, v, beta, log_decay) in enumerate(tokens, 1):
            state = state * log_decay.exp()[..., None, None]
            update = beta[..., None, None] * (v[..., None, :] - k[..., None, :] @ state)
            state.addcmul_(k[..., None], update)
            outputs.append((q[..., None, :] @ state)[..., 0, :])
            at_edge = (count <= kept) & ((self._starts + count) % CHUNK_TOKENS == 0)
            for slots in (self._slots * (count == kept), self._snapshot_slots * at_edge):
                for row, slot in enumerate(slots.tolist()):
                    if slot:
                        self._conv[layer, slot] = window[row, count : count + self._shape.conv_width - 1]
                        self._recurrent[layer, slot] = state[row]
        return torch.stack(outputs, 1)
