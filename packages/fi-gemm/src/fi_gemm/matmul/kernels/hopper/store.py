"""The two ways in which results reach memory."""

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from fi_core.kernels.cute_parts import (
    ROW_BYTES,
    address_in_block,
    ceil_div,
    divide,
    in_units,
    load_shared,
    meet_cluster,
    pack_pair,
    pick,
    row_coordinates,
    send_words,
    store_box,
    store_matrices,
    store_words,
    transpose_block,
)
from fi_gemm.matmul.kernels.tiling import WIDEST

PARCEL = 64  # tokens, and rows of the weight, that go to the copy engine together
_PATCH_BYTES = 512


class Store:
    def __init__(self, config, finish, warp, out, tall):
        self.config, self.finish, self.warp, self.out, self.tall = config, finish, warp, out, tall
        self.tiles, self.lane, self.is_swapped = finish.tiles, finish.lane, finish.is_swapped
        self.loads_early = self.is_swapped and config.tiling.features == 16 * config.warps
        self.column_of, self.is_shuffled = self.tiles.order.column_of, bool(self.tiles.order.shuffle_bits)

    def load_early(self, tile):
        """Before the main loop, where a thread has few enough weight rows to keep their values."""
        return self.finish.load_for_rows(self.finish.load_for_tile(tile), tile, self.tall) if self.loads_early else None

    def results(self, sums, tile, row, values):
        return self.finish.results(sums, values if self.loads_early else self.finish.load_for_rows(values, tile, row))

    def pack(self, values):
        return [pack_pair(self.out.element_type, *values[i : i + 2]) for i in range(0, len(values), 2)]


class SendParcels(Store):
    """A team puts its 16-bit results into shared memory, and the copy engine stores them during the next tile."""

    def __init__(self, config, finish, warp, out, descriptor, staging):
        super().__init__(config, finish, warp, out, 16 * warp)
        # A gated parcel is half the size.
        self.descriptor, self.staging, self.slots = descriptor, staging, config.tiling.parcels << self.tiles.is_gated

    def meet_team(self):
        cute.arch.barrier(barrier_id=1 + (self.warp >> 2), number_of_threads=128)

    def store(self, totals, tile, terms):
        terms = terms or self.finish.load_for_tile(tile)
        parcels = [(which, first) for which, total in enumerate(totals) for first in range(0, cute.size(total) // 4, 8)]
        for start in range(0, len(parcels), self.slots):
            batch = tuple(enumerate(parcels[start : start + self.slots]))
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            self.meet_team()
            for slot, (which, first) in batch:
                self.stage_parcel(totals[which], which, first, slot, tile, terms)
            cute.arch.fence_view_async_shared()
            self.meet_team()
            self.send_all(batch, tile)

    @cute.jit
    def send_all(self, batch: cutlass.Constexpr, tile):
        if (self.warp & 3 == 0) & (self.lane == 0):
            for index in cutlass.range_constexpr(len(batch)):
                self.send(batch[index][0], *batch[index][1], tile)
            cute.arch.cp_async_bulk_commit_group()

    def corner(self, which, patch):
        if self.config.tiling.tokens > WIDEST:  # a second total has further tokens, not further rows of the weight
            return self.finish.corner(patch + which * WIDEST // 8, self.tall)
        return self.finish.corner(patch, self.tall + which * 16 * self.config.warps)

    def slot(self, index):
        start = ((self.warp >> 2) * self.slots + index) * PARCEL * (ROW_BYTES >> self.tiles.is_gated)
        return self.staging.iterator + cute.assume(start, 1024)

    def stage_parcel(self, total, which, first, slot, tile, terms):
        for patch in range(first, min(first + 8, cute.size(total) // 4)):
            token, row = self.corner(which, patch)
            values = self.results(self.finish.sums(total, patch), tile, row, terms)
            self.stage(Int32(self.slot(slot).toint()), token & PARCEL - 1, row & PARCEL - 1, values)

    def address(self, token, column):
        """In a parcel, whose rows the copy engine swizzles."""
        if self.tiles.is_gated:
            return token * (ROW_BYTES // 2) + (2 * column ^ (token >> 1 & 3) << 4)
        return token * ROW_BYTES + (2 * column ^ (token & 7) << 4)

    def stage(self, start, token, row, values):
        if not self.is_shuffled:
            column = self.column_of(row) + (0 if self.tiles.is_gated else self.lane & 8)
            store_matrices(start + self.address(token + (self.lane & 7), column), self.pack(values), self.is_swapped)
            return
        for value, place in zip(values, self.finish.places(token, row), strict=False):
            operands = [start + self.address(place[0], self.column_of(place[1])), *self.pack([value, value])]
            cute.arch.inline_ptx("st.shared.b16 [{$r0}], {$r1};", read_only_args=operands)

    def send(self, slot, which, first, tile):
        (token, row), (*groups, row_stride) = self.corner(which, first), in_units(self.out)
        offset = sum((tile.group * stride for stride in groups), Int64(tile.first_row + token) * row_stride)
        place = row_coordinates(offset, row_stride, cutlass.max(cutlass.min(tile.rows - token, PARCEL), 0), PARCEL)
        column = tile.first_column + (row >> self.tiles.is_gated)
        store_box(self.descriptor, (column, *place), self.slot(slot))


class SumParts(Store):
    """The blocks that split K deal the tile's patches out among themselves. Each sums its share in the order of K.

    The stages, which are done with, serve as the inbox. It may run on from those of the weights into those of x.
    """

    def __init__(self, config, finish, warp, out, stages, inbox):
        parts, rank = finish.tiles.parts, finish.tiles.rank
        # Patch `p` of warp `w` is number `p * warps + w`, so all that this warp sums comes from the same rows.
        super().__init__(config, finish, warp, out, 16 * (warp * parts + rank & config.warps - 1))
        self.start, self.inbox = Int32(stages.iterator.toint()) + 16 * finish.lane, inbox
        self.reciprocal = divide((1 << 16) + parts - 1, parts)[0]
        self.share = (finish.patches * config.warps + parts - 1 - rank) * self.reciprocal >> 16

    @cute.jit
    def store(self, totals, tile, terms):
        parts, warps = self.tiles.parts, self.config.warps
        terms = terms if const_expr(self.is_swapped) else self.finish.load_for_tile(tile)
        if parts == 1:
            for patch in cutlass.range_constexpr(self.finish.patches):
                self.store_patch(self.finish.sums(totals[0], patch), tile, patch, terms)
        else:
            if cute.arch.thread_idx()[0] == 0:
                cute.arch.mbarrier_arrive_and_expect_tx(self.inbox.full(0), self.share * parts * _PATCH_BYTES)
            meet_cluster()
            for patch in cutlass.range_constexpr(self.finish.patches):
                self.send(self.finish.sums(totals[0], patch), patch * warps + self.warp)
            self.inbox.wait_full(0)
            for slot in cutlass.range(self.warp, self.share, warps, unroll=1):
                patch = ceil_div(slot * parts + self.tiles.rank + 1, warps) - 1
                self.store_patch(self.add_up(slot), tile, patch, terms)

    def send(self, sums, number):
        slot = number * self.reciprocal >> 16
        block = number - slot * self.tiles.parts
        address = self.start + (slot * self.tiles.parts + self.tiles.rank) * _PATCH_BYTES
        barrier = address_in_block(self.inbox.full(0).toint(), block)
        send_words(address_in_block(address, block), [x.bitcast(Int32) for x in sums], barrier)

    @cute.jit
    def add_up(self, slot):
        a, b, c, d = Float32(0), Float32(0), Float32(0), Float32(0)
        for part in cutlass.range(self.tiles.parts, unroll=4):
            words = load_shared(self.start + (slot * self.tiles.parts + part) * _PATCH_BYTES)
            a, b = a + words[0].bitcast(Float32), b + words[1].bitcast(Float32)
            c, d = c + words[2].bitcast(Float32), d + words[3].bitcast(Float32)
        return a, b, c, d

    def store_patch(self, sums, tile, patch, terms):
        dtype, (token, row) = self.out.element_type, self.finish.corner(patch, self.tall)
        values = self.results(sums, tile, row, terms)
        if self.is_shuffled or not self.config.is_out_wide:
            for value, place in zip(values, self.finish.places(token, row), strict=False):
                word = value.bitcast(Int32) if dtype is Float32 else pack_pair(dtype, value, value)
                self.store_at(tile, place[0], self.column_of(place[1]), [word], dtype.width)
            return
        words, column = self.pack(values), 2 * (self.lane & 3)
        if self.is_swapped:
            words = [transpose_block(word) for word in words]
        if len(words) == 2:
            # Neighbours trade, so that one store fills 32 bytes of each row. Filling them in parts is far slower.
            is_odd = self.lane & 1 == 1
            theirs = cute.arch.shuffle_sync_bfly(pick(is_odd, *words), 1)
            words = [pick(is_odd, theirs, words[0]), pick(is_odd, words[1], theirs)]
            column += 6 * (self.lane & 1)
        self.store_at(tile, token + (self.lane >> 2), self.column_of(row) + column, words, 32)

    def store_at(self, tile, token, column, words, bits):
        out, column = self.out, tile.first_column + column
        start = out[(tile.group, tile.first_row, None)[-len(out.shape) :]].iterator.toint()
        address = start + out.element_type.width // 8 * (Int64(token) * out.stride[-2] + column)
        store_words(address, words, (token < tile.rows) & (column < self.tiles.columns), bits)
