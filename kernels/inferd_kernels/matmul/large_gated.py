"""A dense gate and up projection of a long chunk on Hopper, with the activation in the epilogue.

The product alone is as fast as cuBLAS's. It saves writing both halves to memory and reading them again.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from inferd_kernels.card import card_of
from inferd_kernels.matmul.plain import Activation
from inferd_kernels.matmul.product import activate

_ROWS, _WIDTH, _INPUTS = 128, 128, 64
_LEAST_ROWS, _LEAST_WIDTH = 1024, 4096
"""With fewer tiles, the multiprocessors that idle in the last wave cost more than is saved."""


class _Sizes(NamedTuple):
    blocks: int
    """Tiles across the output's width."""
    steps: int
    programs: int
    width: int = _WIDTH
    patch: int = 16
    """Programs that run together cover so many row tiles, so that both operands are reused from L2."""


@triton.jit
def _tile(
    x: tl.tensor_descriptor,
    halves: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    number: int,
    offset: int,
    row_tiles: int,
    SIZES: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """As many columns as a block of `out` has, from `offset` within the tile of this number."""
    rows: tl.constexpr = out.block_shape[0]
    width: tl.constexpr = out.block_shape[1]
    inputs: tl.constexpr = x.block_shape[1]
    patch, in_patch = number // (SIZES.patch * SIZES.blocks), number % (SIZES.patch * SIZES.blocks)
    height = tl.minimum(row_tiles - SIZES.patch * patch, SIZES.patch)
    row, column = (SIZES.patch * patch + in_patch % height) * rows, in_patch // height * SIZES.width + offset
    total = tl.zeros((rows, 2 * width), tl.float32)
    for step in range(SIZES.steps):
        weights = halves.load([0, column, step * inputs]).reshape(2 * width, inputs)
        total = tl.dot(x.load([row, step * inputs]), weights.T, total)
    gate, up = total.reshape(rows, 2, width).permute(0, 2, 1).split()
    out.store([row, column], (activate(gate, ACTIVATION) * up).to(out.dtype))


@triton.jit(do_not_specialize=["row_tiles", "whole_tiles"])
def _large_gated_kernel(
    x: tl.tensor_descriptor,
    halves: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    narrow_halves: tl.tensor_descriptor,
    narrow_out: tl.tensor_descriptor,
    row_tiles: int,
    whole_tiles: int,
    SIZES: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    # Flattened, a tile's first loads are under way during the epilogue of the one before.
    for number in tl.range(program, whole_tiles, SIZES.programs, flatten=True):
        _tile(x, halves, out, number, 0, row_tiles, SIZES, ACTIVATION)
    shared = whole_tiles + program // 2
    if shared < row_tiles * SIZES.blocks:
        _tile(x, narrow_halves, narrow_out, shared, program % 2 * (SIZES.width // 2), row_tiles, SIZES, ACTIVATION)


def suits(x: Tensor, gate_up: Tensor) -> bool:
    """The tensor memory accelerator takes addresses and strides that are multiples of 16 bytes."""
    width, inputs = gate_up.shape[0] // 2, gate_up.shape[1]
    return (
        x.shape[0] >= _LEAST_ROWS
        and width >= _LEAST_WIDTH
        and x.dtype.itemsize == 2
        and (width | inputs | x.stride(0)) % 8 == (x.data_ptr() | gate_up.data_ptr()) % 16 == 0
        and gate_up.is_contiguous()
        and card_of(x.device).fuses_long_gates
    )


def launch(x: Tensor, gate_up: Tensor, activation: Activation, programs: int) -> Tensor:
    """Each program takes tiles until none is left. In a last wave that is at most half full, two share each tile.

    Edges need no masks, since a descriptor knows its bounds.
    """
    halves = gate_up.unflatten(0, (2, -1))
    (rows, inputs), width = x.shape, halves.shape[1]
    out = x.new_empty(rows, width)
    row_tiles, sizes = -(-rows // _ROWS), _Sizes(-(-width // _WIDTH), -(-inputs // _INPUTS), programs)
    tiles = row_tiles * sizes.blocks
    whole_tiles = tiles - tiles % programs if 2 * (tiles % programs) <= programs else tiles
    descriptors = [TensorDescriptor.from_tensor(x, [_ROWS, _INPUTS])]
    for columns in (_WIDTH, _WIDTH // 2):
        descriptors.append(TensorDescriptor.from_tensor(halves, [2, columns, _INPUTS]))
        descriptors.append(TensorDescriptor.from_tensor(out, [_ROWS, columns]))
    _large_gated_kernel[(programs,)](*descriptors, row_tiles, whole_tiles, sizes, activation, num_warps=8, num_stages=3)
    return out
