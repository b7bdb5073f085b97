"""The warpgroup that multiplies queries by keys, and hands the weights on through shared memory.

A tile's weights are made between the instructions of the next tile's product, and handed on past its middle. Their own
product then keeps the tensor cores busy while this warpgroup looks at the new scores.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from fi_attention.gqa.kernels.cute_keys import has_slots
from fi_attention.gqa.kernels.cute_rows import place_of
from fi_attention.gqa.kernels.hopper.mailbox import NO_MORE_WORK, tile_count
from fi_attention.gqa.kernels.work import PARTIAL_PADDING, UNSPLIT
from fi_attention.mla.kernels.load import box_rows
from fi_attention.mla.kernels.queries import STEP_COLUMNS, Queries
from fi_attention.mla.kernels.softmax import SplitSoftmax
from fi_core.kernels.cute_parts import arrive, computed_here, pack_pair, pick, store_matrices


def is_full(barrier, phase):
    text = "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [{$r0}], {$r1}; selp.b32 {$w0}, 1, 0, p; }"
    done = cute.arch.inline_ptx(text, write_only_types=[Int32], read_only_args=[Int32(barrier.toint()), phase])
    return cute.arch.vote_all_sync(done != 0)


class Scores:
    def __init__(self, config, shared, warp, q, keys, rule, scoring, rope_scale, lse, partials):
        self.config, self.shared, self.warp, self.lane = config, shared, warp, cute.arch.lane_idx()
        self.size, self.rope_scale, self.lse, self.partials = q.shape[2], rope_scale, lse, partials
        self.has_slots, self.gathered = has_slots(keys), box_rows(config, keys.k) == 1
        self.first_row = 16 * warp + (self.lane >> 2)
        self.queries = Queries(config, shared, warp, q.element_type, self.size)
        shape = self.queries.held_mma.partition_shape_C((config.rows, config.keys))
        self.scores = cute.make_rmem_tensor(shape, Float32)
        self.softmax = SplitSoftmax(config, self.scores, self.first_row, rule, scoring, lse is not None)

    @cute.jit
    def run(self):
        mail, keys, turn, step = self.shared.mail, self.config.keys, Int32(0), Int32(0)
        while mail.wait_for_head(turn) != NO_MORE_WORK:
            step = self.open_piece(turn, step)
            count = cute.arch.make_warp_uniform(tile_count(mail.piece(turn), keys))
            seen_by_all = cutlass.min(mail.sight(turn).horizon, mail.piece(turn).key_end) - mail.piece(turn).key_first
            plain_tiles = cute.arch.make_warp_uniform(Int32(Uint32(cutlass.max(seen_by_all, 0)) // keys))
            # Dividing the step anew for each tile would hold up the products.
            stage, phase = self.shared.ring.stage(step), Int32(Uint32(step) // self.config.stages) & 1
            last_stage, is_ready = Int32(0), Boolean(False)
            for done in cutlass.range(count, unroll=1):
                if ~is_ready:
                    if done > 0:
                        self.hand_on_weights(last_stage)
                    self.wait_for_tile(stage, phase)
                    last_stage = stage  # where the zeros that take their place do no harm
                wraps = stage == self.config.stages - 1
                next_stage, phase = pick(wraps, 0, stage + 1), phase ^ Int32(wraps)
                self.start_scores(stage, last_stage, is_ready)
                is_ready = self.look_ahead(next_stage, phase)
                is_plain = self.is_plain(stage, count - done, plain_tiles)
                warpgroup.wait_group(0)
                if ~(self.is_steady() & is_plain):
                    self.adjust(turn, stage, count - 1 - done)
                self.keep_exponents()
                last_stage, stage = stage, next_stage
            step += count
            self.close(turn, last_stage)
            turn += 1

    def hand_on(self, stage, applies=True):
        arrive(self.shared.weighed.barriers.iterator + stage, (self.lane == 0) & applies)

    def hand_on_weights(self, stage):
        self.store_weights(stage)
        self.hand_on(stage)
        self.softmax.forget()

    def open_piece(self, turn, step):
        self.queries.take(step, self.shared.mail.piece(turn).q_count * self.config.group, self.softmax.rescale)
        for part in range(self.config.query_steps):
            self.hand_on(self.shared.ring.stage(step + part))
        self.softmax.open()
        return step + self.config.query_steps

    def see_tiles(self):
        if self.gathered:
            cute.arch.fence_view_async_shared()  # wgmma sees only the copy engine's writes without it

    def wait_for_tile(self, stage, phase):
        cute.arch.mbarrier_wait(self.shared.ring.barriers.iterator + stage, phase)
        self.see_tiles()

    def look_ahead(self, stage, phase):
        is_ready = is_full(self.shared.ring.barriers.iterator + stage, phase)
        self.see_tiles()
        return is_ready

    def start_scores(self, stage, last_stage, hands_on):
        steps, done = len(self.queries.steps), 0
        warpgroup.fence()
        if self.rope_scale is not None and self.queries.width > self.size:
            done = (self.queries.width - self.size) // STEP_COLUMNS
            self.queries.multiply(self.scores, stage, 0, done)
            warpgroup.commit_group()
            warpgroup.wait_group(0)
            self.scores.store(self.scores.load() * self.rope_scale)
            warpgroup.fence()
        started, past_half = done + 4, steps * 5 // 9
        self.queries.multiply(self.scores, stage, done, started)
        self.store_weights(last_stage)
        self.queries.multiply(self.scores, stage, started, past_half)
        self.hand_on(last_stage, hands_on)
        self.queries.multiply(self.scores, stage, past_half, steps)
        warpgroup.commit_group()

    def filled(self, stage):
        return cute.recast_tensor(self.shared.filled, Int32)[0, stage]

    def is_plain(self, stage, tiles_left, plain_tiles):
        """Whether every row sees every key of the tile."""
        return cute.arch.vote_all_sync(self.filled(stage) == -1) if self.has_slots else tiles_left <= plain_tiles

    def is_steady(self):
        return self.softmax.is_steady()

    def keep_exponents(self):
        self.softmax.keep_exponents()

    def adjust(self, turn, stage, tile):
        if self.has_slots:
            visible = [self.filled(stage)] * 2
        else:
            visible = self.softmax.find_visible(self.shared.mail.piece(turn), self.shared.mail.sight(turn), tile)
        self.softmax.adjust(visible)

    def store_weights(self, stage):
        weights, row = self.shared.weights, 16 * self.warp + (self.lane & 15)
        start = Int32(weights.iterator.toint()) + 2 * self.config.keys * (stage * self.config.rows + row)
        values = self.softmax.weights()
        for step in range(self.config.keys // STEP_COLUMNS):
            words = [pack_pair(weights.element_type, *values[8 * step + index :][:2]) for index in range(0, 8, 2)]
            store_matrices(start + 16 * (2 * step + (self.lane >> 4) ^ row >> 1 & 3), words)  # swizzled by 64 bytes
        self.note(self.shared.decays[None, stage], self.softmax.decay)

    def note(self, notes, values):
        for index in range(2):
            notes[self.first_row + 8 * index] = values[index]
        cute.arch.sync_warp()

    @cute.jit
    def close(self, turn, stage):
        mail, group, lse, partials = self.shared.mail, self.config.group, self.lse, self.partials
        piece, head = mail.piece(turn), mail.head(turn)
        self.store_weights(stage)
        self.softmax.close(piece, head)
        self.note(self.shared.factors[None, mail.ring.stage(turn)], self.softmax.factor)
        self.hand_on(stage)
        for index in cutlass.range_constexpr(2):
            row, log_sum = computed_here(self.first_row) + 8 * index, self.softmax.log_sum[index]
            if row < piece.q_count * group:
                if piece.slot != UNSPLIT:
                    partials[piece.slot, head, row, partials.shape[3] - PARTIAL_PADDING] = log_sum
                elif const_expr(lse is not None):
                    lse[place_of(row, piece.q_first, head, group)] = log_sum
