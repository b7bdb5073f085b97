"""The multiplying warpgroups of the Hopper kernel.

Each step issues the next tile's Q K^T and the last tile's P V together, then takes the softmax while they run. The
warpgroups take turns on the tensor cores. Steps run on across pieces, so that storing one hides under the next.
"""

import math
import operator

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_attention.gqa.kernels.cute_rows import SLACK, across, choose, close_row, exp2, finite_or_zero
from fi_attention.gqa.kernels.hopper.shared import HEAD, NO_MORE_WORK, tile_count
from fi_core.kernels.cute_parts import by_row, start_product


def fold(values, combine):
    """Four chains, because one would leave the warp waiting on each result."""
    chains = values[:4]
    for index, value in enumerate(values[4:]):
        chains[index % 4] = combine(chains[index % 4], value)
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]))


class Compute:
    def __init__(self, config, shared, warp_index, output, scale, out_scale, gathered):
        self.config, self.shared, self.output = config, shared, output
        self.scale, self.out_scale, self.gathered = scale, out_scale, gathered
        self.dtype, self.size = shared.v.element_type, cute.size(shared.v, mode=[1])
        self.team, self.lane = warp_index >> 2, cute.arch.lane_idx()
        self.first_row = warp_index * 16 + (self.lane >> 2)

        def mma(b_mode, columns, a_source):
            shape = (config.teams, 1, 1), (64, columns)
            return make_trivial_tiled_mma(self.dtype, self.dtype, OperandMajorMode.K, b_mode, Float32, *shape, a_source)

        self.qk = mma(OperandMajorMode.K, config.keys, warpgroup.OperandSource.SMEM)
        self.pv = mma(OperandMajorMode.MN, self.size, warpgroup.OperandSource.RMEM)
        v_transposed = cute.make_tensor(shared.v.iterator, cute.select(shared.v.layout, mode=[1, 0, 2]))
        qk_part, pv_part = self.qk.get_slice(self.team * 128), self.pv.get_slice(self.team * 128)
        self.q = self.qk.make_fragment_A(qk_part.partition_A(shared.q))
        self.k = self.qk.make_fragment_B(qk_part.partition_B(shared.k))
        self.v = self.pv.make_fragment_B(pv_part.partition_B(v_transposed))

        self.scores = cute.make_rmem_tensor(self.qk.partition_shape_C((config.rows, config.keys)), Float32)
        self.values = cute.make_rmem_tensor(self.pv.partition_shape_C((config.rows, self.size)), Float32)
        # wgmma wants its A operand in the very order in which it leaves an accumulator.
        self.weights = cute.make_rmem_tensor(((2, 2, 2), 1, config.keys // 16), self.dtype)
        self.peak, self.total, self.decay, self.log_sum, self.factor = (
            cute.make_rmem_tensor(2, Float32) for _ in range(5)
        )

    @cute.jit
    def run(self):
        turn, step = Int32(0), Int32(0)
        self.values.fill(0.0)
        more = self.shared.wait_for_head(turn) != NO_MORE_WORK
        if more:
            if self.team == self.config.teams - 1:
                self.pass_turn()
            self.shared.q_ring.wait_full(turn)
            self.start_scores(turn, step)
            self.pass_turn()
            self.open_piece(turn, step, 0)
            self.round_weights()
            while more:
                step = self.rest_of_piece(turn, step + 1)
                more = self.shared.wait_for_head(turn + 1) != NO_MORE_WORK
                if more:
                    self.shared.q_ring.wait_full(turn + 1)
                    self.start_scores(turn + 1, step)
                    self.start_values(step - 1)
                    self.pass_turn()
                    self.close_sums(turn)
                    self.open_piece(turn + 1, step, 1)
                    self.finish_values(step - 1)
                    self.store(turn)
                    self.values.fill(0.0)
                    self.round_weights()
                    turn += 1
            self.start_values(step - 1)
            self.close_sums(turn)
            self.finish_values(step - 1)
            self.store(turn)
            if self.team == 0:
                self.take_turn()  # the last one passed on

    @cute.jit
    def rest_of_piece(self, turn, step):
        """All tiles after the first, which `step` follows."""
        piece, keys = self.shared.piece(turn), self.config.keys
        left = tile_count(piece, keys) - 1
        unmasked = cutlass.min(Int32(Uint32(cutlass.max(piece.horizon - piece.key_first, 0)) // keys), left)
        left, unmasked = cute.arch.make_warp_uniform(left), cute.arch.make_warp_uniform(unmasked)
        for done in cutlass.range(left - unmasked, unroll=1):
            self.next_tile(turn, step + done, left - 1 - done)
        for later in cutlass.range(step + left - unmasked, step + left, unroll=1):
            self.next_tile(turn, later, None)
        self.shared.q_ring.release(turn, self.lane == 0)
        return step + left

    @cute.jit
    def next_tile(self, turn, step, masked_tile):
        self.start_scores(turn, step)
        self.start_values(step - 1)
        self.pass_turn()
        self.finish_scores(step, 1)
        if const_expr(masked_tile is not None):
            self.mask(turn, masked_tile)
        grew = self.softmax(False)
        self.finish_values(step - 1)
        self.round_weights()
        if cute.arch.vote_any_sync(grew):
            self.scale_values(self.decay)

    def open_piece(self, turn, step, still_running):
        last_tile = tile_count(self.shared.piece(turn), self.config.keys) - 1
        self.finish_scores(step, still_running)
        self.mask(turn, last_tile)
        self.softmax(True)

    def take_turn(self):
        cute.arch.barrier(barrier_id=1 + self.team, number_of_threads=256)

    def pass_turn(self):
        following = Int32(Uint32(self.team + 1) % self.config.teams)
        cute.arch.barrier_arrive(barrier_id=1 + following, number_of_threads=256)

    def wait_for_tile(self, ring, step):
        ring.wait_full(step)
        if self.gathered:
            cute.arch.fence_view_async_shared()  # wgmma sees only the copy engine's writes without it

    def start_scores(self, turn, step):
        queries = self.q[None, None, None, self.shared.q_ring.stage(turn)]
        self.wait_for_tile(self.shared.k_ring, step)
        self.take_turn()
        start_product(self.qk, self.scores, queries, self.k[None, None, None, self.shared.k_ring.stage(step)], False)

    def start_values(self, step):
        self.wait_for_tile(self.shared.v_ring, step)
        start_product(
            self.pv, self.values, self.weights, self.v[None, None, None, self.shared.v_ring.stage(step)], True
        )

    def finish_scores(self, step, still_running):
        warpgroup.wait_group(still_running)
        self.shared.k_ring.release(step, self.lane == 0)

    def finish_values(self, step):
        # This wait is long over, but its branch stops the assembler from moving the next one above the softmax.
        self.shared.v_ring.wait_full(step)
        warpgroup.wait_group(0)
        self.shared.v_ring.release(step, self.lane == 0)

    def mask(self, turn, tile):
        piece, scores = self.shared.piece(turn), by_row(self.scores)
        first_key = piece.key_first + tile * self.config.keys + (self.lane & 3) * 2
        for row in range(2):
            query = Int32(Uint32(self.first_row + 8 * row) // self.config.group)
            visible = cutlass.min(piece.horizon + query, piece.key_end) - first_key
            for column in range(cute.size(scores, mode=[1])):
                seen = visible > column // 2 * 8 + column % 2
                scores[row, column] = choose(seen, scores[row, column], -math.inf)

    def softmax(self, is_first):
        """Turn scores into weights. Returns whether a row's maximum moved, so that its output must decay."""
        scores, grew = by_row(self.scores), Boolean(False)
        columns = range(cute.size(scores, mode=[1]))
        for row in range(2):
            peak = across(4, fold([scores[row, c] for c in columns], cute.arch.fmax), cute.arch.fmax) * self.scale
            if not is_first:
                moves = peak > self.peak[row] + SLACK
                self.decay[row] = choose(moves, exp2(self.peak[row] - peak), 1.0)
                peak, grew = choose(moves, peak, self.peak[row]), grew | moves
            self.peak[row] = peak
            shift = finite_or_zero(peak)
            for column in columns:
                scores[row, column] = exp2(scores[row, column] * self.scale - shift)
            total = fold([scores[row, column] for column in columns], operator.add)
            self.total[row] = total if is_first else self.total[row] * self.decay[row] + total
        return grew

    def round_weights(self):
        cute.make_tensor(self.weights.iterator, self.scores.layout).store(self.scores.load().to(self.dtype))

    def scale_values(self, factors):
        values = by_row(self.values)
        for row in range(2):
            values[row, None].store(values[row, None].load() * factors[row])

    def close_sums(self, turn):
        failed = self.shared.piece(turn).failed != 0
        for row in range(2):
            self.log_sum[row], factor = close_row(self.peak[row], choose(failed, math.nan, across(4, self.total[row])))
            self.factor[row] = factor * self.out_scale

    def store(self, turn):
        self.scale_values(self.factor)
        piece, head = self.shared.piece(turn), self.shared.slot(turn)[HEAD]
        self.output.store(self.values, self.log_sum, piece, head)
