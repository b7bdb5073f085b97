"""How a Hopper block's leading warp tells the others of each piece."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from fi_attention.gqa.kernels.work import RECORD_WORDS, Piece, Sight
from fi_core.kernels.cute_parts import arrive, make_ring

# A slot holds a piece and then its head. Nobody waits for a slot to empty: the buffers of queries already keep the
# writer within three pieces of the slowest reader.
SLOTS, WORDS = 4, RECORD_WORDS + 4
HEAD, FAILED = RECORD_WORDS, Piece._fields.index("failed")
NO_MORE_WORK = -1  # in place of a head


class Mailbox(NamedTuple):
    slots: Any
    ring: Any

    def slot(self, turn):
        return self.slots[None, self.ring.stage(turn)]

    def piece(self, turn):
        slot = self.slot(turn)
        return Piece(*(slot[word] for word in range(len(Piece._fields))))

    def sight(self, turn):
        slot = self.slot(turn)
        return Sight(*(slot[len(Piece._fields) + word] for word in range(len(Sight._fields))))

    def head(self, turn):
        return self.slot(turn)[HEAD]

    def announce(self, turn, head):
        self.slot(turn)[HEAD] = head
        cute.arch.sync_warp()
        arrive(self.ring.full(turn), cute.arch.lane_idx() == 0)

    def wait_for_head(self, turn):
        self.ring.wait_full(turn)
        return cute.arch.make_warp_uniform(self.head(turn))


def make_mailbox(allocator):
    return Mailbox(allocator.allocate_tensor(Int32, cute.make_layout((WORDS, SLOTS)), 16), make_ring(allocator, SLOTS))


def tile_count(piece, keys):
    """A piece with no keys still gets one tile, all of it zeros and masked."""
    return cutlass.max(Int32(cutlass.Uint32(piece.key_end - piece.key_first + keys - 1) // keys), 1)
