"""How a block finds its one piece of a small batch without the planner, whose launch would take as long as the work.

Each lane describes one or a few requests, and one more request owns the padding rows. Long tiles are cut as finely as
the slots allow.
"""

import functools
import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from fi_attention.gqa.kernels.cute_keys import find_request
from fi_attention.gqa.kernels.cute_sight import find_bits, horizon_of, sight_of
from fi_attention.gqa.kernels.hopper.mailbox import NO_MORE_WORK
from fi_attention.gqa.kernels.work import UNSPLIT, Merge, Piece
from fi_core.kernels.cute_parts import ceil_div, compute, count_lanes, divide, pick, report, running_sum


class Described(NamedTuple):
    q_first: Any
    q_len: Any
    tiles: Any
    real: Any  # not the padding
    found: Any
    bits: Any


def dot(a, b):
    return functools.reduce(operator.add, map(operator.mul, a, b))


def parts_within(lengths, limit):
    inverse = cute.arch.rcp_approx(cute.math.ceil(limit - 0.01))
    return tuple(Int32((length - 0.5) * inverse) + 1 for length in lengths)


def count_of(tiles, parts):
    """Of a request's pieces, and from bit 16 on of its merges."""
    return tiles * parts + (pick(parts > 1, tiles, 0) << 16)


def either(condition, if_true, if_false):
    if not isinstance(if_true, tuple):
        return type(if_true)(cutlass.select_(condition, if_true, if_false))
    fields = [either(condition, *pair) for pair in zip(if_true, if_false, strict=True)]
    return if_true._make(fields) if hasattr(if_true, "_make") else tuple(fields)


def find_owner(described, parts, counts, start, index):
    """The lane's request that has piece `index`, with its parts and the count before it."""
    owner = described[0], parts[0], start
    for own in range(1, len(described)):
        start += counts[own - 1]
        owner = either(start & 0xFFFF <= index, (described[own], parts[own], start), owner)
    return owner


def write_record(words, record):
    for index, word in enumerate(record):
        words[index] = Int32(word)


class Direct:
    def __init__(self, config, q, q_indptr, keys, rule, requests):
        self.config, self.q_indptr, self.keys, self.rule, self.requests = config, q_indptr, keys, rule, requests
        self.tokens, self.tile_tokens, self.lane = q.shape[0], config.rows // config.group, cute.arch.lane_idx()

    def find_queries(self, indices):
        """Their first rows and counts, and whether `q_indptr` is bad. Then the padding owns all rows, and fails."""
        requests = [cutlass.min(index, self.requests - 1) for index in indices]
        if self.q_indptr is None:
            q_len = Int32(Uint32(self.tokens) // Uint32(self.requests))
            return [(index * q_len, pick(index < self.requests, q_len, 0)) for index in indices], Boolean(False)
        spans, is_bad = [(self.q_indptr[request], self.q_indptr[request + 1]) for request in requests], Boolean(False)
        for request, (first, end) in zip(requests, spans, strict=True):
            is_bad |= (first < 0) | (end < first) | (end > self.tokens) | (request == 0) & (first != 0)
        is_bad, rows = cute.arch.vote_any_sync(is_bad), []
        report(self.keys.errors, "q_indptr", is_bad)
        for index, (first, end) in zip(indices, spans, strict=True):
            first, end = pick(is_bad, 0, first), pick(is_bad, 0, end)
            first, end = pick(index < self.requests, first, end), pick(index == self.requests, self.tokens, end)
            rows.append((first, end - first))
        return rows, is_bad

    def describe(self):
        indices = [self.lane * self.config.requests_per_lane + own for own in range(self.config.requests_per_lane)]
        rows, bad_queries = self.find_queries(indices)
        described = []
        for index, (q_first, q_len) in zip(indices, rows, strict=True):
            request, real = cutlass.min(index, self.requests - 1), index < self.requests
            found = find_request(self.keys, self.rule, request, q_len)
            *bits, bad_mask = find_bits(self.rule, request, q_first, q_len, found.kv_len, self.keys.errors, real)
            failed = bad_queries | real & (found.failed | bad_mask)
            found = found._replace(kv_len=pick(real & ~failed, found.kv_len, 0), failed=failed)
            described.append(Described(q_first, q_len, ceil_div(q_len, self.tile_tokens), real, found, tuple(bits)))
        return tuple(described)

    def key_tiles(self, found):
        return Float32(ceil_div(cutlass.max(cutlass.min(found.end, found.kv_len) - found.floor, 1), self.config.keys))

    @cute.jit
    def choose_parts(self, described, slots):
        """For the tiles of each of the lane's requests."""
        tiles, longest = tuple(x.tiles for x in described), tuple(self.key_tiles(x.found) for x in described)
        total = cute.arch.warp_reduction_sum(dot(map(Float32, tiles), longest))
        limit = cute.arch.fmax(total * cute.arch.rcp_approx(Float32(slots)), Float32(self.config.least_tiles))
        parts, excess = tuple(Int32(1) for _ in described), slots
        while excess > 0:
            parts = parts_within(longest, limit)
            excess = compute("redux.sync.add.s32", dot(tiles, parts), -1) - slots
            excess, limit = pick(cute.arch.vote_any_sync(sum(parts) > len(parts)), excess, 0), 1.06 * limit + 0.5
        return parts

    @cute.jit
    def write_piece(self, words, plan, heads, slots):
        """Put this block's piece into `words` and its merge into `plan`. Returns its head, or NO_MORE_WORK."""
        block = Uint32(cute.arch.block_idx()[0])
        index, head = Int32(block // Uint32(heads)), Int32(block % Uint32(heads))
        described = self.describe()
        all_parts = self.choose_parts(described, slots)
        counts = tuple(count_of(x.tiles, parts) for x, parts in zip(described, all_parts, strict=True))
        ends = running_sum(sum(counts))
        if (block == 0) & (self.lane == 31):
            write_record(plan[0, None], (ends & 0xFFFF, ends >> 16))
        owner = count_lanes(ends & 0xFFFF <= index)
        if self.lane == owner:
            request, parts, start = find_owner(described, all_parts, counts, ends - sum(counts), index)
            rank, part = divide(index - (start & 0xFFFF), parts)
            piece = self.cut(request, request.tiles - 1 - rank, part, parts, index, words)
            if (parts > 1) & (part == 0):
                write_record(plan[plan.shape[0] - 1 - (start >> 16) - rank, None], Merge(*piece[:2], index, parts))
        return pick(owner < 32, head, NO_MORE_WORK)

    def cut(self, request, tile, part, parts, index, words):
        (q_first, q_len, _, real, found, bits), query, keys = request, tile * self.tile_tokens, self.config.keys
        q_count = cutlass.min(q_len - query, self.tile_tokens)
        sight = sight_of(self.rule, found.diagonal, found.kv_offset, found.kv_len, query, *bits)
        start = Int32(Uint32(cutlass.max(sight.floor, 0)) // self.config.alignment) * self.config.alignment
        end = cutlass.min(horizon_of(sight, self.rule.block, q_count - 1), found.kv_len)
        step = ceil_div(ceil_div(cutlass.max(end - start, 0), keys), parts) * keys
        first, end = start + part * step, cutlass.min(start + (part + 1) * step, end)
        piece = Piece(
            q_first + query, q_count, found.origin, pick(first < end, first, 0), pick(first < end, end, 0),
            pick(parts > 1, index, UNSPLIT), found.failed, real & (part == 0),
        )  # fmt: skip
        write_record(words, (*piece, *sight))
        return piece
