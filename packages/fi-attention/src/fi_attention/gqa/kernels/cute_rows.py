"""Softmax bookkeeping shared by the CuTe DSL kernels. Four neighbouring lanes hold a row of scores."""

import math
import operator

import cutlass
from cutlass import Float32, Int32, Uint32, cute

# A row keeps its old maximum until a score tops it by this much, in base 2. Weights then stay under 256, which 16 bits
# hold as precisely as any other, and most steps need not rescale the output.
SLACK = 8.0


def choose(condition, if_true, if_false):
    return Float32(cutlass.select_(condition, Float32(if_true), Float32(if_false)))


def exp2(x):
    return cute.math.exp2(x, fastmath=True)


def finite_or_zero(peak):
    """What to subtract from scores. With -inf, a row that has seen no key would become NaN."""
    return choose(peak == -math.inf, 0.0, peak)


def across(lanes, value, combine=operator.add):
    return cute.arch.warp_reduction(value, combine, threads_in_group=lanes)


def close_row(peak, total):
    """A finished row's log-sum-exp, and the factor that normalises its output."""
    return peak + cute.math.log2(total, fastmath=True), cute.arch.rcp_approx(choose(total == 0.0, 1.0, total))


def place_of(row, q_first, head, group):
    """A tile's rows are (query, head in the group) pairs. Returns the row's index into q, out and lse."""
    return q_first + Int32(Uint32(row) // group), head * group + Int32(Uint32(row) % group)
