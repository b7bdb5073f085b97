"""The 16-bit partial results of Hopper's latent kernel, and their merge in a fixed order.

A small batch has few rows in up to a part for each SM, and its merge waits for instructions more than for memory. So a
lane adds up only a few parts of 8 columns. Up to 4 lanes of a warp share the parts of those columns, and then up to 8
warps.
"""

import functools
import math

import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, Uint32, cute
from cutlass.memory import SmemAllocator

from fi_attention.gqa.kernels.cute_rows import choose, close_row, exp2, finite_or_zero, place_of
from fi_attention.gqa.kernels.hopper.output import store_row
from fi_attention.gqa.kernels.work import PARTIAL_PADDING, Header, Merge
from fi_core.kernels.cute_parts import compute, divide, pack_pair, store_words

WARPS = 16  # of a block
COLUMNS = 8  # of a lane
PEAK, TOTAL, SUM_WORDS = COLUMNS, COLUMNS + 1, COLUMNS + 4  # a lane's sum: its columns, these two, and padding


def partial_dtype(out):
    """As precise as the weights were."""
    return out.element_type if out.element_type.width == 16 else BFloat16


def store_partial(dtype, own, address, lane):
    """Each 32 columns stay in the accumulator's order: a lane's four pairs together. The merge sorts them."""
    for first in range(0, cute.size(own) // 2, 4):
        words = [pack_pair(dtype, own[0, first + pair], own[1, first + pair]) for pair in range(4)]
        store_words(address + 16 * (first + (lane & 3)), words, None)


def add_terms(own, terms):
    """Each term is a list laid out like the sum `own`."""
    terms = [[own[word] for word in range(TOTAL + 1)], *terms]
    own[PEAK] = peak = functools.reduce(cute.arch.fmax, (term[PEAK] for term in terms))
    weights = [exp2(term[PEAK] - finite_or_zero(peak)) for term in terms]
    for word in (*range(COLUMNS), TOTAL):
        own[word] = sum(
            (x[word] * weight for x, weight in zip(terms[1:], weights[1:], strict=True)), own[word] * weights[0]
        )


def bits_for(count):
    return compute("bfind.u32", 2 * count - 1)


def clear(own):
    own.fill(0.0)
    own[PEAK] = Float32(-math.inf)


def add_parts(own, partials, merge, count, first, stride, chunk, dtype):
    """`count` parts from `first` on, `stride` apart. Spare loads repeat the last part, with no weight."""
    start, pitch = partials[merge.first_slot, None].iterator, Uint32(partials.stride[0])
    terms = []
    for part in (first + index * stride for index in range(count)):
        row = start + cute.assume(Int64(Uint32(cutlass.min(part, merge.parts - 1)) * pitch), 4)
        row, loaded = cute.make_tensor(row, partials.shape[1]), cute.make_rmem_tensor(COLUMNS, dtype)
        cute.autovec_copy(cute.local_tile(row, (COLUMNS // 2,), (chunk,)), cute.recast_tensor(loaded, Float32))
        log_sum = choose(part < merge.parts, row[partials.shape[1] - PARTIAL_PADDING], -math.inf)
        terms.append([*(Float32(loaded[column]) for column in range(COLUMNS)), log_sum, 1.0])
    add_terms(own, terms)


@cute.jit
def add_own_parts(own, partials, merge, first, stride, chunk, dtype: cutlass.Constexpr):
    """Spare loads cost as much time as any, so there are three sizes."""
    if merge.parts <= 2 * stride:
        add_parts(own, partials, merge, 2, first, stride, chunk, dtype)
    elif merge.parts <= 4 * stride:
        add_parts(own, partials, merge, 4, first, stride, chunk, dtype)
    else:
        for done in cutlass.range(0, merge.parts, 8 * stride, unroll=1):
            add_parts(own, partials, merge, 8, first + done, stride, chunk, dtype)


def add_lane(own, distance):
    add_terms(own, [[cute.arch.shuffle_sync_bfly(own[word], distance) for word in range(TOTAL + 1)]])


def add_stored(own, sums, counts):
    loaded = cute.make_rmem_tensor(SUM_WORDS, Float32)
    cute.autovec_copy(sums, loaded)
    loaded[PEAK] = choose(counts, loaded[PEAK], -math.inf)
    add_terms(own, [[loaded[word] for word in range(TOTAL + 1)]])


class MergeLatent:
    def __init__(self, group):
        self.group = group

    @cute.jit
    def __call__(self, blocks: Int32, grid_y: Int32, grid_z: Int32, plan, partials, out, lse, stream):
        self.kernel(plan, partials, out, lse).launch(
            grid=(blocks, 1, 1), block=(32 * WARPS, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, plan, partials, out, lse):
        """A job is a run of one row's columns, for a team of warps."""
        lane, warp = cute.arch.lane_idx(), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        blocks, (_, heads, rows, _) = cute.arch.grid_dim()[0], partials.shape
        own = cute.make_rmem_tensor(SUM_WORDS, Float32)
        stored = SmemAllocator().allocate_tensor(Float32, cute.make_layout((SUM_WORDS, 8, WARPS)), 16)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        tiles = plan[0, Header._fields.index("merges")] * heads
        # These many bits count the lanes and warps that share a tile's parts. The fewer tiles are split, the more parts
        # each has, and a lane should get four; but all jobs should run at once.
        runs = out.shape[2] // (32 * COLUMNS)
        room = compute("bfind.u32", WARPS * blocks // runs) - bits_for(tiles * rows)
        bits = cutlass.max(cutlass.min(5 - bits_for(tiles), room), 0)
        lane_bits, warp_bits = cutlass.min(bits, 2), cutlass.max(bits - 2, 0)
        run_bits, run_lanes = lane_bits + runs.bit_length() - 1, Int32(32) >> lane_bits
        jobs, team_size, sharer = tiles * rows << run_bits, Int32(1) << warp_bits, lane >> 5 - lane_bits
        member = warp & team_size - 1
        for first_job in cutlass.range(cute.arch.block_idx()[0], jobs, WARPS * blocks >> warp_bits, unroll=1):
            job = first_job + (warp >> warp_bits) * blocks
            row, tile = divide(job >> run_bits, tiles)
            index, head = divide(tile, heads)
            merge = Merge(*(plan[plan.shape[0] - 1 - index, word] for word in range(len(Merge._fields))))
            chunk = (job & (Int32(1) << run_bits) - 1) * run_lanes + (lane & run_lanes - 1)
            has_job = (job < jobs) & (row < merge.q_count * self.group)
            clear(own)
            if has_job:
                first, stride = (member << lane_bits) + sharer, Int32(1) << bits
                add_own_parts(own, partials[None, head, row, None], merge, first, stride, chunk, partial_dtype(out))
                for level in cutlass.range(lane_bits, unroll=1):
                    add_lane(own, Int32(16) >> level)
            if team_size > 1:
                self.gather_team(own, stored, warp, team_size, has_job & (member == 0))
            if has_job & (member == 0):
                self.store(own, out, lse, place_of(row, merge.q_first, head, self.group), chunk, sharer == 0)

    @cute.jit
    def gather_team(self, own, stored, warp, team_size, is_leader):
        lane = cute.arch.lane_idx()
        if lane < 8:
            cute.autovec_copy(own, stored[None, lane, warp])
        cute.arch.sync_threads()
        if is_leader:
            clear(own)
            for first in cutlass.range(0, team_size, 4, unroll=1):
                member = first + (lane >> 3)
                add_stored(own, stored[None, lane & 7, warp + (member & team_size - 1)], member < team_size)
            add_lane(own, 16)
            add_lane(own, 8)
        cute.arch.sync_threads()

    @cute.jit
    def store(self, own, out, lse, place, chunk, present):
        log_sum, factor = close_row(own[PEAK], own[TOTAL])
        pairs = cute.make_tensor(own.iterator, cute.make_layout((2, COLUMNS // 2)))
        pairs.store(pairs.load() * factor)
        store_row(pairs, cute.local_tile(out[*place, None], (4 * COLUMNS,), (chunk >> 2,)), chunk, present)
        if cutlass.const_expr(lse is not None):
            if present & (chunk == 0):
                lse[place] = log_sum
