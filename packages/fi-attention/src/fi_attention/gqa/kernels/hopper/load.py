"""The loading warps of the Hopper kernel. The leader takes pieces and loads Q; each warp runs its copy of K or V."""

import cutlass
from cutlass import Int32, Uint32, cute

from fi_attention.gqa.kernels.hopper.shared import HEAD, NO_MORE_WORK
from fi_attention.gqa.kernels.hopper.widen import ROW_BYTES
from fi_attention.gqa.kernels.work import RECORD_WORDS, Header
from fi_core.kernels.cute_parts import load_box

PIECES, TICKETS_TAKEN = map(Header._fields.index, ("pieces", "tickets_taken"))


class Load:
    def __init__(self, config, shared, copy):
        self.config, self.shared, self.copy, self.lane = config, shared, copy, cute.arch.lane_idx()

    @cute.jit
    def lead(self, q_map, q_bytes: cutlass.Constexpr, plan, heads, section):
        """Tickets count through sections of heads, then pieces, then the heads of a section."""
        ticket, turn, step = Int32(cute.arch.block_idx()[0]), Int32(0), Int32(0)
        pieces = plan[0, PIECES]
        while ticket < pieces * heads:
            row, member = Uint32(ticket) // Uint32(section), Uint32(ticket) % Uint32(section)
            head, index = Int32(row // Uint32(pieces) * Uint32(section) + member), Int32(row % Uint32(pieces))
            word = plan[index + 1, self.lane % RECORD_WORDS]
            self.shared.q_ring.wait_empty(turn)
            self.announce(turn, word, head)
            self.load_queries(q_map, q_bytes, turn, head)
            step = self.copy.copy_piece(turn, head, step)
            # Taking the ticket no sooner than this keeps blocks from claiming work that others could start.
            if self.lane == 0:
                ticket = cute.arch.grid_dim()[0] + cute.arch.atomic_add(plan.iterator + TICKETS_TAKEN, Int32(1))
            ticket, turn = cute.arch.shuffle_sync(ticket, 0), turn + 1
        self.announce(turn, Int32(0), Int32(NO_MORE_WORK))

    @cute.jit
    def follow(self):
        turn, step = Int32(0), Int32(0)
        head = self.shared.wait_for_head(turn)
        while head != NO_MORE_WORK:
            step = self.copy.copy_piece(turn, head, step)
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
    def load_queries(self, q_map, q_bytes: cutlass.Constexpr, turn, head):
        tiles, ring, group = self.shared.q, self.shared.q_ring, self.config.group
        q_first, columns = self.shared.piece(turn).q_first, range(0, cute.size(tiles, mode=[1]), ROW_BYTES // q_bytes)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(
                ring.full(turn), self.config.rows // group * group * len(columns) * ROW_BYTES
            )
            for index in cutlass.range_constexpr(len(columns)):
                column = columns[index]
                destination = tiles.iterator + tiles.layout((0, column, ring.stage(turn)))
                load_box(q_map, (column, head * group, q_first), destination, ring.full(turn))
