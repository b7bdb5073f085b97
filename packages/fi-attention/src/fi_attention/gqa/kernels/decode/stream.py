"""One warp's attention over a range of keys, which it loads straight into the operands of `mma.sync`.

A sum does not care in which order its terms come, so each lane takes whichever 16 bytes of a row suit the memory, and
nothing passes through shared memory. The output is computed transposed, as V^T P^T: Q K^T leaves P just as that product
takes it, and few query rows cost few registers.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute

from fi_attention.gqa.kernels import cute_rows
from fi_attention.gqa.kernels.cute_keys import is_bad_page, read_page
from fi_attention.gqa.kernels.cute_rows import SLACK, across, choose, exp2, finite_or_zero, place_of
from fi_attention.gqa.kernels.cute_sight import find_bits, row_of, sight_of, visible_keys
from fi_core.kernels.cute_parts import load_words, multiply_add, pack_pair, read_once_policy, widen_fp8


class Result(NamedTuple):
    """Rows 8 * tile + lane // 4 of `log_sums`; rows 8 * tile + 2 * (lane % 4) + {0, 1} of `values`."""

    log_sums: Any  # (tile,)
    values: Any  # (row of the pair, column in the run, chunk, tile): a chunk has 8 runs, and a lane run lane // 4


class Stream:
    def __init__(self, config, q, keys, v, rule, scoring, q_len, wants_lse):
        self.wants_lse = wants_lse
        self.config, self.q, self.keys, self.v_cache, self.rule, self.scoring = config, q, keys, v, rule, scoring
        self.q_len, self.size, self.step = q_len, q.shape[2], config.step
        self.stored, self.dtype = v.element_type, cute_rows.product_dtype(v)
        self.tiles, self.head, self.lane = config.rows // 8, cute.arch.block_idx()[0], cute.arch.lane_idx()
        self.quad, self.member = self.lane >> 2, self.lane & 3
        self.policy = read_once_policy()

        # A lane loads runs of columns. Four lanes share a chunk of a key, and eight a chunk of a value.
        self.k_run = 128 // self.stored.width
        self.v_run = min(self.k_run, self.size // 8)
        self.k_chunks, self.v_chunks = self.size // (4 * self.k_run), self.size // (8 * self.v_run)
        self.queries = cute.make_rmem_tensor((self.size // 8, self.tiles), Int32)
        self.k = cute.make_rmem_tensor((4, self.k_chunks, self.step // 8), Int32)
        self.v = cute.make_rmem_tensor((self.v_run * self.stored.width // 32, self.v_chunks, self.step // 4), Int32)
        self.scores = cute.make_rmem_tensor((self.step // 4, self.tiles), Float32)
        self.values = cute.make_rmem_tensor((2, self.v_run, self.v_chunks, self.tiles), Float32)
        self.scale, self.peak, self.total, self.log_sums = (
            cute.make_rmem_tensor(self.tiles, Float32) for _ in range(4)
        )

    @cute.jit
    def attend(self, request, found, key_first, key_end, has_sinks):
        """Each turn of the loop computes one step, and loads the next into the registers that it has just freed."""
        step, origin = self.step, found.origin
        page = self.first_page(origin, key_first, key_end)
        sights, failed = self.start(request, found, key_end)
        if key_first < key_end:
            place, page, failed = self.advance(origin, page, key_first, key_end, failed)
            if ~failed:
                self.load_keys(place)
                self.load_values(place)
                self.load_queries(request)  # any sooner, and the wait for the first page id would wait for them too
                for first in cutlass.range(key_first, key_end, step, unroll=1):
                    self.multiply_keys()
                    loads = first + step < key_end
                    if loads:
                        place, page, failed = self.advance(origin, page, first + step, key_end, failed)
                        loads = ~failed
                    if loads:
                        self.load_keys(place)
                    if cute.arch.vote_any_sync(self.score(first, sights)):
                        self.move_peaks()
                    self.multiply_values()
                    if loads:
                        self.load_values(place)
        return self.finish(failed, has_sinks)

    def advance(self, origin, page, first, key_end, failed):
        """The place in the cache of this lane's key in a step, which lies in `page`, and the next step's page."""
        key = self.own_key(first, key_end)
        if self.keys.page_ids is None:
            return (origin + key,), page, failed
        failed |= cute.arch.vote_any_sync(is_bad_page(self.keys, page))
        next_page = read_page(self.keys, origin, self.own_key(first + self.step, key_end))
        return (Int32(page), Int32(Uint32(key) % self.keys.k.shape[1])), next_page, failed

    def own_key(self, first, key_end):
        """Past the end a lane repeats the last key, since the slots there may hold NaN."""
        return cutlass.min(first + (self.lane & self.step - 1), key_end - 1)

    @cute.jit
    def first_page(self, origin, key_first, key_end):
        page = Int32(0)
        if const_expr(self.keys.page_ids is not None):
            page = self.keys.page_ids.element_type(0)
            if key_first < key_end:
                page = read_page(self.keys, origin, self.own_key(key_first, key_end))
        return page

    def own_place(self, tile):
        """The query and head of this lane's row. Spare rows repeat the last."""
        row = cutlass.min(8 * tile + self.quad, self.q_len * self.config.group - 1)
        return place_of(row, 0, self.head, self.config.group)

    def load_queries(self, request):
        dtype, run_bytes = self.q.element_type, self.k_run * self.q.element_type.width // 8
        for tile in range(self.tiles):
            query, q_head = self.own_place(tile)
            address = self.q[request * self.q_len + query, q_head, None].iterator.toint() + run_bytes * self.member
            offsets = [
                4 * run_bytes * chunk + byte for chunk in range(self.k_chunks) for byte in range(0, run_bytes, 16)
            ]
            words, factor = [word for offset in offsets for word in load_words(address + offset)], 1.0
            if dtype is not self.dtype:
                words, factor = cute_rows.queries_as_fp16(dtype, words)
            assign(self.queries[None, tile], words)
            self.scale[tile] = cute_rows.scaled(self.scoring.scale, self.scoring.device_scale) * factor

    def start(self, request, found, key_end):
        """Clear the sums. Returns what each of this lane's rows sees, and whether the request has a bad index."""
        self.values.fill(0.0)
        self.total.fill(0.0)
        self.peak.fill(-math.inf)
        *bits, bad_mask = find_bits(
            self.rule, request, request * self.q_len, self.q_len, found.kv_len, self.keys.errors
        )
        sight = sight_of(self.rule, found.diagonal, found.kv_offset, found.kv_len, 0, *bits)
        rows = (row_of(sight, self.rule.block, self.own_place(tile)[0], key_end) for tile in range(self.tiles))
        return tuple(rows), found.failed | bad_mask

    def load_keys(self, place):
        address = self.keys.k[*place, self.head, None].iterator.toint()
        for octet in range(self.step // 8):
            row = cute.arch.shuffle_sync(address, 8 * octet + self.quad) + 16 * self.member
            for chunk in range(self.k_chunks):
                assign(self.k[None, chunk, octet], load_words(row + 64 * chunk, self.policy))

    def load_values(self, place):
        address, words = self.v_cache[*place, self.head, None].iterator.toint(), self.v.shape[0]
        for key in range(self.step // 4):
            row = cute.arch.shuffle_sync(address, key // 2 * 8 + 2 * self.member + key % 2) + 4 * words * self.quad
            for chunk in range(self.v_chunks):
                assign(self.v[None, chunk, key], load_words(row + 32 * words * chunk, self.policy, words))

    def widened(self, words):
        return words if self.stored is self.dtype else widen_fp8(self.stored, words)

    def multiply_keys(self):
        """A product has 16 rows. With only 8, the others hold further columns, and each product keeps half its rows."""
        octets, chains = range(self.step // 8), 2 // self.tiles
        keys = [self.widened([self.k[i % 4, i // 4, octet] for i in range(4 * self.k_chunks)]) for octet in octets]
        sums = {(octet, chain): [Float32(0.0)] * 4 for octet in octets for chain in range(chains)}
        for word in range(0, self.size // 8, 2 * chains):
            halves = [(word, 0), (word + 2, 0) if self.tiles == 1 else (word, 1)]
            a = [self.queries[first + i, tile] for i in range(2) for first, tile in halves]
            for octet, chain in sums:
                b = keys[octet][word + 2 * chain :][:2]
                sums[octet, chain] = multiply_add(self.dtype, a, b, sums[octet, chain])
        for octet in octets:
            for key in range(2):
                upper, lower = sums[octet, 0][key], sums[octet, chains - 1][2 + key]
                assign(self.scores[2 * octet + key, None], [upper + lower] if self.tiles == 1 else [upper, lower])

    def score(self, first, sights):
        """Scale, cap and mask the products. Returns whether any has left its row's maximum too far behind."""
        outgrown, cap = Boolean(False), self.scoring.soft_cap
        for tile in range(self.tiles):
            visible = visible_keys(sights[tile], self.rule.bits, first) >> 2 * self.member
            for key in range(self.step // 4):
                score = self.scores[key, tile] * self.scale[tile]
                if cap is not None:
                    score = cap * cute_rows.tanh(score * cute.arch.rcp_approx(cap), self.wants_lse)
                self.scores[key, tile] = choose(visible & 1 << key // 2 * 8 + key % 2 != 0, score, -math.inf)
                outgrown |= self.scores[key, tile] > self.peak[tile] + SLACK
        return outgrown

    def move_peaks(self):
        for tile in range(self.tiles):
            peak = self.peak[tile]
            for key in range(self.step // 4):
                peak = cute.arch.fmax(peak, self.scores[key, tile])
            peak = across(4, peak, cute.arch.fmax)
            decay = exp2(self.peak[tile] - finite_or_zero(peak))
            self.peak[tile], self.total[tile] = peak, self.total[tile] * decay
            self.scale_values(tile, decay)

    def scale_values(self, tile, factor):
        for row in range(2):
            values = self.values[row, None, None, tile]
            values.store(values.load() * cute.arch.shuffle_sync(factor, 4 * (2 * self.member + row)))

    def value_pairs(self, chunk, key):
        """For each column of the lane's run, a word with that column of two neighbouring keys."""
        selectors = (0x5410, 0x7632) if self.stored is self.dtype else (0x5140, 0x7362)
        words = [(self.v[word, chunk, key], self.v[word, chunk, key + 1]) for word in range(self.v.shape[0])]
        return self.widened([Int32(cute.arch.prmt(*pair, selector)) for pair in words for selector in selectors])

    def multiply_values(self):
        for first in range(0, self.step // 4, 4):
            weights = [self.weigh(tile, first) for tile in range(self.tiles)]
            for chunk in range(self.v_chunks):
                early, late = self.value_pairs(chunk, first), self.value_pairs(chunk, first + 2)
                for column in range(0, self.v_run, 2):
                    a = early[column : column + 2] + late[column : column + 2]
                    for tile in range(self.tiles):
                        places = [(row, column + i, chunk, tile) for i in range(2) for row in range(2)]
                        sums = multiply_add(self.dtype, a, weights[tile], [self.values[place] for place in places])
                        for place, value in zip(places, sums, strict=True):
                            self.values[place] = value

    def weigh(self, tile, first):
        weights = [exp2(self.scores[first + key, tile] - finite_or_zero(self.peak[tile])) for key in range(4)]
        self.total[tile] += (weights[0] + weights[1]) + (weights[2] + weights[3])
        return [pack_pair(self.dtype, *weights[key : key + 2]) for key in (0, 2)]

    def finish(self, failed, has_sinks):
        for tile in range(self.tiles):
            total, q_head = choose(failed, math.nan, across(4, self.total[tile])), self.own_place(tile)[1]
            self.log_sums[tile], factor = cute_rows.close_piece_row(
                self.scoring, q_head, has_sinks, self.peak[tile], total
            )
            self.scale_values(tile, factor)
        return Result(self.log_sums, self.values)


def assign(registers, words):
    for index, word in enumerate(words):
        registers[index] = word
