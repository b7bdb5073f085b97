"""How each of four warps brings its quarter of a tile into shared memory: of its rows, or by boxes of its columns.

Lane `i` finds the latent part of row or box `i`, and lane `16 + i` its rope part. Keys that do not exist arrive as
zeros: their slots may hold NaN, which a weight of zero would not remove.
"""

import math

import cutlass
from cutlass import Int32, Int64, Uint8, Uint32, const_expr, cute

from fi_attention.gqa.kernels.cute_keys import has_slots, is_bad_page, read_page
from fi_attention.gqa.kernels.cute_rows import place_of
from fi_attention.gqa.kernels.hopper.mailbox import FAILED, NO_MORE_WORK, tile_count
from fi_attention.gqa.kernels.hopper.widen import own_chunks, store_widened
from fi_core.kernels.cute_parts import (
    BOX_COLUMNS,
    ROW_BYTES,
    arrive,
    arrive_after_copies,
    chunk_of,
    computed_here,
    copy_or_zero,
    in_units,
    load_box,
    load_shared,
    read_once_policy,
    report,
    row_coordinates,
)

ROPE_LANES = 16
FP8_LAG = 2  # tiles between a copy and its widening


def box_rows(config, cache):
    """The keys in one copy, which must not cross a page. 1 where the copy engine cannot serve: it needs 8."""
    rows = math.gcd(config.alignment, config.keys)
    return rows if rows >= 8 and cache.element_type.width == 16 else 1


class TileLoad:
    def __init__(self, config, shared, warp, queries, keys, k_rope, descriptors, is_decode):
        self.config, self.shared, self.keys, self.descriptors = config, shared, keys, descriptors
        self.warp, self.lane, self.is_decode = warp, cute.arch.lane_idx(), is_decode
        self.queries = [part for part in queries if part is not None]
        self.cache = [part for part in (keys.k, k_rope) if part is not None]
        self.own_rows, self.box = config.keys // 4, box_rows(config, keys.k)
        self.first_row, self.boxes = warp * self.own_rows, config.keys // self.box
        self.row = self.first_row + (self.lane & self.own_rows - 1)
        self.own_key = self.row if self.box == 1 else (self.lane & self.boxes - 1) * self.box
        # The part and the first column of each block of 64.
        self.blocks = [(i, c) for i, part in enumerate(self.cache) for c in range(0, part.shape[-1], BOX_COLUMNS)]

    @cute.jit
    def copy_piece(self, turn, head, step):
        """Tiles go last to first, as in the prefill kernel. Page ids are read one tile ahead."""
        piece, keys, dtype = self.shared.mail.piece(turn), self.config.keys, self.keys.k.element_type
        count, lag = tile_count(piece, keys), FP8_LAG * (dtype.width == 8)
        key = piece.key_first + (count - 1) * keys + self.own_key
        page = self.read_page(turn, key)
        if turn > 0:
            self.copy_queries(turn, head, step)
        step += self.config.query_steps
        for current in cutlass.range(step, step + count + lag, unroll=1):
            if current < step + count:
                offset, rows = self.find_key(turn, key, page)
                key -= keys
                page = self.read_page(turn, key)
                self.copy_keys(offset, rows, current)
            if const_expr(dtype.width == 8):
                cute.arch.cp_async_commit_group()
                cute.arch.cp_async_wait_group(lag)
                if current >= step + lag:
                    self.widen(dtype, current - lag)
        return step + count

    def own(self, values):
        """Of a value for each part, this lane's."""
        return Int64(cutlass.select_(computed_here(self.lane) < ROPE_LANES, Int64(values[0]), Int64(values[-1])))

    def offset_of(self, parts, *place):
        """In units of 16 bytes."""
        return sum(Int64(index) * self.own([in_units(x)[axis] for x in parts]) for axis, index in enumerate(place))

    def address_of(self, parts, offset):
        return self.own([part.iterator.toint() for part in parts]) + 16 * offset

    @cute.jit
    def copy_first_queries(self):
        """For the scoring warps, which have nothing else to do yet, so that the first keys start sooner."""
        head = self.shared.mail.wait_for_head(Int32(0))
        if head != NO_MORE_WORK:
            self.copy_queries(Int32(0), head, Int32(0))

    @cute.jit
    def copy_queries(self, turn, head, first_step):
        """Each 16 rows that lie wholly past the piece's are left out."""
        group, dtype = self.config.group, self.queries[0].element_type
        for part in cutlass.range(self.config.query_steps, unroll=1):
            row, step = part * self.config.keys + self.row, first_step + part
            self.wait_for_room(step)
            piece = self.shared.mail.piece(turn)
            if cute.arch.vote_any_sync(row & -16 < piece.q_count * group):
                offset = self.offset_of(self.queries, *place_of(row, piece.q_first, head, group))
                self.gather(dtype, self.address_of(self.queries, offset), Int32(row < piece.q_count * group), step)
                if const_expr(dtype.width == 8):
                    cute.arch.inline_ptx("cp.async.wait_all;")
                    self.widen(dtype, step)
            else:
                arrive(self.shared.ring.full(step), self.lane == 0)

    def split_slot(self, slot):
        """Unsigned division is quicker. It sends padding to a page that does not exist."""
        unsigned, page_size = Uint32(slot) if type(slot).width == 32 else cutlass.Uint64(slot), self.keys.k.shape[1]
        return type(slot)(unsigned // page_size), Int32(unsigned % page_size)

    def wait_for_room(self, step):
        self.shared.ring.wait_empty(step)

    @cute.jit
    def read_page(self, turn, key):
        piece, page = self.shared.mail.piece(turn), self.keys.page_ids.element_type(-1)
        if (key >= piece.key_first) & (key < piece.key_end):
            page = read_page(self.keys, piece.origin, key)
        return page

    @cute.jit
    def find_key(self, turn, key, page):
        """Its offset into the cache, and how many rows to load if a box starts at it."""
        pages, page_size, _ = self.keys.k.shape
        rows = cutlass.min(cutlass.max(self.shared.mail.piece(turn).key_end - key, 0), self.box)
        if const_expr(has_slots(self.keys)):
            rows, is_bad = Int32(page >= 0), (page < -1) | (page >= Int64(pages) * page_size)
            report(self.keys.errors, "slots", is_bad)
            page, key = self.split_slot(page)
        else:
            is_bad = is_bad_page(self.keys, page, rows > 0)
        slot = self.shared.mail.slot(turn)
        if is_bad:
            slot[FAILED], rows = Int32(1), Int32(0)
        return (self.offset_of(self.cache, page, Uint32(key) % page_size) if rows > 0 else Int64(0)), rows

    def copy_keys(self, offset, rows, step):
        cute.arch.sync_warp()
        self.shared.ring.wait_empty(step)
        if has_slots(self.keys):
            byte, bits = self.lane & self.own_rows // 8 - 1, cute.arch.vote_ballot_sync(rows > 0)
            self.shared.filled[self.first_row // 8 + byte, self.shared.ring.stage(step)] = Uint8(bits >> 8 * byte)
        if self.box == 1:
            self.gather(self.keys.k.element_type, self.address_of(self.cache, offset), rows, step)
        else:
            self.copy_boxes(offset, rows, step)

    def gather(self, dtype, own_address, is_present, step):
        """Each 16 bytes of FP8 land in the first of the two chunks that the same lane will widen them into."""
        lanes, lane = dtype.width // 2, computed_here(self.lane)  # that share a row
        chunk, own_row = lane & lanes - 1, Int32(Uint32(lane) // lanes)
        own_address += is_present  # the lowest bit is free
        for row in range(0, self.own_rows, 32 // lanes):
            target = chunk_of(self.shared.tile(step), self.first_row + row + own_row, chunk * (8 // lanes))
            for block, (part, column) in enumerate(self.blocks):
                if column == 0:
                    address = cute.arch.shuffle_sync(own_address, ROPE_LANES * part + row + own_row)
                    source, present = (address & -2) + 16 * chunk, Int32(address) & 1
                copy_or_zero(target + block * self.config.keys * ROW_BYTES, source + column * dtype.width // 8, present)
        if dtype.width == 16:
            arrive_after_copies(self.shared.ring.full(step))

    def widen(self, dtype, step):
        """A fence here would wait for the copies of later tiles, so the scoring warps have it."""
        own = own_chunks(self.shared.tile(step), self.first_row + (computed_here(self.lane) >> 2))
        offsets = [block * self.config.keys * ROW_BYTES for block in range(len(self.blocks))]
        for first in range(0, len(offsets), 3):
            for offset, words in [(offset, load_shared(own[0] + offset)) for offset in offsets[first : first + 3]]:
                store_widened(dtype, own, offset, words)
        cute.arch.sync_warp()
        arrive(self.shared.ring.full(step), self.lane == 0)

    @cute.jit
    def copy_boxes(self, offset, rows, step):
        full, policy = self.shared.ring.full(step), read_once_policy(self.is_decode)
        coordinates = row_coordinates(offset, self.own([in_units(part)[1] for part in self.cache]), rows, self.box)
        blocks, takes_rope = self.keys.k.shape[2] // BOX_COLUMNS // 4, (self.warp == 3) & (len(self.cache) == 2)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, (blocks + Int32(takes_rope)) * self.config.keys * ROW_BYTES)
        for box in cutlass.range_constexpr(self.boxes):
            places = [[cute.arch.shuffle_sync(x, ROPE_LANES * part + box) for x in coordinates] for part in range(2)]
            first = self.shared.tile(step) + box * self.box * BOX_COLUMNS
            with cute.arch.elect_one():
                for block in cutlass.range_constexpr(blocks):
                    column = cute.assume((self.warp * blocks + block) * BOX_COLUMNS, BOX_COLUMNS)
                    load_box(self.descriptors[0], (column, *places[0]), first + column * self.config.keys, full, policy)
                if takes_rope:
                    target = first + self.keys.k.shape[2] * self.config.keys
                    load_box(self.descriptors[1], (0, *places[1]), target, full, policy)
