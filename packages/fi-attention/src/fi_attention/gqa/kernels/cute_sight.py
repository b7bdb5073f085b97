"""The mask rule in CuTe DSL: which of 32 keys a query sees, as the bits of a word."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from fi_attention.gqa.kernels.work import LOW_BITS
from fi_core.kernels.cute_parts import compute, load_or_zero, report


class RowSight(NamedTuple):
    """One query sees the keys from `floor` up to `horizon`. From `masked_from` on they need bit `bit + key` too."""

    floor: Any
    horizon: Any
    masked_from: Any
    bit: Any


def _round_down(value, block):
    return Int32(Uint32(value) // Uint32(cutlass.max(block, 1))) * block


def planned_row(sight, block, query, key_end):
    """For a query of a piece, from the planner's `Sight`."""
    horizon = cutlass.min(sight.horizon + _round_down(sight.phase + query, block), key_end)
    bit = (Int64(sight.bit_high) << LOW_BITS) + sight.bit_low + Int64(query) * sight.pitch
    return RowSight(sight.floor + query, horizon, sight.masked_from, bit)


def floor_of(rule, key):
    """Where the window of the query that sits at `key` starts."""
    return Int32(cutlass.select_(rule.window >= 0, cutlass.max(key - rule.window, 0), Int32(0)))


def unplanned_row(rule, request, q_len, kv_len, query, key_end, errors):
    """For a query of a batch with no offsets and `q_len` queries in each request. Also says if its mask is bad."""
    key, masked_from, bit, failed = kv_len - q_len + query, Int32(0), Int64(0), Boolean(False)
    horizon = Int32(cutlass.select_(key < 0, Int32(0), _round_down(key, rule.block) + rule.block))
    horizon = Int32(cutlass.select_(rule.block > 0, cutlass.min(horizon, key_end), key_end))
    if rule.bits is not None:
        if cute.rank(rule.bits) == 2:
            masked_from, failed = kv_len - q_len, (q_len + 7) >> 3 > rule.bits.shape[1]
            bit = 8 * Int64(request * q_len + query) * rule.bits.stride[0] - masked_from
        else:
            start = Int64(0 if rule.indptr is None else rule.indptr[request])
            failed = (start < 0) | (start > rule.bits.shape[0] - ((Int64(q_len) * kv_len + 7) >> 3))
            bit = 8 * start + Int64(query) * kv_len
        report(errors, "mask_bits" if rule.indptr is None else "mask_indptr", failed)
        horizon = Int32(cutlass.select_(failed, Int32(0), horizon))
    return RowSight(floor_of(rule, key), horizon, masked_from, bit), failed


def _lowest_bits(count):
    return compute("bmsk.clamp.b32", 0, cutlass.max(count, 0))


def visible_keys(row, bits, first):
    """Bit `i` says whether the query sees key `first + i`. Only aligned words that hold a needed bit are read."""
    word = _lowest_bits(row.horizon - first) & ~_lowest_bits(row.floor - first)
    if bits is None:
        return word
    unmasked = _lowest_bits(row.masked_from - first)
    bit = 8 * bits.iterator.toint() + row.bit + first
    address, shift, needed = bit >> 5 << 2, Int32(bit) & 31, word & ~unmasked
    low = load_or_zero(address, needed << shift, 1)
    high = load_or_zero(address + 4, compute("shf.l.wrap.b32", needed, 0, shift), 1)
    return word & (unmasked | compute("shf.r.wrap.b32", low, high, shift))
