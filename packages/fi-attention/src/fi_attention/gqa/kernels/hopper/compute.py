"""The multiplying warpgroups of the Hopper kernel.

Each step issues the next tile's Q K^T and the last tile's P V together, then takes the softmax while they run. The
warpgroups take turns on the tensor cores. Steps run on across pieces, so that storing one hides under the next.
"""

import cutlass
from cutlass import Float32, Int32, Uint32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_attention.gqa.kernels.hopper.mailbox import NO_MORE_WORK, tile_count
from fi_attention.gqa.kernels.hopper.softmax import Softmax
from fi_attention.gqa.kernels.hopper.widen import convert_query
from fi_core.kernels.cute_parts import by_row, computed_here, start_product


class Compute:
    def __init__(self, config, shared, warp_index, output, q_dtype, rule, scoring, gathered):
        self.config, self.shared, self.output = config, shared, output
        self.q_dtype, self.has_bits, self.gathered = q_dtype, rule.bits is not None, gathered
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
        self.softmax = Softmax(config, self.scores, self.first_row, rule, scoring, output.lse is not None)

    @cute.jit
    def run(self):
        turn, step = Int32(0), Int32(0)
        self.values.fill(0.0)
        more = self.shared.mail.wait_for_head(turn) != NO_MORE_WORK
        if more:
            if self.team == self.config.teams - 1:
                self.pass_turn()
            self.wait_for_queries(turn)
            self.start_scores(turn, step)
            self.pass_turn()
            self.open_piece(turn, step, 0)
            self.round_weights()
            while more:
                step = self.rest_of_piece(turn, step + 1)
                more = self.shared.mail.wait_for_head(turn + 1) != NO_MORE_WORK
                if more:
                    self.wait_for_queries(turn + 1)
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
        """All tiles after the first, which `step` follows. Those from `low` up to `high` need no mask."""
        piece, sight, keys = self.shared.mail.piece(turn), self.shared.mail.sight(turn), self.config.keys
        left = tile_count(piece, keys) - 1
        end = cutlass.min(sight.horizon, sight.masked_from) if const_expr(self.has_bits) else sight.horizon
        high = cutlass.min(Int32(Uint32(cutlass.max(end - piece.key_first, 0)) // keys), left)
        low = Int32(Uint32(cutlass.max(sight.floor + piece.q_count - 2 + keys - piece.key_first, 0)) // keys)
        left, high, low = map(cute.arch.make_warp_uniform, (left, high, cutlass.min(low, high)))
        after = step + left
        while step < after:
            for current in cutlass.range(step, after - high, unroll=1):
                self.next_tile(turn, current, after - 1 - current)
            for current in cutlass.range(after - high, after - low, unroll=1):
                self.next_tile(turn, current, None)
            step, high, low = after - low, Int32(0), Int32(0)
        self.shared.q_ring.release(turn, self.lane == 0)
        return after

    @cute.jit
    def next_tile(self, turn, step, masked_tile):
        self.start_scores(turn, step)
        self.start_values(step - 1)
        self.pass_turn()
        visible = None if const_expr(masked_tile is None) else self.find_visible(turn, masked_tile)
        self.finish_scores(step, 1)
        grew = self.softmax.weigh(visible, False)
        self.finish_values(step - 1)
        self.round_weights()
        if cute.arch.vote_any_sync(grew):
            self.scale_values(self.softmax.decay)

    def open_piece(self, turn, step, still_running):
        visible = self.find_visible(turn, tile_count(self.shared.mail.piece(turn), self.config.keys) - 1)
        self.finish_scores(step, still_running)
        self.softmax.weigh(visible, True)

    def find_visible(self, turn, tile):
        return self.softmax.find_visible(self.shared.mail.piece(turn), self.shared.mail.sight(turn), tile)

    def wait_for_queries(self, turn):
        ring, q = self.shared.q_ring, self.shared.q
        ring.wait_full(turn)
        if self.q_dtype is not self.dtype:
            tile, first_row = q.iterator + q.layout((0, 0, ring.stage(turn))), computed_here(self.first_row)
            for row in range(2):
                sizes = self.config.rows, cute.size(q, mode=[1])
                self.softmax.rescale(row, convert_query(self.q_dtype, tile, *sizes, first_row + 8 * row))
            cute.arch.fence_view_async_shared()
            cute.arch.barrier(barrier_id=4 + self.team, number_of_threads=128)

    def take_turn(self):
        if self.config.teams > 1:
            cute.arch.barrier(barrier_id=1 + self.team, number_of_threads=256)

    def pass_turn(self):
        following = Int32(Uint32(self.team + 1) % self.config.teams)
        if self.config.teams > 1:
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

    def round_weights(self):
        cute.make_tensor(self.weights.iterator, self.scores.layout).store(self.scores.load().to(self.dtype))

    def scale_values(self, factors):
        values = by_row(self.values)
        for row in range(2):
            values[row, None].store(values[row, None].load() * factors[row])

    def close_sums(self, turn):
        self.softmax.close(self.shared.mail.piece(turn), self.shared.mail.head(turn))

    def store(self, turn):
        self.scale_values(self.softmax.factor)
        self.output.store(self.values, self.softmax.log_sum, self.shared.mail.piece(turn), self.shared.mail.head(turn))
