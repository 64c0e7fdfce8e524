"""Random weights in each of the kernels' formats."""

import torch

from inferd_kernels.matmul import AsymmetricInt4, Dense, Fp8, Int4, Int8, Nvfp4
from inferd_kernels.matmul.weights import packed_words
from inferd_kernels.moe import Experts, Mlp

KINDS = ("dense", "fp8", "int8", "int4", "asymmetric int4", "nvfp4")


def random_weight(kind, *shape, dtype=torch.float32, device="cpu", block=None):
    """A weight of `shape` whose products are about as large as their inputs. Its scales differ fourfold."""
    *stack, outputs, inputs = shape

    def scales(*size):
        return torch.empty(*stack, *size, device=device).uniform_(0.4, 1.6) * inputs**-0.5

    if kind == "dense":
        return Dense(torch.empty(shape, dtype=dtype, device=device).normal_(0, inputs**-0.5))
    if kind == "fp8":
        rows, columns = block or (128, 128)
        values = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 64).clamp_(-448, 448)
        return Fp8(
            values.to(torch.float8_e4m3fn), scales(-(-outputs // rows), -(-inputs // columns)) / 64, rows, columns
        )
    if kind == "int8":
        group, values = block or 128, torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
        return Int8(values, (scales(outputs, inputs // group) / 74).to(dtype), group)
    words = torch.randint(-(2**15), 2**15, (*stack, outputs, packed_words(inputs)), dtype=torch.int16, device=device)
    if kind.endswith("int4"):
        group = block or 128
        steps = (scales(outputs, inputs // group) / 4).to(dtype)
        if kind == "int4":
            return Int4(words, steps, group)
        return AsymmetricInt4(words, steps * 0.7, group, torch.randint_like(steps, -8, 8, dtype=torch.int8))
    fine = (scales(outputs, inputs // 16) * inputs**0.5 * 64).to(torch.float8_e4m3fn)
    return Nvfp4(words, fine, 16, scales(outputs, 1) / 192)


def relative_error(actual, expected):
    """The largest of the rows' relative errors, so that one bad row among many shows. NaN fails any comparison."""
    assert actual.shape == expected.shape
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def random_experts(kind, count, top_k, hidden, width, shared=None, block=None, **options):
    """Qwen's block if `shared` names the shared expert's format, otherwise Gemma's."""

    def mlp(kind, *stack):
        return Mlp(
            random_weight(kind, *stack, 2 * width, hidden, block=block, **options),
            random_weight(kind, *stack, hidden, width, block=block, **options),
        )

    routed = mlp(kind, count)
    if shared:
        return Experts(routed, top_k, "silu", shared=mlp(shared))
    return Experts(routed, top_k, "gelu_tanh", scales=torch.rand(count, device=routed.down.values.device) + 0.5)
