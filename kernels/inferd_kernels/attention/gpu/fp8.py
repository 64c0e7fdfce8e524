"""float8_e4m3fn pages, handled as bytes, since Triton has no such type before sm_89."""

import triton
import triton.language as tl


@triton.jit
def to_page(x: tl.tensor, page_type: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the pages' type: for bytes, to the nearest even E4M3 value, saturating at 448."""
    if page_type == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # Floats near 2**14 are 2**-9 apart, as E4M3's subnormals are, so the addition does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    else:
        return x.to(page_type)


@triton.jit
def from_page(x: tl.tensor, dtype: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Widens what a page holds to `dtype`, exactly."""
    if x.dtype != tl.uint8:
        return x
    elif NATIVE_FP8:
        return x.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # The same exponent and mantissa in a float16 give 2**-8 of the value, subnormals included.
        bits = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        return (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0).to(dtype)
