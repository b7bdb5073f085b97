"""Softmax bookkeeping shared by the CuTe DSL kernels. Four neighbouring lanes hold a row of queries or scores."""

import functools
import math
import operator

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from fi_attention.gqa.kernels.work import TANH_REACH, TANH_SERIES
from fi_core.kernels.cute_parts import compute, pack_pair, widen_fp8

# A row keeps its old maximum until a score tops it by this much, in base 2. Weights then stay under 256, which 16 bits
# hold as precisely as any other, and most steps need not rescale the output.
SLACK = 8.0


def choose(condition, if_true, if_false):
    return Float32(cutlass.select_(condition, Float32(if_true), Float32(if_false)))


def exp2(x):
    return cute.math.exp2(x, fastmath=True)


def tanh(x, is_precise):
    """The hardware's has 16 good bits: enough for a 16-bit output, but not for an fp32 log-sum-exp."""
    if not is_precise:
        return cute.math.tanh(x, fastmath=True)
    square = x * x
    series = x + x * square * (TANH_SERIES[0] + square * (TANH_SERIES[1] + square * TANH_SERIES[2]))
    return choose(square < TANH_REACH, series, 1 - 2 * cute.arch.rcp_approx(exp2(x * (2 * math.log2(math.e))) + 1))


def finite_or_zero(peak):
    """What to subtract from scores. With -inf, a row that has seen no key would become NaN."""
    return choose(peak == -math.inf, 0.0, peak)


def across(lanes, value, combine=operator.add):
    return cute.arch.warp_reduction(value, combine, threads_in_group=lanes)


def close_row(peak, total):
    """A finished row's log-sum-exp, and the factor that normalises its output."""
    return peak + cute.math.log2(total, fastmath=True), cute.arch.rcp_approx(choose(total == 0.0, 1.0, total))


def close_piece_row(scoring, q_head, has_sinks, peak, total):
    """`close_row` with the head's sink, and with the output scale in the factor."""
    factor = scaled(scoring.out_scale, scoring.device_out_scale)
    if scoring.sinks is not None:
        sink = choose(has_sinks, scoring.sinks[q_head] * math.log2(math.e), -math.inf)
        top = cute.arch.fmax(peak, sink)
        decay = exp2(peak - finite_or_zero(top))
        peak, total, factor = top, total * decay + exp2(sink - finite_or_zero(top)), factor * decay
    log_sum, inverse = close_row(peak, total)
    return log_sum, factor * inverse


def scaled(value, device_factor):
    return value if device_factor is None else value * device_factor[0]


def place_of(row, q_first, head, group):
    """A tile's rows are (query, head in the group) pairs. Returns the row's index into q, out and lse."""
    return q_first + Int32(Uint32(row) // group), head * group + Int32(Uint32(row) % group)


def product_dtype(k):
    """FP8 becomes fp16 in one instruction, and bf16 in four. So with an FP8 cache it is the queries that change."""
    return cutlass.Float16 if k.element_type.width == 8 else k.element_type


def queries_as_fp16(dtype, words):
    """A lane's words of a row of queries, in fp16, and the power of two by which their scores must be multiplied."""
    if dtype.width == 8:
        return widen_fp8(dtype, words), 1.0
    if dtype is cutlass.Float16:
        return words, 1.0
    up, down = fp16_factors(words)
    return [scaled_to_fp16(word, up) for word in words], down


def fp16_factors(words):
    """For a lane's words of a row of bf16: the power of two that brings the row into fp16, and its inverse."""
    pair = functools.reduce(functools.partial(compute, "max.xorsign.abs.bf16x2"), words)
    exponent = across(4, cutlass.max(cutlass.max(pair >> 7 & 255, pair >> 23 & 255), 15), cutlass.max)
    # The row's largest value moves to fp16's top, which leaves 28 powers of two in which the others are exact.
    return [((127 + sign * (141 - exponent)) << 23).bitcast(Float32) for sign in (1, -1)]


def scaled_to_fp16(word, factor):
    return pack_pair(cutlass.Float16, *(half.bitcast(Float32) * factor for half in (word << 16, word & -65536)))
