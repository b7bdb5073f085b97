"""How a warp brings a piece's keys or values into shared memory, tile by tile.

Keys past the piece's end arrive as zeros: their slots may hold NaN, which a weight of zero would not remove.
"""

import math

import cutlass
from cutlass import Int32, Int64, Uint32, const_expr, cute

from fi_attention.gqa.kernels.cute_keys import is_bad_page, read_page
from fi_attention.gqa.kernels.hopper.mailbox import FAILED, tile_count
from fi_attention.gqa.kernels.hopper.widen import own_chunks, store_widened
from fi_core.kernels.cute_parts import (
    BOX_COLUMNS,
    ROW_BYTES,
    arrive,
    arrive_after_copies,
    chunk_of,
    copy_or_zero,
    in_units,
    load_box,
    load_or_zero,
    prefetch_row,
    row_coordinates,
)


def box_rows(cache, keys):
    """The keys in one copy, which must not cross a page. 1 where the copy engine cannot serve: it needs 8."""
    rows = keys if cute.rank(cache) == 3 else math.gcd(cache.shape[1], keys)
    return rows if rows >= 8 and cache.element_type.width == 16 else 1


def copying_warps(cache, keys):
    """For each of K and V. One warp cannot gather rows as fast as the tensor cores use them."""
    return 2 if box_rows(cache, keys) == 1 else 1


class TileCopy:
    """Copies part `part` of each tile, out of `copying_warps`."""

    def __init__(self, config, shared, cache, descriptor, tiles, ring, keys, part):
        self.config, self.shared, self.cache, self.descriptor = config, shared, cache, descriptor
        self.tiles, self.ring, self.keys = tiles, ring, keys
        self.lane, self.box, self.size = cute.arch.lane_idx(), box_rows(cache, config.keys), cache.shape[-1]
        own_rows = config.keys // copying_warps(cache, config.keys)
        self.first_row, self.boxes = part * own_rows, own_rows // self.box
        self.rounds = math.ceil(self.boxes / 32)  # in each, a lane finds one box

    @cute.jit
    def copy_piece(self, turn, head, step):
        """Tiles go last to first, so that the masked ones come first. Page ids are read one tile ahead."""
        piece, keys = self.shared.mail.piece(turn), self.config.keys
        count = tile_count(piece, keys)
        first = piece.key_first + (count - 1) * keys
        pages = self.read_pages(piece, first)
        for current in cutlass.range(step, step + count, unroll=1):
            places = self.find_boxes(turn, piece, head, first, pages)
            first -= keys
            pages = self.read_pages(piece, first)
            cute.arch.sync_warp()
            if const_expr(self.cache.element_type.width == 8):
                loaded = self.load(places)
                self.prefetch(self.find_boxes(turn, piece, head, first, pages))
                self.widen(loaded, current)
            else:
                self.fill(places, current)
        return step + count

    def own_key(self, first, round):
        return first + self.first_row + cutlass.min(32 * round + self.lane, self.boxes - 1) * self.box

    def read_pages(self, piece, first):
        rounds = range(self.rounds if self.keys.page_ids is not None else 0)
        return tuple(self.read_page(piece, self.own_key(first, round)) for round in rounds)

    @cute.jit
    def read_page(self, piece, key):
        page = self.keys.page_ids.element_type(0)
        if (key >= piece.key_first) & (key < piece.key_end):
            page = read_page(self.keys, piece.origin, key)
        return page

    def find_boxes(self, turn, piece, head, first, pages):
        return [self.find_box(turn, piece, head, self.own_key(first, i), pages, i) for i in range(self.rounds)]

    @cute.jit
    def find_box(self, turn, piece, head, key, pages, round):
        """A box's offset into the cache, in units of 16 bytes, and how many of its rows to load."""
        rows, strides = cutlass.min(cutlass.max(piece.key_end - key, 0), self.box), in_units(self.cache)
        rows = rows if key >= piece.key_first else Int32(0)
        offset = Int64(Uint32(head) // self.config.fanout) * strides[-1]
        if const_expr(self.keys.page_ids is None):
            offset += Int64(piece.origin + key) * strides[0]
        else:
            slot = self.shared.mail.slot(turn)
            if is_bad_page(self.keys, pages[round], rows > 0):
                slot[FAILED], rows = Int32(1), Int32(0)
            offset += Int64(pages[round]) * strides[0] + Int64(Uint32(key) % self.cache.shape[1]) * strides[1]
        return (offset if rows > 0 else Int64(0)), rows

    def free_tile(self, step):
        self.ring.wait_empty(step)
        return self.tiles.iterator + self.tiles.layout((0, 0, self.ring.stage(step))), self.ring.full(step)

    def load(self, places):
        return [(offset, load_or_zero(source, present)) for _, offset, source, present in self.chunks(places, 4)]

    def prefetch(self, places):
        """Keeps memory busy while this warp converts."""
        for offset, rows in places:
            prefetch_row(self.cache.iterator.toint() + 16 * offset, self.size, rows > 0)

    def widen(self, loaded, step):
        tile, full = self.free_tile(step)
        own = own_chunks(tile, self.first_row + (self.lane >> 2))
        for offset, words in loaded:
            store_widened(self.cache.element_type, own, offset, words)
        cute.arch.sync_warp()
        arrive(full, self.lane == 0)

    def fill(self, places, step):
        tile, full = self.free_tile(step)
        if self.box == 1:
            own = [chunk_of(tile, self.first_row + (self.lane >> 3) + row, self.lane & 7) for row in (0, 4)]
            for row, offset, source, present in self.chunks(places, 8):
                copy_or_zero(own[row % 8 // 4] + offset, source, present)
            arrive_after_copies(full)
        else:
            self.copy_boxes(*places[0], tile, full)

    @cute.jit
    def copy_boxes(self, offset, rows, tile, full):
        coordinates = row_coordinates(offset, in_units(self.cache)[-2], rows, self.box)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, self.config.keys * self.size * 2)
        for box in cutlass.range(self.boxes, unroll=1):
            place = [cute.arch.shuffle_sync(coordinate, box) for coordinate in coordinates]
            first_row = tile + cute.assume(box * self.box * BOX_COLUMNS, 8 * BOX_COLUMNS)
            with cute.arch.elect_one():
                for column in cutlass.range_constexpr(0, self.size, BOX_COLUMNS):
                    load_box(self.descriptor, (column, *place), first_row + column * self.config.keys, full)

    def chunks(self, places, lanes):
        """Each time that `lanes` lanes take 16 bytes each from 64 columns of a row.

        Yields the warp's first row, the tile's offset for those 8 rows and columns, a source, and whether to load it.
        """
        chunk, own_row = self.lane & lanes - 1, Int32(Uint32(self.lane) // lanes)
        for round, (offset, rows) in enumerate(places):
            # The lowest bit of an address is free to say that the row is to be loaded.
            own_address = self.cache.iterator.toint() + 16 * offset + rows
            for row in range(0, 32, 32 // lanes):
                address = cute.arch.shuffle_sync(own_address, row + own_row)
                source, present = (address & -2) + 16 * chunk, Int32(address) & 1
                for block in range(self.size // BOX_COLUMNS):
                    target = ROW_BYTES * (block * self.config.keys + 32 * round + row // 8 * 8)
                    yield row, target, source + 16 * lanes * block, present
