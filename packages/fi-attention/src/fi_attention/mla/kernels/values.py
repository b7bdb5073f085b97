"""The two warpgroups that multiply weights by a tile's latent part, half of its columns each, and store the sums."""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fi_attention.gqa.kernels.cute_rows import place_of
from fi_attention.gqa.kernels.hopper.mailbox import NO_MORE_WORK, tile_count
from fi_attention.gqa.kernels.hopper.output import store_row
from fi_attention.gqa.kernels.work import UNSPLIT
from fi_attention.mla.kernels.merge import partial_dtype, store_partial
from fi_core.kernels.cute_parts import by_row, computed_here, start_product

PRODUCT_COLUMNS = 128  # the assembler refuses a wider instruction in a block of four warpgroups


class Values:
    def __init__(self, config, shared, warp, out, partials):
        self.config, self.shared, self.lane = config, shared, cute.arch.lane_idx()
        dtype, half, team = shared.tiles.element_type, out.shape[2] // 2, warp >> 2
        self.first_row = 16 * (warp & 3) + (self.lane >> 2)
        self.half, self.team, self.out, self.partials = half, team, out, partials

        modes, shape = (OperandMajorMode.K, OperandMajorMode.MN), (64, PRODUCT_COLUMNS)
        self.mma = make_trivial_tiled_mma(dtype, dtype, *modes, Float32, (1, 1, 1), shape, warpgroup.OperandSource.SMEM)
        v = cute.local_tile(shared.tiles, (config.keys, half), (0, 0, None))
        start = v.iterator + cute.assume(team * half * config.keys, half * config.keys)
        v_transposed, part = cute.make_tensor(start, cute.select(v.layout, mode=[1, 0, 2])), self.mma.get_slice(0)
        self.weights = self.mma.make_fragment_A(part.partition_A(shared.weights))
        self.v = self.mma.make_fragment_B(part.partition_B(v_transposed))
        self.sums = cute.make_rmem_tensor(self.mma.partition_shape_C((64, half)), Float32)

    @cute.jit
    def run(self):
        mail, turn, step = self.shared.mail, Int32(0), Int32(0)
        while mail.wait_for_head(turn) != NO_MORE_WORK:
            first = step + self.config.query_steps
            end = first + cute.arch.make_warp_uniform(tile_count(mail.piece(turn), self.config.keys))
            self.open_piece(step)
            for current in cutlass.range(first, end, unroll=1):
                self.add_tile(current, current > first)
            self.store(turn)
            turn, step = turn + 1, end

    def open_piece(self, step):
        self.sums.fill(0.0)
        for part in range(self.config.query_steps):
            self.shared.weighed.wait_full(step + part)
            self.shared.ring.release(step + part, self.lane == 0)

    @cute.jit
    def add_tile(self, step, follows):
        stage = self.shared.ring.stage(step)
        self.shared.weighed.wait_full(step)
        decays = self.read(self.shared.decays, stage)
        cute.arch.fence_view_async_shared()  # here, it spares the scores a wait
        if cute.arch.vote_any_sync((decays[0] != 1.0) | (decays[1] != 1.0)) & follows:
            self.scale(decays)
        start_product(self.mma, self.sums, self.weights[None, None, None, stage], self.v[None, None, None, stage], True)
        warpgroup.wait_group(0)
        self.shared.ring.release(step, self.lane == 0)

    def read(self, notes, column):
        return tuple(notes[self.first_row + 8 * index, column] for index in range(2))

    def scale(self, factors):
        sums = by_row(self.sums)
        for row in range(2):
            sums[row, None].store(sums[row, None].load() * factors[row])

    @cute.jit
    def store(self, turn):
        mail, group = self.shared.mail, self.config.group
        self.scale(self.read(self.shared.factors, mail.ring.stage(turn)))
        piece, head, lane = mail.piece(turn), mail.head(turn), computed_here(self.lane)
        for index in cutlass.range_constexpr(2):
            row, own = computed_here(self.first_row) + 8 * index, by_row(self.sums)[index, (None, None)]
            present = row < piece.q_count * group
            if piece.slot != UNSPLIT:
                if present:
                    address = self.partials[piece.slot, head, row, None].iterator.toint() + 2 * self.team * self.half
                    store_partial(partial_dtype(self.out), own, address, lane)
            elif cute.arch.vote_any_sync(present):
                whole = self.out[*place_of(row, piece.q_first, head, group), None]
                store_row(own, cute.local_tile(whole, (self.half,), (self.team,)), lane, present)
