"""Arithmetic within a warp.

A *key* is an Int32 in the order of a float, so that it reduces in one instruction and can be cut into bins.
"""

import functools
import math

import cutlass
from cutlass import Float32, Int32, cute

from fi_core.kernels.cute_parts import compute, pick

BEYOND = 2**31 - 1  # above every key and index
MINUS_INFINITY = -0x7F800000  # as a key


def key_of(value):
    bits = value.bitcast(Int32)
    return ((bits & BEYOND) ^ (bits >> 31)) - (bits >> 31)


def value_of(key):
    return pick(key < 0, -key | -(2**31), key).bitcast(Float32)


def choose(condition, if_true, if_false):
    """A Float32, with no branch."""
    return Float32(cutlass.select_(condition, Float32(if_true), Float32(if_false)))


def approximate(function, value):
    instruction = f"{function}.approx.ftz.f32 {{$w0}}, {{$r0}};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Float32], read_only_args=[value], has_side_effects=False)


def inverse(value):
    """To one bit, and exact for powers of two. A division would be a call, which costs registers."""
    return approximate("rcp", value)


def largest(values):
    """NaN is passed over."""
    return functools.reduce(cute.arch.fmax, values, Float32(-math.inf))


def add(values):
    return values[0] if len(values) == 1 else add(values[::2]) + add(values[1::2])


def across_lanes(operation, value):
    """The "add", "min" or "max" of an Int32, in every lane."""
    return compute(f"redux.sync.{operation}.s32", value, -1)


def sum_of_lanes(value):
    """Of a Float32. Every lane gets the same bits."""
    for distance in (1, 2, 4, 8, 16):
        value += cute.arch.shuffle_sync_bfly(value, distance)
    return value


@cute.jit
def if_any_lane(condition, action: cutlass.Constexpr, *arguments):
    if cute.arch.vote_any_sync(condition):
        action(*arguments)


@cute.jit
def float_if(condition, compute_it: cutlass.Constexpr):
    """Or else 0, without computing it."""
    value = Float32(0)
    if condition:
        value = compute_it()
    return value


def lowest_bit(word):
    return compute("clz.b32", compute("brev.b32", word))


def highest_bit(word):
    return compute("bfind.u32", word)


def best_of(scores, labels):
    """The highest of all lanes' Int32 `scores`, and the lowest label that has it."""
    best = across_lanes("max", functools.reduce(cutlass.max, scores))
    holders = [pick(score == best, label, BEYOND) for score, label in zip(scores, labels, strict=True)]
    return best, across_lanes("min", functools.reduce(cutlass.min, holders))
