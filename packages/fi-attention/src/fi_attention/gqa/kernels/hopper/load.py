"""The loading warps of the Hopper kernel. The leader takes pieces and loads Q and K; the follower loads V."""

import math

import cutlass
from cutlass import Int32, Int64, Uint32, const_expr, cute

from fi_attention.gqa.kernels.cute_keys import Keys, is_bad_page, read_page
from fi_attention.gqa.kernels.hopper.shared import FAILED, HEAD, NO_MORE_WORK, tile_count
from fi_attention.gqa.kernels.work import RECORD_WORDS, Header
from fi_core.kernels.cute_parts import BOX_COLUMNS, in_units, load_box, row_coordinates

PIECES, TICKETS_TAKEN = map(Header._fields.index, ("pieces", "tickets_taken"))


def box_rows(cache, keys):
    """The keys in one copy, which must not cross a page."""
    return keys if cute.rank(cache) == 3 else math.gcd(cache.shape[1], keys)


class Load:
    def __init__(self, config, shared, cache, page_ids, errors):
        self.config, self.shared, self.cache = config, shared, cache
        self.keys = Keys(cache, None, page_ids, None, None, errors)
        self.lane = cute.arch.lane_idx()
        self.box = box_rows(cache, config.keys)

    @cute.jit
    def lead(self, k_map, q_map, plan, heads, section):
        """Tickets count through sections of heads, then pieces, then the heads of a section."""
        ticket, turn, step = Int32(cute.arch.block_idx()[0]), Int32(0), Int32(0)
        # The first piece is nearly always the one guessed here, and then need not wait for the count.
        guess = cutlass.min(Int32(Uint32(ticket) // Uint32(section)), plan.shape[0] - 2)
        pieces, word = plan[0, PIECES], plan[guess + 1, self.lane % RECORD_WORDS]
        while ticket < pieces * heads:
            row, member = Uint32(ticket) // Uint32(section), Uint32(ticket) % Uint32(section)
            head, index = Int32(row // Uint32(pieces) * Uint32(section) + member), Int32(row % Uint32(pieces))
            if (turn > 0) | (index != guess):
                word = plan[index + 1, self.lane % RECORD_WORDS]
            self.shared.q_ring.wait_empty(turn)
            self.announce(turn, word, head)
            self.load_queries(q_map, turn, head)
            step = self.load_keys(k_map, self.shared.k, self.shared.k_ring, turn, head, step)
            # Taking the ticket no sooner than this keeps blocks from claiming work that others could start.
            if self.lane == 0:
                ticket = cute.arch.grid_dim()[0] + cute.arch.atomic_add(plan.iterator + TICKETS_TAKEN, Int32(1))
            ticket, turn = cute.arch.shuffle_sync(ticket, 0), turn + 1
        self.announce(turn, Int32(0), Int32(NO_MORE_WORK))

    @cute.jit
    def follow(self, v_map):
        turn, step = Int32(0), Int32(0)
        head = self.shared.wait_for_head(turn)
        while head != NO_MORE_WORK:
            step = self.load_keys(v_map, self.shared.v, self.shared.v_ring, turn, head, step)
            turn += 1
            head = self.shared.wait_for_head(turn)

    @cute.jit
    def announce(self, turn, word, head):
        slot = self.shared.slot(turn)
        if self.lane <= HEAD:
            slot[self.lane] = head if self.lane == HEAD else word
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.shared.mail_ring.full(turn))

    @cute.jit
    def load_queries(self, q_map, turn, head):
        tiles, ring, group = self.shared.q, self.shared.q_ring, self.config.group
        q_first, size = self.shared.piece(turn).q_first, cute.size(tiles, mode=[1])
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(ring.full(turn), self.config.rows // group * group * size * 2)
            for column in cutlass.range_constexpr(0, size, BOX_COLUMNS):
                destination = tiles.iterator + tiles.layout((0, column, ring.stage(turn)))
                load_box(q_map, (column, head * group, q_first), destination, ring.full(turn))

    @cute.jit
    def find_box(self, turn, piece, head, first):
        """Each lane finds one box of a tile. Keys past the end arrive as zeros, since their slots may hold NaN."""
        key = first + self.lane * self.box
        rows = cutlass.min(cutlass.max(piece.key_end - key, 0), self.box)
        strides = in_units(self.cache)
        offset = Int64(Uint32(head) // self.config.fanout) * strides[-1]
        if const_expr(self.keys.page_ids is None):
            offset += Int64(piece.origin + key if rows > 0 else 0) * strides[0]
        else:
            page_size, slot, page = self.cache.shape[1], self.shared.slot(turn), Int64(0)
            if (rows > 0) & (self.lane < self.config.keys // self.box):
                page = Int64(read_page(self.keys, piece.origin, key))
            if is_bad_page(self.keys, page):
                slot[FAILED] = Int32(1)
                page, rows = Int64(0), Int32(0)
            offset += page * strides[0] + Int64(Uint32(key) % page_size) * strides[1]
            cute.arch.sync_warp()
        return row_coordinates(offset, strides[-2], rows, self.box)

    @cute.jit
    def load_keys(self, descriptor, tiles, ring, turn, head, step):
        """Tiles go last to first, so that the masked ones come first."""
        keys = self.config.keys
        piece = self.shared.piece(turn)
        count = tile_count(piece, keys)
        for done in cutlass.range(count, unroll=1):
            coordinates = self.find_box(turn, piece, head, piece.key_first + (count - 1 - done) * keys)
            self.fill(descriptor, tiles, ring, step + done, coordinates)
        return step + count

    @cute.jit
    def fill(self, descriptor, tiles, ring, step, coordinates):
        keys, size = self.config.keys, cute.size(tiles, mode=[1])
        full, tile = ring.full(step), tiles.iterator + tiles.layout((0, 0, ring.stage(step)))
        ring.wait_empty(step)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, keys * size * 2)
        for box in cutlass.range_constexpr(keys // self.box):
            place = [cute.arch.shuffle_sync(coordinate, box) for coordinate in coordinates]
            with cute.arch.elect_one():
                for column in cutlass.range_constexpr(0, size, BOX_COLUMNS):
                    load_box(descriptor, (column, *place), tile + tiles.layout((box * self.box, column, 0)), full)
