"""Weight matrices in the form in which they stay in memory, each with its plain dequantisation.

Every tensor here is laid out `[..., outputs, inputs]`, whatever the checkpoint's order was. A leading axis, where
there is one, counts experts.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

FP8_MAX = 448.0
INT4_ZERO = 8
NVFP4_GROUP = 16
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class Weight:
    values: Tensor

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        members = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: member for name, member in members.items() if isinstance(member, Tensor)}

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def expert(self, index: int) -> Self:
        """One matrix of a stack, as a view."""
        return replace(self, **{name: tensor[index] for name, tensor in self.tensors.items()})

    def to(self, device: torch.device | str) -> Self:
        return replace(self, **{name: tensor.to(device) for name, tensor in self.tensors.items()})

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Dense(Weight):
    """Unquantised values, in the activations' dtype."""

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)


@dataclass(frozen=True, eq=False)
class Fp8(Weight):
    """E4M3 values times one float32 scale for each block. The last blocks may be cut short."""

    scales: Tensor
    block_outputs: int
    block_inputs: int

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales.repeat_interleave(self.block_outputs, -2).repeat_interleave(self.block_inputs, -1)
        return (self.values.float() * scales[..., : self.outputs, : self.inputs]).to(dtype)


@dataclass(frozen=True, eq=False)
class Int8(Weight):
    """Signed bytes times a scale in the activations' dtype, one for each output and `group` of inputs."""

    scales: Tensor
    group: int

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        return (self.values * self.scales.float().repeat_interleave(self.group, -1)).to(dtype)


@dataclass(frozen=True, eq=False)
class FourBit(Weight):
    """Codes as `pack_codes` lays them out, and one scale for each output and `group` of inputs."""

    scales: Tensor
    group: int

    @property
    def inputs(self) -> int:
        return self.scales.shape[-1] * self.group

    def _codes(self) -> Tensor:
        quarters = self.values.unflatten(-1, (-1, 1, packing_span(self.inputs) // 4))
        shifts = torch.arange(0, 16, 4, dtype=torch.int16, device=self.values.device)
        return ((quarters >> shifts[:, None]) & 15).flatten(-3)[..., : self.inputs]


@dataclass(frozen=True, eq=False)
class Int4(FourBit):
    """(code - 8) times a scale in the activations' dtype."""

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        return ((self._codes() - INT4_ZERO) * self.scales.float().repeat_interleave(self.group, -1)).to(dtype)


@dataclass(frozen=True, eq=False)
class AsymmetricInt4(Int4):
    """(code - 8 - offset) times the scale, with one int8 offset beside each scale."""

    offsets: Tensor

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        steps = self._codes() - INT4_ZERO - self.offsets.repeat_interleave(self.group, -1)
        return (steps * self.scales.float().repeat_interleave(self.group, -1)).to(dtype)


@dataclass(frozen=True, eq=False)
class Nvfp4(FourBit):
    """E2M1 codes times an E4M3 scale, times a float32 scale `[..., outputs, 1]`.

    A checkpoint has one float32 scale for each matrix. Keeping it by output lets fused matrices differ in it.
    """

    output_scales: Tensor

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        magnitudes = torch.tensor(_E2M1, device=self.values.device)
        values = torch.cat([magnitudes, -magnitudes])[self._codes().int()]
        return (values * self.scales.float().repeat_interleave(self.group, -1) * self.output_scales).to(dtype)


def packing_span(inputs: int) -> int:
    """How many consecutive inputs are packed together. The kernels take one span at a time."""
    return next((span for span in (256, 128) if inputs % span == 0), 64)


def packed_words(inputs: int) -> int:
    """The int16 words that `pack_codes` makes of one output's codes."""
    span = packing_span(inputs)
    return -(-inputs // span) * span // 4


def pack_codes(codes: Tensor) -> Tensor:
    """Packs 4-bit codes `[..., inputs]` into int16 words.

    Nibble q of word j holds input j of the span's quarter q. One shift and one mask of a register then give two
    neighbouring inputs, already where the tensor cores want them.
    """
    inputs = codes.shape[-1]
    padded = torch.nn.functional.pad(codes, (0, packed_words(inputs) * 4 - inputs)).to(torch.uint8)
    first, second, third, fourth = padded.unflatten(-1, (-1, 4, packing_span(inputs) // 4)).unbind(-2)
    return torch.stack([first | second << 4, third | fourth << 4], -1).flatten(-3).view(torch.int16)
