"""Exact selection from a list of any length by one program, without sorting.

Values are compared as keys: int32 numbers in the same order, which can be bisected and reduce in one instruction.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

THREADS = tl.constexpr(256)  # in a program
DEAD = tl.constexpr(-0x7F800000)  # the key of -inf, of NaN, and of the places past a list's end
BEYOND = tl.constexpr(2**31 - 1)  # above every key and place


class Row(NamedTuple):
    ptr: Any
    stride: Any
    width: Any
    mask: Any = None  # points to int32 words, whose clear bits make values dead
    mask_stride: Any = None


class Entries(NamedTuple):
    """`count` values of `row`, in its order: all of them, or the runs of `run` values whose numbers lie at `runs`.

    A pass over them takes as many at a time as there are `lanes`.
    """

    row: Row
    runs: Any
    run: Any
    count: Any
    lanes: Any


@triton.jit
def key_of(value):
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value > float("-inf"), tl.where(bits < 0, -(bits & BEYOND), bits), DEAD)


@triton.jit
def value_of(key):
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _columns_at(entries, places, inside):
    if entries.runs is None:
        return places
    else:
        return tl.load(entries.runs + places // entries.run, inside, 0) * entries.run + places % entries.run


@triton.jit
def read(entries, places):
    """The keys at these places of the list, and their columns in its row."""
    row, inside = entries.row, places < entries.count
    columns = _columns_at(entries, places, inside)
    inside &= columns < row.width
    values = tl.load(row.ptr + columns.to(tl.int64) * row.stride, inside, float("-inf"))
    keys = key_of(values.to(tl.float32))
    if row.mask is not None:
        words = tl.load(row.mask + (columns >> 5).to(tl.int64) * row.mask_stride, inside, 0)
        keys = tl.where((words >> (columns & 31)) & 1 != 0, keys, DEAD)
    return keys, columns


@triton.constexpr_function
def stages(lanes):
    """Only the lists that take wide tiles are long enough to gain from loading ahead."""
    return 5 if lanes > THREADS.value else 1


@triton.jit
def _split_at(entries, pivot):
    """How many keys reach `pivot`, and the nearest key on either side of it."""
    LANES: tl.constexpr = entries.lanes.shape[0]
    reaching = tl.zeros((LANES,), tl.int32)
    least_reaching = tl.full((LANES,), BEYOND, tl.int32)
    largest_short = tl.full((LANES,), DEAD, tl.int32)
    for start in tl.range(0, entries.count, LANES, num_stages=stages(LANES)):
        keys, _ = read(entries, start + entries.lanes)
        reaching += (keys >= pivot).to(tl.int32)
        least_reaching = tl.minimum(least_reaching, tl.where(keys >= pivot, keys, BEYOND))
        largest_short = tl.maximum(largest_short, tl.where(keys >= pivot, DEAD, keys))
    return tl.sum(reaching), tl.min(least_reaching), tl.max(largest_short)


@triton.jit
def bisect(entries, k, slack, low, high):
    """A cut that `k` to `k + slack` keys reach or, where ties allow none, the k-th largest key.

    `low` and `high` must bracket that key. Also returns how many keys reach the cut and, for a tie, how many exceed it.
    """
    reaching, exceeding = tl.cast(entries.count, tl.int32), tl.cast(0, tl.int32)
    while (low < high) & (reaching > k + slack):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        count, least_reaching, largest_short = _split_at(entries, middle)
        # Moving the ends to keys that occur closes in on a tie in a few passes, not 32.
        if count >= k:
            low, reaching = least_reaching, count
        else:
            high, exceeding = largest_short, count
    return low, reaching, exceeding


@triton.jit
def top_k_cut(entries, k, low, high):
    """The `k` largest entries, earlier ones first: those above the returned key, or at it before the returned place."""
    cut, reaching, taken = bisect(entries, k, 0, low, high)
    end = tl.where(reaching > k, 0, BEYOND)
    while (end < entries.count) & (taken < k):
        keys, _ = read(entries, end + entries.lanes)
        tied = (keys == cut).to(tl.int32)
        end += tl.sum((taken + tl.cumsum(tied) - tied < k).to(tl.int32))
        taken += tl.sum(tied)
    return cut, end


@triton.jit
def _lowest_bit(words):
    """Its position, read from the exponent of the bit as a float."""
    return ((words & -words).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def collect(entries, cut, target, capacity):
    """Write the columns whose keys reach `cut` to `target`, in order. Returns how many, or more than `capacity`.

    Few do, so each thread packs its share of a tile into the bits of one word and visits only those that are set.
    """
    BITS: tl.constexpr = entries.lanes.shape[0] // THREADS
    tl.static_assert(BITS <= 16)
    start, found = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    while (start < entries.count) & (found <= capacity):
        keys, _columns = read(entries, tl.multiple_of(start, entries.lanes.shape[0]) + entries.lanes)
        # One sum gives the bits, in the low half, and their count.
        both = tl.sum(tl.where(keys >= cut, (1 << entries.lanes % BITS) + 0x10000, 0).reshape(THREADS, BITS), 1)
        words, counts = both & 0xFFFF, both >> 16
        slots = found + tl.cumsum(counts) - counts
        for nth in range(tl.max(counts)):
            columns = _columns_at(entries, start + tl.arange(0, THREADS) * BITS + _lowest_bit(words), words != 0)
            tl.store(target + slots + nth, columns, (words != 0) & (slots + nth < capacity))
            words &= words - 1
        found += tl.sum(counts)
        start += entries.lanes.shape[0]
    tl.debug_barrier()  # other threads read what this one wrote
    return found
