"""A piece's queries, as the scoring warpgroup keeps them: in registers as far as those reach, else in shared memory."""

import cutlass
from cutlass import Float32, Int32, Uint32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_attention.gqa.kernels.cute_rows import fp16_factors, scaled_to_fp16
from fi_core.kernels.cute_parts import BOX_COLUMNS, ROW_BYTES, chunk_of, computed_here, load_matrices, store_matrices

STEP_COLUMNS = 16  # of one wgmma


def columns_of(tiles, first, count):
    stages = [None] * (cute.rank(tiles) - 2)
    leading = cute.local_tile(tiles, (cute.size(tiles, [0]), count), (0, 0, *stages))
    return cute.make_tensor(tiles.iterator + first * cute.size(tiles, [0]), leading.layout)


class Queries:
    def __init__(self, config, shared, warp, dtype, size):
        self.config, self.shared, self.warp, self.lane = config, shared, warp, cute.arch.lane_idx()
        self.width, tile_dtype = cute.size(shared.tiles, [1]), shared.tiles.element_type
        self.held = self.width - cute.size(shared.q_rest, [1])
        self.converts = dtype.width == 16 and dtype is not tile_dtype
        shape = OperandMajorMode.K, OperandMajorMode.K, Float32, (1, 1, 1), (config.rows, config.keys)
        self.held_mma, self.rest_mma = (
            make_trivial_tiled_mma(tile_dtype, tile_dtype, *shape, source)
            for source in (warpgroup.OperandSource.RMEM, warpgroup.OperandSource.SMEM)
        )
        self.registers = cute.make_rmem_tensor(((2, 2, 2), 1, self.held // STEP_COLUMNS), tile_dtype)
        # The rope part comes first, since it may have a scale of its own.
        runs = (size, self.width), (self.held, size), (0, self.held)
        self.steps = [step for first, end in runs if first < end for step in self.operands(first, end)]

    def operands(self, first, end):
        """The instruction, queries and keys for each 16 of these columns."""
        mma = self.held_mma if first < self.held else self.rest_mma
        part, q = mma.get_slice(0), self.registers
        if first >= self.held:
            q = mma.make_fragment_A(part.partition_A(columns_of(self.shared.q_rest, first - self.held, end - first)))
        k = mma.make_fragment_B(part.partition_B(columns_of(self.shared.tiles, first, end - first)))
        return [(mma, q, k, step) for step in range((end - first) // STEP_COLUMNS)]

    def multiply(self, scores, stage, first, end):
        """Issue those of the steps, against a tile of keys."""
        for index in range(first, end):
            mma, q, k, step = self.steps[index]
            atom = cute.make_mma_atom(mma.op)
            atom.set(warpgroup.Field.ACCUMULATE, index > 0)
            cute.gemm(atom, scores, q[None, None, step], k[None, None, None, stage][None, None, step], scores)

    @cute.jit
    def take(self, step, rows, rescale: cutlass.Constexpr):
        """Out of the ring. Nothing is loaded for a warp past the piece's `rows`, which takes zeros."""
        tile = self.shared.tile(step + Int32(Uint32(16 * self.warp) // self.config.keys))
        for part in cutlass.range_constexpr(self.config.query_steps):
            self.wait(step + part)
        if 16 * self.warp < rows:
            if const_expr(self.converts):
                self.convert(tile, rescale)
            self.keep(tile)
        else:
            self.keep(None)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=1, number_of_threads=128)

    def wait(self, step):
        self.shared.ring.wait_full(step)

    def keep(self, tile):
        words = cute.recast_tensor(self.registers, Int32)
        for column in reversed(range(0, self.width, STEP_COLUMNS)):
            loaded = (
                [computed_here(0)] * 4 if tile is None else load_matrices(self.address(tile, self.config.keys, column))
            )
            if column < self.held:
                for index, word in enumerate(loaded):
                    words[column // 4 + index] = word
            else:
                store_matrices(self.address(self.shared.q_rest.iterator, self.config.rows, column - self.held), loaded)

    def address(self, tile, rows, column):
        """This lane's, for moving 16 columns of the warp's 16 rows in a tile of `rows`."""
        row, chunk = 16 * self.warp + (self.lane & 15) & rows - 1, column % BOX_COLUMNS // 8 + (self.lane >> 4)
        return chunk_of(tile, row, chunk) + column // BOX_COLUMNS * rows * ROW_BYTES

    def convert(self, tile, rescale):
        """From bf16 to fp16, in place. A lane's even words are of its first row, and its odd ones of its second."""
        addresses = [self.address(tile, self.config.keys, column) for column in range(0, self.width, STEP_COLUMNS)]
        rows = [fp16_factors(word for at in addresses for word in load_matrices(at)[row::2]) for row in range(2)]
        up, down = zip(*rows, strict=True)
        self.scale(tile, up)
        cute.arch.sync_warp()
        for row, factor in enumerate(down):
            rescale(row, factor)

    @cute.jit
    def scale(self, tile, factors):
        for block in cutlass.range(self.width // BOX_COLUMNS, unroll=1):
            self.scale_block(tile + cute.assume(block * self.config.keys * BOX_COLUMNS, 8 * BOX_COLUMNS), factors)

    def scale_block(self, block, factors):
        addresses = [self.address(block, self.config.keys, column) for column in range(0, BOX_COLUMNS, STEP_COLUMNS)]
        for address, words in [(address, load_matrices(address)) for address in addresses]:
            store_matrices(address, [scaled_to_fp16(word, factors[index % 2]) for index, word in enumerate(words)])
