"""Number formats in Triton. Before sm_89 it has no e4m3, so there kernels get such tensors as bytes."""

import triton
import triton.language as tl

from fi_core.kernels import parts


@triton.jit
def widen(x, dtype: tl.constexpr):
    """Convert values of any float format to a wider one, exactly."""
    if x.dtype == tl.uint8:
        code = x.to(tl.uint16)
        half = (((code & 0x80) << 8) | ((code & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256
        x = tl.where(code & 0x7F == 0x7F, float("nan"), half).to(tl.float16)
    elif x.dtype == tl.float8e5:
        x = (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif x.dtype == tl.float8e4nv:
        x = x.to(tl.float16)
    return x.to(dtype)


@triton.jit
def narrow(x, tensor):
    """Round fp32 values for storing in `tensor`, to nearest even. FP8 saturates."""
    DTYPE: tl.constexpr = tensor.ptr.dtype.element_ty
    if DTYPE.primitive_bitwidth == 8:
        x = encode_fp8(x, 57344.0 if tl.float8e5 == DTYPE else 448.0).to(DTYPE, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def encode_fp8(x, MOST: tl.constexpr):
    """The bytes of fp32 values, rounded to nearest even and saturated at `MOST`: 448 for e4m3, or 57344 for e5m2."""
    if parts.ARCH >= 90:  # for sm_89, Triton would round to fp16 first
        code = x.to(tl.float8e4nv if MOST == 448 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        BITS: tl.constexpr = 3 if MOST == 448 else 2
        LEAST: tl.constexpr = 121 if MOST == 448 else 113  # fp32's exponent field for the least normal number
        size = tl.minimum(tl.abs(x), MOST)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, LEAST)
        # Adding a number this much larger leaves BITS bits after the point, rounded by the hardware.
        large = (exponent + 23 - BITS) << 23
        steps = (size + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
        code = (((exponent - LEAST) << BITS) + steps) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)
        code = tl.where(x != x, 0x7F, code).to(tl.uint8)
    return code


@triton.jit
def decode_e2m1(codes):
    """The fp32 value of the low four bits of each integer. Higher bits are ignored."""
    # With the sign in place and the rest at the bottom of the exponent, a code is its value times 2^-126.
    bits = (codes.to(tl.int32) << 28 >> 6) & -0x7E400000
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def decode_fp4(data):
    """Bytes `[.., n]` as fp32 values `[.., 2 n]`."""
    return tl.interleave(decode_e2m1(data), decode_e2m1(data >> 4))


@triton.jit
def decode_scales(scales, FORMAT: tl.constexpr):
    """Block scales in fp32, from bytes or from fp32."""
    if FORMAT == "nvfp4":
        if parts.ARCH >= 89:
            scales = scales.to(tl.float8e4nv, bitcast=True)
        scales = widen(scales, tl.float32)
    elif scales.dtype == tl.uint8:
        # One bit under the exponent makes 2^-127 of byte 0, and NaN of byte 255.
        bits = scales.to(tl.int32) << 23
        scales = tl.where((scales == 0) | (scales == 255), bits | 1 << 22, bits).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def scale_offset(row, column, padded_columns, LAYOUT: tl.constexpr):
    """The 64-bit offset of a scale in a tiled matrix. `row` and `column` broadcast, and are not negative."""
    if LAYOUT == "8x4":
        first_row, within = row & -8, (column >> 2) * 32 + (row & 7) * 4
    else:
        first_row, within = row & -128, (column >> 2) * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4
    return tl.cast(first_row, tl.int64) * padded_columns + (within + (column & 3))
