"""Puts together the requests that the decoding kernel's shares cut apart, in a fixed order.

A warp leaves at most two partial results in shared memory: a tail, whose request goes on in the next share, and a head,
which ends a request from the share before. The block merges each run of them. A run that goes on in the next block is
published in global memory, and the block where the request ends collects it. A block waits only for earlier ones, which
the hardware starts first. A warp publishes before it collects for another run, so waits never form a long chain.

A published row is marked by the process's stamp, 64 random bits, which its reader wipes. So scratch needs no clearing.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from fi_attention.gqa.kernels.cute_rows import across, choose, close_row, exp2, finite_or_zero, place_of
from fi_attention.gqa.kernels.work import PARTIAL_PADDING
from fi_core.kernels.cute_parts import copy_converted

PARTS_AT_ONCE = 16
TEAM = PARTS_AT_ONCE + 1  # in a long run of blocks, the last of each team merges its team first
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


class Combine:
    def __init__(self, config, allocator, out, lse, partials, stamp, q_len):
        self.config, self.out, self.lse, self.stamp, self.q_len = config, out, lse, stamp, q_len
        self.size, self.row_count = out.shape[2], q_len * config.group
        self.lane, self.warp = cute.arch.lane_idx(), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.head, self.block, _ = cute.arch.block_idx()
        heads, blocks, _ = cute.arch.grid_dim()

        # Both are (value, row, part). Tails come first in `local`, then heads.
        width = self.size + PARTIAL_PADDING
        self.local = allocator.allocate_tensor(Float32, cute.make_layout((width, config.rows, 2 * config.warps)), 16)
        by_head = cute.make_tensor(partials.iterator, cute.make_layout((width, config.rows, heads, blocks)))
        self.published = by_head[None, None, self.head, None]
        # A note for the run that each warp's head ends, and one for the run that leaves the block.
        self.notes = allocator.allocate_tensor(Int32, cute.make_layout((3, config.warps + 1)), 4)
        self.notes[REQUEST, cutlass.min(self.lane, config.warps)] = Int32(NO_RUN)

        self.columns = self.size // 32  # of a row, for each lane
        self.sums = cute.make_rmem_tensor(self.columns, Float32)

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
            self.note(self.config.warps, request, position)
        partial = self.local[None, None, self.warp + self.config.warps * Int32(closes)]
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

    def own_columns(self, row):
        return cute.local_tile(row, (self.columns,), (self.lane,))

    def stamp_of(self, row):
        return cute.recast_ptr(row.iterator + self.size + 2, dtype=Int64)

    @cute.jit
    def merge_all(self, share):
        """Warps take rows of runs in turn, from the last run to the first: later blocks are waiting for the last."""
        run, row = self.job(self.lane)
        jobs = cute.arch.vote_ballot_sync((run >= 0) & (row < self.row_count) & self.has_run(run))
        while jobs != 0:
            lowest = Int32(cute.arch.popc(~jobs & (jobs - 1)))
            self.merge(share, *self.job(lowest))
            jobs &= jobs - 1

    def job(self, turn):
        index = Uint32(self.warp + self.config.warps * turn)
        return self.config.warps - Int32(index // self.config.rows), Int32(index % self.config.rows)

    def has_run(self, run):
        return self.notes[REQUEST, cutlass.max(run, 0)] != NO_RUN

    @cute.jit
    def merge(self, share, run, row):
        request, position, last_warp = map(cute.arch.make_warp_uniform, (self.notes[word, run] for word in range(3)))
        leaves_block = run == self.config.warps
        first_warp = Int32(Uint32(cutlass.max(position - share.block_begin, 0)) // Uint32(share.size))
        last_part = last_warp + self.config.warps * Int32(~leaves_block)
        self.sums.fill(0.0)
        local, published = self.local[None, row, None], self.published[None, row, None]
        peak, total = self.absorb(local, first_warp, 1, last_warp - first_warp + 1, last_part, -math.inf, 0.0)

        first_block = Int32(Uint32(position) // Uint32(share.block_size))
        earlier = Uint32(self.block - first_block)
        teams, teammates = Int32(earlier // TEAM), Int32(earlier % TEAM)
        first, stride = self.block - teammates, Int32(1)
        count = teammates if ~leaves_block | (teammates == TEAM - 1) else Int32(0)
        for _ in cutlass.range(2 if ~leaves_block & (teams > 0) else 1, unroll=1):
            if count > 0:
                self.collect(published[None, first + stride * cutlass.min(self.lane, count - 1)])
                peak, total = self.absorb(published, first, stride, count, first + stride * (count - 1), peak, total)
            first, stride, count = first_block + TEAM - 1, Int32(TEAM), teams

        log_sum, factor = close_row(peak, total)
        self.sums.store(self.sums.load() * factor)
        if leaves_block:
            self.publish(published[None, self.block], log_sum)
        else:
            copy_converted(self.sums, self.own_columns(self.out[*self.place_of(row, request), None]))
            self.store_log_sum(self.place_of(row, request), log_sum)

    def absorb(self, partials, first, stride, count, last, peak, total):
        """Add `count` parts to the sums: every `stride`-th from `first`, except that the final one is `last`."""

        def part(index):
            return partials[None, Int32(cutlass.select_(index < count - 1, first + stride * index, last))]

        values = cute.make_rmem_tensor((self.columns, PARTS_AT_ONCE), Float32)
        for index in range(PARTS_AT_ONCE):
            cute.autovec_copy(self.own_columns(part(index)), values[None, index])
        index = self.lane & PARTS_AT_ONCE - 1
        log_sum = choose(index < count, part(index)[self.size], -math.inf)
        new_peak = cute.arch.fmax(Float32(peak), across(PARTS_AT_ONCE, log_sum, cute.arch.fmax))
        weight, decay = exp2(log_sum - finite_or_zero(new_peak)), exp2(peak - finite_or_zero(new_peak))
        sums = self.sums.load() * decay
        for index in range(PARTS_AT_ONCE):
            sums += values[None, index].load() * cute.arch.shuffle_sync(weight, index)
        self.sums.store(sums)
        return new_peak, total * decay + across(PARTS_AT_ONCE, weight)

    @cute.jit
    def publish(self, row, log_sum):
        cute.autovec_copy(self.sums, self.own_columns(row))
        row[self.size] = log_sum
        cute.arch.sync_warp()
        if self.lane == 0:
            cute.arch.store(self.stamp_of(row), self.stamp, sem="release", scope="gpu")

    @cute.jit
    def collect(self, row):
        """Wait for each lane's row, and wipe its stamp."""
        arrived = Boolean(False)
        while ~arrived:
            found = cute.arch.load(self.stamp_of(row), Int64, sem="acquire", scope="gpu")
            arrived = cute.arch.vote_all_sync(found == self.stamp)
        cute.arch.sync_warp()
        cute.arch.store(self.stamp_of(row), ~self.stamp)
