"""How a warp of the Hopper kernel stores its 16 rows of a finished piece."""

import cutlass
from cutlass import Int32, Uint32, const_expr, cute
from cutlass.cute.nvgpu.warp import StMatrix8x8x16bOp

from fi_attention.gqa.kernels.cute_rows import place_of
from fi_attention.gqa.kernels.work import UNSPLIT
from fi_core.kernels.cute_parts import by_row, computed_here, store_words


class Output:
    def __init__(self, group, staging, warp, out, lse, partials):
        self.group, self.staging, self.first_row = group, staging, 16 * warp
        self.out, self.lse, self.partials = out, lse, partials
        self.dtype, self.size = out.element_type, out.shape[2]

    @cute.jit
    def store(self, values, log_sums, piece, head):
        lane, rows = computed_here(cute.arch.lane_idx()), piece.q_count * self.group
        if piece.slot == UNSPLIT:
            self.store_final(values, piece.q_first, head, lane, rows)
        for index in cutlass.range_constexpr(2):
            row = self.first_row + 8 * index + (lane >> 2)
            if row < rows:
                if piece.slot != UNSPLIT:
                    partial = self.partials[piece.slot, head, row, None]
                    self.store_partial(values, index, log_sums[index], partial, lane)
                elif const_expr(self.lse is not None):
                    self.store_log_sum(log_sums[index], place_of(row, piece.q_first, head, self.group))

    def chunk_of(self, row, chunk):
        """16 bytes of the staging tile, swizzled so that both 8 rows and 8 chunks cover all banks."""
        return self.staging[None, chunk ^ (row & 7), self.first_row + row]

    def store_final(self, values, q_first, head, lane, rows):
        """The rows pass through shared memory, so that each thread can write 16 bytes at a time."""
        chunks = self.size // 8
        rounded = cute.make_rmem_tensor((8, chunks // 2), self.dtype)
        cute.make_tensor(rounded.iterator, values.layout).store(values.load().to(self.dtype))
        to_shared = cute.make_copy_atom(StMatrix8x8x16bOp(False, 4), self.dtype)
        for pair in range(chunks // 2):
            cute.copy_atom_call(to_shared, rounded[None, pair], self.chunk_of(lane & 15, 2 * pair + (lane >> 4)))
        own_place = place_of(self.first_row + (lane & 15), q_first, head, self.group)
        own_address = self.out[*own_place, None].iterator.toint()
        cute.arch.sync_warp()

        chunk, first = Int32(Uint32(lane) % chunks), Int32(Uint32(lane) // chunks)
        turns = range(0, 16, 32 // chunks)
        for index, skipped in enumerate(turns):
            cute.autovec_copy(self.chunk_of(first + skipped, chunk), rounded[None, index])
        for index, skipped in enumerate(turns):
            address = cute.arch.shuffle_sync(own_address, first + skipped) + 16 * chunk
            store_words(
                address, cute.recast_tensor(rounded[None, index], Int32), self.first_row + first + skipped < rows
            )

    def store_log_sum(self, log_sum, place):
        self.lse[place] = log_sum

    def store_partial(self, values, index, log_sum, partial, lane):
        for pair in range(self.size // 8):
            cute.autovec_copy(
                by_row(values)[index, (None, pair)], cute.local_tile(partial, (2,), (4 * pair + (lane & 3),))
            )
        partial[self.size] = log_sum
