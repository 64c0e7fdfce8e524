"""A dense gate and up projection of a long chunk on Hopper, with the activation in the epilogue.

The product alone is as fast as cuBLAS's. It saves writing both halves to memory and reading them again.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from inferd_kernels.card import card_of
from inferd_kernels.matmul.plain import Activation
from inferd_kernels.matmul.product import activate

_ROWS, _WIDTH, _INPUTS = 128, 128, 64
_PATCH = 16
"""Programs that run together cover so many row tiles, so that both operands are reused from L2."""
_LEAST_ROWS, _LEAST_WIDTH = 2048, 4096
"""With fewer tiles, the multiprocessors that idle in the last wave cost more than is saved."""


@triton.jit(do_not_specialize=["row_tiles"])
def _large_gated_kernel(
    x: tl.tensor_descriptor,
    halves: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    row_tiles: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    PATCH: tl.constexpr,
    BLOCKS: tl.constexpr,
    STEPS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    # Flattened, a tile's first loads are under way during the epilogue of the one before.
    for number in tl.range(tl.program_id(0), row_tiles * BLOCKS, PROGRAMS, flatten=True):
        patch, in_patch = number // (PATCH * BLOCKS), number % (PATCH * BLOCKS)
        height = tl.minimum(row_tiles - PATCH * patch, PATCH)
        row, column = (PATCH * patch + in_patch % height) * ROWS, in_patch // height * WIDTH
        total = tl.zeros((ROWS, 2 * WIDTH), tl.float32)
        for step in range(STEPS):
            weights = halves.load([0, column, step * INPUTS]).reshape(2 * WIDTH, INPUTS)
            total = tl.dot(x.load([row, step * INPUTS]), weights.T, total)
        gate, up = total.reshape(ROWS, 2, WIDTH).permute(0, 2, 1).split()
        out.store([row, column], (activate(gate, ACTIVATION) * up).to(out.dtype))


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
    """Each program takes tiles until none is left. Edges need no masks, since a descriptor knows its bounds."""
    halves = gate_up.unflatten(0, (2, -1))
    (rows, inputs), width = x.shape, halves.shape[1]
    out = x.new_empty(rows, width)
    _large_gated_kernel[(programs,)](
        TensorDescriptor.from_tensor(x, [_ROWS, _INPUTS]),
        TensorDescriptor.from_tensor(halves, [2, _WIDTH, _INPUTS]),
        TensorDescriptor.from_tensor(out, [_ROWS, _WIDTH]),
        -(-rows // _ROWS), _ROWS, _WIDTH, _INPUTS, _PATCH,
        -(-width // _WIDTH), -(-inputs // _INPUTS), programs, activation, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
