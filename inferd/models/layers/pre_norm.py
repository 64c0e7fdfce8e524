"""The pre-norm decoder that Llama and the Qwens share."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from inferd.models.batch import Batch, Trunk
from inferd.models.builder import Builder
from inferd.models.layers.attention import Attention
from inferd.models.layers.delta_net import DeltaNet
from inferd.models.layers.feed_forward import Mlp
from inferd_kernels.fused import add_rms_norm, rms_norm
from inferd_kernels.matmul import Dense

# The stream, its norm and a block's output, then the next stream and its norm, and the stack's own input.
STREAM_COPIES = 6
# Dummy MLPs get small inputs, or a deep stack of them would magnify rounding until it decided the answer.
DUMMY_MLP_GAIN = 0.5
_ADDING_ROWS = 1024
"""From so many rows on, a dense product is worth fusing with the sum that follows it."""


class FeedForward(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def activation_bytes(self, tokens: int) -> int: ...


class PreNormStack:
    """Layers of x += mixer(norm(x)); x += feed_forward(norm(x)), then a norm. Sums are fused with a neighbour."""

    def __init__(
        self,
        builder: Builder,
        prefix: str,
        blocks: Sequence[tuple[Attention | DeltaNet, FeedForward]],
        hidden_size: int,
        eps: float,
        norm_offset: float = 0.0,
    ) -> None:
        def norm(name: str, dummy_gain: float = 1.0) -> Tensor:
            return builder.norm(f"{prefix}.{name}", hidden_size, norm_offset, dummy_gain)

        self._eps, self._offset, self._ranks = eps, norm_offset, builder.shard.size
        self._first_norm, *next_norms = [norm(f"layers.{index}.input_layernorm") for index in range(len(blocks))]
        next_norms.append(norm("norm"))
        self._layers = [
            (mixer, norm(f"layers.{index}.post_attention_layernorm", DUMMY_MLP_GAIN), feed_forward, next_norms[index])
            for index, (mixer, feed_forward) in enumerate(blocks)
        ]
        self._token_bytes = STREAM_COPIES * hidden_size * builder.dtype.itemsize

    def first_input(self, stream: Tensor) -> Tensor:
        return rms_norm(stream, self._first_norm, self._eps, self._offset)

    def __call__(self, stream: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        return self.top(self.trunk(stream, cos_sin, batch), batch)

    def trunk(self, stream: Tensor, cos_sin: Tensor, batch: Batch) -> Trunk:
        return self._run(slice(-1), self.first_input(stream), stream, cos_sin, batch)

    def top(self, trunk: Trunk, batch: Batch) -> Tensor:
        x, stream, cos_sin = trunk
        return self._run(slice(-1, None), x, stream, cos_sin, batch)[0]

    def fill_cache(self, trunk: Trunk, batch: Batch) -> Tensor:
        (x, _, cos_sin), mixer = trunk, self._layers[-1][0]
        return mixer.fill_cache(x, cos_sin, batch) if isinstance(mixer, Attention) else mixer(x, cos_sin, batch)

    def _run(self, layers: slice, x: Tensor, stream: Tensor, cos_sin: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        for mixer, middle_norm, feed_forward, next_norm in self._layers[layers]:
            x, stream = self._add(stream, middle_norm, mixer, x, cos_sin, batch)
            x, stream = self._add(stream, next_norm, feed_forward, x)
        return x, stream, cos_sin

    def _add(
        self, stream: Tensor, norm: Tensor, block: Attention | DeltaNet | FeedForward, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        """The norm of the stream with the block's output added, and that stream, which may overwrite the old one."""
        alone_and_long = self._ranks == 1 and stream.shape[0] >= _ADDING_ROWS
        if alone_and_long and isinstance(block, Attention | DeltaNet | Mlp) and isinstance(block.out, Dense):
            # The last matmul adds into the stream, so that its output never goes through memory.
            stream.addmm_(block.inner(*inputs), block.out.values.T)
            return rms_norm(stream, norm, self._eps, self._offset), stream
        return add_rms_norm(block(*inputs), stream, norm, self._eps, self._offset)

    def activation_bytes(self, tokens: int) -> int:
        blocks = (block for mixer, _, feed_forward, _ in self._layers for block in (mixer, feed_forward))
        return tokens * self._token_bytes + max(block.activation_bytes(tokens) for block in blocks)
