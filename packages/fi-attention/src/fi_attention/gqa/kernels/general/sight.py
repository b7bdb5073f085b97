"""The mask rule in Triton: which of its request's keys each query sees."""

import triton
import triton.language as tl

from fi_attention.gqa.kernels import work
from fi_attention.gqa.kernels.work import Sight
from fi_core.kernels.parts import at, report

MAX_POSITION, NO_FLOOR, LOW_BITS = map(tl.constexpr, (work.MAX_POSITION, work.NO_FLOOR, work.LOW_BITS))


@triton.jit
def _read_offset(offsets, request, present, errors, NAME: tl.constexpr):
    offset = tl.load(at(offsets, (request,)), present, 0)
    is_bad = (offset < 0) | (offset > MAX_POSITION)
    report(errors, NAME, is_bad)
    return tl.where(is_bad, 0, offset).to(tl.int32), is_bad


@triton.jit
def find_positions(rule, request, present, q_len, kv_len, errors):
    """The key at which a request's first query sits, the position of its first key, and whether either is bad."""
    diagonal, kv_offset, failed = kv_len - q_len, tl.zeros_like(kv_len), tl.zeros_like(present)
    if rule.kv_offsets is not None:
        kv_offset, failed = _read_offset(rule.kv_offsets, request, present, errors, "kv_offsets")
    if rule.q_offsets is not None:
        q_offset, is_bad = _read_offset(rule.q_offsets, request, present, errors, "q_offsets")
        diagonal, failed = q_offset - kv_offset, failed | is_bad
    return diagonal, kv_offset, failed


@triton.jit
def find_bits(rule, request, present, q_first, q_len, kv_len, errors):
    """The byte at which a request's bit mask starts, and whether the mask is too small for it."""
    start, failed = tl.zeros_like(q_len).to(tl.int64), tl.zeros_like(present)
    if rule.bits is not None:
        if len(rule.bits.shape) == 2:
            start, failed = (
                q_first.to(tl.int64) * rule.bits.stride[0],
                present & ((q_len + 7) >> 3 > rule.bits.shape[1]),
            )
        else:
            if rule.indptr is not None:
                start = tl.load(at(rule.indptr, (request,)), present, 0).to(tl.int64)
            failed = present & ((start < 0) | (start > rule.bits.shape[0] - ((q_len.to(tl.int64) * kv_len + 7) >> 3)))
        report(errors, "mask_bits" if rule.indptr is None else "mask_indptr", failed)
    return start, failed


@triton.jit
def sight_of(rule, found, query):
    """For a request's queries from `query` on."""
    key, block = found.diagonal + query, tl.maximum(rule.block, 1)
    phase = tl.zeros_like(key)
    if block > 1:  # division is slow
        phase = (key + found.kv_offset) % block
        phase += tl.where(phase < 0, block, 0)  # a request with more queries than keys has some before position 0
    horizon = tl.where(rule.block > 0, tl.minimum(key - phase + block, found.kv_len), found.kv_len)
    floor = tl.where(rule.window >= 0, tl.maximum(key - rule.window, NO_FLOOR), NO_FLOOR)
    masked_from, pitch = 0, found.kv_len
    if rule.bits is not None and len(rule.bits.shape) == 2:
        masked_from, pitch = found.kv_len - found.q_len, 8 * rule.bits.stride[0]
    bit = 8 * found.mask_start + query.to(tl.int64) * pitch - masked_from
    return Sight(floor, horizon, phase, masked_from, pitch, bit & (2**LOW_BITS - 1), bit >> LOW_BITS)


@triton.jit
def horizon_of(sight, block, query):
    blocks = sight.phase + query
    if block > 1:
        blocks //= block
    return sight.horizon + blocks * block


@triton.jit
def allowed_by_bits(bits, sight, query, present, first, end, KEYS: tl.constexpr):
    """Whether each query's bit mask lets it see each of the `KEYS`, at most 64, from `first`. Reads none past `end`."""
    bit = (sight.bit_high.to(tl.int64) << LOW_BITS) + sight.bit_low + query.to(tl.int64) * sight.pitch + first
    byte = tl.arange(0, KEYS // 4)[None, :]
    lowest = 8 * byte - (bit & 7).to(tl.int32)[:, None]  # the key of each byte's lowest bit, counted from `first`
    used = (lowest < tl.minimum(end - first, KEYS)) & (lowest + 8 > sight.masked_from - first) & present[:, None]
    loaded = tl.load(bits.ptr + (bit >> 3)[:, None] + byte, used, 0).to(tl.uint64)
    words = tl.sum(loaded >> tl.maximum(-lowest, 0).to(tl.uint64) << (tl.maximum(lowest, 0) & 63).to(tl.uint64), 1)
    key = tl.arange(0, KEYS)[None, :]
    return ((words[:, None] >> key.to(tl.uint64)) & 1 != 0) | (first + key < sight.masked_from)
