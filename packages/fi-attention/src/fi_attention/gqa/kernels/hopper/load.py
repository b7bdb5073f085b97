"""The loading warps of the Hopper kernel. The leader takes pieces and loads Q; each warp runs its copy of K or V."""

import cutlass
from cutlass import Int32, Uint32, cute

from fi_attention.gqa.kernels.hopper.shared import HEAD, NO_MORE_WORK
from fi_attention.gqa.kernels.work import RECORD_WORDS, Header
from fi_core.kernels.cute_parts import ROW_BYTES, arrive, load_box, pick

TICKETS = Header._fields.index("sharing_ticket")


def read_header(plan):
    return Header(*(plan[0, word] for word in range(len(Header._fields))))


def queue_of(plan, is_streaming):
    """Its first piece and their number."""
    header = read_header(plan)
    first = header.sharing_pieces * is_streaming
    return first, header.sharing_pieces + (header.pieces - 2 * first) * is_streaming


class Load:
    def __init__(self, config, shared, copy):
        self.config, self.shared, self.copy, self.lane = config, shared, copy, cute.arch.lane_idx()

    @cute.jit
    def lead(self, q_map, q_bytes: cutlass.Constexpr, plan, heads, section, is_direct, head):
        """Without a planner, the only piece is already in the mailbox, and `head` is its head."""
        turn, step, queue = Int32(0), Int32(0), Int32(0)
        if ~is_direct:
            queue, ticket = self.first_ticket(plan, section)
            head = self.fetch_piece(turn, plan, queue, ticket, heads, section)
        while head != NO_MORE_WORK:
            self.shared.q_ring.wait_empty(turn)
            self.announce(turn, head)
            self.load_queries(q_map, q_bytes, turn, head)
            step = self.copy.copy_piece(turn, head, step)
            turn, head = turn + 1, Int32(NO_MORE_WORK)
            # Taking the ticket no sooner than this keeps blocks from claiming work that others could start.
            if ~is_direct:
                ticket = self.take_ticket(plan, queue, heads)
                if ticket >= queue_of(plan, queue)[1] * heads:
                    queue ^= 1
                    ticket = self.take_ticket(plan, queue, heads)
                head = self.fetch_piece(turn, plan, queue, ticket, heads, section)
        self.announce(turn, head)

    def first_ticket(self, plan, section):
        block = Int32(cute.arch.block_idx()[0])
        # Most often this is the first piece. Reading it along with the header spares a trip to L2.
        guess = cutlass.min(Int32(Uint32(block) // Uint32(section)) + 1, plan.shape[0] - 1)
        word = plan[pick(self.lane >= RECORD_WORDS, guess, 0), self.lane % RECORD_WORDS]
        sharing_workers = cute.arch.shuffle_sync(word, Header._fields.index("sharing_workers"))
        queue = Int32(block >= sharing_workers)
        return queue, block - queue * sharing_workers

    @cute.jit
    def fetch_piece(self, turn, plan, queue, ticket, heads, section):
        """A queue's tickets count through sections of heads, then pieces, then the heads of a section."""
        (first, pieces), head, slot = queue_of(plan, queue), Int32(NO_MORE_WORK), self.shared.slot(turn)
        if ticket < pieces * heads:
            row, member = Uint32(ticket) // Uint32(section), Uint32(ticket) % Uint32(section)
            head, index = Int32(row // Uint32(pieces) * Uint32(section) + member), Int32(row % Uint32(pieces))
            slot[self.lane % RECORD_WORDS] = plan[1 + first + index, self.lane % RECORD_WORDS]
        return head

    @cute.jit
    def take_ticket(self, plan, queue, heads):
        """A plain read may be out of date, but is quick, and right when it says that the queue is empty."""
        ticket = plan[0, TICKETS + queue]
        if (self.lane == 0) & (ticket < queue_of(plan, queue)[1] * heads):
            ticket = cute.arch.atomic_add(plan.iterator + TICKETS + queue, Int32(1))
        return cute.arch.shuffle_sync(ticket, 0)

    @cute.jit
    def follow(self):
        turn, step = Int32(0), Int32(0)
        head = self.shared.wait_for_head(turn)
        while head != NO_MORE_WORK:
            step = self.copy.copy_piece(turn, head, step)
            turn += 1
            head = self.shared.wait_for_head(turn)

    def announce(self, turn, head):
        self.shared.slot(turn)[HEAD] = head
        cute.arch.sync_warp()
        arrive(self.shared.mail_ring.full(turn), self.lane == 0)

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
