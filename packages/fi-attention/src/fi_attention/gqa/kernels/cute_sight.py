"""The mask rule in CuTe DSL: which of 32 keys a query sees, as the bits of a word."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from fi_attention.gqa.kernels.work import LOW_BITS, MAX_POSITION, NO_FLOOR, Sight
from fi_core.kernels.cute_parts import compute, load_or_zero, pick, report


class RowSight(NamedTuple):
    """One query sees the keys from `floor` up to `horizon`. From `masked_from` on they need bit `bit + key` too."""

    floor: Any
    horizon: Any
    masked_from: Any
    bit: Any


def floor_of(rule, key):
    """Where the window of the query that sits at `key` starts."""
    return pick(rule.window >= 0, cutlass.max(key - rule.window, 0), 0)


def find_positions(rule, request, q_len, kv_len, errors):
    """The key at which a request's first query sits, the position of its first key, and whether either is bad."""

    def read(name, offsets, default):
        if offsets is None:
            return default, Boolean(False)
        is_bad = (offsets[request] < 0) | (offsets[request] > MAX_POSITION)
        report(errors, name, is_bad)
        return pick(is_bad, 0, offsets[request]), is_bad

    kv_offset, bad_keys = read("kv_offsets", rule.kv_offsets, Int32(0))
    q_offset, bad_queries = read("q_offsets", rule.q_offsets, kv_offset + kv_len - q_len)
    return q_offset - kv_offset, kv_offset, bad_keys | bad_queries


def find_bits(rule, request, q_first, q_len, kv_len, errors, applies=True):
    """A `Sight`'s `masked_from` and `pitch`, the bit of a request's first query and key, and if the mask is short."""
    if rule.bits is None:
        return Int32(0), Int32(0), Int64(0), Boolean(False)
    if cute.rank(rule.bits) == 2:
        masked_from, pitch, failed = (
            kv_len - q_len,
            8 * Int32(rule.bits.stride[0]),
            (q_len + 7) >> 3 > cute.size(rule.bits, mode=[1]),
        )
        bit = Int64(q_first) * pitch - masked_from
    else:
        masked_from, pitch, start = Int32(0), kv_len, Int64(0 if rule.indptr is None else rule.indptr[request])
        bit, failed = 8 * start, (start < 0) | (start > cute.size(rule.bits) - ((Int64(q_len) * kv_len + 7) >> 3))
    report(errors, "mask_bits" if rule.indptr is None else "mask_indptr", failed & applies)
    return masked_from, pitch, bit, failed & applies


def sight_of(rule, diagonal, kv_offset, kv_len, query, masked_from, pitch, bit):
    """For a request's queries from `query` on."""
    key, block, bit = diagonal + query, cutlass.max(rule.block, 1), bit + Int64(query) * pitch
    position = key + kv_offset  # negative where a request has more queries than keys
    phase = Int32(Uint32(cutlass.max(position, ~position)) % Uint32(block))
    phase = pick(position < 0, block - 1 - phase, phase)
    horizon = pick(rule.block > 0, cutlass.min(key - phase + block, kv_len), kv_len)
    floor = pick(rule.window >= 0, cutlass.max(key - rule.window, NO_FLOOR), NO_FLOOR)
    return Sight(floor, horizon, phase, masked_from, pitch, Int32(bit) & 2**LOW_BITS - 1, Int32(bit >> LOW_BITS))


def horizon_of(sight, block, query):
    return sight.horizon + Int32(Uint32(sight.phase + query) // Uint32(cutlass.max(block, 1))) * block


def row_of(sight, block, query, key_end):
    bit = (Int64(sight.bit_high) << LOW_BITS) + sight.bit_low + Int64(query) * sight.pitch
    return RowSight(sight.floor + query, cutlass.min(horizon_of(sight, block, query), key_end), sight.masked_from, bit)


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
