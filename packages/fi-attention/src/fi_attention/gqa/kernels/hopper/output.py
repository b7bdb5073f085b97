"""How a warp of the Hopper kernel stores its 16 rows of a finished piece."""

import cutlass
from cutlass import const_expr, cute

from fi_attention.gqa.kernels.cute_rows import place_of
from fi_attention.gqa.kernels.work import UNSPLIT
from fi_core.kernels.cute_parts import (
    BOX_COLUMNS,
    ROW_BYTES,
    by_row,
    chunk_of,
    computed_here,
    copy_converted,
    pack_pair,
    pick,
    store_box,
    store_matrices,
    store_words,
)


def transpose_among_four(words, lane):
    """Word `i` of the `j`-th of four neighbouring lanes becomes word `j` of the `i`-th."""
    for bit in (1, 2):
        upper = lane & bit != 0
        for low in (i for i in range(4) if not i & bit):
            sent = pick(upper, words[low], words[low + bit])
            received = cute.arch.shuffle_sync_bfly(sent, bit)
            words[low] = pick(upper, received, words[low])
            words[low + bit] = pick(upper, words[low + bit], received)
    return words


def store_wide(dtype, own, address, lane, present):
    """A row's sums, in 16 bits. Its four lanes trade their pairs of columns, so that each writes 16 bytes at a time."""
    address += 16 * (lane & 3)
    for first in range(0, cute.size(own) // 2, 4):
        words = [pack_pair(dtype, own[0, first + i], own[1, first + i]) for i in range(4)]
        store_words(address + 16 * first, transpose_among_four(words, lane), present)


def store_pairs(own, row, lane):
    for pair in range(cute.size(own) // 2):
        copy_converted(own[None, pair], cute.local_tile(row, (2,), (4 * pair + (lane & 3),)))


@cute.jit
def store_row(own, row, lane, present):
    """The whole warp must call this."""
    if const_expr(row.element_type.width == 16):
        store_wide(row.element_type, own, row.iterator.toint(), lane, present)
    elif present:
        store_pairs(own, row, lane)


class Output:
    def __init__(self, group, warp, staging, descriptor, out, lse, partials):
        self.group, self.first_row, self.out, self.lse, self.partials = group, 16 * warp, out, lse, partials
        self.staging, self.descriptor = staging, descriptor
        self.dtype, self.size = out.element_type, out.shape[2]

    @cute.jit
    def store(self, values, log_sums, piece, head):
        lane, is_sent = computed_here(cute.arch.lane_idx()), False
        is_final = cute.arch.make_warp_uniform(piece.slot) == UNSPLIT
        if const_expr(self.staging is not None):
            is_sent = is_final & (self.first_row + 16 <= cute.arch.make_warp_uniform(piece.q_count) * self.group)
            if is_sent:
                self.send(by_row(values), place_of(self.first_row, piece.q_first, head, self.group), lane)
        for index in cutlass.range_constexpr(2):
            row, own = self.first_row + 8 * index + (lane >> 2), by_row(values)[index, (None, None)]
            present, place = row < piece.q_count * self.group, place_of(row, piece.q_first, head, self.group)
            if is_final:
                if not is_sent:
                    store_row(own, self.out[*place, None], lane, present)
                if const_expr(self.lse is not None):
                    if present:
                        self.store_log_sum(log_sums[index], place)
            elif present:
                self.store_partial(own, log_sums[index], self.partials[piece.slot, head, row, None], lane)

    @cute.jit
    def send(self, values, place, lane):
        """Hand 16 whole rows to the copy engine. A warp that stores them itself waits for memory."""
        tile, rows = self.staging.iterator, cute.size(self.staging, mode=[0])
        self.wait()
        cute.arch.sync_warp()
        for chunk in cutlass.range_constexpr(0, self.size // 8, 2):
            words = [
                pack_pair(self.dtype, values[i % 2, (0, chunk + i // 2)], values[i % 2, (1, chunk + i // 2)])
                for i in range(4)
            ]
            address = chunk_of(tile, self.first_row + (lane & 15), chunk % 8 + (lane >> 4))
            store_matrices(address + chunk // 8 * rows * ROW_BYTES, words)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        if lane == 0:
            for column in cutlass.range_constexpr(0, self.size, BOX_COLUMNS):
                source = tile + cute.assume(self.first_row * BOX_COLUMNS + column * rows, 8 * BOX_COLUMNS)
                store_box(self.descriptor, (column, place[1], place[0]), source)
            cute.arch.cp_async_bulk_commit_group()

    def wait(self):
        """Until the copy engine has read all that this warp has staged."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def store_log_sum(self, log_sum, place):
        self.lse[place] = log_sum

    def store_partial(self, own, log_sum, partial, lane):
        store_pairs(own, partial, lane)
        partial[self.size] = log_sum
