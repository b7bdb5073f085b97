"""The step that quantises blocks, for any Triton kernel that holds fp32 values. It has the bits of formats.py.

A GPU has time for about twenty instructions for each element that it reads, so nothing here divides by element.
"""

import triton
import triton.language as tl

from fi_core.kernels import parts
from fi_core.kernels.formats import decode_scales, encode_fp8


@triton.jit
def quantize_blocks(x, global_scale, FORMAT: tl.constexpr, MOST: tl.constexpr, BLOCK: tl.constexpr):
    """Quantise `x [runs, size]`, in which `BLOCK // size` adjacent runs share a scale. Only NVFP4 reads `global_scale`.

    `MOST` is the largest value of a code: 6, 448 or 57344. Returns the data's bytes, `[runs, size]` or half as wide for
    FP4, and each run's scale.
    """
    largest = _run_maxima(tl.abs(x))
    SHARING: tl.constexpr = BLOCK // x.shape[1]
    if SHARING > 1:
        of_runs = tl.reshape(_bits(largest), (x.shape[0] // SHARING, SHARING))  # as an integer, NaN is the largest
        of_blocks = tl.max(of_runs, 1, keep_dims=True).to(tl.float32, bitcast=True)
        largest = tl.reshape(tl.broadcast_to(of_blocks, of_runs.shape), largest.shape)
    is_finite = largest < float("inf")
    if FORMAT == "nvfp4":
        wanted = tl.minimum(largest * global_scale, 448 * MOST, propagate_nan=tl.PropagateNan.ALL)
        scales = encode_fp8(_divide_by_short(wanted, tl.full((1,), MOST, tl.float32)), 448.0)
        scales = tl.where(is_finite, tl.where(largest == 0, 0, scales), 0x7F).to(tl.uint8)
        divisor = decode_scales(scales, FORMAT)
        scaled = x * tl.where(divisor == 0, 0, global_scale)[:, None]
        values = _divide_by_short(scaled, tl.where(divisor == 0, 1, divisor)[:, None])
    elif FORMAT == "mxfp4" or FORMAT == "mxfp8":
        above = _bits(largest) - _bits(tl.full((1,), MOST, tl.float32))
        exponent = tl.maximum(((above + 0x7FFFFF) >> 23) + 127, 0)
        scales = tl.where(is_finite, exponent, 255).to(tl.uint8)
        values = x * tl.where(is_finite, ((254 - exponent) << 23).to(tl.float32, bitcast=True), float("nan"))[:, None]
    else:
        scales = tl.where(is_finite, tl.div_rn(largest, tl.full((1,), MOST, tl.float32)), float("nan"))
        lift = tl.where(scales < 2.0**-64, 2.0**64, 1.0)  # keeps the reciprocal and the remainders in range
        divisor = scales * lift
        values = _divide(x * lift[:, None], divisor[:, None], tl.where(divisor == 0, 0, reciprocal(divisor))[:, None])
    if MOST == 6:
        data = _encode_fp4(values, x)
    else:
        data = encode_fp8(values, MOST)
    return data, scales


@triton.jit
def quantize_tensor(x, global_scale, MOST: tl.constexpr):
    """The FP8 bytes of `x * global_scale`. Adding `x * 0` turns infinity into NaN, where it would saturate."""
    return encode_fp8(x * global_scale + x * 0.0, MOST)


@triton.jit
def reciprocal(x):
    return tl.div_rn(tl.full(x.shape, 1, tl.float32), x)


@triton.jit
def to_fp32(x):
    """As `x.to(tl.float32)`, in a third fewer instructions for bf16."""
    if parts.ARCH > 0 and x.dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;", "=r,=r,r", [x], tl.float32, True, 2
        )
    return x.to(tl.float32)


@triton.jit
def _bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _pairs(x):
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _run_maxima(x):
    """NaN wins. A fixed tree, since Triton computes a reduction again for each layout that wants it."""
    if x.shape[1] == 1:
        largest = tl.reshape(x, (x.shape[0],))
    else:
        even, odd = _pairs(x)
        largest = _run_maxima(tl.maximum(even, odd, propagate_nan=tl.PropagateNan.ALL))
    return largest


@triton.jit
def _fused(a, b, c):
    if parts.ARCH:
        result = tl.fma(a, b, c)
    else:  # The interpreter's is not fused. What an fp64 sum loses must still break a tie.
        product = a.to(tl.float64) * b
        total = product + c
        lost, nudge = product - (total - c), tl.abs(total) * 2.0**-52
        result = tl.where(lost > 0, total + nudge, tl.where(lost < 0, total - nudge, total)).to(tl.float32)
    return result


@triton.jit
def _divide(x, divisor, inverse):
    """The rounded quotient, by one correction of `x * inverse` (Markstein's). Zero keeps its sign."""
    guess = x * inverse
    return _fused(_fused(guess, divisor, x * -1.0), inverse * -1.0, guess)


@triton.jit
def _divide_by_short(x, divisor):
    """The rounded quotient, for a divisor of four bits. It is never near a tie, so a two-part reciprocal will do."""
    high = 1 / divisor
    low = _fused(high, divisor * -1.0, 1.0) * high
    return _fused(x, high, x * low)


@triton.jit
def _encode_fp4(values, signs):
    """Bytes that hold the e2m1 codes of `values`, with the signs of `signs`. NaN gets the largest code."""
    # A code is the least of 2 v, v + 2, v / 2 + 4 and 7. Adding 2^23 rounds each into the low bits, ties to even.
    size = tl.abs(values)
    least = tl.minimum(_bits(size * 2 + 2.0**23), _bits(size + (2.0**23 + 2)))
    least = tl.minimum(least, tl.minimum(_bits(size * 0.5 + (2.0**23 + 4)), 0x4B000007))
    codes = least | (_bits(signs) >> 28 & 8)
    low, high = _pairs(codes)
    return (low + 16 * high).to(tl.uint8)
