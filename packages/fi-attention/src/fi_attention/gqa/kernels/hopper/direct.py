"""How a block finds its one piece of a small batch without the planner, whose launch would take as long as the work.

Each lane describes a request, and the next one owns the padding rows. Long tiles are cut as finely as the slots allow.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from fi_attention.gqa.kernels.cute_keys import find_request
from fi_attention.gqa.kernels.cute_sight import find_bits, horizon_of, sight_of
from fi_attention.gqa.kernels.hopper.mailbox import NO_MORE_WORK
from fi_attention.gqa.kernels.work import UNSPLIT, Merge, Piece
from fi_core.kernels.cute_parts import ceil_div, compute, count_lanes, pick, report, running_sum


def write_record(words, record):
    for index, word in enumerate(record):
        words[index] = Int32(word)


class Direct:
    def __init__(self, config, q, q_indptr, keys, rule, requests):
        self.config, self.q_indptr, self.keys, self.rule, self.requests = config, q_indptr, keys, rule, requests
        self.tokens, self.tile_tokens, self.lane = q.shape[0], config.rows // config.group, cute.arch.lane_idx()

    def find_queries(self, request):
        """Its first row and their number, and whether `q_indptr` is bad. Then the padding owns all rows, and fails."""
        if self.q_indptr is None:
            q_len = Int32(Uint32(self.tokens) // Uint32(self.requests))
            return request * q_len, pick(self.lane < self.requests, q_len, 0), Boolean(False)
        first, end = self.q_indptr[request], self.q_indptr[request + 1]
        is_bad = cute.arch.vote_any_sync(
            (first < 0) | (end < first) | (end > self.tokens) | (request == 0) & (first != 0)
        )
        report(self.keys.errors, "q_indptr", is_bad)
        first, end = pick(is_bad, 0, first), pick(is_bad, 0, end)
        first, end = pick(self.lane < self.requests, first, end), pick(self.lane == self.requests, self.tokens, end)
        return first, end - first, is_bad

    def describe(self):
        request, real = cutlass.min(self.lane, self.requests - 1), self.lane < self.requests
        q_first, q_len, bad_queries = self.find_queries(request)
        found = find_request(self.keys, self.rule, request, q_len)
        *bits, bad_mask = find_bits(self.rule, request, q_first, q_len, found.kv_len, self.keys.errors, real)
        failed = bad_queries | real & (found.failed | bad_mask)
        return q_first, q_len, found._replace(kv_len=pick(real & ~failed, found.kv_len, 0), failed=failed), tuple(bits)

    @cute.jit
    def choose_parts(self, found, tiles, slots):
        """For each of the lane's tiles."""
        keys, parts = cutlass.min(found.end, found.kv_len) - found.floor, Int32(1)
        longest = Float32(ceil_div(cutlass.max(keys, 1), self.config.keys))
        total = cute.arch.warp_reduction_sum(Float32(tiles) * longest)
        limit = cute.arch.fmax(total * cute.arch.rcp_approx(Float32(slots)), Float32(self.config.least_tiles))
        excess = slots
        while excess > 0:
            parts = Int32((longest - 0.5) * cute.arch.rcp_approx(cute.math.ceil(limit - 0.01))) + 1
            excess = compute("redux.sync.add.s32", tiles * parts, -1) - slots
            excess, limit = pick(cute.arch.vote_any_sync(parts > 1), excess, 0), 1.06 * limit + 0.5
        return parts

    @cute.jit
    def write_piece(self, words, plan, heads, slots):
        """Put this block's piece into `words` and its merge into `plan`. Returns its head, or NO_MORE_WORK."""
        block = Uint32(cute.arch.block_idx()[0])
        index, head = Int32(block // Uint32(heads)), Int32(block % Uint32(heads))
        q_first, q_len, found, bits = self.describe()
        tiles = ceil_div(q_len, self.tile_tokens)
        parts = self.choose_parts(found, tiles, slots)
        counts = tiles * parts + (pick(parts > 1, tiles, 0) << 16)  # of pieces and of merges
        ends = running_sum(counts)
        if (block == 0) & (self.lane == 31):
            write_record(plan[0, None], (ends & 0xFFFF, ends >> 16))
        owner = count_lanes(ends & 0xFFFF <= index)
        if owner > self.requests:
            head = Int32(NO_MORE_WORK)
        if (self.lane == owner) & (head != NO_MORE_WORK):
            start = ends - counts
            turn = Uint32(index - (start & 0xFFFF))
            rank, part = Int32(turn // Uint32(parts)), Int32(turn % Uint32(parts))
            piece = self.cut(q_first, q_len, found, bits, tiles - 1 - rank, part, parts, index, words)
            if (parts > 1) & (part == 0):
                write_record(plan[plan.shape[0] - 1 - (start >> 16) - rank, None], Merge(*piece[:2], index, parts))
        return head

    def cut(self, q_first, q_len, found, bits, tile, part, parts, index, words):
        real, query, keys = self.lane < self.requests, tile * self.tile_tokens, self.config.keys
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
