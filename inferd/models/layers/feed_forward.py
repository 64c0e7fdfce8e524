"""Gated MLPs and mixtures of experts. The ranks divide the width of each, so that their loads are always equal."""

from torch import Tensor

from inferd.errors import StartupError
from inferd.models.builder import OUTPUT_ALIGNMENT, Builder, aligned, exact, replicated, split_inputs, split_outputs
from inferd_kernels import moe
from inferd_kernels.matmul import Activation, gated_linear, linear


def load_mlp(builder: Builder, name: str, hidden_size: int, width: int, experts: int = 0) -> moe.Mlp:
    part = builder.shard.part(width, "MLP features")
    gate = split_outputs(f"{name}.gate_proj", width, hidden_size, part, experts=experts)
    up = split_outputs(f"{name}.up_proj", width, hidden_size, part, experts=experts)
    down = split_inputs(f"{name}.down_proj", hidden_size, width, part, experts)
    return moe.Mlp(builder.weight(gate, up), builder.weight(down))


class Mlp:
    def __init__(self, builder: Builder, name: str, hidden_size: int, width: int, activation: Activation) -> None:
        self._shard, self._activation = builder.shard, activation
        weights = load_mlp(builder, name, hidden_size, width)
        self._gate_up, self.out = weights.gate_up, weights.down
        self._token_bytes = 3 * width // builder.shard.size * builder.dtype.itemsize

    def __call__(self, x: Tensor) -> Tensor:
        return self._shard.all_reduce(linear(self.inner(x), self.out))

    def inner(self, x: Tensor) -> Tensor:
        return gated_linear(x, self._gate_up, self._activation)

    def activation_bytes(self, tokens: int) -> int:
        return tokens * self._token_bytes


class Mixture:
    """The experts under `name`, with an optional shared expert beside them and optional factors on their weights."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        hidden_size: int,
        *,
        count: int,
        top_k: int,
        width: int,
        activation: Activation,
        shared_width: int = 0,
        scales: Tensor | None = None,
    ) -> None:
        if top_k > count:
            raise StartupError(f"config.json chooses {top_k} of only {count} experts")
        self._shard = builder.shard
        routed = load_mlp(builder, name + ".experts.{}", hidden_size, width, count)
        shared = load_mlp(builder, f"{name}.shared_expert", hidden_size, shared_width) if shared_width else None
        self._experts = moe.Experts(routed, top_k, activation, shared, scales)
        self._sizes = (hidden_size, max(width, shared_width) // builder.shard.size, count, top_k)
        self._item_bytes = builder.dtype.itemsize
        self._logits = count + OUTPUT_ALIGNMENT

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        return self._shard.all_reduce(moe.mixture(x, logits, self._experts))

    def activation_bytes(self, tokens: int) -> int:
        return moe.scratch_bytes(tokens, *self._sizes, self._item_bytes) + tokens * self._logits * self._item_bytes


class SparseMlp:
    """The Qwens' experts with their router. The shared expert's gate, if there is one, is the router's last output."""

    def __init__(
        self, builder: Builder, name: str, hidden_size: int, count: int, top_k: int, width: int, shared_width: int = 0
    ) -> None:
        gates = [replicated(f"{name}.gate", count, hidden_size)]
        if shared_width:
            gates.append(replicated(f"{name}.shared_expert_gate", 1, hidden_size))
        self._router = builder.projections(*aligned(*map(exact, gates)))
        self._logits = sum(gate.outputs for gate in gates)
        self._mixture = Mixture(
            builder,
            name,
            hidden_size,
            count=count,
            top_k=top_k,
            width=width,
            activation="silu",
            shared_width=shared_width,
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._mixture(x, self._router.joined(x)[:, : self._logits])

    def activation_bytes(self, tokens: int) -> int:
        return self._mixture.activation_bytes(tokens)
