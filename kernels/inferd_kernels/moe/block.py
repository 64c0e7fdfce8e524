"""The weights of one mixture-of-experts block."""

from dataclasses import dataclass

from torch import Tensor

from inferd_kernels.matmul import Activation, Weight


@dataclass(frozen=True)
class Mlp:
    gate_up: Weight
    """The gate's outputs come first."""
    down: Weight


@dataclass(frozen=True)
class Experts:
    routed: Mlp
    """Stacks, with one matrix for each expert."""
    top_k: int
    activation: Activation
    shared: Mlp | None = None
    """Qwen's expert for every token, in any format. The last column of the router's logits is its gate."""
    scales: Tensor | None = None
    """Gemma's factor on each expert's routing weight."""

    @property
    def count(self) -> int:
        return self.routed.down.values.shape[0]
