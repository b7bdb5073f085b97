"""Puts together the requests that the decoding kernel's shares cut apart, in a fixed order.

A warp leaves at most two partial results in shared memory: a tail, whose request goes on in the next share, and a head,
which ends a request from the share before. The block merges each run of them. A run that goes on in the next block is
posted in global memory, and the block where the request ends collects it. A block waits only for earlier ones, which
the hardware starts first. A warp posts before it collects for another run, so waits never form a long chain.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from fi_attention.gqa.kernels.cute_rows import choose, close_row, exp2, finite_or_zero, place_of
from fi_attention.gqa.kernels.decode.post import Post
from fi_attention.gqa.kernels.work import PARTIAL_PADDING
from fi_core.kernels.cute_parts import compute, copy_converted

FEW_PARTS = 2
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

        # Both are (value, row, part). Tails come first in `local`, then heads.
        layout = cute.make_layout((self.size + PARTIAL_PADDING, config.rows, 2 * config.warps))
        self.local = allocator.allocate_tensor(Float32, layout, 16)
        layout = cute.make_layout((2 * (self.size + PARTIAL_PADDING), config.rows, heads, blocks))
        self.posted = cute.make_tensor(partials.iterator, layout)[None, None, self.head, None]
        # A note for the run that each warp's head ends, and one for the run that leaves the block.
        self.notes = allocator.allocate_tensor(Int32, cute.make_layout((3, config.warps + 1)), 4)
        self.notes[REQUEST, cutlass.min(self.lane, config.warps)] = Int32(NO_RUN)
        cute.arch.sync_threads()

        self.columns = self.size // 32  # of a row, for each lane
        self.sums = cute.make_rmem_tensor(self.columns, Float32)
        self.post = Post(stamp, self.columns)
        self.at_once = config.parts_at_once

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
        peak, total = self.absorb_local(row, first_warp, last_warp - first_warp + 1, last_part)

        # In a long run of blocks, the last of each team merges its team first.
        team, first_block = self.at_once + 1, Int32(Uint32(position) // Uint32(share.block_size))
        earlier = Uint32(self.block - first_block)
        teams, teammates = Int32(earlier // team), Int32(earlier % team)
        first, stride, next_team = self.block - teammates, Int32(1), first_block + team - 1
        count = teammates if ~leaves_block | (teammates == team - 1) else Int32(0)
        teams = Int32(0) if leaves_block else teams
        while count + teams > 0:
            if count > FEW_PARTS:
                peak, total = self.absorb_posted(self.at_once, row, first, stride, count, peak, total)
            elif count > 0:
                peak, total = self.absorb_posted(FEW_PARTS, row, first, stride, count, peak, total)
            first, stride, count = next_team, Int32(team), cutlass.min(teams, self.at_once)
            next_team, teams = next_team + team * count, teams - count

        log_sum, factor = close_row(peak, total)
        self.sums.store(self.sums.load() * factor)
        if leaves_block:
            self.post.send(self.address_of(row, self.block), self.sums, log_sum)
        else:
            copy_converted(self.sums, self.own_columns(self.out[*self.place_of(row, request), None]))
            self.store_log_sum(self.place_of(row, request), log_sum)

    def address_of(self, row, block):
        return self.posted[None, row, block].iterator.toint()

    def absorb_local(self, row, first, count, last):
        """The `count` parts from `first` on, except that the final one is `last`."""

        def part(index):
            return self.local[None, row, Int32(cutlass.select_(index < count - 1, first + index, last))]

        values = cute.make_rmem_tensor((self.columns, self.config.warps), Float32)
        for index in range(self.config.warps):
            cute.autovec_copy(self.own_columns(part(index)), values[None, index])
        return self.absorb(values, part(self.lane & 15)[self.size], count, -math.inf, 0.0)

    def absorb_posted(self, most, row, first, stride, count, peak, total):
        """Every `stride`-th block's part from `first` on. Spare loads repeat the last."""

        def part(index):
            return self.address_of(row, first + stride * cutlass.min(index, count - 1))

        values = cute.make_rmem_tensor((self.columns, most), Float32)
        log_sum = self.post.receive(part, part(self.lane & 15), values)
        peak, total = self.absorb(values, log_sum, count, peak, total)
        for index in range(most):
            self.post.wipe(part(index))
        return peak, total

    def absorb(self, values, log_sum, count, peak, total):
        """Add the first `count` parts of `values` to the sums. Lanes `i` and `i + 16` have the `log_sum` of part `i`."""
        log_sum = choose(self.lane & 15 < count, log_sum, -math.inf)
        new_peak = cute.arch.fmax(Float32(peak), warp_maximum(log_sum))
        weight, decay = exp2(log_sum - finite_or_zero(new_peak)), exp2(peak - finite_or_zero(new_peak))
        sums, total = self.sums.load() * decay, total * decay
        for index in range(values.shape[1]):
            part_weight = cute.arch.shuffle_sync(weight, index)
            sums, total = sums + values[None, index].load() * part_weight, total + part_weight
        self.sums.store(sums)
        return new_peak, total
