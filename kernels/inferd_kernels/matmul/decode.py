"""Device functions that turn stored bits into numbers.

All of them move bits into a wider float and fix the exponent's bias with one multiplication. That needs no FP8
hardware, and is faster than Hopper's conversion instructions. bfloat16 has PTX, which handles two numbers in each
instruction; other dtypes go through float16.
"""

import triton
import triton.language as tl


@triton.jit
def decode_e4m3(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`codes` are int8."""
    if DTYPE.is_bf16() and codes.numel >= 4:
        # prmt sign-extends two bytes. 0x7b80 is 2^120, and adding 0x8000 (-0) makes the fma a multiplication.
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, bias, zero;
            mov.b32 bias, 0x7b807b80; mov.b32 zero, 0x80008000;
            prmt.b32 low, $2, 0, 0x9180; prmt.b32 high, $2, 0, 0xb3a2;
            shl.b32 low, low, 4; shl.b32 high, high, 4;
            and.b32 low, low, 0x87f087f0; and.b32 high, high, 0x87f087f0;
            fma.rn.bf16x2 $0, low, bias, zero; fma.rn.bf16x2 $1, high, bias, zero;
            }""",
            "=r,=r,r",
            [codes],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    else:
        bits = (codes.to(tl.int32) << 7) & 0xBF80
        values = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(DTYPE)
    return values


@triton.jit
def decode_int4(words: tl.tensor, QUARTER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One nibble of each int16 word, less 8."""
    if DTYPE.is_bf16():
        # 0x4300 | code is 128 + code; 0xc308 is -136.
        values = tl.inline_asm_elementwise(
            f"""{{
            .reg .b32 code, one, zero_point;
            mov.b32 one, 0x3f803f80; mov.b32 zero_point, 0xc308c308;
            shr.b32 code, $1, {4 * QUARTER};
            lop3.b32 code, code, 0x000f000f, 0x43004300, 0xea;
            fma.rn.bf16x2 $0, code, one, zero_point;
            }}""",
            "=r,r",
            [words],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        values = (((words >> (4 * QUARTER)) & 15) - 8).to(DTYPE)
    return values


@triton.jit
def decode_e2m1(words: tl.tensor, QUARTER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One nibble of each int16 word, as a 4-bit float."""
    if DTYPE.is_bf16():
        # 0x7e80 is 2^126.
        values = tl.inline_asm_elementwise(
            f"""{{
            .reg .b32 sign, rest, bias, zero;
            mov.b32 bias, 0x7e807e80; mov.b32 zero, 0x80008000;
            shl.b32 sign, $1, {12 - 4 * QUARTER};
            shr.b32 rest, sign, 6;
            and.b32 sign, sign, 0x80008000;
            lop3.b32 rest, rest, 0x01c001c0, sign, 0xea;
            fma.rn.bf16x2 $0, rest, bias, zero;
            }}""",
            "=r,r",
            [words],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        code = words.to(tl.int32) >> (4 * QUARTER)
        bits = ((code & 8) << 12) | ((code & 7) << 9)
        values = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 16384).to(DTYPE)
    return values
