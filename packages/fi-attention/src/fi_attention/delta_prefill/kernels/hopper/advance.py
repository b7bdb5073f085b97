"""The two warpgroups that hold a state in registers, 64 value rows each, and take it through the chunks.

Value rows are the rows of every product. So each result is the next product's left operand, and stays in registers.
"""

import math

import cutlass
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_attention.delta_prefill.kernels.hopper.invert import BLOCKS, pack
from fi_attention.delta_prefill.kernels.hopper.shared import (
    CHUNK,
    DECAY,
    KEY_FACTOR,
    QUERY_FACTOR,
    SIZE,
    STATE_FACTOR,
    start_of,
)
from fi_attention.delta_prefill.kernels.records import PADDING, Chunk
from fi_attention.gqa.kernels.cute_rows import choose
from fi_attention.gqa.kernels.hopper.output import store_pairs
from fi_core.kernels.cute_parts import (
    ROW_BYTES,
    by_row,
    chunk_of,
    computed_here,
    copy_converted,
    load_matrices,
    pick,
    start_product,
    store_matrices,
    unpack,
)


def _block(sums, block):
    return [sums[8 * block + index] for index in range(8)]


class State:
    def __init__(self, shared, warp):
        self.shared, self.warp, self.lane, self.dtype = shared, warp, cute.arch.lane_idx(), shared.k.element_type

        def mma(mode, columns):
            modes, source = (OperandMajorMode.K, mode), warpgroup.OperandSource.RMEM
            return make_trivial_tiled_mma(self.dtype, self.dtype, *modes, Float32, (1, 1, 1), (64, columns), source)

        self.by_token, self.by_key = mma(OperandMajorMode.K, CHUNK), mma(OperandMajorMode.MN, SIZE)
        self.values = cute.make_rmem_tensor(self.by_key.partition_shape_C((64, SIZE)), Float32)

    def rows(self, state):
        """Pairs of a lane's registers and the row of `state` that they belong to."""
        first = 16 * self.warp + (computed_here(self.lane) >> 2)
        return [(by_row(self.values)[index, (None, None)], state[first + 8 * index, None]) for index in range(2)]

    def load(self, state):
        for own, row in self.rows(state):
            for pair in range(SIZE // 8):
                loaded = cute.make_rmem_tensor(2, row.element_type)
                cute.autovec_copy(cute.local_tile(row, (2,), (4 * pair + (self.lane & 3),)), loaded)
                copy_converted(loaded, own[None, pair])

    def store(self, state):
        for own, row in self.rows(state):
            store_pairs(own, row, self.lane)

    def set_diagonal(self, value):
        lead = 16 * self.warp + (self.lane >> 2) - 2 * (self.lane & 3)
        for index in range(SIZE // 2):
            self.values[index] = choose(lead == 8 * (index // 4 - index // 2 % 2) + index % 2, value, 0.0)

    @cute.jit
    def summarize(self, steps, is_transition, summary):
        self.set_diagonal(Float32(is_transition))
        for step in cutlass.range(steps, unroll=1):
            self.advance(step, is_transition)
        self.store(summary)

    @cute.jit
    def scan(self, steps, segment, index, head, chunks, summaries, initial_state, final_state, checkpoints):
        self.values.fill(0.0)
        is_linked = segment.passed | segment.has_next != 0
        if const_expr(summaries is not None):
            if is_linked:
                self.load(summaries[index, head, None, None])
        if const_expr(initial_state is not None):
            if (segment.read_slot != PADDING) & (not is_linked):
                self.load(initial_state[segment.read_slot, head, None, None])
        if segment.is_spoiled != 0:
            self.values.fill(math.nan)
        for step in cutlass.range(steps, unroll=1):
            self.advance(step, None)
            if const_expr(checkpoints is not None):
                self.save(checkpoints, chunks[segment.first_chunk + step, Chunk._fields.index("checkpoint")], head)
        if const_expr(final_state is not None):
            self.save(final_state, segment.write_slot, head)

    @cute.jit
    def save(self, states, slot, head):
        if slot != PADDING:
            self.store(states[slot, head, None, None])

    def operand(self, blocks):
        """wgmma wants its left operand in the very order in which it leaves an accumulator."""
        operand = cute.make_rmem_tensor(((2, 2, 2), 1, len(blocks)), self.dtype)
        words = cute.recast_tensor(operand, Int32)
        for index, word in enumerate(word for block in blocks for word in pack(self.dtype, block)):
            words[index] = word
        return operand

    def start(self, left, right, stage, sums=None, mma=None):
        """`sums + left @ right.T`."""
        mma, accumulates = mma or self.by_token, sums is not None
        if not accumulates:
            sums = cute.make_rmem_tensor(mma.partition_shape_C((64, CHUNK)), Float32)
        right = mma.make_fragment_B(mma.get_slice(0).partition_B(right))
        start_product(mma, sums, left, right[None, None, None, stage], accumulates)
        return sums

    def values_at(self, stage, block):
        """Where a lane finds 16 tokens of its warp's values, to be transposed."""
        token, chunk = (self.lane & 7) + (self.lane >> 4 << 3), 2 * (self.warp & 3) + (self.lane >> 3 & 1)
        rows = CHUNK * (self.warp >> 2) + 16 * block
        return chunk_of(start_of(self.shared.v, stage), token, chunk) + rows * ROW_BYTES

    def scaled(self, sums, kind, stage, block):
        factors = self.shared.factors.of_block(kind, stage, block)
        return [x * factor for x, factor in zip(_block(sums, block), factors, strict=True)]

    def residuals(self, found, stage, block, is_transition):
        words = load_matrices(self.values_at(stage, block), True)
        if is_transition is not None:
            words = [pick(is_transition, 0, word) for word in words]
        values = [value for word in words for value in unpack(self.dtype, word)]
        return [x + y for x, y in zip(values, self.scaled(found, KEY_FACTOR, stage, block), strict=True)]

    def advance(self, step, is_transition):
        shared, stage, blocks = self.shared, self.shared.ring.stage(step), range(BLOCKS)
        has_output = shared.q is not None
        narrow = self.operand([_block(self.values, block) for block in range(SIZE // 16)])
        shared.ring.wait_full(step)
        found = self.start(narrow, shared.k, stage)
        output = self.start(narrow, shared.q, stage) if has_output else None
        shared.solved.wait_full(step)
        decay = shared.factors.read(DECAY, stage, CHUNK - 1)
        self.values.store(self.values.load() * decay)
        warpgroup.wait_group(0)
        residuals = self.operand([self.residuals(found, stage, block, is_transition) for block in blocks])
        solved = self.start(residuals, shared.inverse, stage)
        if has_output:
            for index, x in enumerate(x for block in blocks for x in self.scaled(output, QUERY_FACTOR, stage, block)):
                output[index] = x
        warpgroup.wait_group(0)

        written = self.operand([self.scaled(solved, STATE_FACTOR, stage, block) for block in blocks])
        if has_output:
            self.start(self.operand([_block(solved, block) for block in blocks]), shared.scores, stage, output)
        keys = cute.make_tensor(shared.k.iterator, cute.select(shared.k.layout, mode=[1, 0, 2]))
        self.start(written, keys, stage, self.values, self.by_key)
        if has_output:
            warpgroup.wait_group(1)
            for block in blocks:
                store_matrices(self.values_at(stage, block), pack(self.dtype, _block(output, block)), transposed=True)
        warpgroup.wait_group(0)
        if has_output:
            cute.arch.fence_view_async_shared()  # before that wait, it crashes CUDA 12.9's assembler
        cute.arch.sync_warp()
        shared.ring.release(step, self.lane == 0)
