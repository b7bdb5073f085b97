"""One warp's attention over a range of keys, which it loads straight into the operands of `mma.sync`.

A sum does not care in which order its terms come, so each lane takes whichever 16 bytes of a row suit the memory, and
nothing passes through shared memory. The output is computed transposed, as V^T P^T: Q K^T leaves P just as that product
takes it, and few query rows cost few registers.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, const_expr, cute

from fi_attention.gqa.kernels.cute_keys import is_bad_page, read_page
from fi_attention.gqa.kernels.cute_rows import SLACK, across, choose, close_row, exp2, finite_or_zero, place_of
from fi_core.kernels.cute_parts import load_words, multiply_add, pack_pair, read_once_policy

STEP = 16  # keys


class Result(NamedTuple):
    """Rows 8 * tile + lane // 4 of `log_sums`; rows 8 * tile + 2 * (lane % 4) + {0, 1} of `values`."""

    log_sums: Any  # (tile,)
    values: Any  # (row of the pair, 8 columns from 8 * (lane // 4), each 64 columns, tile)


class Stream:
    def __init__(self, config, q, keys, v, scale, out_scale, causal, q_len):
        self.config, self.q, self.keys, self.scale, self.out_scale = config, q, keys, scale, out_scale
        self.causal, self.q_len, self.dtype, self.size = causal, q_len, q.element_type, q.shape[2]
        self.tiles, self.head, self.lane = config.rows // 8, cute.arch.block_idx()[0], cute.arch.lane_idx()
        self.quad, self.member = self.lane >> 2, self.lane & 3
        self.policy = read_once_policy()

        # Half the lanes work out where a step's 16 keys are, and half where its values are.
        def own(of_k, of_v):
            return Int64(cutlass.select_(self.lane < STEP, Int64(of_k), Int64(of_v)))

        *self.strides, head_stride = (2 * own(*pair) for pair in zip(keys.k.stride[:-1], v.stride[:-1], strict=True))
        self.base = own(keys.k.iterator.toint(), v.iterator.toint()) + self.head * head_stride

        self.queries = cute.make_rmem_tensor((4, self.size // 32, self.tiles), Int32)
        self.k = cute.make_rmem_tensor((4, self.size // 32, 2), Int32)
        self.v = cute.make_rmem_tensor((4, self.size // 64, 4), Int32)
        self.scores = cute.make_rmem_tensor((4, self.tiles), Float32)
        self.values = cute.make_rmem_tensor((2, 8, self.size // 64, self.tiles), Float32)
        self.peak, self.total, self.log_sums = (cute.make_rmem_tensor(self.tiles, Float32) for _ in range(3))
        for registers in (self.queries, self.k, self.v, self.scores):
            registers.fill(0)

    @cute.jit
    def attend(self, request, origin, length, failed, key_first, key_end):
        """Each turn of the loop computes one step, and loads the next into the registers that it has just freed."""
        page, address = self.first_page(origin, key_first, key_end), Int64(0)
        visible = self.start(length, key_end)
        for first in cutlass.range(key_first - STEP, key_end, STEP, unroll=1):
            if first >= key_first:
                self.multiply_keys()
            loads = first + STEP < key_end
            if loads:
                address = self.locate(origin, page, first + STEP, key_end)
                if const_expr(self.keys.page_ids is not None):
                    failed |= cute.arch.vote_any_sync(is_bad_page(self.keys, page))
                    page = read_page(self.keys, origin, self.own_key(first + 2 * STEP, key_end))
                loads = ~failed
            if loads:
                self.load_keys(address)
            if first >= key_first:
                if cute.arch.vote_any_sync(self.mask(first, visible)):
                    self.move_peaks()
                self.multiply_values()
            if loads:
                self.load_values(address)
            if first < key_first:
                self.load_queries(request)  # any sooner, and the wait for the first page id would wait for them too
        return self.finish(failed)

    def own_key(self, first, key_end):
        """Past the end a lane repeats the last key, since the slots there may hold NaN."""
        return cutlass.min(first + (self.lane & STEP - 1), key_end - 1)

    @cute.jit
    def first_page(self, origin, key_first, key_end):
        page = Int32(0)
        if const_expr(self.keys.page_ids is not None):
            page = self.keys.page_ids.element_type(0)
            if key_first < key_end:
                page = read_page(self.keys, origin, self.own_key(key_first, key_end))
        return page

    def locate(self, origin, page, first, key_end):
        key = self.own_key(first, key_end)
        if self.keys.page_ids is None:
            return self.base + Int64(origin + key) * self.strides[0]
        return self.base + Int64(page) * self.strides[0] + Int64(Uint32(key) % self.keys.k.shape[1]) * self.strides[1]

    def own_place(self, tile):
        """The query and head of this lane's row. Spare rows repeat the last."""
        row = cutlass.min(8 * tile + self.quad, self.q_len * self.config.group - 1)
        return place_of(row, 0, self.head, self.config.group)

    def load_queries(self, request):
        for tile in range(self.tiles):
            query, q_head = self.own_place(tile)
            address = self.q[request * self.q_len + query, q_head, None].iterator.toint() + 16 * self.member
            for chunk in range(self.size // 32):
                load_words(address + 64 * chunk, self.queries[None, chunk, tile])

    def start(self, length, key_end):
        """Clear the sums. Returns the end of the keys that each of this lane's rows sees."""
        visible = []
        for tile in range(self.tiles):
            query, _ = self.own_place(tile)
            horizon = Int32(cutlass.select_(self.causal != 0, length - self.q_len + query + 1, length))
            visible.append(cutlass.min(horizon, key_end) - 2 * self.member)
        self.values.fill(0.0)
        self.total.fill(0.0)
        self.peak.fill(-math.inf)
        return tuple(visible)

    def load_keys(self, address):
        for half in range(2):
            row = cute.arch.shuffle_sync(address, 8 * half + self.quad) + 16 * self.member
            for chunk in range(self.size // 32):
                load_words(row + 64 * chunk, self.k[None, chunk, half], self.policy)

    def load_values(self, address):
        for key in range(4):
            row = cute.arch.shuffle_sync(address, STEP + key // 2 * 8 + 2 * self.member + key % 2) + 16 * self.quad
            for chunk in range(self.size // 64):
                load_words(row + 128 * chunk, self.v[None, chunk, key], self.policy)

    def multiply_keys(self):
        for half in range(2):
            sums = [Float32(0.0)] * 4
            for word in range(0, self.size // 8, 2):
                at = [(word % 4 + i, word // 4) for i in range(2)]
                a = [self.queries[*i, tile] if tile < self.tiles else Int32(0) for i in at for tile in range(2)]
                sums = multiply_add(self.dtype, a, [self.k[*i, half] for i in at], sums)
            for index in range(2 * self.tiles):
                self.scores[2 * half + index % 2, index // 2] = sums[index]

    def mask(self, first, visible):
        """Scale and mask the scores. Returns whether any has left its row's maximum too far behind."""
        outgrown = Boolean(False)
        for tile in range(self.tiles):
            for key in range(4):
                seen = visible[tile] - first > key // 2 * 8 + key % 2
                self.scores[key, tile] = choose(seen, self.scores[key, tile] * self.scale, -math.inf)
                outgrown |= self.scores[key, tile] > self.peak[tile] + SLACK
        return outgrown

    def move_peaks(self):
        for tile in range(self.tiles):
            peak = self.peak[tile]
            for key in range(4):
                peak = cute.arch.fmax(peak, self.scores[key, tile])
            peak = across(4, peak, cute.arch.fmax)
            decay = exp2(self.peak[tile] - finite_or_zero(peak))
            self.peak[tile], self.total[tile] = peak, self.total[tile] * decay
            self.scale_values(tile, decay)

    def scale_values(self, tile, factor):
        for row in range(2):
            values = self.values[row, None, None, tile]
            values.store(values.load() * cute.arch.shuffle_sync(factor, 4 * (2 * self.member + row)))

    def multiply_values(self):
        for tile in range(self.tiles):
            weights = [exp2(self.scores[key, tile] - finite_or_zero(self.peak[tile])) for key in range(4)]
            self.total[tile] += (weights[0] + weights[1]) + (weights[2] + weights[3])
            b = [pack_pair(self.dtype, *weights[key : key + 2]) for key in (0, 2)]
            for chunk in range(self.size // 64):
                for word in range(4):
                    pairs = [(self.v[word, chunk, key], self.v[word, chunk, key + 1]) for key in (0, 2)]
                    a = [Int32(cute.arch.prmt(*pair, halves)) for pair in pairs for halves in (0x5410, 0x7632)]
                    places = [(row, 2 * word + column, chunk, tile) for column in range(2) for row in range(2)]
                    sums = multiply_add(self.dtype, a, b, [self.values[place] for place in places])
                    for place, value in zip(places, sums, strict=True):
                        self.values[place] = value

    def finish(self, failed):
        for tile in range(self.tiles):
            self.log_sums[tile], factor = close_row(
                self.peak[tile], choose(failed, math.nan, across(4, self.total[tile]))
            )
            self.scale_values(tile, factor * self.out_scale)
        return Result(self.log_sums, self.values)
