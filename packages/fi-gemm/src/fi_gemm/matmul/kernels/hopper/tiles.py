"""Which tiles a block works on. Every warp works this out for itself."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, const_expr, cute

from fi_core.kernels.cute_parts import ROW_BYTES, address_in_block, ceil_div, divide, make_ring, send_words
from fi_gemm.matmul.kernels.hopper.order import RowOrder

# Tiles of x that run together against the same weights, so that L2 holds what a wave of blocks needs.
_BAND = 8
_TICKET_SLOTS = 2


class Tile(NamedTuple):
    weight: Any  # -1 for rows that must be NaN
    group: Any
    first_row: Any
    rows: Any
    first_column: Any  # of the output


class Tiles:
    def __init__(self, config, x, w, out, tile_list, tickets):
        tiling = config.tiling
        self.tiling, self.tile_list, self.order = tiling, tile_list, RowOrder(config, w.shape, out.shape[-1])
        self.groups, self.rows, self.depth = x.shape[0] if len(x.shape) == 3 else 1, x.shape[-2], x.shape[-1]
        self.tickets, self.is_gated, self.columns = tickets, bool(config.pairing), out.shape[-1]
        self.tile_columns = tiling.features >> self.is_gated
        self.across = ceil_div(self.columns, self.tile_columns * tiling.x_sharers)
        self.rank = cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster())

        # A step is one stage of weights.
        self.step_depth = tiling.w_boxes * config.byte_holds * 8 * ROW_BYTES // w.element_type.width
        self.x_stages_per_step = self.step_depth * x.element_type.width // (8 * ROW_BYTES * tiling.x_boxes)
        self.first_step, self.steps = Int32(0), ceil_div(self.depth, self.step_depth)
        if not tiling.is_persistent:
            self.parts = cute.arch.block_in_cluster_dim()[0]
            edges = (divide(self.steps * (self.rank + edge), self.parts)[0] for edge in (0, 1))
            self.first_step, end = map(cute.arch.make_warp_uniform, edges)
            self.steps = end - self.first_step

    def count_down(self):
        if self.tile_list is None:
            return self.groups * ceil_div(self.rows, self.tiling.tile_rows)
        return cute.arch.make_warp_uniform(self.tile_list[0, 0])

    def find(self, index, down):
        tile = self.find_whole(index, down)
        if not self.tiling.shares_weights:
            return tile
        half = tile.rows + 1 >> 1  # the second block may be left no rows
        return tile._replace(first_row=tile.first_row + self.rank * half, rows=half - (tile.rows & self.rank))

    def find_whole(self, index, down):
        band, within = divide(index, _BAND * self.across)
        across, row_tile = divide(within, cutlass.min(down - band * _BAND, _BAND))
        across, row_tile = map(cute.arch.make_warp_uniform, (across, row_tile + band * _BAND))
        column = (across * self.tiling.x_sharers + (self.rank if self.tiling.x_sharers > 1 else 0)) * self.tile_columns
        if self.tile_list is not None:
            return Tile(*(cute.arch.make_warp_uniform(self.tile_list[1 + row_tile, i]) for i in range(4)), column)
        group = Int32(0)
        if not isinstance(self.groups, int):
            group, row_tile = divide(row_tile, ceil_div(self.rows, self.tiling.tile_rows))
        first_row = row_tile * self.tiling.tile_rows
        return Tile(group, group, first_row, cutlass.min(self.rows - first_row, self.tiling.tile_rows), column)


class Tickets:
    """Listed tiles differ in cost, so persistent blocks draw them in turn, from a counter in the list's header.

    The warp that loads the first block's weights draws, and posts each ticket to all blocks of the cluster.
    """

    def __init__(self, allocator, tiling):
        self.ring, self.sharers = make_ring(allocator, _TICKET_SLOTS), tiling.sharers
        self.slots = allocator.allocate_tensor(Int32, cute.make_layout((4, _TICKET_SLOTS)), 16)

    @cute.jit
    def draw(self, turn, counter, count):
        """Each tile is followed by one draw, so the counter ends at zero, ready for another product."""
        self.ring.wait_empty(turn)
        ticket, lane = Int32(0), cute.arch.lane_idx()
        if lane == 0:
            instruction = "atom.relaxed.gpu.global.inc.u32 {$w0}, [{$r0}], {$r1};"
            ticket = cute.arch.inline_ptx(instruction, write_only_types=[Int32], read_only_args=[counter, count - 1])
        ticket = cute.arch.shuffle_sync(ticket, 0)
        if lane < self.sharers:
            self.post(turn, ticket, lane)

    def post(self, turn, ticket, block):
        if self.sharers == 1:
            self.slots[0, self.ring.stage(turn)] = ticket
            cute.arch.mbarrier_arrive(self.ring.full(turn))
            return
        slot, full = self.slots[None, self.ring.stage(turn)].iterator, self.ring.full(turn)
        slot, full = (address_in_block(pointer.toint(), block) for pointer in (slot, full))
        cute.arch.inline_ptx("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [{$r0}], 16;", read_only_args=[full])
        send_words(slot, [ticket] * 4, full)

    def read(self, turn):
        self.ring.wait_full(turn)
        ticket = cute.arch.make_warp_uniform(self.slots[0, self.ring.stage(turn)])
        self.ring.release_to(turn, 0, (cute.arch.lane_idx() == 0) & (ticket >= 0))
        return ticket


class Worker:
    """A warp's role. It has `tiles`, and `work(tile, steps done)`."""

    draws_tickets = False

    @cute.jit
    def run(self, needs_inputs: cutlass.Constexpr = True):
        index, turn, is_listed = cute.arch.cluster_idx()[0], Int32(0), self.tiles.tile_list is not None
        if const_expr(is_listed):
            wait_for_inputs()
        down = self.tiles.count_down()
        count = down * self.tiles.across
        if index < count:
            tile = self.tiles.find(index, down)
            if const_expr(needs_inputs and not is_listed):
                wait_for_inputs()
            if const_expr(self.tiles.tiling.is_persistent):
                while index < count:
                    self.work(self.tiles.find(index, down), turn * self.tiles.steps)
                    index, turn = self.next_index(index, turn, count), turn + 1
            else:
                self.work(tile, turn)

    @cute.jit
    def next_index(self, index, turn, count):
        if const_expr(self.tiles.tickets is not None):
            if const_expr(self.draws_tickets):
                if self.tiles.rank == 0:
                    self.tiles.tickets.draw(turn, self.tiles.tile_list.iterator.toint() + 4, count)
            index = self.tiles.tickets.read(turn)
        return index + cute.arch.cluster_dim()[0]


def wait_for_inputs():
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
