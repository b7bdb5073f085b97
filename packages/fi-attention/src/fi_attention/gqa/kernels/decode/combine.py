"""Puts together the requests that the decoding kernel's shares cut apart, in a fixed order.

A warp leaves at most two partial results in shared memory: a tail, whose request goes on in the next share, and a head,
which ends a request from the share before. The block merges each run of them. A run that goes on in the next block is
posted in global memory, and the block where the request ends collects it. A block waits only for earlier ones, which
the hardware starts first. A warp posts before it collects for another run, so waits never form a long chain.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from fi_attention.gqa.kernels.cute_rows import choose, close_row, exp2, finite_or_zero, place_of
from fi_attention.gqa.kernels.decode.post import Post
from fi_attention.gqa.kernels.work import PARCEL_COLUMNS, PARCEL_WORDS, PARTIAL_PADDING
from fi_core.kernels.cute_parts import compute, copy_converted, pick

WARPS = 8  # of a block
MOST_PARTS = 16  # that a warp loads at once
TEAM = MOST_PARTS + 1  # in a long run of blocks, the last of each team merges its team first
# A note on a run holds its request, that request's place on the line, and the run's last warp.
REQUEST, NO_RUN = 0, -1


class Share(NamedTuple):
    """A warp's steps on the line, and its block's. The sizes are those of every share but the last."""

    begin: Any
    end: Any
    size: Any
    block_begin: Any
    block_end: Any
    block_size: Any


def warp_maximum(value):
    """In one step, as integers: flipping a negative float's other bits puts them in order."""

    def flip(bits):
        return bits ^ bits >> 31 & 2**31 - 1

    return flip(compute("redux.sync.max.s32", flip(value.bitcast(Int32)), -1)).bitcast(Float32)


class Combine:
    def __init__(self, config, allocator, out, lse, partials, stamp, q_len):
        self.config, self.out, self.lse, self.q_len = config, out, lse, q_len
        self.size, self.row_count = out.shape[2], q_len * config.group
        self.lane, self.warp = cute.arch.lane_idx(), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.head, self.block, _ = cute.arch.block_idx()
        heads, blocks, _ = cute.arch.grid_dim()

        # (value, row, part): tails come first, then heads.
        layout = cute.make_layout((self.size + PARTIAL_PADDING, config.rows, 2 * WARPS))
        self.local = allocator.allocate_tensor(Float32, layout, 16)
        self.parcels = self.size // PARCEL_COLUMNS  # of a row
        layout = cute.make_layout((PARCEL_WORDS, self.parcels * config.rows, heads, blocks))
        self.posted = cute.make_tensor(partials.iterator, layout)[None, None, self.head, None]
        # A note for the run that each warp's head ends, and one for the run that leaves the block.
        self.notes = allocator.allocate_tensor(Int32, cute.make_layout((3, WARPS + 1)), 4)
        self.notes[REQUEST, cutlass.min(self.lane, WARPS)] = Int32(NO_RUN)
        cute.arch.sync_threads()
        self.sums, self.post = cute.make_rmem_tensor(2, Float32), Post(stamp)

    def note(self, run, request, position):
        for word, value in enumerate((request, position, self.warp)):
            self.notes[word, run] = value

    def store_log_sum(self, place, log_sum):
        if self.lse is not None:
            self.lse[place] = log_sum

    @cute.jit
    def finish_piece(self, result, share, request, position, stop):
        opens, closes = position >= share.begin, stop <= share.end
        if closes & ~opens:
            self.note(self.warp, request, position)
        if ~closes & (share.end == share.block_end):
            self.note(WARPS, request, position)
        partial = self.local[None, None, self.warp + WARPS * Int32(closes)]
        for tile in cutlass.range_constexpr(self.config.rows // 8):
            for pair in cutlass.range_constexpr(2):
                row, values = 8 * tile + 2 * (self.lane & 3) + pair, result.values[pair, None, None, tile]
                if row < self.row_count:
                    if opens & closes:
                        self.store_runs(values, self.out[*self.place_of(row, request), None])
                    else:
                        self.store_runs(values, partial[None, row])
            row = 8 * tile + (self.lane >> 2)
            partial_row = partial[None, row]
            if ~(opens & closes):
                partial_row[self.size] = result.log_sums[tile]
            elif row < self.row_count:
                self.store_log_sum(self.place_of(row, request), result.log_sums[tile])

    def place_of(self, row, request):
        return place_of(row, request * self.q_len, self.head, self.config.group)

    def store_runs(self, values, row):
        run, chunks = values.shape
        for chunk in range(chunks):
            copy_converted(values[None, chunk], cute.local_tile(row, (run,), (8 * chunk + (self.lane >> 2),)))

    def row_of(self, job):
        return Int32(Uint32(job) // self.parcels)

    def own_columns(self, row, job):
        return cute.local_tile(row, (2,), (32 * (job & self.parcels - 1) + self.lane,))

    @cute.jit
    def merge_all(self, share):
        """A job is one parcel of a run. Warps take them in turn, from the last run, for which later blocks wait."""
        job, jobs = self.warp, self.row_count * self.parcels
        has_run = self.notes[REQUEST, cutlass.min(self.lane, WARPS)] != NO_RUN
        runs = Int32(cute.arch.vote_ballot_sync(has_run & (self.lane <= WARPS)))
        while runs != 0:
            run = compute("bfind.u32", runs)
            while job < jobs:
                self.merge(share, run, job)
                job += WARPS
            runs, job = runs ^ 1 << run, job - jobs

    @cute.jit
    def merge(self, share, run, job):
        request, position, last_warp = map(cute.arch.make_warp_uniform, (self.notes[word, run] for word in range(3)))
        leaves_block = run == WARPS
        first_warp = Int32(Uint32(cutlass.max(position - share.block_begin, 0)) // Uint32(share.size))
        count, last_part = last_warp - first_warp + 1, last_warp + WARPS * Int32(~leaves_block)
        self.sums.fill(0.0)
        peak, total = Float32(0.0), Float32(0.0)
        if count > 2:
            peak, total = self.absorb_local(WARPS, job, first_warp, count, last_part)
        else:
            peak, total = self.absorb_local(2, job, first_warp, count, last_part)

        first_block = Int32(Uint32(position) // Uint32(share.block_size))
        earlier = Uint32(self.block - first_block)
        teams, teammates = Int32(earlier // TEAM), Int32(earlier % TEAM)
        first, stride = self.block - teammates, Int32(1)
        count = teammates if ~leaves_block | (teammates == TEAM - 1) else Int32(0)
        for _ in cutlass.range(2 if ~leaves_block & (teams > 0) else 1, unroll=1):
            # Spare loads cost as much time as any, so there are three sizes.
            if count > 8:
                peak, total = self.absorb_posted(MOST_PARTS, job, first, stride, count, peak, total)
            elif count > 2:
                peak, total = self.absorb_posted(8, job, first, stride, count, peak, total)
            elif count > 0:
                peak, total = self.absorb_posted(2, job, first, stride, count, peak, total)
            first, stride, count = first_block + TEAM - 1, Int32(TEAM), teams

        log_sum, factor = close_row(peak, total)
        self.sums.store(self.sums.load() * factor)
        if leaves_block:
            self.post.send(self.parcel_of(job, self.block), self.sums, log_sum)
        else:
            place = self.place_of(self.row_of(job), request)
            copy_converted(self.sums, self.own_columns(self.out[*place, None], job))
            self.store_log_sum(place, log_sum)

    def parcel_of(self, job, block):
        return self.posted[None, job, block].iterator.toint()

    def absorb_local(self, most, job, first, count, last):
        """The `count` parts from `first` on, except that the final one is `last`. Spare loads repeat it."""

        def part(index):
            return self.local[None, self.row_of(job), pick(index < count - 1, first + index, last)]

        values = cute.make_rmem_tensor((2, most), Float32)
        for index in range(most):
            cute.autovec_copy(self.own_columns(part(index), job), values[None, index])
        return self.absorb(values, part(self.lane)[self.size], count, -math.inf, 0.0)

    def absorb_posted(self, most, job, first, stride, count, peak, total):
        """Every `stride`-th block's part from `first` on. Spare loads repeat the last."""
        start, distance = self.parcel_of(job, first), Uint32(4 * stride * self.posted.stride[2])

        def part(index):
            return start + Int64(Uint32(cutlass.min(index, count - 1)) * distance)

        values = cute.make_rmem_tensor((2, most), Float32)
        return self.absorb(values, self.post.receive(part, part(self.lane), values), count, peak, total)

    def absorb(self, values, log_sum, count, peak, total):
        """Add the first `count` parts of `values` to the sums. Lane `i` has the `log_sum` of part `i`."""
        log_sum = choose(self.lane < count, log_sum, -math.inf)
        new_peak = cute.arch.fmax(Float32(peak), warp_maximum(log_sum))
        weight, decay = exp2(log_sum - finite_or_zero(new_peak)), exp2(peak - finite_or_zero(new_peak))
        sums, total = self.sums.load() * decay, total * decay
        for index in range(values.shape[1]):
            part_weight = cute.arch.shuffle_sync(weight, index)
            sums, total = sums + values[None, index].load() * part_weight, total + part_weight
        self.sums.store(sums)
        return new_peak, total
