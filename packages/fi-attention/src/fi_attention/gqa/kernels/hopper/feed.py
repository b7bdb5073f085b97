"""How the loading warps of a Hopper block get their pieces: one leads, by drawing tickets, and the others follow."""

import cutlass
from cutlass import Int32, Uint32, cute

from fi_attention.gqa.kernels.hopper.mailbox import NO_MORE_WORK
from fi_attention.gqa.kernels.work import RECORD_WORDS, Header
from fi_core.kernels.cute_parts import pick

TICKETS = Header._fields.index("sharing_ticket")


def read_header(plan):
    return Header(*(plan[0, word] for word in range(len(Header._fields))))


def queue_of(plan, is_streaming):
    """Its first piece and their number."""
    header = read_header(plan)
    first = header.sharing_pieces * is_streaming
    return first, header.sharing_pieces + (header.pieces - 2 * first) * is_streaming


class Feed:
    """`copy.copy_piece(turn, head, step)` loads this warp's part of a piece, and returns the next step."""

    def __init__(self, mail, copy):
        self.mail, self.copy, self.lane = mail, copy, cute.arch.lane_idx()

    def open_piece(self, turn, head):
        self.mail.announce(turn, head)

    @cute.jit
    def lead(self, plan, heads, section, is_direct, head):
        """Without a planner, the only piece is already in the mailbox, and `head` is its head."""
        turn, step, queue = Int32(0), Int32(0), Int32(0)
        if ~is_direct:
            queue, ticket = self.first_ticket(plan, section)
            head = self.fetch_piece(turn, plan, queue, ticket, heads, section)
        while head != NO_MORE_WORK:
            self.open_piece(turn, head)
            step = self.copy.copy_piece(turn, head, step)
            turn, head = turn + 1, Int32(NO_MORE_WORK)
            # Taking the ticket no sooner than this keeps blocks from claiming work that others could start.
            if ~is_direct:
                ticket = self.take_ticket(plan, queue, heads)
                if ticket >= queue_of(plan, queue)[1] * heads:
                    queue ^= 1
                    ticket = self.take_ticket(plan, queue, heads)
                head = self.fetch_piece(turn, plan, queue, ticket, heads, section)
        self.mail.announce(turn, head)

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
        (first, pieces), head, slot = queue_of(plan, queue), Int32(NO_MORE_WORK), self.mail.slot(turn)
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
        head = self.mail.wait_for_head(turn)
        while head != NO_MORE_WORK:
            step = self.copy.copy_piece(turn, head, step)
            turn += 1
            head = self.mail.wait_for_head(turn)
