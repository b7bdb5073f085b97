"""The warpgroup that multiplies queries by keys, and hands the weights on through shared memory."""

import math

import cutlass
from cutlass import Float32, Int32, Uint32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_attention.gqa.kernels.cute_keys import has_slots
from fi_attention.gqa.kernels.cute_rows import fp16_factors, place_of, scaled_to_fp16
from fi_attention.gqa.kernels.hopper.mailbox import NO_MORE_WORK, tile_count
from fi_attention.gqa.kernels.hopper.softmax import Softmax
from fi_attention.gqa.kernels.hopper.widen import chunk_of
from fi_attention.gqa.kernels.work import UNSPLIT
from fi_attention.mla.kernels.load import box_rows
from fi_core.kernels.cute_parts import (
    BOX_COLUMNS,
    ROW_BYTES,
    arrive,
    computed_here,
    load_matrices,
    pack_pair,
    start_product,
    store_matrices,
)


def is_full(ring, step):
    text = "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [{$r0}], {$r1}; selp.b32 {$w0}, 1, 0, p; }"
    operands = [Int32(ring.full(step).toint()), Int32(Uint32(step) // ring.barriers.shape[0]) & 1]
    return cute.arch.inline_ptx(text, write_only_types=[Int32], read_only_args=operands) != 0


def meet():
    cute.arch.barrier(barrier_id=1, number_of_threads=128)


class Scores:
    def __init__(self, config, shared, warp, q, has_rope, keys, rule, scoring, rope_scale, lse, partials):
        self.config, self.shared, self.warp, self.lane = config, shared, warp, cute.arch.lane_idx()
        self.has_rope, self.rope_scale, self.has_slots = has_rope, rope_scale, has_slots(keys)
        self.dtype, self.size, self.lse, self.partials = shared.tiles.element_type, q.shape[2], lse, partials
        self.converts_queries = q.element_type.width == 16 and q.element_type is not self.dtype
        self.first_row, self.width = 16 * warp + (self.lane >> 2), self.size + BOX_COLUMNS * has_rope
        self.gathered = box_rows(config, keys.k) == 1 and keys.k.element_type.width == 16

        def mma(a_source):
            modes = OperandMajorMode.K, OperandMajorMode.K
            return make_trivial_tiled_mma(
                self.dtype, self.dtype, *modes, Float32, (1, 1, 1), (64, config.keys), a_source
            )

        def columns(tensor, first, count):
            start = cute.domain_offset((0, first, *[0] * (cute.rank(tensor) - 2)), tensor).iterator
            return cute.make_tensor(
                start,
                cute.local_tile(
                    tensor, (cute.size(tensor, [0]), count), (0, 0, *[None] * (cute.rank(tensor) - 2))
                ).layout,
            )

        def operands(first, count):
            """For the columns that are not held."""
            part, q = self.rest_mma.get_slice(0), columns(shared.q_rest, first - self.held, count)
            return self.rest_mma.make_fragment_A(part.partition_A(q)), key_operand(self.rest_mma, first, count)

        def key_operand(mma, first, count):
            return mma.make_fragment_B(mma.get_slice(0).partition_B(columns(shared.tiles, first, count)))

        self.held = cute.size(shared.tiles, [1]) - cute.size(shared.q_rest, [1])
        self.held_mma, self.rest_mma = mma(warpgroup.OperandSource.RMEM), mma(warpgroup.OperandSource.SMEM)
        self.q = cute.make_rmem_tensor(((2, 2, 2), 1, self.held // 16), self.dtype)
        self.products = [(self.rest_mma, *operands(self.size, BOX_COLUMNS))] * has_rope
        if self.held < self.size:
            self.products.append((self.rest_mma, *operands(self.held, self.size - self.held)))
        self.products.append((self.held_mma, self.q, key_operand(self.held_mma, 0, self.held)))
        self.scores = cute.make_rmem_tensor(self.held_mma.partition_shape_C((64, config.keys)), Float32)
        self.softmax = Softmax(config, self.scores, self.first_row, rule, scoring, lse is not None)

    @cute.jit
    def run(self):
        mail, keys, turn, step = self.shared.mail, self.config.keys, Int32(0), Int32(0)
        while mail.wait_for_head(turn) != NO_MORE_WORK:
            self.take_queries(step)
            step += self.config.query_steps
            count = cute.arch.make_warp_uniform(tile_count(mail.piece(turn), keys))
            seen_by_all = cutlass.min(mail.sight(turn).horizon, mail.piece(turn).key_end) - mail.piece(turn).key_first
            plain_tiles = cute.arch.make_warp_uniform(Int32(Uint32(cutlass.max(seen_by_all, 0)) // keys))
            for done in cutlass.range(count, unroll=1):
                self.multiply(step + done, done > 0)
                self.weigh(turn, step + done, count - 1 - done, plain_tiles)
                self.store_weights(step + done)
            step += count
            self.close(turn, step - 1)
            turn += 1

    def hand_on(self, step, applies=True):
        arrive(self.shared.weighed.full(step), (self.lane == 0) & applies)

    def address(self, tile, rows, column):
        """This lane's, for moving the warp's 16 rows of 16 columns in a tile of `rows`."""
        row, chunk = 16 * self.warp + (self.lane & 15) & rows - 1, column % BOX_COLUMNS // 8 + (self.lane >> 4)
        return chunk_of(tile, row, chunk) + column // BOX_COLUMNS * rows * ROW_BYTES

    def convert_queries(self, tile):
        """To fp16, in place. A lane's even words are of its first row, and its odd ones of its second."""
        factors = []
        for row in range(2):
            loads = (load_matrices(self.address(tile, self.config.keys, column)) for column in range(0, self.width, 16))
            up, down = fp16_factors(word for words in loads for word in words[row::2])
            self.softmax.rescale(row, down)
            factors.append(up)
        self.scale_queries(tile, tuple(factors))

    @cute.jit
    def scale_queries(self, tile, factors):
        for block in cutlass.range(self.width // BOX_COLUMNS, unroll=1):
            self.scale_block(tile + cute.assume(block * self.config.keys * BOX_COLUMNS, 8 * BOX_COLUMNS), factors)

    def scale_block(self, block, factors):
        addresses = [self.address(block, self.config.keys, column) for column in range(0, BOX_COLUMNS, 16)]
        for address, words in [(address, load_matrices(address)) for address in addresses]:
            store_matrices(address, [scaled_to_fp16(word, factors[index % 2]) for index, word in enumerate(words)])

    def take_queries(self, step):
        """Out of the ring, into registers as far as those reach."""
        keys, steps = self.config.keys, range(self.config.query_steps)
        tile, registers = (
            self.shared.tile(step + Int32(Uint32(16 * self.warp) // keys)),
            cute.recast_tensor(self.q, Int32),
        )
        for part in steps:
            self.shared.ring.wait_full(step + part)
        if self.converts_queries:
            self.convert_queries(tile)
            cute.arch.sync_warp()
        for column in reversed(range(0, self.width, 16)):
            words = load_matrices(self.address(tile, keys, column))
            if column < self.held:
                for index, word in enumerate(words):
                    registers[column // 4 + index] = word
            else:
                store_matrices(self.address(self.shared.q_rest.iterator, self.config.rows, column - self.held), words)
        cute.arch.fence_view_async_shared()
        meet()
        for part in steps:
            self.hand_on(step + part)
        self.softmax.peak.fill(-math.inf)
        self.softmax.total.fill(0.0)

    def multiply(self, step, follows):
        """If the tile is there, the last one's weights wait, so that their product runs under the next softmax."""
        ring, stage = self.shared.ring, self.shared.ring.stage(step)
        is_ready = is_full(ring, step) if self.config.holds else cutlass.Boolean(False)
        self.hand_on(step - 1, follows & ~is_ready)
        ring.wait_full(step)
        if self.gathered:
            cute.arch.fence_view_async_shared()  # wgmma sees only the copy engine's writes without it
        for index, (mma, q, k) in enumerate(self.products):
            start_product(mma, self.scores, q, k[None, None, None, stage], index > 0)
            if index == 0 and self.has_rope and self.rope_scale is not None:
                warpgroup.wait_group(0)
                self.scores.store(self.scores.load() * self.rope_scale)
        self.hand_on(step - 1, follows & is_ready)
        warpgroup.wait_group(0)

    @cute.jit
    def weigh(self, turn, step, tile, plain_tiles):
        if const_expr(self.has_slots):
            words = cute.recast_tensor(self.shared.filled, Int32)
            visible = words[self.lane & self.config.keys // 32 - 1, self.shared.ring.stage(step)]
            self.softmax.weigh((visible, visible), False)
        elif tile < plain_tiles:
            self.weigh_visible(None)
        else:
            self.weigh_visible(self.find_visible(turn, tile))

    def weigh_visible(self, visible):
        self.softmax.weigh(visible, False)

    def find_visible(self, turn, tile):
        return self.softmax.find_visible(self.shared.mail.piece(turn), self.shared.mail.sight(turn), tile)

    def store_weights(self, step):
        weights, stage, lane = self.shared.weights, self.shared.ring.stage(step), computed_here(self.lane)
        row_bytes, row = 2 * self.config.keys, 16 * self.warp + (lane & 15)
        start = Int32((weights.iterator + weights.layout((0, 0, stage))).toint()) + row * row_bytes
        swizzle = row * row_bytes >> 7 & row_bytes // 16 - 1
        meet()  # no warp still reads the rope part
        for pair in range(self.config.keys // 16):
            scores = [self.scores[8 * pair + index] for index in range(8)]
            words = [pack_pair(self.dtype, *scores[index : index + 2]) for index in range(0, 8, 2)]
            store_matrices(start + 16 * (2 * pair + (lane >> 4) ^ swizzle), words)
        self.note(self.shared.decays, self.softmax.decay, stage)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()

    def note(self, notes, values, stage):
        for index in range(2):
            notes[self.first_row + 8 * index, stage] = values[index]

    @cute.jit
    def close(self, turn, step):
        piece, head, group = self.shared.mail.piece(turn), self.shared.mail.head(turn), self.config.group
        lse, partials = self.lse, self.partials
        self.softmax.close(piece, head)
        self.note(self.shared.factors, self.softmax.factor, self.shared.ring.stage(step))
        cute.arch.sync_warp()
        self.hand_on(step)
        for index in cutlass.range_constexpr(2):
            row, log_sum = computed_here(self.first_row) + 8 * index, self.softmax.log_sum[index]
            if row < piece.q_count * group:
                if piece.slot != UNSPLIT:
                    partials[piece.slot, head, row, self.size] = log_sum
                elif const_expr(lse is not None):
                    lse[place_of(row, piece.q_first, head, group)] = log_sum
