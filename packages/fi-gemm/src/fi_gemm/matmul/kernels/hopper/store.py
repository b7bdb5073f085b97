"""From sums to output: factors, bias and the gated activation, then one of two ways out.

A *patch* is 8 tokens by 16 rows of the weight. A thread holds four of its sums: two in each eight of those rows.
"""

import math

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fi_core.kernels.cute_parts import (
    ROW_BYTES,
    address_in_block,
    ceil_div,
    compute,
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
)
from fi_gemm.matmul.kernels.hopper.load import offset_of
from fi_gemm.matmul.kernels.hopper.widen import NVFP4_SHORTFALL

PARCEL = 64  # tokens, and rows of the weight, that go to the copy engine together
_PATCH_BYTES = 512


def activate(name, x):
    if name == "gelu":
        return 0.5 * x * (1.0 + cute.math.erf(x * math.sqrt(0.5)))
    logit = x if name == "silu" else math.sqrt(8 / math.pi) * x * (1.0 + 0.044715 * x * x)
    return x * cute.arch.rcp_approx(1.0 + cute.math.exp2(logit * -math.log2(math.e), fastmath=True))


class Finish:
    def __init__(self, config, tiles, x_factor, w_factor, bias):
        self.config, self.tiles, self.x_factor, self.w_factor, self.bias = config, tiles, x_factor, w_factor, bias
        self.is_swapped, self.lane = config.tiling.is_swapped, cute.arch.lane_idx()
        self.patches = (config.tiling.tokens if self.is_swapped else config.tiling.features) // 8  # in a warp's pass

    def corner(self, patch, tall):
        """The first token and weight row of one of the patches of a warp whose rows start at `tall`."""
        return (8 * patch, tall) if self.is_swapped else (tall + 8 * (patch & 1), 16 * (patch >> 1))

    def sums(self, total, patch):
        first, step = (4 * patch, 2) if self.is_swapped else (8 * (patch >> 1) + 2 * (patch & 1), 4)
        return [total[first + step * eight + pair] for eight in (0, 1) for pair in (0, 1)]

    def places(self, token, row):
        """Of the thread's four sums in the patch at that corner."""
        pairs = [(self.lane >> 2, 2 * (self.lane & 3) + pair) for pair in (0, 1)]
        pairs = [pair[::-1] if self.is_swapped else pair for pair in pairs]
        return [(token + down, row + eight + across) for eight in (0, 8) for down, across in pairs]

    def load_terms(self, tile, first_row):
        """What the thread's sums in the patches at that weight row are multiplied by, and what is then added."""
        common, weight = Float32(NVFP4_SHORTFALL if self.config.w_format == "nvfp4" else 1), cutlass.max(tile.weight, 0)
        if self.tiles.tile_list is not None:
            common = Float32(cutlass.select_(tile.weight < 0, Float32(math.nan), common))
        if self.x_factor is not None:
            common *= _broadcast(self.x_factor, tile.group)
        rows = [self.tiles.weight_row(tile, row) for _, row in self.places(0, first_row)]
        factors = [common if self.w_factor is None else common * _broadcast(self.w_factor, weight, row) for row in rows]
        if self.bias is None:
            return tuple(factors), (None,) * 4
        return tuple(factors), tuple(Float32(self.bias[(weight, row)[-len(self.bias.shape) :]]) for row in rows)

    def results(self, sums, terms):
        """Four values, or two with an activation."""
        y = [x * factor if bias is None else x * factor + bias for x, factor, bias in zip(sums, *terms, strict=True)]
        name = self.config.activation
        return [activate(name, y[pair]) * y[2 + pair] for pair in (0, 1)] if name else y


def _broadcast(tensor, *indices):
    return tensor[tuple(cutlass.min(index, size - 1) for index, size in zip(indices, tensor.shape, strict=True))]


class Store:
    def __init__(self, config, finish, warp, out, tall):
        self.config, self.finish, self.warp, self.out, self.tall = config, finish, warp, out, tall
        self.tiles, self.lane = finish.tiles, finish.lane

    def load_terms(self, tile):
        """Before the main loop, where a thread has few enough weight rows to keep their terms."""
        return self.finish.load_terms(tile, self.tall) if self.finish.is_swapped else None

    def results(self, sums, tile, row, terms):
        return self.finish.results(sums, terms or self.finish.load_terms(tile, row))

    def pack(self, values):
        return [pack_pair(self.out.element_type, *values[i : i + 2]) for i in range(0, len(values), 2)]


class SendParcels(Store):
    """A team puts its 16-bit results into shared memory, and the copy engine stores them during the next tile."""

    def __init__(self, config, finish, warp, out, descriptor, staging):
        super().__init__(config, finish, warp, out, 16 * warp)
        self.descriptor, self.staging, self.slots = descriptor, staging, config.tiling.parcels

    def meet_team(self):
        cute.arch.barrier(barrier_id=1 + (self.warp >> 2), number_of_threads=128)

    @cute.jit
    def store(self, totals, tile, terms):
        count, slots = len(totals) * self.finish.patches // 8, self.slots
        for first in cutlass.range_constexpr(0, count, slots):
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            self.meet_team()
            for parcel in cutlass.range_constexpr(first, min(first + slots, count)):
                self.stage_parcel(totals, parcel, tile, terms)
            cute.arch.fence_view_async_shared()
            self.meet_team()
            if (self.warp & 3 == 0) & (self.lane == 0):
                for parcel in cutlass.range_constexpr(first, min(first + slots, count)):
                    self.send(parcel, tile)
                cute.arch.cp_async_bulk_commit_group()

    def describe(self, parcel):
        """Its pass, its first patch, the warp's first row in that pass, and its slot."""
        which, first = divmod(8 * parcel, self.finish.patches)
        slot = (self.warp >> 2) * self.slots + parcel % self.slots
        staging = self.staging.iterator + cute.assume(slot * PARCEL * ROW_BYTES, 1024)
        return which, first, self.tall + which * 16 * self.config.warps, staging

    def stage_parcel(self, totals, parcel, tile, terms):
        which, first, tall, staging = self.describe(parcel)
        for patch in range(first, first + 8):
            token, row = self.finish.corner(patch, tall)
            values = self.results(self.finish.sums(totals[which], patch), tile, row, terms)
            self.stage(Int32(staging.toint()), token & PARCEL - 1, row & PARCEL - 1, values)

    def stage(self, start, token, row, values):
        token += self.lane & 7
        if self.config.activation:
            address = start + token * (ROW_BYTES // 2) + 16 * (row >> 4 ^ token >> 1 & 3)
        else:
            address = start + token * ROW_BYTES + 16 * ((row >> 3) + (self.lane >> 3 & 1) ^ token & 7)
        store_matrices(address, self.pack(values), bool(self.finish.is_swapped))

    def send(self, parcel, tile):
        _, first, tall, staging = self.describe(parcel)
        token, row = self.finish.corner(first, tall)
        rows = cutlass.max(cutlass.min(tile.rows - token, PARCEL), 0)
        place = row_coordinates(offset_of(self.out, tile, token), in_units(self.out)[-1], rows, PARCEL)
        store_box(self.descriptor, (tile.first_column + (row >> self.tiles.is_gated), *place), staging)


class SumParts(Store):
    """The blocks that split K deal the tile's patches out among themselves. Each sums its share in the order of K.

    The stages, which are done with, serve as the inbox. Unless the kernel `stores_words`, values are stored one by one,
    in any dtype and row order.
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
        if not self.config.stores_words:
            for value, place in zip(values, self.finish.places(token, row), strict=False):
                word = value.bitcast(Int32) if dtype is Float32 else pack_pair(dtype, value, value)
                self.store_at(tile, place[0], self.column_of(place[1]), [word], dtype.width)
            return
        words, column = self.pack(values), 2 * (self.lane & 3)
        if self.finish.is_swapped:
            words = [compute("movmatrix.sync.aligned.m8n8.trans.b16", word) for word in words]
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

    def column_of(self, row):
        if self.config.activation:
            return (row >> 4) * 8 + (row & 7)
        return row & -32 | (row & 7) << 2 | row >> 3 & 3 if self.config.w_order == "shuffled" else row
