"""Each row's position, and the cosines and sines that follow from it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_attention.kv_cache.kernels.slots import find_request
from fi_core.kernels import parts
from fi_core.kernels.parts import at


class Frequencies(NamedTuple):
    """The bits of fp64 numbers. With `f = ratio ** i`, pair `i` makes `f * (base + gain * m)` turns a position.

    `m` is `slope * f + bias`, clamped to 0..1. Only Llama 3.1 has it.
    """

    ratio: Any
    base: Any
    gain: Any
    slope: Any
    bias: Any


class Angles(NamedTuple):
    positions: Any  # of each token or, with `indptr`, of each request's first token
    indptr: Any
    table: Any  # None if the angles are computed
    frequencies: Any


@triton.jit
def load_position(angles, token, is_token, tokens):
    if angles.indptr is None:
        position = tl.load(at(angles.positions, (token,)), is_token, 0)
    else:
        position = _position_in_request(angles.indptr, angles.positions, token, is_token, tokens)
    return position


@triton.jit
def _position_in_request(indptr, offsets, token, is_token, tokens):
    """A token of no request gets position 0, which turns nothing."""
    requests = offsets.shape[0]
    # Where requests are equally long, as in decoding, this guess is right, and the search loads nothing.
    guess = ((token + 0.5) * (requests / tokens)).to(tl.int32)
    has_guess = is_token & (guess < requests)
    first = tl.load(at(indptr, (guess,)), has_guess, 0)
    end = tl.load(at(indptr, (guess + 1,)), has_guess, 0)
    offset = tl.load(at(offsets, (guess,)), has_guess, 0)
    is_guessed = (first <= token) & (token < end)
    request, found_first, is_found = find_request(indptr, token, is_token & ~is_guessed)
    first = tl.where(is_found, found_first, first)
    offset = tl.load(at(offsets, (request,)), is_found, offset)
    return tl.where(is_guessed | is_found, offset.to(tl.int64) + (token - first), 0)


@triton.jit
def cos_sin(angles, position, HALF: tl.constexpr):
    """`[rows, pairs]` cosines and sines, and which positions are outside the table. Those rows are NaN."""
    PAIRS: tl.constexpr = triton.next_power_of_2(HALF)
    pairs = tl.arange(0, PAIRS)[None, :]
    if angles.table is None:
        # In fp32, an angle at position 100,000 would be off by up to 0.01. So whole turns come off in fp64.
        turns = position.to(tl.float64) * _turns_a_position(angles.frequencies, pairs)
        angle = (turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586
        if parts.ARCH > 0:  # within half a turn of 0, the hardware's are good to 2^-20
            cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=r,r", [angle], tl.float32, True, 1)
            sin = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=r,r", [angle], tl.float32, True, 1)
        else:
            cos, sin = tl.cos(angle), tl.sin(angle)
        is_bad = tl.zeros(position.shape, tl.int1)
    else:
        is_bad = (position < 0) | (position >= angles.table.shape[0])
        inside = ~is_bad & (pairs < HALF)
        cos = tl.load(at(angles.table, (position, pairs)), inside, float("nan")).to(tl.float32)
        sin = tl.load(at(angles.table, (position, pairs + HALF)), inside, float("nan")).to(tl.float32)
    return cos, sin, is_bad


@triton.jit
def _turns_a_position(frequencies, pairs):
    f = _power(_fp64(frequencies.ratio), pairs, pairs.shape[1])
    factor = _fp64(frequencies.base)
    if frequencies.gain is not None:
        m = f * _fp64(frequencies.slope) + _fp64(frequencies.bias)
        factor += _fp64(frequencies.gain) * tl.where(m < 0, 0, tl.where(m > 1, 1, m))
    return f * factor


@triton.jit
def _power(base, exponents, LIMIT: tl.constexpr):
    """By squaring, with the high bits first: a thread's exponents share those, and its low bits are constants."""
    if LIMIT == 1:
        power = tl.full(exponents.shape, 1, tl.float64)
    else:
        power = _power(base * base, exponents >> 1, LIMIT // 2) * tl.where(exponents & 1 == 1, base, 1)
    return power


@triton.jit
def _fp64(bits):
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True)
